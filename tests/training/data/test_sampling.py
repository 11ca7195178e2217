"""Batches that are drawn from cached examples."""

from functools import partial

import numpy as np

from rsnas.datasets.segmentation import Example
from rsnas.imagery.scene import Patch
from rsnas.training.data.cache import (
    BandStatistics,
    CachedExample,
    cache_examples,
    cache_labelled_images,
)
from rsnas.training.data.sampling import CropSampler, ImageSampler
from rsnas.training.recipes import FLIPS, Augmentation
from rsnas.utils.threads import map_ahead

STATISTICS = BandStatistics(mean=(100,), std=(50,))


def test_a_nodata_value_does_not_bleed_into_the_crops(tmp_path):
    pixels = np.full((1, 64, 64), 100, np.uint16)
    pixels[..., 32:] = 65535
    example = Example(Patch(pixels, pixels[0] < 65535), np.zeros((64, 64), np.uint8), None)
    cached = cache_examples([example], "cover", tmp_path)
    sampler = CropSampler(cached, STATISTICS, size=32, augmentation=Augmentation())
    images = sampler.draw(32, 0, 0).images
    assert abs(images).max() < 4


def test_loader_threads_draw_the_batches_that_one_thread_does():
    """There are no loader processes, so nothing rests on how a platform starts them."""
    pixels = np.random.default_rng(0).integers(0, 255, (96, 96, 3), np.uint8)
    example = CachedExample(pixels, np.ones((96, 96), np.uint16), 96**2)
    statistics = BandStatistics(mean=(0,) * 3, std=(1,) * 3)
    sampler = CropSampler([example], statistics, size=32, augmentation=Augmentation())
    draw = partial(sampler.draw, 4, 7)
    for ahead, alone in zip(map_ahead(draw, range(9), 2), map(draw, range(9)), strict=True):
        np.testing.assert_array_equal(ahead.images, alone.images)


def test_a_classifier_sees_each_image_once_an_epoch_with_its_own_label(tmp_path):
    valid = np.ones((32, 32), bool)
    images = [(Patch(np.full((1, 32, 32), 100 + 50 * n, np.uint8), valid), n) for n in range(4)]
    all_nodata = (Patch(np.zeros((1, 32, 32), np.uint8), ~valid), 9)
    examples = cache_labelled_images([all_nodata, *images], tmp_path)
    sampler = ImageSampler(examples, STATISTICS, size=32, augmentation=FLIPS)
    for epoch in range(3):
        batch = sampler.draw(4, seed=0, number=epoch)
        assert sorted(batch.labels) == [0, 1, 2, 3]
        np.testing.assert_allclose(batch.images.mean(axis=(1, 2, 3)), batch.labels, atol=1e-5)
