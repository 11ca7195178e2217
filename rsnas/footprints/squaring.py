"""From traced rings to straight-walled polygons that are valid and fit their neighbours.

Every building gets the boldest treatment first. One that comes out invalid, distorted or over a
neighbour is redrawn more cautiously, down to its traced outline, which is always sound.
"""

import numpy as np
import shapely
from numpy.typing import NDArray

from rsnas.footprints.arcs import cut_into_arcs
from rsnas.footprints.atlas import Traced
from rsnas.footprints.joints import REACH, align_walls, find_joints, lay_out
from rsnas.footprints.moments import misfit
from rsnas.footprints.outlines import walk_rings
from rsnas.footprints.plane import Plane
from rsnas.footprints.ragged import Flags, Floats, Ints, Points, stretches, successors, sums
from rsnas.footprints.rings import UNSEEN, build_polygons
from rsnas.footprints.style import FootprintStyle
from rsnas.footprints.treatments import Treatment, WallSet
from rsnas.imagery.grid import Grid

DEFAULT_TOLERANCE = 0.6  # metres
MIN_DEFAULT_TOLERANCE = 1.5  # pixels
# Shares of a building's area, beyond which it counts as distorted.
_MAX_AREA_CHANGE = 0.12
_MAX_AREA_ASTRAY = 0.3
_MAX_ROUNDS = 16


class Squarer:
    def __init__(self, grid: Grid, style: FootprintStyle) -> None:
        self._plane = Plane(grid)
        self._first = Treatment.SQUARE if style.shape == "square" else Treatment.STRAIGHT
        self._tolerance = (
            style.tolerance / self._plane.metres
            if style.tolerance
            else max(DEFAULT_TOLERANCE / self._plane.metres, MIN_DEFAULT_TOLERANCE)
        )

    @property
    def reach(self) -> int:
        """How many pixels a polygon can stick out of the box around its traced outline."""
        return self._plane.in_pixels(REACH * self._tolerance)

    def polygons(self, traced: Traced) -> NDArray[np.object_]:
        """A polygon per building, in map coordinates. Those that share a wall do not overlap."""
        return _Drawing(traced, self._plane, self._tolerance, self._first).complete()


class _Drawing:
    """One batch of buildings. Arrays are by label, so their first row is unused."""

    def __init__(self, traced: Traced, plane: Plane, tolerance: float, first: Treatment) -> None:
        self._plane, self._tolerance = plane, tolerance
        rings = traced.rings
        self._ring_label = rings.label
        self._neighbours = np.add(traced.neighbours, 1)
        self._group = np.append(-1, traced.group)
        self._count = len(self._group)
        self._areas = sums(rings.label, rings.areas, self._count)
        origins = np.full((self._group.max() + 1, 2), rings.points.max())
        np.minimum.at(origins, self._group[rings.label], rings.points[rings.bounds[:-1]])
        self._origins = origins[self._group]

        self._arcs = arcs = cut_into_arcs(rings)
        points = plane.from_pixels(arcs.points, self._origins[arcs.label[arcs.arc]])
        self._walls = WallSet(arcs, points, self._areas, tolerance, first)
        self._treatments = np.full(self._count, first)
        self._polygons = np.full(self._count, None)
        self._fingerprints = np.full(self._count, np.nan, complex)

    def complete(self) -> NDArray[np.object_]:
        chosen = self._group >= 0
        for attempt in range(1, _MAX_ROUNDS + 1):
            is_faulty = self._draw(chosen) & (self._treatments < Treatment.TRACED)
            if not is_faulty.any():
                break
            chosen = np.isin(self._group, self._group[is_faulty])
            self._treatments[is_faulty] += 1
            self._fingerprints[is_faulty] = np.nan
            if attempt == _MAX_ROUNDS - 1:
                self._treatments[chosen] = Treatment.TRACED
            self._walls.treat(self._treatments)
        return self._polygons[1:]

    def _draw(self, chosen: Flags) -> Flags:
        """Draw some whole groups, and say which of their buildings need more caution."""
        vertices, ring, astray = self._outline(chosen)
        label = self._ring_label[ring]
        lengths = np.bincount(ring, minlength=len(self._ring_label))
        is_faulty = np.zeros(self._count, bool)
        is_faulty[self._ring_label[(lengths < 3) & chosen[self._ring_label]]] = True

        following = vertices[successors(stretches(ring))]
        areas = sums(label, (vertices.conj() * following).imag / 2, self._count)
        is_distorted = (np.abs(areas - self._areas) > _MAX_AREA_CHANGE * self._areas) | (
            astray > _MAX_AREA_ASTRAY * self._areas
        )
        is_faulty |= chosen & is_distorted & (self._treatments < Treatment.TRACED)

        # Most of a group comes out as it did before, and need not be built and checked again.
        fingerprints = sums(label, vertices * (following + 1), self._count)
        is_new = chosen & ~is_faulty & (fingerprints != self._fingerprints)
        self._fingerprints[is_new] = fingerprints[is_new]
        new_vertices, new_rings = is_new[label], is_new[self._ring_label]
        self._polygons[is_new] = build_polygons(
            self._plane.to_map(vertices[new_vertices], self._origins[label[new_vertices]]),
            lengths[new_rings],
            self._ring_label[new_rings],
        )
        for invalid in np.flatnonzero(is_new)[~shapely.is_valid(self._polygons[is_new])]:
            self._polygons[invalid] = _untangled(self._polygons[invalid])
            is_faulty[invalid] = self._polygons[invalid] is None
        is_faulty[self._overlapping(is_new, is_faulty)] = True
        return is_faulty

    def _outline(self, chosen: Flags) -> tuple[Points, Ints, Floats]:
        """The vertices, the ring of each, and roughly the area that each building's walls miss."""
        arcs, walls = self._arcs, self._walls.walls
        walls = walls[chosen[arcs.label[walls.arc]]]
        joints = find_joints(arcs, walls.arc, self._group)
        other, is_pinned = arcs.other[walls.arc], self._walls.is_pinned[walls.arc]
        price = self._walls.price[walls.arc]
        lines = align_walls(walls, joints, price, is_pinned | (other == UNSEEN))
        plan = lay_out(walls, joints, lines, other != 0, is_pinned, self._tolerance)

        # A mean distance is about 0.8 of the root mean square.
        misfits = misfit(walls.moments, lines.direction[lines.of_wall])
        astray = 0.8 * np.sqrt(misfits * walls.moments[0].real)
        sides = np.concatenate([arcs.label[walls.arc], np.maximum(other, 0)])
        return *walk_rings(arcs, walls.arc, plan), sums(sides, np.tile(astray, 2), self._count)

    def _overlapping(self, is_new: Flags, is_faulty: Flags) -> Ints:
        """From each pair of neighbours that overlap, the bolder, or else the smaller."""
        pairs = self._neighbours
        one, two = pairs[:, is_new[pairs].any(axis=0) & ~is_faulty[pairs].any(axis=0)]
        overlap = shapely.relate_pattern(self._polygons[one], self._polygons[two], "T********")
        one, two = one[overlap], two[overlap]
        caution = self._treatments * (self._areas.max() + 1) + self._areas
        return np.where(caution[one] < caution[two], one, two)


def _untangled(polygon: shapely.Polygon) -> shapely.Polygon | None:
    """The polygon without the tiny loops where its walls cross; None if more than that is wrong."""
    parts = shapely.get_parts(shapely.make_valid(polygon, method="structure", keep_collapsed=False))
    areas = shapely.area(parts)
    if not areas.any() or areas.max() < 0.99 * max(areas.sum(), polygon.area):
        return None
    return parts[areas.argmax()]
