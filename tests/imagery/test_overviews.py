"""The overviews that `cog_writer` makes itself."""

import numpy as np
import pytest
import rasterio
from skimage.measure import block_reduce

from rsnas.card import BUILDING_CLASSES, IGNORE_INDEX
from rsnas.imagery.geotiff import cog_writer
from rsnas.imagery.grid import Grid


def first_overview(path, pixels, nodata, classes=()):
    grid = Grid(pixels.shape[2], pixels.shape[1])
    with cog_writer(path, grid, [None] * len(pixels), pixels.dtype, nodata, classes, 2) as write:
        write(grid.window, pixels)
    assert list(path.parent.iterdir()) == [path]
    with rasterio.open(path) as cog, rasterio.open(path, overview_level=0) as overview:
        assert (cog.tags(ns="IMAGE_STRUCTURE")["LAYOUT"], cog.overviews(1)) == ("COG", [2, 4])
        assert np.array_equal(cog.read(), pixels, equal_nan=True)
        return overview.read()


@pytest.mark.filterwarnings("ignore:Mean of empty slice")
@pytest.mark.parametrize(("dtype", "nodata"), [("uint16", 0), ("uint8", 0), ("float32", np.nan)])
def test_overviews_of_imagery_average_only_valid_pixels(tmp_path, dtype, nodata):
    values = np.random.default_rng(0).integers(1, 256, (2, 301, 1301)).astype(float)
    values[:, :55, :33] = np.nan
    pixels = np.nan_to_num(values, nan=nodata).astype(dtype)
    expected = np.nan_to_num(block_reduce(values, (1, 2, 2), np.nanmean, np.nan), nan=nodata)
    np.testing.assert_allclose(
        first_overview(tmp_path / "a.tif", pixels, nodata), expected, atol=0.5
    )


def test_overviews_of_a_mask_never_mix_classes(tmp_path):
    classes = np.random.default_rng(0).choice(np.uint8([0, 1, IGNORE_INDEX]), (1, 301, 1301))
    overview = first_overview(tmp_path / "a.tif", classes, IGNORE_INDEX, BUILDING_CLASSES)
    assert set(np.unique(overview)) == {0, 1, IGNORE_INDEX}
    assert (overview == 1).mean() == pytest.approx(1 / 3, abs=0.02)
