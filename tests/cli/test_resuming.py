"""--skip-existing and --shard."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio.shutil

from tests.helpers.builders import draw_houses, ground_box, stub_model, write_polygons, write_raster
from tests.helpers.classifiers import stub_classifier
from tests.helpers.processes import contents


def scene(name, houses=1, **keywords):
    boxes = [(4 + 24 * n, 8, 24 + 24 * n, 28) for n in range(houses)]
    return write_raster(Path(name), draw_houses(64, 128, boxes), **keywords)


@pytest.fixture
def resume(rsnas, stub):
    def run(*arguments, model=stub):
        return rsnas("segment", *arguments, "-m", model, "-o", "out", "--skip-existing")

    return run


def statuses(outcome):
    return [record["status"] for record in outcome.records]


def test_a_batch_resumes_with_the_same_records(rsnas, stub, resume):
    first = rsnas("segment", scene("in/a.tif", 2), "-m", stub, "-o", "out").record
    written = Path("out/a.gpkg").stat().st_mtime_ns
    assert "--skip-existing" in rsnas("segment", "in", "-m", stub, "-o", "out").error
    scene("in/b.tif")
    outcome = resume("in", "--threads", 2)
    assert (statuses(outcome), outcome.code) == (["skipped", "ok"], 0)
    assert outcome.records[0] | {"status": "ok", "seconds": 0} == first | {"seconds": 0}
    assert Path("out/a.gpkg").stat().st_mtime_ns == written


def test_a_copied_project_is_still_current(resume, stub, monkeypatch):
    assert resume(scene("a.tif")).record
    shutil.copytree(".", "../copy", copy_function=shutil.copy)
    monkeypatch.chdir("../copy")
    assert statuses(resume("a.tif", model=shutil.copy(stub, "renamed.onnx"))) == ["skipped"]


def test_a_changed_input_model_or_setting_is_redone(resume):
    assert resume(scene("a.tif", 1)).record["polygons"] == 1
    before = Path("a.tif").stat()
    scene("a.tif", 3)
    os.utime("a.tif", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert resume("a.tif").record["polygons"] == 3
    assert resume("a.tif", "--min-area", 1000).record["polygons"] == 0
    for width, houses in ((26, 1), (50, 2)):
        write_polygons(Path("area.geojson"), [ground_box(0, 0, width, 64)])
        assert resume("a.tif", "--aoi", "area.geojson").record["polygons"] == houses
    for halo in (16, 32):
        assert statuses(resume("a.tif", model=stub_model(Path("m.onnx"), halo=halo))) == ["ok"]


def test_what_is_read_along_with_an_input_counts_as_part_of_it(resume):
    scene("a.png", crs=None)
    scene("sheet.tif")
    rasterio.shutil.copy("sheet.tif", "b.vrt", driver="VRT")
    assert statuses(resume("a.png", "b.vrt")) == ["ok", "ok"]
    assert statuses(resume("a.png", "b.vrt")) == ["skipped", "skipped"]
    Path("a.pgw").write_text("0.5\n0\n0\n-0.5\n100\n200\n")
    scene("sheet.tif", 2)
    assert statuses(resume("a.png", "b.vrt")) == ["ok", "ok"]


def test_a_large_input_is_known_by_samples_and_its_time(rsnas):
    write_raster(Path("big.tif"), np.ones((1, 4200, 4200), np.uint8))
    command = ("tile", "big.tif", "--whole", "--aoi", "area.gpkg", "-o", "out", "--skip-existing")
    write_polygons(Path("area.gpkg"), [ground_box(0, 0, 50, 50)])
    assert statuses(rsnas(*command)) + statuses(rsnas(*command)) == ["ok", "skipped"]
    os.utime("big.tif", (1, 1))
    assert statuses(rsnas(*command)) == ["ok"]


def test_an_incomplete_result_is_redone(resume):
    assert resume(scene("a.tif")).record
    whole = contents("out")
    for damage in (Path("out/a.gpkg").unlink, lambda: os.truncate("out/a.mask.tif", 0)):
        damage()
        assert (statuses(resume("a.tif")), contents("out")) == (["ok"], whole)
    # A format that was dropped and is taken up again is still our own.
    assert statuses(resume("a.tif", "-f", "shp")) + statuses(resume("a.tif")) == ["ok", "ok"]


def test_the_work_of_others_is_never_replaced_unasked(resume):
    assert resume(scene("one/a.tif")).record
    assert "another input" in resume(scene("two/a.tif", 2)).error
    Path("out/a.preview.png").write_text("mine")
    assert "a.preview.png" in resume("one/a.tif", "--preview").error
    write_polygons(Path("out/a.gpkg"), [ground_box(0, 0, 9, 9)])
    Path("out/b.mask.tif").write_text("mine")
    before = contents("out")
    assert "was changed" in resume("one/a.tif").error
    assert "--overwrite" in resume(scene("b.tif")).error
    Path("out/.a.mask.tif.rsnas").write_text("{")
    assert "--overwrite" in resume("one/a.tif").error
    assert contents("out") == before
    assert statuses(resume("one/a.tif", "--overwrite")) == ["ok"]
    assert statuses(resume("one/a.tif", "b.tif", "--overwrite")) == ["skipped", "ok"]


def test_a_dataset_is_skipped_or_redone_as_a_whole(rsnas):
    labels = write_polygons(Path("labels.gpkg"), [ground_box(4, 4, 120, 60)])
    command = ("tile", scene("a.tif"), "--labels", labels, "-o", "set", "--skip-existing")
    first, whole = rsnas(*command).record, contents("set")
    assert rsnas(*command).record == first | {"status": "skipped"}
    label = next(Path("set/val/labels").iterdir())
    label.unlink()
    assert (rsnas(*command).record, contents("set")) == (first, whole)
    label.write_text("corrected")
    assert "was changed" in rsnas(*command, "--seed", 1).error
    label.unlink()
    write_polygons(labels, [ground_box(9, 4, 120, 60)])
    assert statuses(rsnas(*command)) == ["ok"]
    Path("bad.tif").write_text("no image")
    assert (
        statuses(rsnas(*command, "bad.tif"))
        == statuses(rsnas(*command, "bad.tif"))
        == [
            "ok",
            "failed",
        ]
    )


def test_shards_are_disjoint_and_complete_whatever_the_order(rsnas, stub):
    names = [str(scene(name)) for name in ("x/a.tif", "b.tif", "c.tif", "d.tif", "e.tif")]
    clash = str(scene("y/A.tif"))
    shards = [
        rsnas("segment", *order, clash, "-m", stub, "-o", "out", "--shard", f"{index}/3").records
        for index, order in enumerate([names, names[::-1], sorted(names)], 1)
    ]
    found = sorted((record["input"], record["status"]) for shard in shards for record in shard)
    assert found == sorted([(name, "ok") for name in names] + [(clash, "failed")])
    assert [len(shard) for shard in shards] == [3, 2, 1]
    empty = rsnas("tile", *names, "--whole", "-o", "out", "--shard", "9/9")
    assert (empty.code, empty.records) == (0, [])
    model = stub_classifier(Path("m.onnx"))
    parts = [rsnas("classify", *names, "-m", model, "--shard", f"{i}/2").records for i in (1, 2)]
    assert all(parts)
    assert sorted(record["input"] for part in parts for record in part) == sorted(names)


@pytest.mark.parametrize(
    "arguments",
    [
        ["segment", "--shard", "0/4"],
        ["segment", "--shard", "5/4"],
        ["segment", "--shard", "/4"],
        ["segment", "--shard", "1/2", "--mosaic"],
        ["tile", "--shard", "1/2"],
    ],
)
def test_a_shard_that_makes_no_sense_is_wrong_usage(rsnas, arguments):
    outcome = rsnas(*arguments, "a.tif", "-o", "out")
    assert (outcome.code, "--shard" in outcome.stderr) == (2, True)
