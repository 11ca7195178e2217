"""How alike two outlines are, and how many corners they have."""

import numpy as np
import shapely
from numpy.typing import NDArray

# A vertex that turns less than this lies on a straight wall, as where a neighbour's wall meets it.
MIN_TURN_DEGREES = 1.0


def polis(truth: NDArray[np.object_], predicted: NDArray[np.object_]) -> NDArray[np.float64]:
    """The PoLiS distance of each pair, in the polygons' own units.

    That is the mean distance from one polygon's vertices to the other's boundary, averaged over
    both directions.
    """
    return (_mean_distance(truth, predicted) + _mean_distance(predicted, truth)) / 2


def corner_counts(polygons: NDArray[np.object_]) -> NDArray[np.intp]:
    """The number of vertices at which each polygon's outline turns, holes included."""
    return np.bincount(_corners(polygons, MIN_TURN_DEGREES)[1], minlength=len(polygons))


def _mean_distance(
    polygons: NDArray[np.object_], others: NDArray[np.object_]
) -> NDArray[np.float64]:
    # Repeated vertices and those along a straight wall are no part of the shape.
    points, polygon = _corners(polygons, 1e-3)
    boundaries = shapely.boundary(np.asarray(others, object))
    distances = shapely.distance(shapely.points(points), boundaries[polygon])
    count = len(polygons)
    return np.bincount(polygon, distances, count) / np.bincount(polygon, minlength=count)


def _corners(
    polygons: NDArray[np.object_], min_turn_degrees: float
) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
    """The vertices that turn, and the polygon of each."""
    parts, polygon = shapely.get_parts(np.asarray(polygons, object), return_index=True)
    rings, part = shapely.get_rings(parts, return_index=True)
    points, ring = shapely.get_coordinates(rings, return_index=True)
    steps = np.diff(points[:, 0] + 1j * points[:, 1])
    edges = np.flatnonzero((ring[1:] == ring[:-1]) & (steps != 0))
    steps, ring = steps[edges], ring[edges]
    previous = np.arange(len(edges)) - 1
    previous[np.diff(ring, prepend=-1) != 0] = np.flatnonzero(np.diff(ring, append=-1))
    turns = np.abs(np.angle(steps / steps[previous], deg=True)) >= min_turn_degrees
    return points[edges[turns]], polygon[part[ring[turns]]]
