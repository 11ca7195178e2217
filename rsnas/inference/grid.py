"""Divide a scene into square cells of ground, and classify them block by block."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from affine import Affine
from numpy.typing import NDArray

from rsnas.card import IGNORE_INDEX
from rsnas.imagery.chips import read_resized
from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.scene import Patch, Scene, SceneView
from rsnas.inference.classifier import Classifier
from rsnas.utils.threads import in_batches

BLOCK_PIXELS = 1024
_MAX_BLOCK_CELLS = 64
_MIN_IMAGERY_SHARE = 0.5


class CellGrid:
    """Cells of `width` by `height` pixels, which need not be whole, from the scene's corner."""

    def __init__(self, native: Grid, width: float, height: float) -> None:
        self._native, self.sides = native, (width, height)
        # Less than half a pixel at the far edge makes no cell.
        columns = math.ceil((native.width - 0.5) / width)
        rows = math.ceil((native.height - 0.5) / height)
        self.grid = Grid(columns, rows, native.transform @ Affine.scale(width, height), native.crs)
        self.extent = (native.width / width, native.height / height)  # of the scene, in cells

    def blocks(self) -> list[Window]:
        side = min(max(int(BLOCK_PIXELS / max(self.sides)), 1), _MAX_BLOCK_CELLS)
        return list(self.grid.window.blocks(side))

    def pixels_of(self, cells: Window) -> Window:
        """The last cells of each row and column may reach beyond the scene."""
        edges = (cells.left, cells.top, cells.right, cells.bottom)
        return Window.between(
            *(
                math.floor(edge * side + 0.5)
                for edge, side in zip(edges, self.sides * 2, strict=True)
            )
        )


class Block(NamedTuple):
    cells: Window
    classes: NDArray[np.uint8]  # IGNORED where a cell is mostly nodata
    confidence: NDArray[np.uint8]  # times 255
    pixels: NDArray[np.int64]  # of the scene, in each cell


def classify_block(model: Classifier, scene: Scene, grid: CellGrid, cells: Window) -> Block:
    """`scene` has the model's bands and values."""
    classes = np.full(cells.shape, IGNORE_INDEX, np.uint8)
    confidence, pixels = np.zeros(cells.shape, np.uint8), np.zeros(cells.shape, np.int64)
    if cells.shape != (1, 1):
        scene = _Held(scene, grid.pixels_of(cells).intersection(scene.grid.window))

    def squares() -> Iterator[tuple[tuple[int, int], Patch]]:
        for cell in cells.blocks(1):
            place, window = (cell.top - cells.top, cell.left - cells.left), grid.pixels_of(cell)
            pixels[place] = math.prod(window.intersection(scene.grid.window).shape)
            if square := _square(model, scene, window):
                yield place, square

    for batch in in_batches(squares(), model.batch_size):
        answers = model.classify([square for _, square in batch])
        for (place, _), probs in zip(batch, answers, strict=True):
            if np.isfinite(probs).all():
                classes[place] = probs.argmax()
                confidence[place] = round(255 * min(float(probs.max()), 1))
    return Block(cells, classes, confidence, pixels)


def _square(model: Classifier, scene: Scene, window: Window) -> Patch | None:
    inside, size = window.intersection(scene.grid.window), model.input_size
    if not (inside.width and inside.height):
        return None
    shape = [
        max(round(size * own / full), 1)
        for own, full in zip(inside.shape, window.shape, strict=True)
    ]
    pixels, valid = read_resized(scene, inside, model.card.imagery.values, *shape)
    if valid.mean() < _MIN_IMAGERY_SHARE:
        return None
    if inside == window:
        return Patch(pixels, valid)
    # A cell that the scene's edge cuts is mirrored, so the net sees only its ground, to scale.
    margins = [(0, size - side) for side in shape]
    return Patch(
        np.pad(pixels, [(0, 0), *margins], "symmetric"), np.pad(valid, margins, "symmetric")
    )


class _Held(SceneView):
    """One window of a scene, read once for all its cells."""

    def __init__(self, source: Scene, window: Window) -> None:
        super().__init__(source)
        self._window, self._patch = window, source.read(window)

    def read(self, window: Window) -> Patch:
        rows, columns = window.slices_in(self._window)
        return Patch(self._patch.pixels[:, rows, columns], self._patch.valid[rows, columns])
