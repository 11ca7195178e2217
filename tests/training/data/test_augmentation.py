"""What augmentation does to the images, the labels and a teacher's probabilities."""

import numpy as np
import pytest

from rsnas.training.data.cache import NO_IMAGERY, UNLABELLED, BandStatistics, CachedExample
from rsnas.training.data.sampling import CropSampler
from rsnas.training.recipes import FLIPS, Augmentation, DomainAugmentation


def only(**settings):
    """Return the domain augmentation with every probability at zero, except for these."""
    off = {name: 0 for name in DomainAugmentation.model_fields if name.endswith("_prob")}
    return DomainAugmentation(**off | settings)


@pytest.mark.parametrize(
    ("domain", "agreement"),
    [(None, 0.995), (only(gsd_jitter_prob=1, reflection_prob=0.5), 0.97)],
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
    images, targets, teacher_probs, *_ = sampler.draw(32, 0, 999)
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


def test_gsd_jitter_makes_pixels_up_to_twice_as_wide():
    ramp = np.tile(np.arange(250, dtype=np.uint8), (250, 1))[..., None]
    crops = crops_with(only(gsd_jitter_prob=0.3), ramp)
    spans = np.ptp(crops, axis=(1, 2, 3)) * 50 / 31
    assert np.mean(spans > 1.01) == pytest.approx(0.3, abs=0.08)
    assert 1.9 < spans.max() < 2.05


def test_haze_lowers_contrast_and_mostly_raises_brightness():
    checkerboard = (np.indices((64, 64, 1)).sum(axis=0) % 2 * 100 + 50).astype(np.uint8)
    crops = crops_with(only(haze_prob=1), checkerboard)
    contrast = crops.std(axis=(1, 2, 3))
    brightness = crops.mean(axis=(1, 2, 3))
    assert 0.5 <= contrast.min() < 0.55
    assert contrast.max() <= 1
    assert 0.6 < np.mean(brightness > 0) < 0.8


def colored_noise():
    return np.random.default_rng(0).integers(40, 200, (32, 32, 3), np.uint8)


def test_a_panchromatic_crop_has_three_equal_bands_and_keeps_its_detail():
    crops = crops_with(only(gray_prob=1), colored_noise())
    assert np.ptp(crops, axis=3).max() < 1e-4
    assert crops.std(axis=(1, 2, 3)).min() > 0.4


def test_pansharpening_blurs_the_colours_but_not_the_brightness():
    pixels = colored_noise()
    crops = crops_with(only(pansharpening_prob=1), pixels) * 50 + 100
    brightness = np.sort(crops.mean(axis=3).reshape(200, -1))
    np.testing.assert_allclose(brightness - np.sort(pixels.mean(axis=2), axis=None), 0, atol=0.01)
    assert crops.std(axis=3).mean() < 0.4 * pixels.std(axis=2).mean()


def test_a_change_of_hue_varies_a_colour_far_more_than_grey():
    red, gray = (np.zeros((32, 32, 3), np.uint8) + np.uint8(c) for c in ([150, 50, 50], 83))
    spreads = [crops_with(only(hue_prob=1), color).std(axis=0).mean() for color in (red, gray)]
    assert spreads[0] > 3 * spreads[1]


def test_misregistration_moves_one_band_by_less_than_a_pixel():
    ramp = np.tile(np.arange(0, 160, 5, dtype=np.uint8)[:, None], (32, 1, 3))
    inner = crops_with(only(misregistration_prob=1), ramp)[:, 1:-1, 1:-1] * 50
    offsets = (inner - np.median(inner, axis=3, keepdims=True)).mean(axis=(1, 2)) / 5
    assert (abs(offsets) > 1e-3).sum(axis=1).max() == 1
    assert 0.7 < abs(offsets).max() < 0.85


def test_reflection_fills_a_crop_that_is_larger_than_its_image():
    roof = np.full((16, 16, 3), 150, np.uint8)
    assert (crops_with(only(), roof) == 0).mean() == pytest.approx(0.75, abs=0.01)
    np.testing.assert_allclose(crops_with(only(reflection_prob=1), roof), 1, atol=1e-4)


def test_open_ground_is_background_and_a_repainted_roof_stays_a_building():
    red = np.zeros((64, 64, 3), np.uint8) + np.uint8([200, 0, 0])
    target = np.zeros((64, 64), np.uint16)
    target[8:56, 8:56] = 1
    example = CachedExample(red, target, 64 * 64, np.stack([target * 255] * 2).astype(np.uint8))
    augmentation = FLIPS.replace(domain_augmentation=only(open_ground_prob=1, repainting_prob=1))
    statistics = BandStatistics((100,) * 3, (1,) * 3)
    crops = CropSampler([example], statistics, size=64, augmentation=augmentation).draw(100, 0, 0)
    is_red = np.isclose(crops.images, [100, -100, -100], atol=1e-3).all(axis=3)
    is_building = crops.targets == 1
    assert 0.1 < is_building[:, target == 1].mean() < 0.5
    assert 0.1 < is_red[is_building].mean() < 0.45
    assert is_building[is_red & (target == 1)].all()
    np.testing.assert_array_equal(crops.teacher_probs[:, 0], is_building)


def test_shadows_only_darken():
    crops = crops_with(only(shadow_prob=1), np.full((32, 32, 3), 50, np.uint8)) * 50 + 100
    assert crops.max() == pytest.approx(50, abs=0.01)
    assert 9.9 < crops.min() < 15


def test_a_band_that_is_no_brightness_is_not_degraded():
    heights = np.random.default_rng(0).normal(0, 5, (32, 32, 1)).astype(np.float32)
    example = CachedExample(heights, np.zeros((32, 32), np.uint16), 32 * 32)
    augmentation = FLIPS.replace(domain_augmentation=only(gamma_prob=1, cloud_prob=1))
    sampler = CropSampler([example], BandStatistics((0,), (1,)), size=32, augmentation=augmentation)
    (crop,) = sampler.draw(1, 0, 0).images
    np.testing.assert_allclose(np.sort(crop, axis=None), np.sort(heights, axis=None), atol=1e-4)


@pytest.mark.parametrize("cover", ["cloud_prob", "fill_prob"])
def test_a_building_is_learned_only_where_a_cloud_or_a_fill_leaves_it_visible(cover):
    roof = np.zeros((32, 32, 3), np.uint8) + np.uint8([200, 0, 0])
    teacher = np.full((2, 32, 32), 255, np.uint8)
    example = CachedExample(roof, np.ones((32, 32), np.uint16), 32 * 32, teacher)
    augmentation = FLIPS.replace(domain_augmentation=only(**{cover: 1}))
    statistics = BandStatistics((100,) * 3, (1,) * 3)
    crops = CropSampler([example], statistics, size=32, augmentation=augmentation).draw(50, 0, 0)
    redness = (crops.images[..., 0] - crops.images[..., 1]) / 200
    # Half of the roof's light is left at least, but a bright cloud saturates some of its red.
    assert redness[crops.targets == 1].min() > 0.35
    assert redness[crops.targets == 0].max() < 0.1 * 255 / 200  # a tenth of white
    assert not crops.teacher_probs[:, 0][crops.targets == 0].any()
    assert set(np.unique(crops.targets)) <= {0, 1, UNLABELLED}
