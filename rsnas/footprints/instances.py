"""Parting touching buildings along their predicted outlines."""

import math

import cv2
import numpy as np
from numpy.typing import NDArray

from rsnas.card import Thresholds
from rsnas.footprints.ragged import ranges, row_runs

MIN_SEED_PIXELS = 12
_UNCLAIMED = -1


def split_buildings(
    building: NDArray[np.uint8], outline: NDArray[np.uint8] | None, thresholds: Thresholds
) -> NDArray[np.int32]:
    """Number the buildings from 1, given probabilities times 255. Background is 0.

    What the outlines enclose are seeds, which grow until they fill the building mask. Each
    building is 4-connected, and the result for a group of touching buildings depends on
    nothing outside that group.
    """
    if outline is None:
        return label_groups(reaches(building, thresholds.building))[1]
    # A border of background lets neighbours be found by flat index, with no bounds check.
    mask = np.pad(reaches(building, thresholds.building), 1)
    seeds = mask.copy()
    seeds[1:-1, 1:-1] &= ~reaches(outline, thresholds.outline)
    count, labels = label_groups(seeds)
    flat = labels.ravel()

    starts, lengths = row_runs(seeds)
    is_tiny = np.bincount(flat[starts], lengths, count + 1) < MIN_SEED_PIXELS
    dropped = is_tiny[flat[starts]] & seeds.ravel()[starts]
    seeds.ravel()[ranges(starts[dropped], lengths[dropped])] = False

    unclaimed = mask & ~seeds
    waiting = np.flatnonzero(unclaimed)
    flat[waiting] = _UNCLAIMED
    beside = cv2.dilate(
        unclaimed.view(np.uint8), cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
    )
    _grow(flat, np.flatnonzero(beside.view(bool) & seeds), labels.shape[1])

    seedless = waiting[flat[waiting] == _UNCLAIMED]
    if len(seedless):
        flat[seedless] = count + label_groups(labels == _UNCLAIMED)[1].ravel()[seedless]
    return labels[1:-1, 1:-1]


def reaches(probability: NDArray[np.uint8], threshold: float) -> NDArray[np.bool_]:
    return probability >= math.ceil(threshold * 255)


def label_groups(mask: NDArray[np.bool_]) -> tuple[int, NDArray[np.int32]]:
    """Count and number the 4-connected groups of a mask."""
    count, labels = cv2.connectedComponents(mask.view(np.uint8), connectivity=4, ltype=cv2.CV_32S)
    return count - 1, np.asarray(labels, np.int32)


def _grow(labels: NDArray[np.int32], front: NDArray[np.intp], width: int) -> None:
    """Spread labels over unclaimed pixels, a step a round. Direction, not label, breaks ties."""
    while len(front):
        claimed = []
        for step in (1, -1, width, -width):
            sources = front[labels[front + step] == _UNCLAIMED]
            labels[sources + step] = labels[sources]
            claimed.append(sources + step)
        front = np.concatenate(claimed)
