"""Building regularization, on synthetic buildings whose true shapes are known."""

import numpy as np
import pytest
import shapely
from affine import Affine
from hypothesis import given
from hypothesis import strategies as st
from pyproj import Transformer
from rasterio.crs import CRS
from shapely import Point, Polygon, box

from rsnas.imagery.grid import Grid
from tests.helpers.towns import (
    EAST,
    NORTH,
    UTM,
    assert_valid_without_overlaps,
    corner_angles,
    iou,
    noise,
    place_on_grid,
    polygonize,
    predict,
    utm_grid,
)

GRID = utm_grid()
angles = st.floats(0, 360)
offsets = st.tuples(st.floats(-4, 4), st.floats(-4, 4))
window_sizes = st.integers(60, 140)


def regularized(shapes, window_size=100, **options):
    """Polygonize a prediction of some shapes, and return the polygon that matches each."""
    polygons = polygonize(GRID, *predict(shapes, GRID), window_size=window_size, **options).geometry
    assert_valid_without_overlaps(polygons)
    assert len(polygons) == len(shapes)
    return [max(polygons, key=lambda polygon: iou(polygon, shape)) for shape in shapes]


def assert_orthogonal(polygon, truth, corners):
    assert corner_angles(polygon) == pytest.approx([90] * corners, abs=0.01)
    assert shapely.hausdorff_distance(polygon, truth) < 0.5


@given(st.floats(4, 30), st.floats(4, 20), angles, offsets, window_sizes)
def test_a_regularized_rectangle_has_four_right_angles(length, width, angle, offset, window_size):
    shapes = place_on_grid([box(-length / 2, -width / 2, length / 2, width / 2)], angle, offset)
    assert_orthogonal(regularized(shapes, window_size)[0], shapes[0], 4)


@given(st.floats(4, 14), st.floats(4, 10), angles, offsets, window_sizes)
def test_a_regularized_l_shape_has_six_right_angles(
    notch_length, notch_width, angle, offset, window_size
):
    ell = box(-10, -8, 10, 8) - box(10 - notch_length, 8 - notch_width, 10, 8)
    shapes = place_on_grid([ell], angle, offset)
    assert_orthogonal(regularized(shapes, window_size)[0], shapes[0], 6)


@given(st.floats(4, 12), st.floats(4, 10), angles, offsets, window_sizes)
def test_regularization_keeps_a_courtyard(length, width, angle, offset, window_size):
    yard = box(-length / 2, -width / 2, length / 2, width / 2)
    shapes = place_on_grid([box(-12, -10, 12, 10) - yard], angle, offset)
    (polygon,) = regularized(shapes, window_size)
    assert len(polygon.interiors) == 1
    assert_orthogonal(polygon, shapes[0], 8)


@given(
    st.lists(st.tuples(st.floats(5, 9), st.sampled_from([9, 12, 15])), min_size=2, max_size=4),
    angles,
    offsets,
    window_sizes,
)
def test_a_terrace_keeps_its_shared_walls(houses, angle, offset, window_size):
    walls = np.cumsum([-18] + [width for width, _ in houses])
    row = [box(walls[n], -7, walls[n + 1], depth - 7) for n, (_, depth) in enumerate(houses)]
    shapes = place_on_grid(row, angle, offset)
    polygons = regularized(shapes, window_size)
    for polygon, shape in zip(polygons, shapes, strict=True):
        assert_orthogonal(polygon, shape, 4)
    for n in range(len(houses) - 1):
        wall = polygons[n].intersection(polygons[n + 1])
        assert wall.length == pytest.approx(min(houses[n][1], houses[n + 1][1]), abs=0.6)
    assert shapely.coverage_is_valid(polygons, gap_width=0.5)


@given(angles, offsets, st.sampled_from([0, 3]))
def test_houses_back_to_back_leave_no_gap(angle, offset, stagger):
    front = [box(-10, -9, 0, 0), box(0, -9, 10, 0)]
    back = [box(-10, 0, stagger, 8), box(stagger, 0, 10, 8)]
    shapes = place_on_grid(front + back, angle, offset)
    polygons = regularized(shapes)
    whole = shapely.union_all(polygons)
    assert not whole.interiors
    assert min(map(iou, polygons, shapes)) > 0.92


@given(angles, offsets)
def test_regularization_keeps_a_diagonal_wall(angle, offset):
    shapes = place_on_grid(
        [Polygon([(-10, -7), (10, -7), (10, 1), (2, 7), (-10, 7)])], angle, offset
    )
    (polygon,) = regularized(shapes)
    assert corner_angles(polygon) == pytest.approx([36.9, 53.1, 90, 90, 90], abs=3)
    assert corner_angles(polygon)[2:] == pytest.approx([90] * 3, abs=0.01)


@given(st.floats(3, 20), offsets)
def test_a_round_building_stays_round(radius, offset):
    shapes = place_on_grid([Point(0, 0).buffer(radius, 32)], 0, offset)
    (polygon,) = regularized(shapes)
    assert max(corner_angles(polygon)) < 20
    assert iou(polygon, shapes[0]) > 0.95


@given(angles, st.floats(15, 40))
def test_separate_buildings_get_their_own_main_directions(angle, difference):
    shapes = place_on_grid([box(-6, -4, 6, 4)], angle, (-9, 0))
    shapes += place_on_grid([box(-6, -4, 6, 4)], angle + difference, (9, 0))
    for polygon, shape in zip(regularized(shapes), shapes, strict=True):
        assert_orthogonal(polygon, shape, 4)


@given(angles, offsets)
def test_a_restored_corner_does_not_overlap_a_nearby_building(angle, offset):
    # The diamond's tip is cut off in the mask, and would reach into the wall if it were whole.
    diamond = Polygon([(0.7, -0.9), (7, -7.2), (14.2, 0), (7, 7.2), (0.7, 0.9)])
    shapes = place_on_grid([box(-12, -10, 0, 10), diamond], angle, offset)
    polygons = polygonize(GRID, *predict(shapes, GRID, blur=0)).geometry
    assert_valid_without_overlaps(polygons)
    assert_orthogonal(max(polygons, key=lambda polygon: polygon.area), shapes[0], 4)


def test_a_small_enclosed_gap_between_houses_leaves_no_notch():
    shapes = place_on_grid([box(-8, -6, 0, 6), box(0, -6, 8, 6)], 25)
    building, outline = predict(shapes, GRID)
    building[125:131, 125:131] = 0
    polygons = polygonize(GRID, building, outline).geometry
    assert [len(corner_angles(polygon)) for polygon in polygons] == [4, 4]
    assert not shapely.union_all(polygons).interiors


def test_shape_simple_straightens_walls_without_making_them_orthogonal():
    shapes = place_on_grid([Polygon([(-8, -5), (8, -5), (8.7, 5), (-7.3, 5)])], 20)
    assert corner_angles(regularized(shapes, shape="simple")[0]) == pytest.approx(
        [86, 86, 94, 94], abs=1.5
    )


def test_tolerance_decides_which_details_stay():
    shapes = place_on_grid([box(-10, -6, 10, 6) | box(-2, 6, 2, 7.25)], 25)
    assert len(corner_angles(regularized(shapes, tolerance=0.3)[0])) == 8
    assert len(corner_angles(regularized(shapes, tolerance=1.5)[0])) == 4


def test_a_shape_that_right_angles_would_distort_falls_back_to_a_looser_level():
    crescent = Point(0, 0).buffer(6) - Point(2, 0).buffer(5.5)
    shapes = place_on_grid([crescent], 10)
    prediction = predict(shapes, GRID)[0]
    (raw,) = polygonize(GRID, prediction, shape="raw").geometry
    (polygon,) = polygonize(GRID, prediction, tolerance=2).geometry
    assert iou(polygon, raw) > 0.7
    assert not any(89 < turn < 91 for turn in corner_angles(polygon))


@pytest.mark.parametrize(
    "transform",
    [
        Affine(0.2, 0, EAST, 0, -0.3, NORTH),
        Affine(0.25, 0, EAST, 0, 0.25, NORTH - 64),
        Affine.translation(EAST + 32, NORTH - 32)
        @ Affine.rotation(33)
        @ Affine(0.25, 0, -32, 0, -0.25, 32),
    ],
    ids=["oblong pixels", "south up", "rotated"],
)
def test_right_angles_are_true_on_the_ground_in_any_grid(transform):
    grid = Grid(256, 256, transform, UTM)
    shapes = place_on_grid([box(-8, -5, 8, 5)], 28)
    footprints = polygonize(grid, *predict(shapes, grid))
    assert_orthogonal(footprints.geometry[0], shapes[0], 4)
    assert footprints.area == pytest.approx([160], rel=0.02)


def test_right_angles_are_true_on_the_ground_in_a_geographic_crs():
    # At this latitude a degree of longitude is half as long as one of latitude.
    local = "+proj=tmerc +lat_0=60 +lon_0=10 +ellps=WGS84"
    to_degrees = Transformer.from_crs(local, "EPSG:4326", always_xy=True).transform
    to_meters = Transformer.from_crs("EPSG:4326", local, always_xy=True).transform
    grid = Grid(256, 256, Affine(3e-6, 0, 9.9996, 0, -3e-6, 60.0004), CRS.from_epsg(4326))
    house = shapely.affinity.rotate(box(-8, -5, 8, 5), 28)
    footprints = polygonize(
        grid, *predict([shapely.transform(house, to_degrees, interleaved=False)], grid)
    )
    assert_orthogonal(
        shapely.transform(footprints.geometry[0], to_meters, interleaved=False), house, 4
    )
    assert footprints.area == pytest.approx([160], rel=0.02)


@given(angles)
def test_a_cut_building_keeps_to_the_edge_of_the_scene(angle):
    footprints = polygonize(
        GRID, *predict(place_on_grid([box(-8, -6, 8, 6)], angle, (-30, 0)), GRID)
    )
    (polygon,) = footprints.geometry
    assert footprints.cut.all()
    assert polygon.bounds[0] == pytest.approx(EAST, abs=1e-6)
    assert polygon.intersection(box(EAST, 0, EAST + 1e-4, NORTH)).area > 8e-4


@pytest.mark.parametrize("shape", ["simple", "square"])
@given(seed=st.integers(0, 10**6), scale=st.floats(0.7, 6), min_area=st.sampled_from([0, 1, 4]))
def test_regularized_noise_gives_valid_polygons_without_overlaps(shape, seed, scale, min_area):
    grid = utm_grid(90, 70)
    building, outline = noise(seed, (70, 90), scale), noise(seed + 1, (70, 90), 2)
    valid = noise(seed + 2, (70, 90), 8) > 40
    footprints = polygonize(grid, building, outline, valid, shape=shape, min_area=min_area)
    assert_valid_without_overlaps(footprints.geometry)
    assert (footprints.area > min_area - 1e-4).all()
    assert shapely.covers(grid.to_map(grid.window.box()), footprints.geometry).all()
