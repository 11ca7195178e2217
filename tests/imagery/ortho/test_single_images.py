"""Orthorectifying any image that has RPCs or ground control points."""

import shutil
import subprocess

import numpy as np
import pytest
import rasterio
from rasterio.control import GroundControlPoint
from scipy import ndimage
from skimage.registration import phase_cross_correlation

from rsnas.config.groups import OrthoOptions
from rsnas.errors import RsnasError
from rsnas.imagery.open import open_scene
from tests.helpers import gaofen_standins as standins
from tests.helpers.gaofen_standins import Cameras, flat, marker_errors, marker_package

needs_gdalwarp = pytest.mark.skipif(not shutil.which("gdalwarp"), reason="needs gdalwarp")


def write_image(path, pixels, **profile):
    count, height, width = pixels.shape
    with rasterio.open(
        path, "w", "GTiff", width=width, height=height, count=count, dtype=pixels.dtype, **profile
    ) as raw:
        raw.write(pixels)
    return path


def markers_and_pixels(folder, cameras):
    markers = marker_package(folder, cameras, flat(0))
    with rasterio.open(next(folder.glob("*PAN1.tiff"))) as pan:
        return markers, pan.read()


def assert_like_gdalwarp(scene, folder, *arguments):
    """Check that gdalwarp, onto the scene's grid, agrees to a tenth of a pixel."""
    grid = scene.grid
    bounds = rasterio.transform.array_bounds(grid.height, grid.width, grid.transform)
    command = ["gdalwarp", "-q", "-r", "cubic", "-et", 0, "-t_srs", grid.crs, "-te", *bounds]
    command += ["-wo", "XSCALE=1", "-wo", "YSCALE=1", "-ts", grid.width, grid.height, *arguments]
    subprocess.run([*map(str, command), scene.path, folder / "gdal.tif"], check=True)
    with rasterio.open(folder / "gdal.tif") as raster:
        theirs = raster.read(1).astype(float)
    (ours,), valid = scene.read(grid.window)
    assert (valid != (theirs > 0)).mean() < 0.002
    inner = ndimage.binary_erosion(valid, iterations=4)
    assert np.corrcoef(ours[inner], theirs[inner])[0, 1] > 0.999
    for window in grid.window.blocks(256):
        part = window.slices_in(grid.window)
        if inner[part].all():
            shift, *_ = phase_cross_correlation(theirs[part], ours[part], upsample_factor=50)
            assert np.abs(shift).max() < 0.1


@needs_gdalwarp
def test_quickbird_orthorectified_on_its_dem_matches_gdalwarp(data, tmp_path):
    dem = data / "rasters/dem.tif"
    with open_scene(data / "rasters/qb2_basic1b.tif", OrthoOptions(dem=dem, geoid=0)) as scene:
        assert scene.grid.crs.to_epsg() == 32735
        as_stored = ("-to", f"RPC_DEM={dem}", "-to", "RPC_DEM_APPLY_VDATUM_SHIFT=NO")
        assert_like_gdalwarp(scene, tmp_path, "-rpc", *as_stored)


def test_the_geoid_brings_a_real_dem_to_surveyed_heights(data):
    image = data / "rasters/qb2_basic1b.tif"
    dem = data / "rasters/dem.tif"
    with open_scene(image, OrthoOptions(dem=dem)) as scene:
        geoid = scene.notes.facts["geoid_m"]
    with rasterio.open(image) as raw, rasterio.open(dem) as heights:
        points = [point for point in raw.gcps[0] if 0 < point.col < raw.width]
        coords = rasterio.warp.transform(
            "EPSG:4326", heights.crs, [p.x for p in points], [p.y for p in points]
        )
        above_geoid = np.ravel(list(heights.sample(zip(*coords, strict=True))))
    assert np.median([p.z for p in points] - above_geoid) == pytest.approx(geoid, abs=4)


@needs_gdalwarp
def test_an_image_with_real_control_points_matches_gdalwarp(data, tmp_path):
    with open_scene(data / "rasters/cog_gcps.tif") as scene:
        assert scene.notes.facts["placed_by"] == "210 control points"
        assert_like_gdalwarp(scene, tmp_path, "-dstalpha", "-dstnodata", 0)


@pytest.mark.parametrize(("dtype", "count"), [("uint16", 8), ("int16", 2), ("float32", 5)])
def test_rpcs_in_the_tiff_orthorectify_any_dtype_and_band_count(tmp_path, dtype, count):
    cameras = Cameras.synthetic()
    markers, pixels = markers_and_pixels(tmp_path / "package", cameras)
    stack = (pixels * np.arange(1, count + 1)[:, None, None]).astype(dtype)
    with open_scene(write_image(tmp_path / "raw.tif", stack, rpcs=cameras.pan, nodata=0)) as scene:
        assert marker_errors(scene, *markers).max() < 0.1
        warped, valid = scene.read(scene.grid.window)
    assert warped.dtype == dtype
    assert np.median(warped[:, valid], axis=1) == pytest.approx(np.median(stack, axis=(1, 2)))


def test_black_pixels_stay_valid_and_never_become_nodata(tmp_path):
    black = np.zeros((3, 100, 100), np.uint8)
    black[:, ::99] = 9  # so that it is no collar
    with open_scene(
        write_image(tmp_path / "raw.tif", black, rpcs=Cameras.synthetic().pan)
    ) as scene:
        pixels, valid = scene.read(scene.grid.window)
    assert valid.sum() == pytest.approx(100 * 100, rel=0.02)
    assert (pixels.any(axis=0) == valid).all()


@pytest.mark.parametrize("lon", [116.4, 180])
def test_control_points_georeference_an_image_even_on_the_antimeridian(tmp_path, lon):
    cameras = Cameras.synthetic(lon=lon)
    markers, pixels = markers_and_pixels(tmp_path / "package", cameras)
    columns, rows = standins.project(cameras.pan, *markers, 0)
    points = [
        GroundControlPoint(row + 0.5, column + 0.5, (x + 180) % 360 - 180, y)
        for column, row, x, y in zip(columns, rows, *markers, strict=True)
    ]
    path = write_image(tmp_path / "raw.tif", pixels, gcps=points, crs="EPSG:4326", nodata=0)
    with open_scene(path) as scene:
        assert marker_errors(scene, *markers).max() < 0.1
        assert scene.notes.facts["control_error_px"] < 0.05


@pytest.mark.parametrize("count", [1, 2, 4])
def test_collinear_control_points_are_refused(tmp_path, count):
    points = [GroundControlPoint(n, n, 10 + n / 1e4, 50 + n / 1e4) for n in range(count)]
    path = write_image(
        tmp_path / "raw.tif", np.ones((1, 9, 9), "uint8"), gcps=points, crs="EPSG:4326"
    )
    with pytest.raises(RsnasError, match="at least three that are not in a line"):
        open_scene(path)


def test_an_rpb_sidecar_is_used_for_an_image_that_is_not_gaofen(tmp_path, monkeypatch):
    monkeypatch.setenv("GDAL_DISABLE_READDIR_ON_OPEN", "EMPTY_DIR")
    path = write_image(tmp_path / "raw.tif", np.ones((1, 40, 40), "uint8"))
    standins.write_rpb(tmp_path / "raw.RPB", Cameras.synthetic().pan)
    with open_scene(path) as scene:
        assert scene.grid.crs.to_epsg() == 32650
    with pytest.raises(RsnasError, match="calibration is not known"):
        open_scene(path, OrthoOptions(reflectance=True))
    (tmp_path / "raw.RPB").write_text("")
    with pytest.raises(RsnasError, match=r"raw\.RPB: the RPCs are empty"):
        open_scene(path)
