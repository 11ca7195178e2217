"""The building models that come with the package."""

from pathlib import Path

import pytest

from tests.helpers.builders import draw_houses, north_up, read_band, street_plan, write_raster


@pytest.mark.parametrize(("name", "megabytes"), [("buildings", 4), ("buildings-large", 30)])
def test_a_bundled_model_is_small_and_credits_its_data(rsnas, name, megabytes):
    card = rsnas("info", name).record
    assert card["bytes"] < megabytes * 1e6
    datasets = card["provenance"]["dataset"].split(", ")
    for source in (*datasets, "Roboflow Universe", "OpenStreetMap contributors", "not established"):
        assert source in card["description"]


@pytest.mark.parametrize("name", ["buildings", "buildings-large"])
def test_one_band_runs_as_three_equal_ones(rsnas, name):
    gray = draw_houses(96, 96, street_plan(96, 96))[:1]
    write_raster(Path("one.tif"), gray)
    write_raster(Path("three.tif"), gray.repeat(3, axis=0))
    outcome = rsnas("segment", "one.tif", "three.tif", "-m", name, "--probabilities", "-o", "out")
    one, three = (read_band(record["probabilities"]) for record in outcome.records)
    assert (one == three).all()


def test_the_bundled_model_enlarges_gf2_and_refuses_sentinel_2(rsnas):
    pixels = draw_houses(96, 96, street_plan(96, 96))
    write_raster(Path("gf2.tif"), pixels, transform=north_up(0.8))
    write_raster(Path("s2.tif"), pixels, transform=north_up(10))
    record = rsnas("segment", "gf2.tif", "-m", "buildings", "-o", "out").record
    assert record["resampled"] == "0.8 m to 0.5 m"
    assert "far too coarse" in rsnas("segment", "s2.tif", "-o", "out").error


def test_the_bundled_model_finds_the_buildings_of_an_unseen_dataset(rsnas, data):
    record = rsnas("evaluate", "buildings", "--truth", data / "buildings/whu").record
    assert record["iou"]["building"] > 0.7


def test_the_robust_recipe_widens_the_range_of_pixel_sizes(rsnas, few_tiles):
    options = ("--recipe", "robust", "--resolution", 0.5, "--epochs", 1, "--crop-size", 32)
    assert rsnas("train", few_tiles, *options, "-o", "run").record
    assert rsnas("info", "run").record["imagery"]["pixel_size"] == [0.45, 1.0]


def test_segment_uses_the_bundled_model_by_default_and_finds_real_buildings(rsnas, data):
    site = data / "buildings/whu"
    assert rsnas("segment", site / "images/1009.jpg", "-o", "out").record["polygons"] > 10
    assert rsnas("evaluate", "out", "--truth", site / "labels").record["iou"]["building"] > 0.5
