import numpy as np
import pytest
import rasterio.features
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from rsnas.config.groups import PolygonOptions
from rsnas.polygonize.landcover import LandCoverPolygonizer
from rsnas.vector.features import Footprints
from tests.helpers.towns import assert_same, assert_sound, in_order, noise, utm_grid

seeds, scales = st.integers(0, 10**6), st.floats(0.4, 5)


def cover(classes, block=4096, confidence=None, background=None, **style):
    grid = utm_grid(*classes.shape[::-1])
    polygonizer = LandCoverPolygonizer(grid, PolygonOptions(**style), background)
    confidence = np.full_like(classes, 255) if confidence is None else confidence
    parts = [
        polygonizer.add(
            window,
            classes[window.slices_in(grid.window)],
            confidence[window.slices_in(grid.window)],
        )
        for window in grid.window.blocks(block)
    ]
    return in_order(Footprints.concat([*parts, polygonizer.finish()]))


def patchwork(seed, scale):
    classes = np.argmax([noise(seed + n, (50, 70), scale) for n in range(4)], axis=0)
    return np.where(noise(seed + 4, (50, 70), 6) > 40, classes, 255).astype(np.uint8)


def painted(footprints, shape):
    shapes = zip(footprints.geometry, footprints.class_index.tolist(), strict=True)
    transform = utm_grid().transform
    return rasterio.features.rasterize(shapes, shape, 255, transform=transform, dtype="uint8")


@pytest.mark.parametrize("shape", ["raw", "simple"])
@settings(max_examples=15)
@given(seed=seeds, scale=scales, block=st.integers(11, 60))
def test_regions_form_a_coverage_that_paints_the_same_classes(shape, seed, scale, block):
    classes = patchwork(seed, scale)
    footprints = cover(classes, block, shape=shape, min_area=0)
    assert len(footprints) == sum(ndimage.label(classes == value)[1] for value in range(4))
    assert_sound(footprints.geometry)
    assert shapely.coverage_is_valid(footprints.geometry)
    assert footprints.area.sum() == pytest.approx((classes != 255).sum() / 16)
    np.testing.assert_array_equal(painted(footprints, classes.shape), classes)


@settings(max_examples=15)
@given(seeds, scales, st.integers(11, 60), st.sampled_from([0, 0.3, 1.5]))
def test_windows_leave_no_trace(seed, scale, block, min_area):
    classes, confidence = patchwork(seed, scale), noise(seed, (50, 70), 1)
    whole = cover(classes, confidence=confidence, min_area=min_area)
    assert_same(cover(classes, block, confidence, min_area=min_area), whole)
    assert whole.area.sum() == pytest.approx((classes != 255).sum() / 16)


def test_a_wide_region_comes_out_once_with_its_holes():
    classes = np.zeros((40, 2000), np.uint8)
    classes[10:30, np.arange(2000) % 100 // 20 == 1] = 3
    footprints = cover(classes, 32, confidence=np.where(classes, 51, 255).astype(np.uint8))
    assert footprints.class_index.tolist() == [0] + [3] * 20
    assert len(footprints.geometry[0].interiors) == 20
    assert footprints.area == pytest.approx([5000 - 500] + [25] * 20)
    assert footprints.confidence == pytest.approx([1] + [0.2] * 20)
    assert footprints.cut.tolist() == [True] + [False] * 20


def test_specks_join_their_surroundings():
    classes = np.zeros((64, 64), np.uint8)
    classes[28:35, 28:37] = 1
    classes[4:12, 4:12] = 2
    footprints = cover(classes, 32, min_area=4)
    assert footprints.class_index.tolist() == [0, 2]
    assert footprints.area == pytest.approx([252, 4])


def test_background_and_nodata_get_no_polygon():
    classes = np.zeros((30, 60), np.uint8)
    classes[:, 20:40], classes[:, 40:] = 1, 255
    assert cover(classes, 16, background=0).area == pytest.approx([37.5])
    assert len(cover(np.full((30, 60), 255, np.uint8), 16)) == 0


def test_a_slanting_border_loses_its_stairs():
    y, x = np.indices((100, 100))
    classes = (y > 0.37 * x + 20).astype(np.uint8)
    assert shapely.get_num_coordinates(cover(classes, shape="raw").geometry).min() > 70
    assert shapely.get_num_coordinates(cover(classes, shape="simple").geometry).max() < 25
