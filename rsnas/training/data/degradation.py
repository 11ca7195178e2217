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

from rsnas.training.recipes import DomainAugmentation

Pixels = NDArray[np.float32]

_SHADOW_DEPTH_RANGE = (0.4, 0.8)  # the fraction of the light that a shadow takes
_CRUSHED_BRIGHTNESS_RANGE = (0.1, 0.35)
_MAX_LOG_GAMMA = 0.5
_HUE_STD = 0.4  # radians
_SATURATION_RANGE = (1, 2)
_LOG_WHITE_BALANCE_STD = 0.08
_MAX_BAND_OFFSET = 0.8  # pixels
_CHROMA_BLUR_SIGMA_RANGE = (1, 3)  # pixels
# A panchromatic band includes near infrared, in which vegetation is bright. The excess of green
# over red and blue stands in for that.
_EXCESS_GREEN = np.array([-0.5, 1, -0.5])
_MAX_EXCESS_GREEN = 1.5
_RESOLUTION_LOSS_RANGE = (1.2, 2.5)
# A crop whose pixels are this many times wider than the finest dataset's is not blurred further.
_MAX_BLURRED_GSD_FACTOR = 2
_SHARPENING_RANGE = (0.3, 1.5)
_NOISE_STD_RANGE = (0.003, 0.03)
_BAND_NOISE_PROBABILITY = 0.7
_COARSE_GRAIN_PROBABILITY = 0.3
_MAX_GRAIN_SIZE = 8  # pixels


def degrade(
    pixels: Pixels, settings: DomainAugmentation, rng: Generator, *, gsd_factor: float
) -> Pixels:
    """Apply random shadows, tone curves, colour errors, blur, sharpening and noise.

    `gsd_factor` is how many times wider the crop's pixels are than those of the finest dataset.
    """
    if rng.random() < settings.shadow_prob:
        pixels = _cast_shadows(pixels, rng) if rng.random() < 0.5 else _crush_shadows(pixels, rng)
    if rng.random() < settings.gamma_prob:
        gamma = math.exp(rng.uniform(-_MAX_LOG_GAMMA, _MAX_LOG_GAMMA))
        pixels = _with_bands(cv2.pow(pixels, gamma))
    if rng.random() < settings.hue_prob:
        pixels = _shift_colors(pixels, rng)
    if rng.random() < settings.pansharpening_prob:
        pixels = _blur_chroma(pixels, rng)
    if rng.random() < settings.misregistration_prob:
        pixels = _misregister(pixels, rng)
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
        pixels = _add_noise(pixels, rng)
    return _resize(pixels, size, cv2.INTER_LINEAR)


def _add_noise(pixels: Pixels, rng: Generator) -> Pixels:
    """Add Gaussian noise, which may have a coarser grain than the pixels, as after resampling."""
    size, _, bands = pixels.shape
    # A sensor has noise in each band, and a JPEG keeps only that of the brightness.
    planes = bands if rng.random() < _BAND_NOISE_PROBABILITY else 1
    grain_size = rng.uniform(1, _MAX_GRAIN_SIZE) if rng.random() < _COARSE_GRAIN_PROBABILITY else 1
    cells = math.ceil(size / grain_size)
    noise = _resize(rng.standard_normal((cells, cells, planes), np.float32), size, cv2.INTER_CUBIC)
    return pixels + rng.uniform(*_NOISE_STD_RANGE) * noise


def _cast_shadows(pixels: Pixels, rng: Generator) -> Pixels:
    """Darken random blobs, as the shadows of clouds, trees and towers do."""
    field = smooth_noise(len(pixels), int(rng.integers(3, 9)), rng)
    edge_sharpness = rng.uniform(8, 40)
    shadow = np.clip((field - rng.uniform(0.3, 1)) * edge_sharpness, 0, 1)
    return pixels * (1 - shadow * rng.uniform(*_SHADOW_DEPTH_RANGE))[..., None]


def _crush_shadows(pixels: Pixels, rng: Generator) -> Pixels:
    """Push the image's own dark tones towards black."""
    return pixels * np.minimum(_brightness(pixels) / rng.uniform(*_CRUSHED_BRIGHTNESS_RANGE), 1)


def _shift_colors(pixels: Pixels, rng: Generator) -> Pixels:
    """Turn the hue of red, green and blue, raise the saturation, and change the white balance."""
    gray = np.full((3, 3), 1 / 3)
    # A change of hue is a rotation about the grey axis.
    rotation, _ = cv2.Rodrigues(np.full(3, rng.normal(0, _HUE_STD) / math.sqrt(3)))
    matrix = gray + rng.uniform(*_SATURATION_RANGE) * (rotation - gray)
    matrix *= rng.lognormal(0, _LOG_WHITE_BALANCE_STD, 3)
    return pixels @ matrix.astype(np.float32)


def _misregister(pixels: Pixels, rng: Generator) -> Pixels:
    """Shift one band by part of a pixel, which gives edges the coloured fringes of a satellite."""
    size, _, bands = pixels.shape
    band = rng.integers(bands)
    shift = np.column_stack([np.eye(2), rng.uniform(-_MAX_BAND_OFFSET, _MAX_BAND_OFFSET, 2)])
    shifted = pixels.copy()
    shifted[..., band] = cv2.warpAffine(
        pixels[..., band], shift, (size, size), borderMode=cv2.BORDER_REPLICATE
    )
    return shifted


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


def smooth_noise(size: int, cells: int, rng: Generator) -> NDArray[Any]:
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
