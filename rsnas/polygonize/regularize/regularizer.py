"""The plane that walls are fitted in: angles are as on the ground, and a pixel has an area of 1.

The walls of each arc, under treatments that range from bold to always sound.

From traced rings to straight-walled polygons that are valid and fit their neighbours.

Every building gets the boldest treatment first. One that comes out invalid, distorted or over a
neighbour is redrawn more cautiously, down to its traced outline, which is always sound.
"""

import math
from dataclasses import replace
from enum import IntEnum

import numpy as np
import shapely
from affine import Affine
from numpy.typing import NDArray

from rsnas.config.groups import PolygonOptions
from rsnas.imagery.grid import Grid
from rsnas.polygonize.contours import (
    OUTSIDE,
    Arcs,
    BuildingContours,
    build_polygons,
    split_into_arcs,
)
from rsnas.polygonize.ragged import Flags, Floats, Ints, Points, ranges, stretches, successors, sums
from rsnas.polygonize.regularize.junctions import (
    REACH,
    align_walls,
    find_joints,
    lay_out,
    walk_rings,
)
from rsnas.polygonize.regularize.line_fit import (
    Walls,
    cut_into_pieces,
    fit_walls,
    misfit,
    round_walls,
)
from rsnas.polygonize.regularize.orientation import main_directions, settle_directions
from rsnas.polygonize.simplify import douglas_peucker


class Plane:
    def __init__(self, grid: Grid) -> None:
        steps = grid.metric_transform
        self.meters = math.sqrt(abs(steps.determinant))  # per unit
        across, down = complex(steps.a, steps.d), complex(steps.b, steps.e)
        # Rows stay level and nothing is mirrored, so rings keep their sense of rotation.
        slant = down / across
        self._across = abs(across) / self.meters
        self._down = complex(slant.real, abs(slant.imag)) * self._across
        self._to_pixels = ~Affine(self._across, self._down.real, 0, 0, self._down.imag, 0)
        self._grid = grid

    def from_pixels(self, pixels: Ints, origins: Ints) -> Points:
        """Each point relative to its own origin, which keeps sums of squares precise."""
        x, y = (pixels - origins).T
        return x * self._across + y * self._down

    def to_map(self, points: Points, origins: Ints) -> Floats:
        """Map coordinates, held within the scene."""
        x, y = self._to_pixels @ (points.real, points.imag)
        x = np.clip(x + origins[:, 0], 0, self._grid.width)
        y = np.clip(y + origins[:, 1], 0, self._grid.height)
        return np.column_stack(self._grid.transform @ (x, y))

    def in_pixels(self, distance: float) -> int:
        """The most rows or columns that a distance can span."""
        a, b, _, d, e, _ = self._to_pixels[:6]
        return math.ceil(distance * max(math.hypot(a, b), math.hypot(d, e)))


# What a wall must save in misfit, which is a squared distance times a length.
_WALL_PRICE = 2.0  # times the tolerance cubed
_SMALL_BUILDING_PRICE = 0.08  # times its area and the tolerance, so a shed can afford four walls
_SHARED_WALL_PRICE = 1.5  # times the others, because a net places a wall between roofs less surely
_PRICE_BY_TREATMENT = np.array([1, 0.35, 0.5, 0, 0])
_PIECE_DEPTH = 0.55  # times the tolerance


class Treatment(IntEnum):
    SQUARE = 0
    SQUARE_IN_DETAIL = 1
    STRAIGHT = 2  # fitted walls in any direction
    THINNED = 3  # some of the traced corners
    TRACED = 4


class WallSet:
    """The walls of all arcs, in order. Arrays other than `walls` have a row per arc."""

    def __init__(
        self, arcs: Arcs, points: Points, areas: Ints, tolerance: float, first: Treatment
    ) -> None:
        """`areas` is by label."""
        self._arcs, self._points = arcs, points
        is_break = douglas_peucker(points, arcs.bounds, max(_PIECE_DEPTH * tolerance, 1.0))
        self._pieces = cut_into_pieces(arcs, points, is_break)
        self._treatment = np.full(len(arcs), first)
        full_price = _WALL_PRICE * tolerance**3
        smaller = np.minimum(areas[arcs.label], areas[arcs.neighbor])
        self._price = np.minimum(full_price, _SMALL_BUILDING_PRICE * smaller * tolerance)
        self._price[arcs.other > 0] *= _SHARED_WALL_PRICE
        self._main = np.zeros(len(arcs), complex)
        if first == Treatment.SQUARE:
            frame, directions = main_directions(arcs, self._pieces, len(areas), full_price)
            self._main = directions[frame]

        circles = round_walls(arcs, points, tolerance)
        self.is_pinned = np.zeros(len(arcs), bool)
        self.is_pinned[circles.arc] = True
        walls = self._fit(~self.is_pinned)
        if first == Treatment.SQUARE:
            directions, turns = settle_directions(
                walls, self._main[walls.arc], frame[walls.arc], self.price[walls.arc], len(areas)
            )
            walls = replace(walls, direction=directions)
            self._main *= turns[frame]
        self.walls = _in_order([walls, circles, self._chords(~self.is_pinned)])

    @property
    def price(self) -> Floats:
        return self._price * _PRICE_BY_TREATMENT[self._treatment]

    def treat(self, treatments: Ints) -> None:
        """Give each arc the more cautious treatment of its two buildings, which are by label."""
        wanted = np.maximum(treatments[self._arcs.label], treatments[self._arcs.neighbor])
        changed = wanted != self._treatment
        self._treatment = wanted
        self.is_pinned[changed] = wanted[changed] >= Treatment.THINNED
        kept = self.walls[~changed[self.walls.arc]]
        self.walls = _in_order([kept, self._fit(changed), self._chords(changed)])

    def _is_fitted(self) -> Flags:
        # Where the imagery ends is known exactly, and has nothing to do with the building.
        return (self._treatment < Treatment.THINNED) & (self._arcs.other != OUTSIDE)

    def _fit(self, chosen: Flags) -> Walls:
        pieces = self._pieces[(chosen & self._is_fitted())[self._pieces.arc]]
        return fit_walls(pieces, self._main * (self._treatment < Treatment.STRAIGHT), self.price)

    def _chords(self, chosen: Flags) -> Walls:
        is_traced = self._treatment == Treatment.TRACED
        pieces = self._pieces[(chosen & ~self._is_fitted() & ~is_traced)[self._pieces.arc]]
        traced = np.flatnonzero(chosen & is_traced)
        edges = ranges(self._arcs.bounds[traced], self._arcs.lengths[traced] - 1)
        return Walls.chords(
            np.concatenate([pieces.arc, self._arcs.arc[edges]]),
            np.concatenate([pieces.start, self._points[edges]]),
            np.concatenate([pieces.end, self._points[edges + 1]]),
        )


def _in_order(parts: list[Walls]) -> Walls:
    walls = Walls.concat(parts)
    return walls[np.argsort(walls.arc, kind="stable")]


DEFAULT_TOLERANCE = 0.6  # metres
MIN_DEFAULT_TOLERANCE = 1.5  # pixels
# Shares of a building's area, beyond which it counts as distorted.
_MAX_AREA_CHANGE = 0.12
_MAX_AREA_ASTRAY = 0.3
_MAX_ROUNDS = 16


class Regularizer:
    def __init__(self, grid: Grid, style: PolygonOptions) -> None:
        self._plane = Plane(grid)
        self._first = Treatment.SQUARE if style.shape == "square" else Treatment.STRAIGHT
        self._tolerance = (
            style.tolerance / self._plane.meters
            if style.tolerance
            else max(DEFAULT_TOLERANCE / self._plane.meters, MIN_DEFAULT_TOLERANCE)
        )

    @property
    def reach(self) -> int:
        """How many pixels a polygon can stick out of the box around its traced outline."""
        return self._plane.in_pixels(REACH * self._tolerance)

    def polygons(self, traced: BuildingContours) -> NDArray[np.object_]:
        """A polygon per building, in map coordinates. Those that share a wall do not overlap."""
        return _Drawing(traced, self._plane, self._tolerance, self._first).complete()


class _Drawing:
    """One batch of buildings. Arrays are by label, so their first row is unused."""

    def __init__(
        self, traced: BuildingContours, plane: Plane, tolerance: float, first: Treatment
    ) -> None:
        self._plane, self._tolerance = plane, tolerance
        rings = traced.rings
        self._ring_label = rings.label
        self._neighbors = np.add(traced.neighbors, 1)
        self._group = np.append(-1, traced.group)
        self._count = len(self._group)
        self._areas = sums(rings.label, rings.areas, self._count)
        origins = np.full((self._group.max() + 1, 2), rings.points.max())
        np.minimum.at(origins, self._group[rings.label], rings.points[rings.bounds[:-1]])
        self._origins = origins[self._group]

        self._arcs = arcs = split_into_arcs(rings)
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
        lines = align_walls(walls, joints, price, is_pinned | (other == OUTSIDE))
        plan = lay_out(walls, joints, lines, other != 0, is_pinned, self._tolerance)

        # A mean distance is about 0.8 of the root mean square.
        misfits = misfit(walls.moments, lines.direction[lines.of_wall])
        astray = 0.8 * np.sqrt(misfits * walls.moments[0].real)
        sides = np.concatenate([arcs.label[walls.arc], np.maximum(other, 0)])
        return *walk_rings(arcs, walls.arc, plan), sums(sides, np.tile(astray, 2), self._count)

    def _overlapping(self, is_new: Flags, is_faulty: Flags) -> Ints:
        """From each pair of neighbours that overlap, the bolder, or else the smaller."""
        pairs = self._neighbors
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
