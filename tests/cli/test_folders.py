"""Folders, lists and class files as people keep them."""

import os
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from tests.helpers.builders import (
    draw_houses,
    ground_box,
    read_band,
    street_plan,
    write_polygons,
    write_raster,
)

HOUSES = street_plan(128, 128)
PIXELS = draw_houses(128, 128, HOUSES)
TRUTH = PIXELS[0] > 120
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs free names and links")


def scene(name):
    return write_raster(Path(name), PIXELS)


def inputs(outcome, status="ok"):
    return [record["input"] for record in outcome.records if record["status"] == status]


@on_linux
@pytest.mark.parametrize("layer", ["gpkg", "shp", "geojson", "fgb", "parquet"])
def test_any_name_goes_through_segment_and_evaluate(rsnas, stub, layer):
    names = ["A.TIF", "old town.v2.Tiff", "北京 朝阳.tif", "a!b #1 [50%]?;'.tif"]
    for name in names:
        scene("a.tif").rename(Path(name))
    truth = write_polygons(Path("真值.gpkg"), [ground_box(*box) for box in HOUSES])
    outcome = rsnas("segment", ".", "-m", stub, "-f", layer, "-o", "输出 1")
    assert inputs(outcome) == sorted(names), outcome.stderr
    stems = {path.stem for path in Path("输出 1").glob(f"*.{layer}")}
    assert stems == {name.rpartition(".")[0] for name in names}
    scored = rsnas("evaluate", "输出 1", "--truth", truth)
    assert scored.code == 0, scored.stderr
    assert [record["objects"]["f1"] for record in scored.records] == [1] * 4


def test_sidecars_hidden_files_and_system_folders_are_no_scenes(rsnas):
    scene("in/a.tif")
    junk = "._a.tif .DS_Store Thumbs.db desktop.ini a.tfw a.tif.aux.xml a.tif.ovr .git/b.png"
    for name in [*junk.split(), "__MACOSX/b.tif", "@eaDir/a.tif/THUMB.jpg", "$RECYCLE.BIN/$R.tif"]:
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).write_text("junk")
    assert rsnas("info", "in").record["input"] == str(Path("in/a.tif"))


@on_linux
def test_links_are_followed_once_and_broken_ones_are_reported(rsnas, stub):
    for name in ("in/a/1.tif", "in/b/2.tif", "drive/3.tif", "beside.tif"):
        scene(name)
    links = {"a/here": ".", "a/up": "../..", "a/b": "../b", "b/a": "../a", "more": "../drive"}
    for name, target in (links | {"gone.tif": "nowhere.tif", "self.tif": "self.tif"}).items():
        Path("in", name).symlink_to(target)
    outcome = rsnas("segment", "in", "-m", stub, "-o", "in/out")
    assert inputs(outcome) == ["in/a/1.tif", "in/b/2.tif", "in/more/3.tif"]
    assert inputs(outcome, "failed") == ["in/gone.tif", "in/self.tif"]


@on_linux
def test_a_name_that_is_not_utf8_fails_alone(rsnas, stub):
    scene("in/a.tif").rename(os.fsdecode("in/北京.tif".encode("gbk")))
    scene("in/a.tif")
    outcome = rsnas("segment", "in", "-m", stub, "-o", "out")
    assert inputs(outcome) == ["in/a.tif"]
    assert "not UTF-8" in outcome.records[1]["error"]


def test_two_scenes_with_one_stem_do_not_share_tiles(rsnas):
    scene("in/2020/a.tif")
    write_raster(Path("in/2021/A.TIF"), PIXELS // 2)
    assert "same name" in rsnas("tile", "in", "-o", "tiles").error
    (tile,) = Path("tiles/images").iterdir()
    assert read_band(tile).max() == 220


def test_a_dataset_pairs_names_whatever_their_case_and_accents(rsnas, stub):
    labels = {"a": "A_Label", "é": unicodedata.normalize("NFD", "é")}
    for image, label in labels.items():
        scene(f"set/Test/Images/{image}.TIF")
        write_raster(Path(f"set/Test/Masks/{label}.PNG"), TRUTH * np.uint8(255), None)
    record = rsnas("evaluate", stub, "--truth", "set").record
    assert (record["images"], record["iou"]["building"]) == (2, 1)


def test_a_broken_label_image_fails_only_its_scene(rsnas):
    scene("in/a.tif"), scene("in/b.tif")
    write_raster(Path("labels/a.tif"), TRUTH.astype(np.uint8))
    Path("labels/b.tif").write_text("junk")
    outcome = rsnas("tile", "in", "--labels", "labels", "-o", "tiles")
    assert "b.tif: cannot be read" in outcome.error
    assert outcome.records[0]["tiles"] == 4


def test_a_vector_file_for_each_scene(rsnas, stub):
    noisy = PIXELS + np.random.default_rng(0).integers(0, 20, PIXELS.shape, np.uint8)
    for name in "abcd":
        write_raster(Path(f"in/{name}.tif"), noisy)
    write_polygons(Path("in/a.shp"), [ground_box(*box) for box in HOUSES])
    write_polygons(Path("in/b_labels.geojson"), [ground_box(*b) for b in HOUSES[::3]], to_crs=4326)
    Path("in/c.geojson").write_text('{"type": "FeatureCollection", "features": []}')
    outcome = rsnas("tile", "in", "--labels", "in", "-o", "tiles")
    assert "d.tif: has no label" in outcome.error
    counts = [r["train"]["buildings"] + r["val"]["buildings"] for r in outcome.records[:3]]
    assert counts == [16, 6, 0]
    assert rsnas("segment", "in", "-m", stub, "-o", "out").code == 0
    scores = rsnas("evaluate", "out", "--truth", "in").records
    assert [record["objects"]["hits"] for record in scores[:3]] == [16, 6, 0]


def test_the_classes_of_a_field_are_pooled_over_the_files(rsnas):
    for name, use in (("a", "water"), ("b", "forest")):
        scene(f"in/{name}.tif")
        write_polygons(Path(f"in/{name}.gpkg"), [ground_box(0, 0, 128, 128)], use=[use])
    assert rsnas("tile", "in", "--labels", "in", "--label-field", "use", "-o", "tiles").code == 0
    found = {(p.name[0], *np.unique(read_band(p))) for p in Path("tiles").glob("*/labels/*")}
    assert found == {("a", 1), ("b", 0)}


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffin/a, b.tif\r\nin/北京.tif\r\n\r\n",
        '"in/a, b.tif",,\r\n,,\r\nin/北京.tif,,',
        '"in\\a, b.tif"\rin\\北京.tif\r',
        " in/a, b.tif\u00a0\n\t\nin/北京.tif;\n",
    ],
)
def test_lists_from_windows_and_spreadsheets(rsnas, text):
    paths = [str(scene("in/a, b.tif")), str(scene("in/北京.tif"))]
    outcome = rsnas("info", "-", stdin=text.encode())
    assert (outcome.code, inputs(outcome)) == (0, paths)


def test_a_list_in_utf16_is_refused_with_the_remedy(rsnas):
    outcome = rsnas("info", "-", stdin="a.tif\r\n".encode("utf-16"))
    assert (outcome.code, outcome.records) == (2, [])
    assert "save it as UTF-8" in outcome.stderr


@pytest.fixture
def tile_with(rsnas):
    def run(content, labels="cover.tif", *arguments):
        Path("classes.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        labelling = ("--labels", labels, "--classes", "classes.csv", *arguments)
        return rsnas("tile", scene("a.tif"), *labelling, "-o", "tiles")

    write_raster(Path("cover.tif"), np.where(TRUTH, np.uint8(10), np.uint8(20)))
    return run


def class_pixels(rsnas):
    splits = rsnas("info", "tiles").record["splits"]
    return {
        name: n + splits["val"]["pixels"][name] for name, n in splits["train"]["pixels"].items()
    }


@pytest.mark.parametrize(
    "text",
    [
        "name,value,colour\n屋顶,10,#ff0000\nopen land,20,#00ff00\n",
        "\ufeffClasses;;\r\n;;\r\nID;Color;Class name\r\n"
        '10,0;FF0000;屋顶 \r\n20;00FF00;"open land"\r\n',
        "10\t屋顶\t#FF0000\r20\topen\u00a0land\t#00ff00\r",
        "class,name,r,g,b,notes\n10,屋顶,255,0,0,\n20.0, open land, 0, 255, 0,mostly grass\n,,,,,",
    ],
)
def test_class_files_from_windows_and_spreadsheets(rsnas, tile_with, text):
    assert tile_with(text).record["kind"] == "cover"
    assert rsnas("info", "tiles").record["classes"] == [
        {"name": "屋顶", "colour": "#ff0000", "value": 10},
        {"name": "open land", "colour": "#00ff00", "value": 20},
    ]
    assert class_pixels(rsnas) == {"屋顶": TRUTH.sum(), "open land": (~TRUTH).sum()}


def test_a_class_file_names_the_values_of_a_field(rsnas, tile_with):
    halves = [ground_box(0, 0, 28, 128), ground_box(28, 0, 128, 128)]
    write_polygons(Path("a.gpkg"), halves, code=[20, 10])
    assert tile_with("roof,10\nland,20", "a.gpkg", "--label-field", "code").record
    assert class_pixels(rsnas) == {"roof": 100 * 128, "land": 28 * 128}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("name,value\nroof,10\nland,\n", "line 3 has no value"),
        ("roof,10\nland,10\n", "lines 1 and 2 have the value 10"),
        ("name,value\nroof,10\nland,1.000\n", "line 3: '1.000' is no whole number"),
        ("name,colour\nroof,red\nland,green\n", "line 2: 'red' is no colour"),
        ("roof,255,0,0\nland,0,255,0\n", "line 1: its columns are unclear"),
        ("name,DN\nroof,1\nland,0\n", "line 2: its columns are unclear"),
        ("屋顶,10\n空地,20\n".encode("gbk"), "save it as CSV UTF-8"),
        ("", "2 to 254 classes"),
    ],
)
def test_an_unclear_class_file_is_not_guessed(tile_with, content, cause):
    error = tile_with(content).error
    assert error.startswith("classes.csv: ")
    assert cause in error
