"""`--skip-existing`: which results of a batch are skipped, redone or protected."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil

from tests.helpers.builders import (
    draw_houses,
    ground_box,
    stub_model,
    write_polygons,
    write_raster,
)
from tests.helpers.processes import (
    contents,
)


def write_scene(name, houses=1, **keywords):
    boxes = [(4 + 24 * n, 8, 24 + 24 * n, 28) for n in range(houses)]
    return write_raster(Path(name), draw_houses(64, 128, boxes), **keywords)


@pytest.fixture
def resume(rsnas, stub):
    """Run `rsnas segment --skip-existing`."""

    def run(*arguments, model=stub):
        return rsnas("segment", *arguments, "-m", model, "-o", "out", "--skip-existing")

    return run


def statuses(outcome):
    return [record["status"] for record in outcome.records]


def test_a_skipped_scene_gives_its_earlier_record_and_is_not_rewritten(rsnas, stub, resume):
    first = rsnas("segment", write_scene("in/a.tif", 2), "-m", stub, "-o", "out").record
    written = Path("out/a.gpkg").stat().st_mtime_ns
    assert "--skip-existing" in rsnas("segment", "in", "-m", stub, "-o", "out").error
    write_scene("in/b.tif")
    outcome = resume("in", "--threads", 2)
    assert (statuses(outcome), outcome.code) == (["skipped", "ok"], 0)
    assert outcome.records[0] | {"status": "ok", "seconds": 0} == first | {"seconds": 0}
    assert Path("out/a.gpkg").stat().st_mtime_ns == written


def test_results_in_a_copied_project_are_still_skipped(resume, stub, monkeypatch):
    assert resume(write_scene("a.tif")).record
    shutil.copytree(".", "../copy", copy_function=shutil.copy)
    monkeypatch.chdir("../copy")
    assert statuses(resume("a.tif", model=shutil.copy(stub, "renamed.onnx"))) == ["skipped"]


def test_a_result_is_redone_if_its_input_model_or_options_changed(resume):
    assert resume(write_scene("a.tif", 1)).record["polygons"] == 1
    before = Path("a.tif").stat()
    write_scene("a.tif", 3)
    os.utime("a.tif", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert resume("a.tif").record["polygons"] == 3
    assert resume("a.tif", "--min-area", 1000).record["polygons"] == 0
    for width, houses in ((26, 1), (50, 2)):
        write_polygons(Path("area.geojson"), [ground_box(0, 0, width, 64)])
        assert resume("a.tif", "--aoi", "area.geojson").record["polygons"] == houses
    for halo in (16, 32):
        assert statuses(resume("a.tif", model=stub_model(Path("m.onnx"), halo=halo))) == ["ok"]


def test_a_result_is_redone_if_a_sidecar_or_vrt_source_changed(resume):
    write_scene("a.png", crs=None)
    write_scene("source.tif")
    rasterio.shutil.copy("source.tif", "b.vrt", driver="VRT")
    assert statuses(resume("a.png", "b.vrt")) == ["ok", "ok"]
    assert statuses(resume("a.png", "b.vrt")) == ["skipped", "skipped"]
    Path("a.pgw").write_text("0.5\n0\n0\n-0.5\n100\n200\n")
    write_scene("source.tif", 2)
    assert statuses(resume("a.png", "b.vrt")) == ["ok", "ok"]


def test_a_result_is_redone_if_the_mtime_of_a_large_input_changed(rsnas):
    write_raster(Path("big.tif"), np.ones((1, 4200, 4200), np.uint8))
    command = ("tile", "big.tif", "--whole", "--aoi", "area.gpkg", "-o", "out", "--skip-existing")
    write_polygons(Path("area.gpkg"), [ground_box(0, 0, 50, 50)])
    assert statuses(rsnas(*command)) + statuses(rsnas(*command)) == ["ok", "skipped"]
    os.utime("big.tif", (1, 1))
    assert statuses(rsnas(*command)) == ["ok"]


def test_an_incomplete_result_is_redone(resume):
    assert resume(write_scene("a.tif")).record
    whole = contents("out")
    for damage in (Path("out/a.gpkg").unlink, lambda: os.truncate("out/a.mask.tif", 0)):
        damage()
        assert (statuses(resume("a.tif")), contents("out")) == (["ok"], whole)
    # A format that was dropped and is taken up again is still our own.
    assert statuses(resume("a.tif", "-f", "shp")) + statuses(resume("a.tif")) == ["ok", "ok"]


def test_foreign_or_edited_files_are_replaced_only_with_overwrite(resume):
    assert resume(write_scene("one/a.tif")).record
    assert "another input" in resume(write_scene("two/a.tif", 2)).error
    Path("out/a.preview.png").write_text("mine")
    assert "a.preview.png" in resume("one/a.tif", "--preview").error
    write_polygons(Path("out/a.gpkg"), [ground_box(0, 0, 9, 9)])
    Path("out/b.mask.tif").write_text("mine")
    before = contents("out")
    assert "was changed" in resume("one/a.tif").error
    assert "--overwrite" in resume(write_scene("b.tif")).error
    Path("out/.a.mask.tif.rsnas").write_text("{")
    assert "--overwrite" in resume("one/a.tif").error
    assert contents("out") == before
    assert statuses(resume("one/a.tif", "--overwrite")) == ["ok"]
    assert statuses(resume("one/a.tif", "b.tif", "--overwrite")) == ["skipped", "ok"]


def test_a_dataset_is_skipped_or_redone_as_a_whole(rsnas):
    labels = write_polygons(Path("labels.gpkg"), [ground_box(4, 4, 120, 60)])
    command = ("tile", write_scene("a.tif"), "--labels", labels, "-o", "set", "--skip-existing")
    first = rsnas(*command).record
    whole = contents("set")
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
    # A dataset that lacks a scene is never skipped.
    for _ in range(2):
        assert statuses(rsnas(*command, "bad.tif")) == ["ok", "failed"]
