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

sides = st.integers(1, 700)


@pytest.fixture(scope="module")
def card(tmp_path_factory):
    return Model(stub_model(tmp_path_factory.mktemp("stub") / "stub.onnx", halo=32)).card


@given(sides, sides, sides, sides, st.sampled_from([64, 192, 512]))
def test_windows_cover_both_grids_once_with_aligned_context(card, w, h, fitted_w, fitted_h, size):
    native = Grid(w, h)
    fitted = native.resized(fitted_w, fitted_h)
    on_native, on_fitted = np.zeros((h, w), int), np.zeros((fitted_h, fitted_w), int)
    for window, core, context, _ in Region(native, fitted).pieces(card, size):
        on_native[window.slices_in(native.window)] += 1
        on_fitted[core.slices_in(fitted.window)] += 1
        needed = core.pad(32).intersection(fitted.window)
        assert needed.intersection(context) == needed
        assert context.left % 16 == context.top % 16 == 0
    assert (on_native == 1).all()
    assert (on_fitted == 1).all()


def windowed(model, native, fitted, size):
    mask = np.zeros(native.grid.window.shape, np.uint8)
    region = Region(native.grid, fitted.grid)
    pieces = region.pieces(model.card, size)
    for prediction in predict_windows(model, native, fitted, region, pieces, threads=2):
        mask[prediction.native.slices_in(native.grid.window)] = prediction.mask
    return mask


@pytest.mark.parametrize("fitted_size", [(333, 250), (140, 101), (700, 523)])
@pytest.mark.parametrize("stub", [{}, {"pooled": True, "window": 64, "halo": 32}])
def test_the_answer_does_not_depend_on_the_windows(tmp_path, fitted_size, stub):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 250, 333)) * np.linspace(0.6, 1, 333)
    model = Model(stub_model(tmp_path / "stub.onnx", **stub))
    with RasterScene(write_raster(tmp_path / "a.tif", pixels.astype(np.uint8))) as native:
        fitted = ResampledScene(native, native.grid.resized(*fitted_size))
        whole = windowed(model, native, fitted, 4096)
        assert 0.02 < whole.mean() < 0.8
        assert (windowed(model, native, fitted, 96) == whole).mean() > 0.9995


def test_windows_of_nodata_are_not_run(tmp_path, monkeypatch):
    pixels = np.zeros((3, 128, 1024), np.uint8)
    pixels[:, :, :50] = 200
    model, seen = Model(stub_model(tmp_path / "stub.onnx")), []
    predict = model.predict
    monkeypatch.setattr(model, "predict", lambda patches: seen.extend(patches) or predict(patches))
    with RasterScene(write_raster(tmp_path / "a.tif", pixels, nodata=0)) as scene:
        assert (windowed(model, scene, scene, 128) == np.where(pixels[0], 1, 255)).all()
    assert len(seen) == 1


def test_a_batch_gives_what_its_windows_give_alone(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 70, 100), np.uint8)
    model = Model(stub_model(tmp_path / "stub.onnx"))
    with RasterScene(write_raster(tmp_path / "a.tif", pixels)) as scene:
        patches = [scene.read(window) for window in scene.grid.window.blocks(32)]
    for patch, together in zip(patches, model.predict(patches), strict=True):
        assert (together == model.predict([patch])[0]).all()


def test_the_bundled_model_leaves_no_seams_on_real_imagery(data):
    model = Model(BUNDLED_MODEL)
    with RasterScene(data / "buildings/spacenet/sn4_atlanta_rgba.tif") as scene:
        whole = windowed(model, scene, scene, 4096)
        assert (whole == 1).mean() > 0.01
        assert (windowed(model, scene, scene, 256) == whole).mean() > 0.999
