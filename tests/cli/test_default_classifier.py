"""`rsnas classify` without `-m`, on the imagery that its model is for and on other imagery."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from rsnas import api
from tests.helpers.builders import north_up, read_band, write_raster
from tests.helpers.classifiers import write_picture

HAZY_GREEN = (40, 70, 80)


def write_scene(side=64, pixel_size=10, bands=3, color=HAZY_GREEN):
    pixels = np.tile(np.array(color, np.uint8)[:bands, None, None], (1, side, side))
    return write_raster(Path("a.tif"), pixels, transform=north_up(pixel_size))


def test_it_is_small_and_accurate_on_eurosat(rsnas, data):
    card = rsnas("info", "scenes").record
    assert card["parameters"] <= 1_000_000
    assert card["imagery"]["pixel_size"] == [10, 10]
    records = rsnas("classify", data / "scenes/eurosat/test").records
    accuracy = np.mean([record["label"] == Path(record["input"]).parent.name for record in records])
    assert accuracy >= 0.975
    assert accuracy == pytest.approx(rsnas("info").records[-1]["scores"]["EuroSAT"], abs=0.002)
    assert np.mean(["warning" in record for record in records]) < 0.002


def test_the_record_says_what_it_is_for_beside_a_folder_of_its_name(rsnas):
    write_picture(Path("scenes/a.png"), HAZY_GREEN, (64, 64))
    for options in ((), ("-m", "scenes")):
        record = rsnas("classify", "scenes", *options).record
        assert "10 m RGB" in record["model"]
        assert "warning" not in record
    assert api.classify("scenes")[0]["label"] == record["label"]


@pytest.mark.parametrize(
    ("scene", "options", "cause"),
    [
        ({"side": 512, "pixel_size": 0.3}, (), "pixels are 0.3 m wide"),
        ({"side": 32}, (), "320 m would get one class"),
        ({"side": 256}, (), "2560 m would get one class"),
        ({"bands": 1}, (), "grey"),
        ({"pixel_size": 20}, ("--grid", "-o", "out"), "pixels are 20 m wide"),
        ({"pixel_size": 0.3}, ("--grid", "-o", "out"), "pixels are 0.3 m wide"),
        ({}, ("--grid", "--cell", 320, "-o", "out"), "320 m would get one class"),
    ],
)
def test_other_imagery_is_refused_unless_the_model_is_named(rsnas, scene, options, cause):
    path = write_scene(**scene)
    assert cause in rsnas("classify", path, *options).error
    assert not Path("out").exists()
    assert cause in rsnas("classify", path, "-m", "scenes", *options).record["warning"]


@pytest.mark.parametrize(
    ("color", "side", "doubt"), [(HAZY_GREEN, 256, "squares of 64"), ((20, 40, 20), 64, "haze")]
)
def test_a_picture_that_may_be_other_imagery_gets_a_warning(rsnas, color, side, doubt):
    path = write_picture(Path("a.png"), color, (side, side))
    assert doubt in rsnas("classify", path).record["warning"]


@pytest.mark.parametrize("form", ["as published", "without haze", "reflectance"])
def test_the_cells_of_a_mosaic_of_eurosat_get_their_classes(rsnas, data, form):
    folders = sorted((data / "scenes/eurosat/test").iterdir())
    rows = [[np.asarray(Image.open(f)) for f in sorted(each.iterdir())[:8]] for each in folders]
    pixels = np.vstack([np.hstack(row) for row in rows]).transpose(2, 0, 1)
    if form == "without haze":
        pixels = (pixels - np.array([15, 30, 55])[:, None, None]).clip(1).astype(np.uint8)
    elif form == "reflectance":
        pixels = (pixels * (2750 / 255) + 1000).astype(np.uint16)
    path = write_raster(Path("a.tif"), pixels, transform=north_up(10))
    record = rsnas("classify", path, "--grid", "-o", "out").record
    assert np.mean(read_band(record["raster"]) == np.arange(10)[:, None]) > 0.9
    assert ("warning" in record) == (form != "as published")
