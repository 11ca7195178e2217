"""Keeping apart buildings that were close, and that squaring has pushed into each other.

Such neighbours may be drawn in different batches. Each pair is judged on the two polygons as they
were drawn, so the outcome does not depend on which came first.
"""

from collections.abc import Sequence

import numpy as np
import shapely
from numpy.typing import NDArray

from rsnas.imagery.grid import Grid, Window
from rsnas.polygonize.ragged import Flags, Floats, Ints
from rsnas.vector.features import Footprints, measure_footprints

_CLEARANCE = 0.05  # pixels left between two buildings
_INSET = 0.001  # pixels by which a new vertex stays inside a wall that may be shared
_SPRAWLING = 200  # vertices


class OverlapResolver:
    """Holds each building until nothing that is still to come can reach it."""

    def __init__(self, grid: Grid, reach: int) -> None:
        self._grid = grid
        self._reach = reach
        self._pixel = abs(grid.transform.determinant) ** 0.5
        self._waiting = Footprints.empty()
        self._boxes: Floats = np.empty((0, 4))  # in pixels, grown by the reach
        self._intruders: dict[int, list[shapely.Polygon]] = {}  # by the `id` of a waiting polygon

    def add(self, footprints: Footprints, apart: tuple[Ints, Ints]) -> None:
        """`apart` lists pairs of rows, the lower first, that are known not to overlap."""
        held = len(self._waiting)
        self._waiting = Footprints.concat([self._waiting, footprints])
        boxes = shapely.bounds(self._grid.to_pixels(footprints.geometry))
        self._boxes = np.concatenate([self._boxes, boxes + self._reach * np.array([-1, -1, 1, 1])])

        polygons = self._waiting.geometry
        new, old = shapely.STRtree(polygons).query(footprints.geometry)
        old -= held
        is_due = (old < new) & ~np.isin(
            old * len(polygons) + new, apart[0] * len(polygons) + apart[1]
        )
        one, two = polygons[old[is_due] + held], footprints.geometry[new[is_due]]
        meet = _overlap(one, two)
        for pair in zip(one[meet], two[meet], strict=True):
            loser, keeper = _who_gives_way(*pair)
            self._intruders.setdefault(id(loser), []).append(keeper)

    def release(self, unfinished: Sequence[Window]) -> Footprints:
        """The buildings that are clear of the places where more may yet be found."""
        places = shapely.STRtree([window.box() for window in unfinished if min(window.shape)])
        is_held: Flags = np.zeros(len(self._waiting), bool)
        is_held[places.query(shapely.box(*self._boxes.T))[0]] = True
        ready = self._waiting[~is_held]
        self._waiting, self._boxes = self._waiting[is_held], self._boxes[is_held]
        polygons = ready.geometry.copy()
        for row, polygon in enumerate(polygons):
            if intruders := self._intruders.pop(id(polygon), None):
                polygons[row] = self._trimmed(polygon, intruders)
        return measure_footprints(
            self._grid, polygons, ready.class_index, ready.confidence, ready.cut
        )

    def _trimmed(
        self, polygon: shapely.Polygon, intruders: list[shapely.Polygon]
    ) -> shapely.Polygon:
        # Only the near part of an intruder is grown, for it may sprawl over the whole scene.
        around = polygon.envelope.buffer(self._pixel, join_style="mitre")
        near = shapely.intersection(sorted(intruders, key=lambda other: other.bounds), around)
        pad = shapely.buffer(near, _CLEARANCE * self._pixel, join_style="mitre")
        rest = polygon.difference(shapely.union_all(pad))
        rest = max(shapely.get_parts(rest), key=lambda part: part.area)
        if rest.is_empty:
            return rest

        # Rounding could put a new vertex a hair over a wall, and so inside the house next door.
        drawn = set((shapely.get_coordinates(polygon) @ [1, 1j]).tolist())
        rings = []
        for ring in shapely.get_rings(shapely.orient_polygons(rest)):
            points = shapely.get_coordinates(ring)[:-1] @ [1, 1j]
            heading = np.exp(1j * np.angle(np.roll(points, -1) - points))
            inwards = 1j * np.exp(1j * np.angle(heading + np.roll(heading, 1)))
            is_new = [point not in drawn for point in points.tolist()]
            points += _INSET * self._pixel * inwards * is_new
            rings.append(np.column_stack([points.real, points.imag]))
        inset = shapely.Polygon(rings[0], rings[1:])
        return inset if inset.is_valid else rest


def _overlap(one: NDArray[np.object_], two: NDArray[np.object_]) -> Flags:
    """Which pairs of polygons share ground.

    Speckle gives one sprawling polygon with thousands of neighbours, so such a one is indexed.
    """
    is_first = shapely.get_num_coordinates(one) >= shapely.get_num_coordinates(two)
    large, small = np.where(is_first, one, two), np.where(is_first, two, one)
    shapely.prepare(large[shapely.get_num_coordinates(large) > _SPRAWLING])
    meet = shapely.intersects(large, small)
    meet[meet] = ~shapely.touches(large[meet], small[meet])
    return meet


def _who_gives_way(
    one: shapely.Polygon, two: shapely.Polygon
) -> tuple[shapely.Polygon, shapely.Polygon]:
    """The one that pokes the other loses its corner, which is neater than notching a wall."""

    def blame(own: shapely.Polygon, other: shapely.Polygon) -> tuple[object, ...]:
        corners_inside = shapely.contains_xy(other, shapely.get_coordinates(own)[1:]).sum()
        return corners_inside, -own.area, own.bounds

    return (one, two) if blame(one, two) > blame(two, one) else (two, one)
