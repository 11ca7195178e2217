"""Decoded examples in a memory-mapped scratch file, so that a dataset need not fit in memory.

Random, augmented crops of the training examples.
"""

import math
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from functools import lru_cache, reduce
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from rsnas.card import IGNORE_INDEX, Kind
from rsnas.datasets.segmentation import Example
from rsnas.imagery.scene import Patch
from rsnas.training.recipes import Augmentation, Conditions, wear
from rsnas.utils.atomic import nearest_folder

# Targets that mark no class: unlabelled imagery, and no imagery at all.
UNLABELLED, NO_IMAGERY = 65534, 65535


class CachedExample(NamedTuple):
    pixels: NDArray[Any]  # rows, columns, bands
    target: NDArray[np.uint16]  # the class, or for buildings 0 and a number for each building
    labelled: int  # pixels
    answers: NDArray[np.uint8] | None = None  # a teacher's probabilities; outputs, rows, columns

    def patch(self) -> Patch:
        return Patch(self.pixels.transpose(2, 0, 1), self.target != NO_IMAGERY)


def store_examples(examples: Iterable[Example], kind: Kind, folder: Path) -> list[CachedExample]:
    """Keep the examples that hold labels."""
    counts = []

    def arrays() -> Iterator[NDArray[Any]]:
        for example in examples:
            labelled = int(np.count_nonzero(example.labels != IGNORE_INDEX))
            if not labelled:
                continue
            # A nodata value such as 65535 would bleed into its neighbours as crops are warped.
            pixels = (example.patch.pixels * example.patch.valid).transpose(1, 2, 0)
            if pixels.dtype not in (np.uint8, np.uint16, np.int16):
                pixels = pixels.astype(np.float32)  # the only other type that OpenCV warps
            counts.append(labelled)
            yield from (pixels, _target(example, kind))

    stored = store_arrays(arrays(), folder)
    return list(map(CachedExample, stored[::2], stored[1::2], counts))


def store_arrays(arrays: Iterable[NDArray[Any]], folder: Path) -> list[NDArray[Any]]:
    """The file has no name, and goes with the last array."""
    layouts = []
    with tempfile.TemporaryFile(dir=nearest_folder(folder)) as file:
        for array in arrays:
            layouts.append((array.shape, array.dtype, file.tell()))
            file.write(array.tobytes() + bytes(-array.nbytes % 8))
        if not layouts:
            return []
        file.flush()
        memory = np.memmap(file, mode="r")
    return [np.ndarray(shape, dtype, memory, offset) for shape, dtype, offset in layouts]


def checksum(examples: Iterable[CachedExample]) -> int:
    """Changes with any pixel or label."""
    arrays = (array for example in examples for array in (example.pixels, example.target))
    return reduce(lambda total, array: zlib.crc32(array.data, total), arrays, 0)


def band_statistics(examples: list[CachedExample]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and deviation of each band over the pixels that hold imagery."""
    count, total, squares = 0, np.zeros(1), np.zeros(1)
    for pixels, target, *_ in examples:
        values = pixels[::3, ::3][target[::3, ::3] != NO_IMAGERY].astype(np.float64)
        count += len(values)
        total, squares = total + values.sum(axis=0), squares + np.square(values).sum(axis=0)
    mean = total / max(count, 1)
    std = np.sqrt(np.maximum(squares / max(count, 1) - mean**2, 0))
    std[std <= 1e-6 * abs(mean)] = 1  # a constant band
    return tuple(mean.tolist()), tuple(std.tolist())


def _target(example: Example, kind: Kind) -> NDArray[np.uint16]:
    target = example.labels.astype(np.uint16)
    if kind == "buildings":
        target = (example.instance_ids() % UNLABELLED).astype(np.uint16)
    target[example.labels == IGNORE_INDEX] = UNLABELLED
    target[~example.patch.valid] = NO_IMAGERY
    return target


_ALIASING = 1.4  # a greater reduction needs several samples for each pixel
_AIRLIGHT = (1, 2.5)  # the brightness of haze, in deviations above the mean


class Crops(NamedTuple):
    images: NDArray[np.float32]  # crops, rows, columns, bands; normalised, 0 without imagery
    targets: NDArray[np.uint16]
    answers: NDArray[np.float32]  # crops, outputs, rows, columns; no outputs without a teacher
    coarsenings: NDArray[np.float64]


class CropSampler:
    """A batch depends only on the seed and the step, whichever thread draws it."""

    border = cv2.BORDER_CONSTANT

    def __init__(
        self,
        examples: list[CachedExample],
        statistics: tuple[tuple[float, ...], tuple[float, ...]],
        size: int,
        augmentation: Augmentation,
    ) -> None:
        self._examples, self.size, self._augmentation = examples, size, augmentation
        self._mean, self._std = np.array(statistics, np.float32)
        self._cumulative = np.cumsum([example.labelled for example in examples])

    def crops_per_epoch(self) -> float:
        """As many as cover the labelled pixels once."""
        return float(self._cumulative[-1]) / self.size**2

    def wear_after(self, epochs: float) -> float:
        return wear(epochs, float(self._cumulative[-1]))

    def draw(self, count: int, seed: int, step: int) -> Crops:
        random = np.random.default_rng([seed, step])
        worn = self.wear_after(step * count / self.crops_per_epoch())
        picks = self._picks(count, random, seed, step)
        crops = [self._crop(self._examples[pick], random, worn) for pick in picks]
        return Crops(*map(np.stack, zip(*crops, strict=True)))

    def _picks(
        self, count: int, random: np.random.Generator, seed: int, step: int
    ) -> NDArray[np.intp]:
        pixels = random.integers(self._cumulative[-1], size=count)
        return np.searchsorted(self._cumulative, pixels, side="right")

    def _crop(
        self, example: CachedExample, random: np.random.Generator, worn: float
    ) -> tuple[Any, ...]:
        """An entry for each field of `Crops`."""
        conditions, coarsening = self._augmentation.conditions, 1.0
        if conditions and random.random() < conditions.coarse_share:
            # The root favours the coarse end, which is the harder to learn.
            coarsening = conditions.coarsening ** math.sqrt(random.random())
        matrix, size = self._placement(example, random, worn, coarsening), (self.size, self.size)
        inverse = cv2.WARP_INVERSE_MAP
        target = cv2.warpAffine(
            example.target, matrix, size, None, cv2.INTER_NEAREST | inverse, self.border, NO_IMAGERY
        )
        pixels = _warp(example.pixels, matrix, self.size, 2 if coarsening > _ALIASING else 1)
        if random.random() < self._augmentation.blurred_share:
            pixels = cv2.GaussianBlur(pixels, (0, 0), random.uniform(0.4, 1.2))
        image = self._recolor(pixels.reshape(*size, -1), random, worn)
        image[target == NO_IMAGERY] = 0
        planes = () if example.answers is None else example.answers
        answers = np.array([_warp(plane, matrix, self.size, 1) for plane in planes], np.float32)
        return image, target, answers.reshape(-1, *size) / 255, coarsening

    def _placement(
        self, example: CachedExample, random: np.random.Generator, worn: float, coarsening: float
    ) -> NDArray[np.float64]:
        """The affine map from crop pixels to example pixels."""
        settings = self._augmentation
        turns = random.uniform(0, 4)
        if random.random() >= settings.turned_share:
            turns -= turns % (2 if settings.only_flips else 1)
        cos, sin = math.cos(turns * math.pi / 2), math.sin(turns * math.pi / 2)
        mirror = np.diag([random.choice([-1, 1]), 1])
        scale = coarsening * settings.zoom ** random.uniform(-1, 1)
        linear = np.array([[cos, -sin], [sin, cos]]) @ mirror * scale
        linear = linear @ (np.eye(2) + random.uniform(-1, 1, (2, 2)) * settings.distortion * worn)
        extent = np.array(example.target.shape[::-1])
        margin = np.minimum(coarsening * self.size * (0.5 - settings.overhang), extent / 2)
        center = random.uniform(margin, extent - margin) - 0.5
        # By whole pixels, so that a crop which is neither turned nor zoomed stays sharp.
        corner = np.round(center - linear.sum(axis=1) * (self.size - 1) / 2)
        return np.column_stack([linear, corner])

    def _recolor(
        self, pixels: NDArray[np.generic], random: np.random.Generator, worn: float
    ) -> NDArray[np.float32]:
        settings, bands = self._augmentation, len(self._mean)
        shared = random.uniform(-1, 1, (2, 1)) * [[settings.contrast], [settings.brightness]]
        log_gain, shift = shared + random.uniform(-1, 1, (2, bands)) * settings.colour
        mixing = random.uniform(-1, 1, (bands, bands)) * settings.band_mixing * worn
        mixing += np.eye(bands) - mixing.mean(axis=0)  # hues change, but grey stays grey
        matrix = mixing * np.exp(log_gain) / self._std[:, None]
        if settings.conditions:
            matrix, shift = _weathered(matrix, shift, settings.conditions, random)
        # Along whole rows, because numpy is slow over a short last axis.
        offset = np.tile(shift - self._mean @ matrix, self.size).astype(np.float32)
        rows = (pixels.reshape(-1, bands) @ matrix.astype(np.float32)).reshape(self.size, -1)
        return (rows + offset).reshape(pixels.shape)


def _warp(pixels: NDArray[Any], matrix: NDArray[np.float64], size: int, fine: int) -> NDArray[Any]:
    """Each pixel of the crop is the mean of `fine` by `fine` samples."""
    linear = matrix[:, :2] / fine
    matrix = np.column_stack([linear, matrix[:, 2] - linear.sum(axis=1) * (fine - 1) / 2])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    warped = cv2.warpAffine(pixels, matrix, (size * fine,) * 2, None, flags, cv2.BORDER_REFLECT)
    return warped if fine == 1 else cv2.resize(warped, (size, size), interpolation=cv2.INTER_AREA)


def _weathered(
    matrix: NDArray[Any], shift: NDArray[Any], conditions: Conditions, random: np.random.Generator
) -> tuple[NDArray[Any], NDArray[Any]]:
    """A map of colours, followed now and then by fading and by haze."""
    if random.random() < conditions.faded_share:
        matrix = matrix + random.random() * (matrix.mean(axis=1, keepdims=True) - matrix)
    if random.random() < conditions.hazy_share:
        haze = random.uniform(0, conditions.haze)
        airlight = random.uniform(*_AIRLIGHT) + random.uniform(-0.3, 0.3, len(shift))
        matrix, shift = (1 - haze) * matrix, (1 - haze) * shift + haze * airlight
    return matrix, shift


class ImageSampler(CropSampler):
    """Whole images for a classifier, each once an epoch, mirrored outwards where they turn."""

    border = cv2.BORDER_REFLECT

    def crops_per_epoch(self) -> float:
        return len(self._examples)

    def wear_after(self, epochs: float) -> float:
        return wear(epochs)

    def _picks(
        self, count: int, random: np.random.Generator, seed: int, step: int
    ) -> NDArray[np.intp]:
        epochs, places = np.divmod(step * count + np.arange(count), len(self._examples))
        orders = (_order(len(self._examples), seed, int(epoch)) for epoch in epochs)
        return np.array([order[place] for order, place in zip(orders, places, strict=True)])


@lru_cache(maxsize=4)
def _order(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch, count]).permutation(count)
