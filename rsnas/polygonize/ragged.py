"""Ragged arrays: lists of unequal length in one flat array, for numpy to process all at once.

The layout is that of GeoArrow and of `shapely.to_ragged_array`. The items of all lists lie one
after another, and any one of three arrays says how they are divided:

    items     a b c d e f
    lengths   3 1 2           the number of items in each list
    offsets   0 3 4 6         where each list starts, and where the last one ends
    list IDs  0 0 0 1 2 2     the list that each item is in
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.intp]
Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]
# Points and vectors as x + iy. Multiplying by a unit vector rotates, and `a.conj() * b` has the
# dot product as its real part and the cross product as its imaginary part.
Points = NDArray[np.complex128]


def to_offsets(lengths: Ints) -> Ints:
    """Return the offsets of lists of the given lengths."""
    offsets = np.zeros(len(lengths) + 1, np.intp)
    lengths.cumsum(out=offsets[1:])
    return offsets


def to_list_ids(lengths: Ints) -> Ints:
    """Return the list that each item is in."""
    return np.arange(len(lengths)).repeat(lengths)


def run_offsets(keys: NDArray[Any]) -> Ints:
    """Return the offsets of the runs of equal, adjacent keys."""
    is_start = np.ones(len(keys) + 1, bool)
    is_start[1:-1] = keys[1:] != keys[:-1]
    return is_start.nonzero()[0]


def concat_ranges(starts: Ints, lengths: Ints) -> Ints:
    """Return `arange(start, start + length)` for every pair, concatenated."""
    offsets = to_offsets(lengths)
    return np.arange(offsets[-1]) + (starts - offsets[:-1]).repeat(lengths)


def successors(offsets: Ints) -> Ints:
    """Return the index of the item after each item, in lists that are cyclic and not empty."""
    following = np.arange(1, offsets[-1] + 1)
    following[offsets[1:] - 1] = offsets[:-1]
    return following


def predecessors(offsets: Ints) -> Ints:
    """Return the index of the item before each item, in lists that are cyclic and not empty."""
    previous = np.arange(-1, offsets[-1] - 1)
    previous[offsets[:-1]] = offsets[1:] - 1
    return previous


def sum_by(ids: Ints, values: NDArray[Any], count: int) -> NDArray[Any]:
    """Sum `values` for each ID below `count`. Unlike `np.bincount`, this keeps their dtype."""
    totals = np.zeros(count, values.dtype)
    np.add.at(totals, ids, values)
    return totals


def argmax_per_list(values: NDArray[Any], lengths: Ints) -> Ints:
    """Return the flat index of the first maximum of each list. No list may be empty."""
    starts = to_offsets(lengths)[:-1]
    maxima = np.maximum.reduceat(values, starts)
    candidates = np.flatnonzero(values == np.repeat(maxima, lengths))
    return candidates[np.searchsorted(candidates, starts)]
