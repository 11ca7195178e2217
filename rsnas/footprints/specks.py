"""Giving specks of land cover to the regions around them, window by window."""

import math

import numpy as np
from numpy.typing import NDArray

from rsnas.card import IGNORED
from rsnas.footprints.labelling import grow, label_groups
from rsnas.footprints.ragged import row_runs, run_boxes
from rsnas.imagery.grid import Window

# A speck is no longer than this, so that a margin around each window is enough to know one.
MAX_SPECK_LENGTH = 64


class Margins:
    """Lets windows lag behind those that arrive, so that each has a margin on every side."""

    def __init__(self, scene: Window, margin: int, layers: int) -> None:
        self._scene = scene
        self._margin = margin
        self._above = np.full((layers, 2 * margin, scene.width), IGNORED, np.uint8)
        self._beside = np.empty(0, np.uint8)

    def add(self, window: Window, pixels: NDArray[np.uint8]) -> tuple[Window, NDArray[np.uint8]]:
        """A window, which may be empty, and the pixels of it and its margin."""
        margin, scene = self._margin, self._scene
        held = Window.between(
            window.left - 2 * margin,
            window.top - 2 * margin,
            window.right + margin * (window.right == scene.right),
            window.bottom + margin * (window.bottom == scene.bottom),
        )
        canvas = np.full((len(pixels), *held.shape), IGNORED, np.uint8)
        rows, columns = window.within(held)
        if window.left:
            canvas[:, :, : 2 * margin] = self._beside
        canvas[:, : 2 * margin, columns] = self._above[:, :, window.left : window.right]
        canvas[:, rows, columns] = pixels
        self._above[:, :, window.left : window.right] = canvas[:, -2 * margin :, columns]
        self._beside = canvas[:, :, -2 * margin :].copy()
        core = held.grown(-margin).clipped(scene)
        return core, canvas[:, *core.grown(margin).within(held)]


def label_regions(
    classes: NDArray[np.uint8], background: int | None = None
) -> tuple[int, NDArray[np.int32]]:
    """Count and number the 4-connected regions of each class. Background and nodata get 0."""
    count, regions = 0, np.zeros(classes.shape, np.int32)
    for value in np.unique(classes.ravel()[row_runs(classes)[0]]):
        if value not in (IGNORED, background):
            mask = classes == value
            found, labels = label_groups(mask)
            np.add(labels, count, out=regions, where=mask)
            count += found
    return count, regions


def speck_length(min_pixels: float) -> int:
    """How long a speck can be. Twice this is the margin that `absorb_specks` needs."""
    return int(np.clip(math.ceil(min_pixels) - 1, 0, MAX_SPECK_LENGTH))


def absorb_specks(classes: NDArray[np.uint8], min_pixels: float) -> NDArray[np.uint8]:
    """Let the larger regions grow over those under `min_pixels`, leaving no gap."""
    length = speck_length(min_pixels)
    if not length:
        return classes
    count, regions = label_regions(classes)
    starts, lengths = row_runs(classes)
    boxes = run_boxes(regions, starts, lengths, count)
    pixels = np.bincount(regions.ravel()[starts], lengths, count + 1)
    is_speck = (pixels < min_pixels) & ((boxes[:, 2:] - boxes[:, :2]).max(axis=1) <= length)
    is_speck[0] = False
    if not is_speck.any():
        return classes
    grown = np.pad(np.where(classes == IGNORED, 0, classes.astype(np.int32) + 1), 1)
    grow(grown, np.flatnonzero(np.pad(is_speck[regions], 1)), length)
    grown = grown[1:-1, 1:-1]
    return np.where(grown > 0, grown - 1, classes).astype(np.uint8)
