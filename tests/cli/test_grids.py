"""Grids that are not north-up metres, from labels to tiles and from scene to metrics."""

from pathlib import Path

import geopandas
import numpy as np
import pytest
import shapely
from affine import Affine
from PIL import Image
from pyproj import Transformer

from tests.helpers.builders import (
    UTM,
    draw_houses,
    ground_box,
    north_up,
    read_band,
    street_plan,
    write_polygons,
    write_raster,
)

HOUSES = street_plan(192, 192)
PIXELS = draw_houses(192, 192, HOUSES)
FIJI = Transformer.from_crs(4326, 32760, always_xy=True).transform(180, -17)
GRIDS = {
    "rotated": (UTM, north_up() @ Affine.rotation(30)),
    "south up": (UTM, north_up() @ Affine.scale(1, -1)),
    "feet": ("EPSG:2263", north_up(0.5 / 0.3048, 1e6, 2e5)),
    "antimeridian in metres": ("EPSG:32760", north_up(0.5, FIJI[0] - 48, FIJI[1])),
    "antimeridian in degrees": ("EPSG:4326", north_up(4.51e-6, 180 - 96 * 4.51e-6, 0)),
    "longitudes to 360": ("EPSG:4326", north_up(4.51e-6, 280, 0)),
}


@pytest.fixture(params=GRIDS)
def scene_and_labels(request):
    """A scene, and its houses in longitudes from -180 to 180."""
    crs, transform = GRIDS[request.param]
    to_degrees = Transformer.from_crs(crs, 4326, always_xy=True)

    def to_lon_lat(columns, rows):
        longitudes, latitudes = to_degrees.transform(*transform @ (columns, rows))
        return (longitudes + 180) % 360 - 180, latitudes

    houses = shapely.transform([shapely.box(*box) for box in HOUSES], to_lon_lat, interleaved=False)
    labels = write_polygons(Path("houses.geojson"), houses, 4326)
    return write_raster(Path("a.tif"), PIXELS, crs, transform), labels


def test_label_tiles_align_with_image_tiles_on_any_grid(rsnas, scene_and_labels):
    scene, labels = scene_and_labels
    assert rsnas("tile", scene, "--labels", labels, "-o", "tiles").record["tiles"] == 9
    for label in Path("tiles").glob("*/labels/*"):
        image = label.parents[1] / "images" / label.name
        assert (read_band(label) == (read_band(image) > 120)).all()


@pytest.mark.parametrize("layer", ["gpkg", "geojson"])
def test_footprints_keep_position_and_area_on_any_grid(rsnas, stub, scene_and_labels, layer):
    scene, labels = scene_and_labels
    assert rsnas("segment", scene, "-m", stub, "-f", layer, "-o", "out").record
    areas = geopandas.read_file(f"out/a.{layer}").area_m2.tolist()
    assert areas == pytest.approx([80] * len(HOUSES), rel=0.01)
    record = rsnas("evaluate", f"out/a.{layer}", "--truth", labels).record
    assert (record["iou"]["building"], record["objects"]["hits"]) == (1, len(HOUSES))


def test_labels_in_degrees_are_not_taken_for_pixels(rsnas):
    Image.fromarray(PIXELS.transpose(1, 2, 0)).save("a.png")
    labels = write_polygons(Path("a.geojson"), [ground_box(*box) for box in HOUSES], to_crs=4326)
    assert "the image has no CRS" in rsnas("tile", "a.png", "--labels", labels, "-o", "t").error


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
def test_the_labelled_hull_uses_the_assumed_pixel_size_without_a_crs(rsnas):
    scene = write_raster(Path("a.tif"), PIXELS, None)
    labels = write_polygons(Path("a.gpkg"), [shapely.box(0, 0, 10, 192)], None)
    record = rsnas("tile", scene, "--labels", labels, "-o", "tiles").record
    assert record["unlabelled_share"] == pytest.approx(1 - (10 + 15 / 0.3) / 192, abs=1e-5)


def test_near_infrared_tagged_as_alpha_masks_no_pixels(rsnas, stub):
    infrared = np.random.default_rng(0).integers(0, 256, (1, 192, 192), np.uint8)
    infrared[:, :50] = 0  # water
    scene = write_raster(Path("a.tif"), np.concatenate([PIXELS, infrared]), alpha="yes")
    assert rsnas("segment", scene, "-m", stub, "-o", "out").record["bands_used"] == [1, 2, 3]
    assert (read_band("out/a.mask.tif") == (PIXELS[0] > 120)).all()
