"""A sieve that enforces a minimum mapping unit on a class raster, window by window.

A region is sieved if its area is under the minimum and its bounding box is short. The regions
around it then grow over it, which leaves no gap. In speckle there are none to do so. So the scene
is divided into square cells of the minimum area, and a cell of nothing but sieved pixels first
takes its most frequent class, which makes it such a region.

The limit on length means that a pixel's result depends only on its surroundings, so with a halo
around each window the result is the same wherever the window borders fall.

`rasterio.features.sieve` is faster (`benchmarks/plumbing.py`), but needs the whole scene at once.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rsnas.card import IGNORE_INDEX
from rsnas.imagery.grid import Window
from rsnas.polygonize.labeling import bounding_boxes, grow_regions, label_components, row_runs
from rsnas.polygonize.ragged import Ints

# The largest minimum mapping unit in pixels. The halo grows with its square root.
MAX_MIN_PIXELS = 256**2

# A region stays whatever its area if it is longer than both of these, which bounds the halo.
_MAX_SIEVED_PIXELS = 64
_MAX_SIEVED_CELLS = 4


class _Reach(NamedTuple):
    """How far each step of the sieve looks, in pixels.

    Attributes:
        length: The longest side that the bounding box of a sieved region can have.
        cell: The side of a cell.
        growth: The most that a region grows by.
    """

    length: int
    cell: int
    growth: int

    @classmethod
    def of(cls, min_pixels: float) -> "_Reach":
        largest_area = math.ceil(min_pixels) - 1
        if largest_area < 1:
            return cls(0, 0, 0)
        cell = math.ceil(math.sqrt(min_pixels))
        length = min(largest_area, max(_MAX_SIEVED_PIXELS, _MAX_SIEVED_CELLS * cell))
        # Two sides lead from any pixel of a cell to any other.
        return cls(length, cell, growth=max(2 * cell, min(length, _MAX_SIEVED_PIXELS)))


def sieve(
    classes: NDArray[np.uint8], min_pixels: float, origin: tuple[int, int] = (0, 0)
) -> NDArray[np.uint8]:
    """Give the pixels of each region under `min_pixels` to the nearest larger regions.

    Args:
        classes: Class indices, with `IGNORE_INDEX` at nodata, (H, W). It is not changed.
        min_pixels: The minimum mapping unit. A smaller region stays if only nodata surrounds it.
        origin: The x and y in the scene of the first pixel, by which the cells are aligned.
    """
    reach = _Reach.of(min_pixels)
    if not reach.length:
        return classes
    count, regions = label_regions(classes)
    starts, lengths = row_runs(classes)
    areas = np.bincount(regions.ravel()[starts], lengths, count + 1)
    boxes = bounding_boxes(regions, (starts, lengths), count)
    box_lengths = (boxes[:, 2:] - boxes[:, :2]).max(axis=1)
    is_sieved = (areas < min_pixels) & (box_lengths <= reach.length)
    is_sieved[0] = False
    if not is_sieved.any():
        return classes

    # Region growing needs labels above 0, and a border that it does not fill.
    labels = np.pad(np.where(classes == IGNORE_INDEX, 0, classes.astype(np.int32) + 1), 1)
    flat = labels.ravel()
    pixels = np.flatnonzero(np.pad(is_sieved[regions], 1))
    y, x = np.divmod(pixels, labels.shape[1])
    column = (x - 1 + origin[0] % reach.cell) // reach.cell
    row = (y - 1 + origin[1] % reach.cell) // reach.cell
    cell = row * (column.max() + 1) + column
    majority = _most_frequent(flat[pixels], cell)
    is_speckle = np.bincount(cell)[cell] == reach.cell**2
    flat[pixels[is_speckle]] = majority[is_speckle]
    grow_regions(labels, pixels[~is_speckle], reach.growth)
    # Nodata can keep every larger region away.
    flat[pixels] = np.where(flat[pixels] > 0, flat[pixels], majority)
    labels = labels[1:-1, 1:-1]
    return np.where(labels > 0, labels - 1, classes).astype(np.uint8)


def sieve_halo(min_pixels: float) -> int:
    """Return the halo in pixels that `sieve` needs to give the same result as on a whole scene."""
    return sum(_Reach.of(min_pixels))


def label_regions(
    classes: NDArray[np.uint8], background: int | None = None
) -> tuple[int, NDArray[np.int32]]:
    """Return the number of 4-connected regions of all classes, and their label image.

    Nodata and the `background` class get the label 0.
    """
    count = 0
    regions = np.zeros(classes.shape, np.int32)
    run_starts, _ = row_runs(classes)
    for class_index in np.unique(classes.ravel()[run_starts]):
        if class_index in (IGNORE_INDEX, background):
            continue
        mask = classes == class_index
        class_count, labels = label_components(mask)
        np.add(labels, count, out=regions, where=mask)
        count += class_count
    return count, regions


class HaloBuffer:
    """Turns windows that arrive row by row into windows with a halo on every side.

    The pixels right of a window and below it have not arrived yet. So each window that comes out
    lies `halo` pixels up and left of the one that went in, and extends to the scene's edge if
    that one does. Only strips of twice the halo are kept between calls.

    Args:
        scene: The window of the whole scene.
        halo: The width of the halo in pixels, at least 1.
        bands: The number of bands of the pixels.
    """

    def __init__(self, scene: Window, halo: int, bands: int) -> None:
        self._scene = scene
        self._halo = halo
        self._above = np.full((bands, 2 * halo, scene.width), IGNORE_INDEX, np.uint8)
        self._beside = np.empty(0, np.uint8)

    def add(self, window: Window, pixels: NDArray[np.uint8]) -> tuple[Window, NDArray[np.uint8]]:
        """Take the next window's pixels, (bands, H, W).

        Returns:
            A window, which may be empty, and the pixels of it and its halo. Those beyond the
            scene's edge are `IGNORE_INDEX`.
        """
        halo = self._halo
        strip = 2 * halo
        extent = Window.between(
            left=window.left - strip,
            top=window.top - strip,
            right=window.right + (halo if window.right == self._scene.right else 0),
            bottom=window.bottom + (halo if window.bottom == self._scene.bottom else 0),
        )
        canvas = np.full((len(pixels), *extent.shape), IGNORE_INDEX, np.uint8)
        rows, columns = window.slices_in(extent)
        if window.left > 0:
            canvas[:, :, :strip] = self._beside
        canvas[:, :strip, columns] = self._above[:, :, window.left : window.right]
        canvas[:, rows, columns] = pixels

        self._above[:, :, window.left : window.right] = canvas[:, -strip:, columns]
        self._beside = canvas[:, :, -strip:].copy()
        core = extent.pad(-halo).intersection(self._scene)
        return core, canvas[:, *core.pad(halo).slices_in(extent)]


def _most_frequent(values: NDArray[np.int32], group: Ints) -> NDArray[np.int32]:
    """Return for each item the most frequent value in its group, and the lowest of any that tie."""
    best_value = np.zeros(group.max() + 1, np.int32)
    best_count = np.zeros(len(best_value), np.intp)
    for value in np.flatnonzero(np.bincount(values)):
        count = np.bincount(group[values == value], minlength=len(best_value))
        best_value[count > best_count] = value
        np.maximum(best_count, count, out=best_count)
    return best_value[group]
