"""Lists of unequal length kept in flat arrays, so that numpy can work on all of them at once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.intp]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


def offsets(lengths: Ints) -> Ints:
    """Where each list starts, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.intp)


def owners(lengths: Ints) -> Ints:
    """The list that each item is in."""
    return np.repeat(np.arange(len(lengths)), lengths)


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """`arange(start, start + length)` for every pair, joined."""
    bounds = offsets(lengths)
    return np.arange(bounds[-1]) + np.repeat(starts - bounds[:-1], lengths)


def successors(bounds: Ints) -> Ints:
    """The next item of each item, in lists that are cycles and not empty."""
    following = np.arange(1, bounds[-1] + 1)
    following[bounds[1:] - 1] = bounds[:-1]
    return following


def row_runs(image: NDArray[Any]) -> tuple[Ints, Ints]:
    """The flat start and the length of each stretch of equal pixels within a row."""
    is_start = np.ones(image.shape, bool)
    np.not_equal(image[:, 1:], image[:, :-1], out=is_start[:, 1:])
    starts = np.flatnonzero(is_start)
    return starts, np.diff(starts, append=image.size)
