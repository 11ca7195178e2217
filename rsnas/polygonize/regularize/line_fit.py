"""Least-squares lines from sums that simply add up when two stretches of outline are joined.

Moments are four rows of complex numbers: the sums of 1, z, z² and |z|² along the outline.

Dividing arcs into straight walls, by the division that costs least.

A wall costs its misfit plus a fixed price, which is higher for a wall that leaves the building's
two main directions. So rounded corners and wobbles are not worth a wall, and true diagonals are.

Round buildings and courtyards, which straight walls would spoil.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rsnas.polygonize.contours import Arcs
from rsnas.polygonize.ragged import (
    Flags,
    Floats,
    Ints,
    Points,
    offsets,
    owners,
    ranges,
    stretches,
    sums,
)
from rsnas.vector.features import Columns

Moments = NDArray[np.complex128]


def segment_moments(start: Points, end: Points, samples: NDArray[Any] | float = np.inf) -> Moments:
    """The moments of straight segments, each taken at the middles of `samples` equal parts."""
    step, middle = end - start, (start + end) / 2
    length = np.abs(step)
    spread = (1 - 1 / samples**2) / 12
    return np.stack(
        [
            length,
            length * middle,
            length * (middle**2 + spread * step**2),
            length * (middle.real**2 + middle.imag**2 + spread * length**2),
        ]
    )


def center(moments: Moments) -> Points:
    return moments[1] / moments[0].real


def scatter(moments: Moments) -> tuple[Floats, Points]:
    """The sum of squared distances from the centre, and the stretch: the same sum of z².

    The stretch points at twice the angle of the best line.
    """
    middle = center(moments)
    return moments[3].real - (moments[1] * middle.conj()).real, moments[2] - moments[1] * middle


def misfit(moments: Moments, direction: Points) -> Floats:
    """The sum of squared distances from the best line in a direction, or in any if that is 0."""
    total, stretch = scatter(moments)
    along = np.where(direction == 0, np.abs(stretch), (stretch * direction.conj() ** 2).real)
    return np.maximum(total - along, 0) / 2


def unit(vectors: Points) -> Points:
    """Vectors scaled to length one; a zero vector becomes 1."""
    size = np.abs(vectors)
    return np.where(size > 1e-9, vectors / np.maximum(size, 1e-9), 1)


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


_MIN_RADIUS = 3.0  # times the tolerance; anything smaller is as likely a blurred square
_MAX_ROUGHNESS = 0.035  # times the radius; a square has 0.11
_PIXEL_ROUGHNESS = 0.27  # how far the pixel edges of a perfect circle stray from it, on average
_SIDES = 24


def round_walls(arcs: Arcs, points: Points, tolerance: float) -> Walls:
    """Regular polygons in place of those loops that are circles."""
    loops = np.flatnonzero(arcs.is_loop)
    lengths = arcs.lengths[loops] - 1
    edges, loop = ranges(arcs.bounds[loops], lengths), owners(lengths)
    start, end = points[edges], points[edges + 1]
    twice_area = (start.conj() * end).imag
    area = sums(loop, twice_area, len(loops)) / 2
    middle = sums(loop, (start + end) * twice_area, len(loops)) / (6 * area)
    radius = np.sqrt(np.abs(area) / np.pi)

    stray = np.abs(np.abs((start + end) / 2 - middle[loop]) - radius[loop])
    weight = np.abs(end - start)
    variance = sums(loop, weight * stray**2, len(loops)) / sums(loop, weight, len(loops))
    corner_stray = np.abs(np.abs(start - middle[loop]) - radius[loop])
    is_round = (
        (radius >= _MIN_RADIUS * tolerance)
        & (variance < (_MAX_ROUGHNESS * radius) ** 2 + _PIXEL_ROUGHNESS**2)
        & (np.maximum.reduceat(corner_stray, offsets(lengths)[:-1]) < tolerance)
    )

    # The polygon reaches a little beyond the circle, so as to keep its area.
    angle = 2 * np.pi / _SIDES
    turns = np.exp(1j * angle * np.arange(_SIDES) * np.sign(area[is_round, None]))
    corners = (
        middle[is_round, None] + radius[is_round, None] * np.sqrt(angle / np.sin(angle)) * turns
    )
    return Walls.chords(
        np.repeat(loops[is_round], _SIDES), corners.ravel(), np.roll(corners, -1, axis=1).ravel()
    )
