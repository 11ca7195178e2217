"""How inputs are named: unusual file names, folders, links, and lists on stdin."""

import os
import sys
from pathlib import Path

import pytest

from tests.helpers.builders import (
    draw_houses,
    ground_box,
    street_plan,
    write_polygons,
    write_raster,
)

HOUSES = street_plan(128, 128)
PIXELS = draw_houses(128, 128, HOUSES)

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs any file name, and symlinks")


def write_scene(name):
    return write_raster(Path(name), PIXELS)


def inputs(outcome, status="ok"):
    return [record["input"] for record in outcome.records if record["status"] == status]


@on_linux
@pytest.mark.parametrize("layer", ["gpkg", "shp", "geojson", "fgb", "parquet"])
def test_unusual_file_names_pass_through_segment_and_evaluate(rsnas, stub, layer):
    names = ["A.TIF", "old town.v2.Tiff", "北京 朝阳.tif", "a!b #1 [50%]?;'.tif"]
    for name in names:
        write_scene("a.tif").rename(Path(name))
    truth = write_polygons(Path("真值.gpkg"), [ground_box(*box) for box in HOUSES])
    outcome = rsnas("segment", ".", "-m", stub, "-f", layer, "-o", "输出 1")
    assert inputs(outcome) == sorted(names), outcome.stderr
    stems = {path.stem for path in Path("输出 1").glob(f"*.{layer}")}
    assert stems == {name.rpartition(".")[0] for name in names}
    evaluated = rsnas("evaluate", "输出 1", "--truth", truth)
    assert (evaluated.record["images"], evaluated.record["objects"]["f1"]) == (4, 1)


def test_sidecars_hidden_files_and_system_folders_are_not_scenes(rsnas):
    write_scene("in/a.tif")
    junk = "._a.tif .DS_Store Thumbs.db desktop.ini a.tfw a.tif.aux.xml a.tif.ovr .git/b.png"
    for name in [*junk.split(), "__MACOSX/b.tif", "@eaDir/a.tif/THUMB.jpg", "$RECYCLE.BIN/$R.tif"]:
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).write_text("junk")
    assert rsnas("info", "in").record["input"] == str(Path("in/a.tif"))


@on_linux
def test_symlinks_are_followed_once_and_broken_ones_are_reported(rsnas, stub):
    for name in ("in/a/1.tif", "in/b/2.tif", "drive/3.tif", "beside.tif"):
        write_scene(name)
    links = {"a/here": ".", "a/up": "../..", "a/b": "../b", "b/a": "../a", "more": "../drive"}
    for name, target in (links | {"gone.tif": "nowhere.tif", "self.tif": "self.tif"}).items():
        Path("in", name).symlink_to(target)
    outcome = rsnas("segment", "in", "-m", stub, "-o", "in/out")
    assert inputs(outcome) == ["in/a/1.tif", "in/b/2.tif", "in/more/3.tif"]
    assert inputs(outcome, "failed") == ["in/gone.tif", "in/self.tif"]


@on_linux
def test_a_file_name_that_is_not_utf8_fails_alone(rsnas, stub):
    write_scene("in/a.tif").rename(os.fsdecode("in/北京.tif".encode("gbk")))
    write_scene("in/a.tif")
    outcome = rsnas("segment", "in", "-m", stub, "-o", "out")
    assert inputs(outcome) == ["in/a.tif"]
    assert "not UTF-8" in outcome.records[1]["error"]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffin/a, b.tif\r\nin/北京.tif\r\n\r\n",
        '"in/a, b.tif",,\r\n,,\r\nin/北京.tif,,',
        '"in\\a, b.tif"\rin\\北京.tif\r',
        " in/a, b.tif\u00a0\n\t\nin/北京.tif;\n",
    ],
)
def test_stdin_lists_from_windows_and_spreadsheets_are_read(rsnas, text):
    paths = [str(write_scene("in/a, b.tif")), str(write_scene("in/北京.tif"))]
    outcome = rsnas("info", "-", stdin=text.encode())
    assert (outcome.code, inputs(outcome)) == (0, paths)


def test_a_stdin_list_in_utf16_is_refused_with_the_remedy(rsnas):
    outcome = rsnas("info", "-", stdin="a.tif\r\n".encode("utf-16"))
    assert (outcome.code, outcome.records) == (2, [])
    assert "save it as UTF-8" in outcome.stderr
