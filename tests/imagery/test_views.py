"""Resampling a scene window by window."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rsnas.imagery.grid import Window
from rsnas.imagery.raster import RasterScene
from rsnas.imagery.views import ResampledScene
from tests.helpers.builders import write_raster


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
