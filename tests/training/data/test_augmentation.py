"""What augmentation does to the images, the labels and a teacher's probabilities."""

import numpy as np
import pytest

from rsnas.training.data.cache import NO_IMAGERY, BandStatistics, CachedExample
from rsnas.training.data.sampling import CropSampler
from rsnas.training.recipes import FLIPS, Augmentation, DomainAugmentation


@pytest.mark.parametrize(
    ("domain", "agreement"),
    [(None, 0.995), (DomainAugmentation(gsd_jitter_prob=1, haze_prob=0), 0.97)],
)
def test_labels_and_teacher_probabilities_are_warped_with_their_pixels(domain, agreement):
    target = (np.indices((96, 128)) // 16).sum(axis=0).astype(np.uint16) % 2
    plane = target.astype(np.uint8) * 200
    example = CachedExample(plane[..., None], target, target.size, plane[None])
    geometry_only = Augmentation(
        band_mixing=0, contrast=0, brightness=0, color_jitter=0, blur_prob=0
    )
    augmentation = geometry_only.replace(domain_augmentation=domain)
    sampler = CropSampler(
        [example], BandStatistics((100,), (1,)), size=64, augmentation=augmentation
    )
    images, targets, teacher_probs, _ = sampler.draw(32, 0, 999)
    inside = targets != NO_IMAGERY
    assert ((images[..., 0] > 0) == targets)[inside].mean() > agreement
    assert ((teacher_probs[:, 0] > 100 / 255) == targets)[inside].mean() > agreement
    assert not images[~inside].any()


def crops_with(domain, pixels):
    example = CachedExample(pixels, np.zeros(pixels.shape[:2], np.uint16), pixels[..., 0].size)
    statistics = BandStatistics((100,) * pixels.shape[2], (50,) * pixels.shape[2])
    augmentation = FLIPS.replace(domain_augmentation=domain)
    sampler = CropSampler([example], statistics, size=32, augmentation=augmentation)
    return sampler.draw(200, 0, 0).images


def test_gsd_jitter_makes_pixels_up_to_three_times_as_wide():
    ramp = np.tile(np.arange(250, dtype=np.uint8), (250, 1))[..., None]
    crops = crops_with(DomainAugmentation(haze_prob=0), ramp)
    spans = np.ptp(crops, axis=(1, 2, 3)) * 50 / 31
    assert np.mean(spans > 1.01) == pytest.approx(0.3, abs=0.08)
    assert 2.8 < spans.max() < 3.05


def test_haze_raises_brightness_and_lowers_contrast():
    checkerboard = (np.indices((64, 64, 1)).sum(axis=0) % 2 * 100 + 50).astype(np.uint8)
    crops = crops_with(DomainAugmentation(gsd_jitter_prob=0, haze_prob=1), checkerboard)
    contrast = crops.std(axis=(1, 2, 3))
    brightness = crops.mean(axis=(1, 2, 3))
    assert 0.5 <= contrast.min() < 0.55
    assert contrast.max() <= 1
    assert (brightness >= 0.69 * (1 - contrast)).all()
