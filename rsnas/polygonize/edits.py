"""The pixels that polygonization gives another class, so that the mask can follow the polygons."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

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


def true_pixels(mask: NDArray[Any], box: Window) -> Ints:
    """Return the x and y of the nonzero pixels of an array that covers `box`, (N, 2)."""
    y, x = np.divmod(np.flatnonzero(mask), box.width)
    return np.column_stack([x + box.left, y + box.top])


def pixels_inside(polygons: NDArray[np.object_]) -> Ints:
    """Return the x and y of the pixels within polygons that follow pixel edges, (N, 2)."""
    left, top, right, bottom = shapely.bounds(polygons).astype(np.intp).T
    sizes = (right - left) * (bottom - top)
    owner = to_list_ids(sizes)
    y, x = np.divmod(concat_ranges(np.zeros_like(sizes), sizes), (right - left)[owner])
    pixels = np.column_stack([x + left[owner], y + top[owner]])
    shapely.prepare(polygons)
    return pixels[shapely.contains_xy(polygons[owner], pixels + 0.5)]
