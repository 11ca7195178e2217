"""Synthetic buildings with known shapes, a net's predictions for them, and polygon checks."""

import cv2
import numpy as np
import rasterio.features
import shapely
from affine import Affine
from rasterio.crs import CRS
from shapely import affinity

from rsnas.card import Thresholds
from rsnas.config.groups import PolygonOptions
from rsnas.imagery.grid import Grid
from rsnas.polygonize.buildings import BuildingPolygonizer
from rsnas.vector.features import Footprints

UTM = CRS.from_epsg(32645)
EAST, NORTH = 350_000, 3_057_000
PIXEL_SIZE = 0.25


def utm_grid(width=256, height=256):
    """Return a north-up grid whose top left corner is at `EAST` and `NORTH`."""
    return Grid(width, height, Affine(PIXEL_SIZE, 0, EAST, 0, -PIXEL_SIZE, NORTH), UTM)


def place_on_grid(shapes, angle=0.0, offset=(0.0, 0.0)):
    """Rotate shapes in metres about the origin, and move that to the centre of `utm_grid()`."""
    x, y = EAST + 32 + offset[0], NORTH - 32 + offset[1]
    return [affinity.translate(affinity.rotate(shape, angle, (0, 0)), x, y) for shape in shapes]


def predict(shapes, grid, blur=1.5):
    """Return building and outline probabilities, with the rounded corners that a net gives."""
    labels = rasterio.features.rasterize(
        [(shape, label) for label, shape in enumerate(shapes, start=1)],
        grid.window.shape,
        transform=grid.transform,
        dtype="uint16",
    )
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (5, 5))
    is_outline = (labels > 0) & (cv2.erode(labels, disc) != cv2.dilate(labels, disc))
    building = (labels > 0) * np.uint8(255)
    if blur:
        building = cv2.GaussianBlur(building, (0, 0), blur)
    return building, is_outline * np.uint8(255)


def noise(seed, shape, scale):
    """Return smooth random probabilities, which are the worst that a bad model can predict."""
    field = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=shape), (0, 0), scale)
    return np.clip(128 + 60 * field / field.std(), 0, 255).astype(np.uint8)


def polygonize(grid, building, outline=None, valid=None, *, window_size=4096, threads=1, **options):
    """Stream a prediction through a `BuildingPolygonizer`, and return its sorted footprints."""
    polygonizer = BuildingPolygonizer(
        grid, Thresholds(), PolygonOptions(**options), threads=threads
    )
    if valid is None:
        valid = np.ones(building.shape, bool)
    parts = []
    for window in grid.window.blocks(window_size):
        slices = window.slices_in(grid.window)
        window_outline = None if outline is None else outline[slices]
        parts.append(polygonizer.add(window, building[slices], window_outline, valid[slices]))
    return sort_footprints(Footprints.concat([*parts, polygonizer.finish()]))


def sort_footprints(footprints):
    """Sort footprints by their bounds, from the west, and then by area."""
    return footprints[np.lexsort([footprints.area, *shapely.bounds(footprints.geometry).T[::-1]])]


def assert_same_footprints(one, two):
    """Assert that two sorted sets of footprints have the same polygons and fields."""
    assert len(one) == len(two)
    geometries = shapely.normalize(one.geometry), shapely.normalize(two.geometry)
    assert shapely.equals_exact(*geometries, 1e-6).all()
    np.testing.assert_array_equal(one.class_index, two.class_index)
    np.testing.assert_array_equal(one.cut, two.cut)
    np.testing.assert_allclose(one.confidence, two.confidence)


def assert_valid_without_overlaps(polygons):
    """Assert that all are single valid polygons, and that no two overlap by any amount."""
    assert (shapely.get_type_id(polygons) == shapely.GeometryType.POLYGON).all()
    assert shapely.is_valid(polygons).all()
    one, two = shapely.STRtree(polygons).query(polygons)
    pairs = polygons[one[one < two]], polygons[two[one < two]]
    assert not shapely.relate_pattern(*pairs, "T********").any()


def corner_angles(polygon):
    """Return the degrees by which the boundary turns at each true corner, in ascending order."""
    angles = []
    for ring in shapely.get_rings(polygon):
        steps = np.diff(shapely.get_coordinates(ring) @ [1, 1j])
        angles += np.abs(np.angle(steps / np.roll(steps, 1), deg=True)).tolist()
    return sorted(angle for angle in angles if angle > 0.01)


def iou(one, two):
    """Return the intersection over union of two polygons."""
    return one.intersection(two).area / one.union(two).area
