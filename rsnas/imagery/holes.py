"""Find holes: flat black or white fill inside a scene, which no tag declares as nodata.

Shadows and roofs clip to black and white too, but a lens blurs their edges. Fill is painted over
the imagery, so the first pixel beside it is as unlike it as those further out.

A hole may span many windows. So each flat region is traced once, on a grid of small cells, when a
window first meets it.
"""

import threading
from functools import cached_property
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from rsnas.imagery.grid import Window
from rsnas.imagery.scene import Patch, Read

_CELL_SIZE = 16
_BLOCK_CELLS = 64
# A hole consists of flat squares of this side, within this many cells of one that it fills.
_MIN_WIDTH = 7
_REACH_CELLS = 2
# In cells. Nearest-neighbour resampling gives roofs hard edges, so a white hole must be larger.
_MIN_BLACK_AREA = 4
_MIN_WHITE_AREA = 64
# The edge is measured around this many cells. The pixels next to a hole differ from it by this
# fraction of what those further out do and, in integer imagery, by this many levels.
_EDGE_SAMPLES = 32
_FAR_DISTANCE = 4
_MIN_EDGE_HARDNESS = 0.8
_MIN_EDGE_STEP = 8

_UNKNOWN, _GROUND, _HOLE = range(3)


class Holes:
    """The holes of one `value`, in the scene that `read` gives within `extent`."""

    def __init__(self, read: Read, extent: Window, value: int) -> None:
        self._read = read
        self._extent = extent
        self._value = value
        self._cells = Window(0, 0, extent.width // _CELL_SIZE, extent.height // _CELL_SIZE)
        self._lock = threading.Lock()

    def remove_from(self, patch: Patch, window: Window) -> None:
        """Mark the holes in a window as not valid."""
        # Every square that overlaps the window crosses one of these rows. Most windows end here.
        rows = np.r_[: window.height : _MIN_WIDTH, window.height - 1]
        is_flat = self._is_flat(Patch(patch.pixels[:, rows], patch.valid[rows]))
        crossed = _square_centers(is_flat, height=1).any(axis=1)
        if not crossed.any():
            return
        near = (rows[crossed, None] + np.arange(1 - _MIN_WIDTH, _MIN_WIDTH)).ravel()
        near = np.unique(near.clip(0, window.height - 1))
        for strip in np.split(near, np.flatnonzero(np.diff(near) > 1) + 1):
            first, end = int(strip[0]), int(strip[-1]) + 1
            is_flat = self._is_flat(Patch(patch.pixels[:, first:end], patch.valid[first:end]))
            centers = _square_centers(is_flat)
            outlines, _ = cv2.findContours(centers, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
            for left, top, width, height in map(cv2.boundingRect, outlines):
                box = Window(window.left + left, window.top + first + top, width, height)
                part = box.pad(_MIN_WIDTH).intersection(window)
                if (is_hole := self._mask(part)) is not None:
                    patch.valid[part.slices_in(window)] &= ~is_hole

    def _mask(self, window: Window) -> NDArray[np.bool_] | None:
        """Return which pixels of a window are in a hole; None if none is."""
        around = _to_cells(window).pad(_REACH_CELLS).intersection(self._cells)
        if not (around.width and around.height):
            return None
        is_flat = self._flat_cells(around)
        with self._lock:
            verdicts = self._verdicts[around.slices_in(self._cells)]
            while (seeds := np.argwhere(is_flat & (verdicts == _UNKNOWN))).size:
                row, column = seeds[0].tolist()
                self._judge(Window(around.left + column, around.top + row, 1, 1))
            is_hole = verdicts == _HOLE
        if not is_hole.any():
            return None

        context = window.pad(_MIN_WIDTH).intersection(self._extent)
        flat = self._is_flat(self._read(context)).view(np.uint8)
        # Beyond the scene, OpenCV's default border counts as flat.
        squares = cv2.morphologyEx(flat, cv2.MORPH_OPEN, _square(_MIN_WIDTH)) > 0
        # The margin holds the pixels at the far edges, which fill no cell.
        near = cv2.dilate(np.pad(is_hole, (0, 1)).view(np.uint8), _square(2 * _REACH_CELLS + 1))
        rows = np.arange(window.top, window.bottom) // _CELL_SIZE - around.top
        columns = np.arange(window.left, window.right) // _CELL_SIZE - around.left
        return squares[window.slices_in(context)] & (near > 0)[rows][:, columns]

    @cached_property
    def _verdicts(self) -> NDArray[np.uint8]:
        return np.zeros(self._cells.shape, np.uint8)

    def _is_flat(self, patch: Patch) -> NDArray[np.bool_]:
        is_flat = patch.valid.copy()
        for band in patch.pixels:
            is_flat &= band == self._value
        return is_flat

    def _flat_cells(self, cells: Window) -> NDArray[np.bool_]:
        is_flat = np.zeros(cells.shape, bool)
        for block in cells.blocks(_BLOCK_CELLS):
            flat = self._is_flat(self._read(_to_pixels(block)))
            by_row = flat.reshape(block.height, _CELL_SIZE, -1).all(axis=1)
            is_flat[block.slices_in(cells)] = by_row.reshape(*block.shape, -1).all(axis=2)
        return is_flat

    def _judge(self, seed: Window) -> None:
        """Trace the flat region that holds a cell, and store whether it is a hole."""
        area, region = self._trace(seed)
        min_area = _MIN_WHITE_AREA if self._value else _MIN_BLACK_AREA
        is_hole = region.sum() >= min_area and self._has_hard_edge(area, region)
        self._verdicts[area.slices_in(self._cells)][region] = _HOLE if is_hole else _GROUND

    def _trace(self, seed: Window) -> tuple[Window, NDArray[np.bool_]]:
        """Return a window of cells, and in it the whole flat region that holds the `seed`."""
        bounds = seed
        while True:
            area = bounds.pad(max(*bounds.shape, 2)).intersection(self._cells)
            _, labels = cv2.connectedComponents(self._flat_cells(area).view(np.uint8))
            region = labels == labels[seed.slices_in(area)]
            left, top, width, height = cv2.boundingRect(region.view(np.uint8))
            bounds = Window(area.left + left, area.top + top, width, height)
            with_edge = bounds.pad(1).intersection(self._cells)
            if with_edge.intersection(area) == with_edge:
                return area, region

    def _has_hard_edge(self, area: Window, region: NDArray[np.bool_]) -> bool:
        outer_cells = np.argwhere(region > cv2.erode(region.view(np.uint8), _square(3)))
        near: list[NDArray[Any]] = []
        far: list[NDArray[Any]] = []
        for row, column in outer_cells[:: 1 + len(outer_cells) // _EDGE_SAMPLES].tolist():
            cell = Window(area.left + column, area.top + row, 1, 1)
            patch = self._read(_to_pixels(cell.pad(_REACH_CELLS)).intersection(self._extent))
            steps = np.abs(patch.pixels.astype(np.float32) - self._value).max(axis=0)
            distances = cv2.distanceTransform((~self._is_flat(patch)).view(np.uint8), cv2.DIST_C, 3)
            near.append(steps[patch.valid & (distances == 1)])
            far.append(steps[patch.valid & (distances == _FAR_DISTANCE)])
        if not any(map(len, far)) or not any(map(len, near)):
            return False
        near_step, far_step = (np.median(np.concatenate(steps)) for steps in (near, far))
        min_step = 0 if patch.pixels.dtype.kind == "f" else _MIN_EDGE_STEP
        return bool(near_step >= max(_MIN_EDGE_HARDNESS * far_step, min_step))


def _square_centers(is_flat: NDArray[np.bool_], height: int = _MIN_WIDTH) -> NDArray[np.uint8]:
    """Return the centres of the flat squares that may overlap a window, which gains a margin."""
    margins = (height // 2,) * 2 + (_MIN_WIDTH // 2,) * 2
    padded = cv2.copyMakeBorder(is_flat.view(np.uint8), *margins, cv2.BORDER_CONSTANT, value=[1])
    return np.asarray(cv2.erode(padded, _square(_MIN_WIDTH)[:height]), np.uint8)


def _square(side: int) -> NDArray[np.uint8]:
    return np.ones((side, side), np.uint8)


def _to_pixels(cells: Window) -> Window:
    return Window(*(_CELL_SIZE * value for value in cells))


def _to_cells(window: Window) -> Window:
    """Return the cells that a window of pixels touches."""
    left, top = window.left // _CELL_SIZE, window.top // _CELL_SIZE
    return Window.between(
        left, top, -(-window.right // _CELL_SIZE), -(-window.bottom // _CELL_SIZE)
    )
