"""Correct a raster's validity mask where its tags are missing or say too much.

Fill that no tag declares becomes nodata, and ground that merely has the nodata value does not.
Every rule gives a pixel the same answer in any window.
"""

import threading
from functools import cached_property
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from rasterio.enums import Compression

from rsnas.imagery.collar import Collar, find_collars
from rsnas.imagery.coverage import find_coverage
from rsnas.imagery.grid import Window
from rsnas.imagery.holes import Holes
from rsnas.imagery.raster import RasterScene
from rsnas.imagery.scene import Patch, read_sample
from rsnas.imagery.views import area_mask, window_around
from rsnas.utils.paths import Source

# The customary fill of signed and floating-point rasters, which no sensor measures.
_FILL_VALUES = (-999, -9999, -99999, -32767, -32768)
_MIN_HUGE_FILL = 1e30
_UINT16_FILL = 65535
# A region of the nodata value may be ground if it is at most this many pixels across. It is ground
# if it is thin, or if the pixels around it nearly have that value too, as in a deep shadow.
_MAX_CLIPPED_SIDE = 128
_MIN_HOLE_WIDTH = 9
_MAX_RIM_DIFFERENCE = 64


class CleanRaster(RasterScene):
    """A raster without collar, holes and fill, and with the shadows that its nodata hides."""

    def __init__(self, path: Source) -> None:
        self._collar_lock = threading.Lock()
        super().__init__(path)
        self._coverage = find_coverage(self.dataset)
        # The maker of a mask knew more than the pixels tell, as did `rsnas tile` from the scene.
        self._is_trusted = self._has_mask or self.has_known_values
        colors = (0, 255) if self.dtype == np.uint8 else (0,)
        self._holes = [Holes(self._read_with_holes, self.grid.window, color) for color in colors]

    @property
    def extent(self) -> Window:
        """The bounds of what the file stores."""
        return self.grid.window if self._coverage is None else window_around(self._coverage)

    def read(self, window: Window) -> Patch:
        """Read a window, with the corrected mask."""
        if not self._is_stored(window):
            return self.blank(window)
        if self._is_trusted:
            return self._read_stored(window)
        patch = self._read_with_holes(window)
        for holes in self._holes:
            holes.remove_from(patch, window)
        return patch

    def _is_stored(self, window: Window) -> bool:
        return self._coverage is None or self._coverage.intersects(window.box())

    def _read_stored(self, window: Window) -> Patch:
        """Read a window, with nodata where the file stores nothing."""
        if not self._is_stored(window):
            return self.blank(window)
        pixels, valid = super().read(window)
        if self._coverage is not None:
            valid &= area_mask(self._coverage, window)
        return Patch(pixels, valid)

    def _read_with_holes(self, window: Window) -> Patch:
        pixels, valid = self._read_stored(window)
        if self._can_clip_to_nodata and not valid.all():
            valid |= self._clipped_ground(window, valid)
        if self.dtype != np.uint8:
            is_fill = self._is_fill(pixels)
            if is_fill.any():
                pixels[:, is_fill] = 0
                valid &= ~is_fill
        with self._collar_lock:
            collars = self._collars
        inside = window.intersection(self.extent)
        part = inside.slices_in(window)
        for collar in collars if min(inside.shape) else []:
            stored = Patch(pixels[:, *part], valid[part])
            collar.remove_from(stored, inside.relative_to(self.extent))
        return Patch(pixels, valid)

    @cached_property
    def _collars(self) -> list[Collar]:
        is_lossy = self.dataset.compression in (Compression.jpeg, Compression.webp)
        extent = self.extent
        origin = self.grid.window.relative_to(extent)
        return find_collars(
            lambda window: self._read_stored(window.relative_to(origin)),
            extent.relative_to(extent),
            is_lossy=is_lossy,
        )

    @cached_property
    def _can_clip_to_nodata(self) -> bool:
        """Whether the nodata value is black or white, at which shadows and highlights clip."""
        nodata = self.dataset.nodata
        return (self.dtype.kind == "u" and nodata == 0) or (self.dtype == "uint8" and nodata == 255)

    @cached_property
    def _uses_16_bits(self) -> bool:
        """Whether the imagery reaches up to 65535, which is then white and not fill."""
        pixels, valid = read_sample(super().read, self.extent)
        values = pixels[:, valid]
        return bool(((values > _UINT16_FILL // 2) & (values < _UINT16_FILL)).any())

    def _is_fill(self, pixels: NDArray[Any]) -> NDArray[np.bool_]:
        first = pixels[0]
        is_fill = np.zeros(first.shape, bool)
        if first.min(initial=0) < 0:
            is_fill |= np.isin(first, _FILL_VALUES) | (first <= -_MIN_HUGE_FILL)
        if first.max(initial=0).item() >= _UINT16_FILL:
            is_fill |= first >= _MIN_HUGE_FILL
            if not self._uses_16_bits:
                is_fill |= first == _UINT16_FILL
        return is_fill & (pixels == first).all(axis=0) if is_fill.any() else is_fill

    def _clipped_ground(self, window: Window, valid: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Return which pixels of a window are ground, though they have the nodata value."""
        # Most nodata is plainly too large, which shows without a look beyond the window.
        outlines, _ = cv2.findContours(
            (~valid).view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE
        )
        if all(max(cv2.boundingRect(outline)[2:]) > _MAX_CLIPPED_SIDE for outline in outlines):
            return valid
        context = window.pad(_MAX_CLIPPED_SIDE + 1).intersection(self.grid.window)
        is_ground = _find_clipped_ground(super().read(context), self.dataset.nodata)
        return is_ground[window.slices_in(context)]


def _find_clipped_ground(patch: Patch, nodata: float) -> NDArray[np.bool_]:
    """Return the regions of the `nodata` value that are shadows or highlights, and not holes."""
    pixels, valid = patch
    is_nodata = (~valid).view(np.uint8)
    count, labels, stats, _ = cv2.connectedComponentsWithStats(is_nodata)
    labels = np.asarray(labels, np.int32)
    cores = cv2.erode(is_nodata, np.ones((_MIN_HOLE_WIDTH,) * 2, np.uint8)) > 0
    is_wide = np.bincount(labels[cores], minlength=count) > 0
    is_ground = stats[:, [cv2.CC_STAT_WIDTH, cv2.CC_STAT_HEIGHT]].max(axis=1) <= _MAX_CLIPPED_SIDE
    is_ground[0] = False  # the valid pixels
    extent = Window(0, 0, *valid.shape[::-1])
    for label in np.flatnonzero(is_ground & is_wide):
        box = Window(*stats[label, :4]).pad(1)
        if box.intersection(extent) != box:  # at the scene's edge, it is a margin
            is_ground[label] = False
            continue
        rows, columns = box.slices_in(extent)
        region = (labels[rows, columns] == label).view(np.uint8)
        rim = cv2.dilate(region, np.ones((3, 3), np.uint8)) > region
        difference = abs(np.median(pixels[:, rows, columns][:, rim]) - nodata)
        is_ground[label] = difference <= _MAX_RIM_DIFFERENCE
    # An alpha band may hide pixels of other values.
    return is_ground[labels] & (pixels == nodata).all(axis=0)
