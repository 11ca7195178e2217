"""The mask, the layer, the preview and the record of `rsnas segment` show the same things."""

from pathlib import Path

import geopandas
import numpy as np
import pytest
import rasterio.features
from PIL import Image
from scipy import ndimage

from rsnas.card import LabelClass
from rsnas.inference.sliding_window import Region
from rsnas.polygonize import buildings
from tests.helpers.builders import draw_houses, north_up, read_band, stub_model, write_raster
from tests.helpers.towns import noise

# The stub gives this red a probability of 0.73.
UNSURE = 121
COVER = tuple(LabelClass(name=name, color="#00ff00") for name in ("rock", "wood", "lake"))


@pytest.fixture
def segment(rsnas, stub):
    def run(pixels, *options, model=stub, **profile):
        scene = write_raster(Path("a.tif"), pixels, **profile)
        return rsnas("segment", scene, "-m", model, "-o", "out", "--overwrite", *options)

    return run


@pytest.fixture
def small_windows(monkeypatch):
    """Make a small scene cross many windows and batches."""
    monkeypatch.setattr(Region, "native_window_size", lambda self, card: 64)
    monkeypatch.setattr(buildings, "_BATCH_PIXELS", 5000)


@pytest.fixture
def cover():
    return stub_model(Path("cover.onnx"), kind="cover", classes=COVER)


def sure_and_unsure():
    """Return a house of 100 m², an unsure one of 150 m², and a shed of 2.25 m²."""
    pixels = draw_houses(64, 64, [(5, 5, 25, 25), (50, 5, 53, 8)])
    pixels[0, 40:60, 30:60] = UNSURE
    return pixels


def painted(classes):
    return np.where(np.arange(3)[:, None, None] == classes, np.uint8(220), np.uint8(20))


def rasterized_layer(shape, names=("background", "building")):
    layer = geopandas.read_file("out/a.gpkg")
    shapes = zip(layer.geometry, map(names.index, layer["class"]), strict=True)
    return rasterio.features.rasterize(shapes, shape, transform=north_up())


def test_the_confidence_threshold_of_a_stored_model_loses_no_building(segment):
    model = stub_model(Path("m.onnx"), thresholds={"confidence": 0.8})
    record = segment(sure_and_unsure(), model=model).record
    assert (record["polygons"], record["area_m2"]["building"]) == (2, 250)
    assert record["dropped_buildings"] == {"min_area": 1, "min_confidence": 0}
    assert geopandas.read_file("out/a.gpkg").area_m2.sum() == pytest.approx(250)


@pytest.mark.parametrize(
    ("option", "value", "counts"),
    [("min_confidence", 0.8, [1, 1]), ("threshold", 0.8, [1, 0])],
)
def test_what_an_option_drops_leaves_every_output_and_is_counted(segment, option, value, counts):
    flag = "--" + option.replace("_", "-")
    record = segment(sure_and_unsure(), flag, value, "--preview", "--probabilities").record
    assert (record["polygons"], record["area_m2"]["building"]) == (1, 100)
    assert list(record["dropped_buildings"].values()) == counts
    assert record["dropped_m2"] == {"min_area": 2.2, "min_confidence": 0, option: 150}
    assert (read_band("out/a.mask.tif") == rasterized_layer((64, 64))).all()
    assert np.array(Image.open("out/a.preview.png"))[50, 45].tolist() == [128, 0, 0]
    assert read_band("out/a.probability.tif")[50, 45] == pytest.approx(0.73, abs=0.01)


def test_a_lower_threshold_finds_more_buildings(segment):
    pixels = sure_and_unsure()
    pixels[0, 40:60, 30:60] = 119  # a probability of 0.27
    assert segment(pixels).record["polygons"] == 1
    record = segment(pixels, "--threshold", 0.2).record
    assert (record["polygons"], record["area_m2"]["building"]) == (2, 250)


@pytest.mark.parametrize("flag", ["--threshold", "--min-confidence"])
def test_the_thresholds_are_refused_for_land_cover(segment, cover, flag):
    outcome = segment(sure_and_unsure(), "--polygons", flag, 0.6, model=cover)
    assert (outcome.code, f"{flag} does not apply" in outcome.stderr) == (2, True)


def blobs(shape=(200, 260)):
    """Return random buildings with holes, outlines and unsure parts."""
    red = np.digitize(noise(1, shape, 2), [125, 170])
    red = np.array([20, UNSURE, 220], np.uint8)[red]
    return np.stack([red, noise(2, shape, 2) // 3 * 2, red])


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("options", [[], ["--min-area", 30], ["--min-confidence", 0.8]])
def test_the_mask_is_the_raw_polygons_pixel_for_pixel(segment, options):
    valid = noise(3, (200, 260), 3) > 30
    record = segment(blobs(), "--shape", "raw", *options, mask=valid).record
    expected = np.where(valid, rasterized_layer(valid.shape), 255)
    assert (read_band("out/a.mask.tif") == expected).all()
    assert record["area_m2"]["building"] == pytest.approx((expected == 1).sum() / 4, abs=0.1)


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("min_area", [4, 10, 20])
def test_a_building_that_squaring_shrinks_under_the_minimum_leaves_the_mask(segment, min_area):
    pixels = draw_houses(300, 300, [])
    pixels[0, noise(4, (300, 300), 2) > 190] = 220
    record = segment(pixels, "--min-area", min_area).record
    assert ndimage.label(read_band("out/a.mask.tif"))[1] == record["polygons"]
    dropped = record["dropped_buildings"]["min_area"]
    assert ndimage.label(pixels[0] > 120)[1] == record["polygons"] + dropped
    assert geopandas.read_file("out/a.gpkg").area_m2.min() >= min_area


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("pixel", [0.13, 0.35, 1.0])
def test_a_resampled_mask_keeps_no_rim_of_a_dropped_building_or_a_filled_hole(segment, pixel):
    def box(*meters):
        return tuple(round(edge / pixel) for edge in meters)

    sheds = [box(x, y, x + 5, y + 5) for x in range(3, 70, 9) for y in range(40, 70, 9)]
    pixels = draw_houses(*box(80, 80), [box(5, 5, 35, 30), *sheds])
    left, top, right, bottom = box(14, 14, 19, 19)
    pixels[0, top:bottom, left:right] = 20
    record = segment(pixels, "--min-area", 50, transform=north_up(pixel)).record
    mask = read_band("out/a.mask.tif")
    assert (ndimage.label(mask == 1)[1], ndimage.label(mask == 0)[1]) == (1, 1)
    assert record["area_m2"]["building"] == pytest.approx(750, rel=0.02)
    assert record["dropped_buildings"]["min_area"] == len(sheds)
    assert record["dropped_m2"]["min_area"] == pytest.approx(25 * len(sheds), rel=0.1)


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("pattern", ["checkers", "random"])
def test_speckled_land_cover_keeps_no_region_under_the_minimum(segment, cover, pattern):
    classes = np.indices((210, 230)).sum(axis=0) % 2 + 1
    if pattern == "random":
        classes = np.random.default_rng(0).choice(3, classes.shape, p=[0.3, 0.3, 0.4])
    options = ["--polygons", "--min-area", 25, "--shape", "raw"]
    record = segment(painted(classes), *options, model=cover).record
    layer = geopandas.read_file("out/a.gpkg")
    assert layer.area_m2.min() >= 25
    mask = read_band("out/a.mask.tif")
    assert (mask == rasterized_layer(mask.shape, ("rock", "wood", "lake"))).all()
    for name, area in layer.groupby("class").area_m2.sum().items():
        assert record["area_m2"][name] == pytest.approx(area, abs=0.1)
    assert record["dropped_m2"]["min_area"] == pytest.approx((mask != classes).sum() / 4, abs=0.1)


def test_a_minimum_of_a_hectare_sieves_a_field_of_half_a_hectare(segment, cover):
    classes = np.zeros((400, 400), int)
    classes[100:200, 100:300] = 1
    record = segment(painted(classes), "--polygons", "--min-area", 10_000, model=cover).record
    assert (record["polygons"], record["area_m2"]["wood"]) == (1, 0)
    too_large = segment(painted(classes), "--polygons", "--min-area", 1e9, model=cover)
    assert "at most 16384" in too_large.error


def test_evaluate_scores_a_model_by_the_buildings_that_segment_delivers(rsnas, segment):
    model = stub_model(Path("m.onnx"), thresholds={"confidence": 0.8})
    pixels = sure_and_unsure()
    assert segment(pixels, model=model).record["area_m2"]["building"] == 250
    write_raster(Path("set/images/a.tif"), pixels)
    write_raster(Path("set/labels/a.tif"), read_band("out/a.mask.tif") * np.uint8(255))
    record = rsnas("evaluate", model, "--truth", "set").record
    assert record["objects"]["f1"] == 1
    assert record["iou"]["building"] == 1
