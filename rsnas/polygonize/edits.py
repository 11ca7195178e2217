"""The pixels that polygonization gives another class, so that the mask can follow the polygons."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import shapely
from numpy.typing import NDArray

from rsnas.imagery.grid import Window
from rsnas.polygonize.ragged import Ints, concat_ranges, to_list_ids
from rsnas.vector.features import Columns


@dataclass(frozen=True)
class Edits(Columns):
    """Pixels of a grid, each with its new class. Of two rows for one pixel, the later counts."""

    x: NDArray[np.int32]
    y: NDArray[np.int32]
    class_index: NDArray[np.uint8]

    @classmethod
    def of(cls, pixels: Ints, class_index: int | NDArray[np.uint8]) -> Self:
        """Make edits from the x and y of pixels, (N, 2), and one class for all or one for each."""
        x, y = pixels.astype(np.int32).T
        return cls(x, y, np.full(len(pixels), class_index, np.uint8))

    @cached_property
    def box(self) -> Window:
        """The bounding box of the pixels, of which there must be at least one."""
        return Window.between(
            left=int(self.x.min()),
            top=int(self.y.min()),
            right=int(self.x.max()) + 1,
            bottom=int(self.y.max()) + 1,
        )

    def within(self, window: Window) -> Self:
        """Return the edits that lie in a window."""
        in_columns = (self.x >= window.left) & (self.x < window.right)
        return self[in_columns & (self.y >= window.top) & (self.y < window.bottom)]


# Is called with edits in the order in which they apply.
EditSink = Callable[[Edits], None]


def ignore_edits(edits: Edits) -> None:
    """Take edits where there is no mask to change."""


def box_pixels(boxes: Ints) -> Ints:
    """Return the x and y of every pixel of some boxes, box by box and row by row, (N, 2).

    Args:
        boxes: The left, top, width and height of each box, (boxes, 4).
    """
    left, top, width, height = boxes.T
    sizes = width * height
    box = to_list_ids(sizes)
    y, x = np.divmod(concat_ranges(np.zeros_like(sizes), sizes), width[box])
    return np.column_stack([x + left[box], y + top[box]])


def pixels_inside(polygons: NDArray[np.object_]) -> Ints:
    """Return the x and y of the pixels within polygons that follow pixel edges, (N, 2)."""
    boxes = shapely.bounds(polygons).astype(np.intp)
    boxes[:, 2:] -= boxes[:, :2]
    pixels = box_pixels(boxes)
    shapely.prepare(polygons)
    return pixels[shapely.contains_xy(np.repeat(polygons, boxes[:, 2] * boxes[:, 3]), pixels + 0.5)]
