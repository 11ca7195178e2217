"""Shelf packing: many components side by side in one image, for numpy to process all at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rsnas.imagery.grid import Window
from rsnas.polygonize.components import Component
from rsnas.polygonize.ragged import Ints

# The width in pixels of the image that a batch is packed into.
_SHELF_WIDTH = 1024
# A batch of about this many pixels stays in the CPU's cache, yet gives each numpy call enough work.
_BATCH_PIXELS = 1_000_000


@dataclass(frozen=True)
class PackedImage:
    """Components side by side in one image, each in a cell with a border of one pixel.

    Attributes:
        building: The building probability times 255.
        outline: The outline probability times 255, or the instance IDs, if there are any.
        cells: The x and y of the top left of each component's cell, (components, 2).
        shifts: What to add to a pixel of each cell to get that of the scene, (components, 2).
    """

    building: NDArray[np.uint8]
    outline: NDArray[Any] | None
    cells: Ints
    shifts: Ints

    def component_at(self, pixels: Ints) -> Ints:
        """Return the component whose cell holds each x and y: find the shelf, and then the cell."""
        shelf_tops = np.unique(self.cells[:, 1])
        shelf_top = shelf_tops[np.searchsorted(shelf_tops, pixels[:, 1], "right") - 1]
        cell_keys = (self.cells[:, 1] << 32) + self.cells[:, 0]
        pixel_keys = (shelf_top << 32) + pixels[:, 0]
        order = np.argsort(cell_keys)
        return order[np.searchsorted(cell_keys[order], pixel_keys, "right") - 1]

    def to_scene(self, flat_indices: Ints) -> Ints:
        """Return the x and y in the scene of some pixels of the image, (N, 2)."""
        y, x = np.divmod(flat_indices, self.building.shape[1])
        pixels = np.column_stack([x, y])
        return pixels + self.shifts[self.component_at(pixels)]


def split_into_batches(components: Sequence[Component]) -> list[list[Component]]:
    """Split components into batches of like size, in each of which they have like heights.

    A very long component gets a batch of its own, or the packed image would be huge.
    """
    long = [[c] for c in components if max(c.box.shape) >= _SHELF_WIDTH]
    short = [c for c in components if max(c.box.shape) < _SHELF_WIDTH]
    short.sort(key=lambda component: -component.box.height)
    ends = np.cumsum([component.box_pixels for component in short])
    total = int(ends.max(initial=1))
    batch_of = (ends - 1) * max(round(total / _BATCH_PIXELS), 1) // total
    cuts = [*np.flatnonzero(np.diff(batch_of, prepend=-1)).tolist(), len(short)]
    return [*long, *(short[start:end] for start, end in pairwise(cuts))]


def pack_components(components: Sequence[Component]) -> PackedImage:
    """Copy the probabilities of some components into one image."""
    boxes = [component.box.pad(1) for component in components]
    cells, shape = _shelf_pack(boxes)
    shifts = np.array([(box.left, box.top) for box in boxes]) - cells
    building = np.zeros(shape, np.uint8)
    first_outline = components[0].parts[0].outline
    outline = None if first_outline is None else np.zeros(shape, first_outline.dtype)
    for component, (left, top) in zip(components, shifts.tolist(), strict=True):
        image_in_scene = Window(left, top, width=shape[1], height=shape[0])
        for part in component.parts:
            slices = part.box.slices_in(image_in_scene)
            building[slices] |= part.building
            if outline is not None and part.outline is not None:
                outline[slices] |= part.outline
    return PackedImage(building=building, outline=outline, cells=cells, shifts=shifts)


def _shelf_pack(boxes: Sequence[Window]) -> tuple[Ints, tuple[int, int]]:
    """Lay boxes out in rows, tallest first. Return each one's x and y, and the whole's shape."""
    widths = [box.width for box in boxes]
    width = max(min(_SHELF_WIDTH, sum(widths)), max(widths))
    cells = np.empty((len(boxes), 2), np.intp)
    x = width  # The first box starts a shelf.
    top, bottom = 0, 0
    for index in sorted(range(len(boxes)), key=lambda index: -boxes[index].height):
        box = boxes[index]
        if x + box.width > width:
            x = 0
            top = bottom
            bottom += box.height
        cells[index] = x, top
        x += box.width
    return cells, (bottom, width)
