"""Douglas-Peucker simplification of many lines at once, keeping track of which points stay."""

from collections.abc import Callable

import numpy as np

from rsnas.footprints.ragged import Flags, Floats, Ints, Points, first_maxima, ranges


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


def salient_points(points: Points, bounds: Ints, tolerance: float) -> Flags:
    """The points that keep each line within the tolerance."""

    def excess(inner: Ints, start: Ints, end: Ints) -> Floats:
        origin = points[start]
        chord, offset = points[end] - origin, points[inner] - origin
        # The chord of a loop has no length, and is always split.
        along = (offset * chord.conj()).real / np.maximum(chord.real**2 + chord.imag**2, 1e-12)
        return np.abs(offset - along.clip(0, 1) * chord) - tolerance * (chord != 0)

    return split_chords(len(points), bounds[:-1], bounds[1:] - 1, excess)
