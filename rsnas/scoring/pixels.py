"""Pixel scores, pooled over any number of tiles or windows."""

from collections.abc import Sequence
from typing import Any, SupportsFloat

import cv2
import numpy as np
from numpy.typing import NDArray

from rsnas.card import IGNORED


def ratio(part: SupportsFloat, whole: SupportsFloat) -> float | None:
    return float(part) / float(whole) if whole else None


class Confusion:
    """Counts of pixels, with a row per true class and a column per predicted class."""

    def __init__(self, classes: int) -> None:
        self.matrix = np.zeros((classes, classes), np.int64)

    def add(self, truth: NDArray[np.uint8], predicted: NDArray[np.uint8]) -> None:
        """Count the pixels that neither array marks as ignored."""
        if truth.shape != predicted.shape:
            raise ValueError(f"shapes differ: {truth.shape} and {predicted.shape}")
        pairs = truth.astype(np.uint16) << 8 | predicted.astype(np.uint16)
        counts = np.bincount(pairs.ravel(), minlength=256 * 256).reshape(256, 256)
        known = counts[: len(self.matrix), : len(self.matrix)]
        if known.sum() != counts[:IGNORED, :IGNORED].sum():
            raise ValueError(f"a value lies beyond the {len(self.matrix)} classes")
        self.matrix += known

    def scores(self, names: Sequence[str]) -> dict[str, Any]:
        """A class that is neither true nor predicted anywhere scores None, and is not averaged."""
        hits = np.diag(self.matrix)
        totals = self.matrix.sum(axis=0) + self.matrix.sum(axis=1)
        classes = list(zip(names, hits, totals, strict=True))
        iou = {name: ratio(hit, total - hit) for name, hit, total in classes}
        present = [score for score in iou.values() if score is not None]
        return {
            "pixel_accuracy": ratio(hits.sum(), self.matrix.sum()),
            "mean_iou": ratio(sum(present), len(present)),
            "iou": iou,
            "f1": {name: ratio(2 * hit, total) for name, hit, total in classes},
        }


class BoundaryOverlap:
    """Boundary IoU: the IoU of the bands that lie just inside the edges of two masks."""

    def __init__(self, width_px: int) -> None:
        y, x = np.ogrid[-width_px : width_px + 1, -width_px : width_px + 1]
        self._disc = (x * x + y * y <= width_px**2).astype(np.uint8)
        self._both = 0
        self._either = 0

    def add(
        self,
        truth: NDArray[np.bool_],
        predicted: NDArray[np.bool_],
        valid: NDArray[np.bool_],
        core: tuple[slice, slice],
    ) -> None:
        """Count `core`. The margin around it shows the edges that lie just outside."""
        true_band, predicted_band = (self._band(mask, valid)[core] for mask in (truth, predicted))
        self._both += int(np.count_nonzero(true_band & predicted_band))
        self._either += int(np.count_nonzero(true_band | predicted_band))

    @property
    def iou(self) -> float | None:
        return ratio(self._both, self._either)

    def _band(self, mask: NDArray[np.bool_], valid: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Only ground seen to be background makes an edge: nodata and the array's end do not."""
        near_background = cv2.dilate((valid & ~mask).view(np.uint8), self._disc)
        return mask & valid & (near_background > 0)
