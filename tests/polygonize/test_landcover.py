"""Land-cover polygons from a stream of windows: the coverage, the sieve and simplification."""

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
from tests.helpers.towns import (
    assert_same_footprints,
    assert_valid_without_overlaps,
    noise,
    sort_footprints,
    utm_grid,
)

seeds = st.integers(0, 10**6)
scales = st.floats(0.4, 5)


def polygonize_cover(classes, window_size=4096, confidence=None, background=None, **options):
    """Stream classes through a `LandCoverPolygonizer`, and return its sorted footprints."""
    grid = utm_grid(*classes.shape[::-1])
    polygonizer = LandCoverPolygonizer(grid, PolygonOptions(**options), background)
    confidence = np.full_like(classes, 255) if confidence is None else confidence
    parts = [
        polygonizer.add(
            window,
            classes[window.slices_in(grid.window)],
            confidence[window.slices_in(grid.window)],
        )
        for window in grid.window.blocks(window_size)
    ]
    return sort_footprints(Footprints.concat([*parts, polygonizer.finish()]))


def random_classes(seed, scale):
    """Return random regions of four classes, with some nodata."""
    classes = np.argmax([noise(seed + n, (50, 70), scale) for n in range(4)], axis=0)
    return np.where(noise(seed + 4, (50, 70), 6) > 40, classes, 255).astype(np.uint8)


def rasterize(footprints, shape):
    shapes = zip(footprints.geometry, footprints.class_index.tolist(), strict=True)
    transform = utm_grid().transform
    return rasterio.features.rasterize(shapes, shape, fill=255, transform=transform, dtype="uint8")


@pytest.mark.parametrize("shape", ["raw", "simple"])
@settings(max_examples=15)
@given(seed=seeds, scale=scales, window_size=st.integers(11, 60))
def test_regions_form_a_coverage_that_rasterizes_to_the_same_classes(
    shape, seed, scale, window_size
):
    classes = random_classes(seed, scale)
    footprints = polygonize_cover(classes, window_size, shape=shape, min_area=0)
    assert len(footprints) == sum(ndimage.label(classes == value)[1] for value in range(4))
    assert_valid_without_overlaps(footprints.geometry)
    assert shapely.coverage_is_valid(footprints.geometry)
    assert footprints.area.sum() == pytest.approx((classes != 255).sum() / 16)
    np.testing.assert_array_equal(rasterize(footprints, classes.shape), classes)


@settings(max_examples=15)
@given(seeds, scales, st.integers(11, 60), st.sampled_from([0, 0.3, 1.5]))
def test_land_cover_does_not_depend_on_window_size(seed, scale, window_size, min_area):
    classes = random_classes(seed, scale)
    confidence = noise(seed, (50, 70), 1)
    whole = polygonize_cover(classes, confidence=confidence, min_area=min_area)
    assert_same_footprints(
        polygonize_cover(classes, window_size, confidence, min_area=min_area), whole
    )
    assert whole.area.sum() == pytest.approx((classes != 255).sum() / 16)


@pytest.mark.parametrize("min_area", [0.3, 4, 30])
def test_sieved_speckle_does_not_depend_on_window_size(min_area):
    classes = np.random.default_rng(0).integers(0, 3, (300, 340), np.uint8)
    classes[100:140, 50:200] = 1
    classes[noise(0, classes.shape, 8) < 30] = 255
    whole = polygonize_cover(classes, min_area=min_area, shape="raw")
    assert_same_footprints(polygonize_cover(classes, 97, min_area=min_area, shape="raw"), whole)
    assert whole.area[~whole.cut].min(initial=min_area) >= min_area


def test_a_wide_region_comes_out_once_with_its_holes():
    classes = np.zeros((40, 2000), np.uint8)
    classes[10:30, np.arange(2000) % 100 // 20 == 1] = 3
    footprints = polygonize_cover(
        classes, 32, confidence=np.where(classes, 51, 255).astype(np.uint8)
    )
    assert footprints.class_index.tolist() == [0] + [3] * 20
    assert len(footprints.geometry[0].interiors) == 20
    assert footprints.area == pytest.approx([5000 - 500] + [25] * 20)
    assert footprints.confidence == pytest.approx([1] + [0.2] * 20)
    assert footprints.cut.tolist() == [True] + [False] * 20


def test_the_sieve_gives_small_regions_to_their_surroundings():
    classes = np.zeros((64, 64), np.uint8)
    classes[28:35, 28:37] = 1
    classes[4:12, 4:12] = 2
    footprints = polygonize_cover(classes, 32, min_area=4)
    assert footprints.class_index.tolist() == [0, 2]
    assert footprints.area == pytest.approx([252, 4])


def test_background_and_nodata_get_no_polygon():
    classes = np.zeros((30, 60), np.uint8)
    classes[:, 20:40] = 1
    classes[:, 40:] = 255
    assert polygonize_cover(classes, 16, background=0).area == pytest.approx([37.5])
    assert len(polygonize_cover(np.full((30, 60), 255, np.uint8), 16)) == 0


def test_simplification_removes_the_staircase_of_an_oblique_boundary():
    y, x = np.indices((100, 100))
    classes = (y > 0.37 * x + 20).astype(np.uint8)
    assert shapely.get_num_coordinates(polygonize_cover(classes, shape="raw").geometry).min() > 70
    assert (
        shapely.get_num_coordinates(polygonize_cover(classes, shape="simple").geometry).max() < 25
    )
