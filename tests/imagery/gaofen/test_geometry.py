"""Co-registration and orthorectification put markers at their known coordinates, in every band."""

import numpy as np
import pytest

from rsnas.config.groups import OrthoOptions
from rsnas.imagery.open import open_scene
from tests.helpers import gaofen_standins as standins
from tests.helpers.gaofen_standins import (
    Cameras,
    flat,
    hills,
    marker_errors,
    marker_package,
    write_dem,
)


def worst_error(folder, cameras, shift=(0, 0), count=4, **options):
    """Orthorectify markers on hills. Return the largest error in pixels, and the closed scene."""
    markers = marker_package(folder / "package", cameras, hills, shift, count)
    dem = write_dem(folder / "dem.tif", cameras, hills)
    with open_scene(folder / "package", OrthoOptions(dem=dem, **options)) as scene:
        return marker_errors(scene, *markers).max(), scene


@pytest.mark.parametrize("shift", [(0, 0), (8, 0), (-5.3, 5.9), (0.6, -22)])
def test_coregistration_measures_and_removes_a_planted_shift(tmp_path, shift):
    error, scene = worst_error(tmp_path, Cameras.synthetic(), shift)
    assert error < 0.2
    assert scene.notes.facts["shift_pan_px"] == pytest.approx(shift, abs=0.1)
    assert "fallbacks" not in scene.notes.facts


@pytest.mark.parametrize(
    ("folder", "corner", "epsg", "size"),
    [
        (standins.GF2_FOLDER, (0, 0), 32615, 0.8),
        (standins.GF2_FOLDER, (28_000, 26_400), 32615, 0.8),
        (standins.GF1_FOLDER, (9000, 16_000), 32642, 2.0),
    ],
)
def test_markers_land_in_place_with_real_rpcs(data, tmp_path, folder, corner, epsg, size):
    error, scene = worst_error(tmp_path, Cameras.real(data / folder, 900, 780, corner), (6, -5))
    assert error < 0.2
    assert scene.grid.crs.to_epsg() == epsg
    assert scene.grid.pixel_size == pytest.approx((size, size))


def test_coregistration_removes_a_shift_that_varies_over_the_scene(tmp_path):
    def uneven(across, down):
        return 7 * across - 3 + np.sin(5 * down), 4 * down**2 - 2

    assert worst_error(tmp_path, Cameras.synthetic(1536), uneven, count=6)[0] < 0.5


def test_mss_is_coregistered_with_pan_even_without_pansharpening(tmp_path):
    error, scene = worst_error(tmp_path, Cameras.synthetic(), (6, -5), pansharpen=False)
    assert error * standins.RATIO < 0.5
    assert scene.grid.pixel_size == pytest.approx((3.2, 3.2))
    assert not scene.notes.facts["pansharpened"]


@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:3857", "EPSG:4548"])
def test_pixels_keep_their_ground_size_in_any_crs(tmp_path, crs):
    error, scene = worst_error(tmp_path, Cameras.synthetic(), crs=crs)
    assert error < 0.2
    assert scene.grid.crs.to_string() == crs
    assert scene.grid.pixel_size == pytest.approx((0.8, 0.8), rel=1e-3)


@pytest.mark.parametrize(
    ("lon", "lat", "epsg"), [(-72.3, -36.7, 32718), (179.9995, -16.8, 32760), (20, 85, 32661)]
)
def test_the_default_crs_suits_the_south_the_antimeridian_and_the_pole(tmp_path, lon, lat, epsg):
    markers = marker_package(tmp_path, Cameras.synthetic(lon=lon, lat=lat), flat(64))
    with open_scene(tmp_path) as scene:
        assert scene.grid.crs.to_epsg() == epsg
        assert marker_errors(scene, *markers).max() < 0.2


def test_a_constant_height_orthorectifies_both_mss_and_pan(tmp_path):
    markers = marker_package(tmp_path, Cameras.synthetic(), flat(1500))
    with open_scene(tmp_path, OrthoOptions(height=1500)) as scene:
        assert marker_errors(scene, *markers).max() < 0.2
        assert scene.notes.facts["shift_pan_px"] == pytest.approx((0, 0), abs=0.1)
        assert scene.notes.facts["height_m"] == 1500
        assert scene.notes.facts["height_source"] == "--height"


def test_the_default_height_is_the_nonzero_rpc_height_offset(data, tmp_path):
    marker_package(tmp_path, Cameras.real(data / standins.GF1_FOLDER, 384), flat(2464))
    with open_scene(tmp_path) as scene:
        assert scene.notes.facts["height_m"] == pytest.approx(2464, abs=1)
        assert scene.notes.facts["height_source"] == "RPC height offset"


@pytest.mark.parametrize(
    ("camera", "bands", "size"),
    [("MSS", ("blue", "green", "red", "nir"), 3.2), ("PAN", ("pan",), 0.8)],
)
def test_one_tiff_of_a_package_is_orthorectified_alone(tmp_path, camera, bands, size):
    markers = marker_package(tmp_path, Cameras.synthetic(), flat(300))
    with open_scene(next(tmp_path.glob(f"*{camera}1.tiff")), OrthoOptions(height=300)) as scene:
        assert scene.bands == bands
        assert scene.grid.pixel_size == pytest.approx((size, size))
        assert marker_errors(scene, *markers).max() * size / 0.8 < 0.5


def test_a_wide_field_package_has_one_image_and_no_suffix(tmp_path):
    name = "GF1_WFV2_E116.4_N39.9_20200510_L1A0000000001"
    ground = standins.synthetic_imagery(64)
    standins.write_raw(
        tmp_path / f"{name}.tiff",
        Cameras.synthetic().mss,
        width=64,
        height=64,
        draw=lambda window: standins.mirrored(ground, window),
    )
    with open_scene(tmp_path) as scene:
        assert scene.bands == ("blue", "green", "red", "nir")
        assert scene.notes.facts["package"] == name
