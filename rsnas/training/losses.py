"""What the net is taught: classes for land cover; for buildings, their area and their outlines."""

from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from rsnas.card import IGNORE_INDEX, Kind
from rsnas.training.data import NO_IMAGERY, UNLABELLED, Crops

# Outlines are two pixels wide, inside each footprint.
_REACH = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (5, 5))
_CONTACT_WEIGHT = np.float32(2)  # added to the weight of 1 that every labelled pixel has
TEACHER_WEIGHT = 2  # against the labels' 1
# A teacher's outlines shrink with the crop, but the labels' are always two pixels wide.
_MAX_OUTLINE_COARSENING = 1.4


def targets_of(crops: Crops, kind: Kind) -> NDArray[Any]:
    if crops.answers.size:
        return (_taught_buildings if kind == "buildings" else _taught_cover)(crops)
    return (building_targets if kind == "buildings" else cover_targets)(crops.targets)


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


def _teacher_share(targets: NDArray[np.uint16]) -> np.float32:
    """Of a labelled pixel. Less where labels are few, so that together they keep their weight."""
    labelled, imaged = (np.count_nonzero(targets < end) + 1 for end in (UNLABELLED, NO_IMAGERY))
    weight = TEACHER_WEIGHT * labelled / imaged
    return np.float32(weight / (1 + weight))


def _taught_buildings(crops: Crops) -> NDArray[np.float32]:
    """The labels moved towards the teacher's answers, which stand alone where there are none."""
    planes, share = building_targets(crops.targets), _teacher_share(crops.targets)
    unlabelled = crops.targets == UNLABELLED
    moves = np.where(unlabelled, np.float32(1), share)[:, None] * (crops.answers - planes[:, :2])
    coarse = crops.coarsenings > _MAX_OUTLINE_COARSENING
    moves[coarse, 1] *= unlabelled[coarse]
    planes[:, :2] += moves
    planes[:, 2] += share * unlabelled
    return planes


def building_loss(logits: Tensor, planes: Tensor) -> Tensor:
    """Cross-entropy, heavier where buildings meet, plus Dice, for both outputs."""
    truth, weight = planes[:, :2], planes[:, 2:]
    # Written out because binary_cross_entropy_with_logits takes a tenth of a whole CPU step.
    size = logits.abs()
    entropy = ((size / 2 - logits * (truth - 0.5) - size.sigmoid().log()) * weight).sum()
    predicted = logits.sigmoid() * weight
    common = (predicted * truth).sum((0, 2, 3))
    total = predicted.sum((0, 2, 3)) + (truth * weight).sum((0, 2, 3))
    dice = 1 - (2 * common + 1) / (total + 1)
    return entropy / weight.sum().clamp(min=1) + dice.sum()


def cover_targets(classes: NDArray[np.uint16]) -> NDArray[np.int64]:
    return np.minimum(classes, IGNORE_INDEX).astype(np.int64)


def _taught_cover(crops: Crops) -> NDArray[np.float32]:
    """Each class's probability, as for buildings. Over the classes they sum to a pixel's weight."""
    classes = crops.targets[:, None]
    labels = classes == np.arange(crops.answers.shape[1], dtype=np.uint16)[:, None, None]
    share = _teacher_share(crops.targets) * (classes != NO_IMAGERY)
    return labels + share * (crops.answers - labels)


def cover_loss(logits: Tensor, truth: Tensor) -> Tensor:
    """The truth is either classes or their probabilities."""
    if truth.is_floating_point():
        return F.cross_entropy(logits, truth, reduction="sum") / truth.sum().clamp(min=1)
    total = F.cross_entropy(logits, truth, ignore_index=IGNORE_INDEX, reduction="sum")
    return total / torch.count_nonzero(truth != IGNORE_INDEX).clamp(min=1)
