"""Shelf packing: many components side by side in one image, for numpy to process all at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rsnas.polygonize.components import Component
from rsnas.polygonize.ragged import Ints

# The width in pixels of an image that components are packed into.
_SHELF_WIDTH = 1024
# An image of about this many pixels stays in the CPU's cache, yet gives numpy's calls enough work.
_IMAGE_PIXELS = 1_000_000
# What a border of one pixel adds to the left, top, width and height of a box.
_BORDER = (-1, -1, 2, 2)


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


def split_among_images(components: Sequence[Component]) -> list[list[Component]]:
    """Split components into groups of like size, in each of which they have like heights.

    A very long component is a group of its own, or the packed image would be huge.
    """
    long = [[c] for c in components if max(c.box.shape) >= _SHELF_WIDTH]
    short = [c for c in components if max(c.box.shape) < _SHELF_WIDTH]
    short.sort(key=lambda component: -component.box.height)
    ends = np.cumsum([component.box_pixels for component in short])
    total = int(ends.max(initial=1))
    group_of = (ends - 1) * max(round(total / _IMAGE_PIXELS), 1) // total
    cuts = [*np.flatnonzero(np.diff(group_of, prepend=-1)).tolist(), len(short)]
    return [*long, *(short[start:end] for start, end in pairwise(cuts))]


def pack_components(components: Sequence[Component]) -> PackedImage:
    """Copy the probabilities of some components into one image."""
    boxes = np.array([component.box for component in components]) + _BORDER
    cells, shape = _shelf_pack(boxes[:, 2].tolist(), boxes[:, 3].tolist())
    shifts = boxes[:, :2] - cells
    building = np.zeros(shape, np.uint8)
    first_outline = components[0].parts[0].outline
    outline = None if first_outline is None else np.zeros(shape, first_outline.dtype)
    for component, (left, top) in zip(components, shifts.tolist(), strict=True):
        for part in component.parts:
            x, y, width, height = part.box
            slices = slice(y - top, y - top + height), slice(x - left, x - left + width)
            building[slices] |= part.building
            if outline is not None and part.outline is not None:
                outline[slices] |= part.outline
    return PackedImage(building=building, outline=outline, cells=cells, shifts=shifts)


def _shelf_pack(widths: list[int], heights: list[int]) -> tuple[Ints, tuple[int, int]]:
    """Lay boxes out in rows, tallest first. Return each one's x and y, and the whole's shape."""
    width = max(min(_SHELF_WIDTH, sum(widths)), max(widths))
    cells = [(0, 0)] * len(widths)
    x = width  # The first box starts a shelf.
    top, bottom = 0, 0
    for index in sorted(range(len(widths)), key=heights.__getitem__, reverse=True):
        if x + widths[index] > width:
            x = 0
            top = bottom
            bottom += heights[index]
        cells[index] = x, top
        x += widths[index]
    return np.array(cells), (bottom, width)
