"""What the net is taught: classes for land cover; for buildings, their area and their outlines."""

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from rsnas.card import IGNORED
from rsnas.training.store import UNLABELLED

# Outlines are two pixels wide, inside each footprint.
_REACH = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (5, 5))
_CONTACT_WEIGHT = np.float32(2)  # added to the weight of 1 that every labelled pixel has


def building_targets(numbers: NDArray[np.uint16]) -> NDArray[np.float32]:
    """Building, outline and weight planes for crops of building numbers."""
    planes = np.empty((len(numbers), 3, *numbers.shape[1:]), np.float32)
    for crop, (building, outline, weight) in zip(numbers, planes, strict=True):
        labelled = crop < UNLABELLED
        known = crop * labelled
        building[:] = is_building = known > 0
        # Unlabelled pixels take no part, so the edge of the labels is not taught as a wall.
        highest = cv2.dilate(known, _REACH)
        is_edge = highest > cv2.erode(crop, _REACH)
        # Between two buildings, even across a sliver of background.
        is_contact = highest > cv2.erode(known - np.uint16(1), _REACH).astype(np.int32) + 1
        outline[:] = (is_edge & is_building) | is_contact
        weight[:] = labelled * (1 + _CONTACT_WEIGHT * is_contact)
    return planes


def building_loss(logits: Tensor, planes: Tensor) -> Tensor:
    """Cross-entropy, heavier where buildings meet, plus Dice, for both outputs."""
    truth, weight = planes[:, :2], planes[:, 2:]
    # Written out because binary_cross_entropy_with_logits takes a tenth of a whole CPU step.
    chance_of_truth = (logits * (2 * truth - 1)).sigmoid()
    entropy = -((chance_of_truth + 1e-30).log() * weight).sum()
    predicted = logits.sigmoid() * weight
    common = (predicted * truth).sum((0, 2, 3))
    total = predicted.sum((0, 2, 3)) + (truth * weight).sum((0, 2, 3))
    dice = 1 - (2 * common + 1) / (total + 1)
    return entropy / weight.sum().clamp(min=1) + dice.sum()


def cover_targets(classes: NDArray[np.uint16]) -> NDArray[np.int64]:
    return np.minimum(classes, IGNORED).astype(np.int64)


def cover_loss(logits: Tensor, classes: Tensor) -> Tensor:
    total = F.cross_entropy(logits, classes, ignore_index=IGNORED, reduction="sum")
    return total / torch.count_nonzero(classes != IGNORED).clamp(min=1)
