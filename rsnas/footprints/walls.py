"""Dividing arcs into straight walls, by the division that costs least.

A wall costs its misfit plus a fixed price, which is higher for a wall that leaves the building's
two main directions. So rounded corners and wobbles are not worth a wall, and true diagonals are.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from rsnas.footprints.arcs import Arcs
from rsnas.footprints.moments import Moments, scatter, segment_moments
from rsnas.footprints.ragged import Flags, Floats, Ints, Points, stretches
from rsnas.footprints.records import Columns

SLANT_PRICE = 3.5  # times that of a square wall
# A true diagonal is straight, and the rounded corner of a blob is not. So a slanting wall pays
# several times over for any misfit beyond that of the pixels' own staircase.
_ROUGHNESS_PRICE = 5
_STAIRCASE_MISFIT = 0.1  # per unit of length
# A wall spans at most this many pieces, which keeps the search linear. Longer ones rejoin later.
_MAX_PIECES = 24


@dataclass(frozen=True)
class Walls(Columns):
    """Stretches of outline, in order along each arc."""

    arc: Ints
    start: Points  # on the traced outline
    end: Points
    sums: Moments  # a row per wall
    direction: Points  # of length one, or zero for a wall that is free to take any

    @property
    def moments(self) -> Moments:
        return self.sums.T

    @classmethod
    def chords(cls, arc: Ints, start: Points, end: Points) -> Self:
        """Walls that run straight from start to end."""
        return cls(arc, start, end, segment_moments(start, end).T, np.zeros(len(arc), complex))


def cut_into_pieces(arcs: Arcs, points: Points, is_break: Flags) -> Walls:
    """The stretches between breaks. A wall will be one or more of them."""
    steps = np.abs(np.diff(arcs.points, axis=0))
    edges = segment_moments(points[:-1], points[1:], np.maximum(steps[:, 0] + steps[:, 1], 1.0))
    breaks = np.flatnonzero(is_break)
    first, last = breaks[:-1], breaks[1:]
    is_piece = arcs.arc[first] == arcs.arc[last]
    totals = np.add.reduceat(edges, first, axis=1).T[is_piece]
    first, last = first[is_piece], last[is_piece]
    return Walls(
        arcs.arc[first], points[first], points[last], totals, np.zeros(len(first), complex)
    )


def fit_walls(pieces: Walls, main: Points, price: Floats) -> Walls:
    """Join pieces into walls. `main` and `price` are per arc; with `main` 0, none is squared."""
    if not len(pieces):
        return pieces
    bounds = stretches(pieces.arc)
    # With the longest arcs first, those still in play are always the first few.
    order = np.argsort(-np.diff(bounds), kind="stable")
    first, counts = bounds[:-1][order], np.diff(bounds)[order]
    arc = pieces.arc[first]
    span, kind_before, cheapest = _search(pieces.moments, first, counts, main[arc], price[arc])

    kinds = np.full(len(pieces), -1)
    last = first + counts - 1
    kind = cheapest[:, last].argmin(axis=0)
    while len(last):
        start = last - span[kind, last]
        kinds[start] = kind
        goes_on = start > first
        first, last, kind = first[goes_on], start[goes_on] - 1, kind_before[kind, start][goes_on]

    starts = np.flatnonzero(kinds >= 0)
    return Walls(
        pieces.arc[starts],
        pieces.start[starts],
        pieces.end[np.append(starts[1:], len(pieces)) - 1],
        np.add.reduceat(pieces.sums, starts),
        main[pieces.arc[starts]] * np.array([1, 1j, 0])[kinds[starts]],
    )


def _search(
    moments: Moments, first: Ints, counts: Ints, main: Points, price: Floats
) -> tuple[Ints, Ints, Floats]:
    """Dynamic programming along all arcs in step. Each table has a row per kind of wall.

    For a wall that ends with a piece: how many more pieces it spans, and the cost up to there.
    For a wall that starts with a piece: the kind of the wall before it.
    """
    size = moments.shape[1]
    span, kind_before = np.zeros((2, 3, size), np.intp)
    cheapest, entry = np.zeros((2, 3, size))
    squared = np.where(main == 0, np.inf, price)
    prices = np.stack([squared, squared, np.where(main == 0, 1, SLANT_PRICE) * price])
    # Two parallel walls in a row need a third between them.
    steps = np.diag([1.0, 1.0, 0.0])[:, :, None] * price
    unturn = main.conj()[:, None] ** 2
    suspicion = _ROUGHNESS_PRICE * (main != 0)[:, None]
    spans = np.arange(_MAX_PIECES)
    running: Any = np.zeros((4, len(first), 0), complex)
    for step, active in enumerate(np.searchsorted(-counts, -np.arange(counts[0]))):
        piece = first[:active] + step
        if step:
            ways = cheapest[:, piece - 1] + steps[:, :, :active]
            kind_before[:, piece], entry[:, piece] = ways.argmin(axis=1), ways.min(axis=1)
        latest = moments[:, piece, None]
        running = np.concatenate([latest, running[:, :active, : _MAX_PIECES - 1] + latest], axis=2)
        total, stretch = scatter(running)
        along = (stretch * unturn[:active]).real
        costs = (total - np.stack([along, -along, np.abs(stretch)])) / 2
        costs[2] += suspicion[:active] * np.maximum(
            costs[2] - _STAIRCASE_MISFIT * running[0].real, 0
        )
        costs += entry[:, piece[:, None] - spans[: step + 1]]
        span[:, piece] = costs.argmin(axis=2)
        cheapest[:, piece] = costs.min(axis=2) + prices[:, :active]
    return span, kind_before, cheapest
