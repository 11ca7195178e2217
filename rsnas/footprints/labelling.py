"""Numbering the groups of a mask, and spreading numbers over neighbouring pixels."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from rsnas.footprints.ragged import Flags, Ints, ranges, row_runs

UNCLAIMED = -2


def label_groups(mask: Flags) -> tuple[int, NDArray[np.int32]]:
    """Count and number the 4-connected groups of a mask."""
    count, labels = cv2.connectedComponents(mask.view(np.uint8), connectivity=4, ltype=cv2.CV_32S)
    return count - 1, np.asarray(labels, np.int32)


def small_group_pixels(mask: Flags, labels: NDArray[Any], min_pixels: float) -> Ints:
    """The flat indices of the pixels in those groups of the mask that are under a size."""
    starts, lengths = row_runs(mask)
    label = labels.ravel()[starts]
    is_small = (np.bincount(label, lengths) < min_pixels)[label] & (label > 0)
    return ranges(starts[is_small], lengths[is_small])


def grow(labels: NDArray[np.int32], pixels: Ints, max_rounds: int | None = None) -> Ints:
    """Spread the labels above 0 over some pixels, a step a round, in place.

    The pixels are flat indices, and none may lie on the image's border. Returns those that no
    label reached, which now hold UNCLAIMED.
    """
    flat, width = labels.ravel(), labels.shape[1]
    steps = (1, -1, width, -width)
    flat[pixels] = UNCLAIMED
    found = np.maximum.reduce([flat.take(pixels - step) for step in steps])
    reached = np.flatnonzero(found > 0)
    front = pixels.take(reached)
    flat[front] = found.take(reached)
    # Later rounds look only around the pixels just claimed, so a deep region costs no more.
    for _ in range((max_rounds or labels.size) - 1):
        if not len(front):
            break
        claimed = []
        for step in steps:
            sources = front.compress(flat.take(front + step) == UNCLAIMED)
            claimed.append(sources + step)
            flat[claimed[-1]] = flat.take(sources)
        front = np.concatenate(claimed)
    return pixels.compress(flat.take(pixels) == UNCLAIMED)
