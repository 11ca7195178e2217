"""Make the mask show what the polygons do, by applying the polygonizer's edits to it.

Whether a building is dropped is known only once all of it has been predicted, which can be many
windows later. So each window of the mask is held, run-length encoded, until no edit can reach it.
"""

import math
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from rsnas.card import IGNORE_INDEX
from rsnas.imagery.grid import Window
from rsnas.inference.sliding_window import Region
from rsnas.polygonize.edits import Edits
from rsnas.polygonize.labeling import row_runs


class MaskWindow(NamedTuple):
    """One window of class indices on both grids, with `IGNORE_INDEX` for nodata.

    Attributes:
        native: The window on the native grid.
        mask: The classes over `native`, (H, W).
        core: The window on the model grid.
        classes: The classes over `core`, (h, w).
    """

    native: Window
    mask: NDArray[np.uint8]
    core: Window
    classes: NDArray[np.uint8]


class _Runs:
    """The run-length encoding of a window of classes."""

    def __init__(self, window: Window, classes: NDArray[np.uint8]) -> None:
        starts, lengths = row_runs(classes)
        self.window = window
        self._values = classes.ravel()[starts]
        self._lengths = lengths.astype(np.int32)

    def decode(self) -> NDArray[np.uint8]:
        return np.repeat(self._values, self._lengths).reshape(self.window.shape)


class MaskEditor:
    """Holds the windows of a region's mask, and releases them with the edits applied.

    Edits lie on the model grid. If the native grid is another, the native pixels at and around
    each edit take the class of the nearest model pixel, so that no rim of a dropped building stays.
    """

    def __init__(self, region: Region) -> None:
        self._is_resampled = region.native_grid != region.model_grid
        self._to_model = ~region.model_grid.transform @ region.native_grid.transform
        # How many model pixels away an edit still changes the native mask.
        self._reach = math.ceil(max(self._to_model.a, self._to_model.e)) * self._is_resampled
        self._height = region.model_grid.height
        self._held: deque[tuple[_Runs, _Runs]] = deque()
        self._edits: list[Edits] = []

    def hold(self, window: MaskWindow) -> None:
        """Take the next window. The windows must come row by row."""
        mask = _Runs(window.native, window.mask)
        classes = _Runs(window.core, window.classes) if self._is_resampled else mask
        self._held.append((mask, classes))

    def edit(self, edits: Edits) -> None:
        """Take edits for windows that have not been released."""
        if len(edits):
            self._edits.append(edits)

    def release(self, settled_rows: int) -> Iterator[MaskWindow]:
        """Yield the windows that are final if no more edits come for the first `settled_rows`."""
        while self._held:
            mask, classes = self._held[0]
            reached = classes.window.pad(self._reach)
            if min(reached.bottom, self._height) > settled_rows:
                return
            self._held.popleft()
            self._edits = [edits for edits in self._edits if edits.box.bottom > reached.top]
            nearby = [
                edits.within(reached)
                for edits in self._edits
                if min(edits.box.intersection(reached).shape)
            ]
            yield self._apply(mask, classes, nearby)

    def _apply(self, native: _Runs, model: _Runs, nearby: list[Edits]) -> MaskWindow:
        core = model.window
        mask = native.decode()
        classes = model.decode() if self._is_resampled else mask
        if any(map(len, nearby)):
            edits = Edits.concat(nearby)
            own = edits.within(core)
            own = own[classes[own.y - core.top, own.x - core.left] != IGNORE_INDEX]
            classes[own.y - core.top, own.x - core.left] = own.class_index
            if self._is_resampled:
                redrawn = self._to_native(self._around(edits, core, classes), core, native.window)
                np.copyto(mask, redrawn, where=(redrawn != IGNORE_INDEX) & (mask != IGNORE_INDEX))
        return MaskWindow(native.window, mask, core, classes)

    def _around(self, edits: Edits, core: Window, classes: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Return the edited `classes` within reach of an edit, and `IGNORE_INDEX` elsewhere."""
        reached = core.pad(self._reach)
        new_class = np.full(reached.shape, IGNORE_INDEX, np.uint8)
        new_class[edits.y - reached.top, edits.x - reached.left] = edits.class_index
        kernel = np.ones((2 * self._reach + 1,) * 2, np.uint8)
        spread = np.asarray(cv2.erode(new_class, kernel), np.uint8)[core.slices_in(reached)]
        # A native pixel can be valid where the nearest model pixel is nodata.
        np.copyto(spread, classes, where=(spread != IGNORE_INDEX) & (classes != IGNORE_INDEX))
        return spread

    def _to_native(
        self, classes: NDArray[np.uint8], core: Window, native: Window
    ) -> NDArray[np.uint8]:
        """Resample by nearest neighbour."""
        to_model = self._to_model
        x = (np.arange(native.left, native.right) + 0.5) * to_model.a + to_model.c - core.left
        y = (np.arange(native.top, native.bottom) + 0.5) * to_model.e + to_model.f - core.top
        widened = classes.take(x.astype(np.intp), axis=1, mode="clip")
        return widened.take(y.astype(np.intp), axis=0, mode="clip")
