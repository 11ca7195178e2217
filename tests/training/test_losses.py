"""Segmentation targets and losses, with and without a teacher."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from rsnas.training.data.cache import NO_IMAGERY, UNLABELLED
from rsnas.training.data.sampling import CropBatch
from rsnas.training.losses import (
    building_loss,
    building_targets,
    cover_loss,
    cover_targets,
    make_targets,
)


def test_outlines_separate_buildings_but_do_not_follow_the_edge_of_the_labelled_area():
    row = np.array([0] * 4 + [1] * 8 + [2] * 8 + [UNLABELLED] * 4, np.uint16)
    building, outline, weight = building_targets(np.tile(row, (1, 12, 1)))[0, :, 6]
    assert np.flatnonzero(building).tolist() == list(range(4, 20))
    assert np.flatnonzero(outline).tolist() == [4, 5, 10, 11, 12, 13]
    assert np.flatnonzero(weight == 0).tolist() == [20, 21, 22, 23]


@pytest.mark.parametrize(
    ("targets", "loss"), [(building_targets, building_loss), (cover_targets, cover_loss)]
)
def test_unlabelled_pixels_and_nodata_get_no_gradient(targets, loss):
    crop = np.zeros((1, 16, 16), np.uint16)
    crop[:, 4:12] = 1
    crop[:, :, :3] = UNLABELLED
    crop[:, :, 13:] = NO_IMAGERY
    logits = torch.randn(1, 2, 16, 16, requires_grad=True)
    loss(logits, torch.from_numpy(targets(crop))).backward()
    assert (logits.grad != 0).all(dim=2)[0, 0].tolist() == [False] * 3 + [True] * 10 + [False] * 3
    assert not logits.grad[..., :3].any()


@pytest.mark.parametrize("scale", [0, 3, 200])
def test_the_building_loss_is_cross_entropy_plus_dice(scale):
    generator = torch.Generator().manual_seed(0)
    logits = (scale * torch.randn(1, 2, 8, 8, generator=generator)).requires_grad_()
    targets = torch.rand(1, 2, 8, 8, generator=generator)
    intersection = (logits.sigmoid() * targets).sum((2, 3))
    total = (logits.sigmoid() + targets).sum((2, 3))
    dice = (1 - (2 * intersection + 1) / (total + 1)).sum()
    expected = 2 * F.binary_cross_entropy_with_logits(logits, targets) + dice
    loss = building_loss(logits, torch.cat([targets, torch.ones(1, 1, 8, 8)], dim=1))
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, logits) for value in (loss, expected)))


def batch_with_teacher(probs, gsd_factor=1, merged=False):
    """A row of background, a building, unlabelled imagery and nodata, 600 pixels of each."""
    targets = np.repeat(np.array([[[0, 1, UNLABELLED, NO_IMAGERY]]], np.uint16), 600, axis=2)
    teacher_probs = np.broadcast_to(np.float32(probs)[:, None, None], (1, 2, 1, 2400))
    return CropBatch(None, targets, teacher_probs, np.array([gsd_factor]), np.array([merged]))


def test_soft_targets_weigh_the_teacher_twice_and_cover_unlabelled_pixels():
    """Two thirds of the imagery is labelled, so the teacher has 4 parts in 7 of those pixels."""
    planes = make_targets(batch_with_teacher([0.7, 0.35]), "buildings")[0, :, 0, 300::600]
    assert planes[0, :3] == pytest.approx([0.4, 0.4 + 3 / 7, 0.7], abs=1e-3)
    assert planes[1, :3] == pytest.approx([0.2, 0.2, 0.35], abs=1e-3)
    assert planes[2] == pytest.approx([1, 1, 4 / 7, 0], abs=1e-3)
    cover = make_targets(batch_with_teacher([0.3, 0.7]), "cover")[0, :, 0, 300::600]
    assert cover[1] == pytest.approx([0.4, 0.4 + 3 / 7, 0.4, 0], abs=1e-3)
    assert cover.sum(axis=0) == pytest.approx([1, 1, 4 / 7, 0], abs=1e-3)


def test_under_gsd_jitter_the_outlines_of_the_labels_override_the_teachers():
    outline = make_targets(batch_with_teacher([0.6, 0.3], gsd_factor=2), "buildings")[0, 1, 0]
    assert outline[[599, 600, 601, 602, 1500]] == pytest.approx([0, 1, 1, 0, 0.3])


def test_only_the_teacher_knows_the_walls_inside_a_block_of_a_plain_mask():
    batch = batch_with_teacher([0.6, 0.3], merged=True)
    inside_block = 900
    assert make_targets(batch, "buildings")[0, 1, 0, inside_block] == np.float32(0.3)
    without_teacher = batch._replace(teacher_probs=np.empty((1, 0, 1, 2400)))
    building_weight, outline_weight = make_targets(without_teacher, "buildings")[0, 2:, 0]
    assert (building_weight[inside_block], outline_weight[inside_block]) == (1, 0)
    assert outline_weight[600] == 1
