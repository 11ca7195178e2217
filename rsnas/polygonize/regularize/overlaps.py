"""Resolve overlaps between buildings that were close, and that regularization pushed together.

Such buildings are in different connected components, so they may be regularized in different
batches. Each polygon is therefore held until no building that is still to come can reach it. Of
two that overlap, one is trimmed. Each pair is decided on the two polygons as they were before any
trimming, so the result does not depend on which came first.
"""

import logging
from collections.abc import Sequence

import numpy as np
import shapely
from numpy.typing import NDArray

from rsnas.imagery.grid import Grid, Window
from rsnas.polygonize.ragged import Bools, Ints, Points
from rsnas.vector.features import Footprints, measure_footprints

# The gap that trimming leaves between two buildings.
_CLEARANCE_PX = 0.05
# How far a new vertex stays inside a wall that may be shared.
_INSET_PX = 0.001
# A polygon with more vertices than this is prepared (indexed) before it is tested.
_PREPARE_ABOVE_VERTICES = 200

_log = logging.getLogger(__name__)


class OverlapResolver:
    """Holds regularized buildings, and releases them without overlaps.

    Args:
        grid: The grid that the buildings were traced on.
        max_shift_pixels: How far a polygon can extend beyond the bounding box of its contour.
    """

    def __init__(self, grid: Grid, max_shift_pixels: int) -> None:
        self._grid = grid
        self._max_shift_pixels = max_shift_pixels
        self._pixel_size = abs(grid.transform.determinant) ** 0.5  # in map units
        self._held = Footprints.empty()
        # The neighbours to subtract from a held polygon, by the polygon's `id`.
        self._to_subtract: dict[int, list[shapely.Polygon]] = {}

    def add(self, footprints: Footprints, known_disjoint: tuple[Ints, Ints]) -> None:
        """Hold some buildings, and find their overlaps with each other and with those held.

        Args:
            footprints: The buildings.
            known_disjoint: Pairs of their rows, the lower first, that are known not to overlap.
        """
        first_new = len(self._held)
        self._held = Footprints.concat([self._held, footprints])

        # Rows count from the first new building, so those held before have negative rows.
        polygons = self._held.geometry
        row, other_row = shapely.STRtree(polygons).query(footprints.geometry)
        other_row -= first_new
        pair_keys = other_row * len(polygons) + row
        disjoint_keys = known_disjoint[0] * len(polygons) + known_disjoint[1]
        needs_test = (other_row < row) & ~np.isin(pair_keys, disjoint_keys)
        earlier = polygons[other_row[needs_test] + first_new]
        later = footprints.geometry[row[needs_test]]

        overlaps = _interiors_intersect(earlier, later)
        _log.debug("%d pairs of regularized buildings overlap", overlaps.sum())
        for one, two in zip(earlier[overlaps], later[overlaps], strict=True):
            if _trim_priority(one, two) > _trim_priority(two, one):
                trimmed, kept = one, two
            else:
                trimmed, kept = two, one
            self._to_subtract.setdefault(id(trimmed), []).append(kept)

    def within_reach(self, pending: Sequence[Window]) -> Bools:
        """Return which of the held buildings, in the order they were added, are near `pending`.

        That is where more buildings may yet appear.
        """
        reached = [window.pad(self._max_shift_pixels) for window in pending if min(window.shape)]
        left, top, width, height = np.reshape(reached, (-1, 4)).T
        boxes = self._grid.to_map(shapely.box(left, top, left + width, top + height))
        _, rows = shapely.STRtree(self._held.geometry).query(boxes, "intersects")
        is_held = np.zeros(len(self._held), bool)
        is_held[rows] = True
        return is_held

    def release(self, is_held: Bools) -> Footprints:
        """Return the buildings other than those that `within_reach` says to hold.

        A building that others cover completely comes back as an empty polygon.
        """
        ready = self._held[~is_held]
        self._held = self._held[is_held]

        polygons = ready.geometry.copy()
        for row, polygon in enumerate(polygons):
            if neighbors := self._to_subtract.pop(id(polygon), None):
                polygons[row] = self._trim(polygon, neighbors)
        return measure_footprints(
            self._grid, polygons, ready.class_index, confidence=ready.confidence, cut=ready.cut
        )

    def _trim(self, polygon: shapely.Polygon, neighbors: list[shapely.Polygon]) -> shapely.Polygon:
        """Subtract the neighbours and a clearance from a polygon, and keep the largest part."""
        # Only the near part of a neighbour is buffered, because it may span the whole scene.
        surroundings = polygon.envelope.buffer(self._pixel_size, join_style="mitre")
        neighbors = sorted(neighbors, key=lambda neighbor: neighbor.bounds)
        near_parts = shapely.intersection(neighbors, surroundings)
        buffered = shapely.buffer(near_parts, _CLEARANCE_PX * self._pixel_size, join_style="mitre")
        remainder = polygon.difference(shapely.union_all(buffered))
        largest = max(shapely.get_parts(remainder), key=lambda part: part.area)
        if largest.is_empty:
            return largest
        inset = _inset_new_vertices(largest, polygon, _INSET_PX * self._pixel_size)
        return inset if inset.is_valid else largest


def _interiors_intersect(one: NDArray[np.object_], two: NDArray[np.object_]) -> Bools:
    """Return which pairs of polygons overlap.

    A noisy mask can give one huge polygon with thousands of neighbours, so such a one is prepared.
    """
    is_larger = shapely.get_num_coordinates(one) >= shapely.get_num_coordinates(two)
    larger, smaller = np.where(is_larger, one, two), np.where(is_larger, two, one)
    shapely.prepare(larger[shapely.get_num_coordinates(larger) > _PREPARE_ABOVE_VERTICES])
    overlaps = shapely.intersects(larger, smaller)
    overlaps[overlaps] = ~shapely.touches(larger[overlaps], smaller[overlaps])
    return overlaps


def _trim_priority(polygon: shapely.Polygon, other: shapely.Polygon) -> tuple[object, ...]:
    """Return a key that is greater for the one of two overlapping polygons that is to be trimmed.

    That is the one with more corners inside the other, because losing a corner is neater than a
    notch in a wall. If they have as many, it is the smaller.
    """
    corners_inside = shapely.contains_xy(other, shapely.get_coordinates(polygon)[1:]).sum()
    return corners_inside, -polygon.area, polygon.bounds


def _inset_new_vertices(
    trimmed: shapely.Polygon, original: shapely.Polygon, distance: float
) -> shapely.Polygon:
    """Move the vertices that trimming added a little inwards.

    Rounding could otherwise put one just over a shared wall, and so inside the house next door.
    """
    original_vertices = set(_complex_vertices(original).tolist())
    rings = []
    for ring in shapely.get_rings(shapely.orient_polygons(trimmed)):
        points = _complex_vertices(ring)[:-1]
        heading = np.exp(1j * np.angle(np.roll(points, -1) - points))
        inwards = 1j * np.exp(1j * np.angle(heading + np.roll(heading, 1)))
        is_new = [point not in original_vertices for point in points.tolist()]
        points += distance * inwards * is_new
        rings.append(np.column_stack([points.real, points.imag]))
    return shapely.Polygon(rings[0], rings[1:])


def _complex_vertices(geometry: shapely.Geometry) -> Points:
    return shapely.get_coordinates(geometry) @ [1, 1j]
