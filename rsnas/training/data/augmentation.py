"""Geometric and photometric augmentation of one crop.

All geometric changes are composed into one affine warp, and all colour changes, with the
normalisation, into one affine map of the bands. A crop so costs one resampling and one matrix
product, however many of those are on; `degradation.py` and `occlusion.py` have the others.

The order of the random draws is part of what a seed reproduces, so a new augmentation must draw
nothing while it is off.
"""

import math
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from rsnas.training.data.cache import NO_IMAGERY, BandStatistics, CachedExample
from rsnas.training.data.degradation import degrade
from rsnas.training.data.occlusion import occlude, paint_open_ground, repaint_roofs
from rsnas.training.recipes import Augmentation, DomainAugmentation

# Downsampling by more than this factor aliases, unless each pixel is supersampled.
_MAX_UNALIASED_FACTOR = 1.4
_SUPERSAMPLING = 2
_MAX_UPSAMPLING = 2
_WHITE_8_BIT = 255
# Imagery of another type has no fixed white. This many standard deviations above the mean stand in.
_WHITE_STDS = 4
_BLUR_SIGMA_RANGE = (0.4, 1.2)  # pixels
# The brightness of haze above each band's mean, and its tint, in standard deviations.
_AIRLIGHT_RANGE = (-1, 2.5)
_AIRLIGHT_TINT = 0.3


class Crop(NamedTuple):
    """One augmented crop.

    Attributes:
        image: Normalised bands of shape (size, size, bands), and 0 where there is no imagery.
        target: The example's target, of shape (size, size).
        teacher_probs: A teacher's probabilities in [0, 1], of shape (outputs, size, size). There
            are no outputs without a teacher.
        gsd_factor: How many times wider than the example's GSD jitter made the pixels.
        has_merged_instances: As the example has it.
    """

    image: NDArray[np.float32]
    target: NDArray[np.uint16]
    teacher_probs: NDArray[np.float32]
    gsd_factor: float
    has_merged_instances: bool


class ColorTransform(NamedTuple):
    """The affine map `(pixels - mean) @ matrix + shift`, from raw to normalised bands."""

    matrix: NDArray[Any]
    shift: NDArray[Any]


class Augmenter:
    """Cuts random, augmented and normalised crops out of examples.

    Args:
        settings: Which augmentations to apply, and how strongly.
        statistics: What to normalise the bands by.
        size: The side of a crop in pixels.
        reflect_border: Whether a crop that reaches beyond its image is filled by reflection. If
            not, that part is marked as `NO_IMAGERY`.
    """

    def __init__(
        self,
        settings: Augmentation,
        statistics: BandStatistics,
        size: int,
        *,
        reflect_border: bool = False,
    ) -> None:
        self._settings = settings
        self._mean, self._std = np.array(statistics, np.float32)
        self._white = float((self._mean + _WHITE_STDS * self._std).max())
        # An index or an elevation model goes below zero, and has no shadows or clouds.
        self._is_brightness = bool((self._mean > self._std / 2).all())
        self._size = size
        self._reflect_border = reflect_border

    def crop(self, example: CachedExample, rng: Generator, reg_strength: float) -> Crop:
        """Return a random crop. `reg_strength` in [0, 1] scales the ramped augmentations."""
        gsd_factor = self._random_gsd_factor(example, rng)
        affine = self._random_affine(example, rng, reg_strength=reg_strength, gsd_factor=gsd_factor)
        domain = self._settings.domain_augmentation
        reflect = rng.random() < domain.reflection_prob if domain else self._reflect_border
        target = self._warp_target(example.target, affine, reflect=reflect)

        supersampling = _SUPERSAMPLING if gsd_factor > _MAX_UNALIASED_FACTOR else 1
        pixels = self._warp(example.pixels, affine, supersampling)
        if rng.random() < self._settings.blur_prob:
            pixels = cv2.GaussianBlur(pixels, (0, 0), rng.uniform(*_BLUR_SIGMA_RANGE))
        teacher_probs = self._warp_teacher_probs(example, affine)
        if domain and self._is_brightness:
            white = _WHITE_8_BIT if pixels.dtype == np.uint8 else self._white
            scaled = np.atleast_3d(np.maximum(pixels, 0) / np.float32(white))
            repaint_roofs(scaled, target, domain, rng)
            is_hidden = paint_open_ground(scaled, domain, rng)
            scaled = degrade(scaled, domain, rng, gsd_factor=gsd_factor * example.gsd_factor)
            is_hidden |= occlude(scaled, target, domain, rng)
            if is_hidden.any():
                target[is_hidden & (target != NO_IMAGERY)] = 0
                teacher_probs[:, is_hidden] = 0
            pixels = scaled.clip(0, 1 if pixels.dtype == np.uint8 else None) * np.float32(white)
        image = self._apply_color(pixels, self._random_color_transform(rng, reg_strength))
        image[target == NO_IMAGERY] = 0
        return Crop(
            image,
            target,
            teacher_probs,
            gsd_factor=gsd_factor,
            has_merged_instances=example.has_merged_instances,
        )

    def _random_gsd_factor(self, example: CachedExample, rng: Generator) -> float:
        """Draw a pixel size for the crop, and return it relative to the example's.

        The range starts at the finest dataset's. A coarser dataset is upsampled towards it, so
        that the net sees its places at more than one scale.
        """
        domain = self._settings.domain_augmentation
        if domain is None:
            return 1.0
        wanted = 1.0
        if rng.random() < domain.gsd_jitter_prob:
            # The square root favours the coarse end, which is the harder to learn.
            wanted = domain.max_gsd_factor ** math.sqrt(rng.random())
        return max(wanted / example.gsd_factor, _MAX_UPSAMPLING ** -rng.random())

    def _random_affine(
        self, example: CachedExample, rng: Generator, *, reg_strength: float, gsd_factor: float
    ) -> NDArray[np.float64]:
        """Return the (2, 3) matrix that maps a crop's pixels to the example's."""
        settings = self._settings
        rotation = self._random_rotation(rng)
        flip = np.diag([rng.choice([-1, 1]), 1])
        scale = gsd_factor * settings.max_zoom ** rng.uniform(-1, 1)
        distortion = np.eye(2) + rng.uniform(-1, 1, (2, 2)) * settings.distortion * reg_strength
        linear = (rotation @ flip * scale) @ distortion

        extent = np.array(example.target.shape[::-1])
        margin = gsd_factor * self._size * (0.5 - settings.overhang_fraction)
        margin_xy = np.minimum(margin, extent / 2)
        center = rng.uniform(margin_xy, extent - margin_xy) - 0.5
        # A shift by whole pixels keeps a crop sharp if it is neither rotated nor zoomed.
        corner = np.round(center - linear.sum(axis=1) * (self._size - 1) / 2)
        return np.column_stack([linear, corner])

    def _random_rotation(self, rng: Generator) -> NDArray[np.float64]:
        right_angles = rng.uniform(0, 4)
        if rng.random() >= self._settings.rotation_prob:
            # With the horizontal flip, a rotation by 180 degrees gives the vertical one.
            right_angles -= right_angles % (2 if self._settings.only_flips else 1)
        angle = right_angles * math.pi / 2
        cos, sin = math.cos(angle), math.sin(angle)
        return np.array([[cos, -sin], [sin, cos]])

    def _random_color_transform(self, rng: Generator, reg_strength: float) -> ColorTransform:
        settings = self._settings
        bands = len(self._mean)
        shared = rng.uniform(-1, 1, (2, 1)) * [[settings.contrast], [settings.brightness]]
        per_band = rng.uniform(-1, 1, (2, bands)) * settings.color_jitter
        log_gain, shift = shared + per_band
        mixing = rng.uniform(-1, 1, (bands, bands)) * settings.band_mixing * reg_strength
        # Each column sums to 1, so hues change but grey stays grey.
        mixing += np.eye(bands) - mixing.mean(axis=0)
        transform = ColorTransform(mixing * np.exp(log_gain) / self._std[:, None], shift)
        if domain := settings.domain_augmentation:
            transform = _random_desaturation(transform, domain, rng)
            transform = _random_haze(transform, domain, rng)
        return transform

    def _apply_color(self, pixels: NDArray[Any], transform: ColorTransform) -> NDArray[np.float32]:
        size = self._size
        bands = len(self._mean)
        offset = transform.shift - self._mean @ transform.matrix
        mixed = pixels.reshape(-1, bands) @ transform.matrix.astype(np.float32)
        # The offset is added along whole rows, because numpy is slow over a short last axis.
        rows = mixed.reshape(size, -1) + np.tile(offset, size).astype(np.float32)
        return rows.reshape(size, size, bands)

    def _warp(
        self, pixels: NDArray[Any], affine: NDArray[np.float64], supersampling: int = 1
    ) -> NDArray[Any]:
        """Warp bilinearly. Each output pixel is the mean of `supersampling` squared samples."""
        linear = affine[:, :2] / supersampling
        corner = affine[:, 2] - linear.sum(axis=1) * (supersampling - 1) / 2
        side = self._size * supersampling
        warped = cv2.warpAffine(
            pixels,
            np.column_stack([linear, corner]),
            (side, side),
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REFLECT,
        )
        if supersampling == 1:
            return warped
        return cv2.resize(warped, (self._size, self._size), interpolation=cv2.INTER_AREA)

    def _warp_target(
        self, target: NDArray[np.uint16], affine: NDArray[np.float64], *, reflect: bool
    ) -> NDArray[Any]:
        return cv2.warpAffine(
            target,
            affine,
            (self._size, self._size),
            flags=cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REFLECT if reflect else cv2.BORDER_CONSTANT,
            borderValue=NO_IMAGERY,
        )

    def _warp_teacher_probs(
        self, example: CachedExample, affine: NDArray[np.float64]
    ) -> NDArray[np.float32]:
        if example.teacher_probs is None:
            return np.empty((0, self._size, self._size), np.float32)
        planes = [self._warp(plane, affine) for plane in example.teacher_probs]
        return np.array(planes, np.float32) / np.float32(255)


def _random_desaturation(
    transform: ColorTransform, settings: DomainAugmentation, rng: Generator
) -> ColorTransform:
    """Blend the colours towards grey."""
    if rng.random() >= settings.desaturation_prob:
        return transform
    gray = transform.matrix.mean(axis=1, keepdims=True)
    matrix = transform.matrix + rng.random() * (gray - transform.matrix)
    return ColorTransform(matrix, transform.shift)


def _random_haze(
    transform: ColorTransform, settings: DomainAugmentation, rng: Generator
) -> ColorTransform:
    """Blend the image with airlight, as the atmospheric scattering model does."""
    if rng.random() >= settings.haze_prob:
        return transform
    haze = rng.uniform(0, settings.max_haze_fraction)
    brightness = rng.uniform(*_AIRLIGHT_RANGE)
    airlight = brightness + rng.uniform(-_AIRLIGHT_TINT, _AIRLIGHT_TINT, len(transform.shift))
    transmission = 1 - haze
    shift = transmission * transform.shift + haze * airlight
    return ColorTransform(transmission * transform.matrix, shift)
