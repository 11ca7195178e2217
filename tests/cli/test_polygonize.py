"""`rsnas polygonize` on masks as other tools save them, and `rsnas segment` on a mask."""

from pathlib import Path

import cv2
import geopandas
import numpy as np
import pytest
import rasterio
import shapely
from PIL import Image

from rsnas.commands import polygonize as command
from rsnas.datasets.classes import classes_from_names
from tests.helpers.builders import (
    draw_houses,
    ground_box,
    north_up,
    read_band,
    stub_model,
    write_raster,
)
from tests.helpers.towns import noise

# Houses of 80 m². The first two share a wall.
HOUSES = [(8, 8, 28, 24), (28, 8, 48, 24), (70, 8, 90, 24), (8, 60, 28, 76)]
IDS = np.zeros((96, 128), np.int32)
for _number, (_left, _top, _right, _bottom) in enumerate(HOUSES, start=1):
    IDS[_top:_bottom, _left:_right] = _number
BINARY = (IDS > 0).astype(np.uint8)
PROBS = cv2.GaussianBlur(BINARY.astype(np.float32), (0, 0), 1.5)
# Two areas of class 1 and two of class 2, beside each other.
CLASSES = np.repeat(np.uint8([[1, 2, 1, 2, 3]]), 20, axis=1).repeat(40, axis=0)


@pytest.fixture
def polygonize(rsnas):
    def run(pixels, *options, name="a.tif", **profile):
        mask = write_raster(Path(name), pixels, **profile)
        return rsnas("polygonize", mask, "-o", "out", "--overwrite", *options)

    return run


def layer(path="out/a.gpkg"):
    return geopandas.read_file(path, layer=0)


def with_strip(pixels, value):
    """Put a value in the last 16 columns, which have no house."""
    pixels = pixels.copy()
    pixels[:, -16:] = value
    return pixels


BUILDING_MASKS = {
    "0 and 1": ("binary", BINARY, {}),
    "0 and 255": ("binary", BINARY * 255, {}),
    "0 as nodata": ("binary", BINARY * 255, {"nodata": 0}),
    "255 to ignore": ("binary", with_strip(BINARY, 255), {}),
    "floats": ("binary", BINARY.astype(np.float32), {}),
    "red": ("binary", BINARY * np.uint8([255, 0, 0])[:, None, None], {}),
    "probabilities": ("probability", PROBS, {}),
    "with NaN": ("probability", with_strip(PROBS, np.nan), {}),
    "with untagged fill": ("probability", with_strip(PROBS, -9999), {}),
    "transparent at 0": ("probability", PROBS * BINARY, {"nodata": 0}),
    "softmax": ("probability", np.stack([1 - PROBS, PROBS]), {}),
    "bytes": ("probability", np.uint8(PROBS * 255 + 0.5), {}),
    "percent": ("probability", np.uint8(PROBS * 100 + 0.5), {}),
    "percent under 100": ("probability", np.uint8(PROBS * 97 + 0.5), {}),
    "three equal bands": ("probability", np.stack([PROBS] * 3), {}),
    "16 bits": ("probability", np.uint16(PROBS * 65535 + 0.5), {}),
}


@pytest.mark.parametrize("case", BUILDING_MASKS)
def test_every_way_to_save_buildings_gives_the_same_footprints(rsnas, stub, polygonize, case):
    mask_type, pixels, profile = BUILDING_MASKS[case]
    assert polygonize(pixels, **profile).record["mask_type"] == mask_type
    found = layer()
    assert sorted(found.area) == pytest.approx([80, 80, 160], abs=2)
    assert shapely.get_num_coordinates(found.geometry).tolist() == [5, 5, 5]
    assert not found.cut.any()
    assert found.confidence.notna().all() == ("review" in found) == (mask_type == "probability")
    if pixels.ndim == 2 and "fill" not in case:
        assert "rsnas polygonize" in rsnas("segment", "a.tif", "-m", stub, "-o", "no").error


def test_a_jpeg_mask_with_a_world_file_keeps_its_place(rsnas, stub):
    Image.fromarray(BINARY * 255).save("a.jpg", quality=80)
    Path("a.jgw").write_text("0.5\n0\n0\n-0.5\n500000.25\n4999999.75\n")
    assert rsnas("polygonize", "a.jpg", "--resolution", 0.5, "-o", "a.fgb").record["polygons"] == 3
    found = layer("a.fgb")
    assert sorted(found.area_m2) == pytest.approx([80, 80, 160], abs=2)
    assert found.total_bounds == pytest.approx(ground_box(8, 8, 90, 76).bounds, abs=0.2)
    assert "rsnas polygonize" in rsnas("segment", "a.jpg", "-m", stub, "-o", "no").error


@pytest.mark.parametrize(
    ("dtype", "step", "background"),
    [(np.uint8, 1, 0), (np.int32, 100_000, 0), (np.float32, 7, 0), (np.int16, 1, -9999)],
)
def test_instances_stay_apart_and_keep_their_ids(polygonize, dtype, step, background):
    record = polygonize(np.where(IDS, IDS * step, background).astype(dtype)).record
    assert (record["mask_type"], record["nodata_share"]) == ("instances", 0)
    found = layer().sort_values("instance")
    assert found.instance.tolist() == [step, 2 * step, 3 * step, 4 * step]
    expected = [ground_box(*house) for house in HOUSES]
    assert shapely.hausdorff_distance(found.geometry.to_numpy(), expected).max() < 0.01


def test_ids_may_count_from_0_on_a_ground_of_minus_1(polygonize):
    assert polygonize(IDS.astype(np.int16) - 1).record["nodata_share"] == 0
    assert sorted(layer().instance) == [0, 1, 2, 3]


def test_a_mask_that_is_black_on_white_gets_a_warning(polygonize):
    assert "--building-value" in polygonize(255 - BINARY * 255).record["warning"]
    assert polygonize(255 - BINARY * 255, "--building-value", 0).record["polygons"] == 3


@pytest.mark.parametrize("seed", range(3))
def test_raw_polygons_of_random_instances_are_the_regions_of_gdal(polygonize, monkeypatch, seed):
    monkeypatch.setattr(command, "WINDOW_SIZE", 32)
    ids = np.maximum(noise(seed, (70, 90), 3).astype(np.int32) // 40 - 1, 0) * 1000
    assert polygonize(ids, "--mask-type", "instances", "--shape", "raw", "--min-area", 0).record
    with rasterio.open("a.tif") as raster:
        regions = rasterio.features.shapes(ids, ids > 0, transform=raster.transform)
    expected = [(value, shapely.geometry.shape(shape)) for shape, value in regions]
    found = layer()
    assert len(found) == len(expected)
    for value, polygon in expected:
        assert found.geom_equals(polygon)[found.instance == value].any()


def test_classes_are_named_by_their_values_or_by_the_user(polygonize):
    record = polygonize(CLASSES).record
    assert (record["mask_type"], record["polygons"]) == ("classes", 5)
    assert record["area_m2"] == {"class 1": 400, "class 2": 400, "class 3": 200}
    assert polygonize(CLASSES, "--classes", "wood=2,background=1,lake=3").record
    assert sorted(layer()["class"]) == ["lake", "wood", "wood"]
    assert polygonize(CLASSES, "--building-value", 3).record["mask_type"] == "binary"
    assert layer().geometry.item().equals(ground_box(80, 0, 100, 40))
    assert "does not apply" in polygonize(CLASSES, "--threshold", 0.3).error


def test_a_tile_with_one_class_is_read_as_the_others_of_its_batch(rsnas):
    for name, pixels in {"a": CLASSES, "b": CLASSES[:, ::-1], "c": BINARY}.items():
        write_raster(Path(f"masks/{name}.tif"), pixels)
    records = rsnas("polygonize", "masks", "-o", "out").records
    assert [record["mask_type"] for record in records] == ["classes"] * 3
    assert records[2]["area_m2"]["class 1"] == 320


def test_tiles_of_one_colour_each_are_no_buildings_if_the_colours_differ(rsnas):
    for name, color in {"a": (255, 0, 0), "b": (0, 0, 255)}.items():
        write_raster(Path(f"masks/{name}.tif"), BINARY * np.uint8(color)[:, None, None])
    assert all("--classes" in r["error"] for r in rsnas("polygonize", "masks", "-o", "out").records)
    assert rsnas("polygonize", "masks", "--classes", "gid5", "-o", "out").code == 0
    assert set(layer("out/b.gpkg")["class"]) == {"water"}


def test_threshold_and_min_confidence_apply_to_probabilities(polygonize):
    probs = np.float32([0, 0.9, 0.9, 0.6, 0.3])[IDS]
    assert polygonize(probs).record["polygons"] == 2
    assert polygonize(probs, "--threshold", 0.2).record["polygons"] == 3
    record = polygonize(probs, "--min-confidence", 0.7).record
    assert (record["polygons"], record["dropped_m2"]["min_confidence"]) == (1, 80)
    assert "does not apply" in polygonize(BINARY, "--threshold", 0.2).error
    assert polygonize(BINARY * 0, "--threshold", 0.2).record["polygons"] == 0


@pytest.mark.parametrize("kind", ["buildings", "cover"])
def test_the_probabilities_of_segment_give_its_polygons_again(rsnas, kind):
    card = {"thresholds": {"building": 0.2, "outline": 0.7}}
    if kind == "cover":
        card = {"kind": kind, "classes": classes_from_names(["rock", "wood"])}
    pixels = draw_houses(96, 128, HOUSES, outlines=True)
    pixels[0, 60:76, 70:90] = 119  # a probability of 0.27
    if kind == "cover":
        pixels[1] = 240 - pixels[0]
    scene = write_raster(Path("a.tif"), pixels)
    model = stub_model(Path("model.onnx"), **card)
    assert rsnas("segment", scene, "-m", model, "--polygons", "--probabilities", "-o", "out").record
    assert rsnas("polygonize", "out", "-o", "again").code == 0
    assert len(layer()) == (5 if kind == "buildings" else 4)
    assert layer("again/a.probability.gpkg").equals(layer())
    assert layer("again/a.mask.gpkg").area.sum() == pytest.approx(layer().area.sum())
    assert "rsnas polygonize" in rsnas("segment", "out/a.mask.tif", "-m", model, "-o", "no").error


def test_an_empty_mask_gives_an_empty_layer(polygonize):
    for dtype in (np.uint8, np.float32):
        assert polygonize(np.zeros((9, 9), dtype)).record["polygons"] == len(layer()) == 0


@pytest.mark.parametrize(
    ("pixels", "remedy"),
    [
        (np.stack([noise(seed, (64, 64), 1) for seed in range(3)]), "rsnas segment"),
        (noise(0, (64, 64), 1), "rsnas segment"),
        (noise(0, (64, 64), 1).astype(np.uint16) * 8, "rsnas segment"),
        (np.stack([BINARY] * 5), "gdal_translate -b"),
        (np.stack([BINARY] * 3).astype(np.float32), "gdal_translate -b"),
        (PROBS * 12 - 6, "sigmoid"),
        (np.float32(IDS * 3.3), "threshold them"),
        (np.uint8([[0, 1], [2, 3]]).repeat(20, axis=0).repeat(20, axis=1), "--mask-type"),
    ],
    ids=[
        "colour",
        "grey",
        "11 bits",
        "five bands",
        "not one-hot",
        "logits",
        "heights",
        "ambiguous",
    ],
)
def test_what_is_no_mask_or_is_ambiguous_is_refused(polygonize, pixels, remedy):
    assert remedy in polygonize(pixels).error
    assert not Path("out/a.gpkg").exists()


def test_grey_imagery_in_a_wide_collar_is_no_mask(rsnas):
    pixels = np.pad(noise(0, (40, 40), 1), 60)
    model = stub_model(Path("model.onnx"))
    scene = write_raster(Path("a.tif"), np.stack([pixels] * 3))
    assert rsnas("segment", scene, "-m", model, "-o", "out").record
    assert (read_band("out/a.mask.tif") == 1).any()


def test_a_batch_resumes_and_one_bad_mask_fails_alone(rsnas):
    write_raster(Path("masks/a.tif"), BINARY)
    Path("masks/b.tif").write_text("broken")
    for status in ("ok", "skipped"):
        outcome = rsnas("polygonize", "masks", "-o", "out", "--skip-existing")
        assert [record["status"] for record in outcome.records] == [status, "failed"]
    assert "already exists" in rsnas("polygonize", "masks/a.tif", "-o", "out").error
    assert rsnas("polygonize", "masks", "-o", "one.gpkg").code == 2


def write_halves(pixels, **profile):
    """Cut a mask through its third house."""
    write_raster(Path("in/west.tif"), pixels[..., :80], **profile)
    east = north_up(left=north_up().c + 40)
    write_raster(Path("in/east & more.tif"), pixels[..., 80:], transform=east, **profile)


@pytest.mark.parametrize("name", BUILDING_MASKS)
def test_a_mosaic_gives_the_polygons_of_the_whole_mask(rsnas, polygonize, name):
    mask_type, pixels, profile = BUILDING_MASKS[name]
    whole = polygonize(pixels, **profile).record
    write_halves(pixels, **profile)
    record = rsnas("polygonize", "in", "--mosaic", "-o", "joined").record
    assert (record["input"], record["mask_type"]) == ("mosaic", mask_type)
    assert record["area_m2"] == whole["area_m2"]
    assert layer("joined/mosaic.gpkg").equals(layer())
    assert not list(Path("joined").rglob("*.vrt"))


def test_a_gap_in_a_mosaic_is_nodata_and_an_earlier_mask_covers_a_later(rsnas):
    write_raster(Path("a.tif"), BINARY[:, :80])
    write_raster(Path("b.tif"), np.ones((96, 40), np.uint8))
    write_raster(Path("c.tif"), BINARY[:, :28], transform=north_up(left=north_up().c + 50))
    record = rsnas("polygonize", "a.tif", "b.tif", "c.tif", "--mosaic", "-o", "a.gpkg").record
    assert record["nodata_share"] == pytest.approx(20 / 128, abs=1e-3)
    houses = layer("a.gpkg")
    assert sorted(houses.area_m2) == [40, 80, 80, 80, 160]
    assert 40 in houses.area_m2[houses.cut].tolist()


def write_row(masks, **profile):
    """Write masks side by side. None leaves a gap."""
    for index, mask in enumerate(masks):
        if mask is not None:
            place = north_up(left=north_up().c + 64 * index)
            write_raster(Path(f"in/{index:02}.tif"), mask, transform=place, **profile)


@pytest.mark.parametrize(("usual", "odd", "named"), [(1, 255, "03.tif"), (255, 1, "00.tif")])
def test_a_mosaic_of_masks_of_1_and_of_255_loses_no_building_silently(rsnas, usual, odd, named):
    write_row([BINARY * (odd if index == 3 else usual) for index in range(14)])
    command = ("polygonize", "in", "--mosaic", "-o", "out")
    assert f"{named}: marks buildings with 255" in rsnas(*command).error
    assert rsnas(*command, "--building-value", 1).record["status"] == "ok"


def test_a_mosaic_ignores_255_beside_1_and_in_a_mask_of_nothing_else(rsnas):
    with_margin = BINARY.copy()
    with_margin[80:] = 255
    write_row([BINARY, with_margin, np.full_like(BINARY, 255)])
    record = rsnas("polygonize", "in", "--mosaic", "-o", "out").record
    assert record["area_m2"]["building"] == 2 * 320


@pytest.mark.parametrize("value", [1, 255])
def test_a_gap_between_masks_whose_nodata_is_255_is_no_building(rsnas, value):
    write_row([BINARY * value, None, BINARY * value], nodata=255)
    record = rsnas("polygonize", "in", "--mosaic", "-o", "out").record
    assert record["area_m2"]["building"] == 2 * 320
    assert record["nodata_share"] == pytest.approx(1 / 3, abs=1e-3)


def test_a_mosaic_refuses_masks_that_are_unlike(rsnas):
    write_raster(Path("a.tif"), BINARY)
    write_raster(Path("nodata.tif"), BINARY, nodata=255)
    write_raster(Path("coarse.tif"), BINARY, transform=north_up(0.52))
    write_raster(Path("plain.tif"), BINARY, crs=None)
    for name in ("nodata.tif", "coarse.tif", "plain.tif"):
        error = rsnas("polygonize", "a.tif", name, "--mosaic", "-o", "out").error
        assert error.startswith(name) and "drop --mosaic" in error
    write_raster(Path("photo.tif"), noise(0, (3, 96, 128), 1))
    assert rsnas("polygonize", "photo.tif", "--mosaic", "-o", "out").error.startswith("mosaic: ")


@pytest.mark.parametrize("crs", ["EPSG:22700", "EPSG:32600", "+proj=eqc +R=3396190"])
def test_a_crs_without_a_way_to_wgs_84_is_measured_in_its_own_units(polygonize, crs):
    assert polygonize(BINARY, crs=crs).record["area_m2"]["building"] == 320
    assert "CRS cannot be converted" in polygonize(BINARY, "--format", "geojson", crs=crs).error


def test_a_palette_that_cannot_be_used_is_refused(rsnas):
    path = write_raster(Path("a.img"), BINARY.astype(np.float32))
    with rasterio.open(path, "r+") as raster:
        raster.write_colormap(1, {0: (0, 0, 0, 255), 1: (255, 0, 0, 255)})
    # A VRT may keep the tag without the table.
    Path("b.vrt").write_text(
        '<VRTDataset rasterXSize="8" rasterYSize="8"><VRTRasterBand dataType="Byte">'
        "<ColorInterp>Palette</ColorInterp></VRTRasterBand></VRTDataset>"
    )
    assert "is paletted but holds floats" in rsnas("polygonize", "a.img", "-o", "out").error
    assert "its palette is missing" in rsnas("polygonize", "b.vrt", "-o", "out").error
