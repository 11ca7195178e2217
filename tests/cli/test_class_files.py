"""`--classes` with a CSV file, as people and spreadsheets save it."""

from pathlib import Path

import numpy as np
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
MASK = PIXELS[0] > 120


@pytest.fixture
def tile_with(rsnas):
    """Tile a scene with a class file of the given content. Its labels hold 10 and 20."""

    def run(content, labels="cover.tif", *arguments):
        Path("classes.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        labelling = ("--labels", labels, "--classes", "classes.csv", *arguments)
        return rsnas("tile", write_raster(Path("a.tif"), PIXELS), *labelling, "-o", "tiles")

    write_raster(Path("cover.tif"), np.where(MASK, np.uint8(10), np.uint8(20)))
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
def test_class_files_from_windows_and_spreadsheets_give_the_same_classes(rsnas, tile_with, text):
    assert tile_with(text).record["kind"] == "cover"
    assert rsnas("info", "tiles").record["classes"] == [
        {"name": "屋顶", "colour": "#ff0000", "value": 10},
        {"name": "open land", "colour": "#00ff00", "value": 20},
    ]
    assert class_pixels(rsnas) == {"屋顶": MASK.sum(), "open land": (~MASK).sum()}


def test_a_class_file_names_the_values_of_a_field(rsnas, tile_with):
    halves = [ground_box(0, 0, 28, 128), ground_box(28, 0, 128, 128)]
    write_polygons(Path("a.gpkg"), halves, code=[20, 10])
    assert tile_with("roof,10\nland,20", "a.gpkg", "--label-field", "code").record
    assert class_pixels(rsnas) == {"roof": 100 * 128, "land": 28 * 128}


def test_a_second_text_column_in_a_class_file_is_ignored(tile_with):
    write_raster(Path("indices.tif"), MASK.astype(np.uint8))
    record = tile_with("name,category\nfield,natural\nroof,built\n", "indices.tif").record
    assert record["kind"] == "cover"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("name,value\nroof,10\nland,\n", "line 3 has no value"),
        ("roof,10\nland,10\n", "lines 1 and 2 have the value 10"),
        ("name,value\nroof,10\nland,1.000\n", "line 3: '1.000' is not an integer"),
        ("name,colour\nroof,red\nland,green\n", "line 2: 'red' is not a colour"),
        ("roof,255,0,0\nland,0,255,0\n", "line 1: its columns are unclear"),
        ("name,DN\nroof,1\nland,0\n", "line 2: its columns are unclear"),
        ("屋顶,10\n空地,20\n".encode("gbk"), "save it as CSV UTF-8"),
        ("", "2 to 254 classes"),
    ],
)
def test_an_ambiguous_class_file_is_refused_with_its_cause(tile_with, content, cause):
    error = tile_with(content).error
    assert error.startswith("classes.csv: ")
    assert cause in error
