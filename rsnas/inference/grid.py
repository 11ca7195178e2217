"""Grid classification: divide a scene into square cells, and give each cell a class.

The cells are read and classified in blocks, so memory does not grow with the scene.
"""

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

# The usual side of a block of cells, in the scene's pixels.
BLOCK_PIXELS = 1024

_MAX_BLOCK_CELLS = 64
# A cell with fewer valid pixels than this is nodata.
_MIN_VALID_FRACTION = 0.5


class CellGrid:
    """Cells that cover a scene, starting from its top left corner.

    Args:
        scene_grid: The scene's grid.
        width: The width of a cell in the scene's pixels, which need not be an integer.
        height: Its height.

    Attributes:
        grid: A grid with one pixel for each cell.
        cell_size: The width and height of a cell, in the scene's pixels.
        scene_size: The width and height of the scene, in cells.
    """

    def __init__(self, scene_grid: Grid, width: float, height: float) -> None:
        # Less than half a pixel at the far edge makes no cell.
        columns = math.ceil((scene_grid.width - 0.5) / width)
        rows = math.ceil((scene_grid.height - 0.5) / height)
        transform = scene_grid.transform @ Affine.scale(width, height)
        self.grid = Grid(columns, rows, transform, crs=scene_grid.crs)
        self.cell_size = (width, height)
        self.scene_size = (scene_grid.width / width, scene_grid.height / height)

    def blocks(self) -> list[Window]:
        """Return square blocks of cells, row by row, of about `BLOCK_PIXELS` a side."""
        cells_per_side = int(BLOCK_PIXELS / max(self.cell_size))
        return list(self.grid.window.blocks(min(max(cells_per_side, 1), _MAX_BLOCK_CELLS)))

    def to_pixels(self, cells: Window) -> Window:
        """Return a window of cells in the scene's pixels. It may reach beyond the scene."""
        width, height = self.cell_size
        return Window.between(
            left=_round_half_up(cells.left * width),
            top=_round_half_up(cells.top * height),
            right=_round_half_up(cells.right * width),
            bottom=_round_half_up(cells.bottom * height),
        )


class BlockPrediction(NamedTuple):
    """The prediction for a block of cells. Each array has one element for each cell.

    Attributes:
        cells: The block, on the grid of cells.
        classes: The class indices, with `IGNORE_INDEX` where a cell is mostly nodata.
        confidence: The probability of that class, times 255.
        pixel_counts: The number of the scene's pixels in the cell.
    """

    cells: Window
    classes: NDArray[np.uint8]
    confidence: NDArray[np.uint8]
    pixel_counts: NDArray[np.int64]


def classify_block(
    classifier: Classifier, scene: Scene, grid: CellGrid, cells: Window
) -> BlockPrediction:
    """Classify a block of cells of a scene that already has the model's bands and value range."""
    classes = np.full(cells.shape, IGNORE_INDEX, np.uint8)
    confidence = np.zeros(cells.shape, np.uint8)
    pixel_counts = np.zeros(cells.shape, np.int64)
    # A cell that is a block by itself may be too large to hold in memory.
    if cells.shape != (1, 1):
        scene = _CachedWindow(scene, grid.to_pixels(cells).intersection(scene.grid.window))

    def read_chips() -> Iterator[tuple[tuple[int, int], Patch]]:
        for cell in cells.blocks(1):
            index = (cell.top - cells.top, cell.left - cells.left)
            window = grid.to_pixels(cell)
            pixel_counts[index] = math.prod(window.intersection(scene.grid.window).shape)
            chip = _read_chip(classifier, scene, window)
            if chip is not None:
                yield index, chip

    for batch in in_batches(read_chips(), classifier.batch_size):
        batch_probs = classifier.classify([chip for _, chip in batch])
        for (index, _), probs in zip(batch, batch_probs, strict=True):
            if np.isfinite(probs).all():
                classes[index] = probs.argmax()
                confidence[index] = round(255 * min(float(probs.max()), 1))
    return BlockPrediction(cells, classes, confidence, pixel_counts=pixel_counts)


def _read_chip(classifier: Classifier, scene: Scene, window: Window) -> Patch | None:
    """Return a cell resized to the classifier's input, or None if it is mostly nodata."""
    size = classifier.input_size
    inside = window.intersection(scene.grid.window)
    if not inside.width or not inside.height:
        return None
    height = max(round(size * inside.height / window.height), 1)
    width = max(round(size * inside.width / window.width), 1)
    values = classifier.card.imagery.values
    pixels, valid = read_resized(scene, inside, values, height=height, width=width)
    if valid.mean() < _MIN_VALID_FRACTION:
        return None
    if inside == window:
        return Patch(pixels, valid)
    # A cell that the scene's edge cuts is padded by reflection, so that the net sees only real
    # imagery, at the right scale.
    padding = [(0, size - height), (0, size - width)]
    return Patch(
        np.pad(pixels, [(0, 0), *padding], mode="symmetric"),
        np.pad(valid, padding, mode="symmetric"),
    )


def _round_half_up(value: float) -> int:
    return math.floor(value + 0.5)


class _CachedWindow(SceneView):
    """One window of a scene, read once for all its cells."""

    def __init__(self, source: Scene, window: Window) -> None:
        super().__init__(source)
        self._window = window
        self._patch = source.read(window)

    def read(self, window: Window) -> Patch:
        rows, columns = window.slices_in(self._window)
        return Patch(self._patch.pixels[:, rows, columns], self._patch.valid[rows, columns])
