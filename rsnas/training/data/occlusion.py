"""Augmentations that hide part of a crop under something that is no building.

Building datasets show towns, where a large, even area is nearly always a roof. Clouds, fills and
synthetic open ground teach a net that elsewhere it seldom is. They work in place on a crop of shape
(size, size, bands) whose white is 1. A returned mask of shape (size, size) has the hidden pixels.
"""

import math

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from rsnas.training.data.cache import NO_IMAGERY, UNLABELLED
from rsnas.training.data.degradation import Pixels, smooth_noise
from rsnas.training.data.partial_labels import is_building
from rsnas.training.recipes import DomainAugmentation

Mask = NDArray[np.bool_]

_CLOUD_CELLS_RANGE = (2, 13)  # bumps along a crop's side
_CLOUD_LOG_BRIGHTNESS_RANGE = (-0.3, 1.1)  # a stretch for the ground saturates most clouds
# Under a cloud of this opacity a label cannot be verified, and under the next nothing shows.
_THIN_CLOUD_OPACITY = 0.5
_THICK_CLOUD_OPACITY = 0.9
_STRIPE_WIDTH_RANGE = (8, 60)  # pixels

_GROUND_BRIGHTNESS_RANGE = (0.03, 0.8)
_GROUND_LOG_TINT_STD = 0.2
_GROUND_LOG_CONTRAST_RANGE = (-4.5, -1.4)
_GROUND_GRAIN_SIZES = (100, 30, 9, 3)  # pixels
_ROOF_TEXTURES = 3


def paint_open_ground(pixels: Pixels, settings: DomainAugmentation, rng: Generator) -> Mask:
    """Now and then, paint fields, lakes and rivers over a crop, or over a part of it."""
    size, _, bands = pixels.shape
    is_hidden = np.zeros((size, size), np.bool_)
    if rng.random() >= settings.open_ground_prob:
        return is_hidden
    regions = [_random_region(size, rng) for _ in range(rng.integers(1, 3))]
    if rng.random() < 0.6:
        regions.insert(0, ~is_hidden)
    for region in regions:
        np.copyto(pixels, _ground_texture(size, bands, rng), where=region[..., None])
        is_hidden |= region
    return is_hidden


def repaint_roofs(
    pixels: Pixels, target: NDArray[np.uint16], settings: DomainAugmentation, rng: Generator
) -> None:
    """Now and then, give most roofs the textures of open ground. They stay buildings.

    A net would otherwise tell that ground by its texture, and miss plain roofs.
    """
    if rng.random() >= settings.repainting_prob:
        return
    size, _, bands = pixels.shape
    is_roof = is_building(target)
    groups = target % (_ROOF_TEXTURES + 1)
    for group in rng.permutation(_ROOF_TEXTURES + 1)[:_ROOF_TEXTURES]:
        if (roofs := is_roof & (groups == group)).any():
            np.copyto(pixels, _ground_texture(size, bands, rng), where=roofs[..., None])


def occlude(
    pixels: Pixels, target: NDArray[np.uint16], settings: DomainAugmentation, rng: Generator
) -> Mask:
    """Now and then, add a cloud or a flat fill. Under thin cloud, `target` loses its labels."""
    size = len(pixels)
    if rng.random() < settings.cloud_prob:
        opacity = _cloud_opacity(size, rng)
        brightness = math.exp(rng.uniform(*_CLOUD_LOG_BRIGHTNESS_RANGE))
        cloud = brightness + 0.02 * smooth_noise(size, 12, rng)
        pixels += opacity[..., None] * (cloud[..., None] - pixels)
        # A cloud that is brighter than white saturates the ground before it is opaque.
        opacity = opacity * np.maximum(cloud, 1)
        target[(target != NO_IMAGERY) & (opacity > _THIN_CLOUD_OPACITY)] = UNLABELLED
        return opacity > _THICK_CLOUD_OPACITY
    if rng.random() < settings.fill_prob:
        width = rng.choice([math.inf, rng.uniform(*_STRIPE_WIDTH_RANGE)])
        is_hidden = _half_plane(size, rng, width)
        pixels[is_hidden] = rng.choice([0, 1, rng.random()])
        return is_hidden
    return np.zeros((size, size), np.bool_)


def _cloud_opacity(size: int, rng: Generator) -> Pixels:
    """Draw anything from one bank of cloud to scattered puffs the size of roofs."""
    density = _fractal_noise(size, int(rng.integers(*_CLOUD_CELLS_RANGE)), rng)
    return np.clip((density - rng.uniform(-0.4, 0.6)) * rng.uniform(0.7, 4), 0, 1)


def _random_region(size: int, rng: Generator) -> Mask:
    """Draw the shape of a field, a lake or a river."""
    if rng.random() < 0.3:
        return _half_plane(size, rng)
    height = _fractal_noise(size, int(rng.integers(2, 5)), rng)
    if rng.random() < 0.5:
        return height < rng.uniform(-0.8, 0.3)
    return abs(height) < rng.uniform(0.05, 0.4)


def _half_plane(size: int, rng: Generator, width: float = math.inf) -> Mask:
    """Draw all that lies beyond a random line, or a stripe of `width` pixels along it."""
    angle = rng.uniform(0, 2 * math.pi)
    offsets = np.arange(size, dtype=np.float32) - size / 2
    distance = offsets * math.cos(angle) + offsets[:, None] * math.sin(angle)
    distance -= rng.uniform(-0.6, 0.4) * size
    return (distance > 0) & (distance < width)


def _fractal_noise(size: int, cells: int, rng: Generator) -> Pixels:
    roughness = rng.uniform(0, 0.4)
    octaves = [smooth_noise(size, cells * 3**n, rng) * roughness**n for n in range(3)]
    return np.sum(octaves, axis=0)


def _ground_texture(size: int, bands: int, rng: Generator) -> Pixels:
    """Draw one colour with a grain at several scales, stretched like furrows or waves."""
    grain = np.zeros((size, size), np.float32)
    roughness = rng.uniform(0.3, 1.1)
    for octave, grain_size in enumerate(_GROUND_GRAIN_SIZES):
        rows, columns = np.clip(size / grain_size * rng.lognormal(0, 0.5, 2), 2, size).astype(int)
        coarse = rng.standard_normal((rows, columns), np.float32)
        grain += cv2.resize(coarse, (size, size), interpolation=cv2.INTER_CUBIC) * roughness**octave
    color = rng.uniform(*_GROUND_BRIGHTNESS_RANGE) * rng.lognormal(0, _GROUND_LOG_TINT_STD, bands)
    contrast = math.exp(rng.uniform(*_GROUND_LOG_CONTRAST_RANGE)) * rng.normal(1, 0.25, bands)
    planes = [float(mean) * (1 + float(c) * grain) for mean, c in zip(color, contrast, strict=True)]
    return np.maximum(np.stack(planes, axis=-1), 0)
