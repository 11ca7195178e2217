"""Pansharpening restores imagery that was degraded into PAN and MSS, in its own colours."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import rasterio
from scipy import ndimage

from rsnas.config.groups import OrthoOptions
from rsnas.imagery.open import open_scene
from tests.helpers import gaofen_standins as standins
from tests.helpers.gaofen_standins import (
    Cameras,
    ergas,
    flat,
    hills,
    imagery_package,
    spectral_angle,
)


def read_whole(path, **options):
    with open_scene(path, OrthoOptions(**options)) as scene:
        return *scene.read(scene.grid.window), scene


def assert_beats_brovey_and_cubic(folder, cameras, ground):
    """Compare with the Brovey transform and cubic upsampling, which get no shift to remove."""
    dem = standins.write_dem(folder / "dem.tif", cameras, hills)
    shifted = imagery_package(folder / "shifted", cameras, hills, ground, (5, -6))
    ours, valid, scene = read_whole(shifted, dem=dem)
    assert scene.notes.facts["shift_pan_px"] == pytest.approx((5, -6), abs=0.1)

    inner = ndimage.binary_erosion(valid, iterations=16)
    aligned = imagery_package(folder / "aligned", cameras, hills, ground)

    def warped(pattern, rpc):
        with rasterio.open(next(aligned.glob(pattern))) as raw:
            return standins.warped_by_gdal(raw.read(), rpc, scene.grid, dem)[:, inner]

    cubic, pan = warped("*MSS1.tiff", cameras.mss), warped("*PAN1.tiff", cameras.pan)
    truth = standins.true_image(cameras, ground)
    truth = standins.warped_by_gdal(truth, cameras.pan, scene.grid, dem)[:, inner]
    for baseline in (cubic, cubic * pan / cubic.mean(axis=0)):
        assert ergas(ours[:, inner], truth) < 0.9 * ergas(baseline, truth)
        assert spectral_angle(ours[:, inner], truth) < spectral_angle(baseline, truth)
    assert ours[:, inner].mean(axis=1) == pytest.approx(truth.mean(axis=1), rel=0.005)
    return scene


def test_pansharpening_beats_the_baselines_on_synthetic_imagery(tmp_path):
    cameras = Cameras.synthetic(512)
    ground = standins.synthetic_imagery()
    scene = assert_beats_brovey_and_cubic(tmp_path, cameras, ground)
    assert scene.notes.facts["weights"] == pytest.approx(standins.PAN_WEIGHTS, abs=0.01)
    assert scene.notes.facts["blur_mss_px"] == standins.MSS_BLUR / standins.RATIO
    assert json.loads(json.dumps(scene.notes.facts)) == scene.notes.facts


@pytest.mark.parametrize("image", ["rasters/4band_test.tif", "buildings/banepa/train.tif"])
def test_pansharpening_beats_the_baselines_on_real_imagery_and_rpcs(data, tmp_path, image):
    cameras = Cameras.real(data / standins.GF2_FOLDER, 512)
    assert_beats_brovey_and_cubic(tmp_path, cameras, standins.real_imagery(data / image))


@pytest.mark.parametrize("noise", [0, 3])
def test_open_sea_keeps_the_rpc_alignment_and_its_color(tmp_path, noise):
    sea = np.tile(np.float32([220, 170, 110, 45]), (64, 64, 1))
    imagery_package(tmp_path, Cameras.synthetic(512), flat(64), sea, noise=noise)
    pixels, valid, scene = read_whole(tmp_path)
    assert scene.notes.facts["shift_pan_px"] is None
    assert scene.notes.facts["weights"] == pytest.approx(
        [sea[0, 0] @ standins.PAN_WEIGHTS / sea[0, 0].sum()] * 4, abs=0.002
    )
    alignment, weights = scene.notes.facts["fallbacks"]
    assert "kept the RPC alignment" in alignment
    assert "default weights" in weights
    assert pixels[:, valid].mean(axis=1) == pytest.approx(sea[0, 0], abs=0.5)
    # No dark fringe along the black edge or the image's border.
    assert np.abs(pixels[:, valid] - sea[0, 0][:, None]).max() <= 15 * noise


def test_identical_bands_are_coregistered_but_get_default_weights(tmp_path):
    gray = np.repeat(standins.synthetic_imagery(256)[..., :1], 4, axis=2)
    imagery_package(tmp_path, Cameras.synthetic(512), flat(64), gray, (4, 3), noise=0)
    pixels, _, scene = read_whole(tmp_path)
    assert scene.notes.facts["shift_pan_px"] == pytest.approx((4, 3), abs=0.1)
    assert scene.notes.facts["fallbacks"] == [
        "the bands are identical: pansharpened with default weights"
    ]
    assert (pixels == pixels[0]).all()


def test_coregistration_takes_no_shift_from_a_lone_straight_edge(tmp_path):
    ground = np.full((1024, 1024, 4), 100, np.float32)
    ground[:, 300:] = 400, 420, 450, 500
    imagery_package(tmp_path, Cameras.synthetic(512), flat(64), ground, (0, 0))
    assert read_whole(tmp_path)[2].notes.facts["shift_pan_px"] is None


def test_coregistration_rejects_the_parallax_of_a_small_cloud(tmp_path):
    def parallax(across, down):
        in_cloud = (abs(across - 0.5) < 0.11) & (abs(down - 0.5) < 0.11)
        return np.where(in_cloud, 11, 2), np.full(np.shape(across), -1.0)

    cameras = Cameras.synthetic(1280)
    imagery_package(tmp_path, cameras, flat(64), standins.synthetic_imagery(), parallax)
    with open_scene(tmp_path) as scene:
        assert scene.notes.facts["largest_shift_pan_px"] < 4  # the cloud is at 11


def test_pansharpening_keeps_the_bit_depth_and_masks_the_black_edge(tmp_path):
    ground = standins.synthetic_imagery(256) * 3 - 500  # saturated and black in parts
    imagery_package(tmp_path, Cameras.synthetic(512), flat(64), ground)
    pixels, valid, scene = read_whole(tmp_path)
    assert scene.bands == ("blue", "green", "red", "nir")
    assert (pixels.dtype, pixels.max()) == (np.uint16, 1023)
    assert (pixels.any(axis=0) == valid).all()
    edge = standins.BLACK_EDGE * standins.RATIO
    assert valid.sum() == pytest.approx((512 - edge) * 512, rel=0.03)


def test_pansharpened_windows_on_threads_agree_with_one_read(tmp_path):
    cameras = Cameras.synthetic(512)
    dem = standins.write_dem(tmp_path / "dem.tif", cameras, hills)
    folder = imagery_package(tmp_path / "package", cameras, hills, standins.synthetic_imagery(256))
    with open_scene(folder, OrthoOptions(dem=dem)) as scene, ThreadPoolExecutor(4) as pool:
        whole = scene.read(scene.grid.window)
        windows = list(scene.grid.window.blocks(77))
        for window, part in zip(windows, pool.map(scene.read, windows), strict=True):
            rows, columns = window.slices_in(scene.grid.window)
            assert (part.valid == whole.valid[rows, columns]).all()
            assert np.abs(part.pixels.astype(int) - whole.pixels[:, rows, columns]).max() <= 1


@pytest.mark.parametrize("size", [128, 200])
def test_a_tiny_package_is_pansharpened(tmp_path, size):
    imagery_package(tmp_path, Cameras.synthetic(size), flat(64), standins.synthetic_imagery(128))
    _, valid, _ = read_whole(tmp_path)
    assert valid.sum() == pytest.approx((size - 72) * size, rel=0.25)
