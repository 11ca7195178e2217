"""Pixel and classification metrics, accumulated over any number of windows or images.

A metric with nothing to count is None.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsFloat

import cv2
import numpy as np
from numpy.typing import NDArray

from rsnas.card import IGNORE_INDEX
from rsnas.polygonize.ragged import run_offsets

_BYTE_VALUES = 256
_TOP_K = 5


def ratio(numerator: SupportsFloat, denominator: SupportsFloat) -> float | None:
    """Return the quotient, or None if the denominator is zero."""
    return float(numerator) / float(denominator) if denominator else None


class PixelScores(NamedTuple):
    """The metrics of a confusion matrix of pixels.

    A class that occurs in neither the ground truth nor the prediction scores None, and is left
    out of the mean.

    Attributes:
        pixel_accuracy: The fraction of pixels with the right class.
        mean_iou: The mean of the classes' IoU.
        iou: The intersection over union of each class, by name.
        f1: The F1 score of each class, by name.
    """

    pixel_accuracy: float | None
    mean_iou: float | None
    iou: dict[str, float | None]
    f1: dict[str, float | None]


class ConfusionMatrix:
    """A confusion matrix of pixels.

    Attributes:
        matrix: The counts, with a row for each true class and a column for each predicted class.
    """

    def __init__(self, num_classes: int) -> None:
        self.matrix = np.zeros((num_classes, num_classes), np.int64)

    def add(self, truth: NDArray[np.uint8], predicted: NDArray[np.uint8]) -> None:
        """Count two arrays of class indices, except where either has `IGNORE_INDEX`."""
        if truth.shape != predicted.shape:
            raise ValueError(f"shapes differ: {truth.shape} and {predicted.shape}")
        num_classes = len(self.matrix)
        pairs = (truth.astype(np.uint16) << 8 | predicted.astype(np.uint16)).ravel()
        # Runs of equal pairs are several times quicker to count than pixels.
        offsets = run_offsets(pairs)
        counts = np.bincount(pairs[offsets[:-1]], np.diff(offsets), minlength=_BYTE_VALUES**2)
        counts = counts.astype(np.int64).reshape(_BYTE_VALUES, _BYTE_VALUES)
        class_counts = counts[:num_classes, :num_classes]
        if class_counts.sum() != counts[:IGNORE_INDEX, :IGNORE_INDEX].sum():
            raise ValueError(f"a value lies beyond the {num_classes} classes")
        self.matrix += class_counts

    def scores(self, class_names: Sequence[str]) -> PixelScores:
        """Return the metrics of all the pixels counted so far."""
        true_positives = np.diag(self.matrix)
        # Each total is the class's true pixels plus its predicted pixels.
        totals = self.matrix.sum(axis=0) + self.matrix.sum(axis=1)
        iou = {}
        f1 = {}
        for name, intersection, total in zip(class_names, true_positives, totals, strict=True):
            iou[name] = ratio(intersection, total - intersection)
            f1[name] = ratio(2 * intersection, total)
        defined_iou = [score for score in iou.values() if score is not None]
        return PixelScores(
            pixel_accuracy=ratio(true_positives.sum(), self.matrix.sum()),
            mean_iou=ratio(sum(defined_iou), len(defined_iou)),
            iou=iou,
            f1=f1,
        )


class BoundaryIoU:
    """Boundary IoU: the IoU of the bands that lie just inside the edges of two binary masks.

    Args:
        width_px: The width of the bands, in pixels.

    Attributes:
        intersection: The number of pixels that lie in both bands.
        union: The number that lie in either.
    """

    def __init__(self, width_px: int) -> None:
        y, x = np.ogrid[-width_px : width_px + 1, -width_px : width_px + 1]
        self._disk = (x * x + y * y <= width_px**2).astype(np.uint8)
        self.intersection = 0
        self.union = 0

    @property
    def iou(self) -> float | None:
        """The boundary IoU of all the windows counted so far."""
        return ratio(self.intersection, self.union)

    def add(
        self,
        truth: NDArray[np.bool_],
        predicted: NDArray[np.bool_],
        valid: NDArray[np.bool_],
        *,
        core: tuple[slice, slice],
    ) -> None:
        """Count one window.

        Args:
            truth: The ground-truth mask, of shape (H, W).
            predicted: The predicted mask.
            valid: Where both masks are known.
            core: The rows and columns to count. The margin around them shows the edges that lie
                just outside.
        """
        true_band = self._boundary_band(truth, valid)[core]
        predicted_band = self._boundary_band(predicted, valid)[core]
        self.intersection += int(np.count_nonzero(true_band & predicted_band))
        self.union += int(np.count_nonzero(true_band | predicted_band))

    def _boundary_band(
        self, mask: NDArray[np.bool_], valid: NDArray[np.bool_]
    ) -> NDArray[np.bool_]:
        """Only known background makes an edge. Nodata and the end of the array do not."""
        near_background = cv2.dilate((valid & ~mask).view(np.uint8), self._disk)
        return mask & valid & (near_background > 0)


class ClassScores(NamedTuple):
    """A classifier's metrics for one class.

    Attributes:
        precision: The fraction of the images predicted as the class that belong to it.
        recall: The fraction of the class's images that were predicted as it.
        f1: The harmonic mean of the two.
        support: The number of the class's images in the ground truth.
    """

    precision: float | None
    recall: float | None
    f1: float | None
    support: int

    def to_record(self) -> dict[str, Any]:
        """Return the metrics under the keys that a record gives them."""
        return {
            "precision": self.precision,
            "recall": self.recall,
            "f1": self.f1,
            "count": self.support,
        }


class ClassificationMetrics:
    """The accuracy and per-class metrics of a classifier.

    Attributes:
        matrix: The confusion matrix of images, with a row for each true class and a column for
            each predicted class.
    """

    def __init__(self, num_classes: int) -> None:
        self.matrix = np.zeros((num_classes, num_classes), np.int64)
        self._top5_correct = 0

    @property
    def accuracy(self) -> float | None:
        """The top-1 accuracy."""
        return ratio(np.trace(self.matrix), self.matrix.sum())

    @property
    def top5_accuracy(self) -> float | None:
        """The fraction of images whose true class is among the five most probable."""
        return ratio(self._top5_correct, self.matrix.sum())

    @property
    def mean_f1(self) -> float | None:
        """The macro-averaged F1 of the classes that occur in the ground truth."""
        f1 = [scores.f1 or 0 for scores in self.class_scores() if scores.support]
        return ratio(sum(f1), len(f1))

    def add(self, truth: int, probs: NDArray[Any]) -> None:
        """Count one image, given its true class index and the probability of each class."""
        ranked = np.argsort(-probs, kind="stable")
        self.matrix[truth, ranked[0]] += 1
        if truth in ranked[:_TOP_K]:
            self._top5_correct += 1

    def class_scores(self) -> list[ClassScores]:
        """Return the metrics of each class."""
        counts = zip(
            np.diag(self.matrix), self.matrix.sum(axis=1), self.matrix.sum(axis=0), strict=True
        )
        return [
            ClassScores(
                precision=ratio(true_positives, predicted),
                recall=ratio(true_positives, support),
                f1=ratio(2 * true_positives, support + predicted),
                support=int(support),
            )
            for true_positives, support, predicted in counts
        ]
