"""Nonlinear augmentations that imitate other light and other sensors than a dataset's.

They work on a crop of shape (size, size, bands) whose values are scaled so that white is 1, and
are applied in the order of the imaging chain: the scene's light, the optics, the sensor, and the
processing of the product.
"""

import math
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from rsnas.training.data.cache import NO_IMAGERY, UNLABELLED
from rsnas.training.recipes import DomainAugmentation

Pixels = NDArray[np.float32]

_SHADOW_DEPTH_RANGE = (0.4, 0.8)  # the fraction of the light that a shadow takes
_CRUSHED_BRIGHTNESS_RANGE = (0.1, 0.35)
_MAX_LOG_GAMMA = 0.5
_CHROMA_BLUR_SIGMA_RANGE = (1, 3)  # pixels
# A panchromatic band includes near infrared, in which vegetation is bright. The excess of green
# over red and blue stands in for that.
_EXCESS_GREEN = np.array([-0.5, 1, -0.5])
_MAX_EXCESS_GREEN = 1.5
_RESOLUTION_LOSS_RANGE = (1.2, 2.5)
# A crop whose pixels are this many times wider than the finest dataset's is not blurred further.
_MAX_BLURRED_GSD_FACTOR = 2
_SHARPENING_RANGE = (0.3, 1.5)
_NOISE_STD_RANGE = (0.004, 0.025)
_BAND_NOISE_PROBABILITY = 0.7
_CLOUD_CELLS_RANGE = (2, 10)  # bumps along a crop's side
_CLOUD_BRIGHTNESS_RANGE = (0.75, 1.4)  # a stretch for the ground saturates most clouds
# Under a cloud of this opacity a label cannot be verified, and under the next nothing shows.
_THIN_CLOUD_OPACITY = 0.5
_THICK_CLOUD_OPACITY = 0.9


def degrade(
    pixels: Pixels, settings: DomainAugmentation, rng: Generator, *, gsd_factor: float
) -> Pixels:
    """Apply random shadows, tone curves, colour loss, blur, sharpening and noise.

    `gsd_factor` is how many times wider the crop's pixels are than those of the finest dataset.
    """
    if rng.random() < settings.shadow_prob:
        pixels = _cast_shadows(pixels, rng) if rng.random() < 0.5 else _crush_shadows(pixels, rng)
    if rng.random() < settings.gamma_prob:
        gamma = math.exp(rng.uniform(-_MAX_LOG_GAMMA, _MAX_LOG_GAMMA))
        pixels = _with_bands(cv2.pow(pixels, gamma))
    if rng.random() < settings.pansharpening_prob:
        pixels = _blur_chroma(pixels, rng)
    if rng.random() < settings.gray_prob:
        pixels = _to_panchromatic(pixels, rng)

    size = len(pixels)
    if gsd_factor < _MAX_BLURRED_GSD_FACTOR and rng.random() < settings.resolution_loss_prob:
        sensor_size = round(size / rng.uniform(*_RESOLUTION_LOSS_RANGE))
        pixels = _resize(pixels, sensor_size, cv2.INTER_AREA)
    if rng.random() < settings.sharpening_prob:
        detail = pixels - _blur(pixels, sigma=1)
        pixels = pixels + rng.uniform(*_SHARPENING_RANGE) * detail
    if rng.random() < settings.noise_prob:
        # A sensor has noise in each band, and a JPEG keeps only that of the brightness.
        bands = pixels.shape[2] if rng.random() < _BAND_NOISE_PROBABILITY else 1
        noise = rng.standard_normal((*pixels.shape[:2], bands), np.float32)
        pixels = pixels + rng.uniform(*_NOISE_STD_RANGE) * noise
    return _resize(pixels, size, cv2.INTER_LINEAR)


def occlude(
    pixels: Pixels, target: NDArray[np.uint16], settings: DomainAugmentation, rng: Generator
) -> NDArray[np.bool_] | None:
    """Now and then, hide part of a crop under a cloud or a flat fill, in place.

    The hidden part becomes background in `target`, so that a net does not take such bright, flat
    areas for roofs.

    Returns:
        The hidden pixels, of shape (size, size); None if the crop was left as it is.
    """
    size = len(pixels)
    has_imagery = target != NO_IMAGERY
    if rng.random() < settings.cloud_prob:
        opacity = _cloud_opacity(size, rng)
        cloud = rng.uniform(*_CLOUD_BRIGHTNESS_RANGE) + 0.02 * _smooth_noise(size, 12, rng)
        pixels += opacity[..., None] * (cloud[..., None] - pixels)
        target[has_imagery & (opacity > _THIN_CLOUD_OPACITY)] = UNLABELLED
        is_hidden = opacity > _THICK_CLOUD_OPACITY
    elif rng.random() < settings.fill_prob:
        angle = rng.uniform(0, 2 * math.pi)
        rows, columns = np.ogrid[:size, :size]
        distance = (columns - size / 2) * math.cos(angle) + (rows - size / 2) * math.sin(angle)
        is_hidden = distance > rng.uniform(-0.6, 0.4) * size
        pixels[is_hidden] = rng.choice([0, 1, rng.random()])
    else:
        return None
    target[has_imagery & is_hidden] = 0
    return is_hidden


def _cloud_opacity(size: int, rng: Generator) -> NDArray[Any]:
    """Draw anything from one bank of cloud to scattered puffs the size of roofs."""
    cells = int(rng.integers(*_CLOUD_CELLS_RANGE))
    roughness = rng.uniform(0, 0.4)
    density = sum(
        _smooth_noise(size, cells * 3**octave, rng) * roughness**octave for octave in range(3)
    )
    return np.clip((density - rng.uniform(-0.4, 0.6)) * rng.uniform(0.7, 4), 0, 1)


def _cast_shadows(pixels: Pixels, rng: Generator) -> Pixels:
    """Darken random blobs, as the shadows of clouds, trees and towers do."""
    field = _smooth_noise(len(pixels), int(rng.integers(3, 9)), rng)
    edge_sharpness = rng.uniform(8, 40)
    shadow = np.clip((field - rng.uniform(0.3, 1)) * edge_sharpness, 0, 1)
    return pixels * (1 - shadow * rng.uniform(*_SHADOW_DEPTH_RANGE))[..., None]


def _crush_shadows(pixels: Pixels, rng: Generator) -> Pixels:
    """Push the image's own dark tones towards black."""
    return pixels * np.minimum(_brightness(pixels) / rng.uniform(*_CRUSHED_BRIGHTNESS_RANGE), 1)


def _blur_chroma(pixels: Pixels, rng: Generator) -> Pixels:
    """Keep the detail in the brightness alone, as pansharpening does."""
    brightness = _brightness(pixels)
    return brightness + _blur(pixels - brightness, rng.uniform(*_CHROMA_BLUR_SIGMA_RANGE))


def _to_panchromatic(pixels: Pixels, rng: Generator) -> Pixels:
    """Replace red, green and blue by one random mixture of them."""
    weights = rng.dirichlet([3, 3, 3]) + rng.uniform(0, _MAX_EXCESS_GREEN) * _EXCESS_GREEN
    return pixels @ np.repeat(weights[:, None], 3, axis=1).astype(np.float32)


def _brightness(pixels: Pixels) -> Pixels:
    # A matrix product is several times faster than a mean over the short last axis.
    bands = pixels.shape[2]
    return pixels @ np.full((bands, 1), 1 / bands, np.float32)


def _smooth_noise(size: int, cells: int, rng: Generator) -> NDArray[Any]:
    """Return value noise of shape (size, size), with about `cells` bumps along a side."""
    coarse = rng.standard_normal((cells, cells), np.float32)
    return cv2.resize(coarse, (size, size), interpolation=cv2.INTER_CUBIC)


def _blur(pixels: Pixels, sigma: float) -> Pixels:
    return _with_bands(cv2.GaussianBlur(pixels, (0, 0), sigma))


def _resize(pixels: Pixels, size: int, interpolation: int) -> Pixels:
    if len(pixels) == size:
        return pixels
    return _with_bands(cv2.resize(pixels, (size, size), interpolation=interpolation))


def _with_bands(pixels: NDArray[Any]) -> Pixels:
    """OpenCV drops the last axis of an image with one band."""
    return np.atleast_3d(pixels)
