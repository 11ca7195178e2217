"""Sliding-window inference gives the same mask as one pass over the whole scene."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rsnas.imagery.grid import Grid
from rsnas.imagery.raster import RasterScene
from rsnas.imagery.views import ResampledScene
from rsnas.inference.model import BUNDLED_MODEL, Model
from rsnas.inference.sliding_window import Region, predict_windows
from tests.helpers.builders import stub_model, write_raster

sizes = st.tuples(st.integers(1, 700), st.integers(1, 700))


def predict_mask(model, scene, model_input, window_size):
    mask = np.zeros(scene.grid.window.shape, np.uint8)
    region = Region(scene.grid, model_input.grid)
    windows = region.windows(model.card, window_size)
    predictions = predict_windows(
        model, scene, model_input, region=region, windows=windows, threads=2
    )
    for prediction in predictions:
        mask[prediction.native.slices_in(scene.grid.window)] = prediction.mask
    return mask


@pytest.fixture(scope="module")
def card(tmp_path_factory):
    return Model(stub_model(tmp_path_factory.mktemp("stub") / "stub.onnx", halo=32)).card


@given(sizes, sizes, st.sampled_from([64, 192, 512]))
def test_windows_partition_both_grids_and_have_an_aligned_halo(card, native_size, model_size, side):
    native_grid = Grid(*native_size)
    model_grid = native_grid.resized(*model_size)
    native_coverage = np.zeros(native_grid.window.shape, int)
    model_coverage = np.zeros(model_grid.window.shape, int)
    for spec in Region(native_grid, model_grid).windows(card, side):
        native_coverage[spec.native.slices_in(native_grid.window)] += 1
        model_coverage[spec.core.slices_in(model_grid.window)] += 1
        with_halo = spec.core.pad(32).intersection(model_grid.window)
        assert with_halo.intersection(spec.padded) == with_halo
        assert spec.padded.left % 16 == spec.padded.top % 16 == 0
    assert (native_coverage == 1).all()
    assert (model_coverage == 1).all()


@pytest.mark.parametrize("model_size", [(333, 250), (140, 101), (700, 523)])
@pytest.mark.parametrize("stub", [{}, {"pooled": True, "window": 64, "halo": 32}])
def test_the_mask_does_not_depend_on_the_window_size(tmp_path, model_size, stub):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 250, 333)) * np.linspace(0.6, 1, 333)
    model = Model(stub_model(tmp_path / "stub.onnx", **stub))
    with RasterScene(write_raster(tmp_path / "a.tif", pixels.astype(np.uint8))) as scene:
        model_input = ResampledScene(scene, scene.grid.resized(*model_size))
        whole = predict_mask(model, scene, model_input, window_size=4096)
        assert 0.02 < whole.mean() < 0.8
        assert (predict_mask(model, scene, model_input, window_size=96) == whole).mean() > 0.9995


def test_the_model_is_not_run_on_windows_of_nodata(tmp_path, monkeypatch):
    pixels = np.zeros((3, 128, 1024), np.uint8)
    pixels[:, :, :50] = 200
    model = Model(stub_model(tmp_path / "stub.onnx"))
    predict = model.predict
    seen = []

    def record_and_predict(patches, batch_size):
        seen.extend(patches)
        return predict(patches)

    monkeypatch.setattr(model, "predict", record_and_predict)
    with RasterScene(write_raster(tmp_path / "a.tif", pixels, nodata=0)) as scene:
        assert (
            predict_mask(model, scene, scene, window_size=128) == np.where(pixels[0], 1, 255)
        ).all()
    assert len(seen) == 1


def test_the_bundled_model_leaves_no_seams_on_real_imagery(data):
    model = Model(BUNDLED_MODEL)
    with RasterScene(data / "buildings/spacenet/sn4_atlanta_rgba.tif") as scene:
        whole = predict_mask(model, scene, scene, window_size=4096)
        assert (whole == 1).mean() > 0.01
        assert (predict_mask(model, scene, scene, window_size=256) == whole).mean() > 0.999


def test_batching_does_not_change_the_prediction_of_a_window(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 70, 100), np.uint8)
    model = Model(stub_model(tmp_path / "stub.onnx"))
    with RasterScene(write_raster(tmp_path / "a.tif", pixels)) as scene:
        patches = [scene.read(window) for window in scene.grid.window.blocks(32)]
    for patch, together in zip(patches, model.predict(patches), strict=True):
        assert (together == model.predict([patch])[0]).all()


@pytest.mark.parametrize("model_size", [(333, 250), (500, 90), (140, 101)])
def test_a_gpu_gets_one_shape_and_one_batch_size(tmp_path, monkeypatch, model_size):
    pixels = np.random.default_rng(0).integers(1, 256, (3, 250, 333), np.uint8)
    pixels[:, :130, :130] = 0
    model = Model(stub_model(tmp_path / "stub.onnx", edge=1))
    shapes = []
    run = model._session.run
    with RasterScene(write_raster(tmp_path / "a.tif", pixels, nodata=0)) as scene:
        model_input = ResampledScene(scene, scene.grid.resized(*model_size))
        on_cpu = predict_mask(model, scene, model_input, window_size=80)
        model.device = "cuda"  # the session stays on the CPU
        monkeypatch.setattr(model._session, "run", lambda x: shapes.append(x.shape) or run(x))
        as_on_gpu = predict_mask(model, scene, model_input, window_size=80)
    assert len(shapes) > 1
    assert {shape[0] for shape in shapes} == {4}
    assert len(set(shapes)) == 1
    assert (as_on_gpu == on_cpu).mean() > 0.9995
