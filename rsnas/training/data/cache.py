"""Decoded examples in a memory-mapped scratch file, so that a dataset need not fit in memory."""

import tempfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rsnas.card import IGNORE_INDEX, Kind
from rsnas.datasets.segmentation import Example
from rsnas.imagery.scene import Patch
from rsnas.utils.atomic import nearest_folder

# The two target values that mark no class. Every class and instance ID is below both.
UNLABELLED = 65534
NO_IMAGERY = 65535

# OpenCV warps these types and float32.
_WARPABLE_INTEGERS = (np.uint8, np.uint16, np.int16)
_ALIGNMENT_BYTES = 8
# Band statistics are taken from every third row and column.
_STATISTICS_STRIDE = 3
# A band whose standard deviation is below this fraction of its mean is constant.
_CONSTANT_BAND_TOLERANCE = 1e-6


class CachedExample(NamedTuple):
    """One training or validation image with its labels.

    Attributes:
        pixels: Raw band values of shape (height, width, bands), and 0 where there is no imagery.
        target: Of shape (height, width): `UNLABELLED`, `NO_IMAGERY`, or else the class. For
            buildings it is 0 for the background and an instance ID for each building. A
            classifier uses it only to tell where there is imagery.
        labelled_pixels: The number of pixels that have a label.
        teacher_probs: A teacher's probabilities, scaled to 0-255, of shape
            (outputs, height, width).
        label: For a classifier, the class of the whole image.
        weight: The odds of drawing each of its labelled pixels, relative to other examples.
        gsd_factor: How many times wider its pixels are than those of the finest dataset.
        has_merged_instances: Whether touching buildings share an ID, as in a plain mask. Its
            labels then say nothing about the walls inside a block.
    """

    pixels: NDArray[Any]
    target: NDArray[np.uint16]
    labelled_pixels: int
    teacher_probs: NDArray[np.uint8] | None = None
    label: int | None = None
    weight: float = 1
    gsd_factor: float = 1
    has_merged_instances: bool = False

    def patch(self) -> Patch:
        """Return the image with its bands first, and the mask of its valid pixels."""
        return Patch(self.pixels.transpose(2, 0, 1), self.target != NO_IMAGERY)


class BandStatistics(NamedTuple):
    """The mean and standard deviation of each band, in raw values."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


def cache_examples(examples: Iterable[Example], kind: Kind, folder: Path) -> list[CachedExample]:
    """Cache a segmenter's examples, and drop those without a labelled pixel."""
    converted = (convert_example(example, kind) for example in examples)
    return move_to_cache((example for example in converted if example.labelled_pixels), folder)


def convert_example(example: Example, kind: Kind) -> CachedExample:
    """Return a segmenter's example in the form that is cached, but still in memory."""
    return CachedExample(
        pixels=_warpable_pixels(example.patch),
        target=_segmentation_target(example, kind),
        labelled_pixels=int(np.count_nonzero(example.labels != IGNORE_INDEX)),
        has_merged_instances=kind == "buildings" and example.instances is None,
    )


def cache_labelled_images(images: Iterable[tuple[Patch, int]], folder: Path) -> list[CachedExample]:
    """Cache a classifier's images with their classes, and drop those that are all nodata."""

    def convert() -> Iterator[CachedExample]:
        for patch, label in images:
            valid_pixels = int(np.count_nonzero(patch.valid))
            if valid_pixels:
                # The stored checksum and the check tiles both hold the class in this form.
                target = np.where(patch.valid, np.uint16(label), np.uint16(NO_IMAGERY))
                yield CachedExample(_warpable_pixels(patch), target, valid_pixels, label=label)

    return move_to_cache(convert(), folder)


def cache_arrays(arrays: Iterable[NDArray[Any]], folder: Path) -> list[NDArray[Any]]:
    """Write arrays to one scratch file in or above `folder`, and return read-only views of it.

    The file has no name, so it is freed with the last view, even if the process is killed.
    """
    layouts = []
    with tempfile.TemporaryFile(dir=nearest_folder(folder)) as file:
        for array in arrays:
            layouts.append((array.shape, array.dtype, file.tell()))
            padding = bytes(-array.nbytes % _ALIGNMENT_BYTES)
            file.write(array.tobytes() + padding)
        if not layouts:
            return []
        file.flush()
        memory = np.memmap(file, mode="r")
    return [np.ndarray(shape, dtype, memory, offset=offset) for shape, dtype, offset in layouts]


def checksum(examples: Iterable[CachedExample]) -> int:
    """Return a CRC-32 that changes with any pixel or label."""
    crc32 = 0
    for example in examples:
        crc32 = zlib.crc32(example.pixels.data, crc32)
        crc32 = zlib.crc32(example.target.data, crc32)
    return crc32


def band_statistics(examples: Iterable[CachedExample]) -> BandStatistics:
    """Estimate each band's statistics over the valid pixels. A constant band gets a std of 1."""
    sample = np.s_[::_STATISTICS_STRIDE, ::_STATISTICS_STRIDE]
    count = 0
    total = np.zeros(1)
    total_of_squares = np.zeros(1)
    for example in examples:
        is_valid = example.target[sample] != NO_IMAGERY
        values = example.pixels[sample][is_valid].astype(np.float64)
        count += len(values)
        total = total + values.sum(axis=0)
        total_of_squares = total_of_squares + np.square(values).sum(axis=0)
    mean = total / max(count, 1)
    variance = np.maximum(total_of_squares / max(count, 1) - mean**2, 0)
    std = np.sqrt(variance)
    std[std <= _CONSTANT_BAND_TOLERANCE * abs(mean)] = 1
    return BandStatistics(tuple(mean.tolist()), tuple(std.tolist()))


def move_to_cache(examples: Iterable[CachedExample], folder: Path) -> list[CachedExample]:
    """Move each example's arrays into the scratch file, holding one example at a time."""
    without_arrays: list[CachedExample] = []

    def arrays() -> Iterator[NDArray[Any]]:
        for example in examples:
            without_arrays.append(example._replace(pixels=np.empty(0), target=np.empty(0, "u2")))
            yield example.pixels
            yield example.target

    views = iter(cache_arrays(arrays(), folder))
    return [each._replace(pixels=next(views), target=next(views)) for each in without_arrays]


def _warpable_pixels(patch: Patch) -> NDArray[Any]:
    # A nodata value such as 65535 would bleed into its neighbours as crops are warped.
    pixels = (patch.pixels * patch.valid).transpose(1, 2, 0)
    return pixels if pixels.dtype in _WARPABLE_INTEGERS else pixels.astype(np.float32)


def _segmentation_target(example: Example, kind: Kind) -> NDArray[np.uint16]:
    if kind == "buildings":
        target = (example.instance_ids() % UNLABELLED).astype(np.uint16)
    else:
        target = example.labels.astype(np.uint16)
    target[example.labels == IGNORE_INDEX] = UNLABELLED
    target[~example.patch.valid] = NO_IMAGERY
    return target
