"""The band names, bit depth and validity mask of a raster."""

import numpy as np
import pytest
import rasterio

from rsnas.imagery.raster import RasterScene
from tests.helpers.builders import write_raster


def test_a_fourth_band_tagged_alpha_is_kept_when_it_holds_imagery(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 64, 64), np.uint8)
    with RasterScene(write_raster(tmp_path / "a.tif", pixels)) as scene:
        assert scene.bands == ("red", "green", "blue", None)
        assert scene.read(scene.grid.window).valid.all()


def test_a_value_that_a_palette_of_32_bits_lacks_is_nodata(tmp_path):
    path = write_raster(tmp_path / "a.img", np.array([[0, 1, -5, 2**30]], np.int32))
    with rasterio.open(path, "r+") as raster:
        raster.write_colormap(1, {0: (10, 0, 0, 255), 1: (20, 0, 0, 255)})
    with RasterScene(path) as scene:
        pixels, valid = scene.read(scene.grid.window)
    assert valid.tolist() == [[True, True, False, False]]
    assert pixels[0][valid].tolist() == [10, 20]


def test_one_band_at_the_nodata_value_is_still_imagery(tmp_path):
    pixels = np.array([[[0, 0]], [[9, 0]], [[9, 0]]], np.uint8)
    with RasterScene(write_raster(tmp_path / "a.tif", pixels, nodata=0)) as scene:
        assert scene.read(scene.grid.window).valid.tolist() == [[True, False]]


@pytest.mark.parametrize(
    ("name", "bands", "bits"),
    [
        ("rasters/RGBA.uint16.tif", ("blue", "green", "red"), 14),
        ("rasters/image_colormap.tif", ("red", "green", "blue"), 8),
        ("buildings/massachusetts/23429155_15.tif", ("red", "green", "blue"), 8),
    ],
)
def test_real_files_get_their_band_names_and_bit_depth(data, name, bands, bits):
    with RasterScene(data / name) as scene:
        assert (scene.bands, scene.values().bits) == (bands, bits)
