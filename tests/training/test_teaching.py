from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from rsnas.datasets.segmentation import Example
from rsnas.export.onnx import measure_halo
from rsnas.imagery.scene import Patch
from rsnas.training.data import (
    NO_IMAGERY,
    UNLABELLED,
    CachedExample,
    Crops,
    CropSampler,
    store_examples,
)
from rsnas.training.losses import (
    building_loss,
    building_targets,
    cover_loss,
    cover_targets,
    targets_of,
)
from rsnas.training.recipes import FLIPS, Augmentation, Conditions, wear
from rsnas.utils.threads import map_ahead


def test_outlines_part_neighbors_but_do_not_follow_the_edge_of_the_labels():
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
    crop[:, 4:12], crop[:, :, :3], crop[:, :, 13:] = 1, UNLABELLED, NO_IMAGERY
    logits = torch.randn(1, 2, 16, 16, requires_grad=True)
    loss(logits, torch.from_numpy(targets(crop))).backward()
    assert (logits.grad != 0).all(dim=2)[0, 0].tolist() == [False] * 3 + [True] * 10 + [False] * 3
    assert not logits.grad[..., :3].any()


def taught_crops(answer, coarsening=1):
    """A row of background, a building, unlabelled imagery and nodata, 600 pixels of each."""
    targets = np.repeat(np.array([[[0, 1, UNLABELLED, NO_IMAGERY]]], np.uint16), 600, axis=2)
    answers = np.broadcast_to(np.float32(answer)[:, None, None], (1, 2, 1, 2400))
    return Crops(None, targets, answers, np.array([coarsening]))


def test_a_teacher_weighs_twice_the_labels_in_all_and_stands_in_where_there_are_none():
    """Two thirds of the imagery is labelled, so the teacher has 4 parts in 7 of those pixels."""
    planes = targets_of(taught_crops([0.7, 0.35]), "buildings")[0, :, 0, 300::600]
    assert planes[0, :3] == pytest.approx([0.4, 0.4 + 3 / 7, 0.7], abs=1e-3)
    assert planes[1, :3] == pytest.approx([0.2, 0.2, 0.35], abs=1e-3)
    assert planes[2] == pytest.approx([1, 1, 4 / 7, 0], abs=1e-3)
    cover = targets_of(taught_crops([0.3, 0.7]), "cover")[0, :, 0, 300::600]
    assert cover[1] == pytest.approx([0.4, 0.4 + 3 / 7, 0.4, 0], abs=1e-3)
    assert cover.sum(axis=0) == pytest.approx([1, 1, 4 / 7, 0], abs=1e-3)


def test_a_coarse_crop_keeps_the_outlines_of_its_labels():
    outline = targets_of(taught_crops([0.6, 0.3], coarsening=2), "buildings")[0, 1, 0]
    assert outline[[599, 600, 601, 602, 1500]] == pytest.approx([0, 1, 1, 0, 0.3])


@pytest.mark.parametrize("scale", [0, 3, 200])
def test_the_building_loss_is_cross_entropy_plus_dice(scale):
    generator = torch.Generator().manual_seed(0)
    logits = (scale * torch.randn(1, 2, 8, 8, generator=generator)).requires_grad_()
    truth = torch.rand(1, 2, 8, 8, generator=generator)
    common, total = (logits.sigmoid() * truth).sum((2, 3)), (logits.sigmoid() + truth).sum((2, 3))
    dice = (1 - (2 * common + 1) / (total + 1)).sum()
    expected = 2 * F.binary_cross_entropy_with_logits(logits, truth) + dice
    loss = building_loss(logits, torch.cat([truth, torch.ones(1, 1, 8, 8)], dim=1))
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, logits) for value in (loss, expected)))


def test_a_large_dataset_wears_later():
    assert [wear(epochs, 5e6) for epochs in (20, 110, 200)] == [0, 0.5, 1]
    assert [wear(epochs, 200e6) for epochs in (80, 440, 800)] == [0, 0.5, 1]


@pytest.mark.parametrize(
    ("conditions", "agreement"), [(None, 0.995), (Conditions(1, hazy_share=0), 0.97)]
)
def test_augmented_labels_stay_on_their_pixels(conditions, agreement):
    target = (np.indices((96, 128)) // 16).sum(axis=0).astype(np.uint16) % 2
    plane = target.astype(np.uint8) * 200
    example = CachedExample(plane[..., None], target, target.size, plane[None])
    geometry_only = Augmentation(band_mixing=0, contrast=0, brightness=0, color=0, blurred_share=0)
    augmentation = replace(geometry_only, conditions=conditions)
    sampler = CropSampler([example], ((100,), (1,)), 64, augmentation)
    images, targets, answers, _ = sampler.draw(32, 0, 999)
    inside = targets != NO_IMAGERY
    assert ((images[..., 0] > 0) == targets)[inside].mean() > agreement
    assert ((answers[:, 0] > 100 / 255) == targets)[inside].mean() > agreement
    assert not images[~inside].any()


def crops_under(conditions, pixels):
    example = CachedExample(pixels, np.zeros(pixels.shape[:2], np.uint16), pixels[..., 0].size)
    statistics = ((100,) * pixels.shape[2], (50,) * pixels.shape[2])
    sampler = CropSampler([example], statistics, 32, replace(FLIPS, conditions=conditions))
    return sampler.draw(200, 0, 0).images


def test_coarse_crops_span_up_to_three_times_the_ground():
    ramp = np.tile(np.arange(250, dtype=np.uint8), (250, 1))[..., None]
    crops = crops_under(Conditions(hazy_share=0), ramp)
    spans = np.ptp(crops, axis=(1, 2, 3)) * 50 / 31
    assert np.mean(spans > 1.01) == pytest.approx(0.3, abs=0.08)
    assert 2.8 < spans.max() < 3.05


def test_haze_brightens_and_flattens_a_crop():
    chequers = (np.indices((64, 64, 1)).sum(axis=0) % 2 * 100 + 50).astype(np.uint8)
    crops = crops_under(Conditions(coarse_share=0, hazy_share=1), chequers)
    contrast, brightness = crops.std(axis=(1, 2, 3)), crops.mean(axis=(1, 2, 3))
    assert 0.5 <= contrast.min() < 0.55
    assert contrast.max() <= 1
    assert (brightness >= 0.69 * (1 - contrast)).all()


def test_a_nodata_value_does_not_bleed_into_the_crops(tmp_path):
    pixels = np.full((1, 64, 64), 100, np.uint16)
    pixels[..., 32:] = 65535
    example = Example(Patch(pixels, pixels[0] < 65535), np.zeros((64, 64), np.uint8), None)
    stored = store_examples([example], "cover", tmp_path)
    images = CropSampler(stored, ((100,), (50,)), 32, Augmentation()).draw(32, 0, 0).images
    assert abs(images).max() < 4


def test_the_halo_is_the_reach_of_the_net():
    tiles = list(np.random.default_rng(0).random((2, 1, 256, 256), np.float32))

    def looks_40_away(images):
        return F.pad(torch.from_numpy(images), (40, 0))[..., :-40].numpy()

    def looks_everywhere(images):
        return np.full_like(images, images.shape[3] / 1000)

    assert measure_halo(looks_40_away, tiles, 16) == 48
    assert measure_halo(looks_everywhere, tiles, 16) is None


def test_loader_threads_draw_the_batches_that_one_thread_does():
    """There are no loader processes, so nothing rests on how a platform starts them."""
    pixels = np.random.default_rng(0).integers(0, 255, (96, 96, 3), np.uint8)
    example = CachedExample(pixels, np.ones((96, 96), np.uint16), 96**2)
    draw = partial(CropSampler([example], ((0,) * 3, (1,) * 3), 32, Augmentation()).draw, 4, 7)
    for ahead, alone in zip(map_ahead(draw, range(9), 2), map(draw, range(9)), strict=True):
        np.testing.assert_array_equal(ahead.images, alone.images)
