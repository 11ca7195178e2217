"""Lists of unequal length kept in flat arrays, so that numpy can work on all of them at once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.intp]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Points = NDArray[np.complex128]  # x + iy, so that turning is multiplying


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


def predecessors(bounds: Ints) -> Ints:
    previous = np.arange(-1, bounds[-1] - 1)
    previous[bounds[:-1]] = bounds[1:] - 1
    return previous


def stretches(keys: Ints) -> Ints:
    """The offsets of the lists that equal, adjacent keys form."""
    return np.append(np.flatnonzero(np.diff(keys, prepend=keys[:1] - 1)), len(keys))


def sums(owner: Ints, values: NDArray[Any], count: int) -> NDArray[Any]:
    """The sum of the real or complex values that each of `count` owners has."""
    totals = np.zeros(count, values.dtype)
    np.add.at(totals, owner, values)
    return totals


def first_maxima(values: NDArray[Any], lengths: Ints) -> Ints:
    """Where the greatest value of each list first occurs. No list may be empty."""
    starts = offsets(lengths)[:-1]
    tops = np.flatnonzero(values == np.repeat(np.maximum.reduceat(values, starts), lengths))
    return tops[np.searchsorted(tops, starts)]


def row_runs(image: NDArray[Any]) -> tuple[Ints, Ints]:
    """The flat start and the length of each stretch of equal pixels within a row."""
    is_start = np.ones(image.shape, bool)
    np.not_equal(image[:, 1:], image[:, :-1], out=is_start[:, 1:])
    starts = np.flatnonzero(is_start)
    return starts, np.diff(starts, append=image.size)


def run_boxes(labels: NDArray[np.int32], starts: Ints, lengths: Ints, count: int) -> Ints:
    """Left, top, right and bottom of each label from 0. Quicker than OpenCV's statistics."""
    label = labels.ravel()[starts]
    y, x = np.divmod(starts, labels.shape[1])
    boxes = np.zeros((4, count + 1), np.intp)
    boxes[:2] = labels.size
    np.minimum.at(boxes[0], label, x)
    np.minimum.at(boxes[1], label, y)
    np.maximum.at(boxes[2], label, x + lengths)
    np.maximum.at(boxes[3], label, y + 1)
    return boxes.T
