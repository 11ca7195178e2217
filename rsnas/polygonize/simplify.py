"""Douglas-Peucker simplification of many lines at once, keeping track of which points stay.

Straightening the pixel staircases of a coverage, one region at a time.

No edge is moved past the centre of a pixel. That keeps every polygon valid and clear of the
others without looking at them, and both sides of a border reach the same line independently.
"""

from collections.abc import Callable

import numpy as np

from rsnas.polygonize.contours import OUTSIDE, Rings
from rsnas.polygonize.ragged import (
    Flags,
    Floats,
    Ints,
    Points,
    first_maxima,
    owners,
    predecessors,
    ranges,
    stretches,
)


def split_chords(
    count: int, first: Ints, last: Ints, excess: Callable[[Ints, Ints, Ints], Floats]
) -> Flags:
    """Which of `count` points stay, when each chord is split at its worst point while one is bad.

    `excess(points, chord starts, chord ends)` is above zero for a point too far from its chord.
    """
    is_kept = np.zeros(count, bool)
    is_kept[first] = is_kept[last] = True
    while (has_inner := last - first > 1).any():
        first, last = first[has_inner], last[has_inner]
        lengths = last - first - 1
        inner = ranges(first + 1, lengths)
        excesses = excess(inner, np.repeat(first, lengths), np.repeat(last, lengths))
        worst = first_maxima(excesses, lengths)
        is_split = excesses[worst] > 0
        middle = inner[worst[is_split]]
        is_kept[middle] = True
        first = np.concatenate([first[is_split], middle])
        last = np.concatenate([middle, last[is_split]])
    return is_kept


def douglas_peucker(points: Points, bounds: Ints, tolerance: float) -> Flags:
    """The points that keep each line within the tolerance."""

    def excess(inner: Ints, start: Ints, end: Ints) -> Floats:
        origin = points[start]
        chord, offset = points[end] - origin, points[inner] - origin
        # The chord of a loop has no length, and is always split.
        along = (offset * chord.conj()).real / np.maximum(chord.real**2 + chord.imag**2, 1e-12)
        return np.abs(offset - along.clip(0, 1) * chord) - tolerance * (chord != 0)

    return split_chords(len(points), bounds[:-1], bounds[1:] - 1, excess)


_STAIR_HEIGHT = 2  # half pixels


def straighten(rings: Rings) -> tuple[Floats, Ints]:
    """The new vertices of all rings, and how many each ring has."""
    previous = predecessors(rings.bounds)
    step = rings.points[rings.following] - rings.points
    run = np.abs(step).sum(axis=1)
    is_fixed = rings.is_saddle | (rings.other != rings.other[previous]) | (rings.other == OUTSIDE)
    is_fixed[rings.bounds[:-1][np.bincount(rings.ring, is_fixed) == 0]] = True

    # Candidates, in half pixels: a corner that is more than a stair, then the middles of the
    # first and the last pixel edge on the way to the next corner.
    corner, heading = 2 * rings.points, np.sign(step)
    places = np.stack([corner, corner + heading, corner + 2 * step - heading], axis=1)
    is_corner = is_fixed | (np.minimum(run, run[previous]) > 1)
    source, slot = np.nonzero(np.column_stack([is_corner, run > 0, run > 1]))
    order, is_closing = _closed_from_fixed(rings.ring[source], is_fixed[source] & (slot == 0))
    source, slot = source[order], slot[order]
    x, y = places[source, slot].T
    is_level = heading[source, 1] == 0

    def excess(inner: Ints, start: Ints, end: Ints) -> Floats:
        dx, dy = x[end] - x[start], y[end] - y[start]
        px, py = x[inner] - x[start], y[inner] - y[start]
        side = px * dy - py * dx
        # The chord has to pass between the two pixel centres on either side of each edge.
        span, along = np.where(is_level[inner], dx, dy), np.where(is_level[inner], px, py)
        misses = (np.abs(side) >= np.abs(span)) | (along * (span - along) <= 0)
        chord = owners(np.diff(stretches(start)))
        is_bad = np.bincount(chord, misses & (slot[inner] > 0))[chord] > 0

        # A bend is split at its tip. On a straight staircase the tips are the worst places for
        # a vertex, so that is split near the middle, where it crosses its own mean line.
        square = dx * dx + dy * dy
        length = np.sqrt(np.maximum(square, 1))
        away = np.where(square == 0, 2 + px * px + py * py, np.abs(side) / length)
        is_bend = np.bincount(chord, away > _STAIR_HEIGHT)[chord] > 0
        off_line = np.abs(side - (np.bincount(chord, side) / np.bincount(chord))[chord]) / length
        off_middle = np.abs(2 * (px * dx + py * dy) - square) / length**2
        merit = np.where(is_bend, away, 1 / (1 + off_line + off_middle**2))
        # Ties are broken by place, which is the same from both sides.
        tie = (x[inner] * 0.7548776662 + y[inner] * 0.5698402910) % 1
        return is_bad * (merit + 1e-6 * tie)

    fixed = np.flatnonzero(is_fixed[source] & (slot == 0))
    is_chord = ~is_closing[fixed[:-1]]
    kept = split_chords(len(x), fixed[:-1][is_chord], fixed[1:][is_chord], excess) & ~is_closing
    return np.column_stack([x[kept], y[kept]]) / 2, np.bincount(rings.ring[source[kept]])


def _closed_from_fixed(ring: Ints, is_fixed: Flags) -> tuple[Ints, Flags]:
    """An order that takes each ring from a fixed point round to it again, and where that ends."""
    bounds = stretches(ring)
    sizes = np.diff(bounds)
    start = np.repeat(bounds[:-1], sizes + 1)
    turned = ranges(first_maxima(is_fixed, sizes), sizes + 1) - start
    is_closing = np.zeros(len(turned), bool)
    is_closing[np.cumsum(sizes + 1) - 1] = True
    return start + turned % np.repeat(sizes, sizes + 1), is_closing
