"""Correct building labels with a teacher's predictions.

Footprints from a map are often offset from the roofs in an image, and some buildings are missing.
A net that trains on them learns blurred outlines, and to doubt clear roofs.
"""

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from rsnas.training.data.cache import UNLABELLED

_MAX_SHIFT = 4  # pixels
# A footprint moves only if the teacher's mean probability under it rises by this much.
_MIN_GAIN = 0.03
# A building counts as missing if the teacher is this sure of so many connected pixels, and hardly
# any of them has a label.
_MISSING_PROBABILITY = 0.75
_MIN_MISSING_PIXELS = 30
_MAX_LABELLED_FRACTION = 0.1
_MARGIN_KERNEL = np.ones((5, 5), np.uint8)


def refine_labels(target: NDArray[np.uint16], probs: NDArray[np.uint8]) -> NDArray[np.uint16]:
    """Move each footprint onto its roof, and mark buildings without a footprint as unlabelled.

    Args:
        target: Instance IDs of shape (height, width), as a `CachedExample` has them.
        probs: The teacher's building probability, scaled to 0-255, in the same shape.
    """
    is_labelled = target < UNLABELLED
    probability = np.divide(probs, 255, dtype=np.float32)
    refined = _realign(target * is_labelled, probability)
    refined[_missing_buildings(refined, probability)] = UNLABELLED
    return np.where(is_labelled, refined, target)


def _realign(ids: NDArray[np.uint16], probability: NDArray[np.float32]) -> NDArray[np.uint16]:
    """Translate each instance to where it covers the most probability, by cross-correlation."""
    height, width = ids.shape
    aligned = np.zeros_like(ids)
    for number, box in enumerate(ndimage.find_objects(ids), start=1):
        if box is None:
            continue
        rows, columns = box
        footprint = ids[box] == number
        top, left = rows.start, columns.start
        # A footprint at the image's edge is cut, and would leave a gap if it moved.
        is_inside = min(top, left, height - rows.stop, width - columns.stop) >= _MAX_SHIFT
        if is_inside:
            around = probability[
                top - _MAX_SHIFT : rows.stop + _MAX_SHIFT,
                left - _MAX_SHIFT : columns.stop + _MAX_SHIFT,
            ]
            down, right = _best_shift(footprint, around)
            top, left = top + down, left + right
        aligned[top : top + len(footprint), left : left + footprint.shape[1]][footprint] = number
    return aligned


def _best_shift(footprint: NDArray[np.bool_], around: NDArray[np.float32]) -> tuple[int, int]:
    template = (footprint / np.count_nonzero(footprint)).astype(np.float32)
    means = cv2.matchTemplate(around, template, cv2.TM_CCORR)
    if means.max() - means[_MAX_SHIFT, _MAX_SHIFT] < _MIN_GAIN:
        return 0, 0
    row, column = np.unravel_index(means.argmax(), means.shape)
    return int(row) - _MAX_SHIFT, int(column) - _MAX_SHIFT


def _missing_buildings(
    ids: NDArray[np.uint16], probability: NDArray[np.float32]
) -> NDArray[np.bool_]:
    is_sure = probability >= _MISSING_PROBABILITY
    components, _ = ndimage.label(is_sure)
    areas = np.bincount(components.ravel())
    labelled = np.bincount(components.ravel(), weights=(ids > 0).ravel())
    is_missing = (areas >= _MIN_MISSING_PIXELS) & (labelled <= _MAX_LABELLED_FRACTION * areas)
    is_missing[0] = False
    with_margin = cv2.dilate(is_missing[components].view(np.uint8), _MARGIN_KERNEL)
    return (with_margin > 0) & (ids == 0)
