import numpy as np
import pytest
from affine import Affine
from hypothesis import given
from hypothesis import strategies as st
from rasterio.crs import CRS

from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.raster import RasterScene
from rsnas.imagery.views import ResampledScene
from tests.helpers.builders import north_up, write_raster


@pytest.mark.parametrize(
    ("epsg", "transform", "meters"),
    [
        (32633, north_up(0.5), 0.5),
        (32633, north_up(0.5) @ Affine.rotation(30), 0.5),
        (2263, Affine(1, 0, 1e6, 0, -1, 2e5), 0.3048006),  # US survey feet
        (3857, Affine(1, 0, 0, 0, -1, 8_399_738), 0.501),  # 60 degrees north: half scale
        (4326, Affine(1e-5, 0, 179.99995, 0, 1e-5, 0), 1.11),  # south up, on the antimeridian
    ],
)
def test_pixel_sizes_are_ground_meters(epsg, transform, meters):
    assert Grid(10, 10, transform, CRS.from_epsg(epsg)).pixel_size == pytest.approx(
        (meters,) * 2, 0.005
    )


def test_a_fourth_band_tagged_alpha_is_kept_when_it_holds_imagery(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 64, 64), np.uint8)
    with RasterScene(write_raster(tmp_path / "a.tif", pixels)) as scene:
        assert scene.bands == ("red", "green", "blue", None)
        assert scene.read(scene.grid.window).valid.all()


def test_one_band_at_the_nodata_value_is_still_imagery(tmp_path):
    pixels = np.array([[[0, 0]], [[9, 0]], [[9, 0]]], np.uint8)
    with RasterScene(write_raster(tmp_path / "a.tif", pixels, nodata=0)) as scene:
        assert scene.read(scene.grid.window).valid.tolist() == [[True, False]]


@pytest.fixture(scope="module")
def ramp(tmp_path_factory):
    """Each pixel holds the column of its centre, but for a collar of nodata."""
    pixels = np.tile(np.arange(200, dtype=np.float32) + 0.5, (120, 1))
    pixels[:30] = -9999
    path = write_raster(tmp_path_factory.mktemp("ramp") / "ramp.tif", pixels, nodata=-9999)
    with RasterScene(path) as scene:
        yield scene


@given(st.integers(40, 500), st.integers(40, 300), st.integers(16, 90))
def test_resampling_keeps_positions_and_nodata_in_any_window(ramp, width, height, size):
    scene = ResampledScene(ramp, ramp.grid.resized(width, height))
    for window in Window(3, 0, width - 6, height).blocks(size):
        pixels, valid = scene.read(window)
        rows, columns = np.mgrid[window.slices_in(scene.grid.window)] + 0.5
        assert abs(pixels[0] - columns * 200 / width)[valid].max(initial=0) < 0.1
        assert (valid == (rows * 120 / height > 30))[abs(rows * 120 / height - 30) > 0.3].all()


@pytest.mark.parametrize(
    ("name", "bands", "bits"),
    [
        ("rasters/RGBA.uint16.tif", ("blue", "green", "red"), 14),
        ("rasters/image_colormap.tif", ("red", "green", "blue"), 8),
        ("buildings/massachusetts/23429155_15.tif", ("red", "green", "blue"), 8),
    ],
)
def test_real_files_get_their_bands_and_depth(data, name, bands, bits):
    with RasterScene(data / name) as scene:
        assert (scene.bands, scene.values().bits) == (bands, bits)
