"""Find a collar: the flat black or white margin of a scene, which no tag declares as nodata.

As in GDAL's `nearblack`, a collar consists of the runs of its colour that lead inwards from the
scene's edges, along rows and columns. So it takes four numbers a line to store, and a white roof
or a black shadow inside the scene is never part of it.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rsnas.imagery.grid import Window
from rsnas.imagery.ground import WHITE_LEVELS
from rsnas.imagery.scene import Patch, Read

_BLOCK_SIZE = 512
# Most runs end at once, so the blocks along the edges are thin.
_FIRST_BLOCK_SIZE = 16
# Where 0 or 255 is reserved for nodata, a collar has the next value.
_COLORS = (0, 1, 254, *WHITE_LEVELS)
# A collar lines a fraction of an edge, within limits in pixels. Less may be a roof or a shadow.
_MIN_EDGE_FRACTION = 0.25
_MIN_EDGE_LIMITS = (32, 256)
# Lossy compression leaves ringing in the blocks where a collar meets the imagery. It shows in the
# pixels that end the runs, which then differ very little from the collar.
_MAX_RINGING_STEP = 4
_RINGING_WIDTH = 16
_RINGING_AMPLITUDE = 32


class Collar(NamedTuple):
    """A collar of one colour.

    Attributes:
        value: Its value, which is the same in every band.
        depths: How many pixels it reaches in from the left, top, right and bottom edge, for each
            row or column.
        has_ringing: Whether lossy compression has blurred its inner edge.
    """

    value: float
    depths: tuple[NDArray[np.int32], ...]
    has_ringing: bool

    def remove_from(self, patch: Patch, window: Window) -> None:
        """Mark the collar in a window as not valid."""
        for is_collar in self._sides(window, margin=0):
            np.copyto(patch.valid, src=False, where=is_collar)
        for is_near in self._sides(window, margin=_RINGING_WIDTH) if self.has_ringing else ():
            is_ringing = _distance(patch.pixels, self.value) <= _RINGING_AMPLITUDE
            np.copyto(patch.valid, src=False, where=is_near & is_ringing)

    def _sides(self, window: Window, margin: int) -> Iterator[NDArray[np.bool_]]:
        """Yield a window's mask of the runs from each edge, if any of them reaches it."""
        width, height = len(self.depths[1]), len(self.depths[0])
        x = np.arange(window.left, window.right, dtype=np.int32)
        y = np.arange(window.top, window.bottom, dtype=np.int32)[:, None]
        from_edges = (x, y, width - 1 - x, height - 1 - y)
        for depths, lines, from_edge in zip(self.depths, (y, x, y, x), from_edges, strict=True):
            reach = depths[lines]
            reach += margin * (reach > 0)
            if reach.max() > from_edge.min():
                yield from_edge < reach


def find_collars(read: Read, extent: Window, *, is_lossy: bool) -> list[Collar]:
    """Return a scene's collars. Unless a corner is black or white, only the corners are read.

    If the scene's compression `is_lossy`, a collar of its nodata value counts too, for its ringing.
    """
    values = set()
    for top, left in product((0, extent.height - 1), (0, extent.width - 1)):
        pixels, valid = read(Window(left, top, 1, 1))
        value = pixels[0].item()
        if (is_lossy or valid.all()) and value in _COLORS and (pixels == value).all():
            values.add(value)
    collars = (_trace(read, extent, value) for value in sorted(values))
    return [collar for collar in collars if collar]


class _Runs:
    """The runs of one colour that lead in from one edge.

    Attributes:
        depths: The length of the run in each line.
        steps: How far the pixel that ends each run is from the colour; 0 if none ends it.
    """

    def __init__(self, lines: int) -> None:
        self.depths = np.zeros(lines, np.int32)
        self.steps = np.zeros(lines, np.float32)

    def reach(self, lines: slice, depth: int) -> NDArray[np.bool_]:
        """Return which of some lines have an unbroken run up to `depth`."""
        return self.depths[lines] == depth

    def extend(self, lines: slice, depth: int, distances: NDArray[Any]) -> None:
        """Follow the runs through a block of shape (lines, pixels), which begins at `depth`."""
        is_open = self.reach(lines, depth)
        if not is_open.any() or not distances.any():
            self.depths[lines] += is_open * distances.shape[1]
            return
        ends = (distances > 0).argmax(axis=1)
        steps = distances[np.arange(len(ends)), ends]
        self.depths[lines] += is_open * np.where(steps > 0, ends, distances.shape[1])
        self.steps[lines][is_open] = steps[is_open]

    def drop_short_stretches(self) -> None:
        """Keep only the runs that start from a long stretch of the edge."""
        min_length = np.clip(_MIN_EDGE_FRACTION * len(self.depths), *_MIN_EDGE_LIMITS)
        changes = np.flatnonzero(np.diff(self.depths > 0, prepend=False, append=False))
        for start, end in changes.reshape(-1, 2):
            if end - start < min_length:
                self.depths[start:end] = 0


def _trace(read: Read, extent: Window, value: float) -> Collar | None:
    def read_from_top_left(block: Window) -> NDArray[Any]:
        return _distance(read(block).pixels, value)

    def read_from_bottom_right(block: Window) -> NDArray[Any]:
        mirrored = block._replace(left=extent.width - block.right, top=extent.height - block.bottom)
        return read_from_top_left(mirrored)[::-1, ::-1]

    left, top = _sweep(read_from_top_left, extent)
    right, bottom = _sweep(read_from_bottom_right, extent)
    steps = np.concatenate([runs.steps[runs.depths > 0] for runs in (left, top, right, bottom)])
    if not steps.size:
        return None
    steps = steps[steps > 0]
    # Floats from 0 to 1 differ little from any colour, but only bytes are compressed in this way.
    has_ringing = bool(steps.size and 1 <= np.median(steps) <= _MAX_RINGING_STEP)
    depths = (left.depths, top.depths, right.depths[::-1], bottom.depths[::-1])
    return Collar(value, depths, has_ringing=has_ringing)


def _sweep(read_distances: Callable[[Window], NDArray[Any]], extent: Window) -> tuple[_Runs, _Runs]:
    """Return the runs from the left and the top edge. Only the blocks that they reach are read."""
    left, top = _Runs(extent.height), _Runs(extent.width)
    row_cuts, column_cuts = (
        sorted({*range(0, side, _BLOCK_SIZE), min(_FIRST_BLOCK_SIZE, side), side})
        for side in extent.shape
    )
    for (y0, y1), (x0, x1) in product(pairwise(row_cuts), pairwise(column_cuts)):
        block = Window.between(x0, y0, x1, y1)
        rows, columns = block.slices_in(extent)
        if left.reach(rows, block.left).any() or top.reach(columns, block.top).any():
            distances = read_distances(block)
            left.extend(rows, block.left, distances)
            top.extend(columns, block.top, distances.T)
    left.drop_short_stretches()
    top.drop_short_stretches()
    return left, top


def _distance(pixels: NDArray[Any], value: float) -> NDArray[Any]:
    """Return each pixel's largest difference from `value` over the bands, the first axis."""
    highest = pixels.max(axis=0, initial=value)
    lowest = pixels.min(axis=0, initial=value)
    if pixels.dtype.kind == "i":  # their difference could overflow
        lowest = lowest.astype(np.float32)
    return np.maximum(highest - value, value - lowest)
