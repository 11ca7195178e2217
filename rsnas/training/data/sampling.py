"""Samplers, which choose the examples of each batch.

A batch depends only on the seed and its number, whichever thread or process draws it. That is
what makes a resumed run exact, with no stored generator.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rsnas.training.data.augmentation import Augmenter
from rsnas.training.data.cache import NO_IMAGERY, BandStatistics, CachedExample
from rsnas.training.recipes import Augmentation, regularization_ramp


class CropBatch(NamedTuple):
    """A segmenter's batch: the fields of `Crop`, each stacked along a new first axis."""

    images: NDArray[np.float32]
    targets: NDArray[np.uint16]
    teacher_probs: NDArray[np.float32]
    gsd_factors: NDArray[np.float64]
    has_merged_instances: NDArray[np.bool_]


class ImageBatch(NamedTuple):
    """A classifier's batch.

    Attributes:
        images: Normalised bands of shape (batch, size, size, bands).
        labels: The class of each image, or `NO_IMAGERY` if augmentation left only nodata in view.
    """

    images: NDArray[np.float32]
    labels: NDArray[np.int64]


class CropSampler:
    """Random crops for a segmenter. An example's odds are its labelled pixels times its weight."""

    def __init__(
        self,
        examples: Sequence[CachedExample],
        statistics: BandStatistics,
        *,
        size: int,
        augmentation: Augmentation,
    ) -> None:
        self._examples = examples
        self._size = size
        self._augmenter = Augmenter(augmentation, statistics, size)
        self.labelled_pixels = sum(example.labelled_pixels for example in examples)
        odds = [math.ceil(example.labelled_pixels * example.weight) for example in examples]
        self._cumulative_odds = np.cumsum(odds)

    def crops_per_epoch(self) -> float:
        """Return the number of crops whose area equals that of the labelled pixels."""
        return self.labelled_pixels / self._size**2

    def reg_strength(self, epochs: float) -> float:
        """Return the regularization strength in [0, 1] after so many epochs of these examples."""
        return regularization_ramp(epochs, self.labelled_pixels)

    def draw(self, batch_size: int, seed: int, number: int) -> CropBatch:
        """Return the batch with this number."""
        rng = np.random.default_rng([seed, number])
        reg_strength = self.reg_strength(number * batch_size / self.crops_per_epoch())
        draws = rng.integers(self._cumulative_odds[-1], size=batch_size)
        indices = np.searchsorted(self._cumulative_odds, draws, side="right")
        crops = [self._augmenter.crop(self._examples[i], rng, reg_strength) for i in indices]
        return CropBatch(*map(np.stack, zip(*crops, strict=True)))


class ImageSampler:
    """Whole images for a classifier, shuffled so that each is drawn once an epoch."""

    def __init__(
        self,
        examples: Sequence[CachedExample],
        statistics: BandStatistics,
        *,
        size: int,
        augmentation: Augmentation,
    ) -> None:
        self._examples = examples
        self._augmenter = Augmenter(augmentation, statistics, size, reflect_border=True)

    def reg_strength(self, epochs: float) -> float:
        """Return the regularization strength in [0, 1] after so many epochs."""
        return regularization_ramp(epochs)

    def draw(self, batch_size: int, seed: int, number: int) -> ImageBatch:
        """Return the batch with this number."""
        rng = np.random.default_rng([seed, number])
        count = len(self._examples)
        first = number * batch_size
        reg_strength = self.reg_strength(first / count)
        images = []
        labels = []
        for position in range(first, first + batch_size):
            epoch, place = divmod(position, count)
            example = self._examples[_shuffled_indices(count, seed, epoch)[place]]
            crop = self._augmenter.crop(example, rng, reg_strength)
            has_imagery = (crop.target != NO_IMAGERY).any()
            images.append(crop.image)
            labels.append(example.label if has_imagery else NO_IMAGERY)
        return ImageBatch(np.stack(images), np.array(labels, np.int64))


@lru_cache(maxsize=4)
def _shuffled_indices(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch, count]).permutation(count)
