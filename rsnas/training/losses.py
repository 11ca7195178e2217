"""Segmentation targets and losses, with or without a teacher's soft targets.

Land cover is learned by cross-entropy over its classes. Buildings are learned as two binary maps,
their area and their outlines, by weighted cross-entropy plus Dice loss. Unlabelled pixels and
nodata get no gradient from the labels.
"""

from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from rsnas.card import IGNORE_INDEX, Kind
from rsnas.training.data.cache import NO_IMAGERY, UNLABELLED
from rsnas.training.data.sampling import CropBatch

# The weight of the teacher in knowledge distillation. That of the labels is 1.
TEACHER_WEIGHT = 2

# Outlines are two pixels wide, inside each footprint.
_OUTLINE_KERNEL = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (5, 5))
# Where two buildings meet, this is added to the weight of 1 that every labelled pixel has.
_CONTACT_WEIGHT = np.float32(2)
# A teacher's outlines shrink under GSD jitter, but those of the labels are always two pixels wide.
_MAX_GSD_FACTOR_FOR_SOFT_OUTLINES = 1.4

# The planes of a building target. The first two match the net's outputs.
_OUTPUTS = slice(0, 2)
_BUILDING = 0
_OUTLINE = 1
_WEIGHT = 2
_ALL_BUT_CHANNELS = (0, 2, 3)


def make_targets(crops: CropBatch, kind: Kind) -> NDArray[Any]:
    """Return the targets that `segmentation_loss` takes for a batch."""
    has_teacher = crops.teacher_probs.size > 0
    if kind == "buildings" and has_teacher:
        return _soft_building_targets(crops)
    if kind == "buildings":
        return _with_outline_weights(building_targets(crops.targets), crops)
    return _soft_cover_targets(crops) if has_teacher else cover_targets(crops.targets)


def segmentation_loss(logits: Tensor, targets: Tensor, kind: Kind) -> Tensor:
    """Return `building_loss` or `cover_loss`, whichever suits the kind of labels."""
    if kind == "buildings":
        return building_loss(logits, targets)
    return cover_loss(logits, targets)


def building_targets(instance_ids: NDArray[np.uint16]) -> NDArray[np.float32]:
    """Return the building, outline and weight planes, of shape (batch, 3, height, width).

    Args:
        instance_ids: Of shape (batch, height, width): 0 for the background, an ID for each
            building, `UNLABELLED` or `NO_IMAGERY`.
    """
    batch_size, height, width = instance_ids.shape
    planes = np.empty((batch_size, 3, height, width), np.float32)
    for ids, (building, outline, weight) in zip(instance_ids, planes, strict=True):
        is_labelled = ids < UNLABELLED
        labelled_ids = ids * is_labelled
        is_building = labelled_ids > 0
        # Unlabelled pixels are 0 in the dilation and the largest values in the erosion. So they
        # take no part, and the edge of the labelled area is not learned as a wall.
        highest_id = cv2.dilate(labelled_ids, _OUTLINE_KERNEL)
        is_edge = highest_id > cv2.erode(ids, _OUTLINE_KERNEL)
        # Subtracting 1 wraps the background round to the largest value, so two buildings are in
        # contact even across a sliver of it.
        lowest_id = cv2.erode(labelled_ids - np.uint16(1), _OUTLINE_KERNEL).astype(np.int32) + 1
        is_contact = highest_id > lowest_id
        building[:] = is_building
        outline[:] = (is_edge & is_building) | is_contact
        weight[:] = is_labelled * (1 + _CONTACT_WEIGHT * is_contact)
    return planes


def building_loss(logits: Tensor, planes: Tensor) -> Tensor:
    """Return weighted binary cross-entropy plus Dice loss, summed over both outputs.

    Args:
        logits: Of building and outline, of shape (batch, 2, height, width).
        planes: As `building_targets` returns them, or with a weight plane for each output.
    """
    targets = planes[:, _OUTPUTS]
    weight = planes[:, _WEIGHT:]
    # Written out, because binary_cross_entropy_with_logits takes a tenth of a whole CPU step.
    magnitude = logits.abs()
    pixel_losses = magnitude / 2 - logits * (targets - 0.5) - magnitude.sigmoid().log()
    cross_entropy = (pixel_losses * weight).sum()

    weighted_probs = logits.sigmoid() * weight
    intersection = (weighted_probs * targets).sum(_ALL_BUT_CHANNELS)
    total = weighted_probs.sum(_ALL_BUT_CHANNELS) + (targets * weight).sum(_ALL_BUT_CHANNELS)
    dice = 1 - (2 * intersection + 1) / (total + 1)
    return cross_entropy / weight[:, 0].sum().clamp(min=1) + dice.sum()


def cover_targets(classes: NDArray[np.uint16]) -> NDArray[np.int64]:
    """Return class indices, with `IGNORE_INDEX` for unlabelled pixels and nodata."""
    return np.minimum(classes, IGNORE_INDEX).astype(np.int64)


def cover_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the mean cross-entropy over the pixels that have a target.

    Args:
        logits: Of shape (batch, classes, height, width).
        targets: Class indices of shape (batch, height, width), or soft targets shaped as `logits`.
    """
    if targets.is_floating_point():
        return F.cross_entropy(logits, targets, reduction="sum") / targets.sum().clamp(min=1)
    total = F.cross_entropy(logits, targets, ignore_index=IGNORE_INDEX, reduction="sum")
    return total / torch.count_nonzero(targets != IGNORE_INDEX).clamp(min=1)


def _with_outline_weights(planes: NDArray[np.float32], crops: CropBatch) -> NDArray[np.float32]:
    """Add a weight plane for outlines, which leaves out those that the labels do not know."""
    if not crops.has_merged_instances.any():
        return planes
    outline_weight = planes[:, _WEIGHT] * ~_has_unknown_walls(planes, crops)
    return np.concatenate([planes, outline_weight[:, None]], axis=1)


def _has_unknown_walls(planes: NDArray[np.float32], crops: CropBatch) -> NDArray[np.bool_]:
    """Return the pixels inside the blocks of a plain mask, where any might be a party wall."""
    is_interior = planes[:, _BUILDING] > planes[:, _OUTLINE]
    return is_interior & crops.has_merged_instances[:, None, None]


def _teacher_fraction(targets: NDArray[np.uint16]) -> np.float32:
    """Return the teacher's part in the target of a labelled pixel.

    It is smaller where labels are few, so that over the batch they keep their weight.
    """
    labelled_pixels = np.count_nonzero(targets < UNLABELLED) + 1
    valid_pixels = np.count_nonzero(targets < NO_IMAGERY) + 1
    weight = TEACHER_WEIGHT * labelled_pixels / valid_pixels
    return np.float32(weight / (1 + weight))


def _soft_building_targets(crops: CropBatch) -> NDArray[np.float32]:
    """Blend the labels with the teacher's probabilities, which alone cover unlabelled imagery."""
    planes = building_targets(crops.targets)
    fraction = _teacher_fraction(crops.targets)
    is_unlabelled = crops.targets == UNLABELLED
    blend = np.where(is_unlabelled, np.float32(1), fraction)[:, None]
    change = blend * (crops.teacher_probs - planes[:, _OUTPUTS])
    is_coarse = crops.gsd_factors > _MAX_GSD_FACTOR_FOR_SOFT_OUTLINES
    change[is_coarse, _OUTLINE] *= is_unlabelled[is_coarse]
    if crops.has_merged_instances.any():
        is_unknown = _has_unknown_walls(planes, crops)
        np.copyto(change[:, _OUTLINE], crops.teacher_probs[:, _OUTLINE], where=is_unknown)
    planes[:, _OUTPUTS] += change
    planes[:, _WEIGHT] += fraction * is_unlabelled
    return planes


def _soft_cover_targets(crops: CropBatch) -> NDArray[np.float32]:
    """Blend one-hot labels with the teacher's probabilities. They sum to a pixel's weight."""
    classes = crops.targets[:, None]
    class_count = crops.teacher_probs.shape[1]
    one_hot = classes == np.arange(class_count, dtype=np.uint16)[:, None, None]
    blend = _teacher_fraction(crops.targets) * (classes != NO_IMAGERY)
    return one_hot + blend * (crops.teacher_probs - one_hot)
