"""Building polygons from a stream of windows: geometry, fields and memory."""

import tracemalloc

import numpy as np
import pytest
import rasterio.features
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError
from shapely import box

from rsnas.card import Thresholds
from rsnas.config.groups import PolygonOptions
from rsnas.imagery.grid import Grid
from rsnas.polygonize import buildings, components, packing
from rsnas.polygonize.buildings import BuildingPolygonizer
from rsnas.polygonize.instances import separate_instances
from rsnas.polygonize.regularize import line_fit
from tests.helpers.towns import (
    assert_same_footprints,
    assert_valid_without_overlaps,
    noise,
    place_on_grid,
    polygonize,
    predict,
    utm_grid,
)

SHAPES = ["raw", "simple", "square"]


def probs_with(*regions, shape=(64, 64)):
    """Return building probabilities that are 255 within some slices, and 0 elsewhere."""
    building = np.zeros(shape, np.uint8)
    for region in regions:
        building[region] = 255
    return building


@given(st.integers(0, 10**6), st.floats(0.5, 4), st.integers(9, 60))
def test_raw_polygons_equal_those_of_gdal_polygonize(seed, scale, window_size):
    grid = Grid(70, 50)
    building, outline = noise(seed, (50, 70), scale), noise(seed + 1, (50, 70), 2)
    polygons = polygonize(
        grid, building, outline, window_size=window_size, shape="raw", min_area=0
    ).geometry
    labels = np.ascontiguousarray(separate_instances(building, outline, Thresholds()))
    expected = [shapely.geometry.shape(s) for s, _ in rasterio.features.shapes(labels, labels > 0)]

    def canonical(shapes):
        return sorted(shapely.to_wkt(shapely.normalize(shapely.simplify(shapes, 0))))

    assert_valid_without_overlaps(polygons)
    assert canonical(polygons) == canonical(expected)


@pytest.mark.parametrize("shape", SHAPES)
@settings(max_examples=12)
@given(seed=st.integers(0, 10**6), scale=st.floats(1.5, 4), window_size=st.integers(17, 70))
def test_buildings_do_not_depend_on_window_or_batch_size(shape, seed, scale, window_size):
    grid = utm_grid(110, 90)
    size = grid.window.shape
    scene = noise(seed, size, scale), noise(seed + 1, size, 3), noise(seed + 2, size, 8) > 50
    whole = polygonize(grid, *scene, shape=shape, min_area=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buildings, "_BATCH_PIXELS", 1500)
        patch.setattr(packing, "_IMAGE_PIXELS", 600)
        patch.setattr(line_fit, "_SEGMENTS_PER_SEARCH", 50)
        options = {"window_size": window_size, "threads": 1 + seed % 3}
        assert_same_footprints(polygonize(grid, *scene, shape=shape, min_area=1, **options), whole)


def test_a_courtyard_over_four_windows_is_one_polygon_with_its_hole():
    building = probs_with(np.s_[12:52, 12:52])
    building[24:40, 24:40] = 0
    footprints = polygonize(utm_grid(64, 64), building, window_size=32, shape="raw")
    assert [len(polygon.interiors) for polygon in footprints.geometry] == [1]
    assert footprints.area == pytest.approx([100 - 16])


def test_three_terraced_houses_are_three_polygons_with_their_area():
    grid = utm_grid()
    houses = place_on_grid([box(x, -5, x + 6, 5) for x in (-9, -3, 3)])
    footprints = polygonize(grid, *predict(houses, grid, blur=0), window_size=128, shape="raw")
    assert footprints.area == pytest.approx([60, 60, 60])


@pytest.mark.parametrize("shape", SHAPES)
def test_squares_that_meet_at_a_corner_are_valid_and_keep_their_area(shape):
    building = probs_with(np.s_[16:32, 16:32], np.s_[32:48, 32:48])
    footprints = polygonize(utm_grid(64, 64), building, window_size=32, shape=shape)
    assert_valid_without_overlaps(footprints.geometry)
    assert footprints.area == pytest.approx([16, 16], abs=0.01)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_one_pixel_building_is_kept_with_min_area_zero(shape):
    footprints = polygonize(utm_grid(64, 64), probs_with(np.s_[5, 5]), shape=shape, min_area=0)
    assert footprints.area == pytest.approx([1 / 16], rel=0.15)


def test_min_area_drops_buildings_and_fills_holes_in_square_meters():
    building = probs_with(np.s_[2:9, 2:11], np.s_[20:28, 2:10], np.s_[20:60, 20:60])
    building[25:32, 25:34] = building[40:48, 40:48] = 0
    footprints = polygonize(utm_grid(64, 64), building, shape="raw", min_area=4)
    assert footprints.area == pytest.approx([4, 100 - 4])


@pytest.mark.parametrize("window_size", [16, 20, 64])
def test_buildings_at_the_scene_edge_or_nodata_are_marked_cut(window_size):
    building = probs_with(np.s_[:10, 2:12], np.s_[20:30, 14:24], np.s_[20:30, 40:60])
    valid = np.ones((64, 64), bool)
    valid[:, :1] = valid[:, 48:] = False
    footprints = polygonize(utm_grid(64, 64), building, valid=valid, window_size=window_size)
    assert footprints.cut.tolist() == [True, False, True]
    assert footprints.area == pytest.approx([6.25, 6.25, 5])


def test_building_confidence_is_the_mean_probability():
    building = probs_with(np.s_[10:30, 10:30])
    building[10:20, 10:30] = 153
    assert polygonize(utm_grid(64, 64), building, window_size=16).confidence == pytest.approx([0.8])


def test_without_georeferencing_coordinates_are_pixels_and_area_is_unknown():
    footprints = polygonize(Grid(64, 64), probs_with(np.s_[10:30, 5:45], np.s_[50:55, 50:55]))
    assert shapely.bounds(footprints.geometry) == pytest.approx(np.array([[5, 10, 45, 30]]))
    assert np.isnan(footprints.area).all()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("building", [probs_with(), probs_with(np.s_[5:25, 5], np.s_[5, 5:25])])
def test_a_mask_without_large_enough_buildings_gives_no_polygons(shape, building):
    assert len(polygonize(utm_grid(64, 64), building, building, window_size=16, shape=shape)) == 0


@pytest.mark.parametrize("shape", SHAPES)
def test_an_oversized_component_is_cut_into_parts_that_fill_it(monkeypatch, shape):
    monkeypatch.setattr(components, "MAX_COMPONENT_PIXELS", 3000)
    footprints = polygonize(
        utm_grid(200, 100), np.full((100, 200), 255, np.uint8), window_size=32, shape=shape
    )
    assert len(footprints) > 3
    assert footprints.cut.all()
    assert_valid_without_overlaps(footprints.geometry)
    assert footprints.area.sum() == pytest.approx(50 * 25, rel=1e-3)


def test_a_long_and_a_tall_component_take_little_memory():
    building = probs_with(np.s_[:10, 20:], np.s_[20:, :10], shape=(1500, 3000))
    tracemalloc.start()
    footprints = polygonize(
        utm_grid(3000, 1500), building, valid=np.broadcast_to(True, building.shape), window_size=256
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert footprints.area == pytest.approx([14800 / 16, 29800 / 16])
    assert peak < building.size


def test_building_polygonizer_memory_does_not_grow_with_the_scene(monkeypatch):
    monkeypatch.setattr(buildings, "_BATCH_PIXELS", 100_000)
    # Every other square of 32 px is a house, and the window borders run through them.
    is_house = (np.arange(256) + 16) // 32 % 2 == 0
    building = np.outer(is_house, is_house) * np.uint8(255)
    valid = np.ones((256, 256), bool)

    def peak_memory(columns):
        grid = utm_grid(256 * columns, 512)
        polygonizer = BuildingPolygonizer(grid, Thresholds(), PolygonOptions())
        tracemalloc.start()
        count = sum(len(polygonizer.add(w, building, None, valid)) for w in grid.window.blocks(256))
        count += len(polygonizer.finish())
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert count == (4 * columns + 1) * 9
        return peak

    assert peak_memory(48) < 1.5 * peak_memory(6)


@pytest.mark.parametrize(
    "options", [{"shape": "round"}, {"min_area": -1}, {"min_area": np.nan}, {"tolerance": 0}]
)
def test_invalid_polygon_options_are_refused(options):
    with pytest.raises(ValidationError, match=f"(?m)^{next(iter(options))}$"):
        PolygonOptions(**options)
