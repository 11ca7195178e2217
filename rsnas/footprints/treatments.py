"""The walls of each arc, under treatments that range from bold to always sound."""

from dataclasses import replace
from enum import IntEnum

import numpy as np

from rsnas.footprints.arcs import Arcs
from rsnas.footprints.circles import round_walls
from rsnas.footprints.directions import main_directions, settle_directions
from rsnas.footprints.ragged import Flags, Floats, Ints, Points, ranges
from rsnas.footprints.rings import UNSEEN
from rsnas.footprints.simplify import salient_points
from rsnas.footprints.walls import Walls, cut_into_pieces, fit_walls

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
        is_break = salient_points(points, arcs.bounds, max(_PIECE_DEPTH * tolerance, 1.0))
        self._pieces = cut_into_pieces(arcs, points, is_break)
        self._treatment = np.full(len(arcs), first)
        full_price = _WALL_PRICE * tolerance**3
        smaller = np.minimum(areas[arcs.label], areas[arcs.neighbour])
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
        wanted = np.maximum(treatments[self._arcs.label], treatments[self._arcs.neighbour])
        changed = wanted != self._treatment
        self._treatment = wanted
        self.is_pinned[changed] = wanted[changed] >= Treatment.THINNED
        kept = self.walls[~changed[self.walls.arc]]
        self.walls = _in_order([kept, self._fit(changed), self._chords(changed)])

    def _is_fitted(self) -> Flags:
        # Where the imagery ends is known exactly, and has nothing to do with the building.
        return (self._treatment < Treatment.THINNED) & (self._arcs.other != UNSEEN)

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
    walls = Walls.joined(parts)
    return walls[np.argsort(walls.arc, kind="stable")]
