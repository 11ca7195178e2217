"""Decoded examples in a memory-mapped scratch file, so that a dataset need not fit in memory."""

import tempfile
import zlib
from collections.abc import Iterable, Iterator
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rsnas.card import IGNORED, Kind
from rsnas.datasets.dataset import Example
from rsnas.files import nearest_folder
from rsnas.imagery.scene import Patch

# Targets that mark no class: unlabelled imagery, and no imagery at all.
UNLABELLED, NO_IMAGERY = 65534, 65535


class Stored(NamedTuple):
    pixels: NDArray[Any]  # rows, columns, bands
    target: NDArray[np.uint16]  # the class, or for buildings 0 and a number for each building
    labelled: int  # pixels
    answers: NDArray[np.uint8] | None = None  # a teacher's probabilities; outputs, rows, columns

    def patch(self) -> Patch:
        return Patch(self.pixels.transpose(2, 0, 1), self.target != NO_IMAGERY)


def store_examples(examples: Iterable[Example], kind: Kind, folder: Path) -> list[Stored]:
    """Keep the examples that hold labels."""
    counts = []

    def arrays() -> Iterator[NDArray[Any]]:
        for example in examples:
            labelled = int(np.count_nonzero(example.labels != IGNORED))
            if not labelled:
                continue
            # A nodata value such as 65535 would bleed into its neighbours as crops are warped.
            pixels = (example.patch.pixels * example.patch.valid).transpose(1, 2, 0)
            if pixels.dtype not in (np.uint8, np.uint16, np.int16):
                pixels = pixels.astype(np.float32)  # the only other type that OpenCV warps
            counts.append(labelled)
            yield from (pixels, _target(example, kind))

    stored = store_arrays(arrays(), folder)
    return list(map(Stored, stored[::2], stored[1::2], counts))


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


def checksum(examples: Iterable[Stored]) -> int:
    """Changes with any pixel or label."""
    arrays = (array for example in examples for array in (example.pixels, example.target))
    return reduce(lambda total, array: zlib.crc32(array.data, total), arrays, 0)


def band_statistics(examples: list[Stored]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and deviation of each band over the pixels that hold imagery."""
    count, total, squares = 0, np.zeros(1), np.zeros(1)
    for pixels, target, *_ in examples:
        values = pixels[::3, ::3][target[::3, ::3] != NO_IMAGERY].astype(np.float64)
        count += len(values)
        total, squares = total + values.sum(axis=0), squares + np.square(values).sum(axis=0)
    mean = total / max(count, 1)
    deviation = np.sqrt(np.maximum(squares / max(count, 1) - mean**2, 0))
    deviation[deviation <= 1e-6 * abs(mean)] = 1  # a constant band
    return tuple(mean.tolist()), tuple(deviation.tolist())


def _target(example: Example, kind: Kind) -> NDArray[np.uint16]:
    target = example.labels.astype(np.uint16)
    if kind == "buildings":
        target = (example.building_numbers() % UNLABELLED).astype(np.uint16)
    target[example.labels == IGNORED] = UNLABELLED
    target[~example.patch.valid] = NO_IMAGERY
    return target
