"""Random, augmented crops of the training examples."""

import math
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from rsnas.training.recipe import Augmentation
from rsnas.training.store import NO_IMAGERY, Stored

# Between these epochs the stronger augmentations set in; before, they would only slow learning.
_WEARING_EPOCHS = (20, 200)


class Crops(NamedTuple):
    images: NDArray[np.float32]  # crops, rows, columns, bands; normalised, 0 without imagery
    targets: NDArray[np.uint16]


class CropSampler:
    """A batch depends only on the seed and the step, whichever thread draws it."""

    def __init__(
        self,
        examples: list[Stored],
        statistics: tuple[tuple[float, ...], tuple[float, ...]],
        size: int,
        augmentation: Augmentation,
    ) -> None:
        self._examples, self.size, self._augmentation = examples, size, augmentation
        self._mean, self._deviation = np.array(statistics, np.float32)
        self._cumulative = np.cumsum([example.labelled for example in examples])

    def crops_per_epoch(self) -> float:
        """As many as cover the labelled pixels once."""
        return float(self._cumulative[-1]) / self.size**2

    def draw(self, count: int, seed: int, step: int) -> Crops:
        random = np.random.default_rng([seed, step])
        images = np.empty((count, self.size, self.size, len(self._mean)), np.float32)
        targets = np.empty((count, self.size, self.size), np.uint16)
        epochs = step * count / self.crops_per_epoch()
        wear = float(np.interp(epochs, _WEARING_EPOCHS, (0, 1)))
        picks = random.integers(self._cumulative[-1], size=count)
        for slot, pick in enumerate(np.searchsorted(self._cumulative, picks, side="right")):
            images[slot], targets[slot] = self._crop(self._examples[pick], random, wear)
        return Crops(images, targets)

    def _crop(
        self, example: Stored, random: np.random.Generator, wear: float
    ) -> tuple[NDArray[np.float32], NDArray[np.uint16]]:
        matrix, size = self._placement(example, random, wear), (self.size, self.size)
        inverse = cv2.WARP_INVERSE_MAP
        target = cv2.warpAffine(
            example.target, matrix, size, flags=cv2.INTER_NEAREST | inverse, borderValue=NO_IMAGERY
        )
        pixels = cv2.warpAffine(
            example.pixels,
            matrix,
            size,
            flags=cv2.INTER_LINEAR | inverse,
            borderMode=cv2.BORDER_REPLICATE,
        )
        if random.random() < self._augmentation.blurred_share:
            pixels = cv2.GaussianBlur(pixels, (0, 0), random.uniform(0.4, 1.2))
        image = self._recolour(pixels.reshape(*size, -1), random, wear)
        image[target == NO_IMAGERY] = 0
        return image, target.astype(np.uint16, copy=False)

    def _placement(
        self, example: Stored, random: np.random.Generator, wear: float
    ) -> NDArray[np.float64]:
        """The affine map from crop pixels to example pixels."""
        settings = self._augmentation
        turns = (
            random.uniform(0, 4) if random.random() < settings.turned_share else random.integers(4)
        )
        cos, sin = math.cos(turns * math.pi / 2), math.sin(turns * math.pi / 2)
        mirror = np.diag([random.choice([-1, 1]), 1])
        linear = (
            np.array([[cos, -sin], [sin, cos]]) @ mirror * settings.zoom ** random.uniform(-1, 1)
        )
        linear = linear @ (np.eye(2) + random.uniform(-1, 1, (2, 2)) * settings.distortion * wear)
        # Crops may hang over the edge, or its pixels would seldom be seen.
        extent = np.array(example.target.shape[::-1])
        margin = np.minimum(self.size / 4, extent / 2)
        centre = random.uniform(margin, extent - margin) - 0.5
        return np.column_stack([linear, centre - linear.sum(axis=1) * (self.size - 1) / 2])

    def _recolour(
        self, pixels: NDArray[np.generic], random: np.random.Generator, wear: float
    ) -> NDArray[np.float32]:
        settings, bands = self._augmentation, len(self._mean)
        shared = random.uniform(-1, 1, (2, 1)) * [[settings.contrast], [settings.brightness]]
        log_gain, shift = shared + random.uniform(-1, 1, (2, bands)) * settings.colour
        mixing = random.uniform(-1, 1, (bands, bands)) * settings.band_mixing * wear
        mixing += np.eye(bands) - mixing.mean(axis=0)  # hues change, but grey stays grey
        matrix = mixing * np.exp(log_gain) / self._deviation[:, None]
        # Along whole rows, because numpy is slow over a short last axis.
        offset = np.tile(shift - self._mean @ matrix, self.size).astype(np.float32)
        rows = (pixels.reshape(-1, bands) @ matrix.astype(np.float32)).reshape(self.size, -1)
        return (rows + offset).reshape(pixels.shape)
