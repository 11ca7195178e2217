"""Made-up buildings with known shapes, and what a net might predict for them."""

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
PIXEL = 0.25


def utm_grid(width=256, height=256):
    return Grid(width, height, Affine(PIXEL, 0, EAST, 0, -PIXEL, NORTH), UTM)


def placed(shapes, angle=0.0, offset=(0.0, 0.0)):
    """Shapes drawn in metres around the origin, turned and put in the middle of `utm_grid()`."""
    x, y = EAST + 32 + offset[0], NORTH - 32 + offset[1]
    return [affinity.translate(affinity.rotate(shape, angle, (0, 0)), x, y) for shape in shapes]


def predict(shapes, grid, blur=1.5):
    """Building and outline probabilities, with the rounded corners that a net gives."""
    ids = rasterio.features.rasterize(
        [(shape, number) for number, shape in enumerate(shapes, 1)],
        grid.window.shape,
        transform=grid.transform,
        dtype="uint16",
    )
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (5, 5))
    outline = (ids > 0) & (cv2.erode(ids, disc) != cv2.dilate(ids, disc))
    building = (ids > 0) * np.uint8(255)
    return cv2.GaussianBlur(building, (0, 0), blur) if blur else building, outline * np.uint8(255)


def noise(seed, shape, scale):
    """Smooth random probabilities: the worst that a bad model can predict."""
    field = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=shape), (0, 0), scale)
    return np.clip(128 + 60 * field / field.std(), 0, 255).astype(np.uint8)


def trace(grid, building, outline=None, valid=None, block=4096, **style):
    polygonizer = BuildingPolygonizer(grid, Thresholds(), PolygonOptions(**style))
    valid = np.ones(building.shape, bool) if valid is None else valid
    parts = []
    for window in grid.window.blocks(block):
        place = window.slices_in(grid.window)
        outlines = None if outline is None else outline[place]
        parts.append(polygonizer.add(window, building[place], outlines, valid[place]))
    return in_order(Footprints.concat([*parts, polygonizer.finish()]))


def in_order(footprints):
    return footprints[np.lexsort([footprints.area, *shapely.bounds(footprints.geometry).T[::-1]])]


def assert_same(one, two):
    assert len(one) == len(two)
    geometries = shapely.normalize(one.geometry), shapely.normalize(two.geometry)
    assert shapely.equals_exact(*geometries, 1e-6).all()
    np.testing.assert_array_equal(one.class_index, two.class_index)
    np.testing.assert_array_equal(one.cut, two.cut)
    np.testing.assert_allclose(one.confidence, two.confidence)


def assert_sound(polygons):
    """Single valid polygons, no two of which overlap by any amount."""
    assert (shapely.get_type_id(polygons) == shapely.GeometryType.POLYGON).all()
    assert shapely.is_valid(polygons).all()
    one, two = shapely.STRtree(polygons).query(polygons)
    pairs = polygons[one[one < two]], polygons[two[one < two]]
    assert not shapely.relate_pattern(*pairs, "T********").any()


def turns(polygon):
    """The degrees by which the outline turns at each true corner."""
    angles = []
    for ring in shapely.get_rings(polygon):
        steps = np.diff(shapely.get_coordinates(ring) @ [1, 1j])
        angles += np.abs(np.angle(steps / np.roll(steps, 1), deg=True)).tolist()
    return sorted(angle for angle in angles if angle > 0.01)


def iou(one, two):
    return one.intersection(two).area / one.union(two).area
