"""Read what fine-tuning needs of whole scenes: their labelled ground, and a sample of the rest.

Labelled ground is divided into square *cells*. Each is read as a tile with a margin of context.
All coordinates are those of the model grid, so the net learns from what `rsnas segment` gives it.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import shapely
from numpy.random import Generator

from rsnas.card import IGNORE_INDEX
from rsnas.datasets.corrections import Corrections
from rsnas.datasets.segmentation import Example
from rsnas.datasets.user_labels import SceneLabels, UserLabels
from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.raster import limit_gdal_cache
from rsnas.imagery.scene import Scene
from rsnas.imagery.views import window_around
from rsnas.records import Progress
from rsnas.training.data.cache import CachedExample, convert_example, move_to_cache
from rsnas.utils.paths import Source

CELL_SIZE = 128
MARGIN = 64
# More labelled ground than this is a dataset, and is sampled.
MAX_CELLS = 400

_SCAN_SIZE = 16 * CELL_SIZE
_UNLABELLED_TILE_SIZE = 4 * CELL_SIZE
_MIN_VALID_FRACTION = 0.1

Item = TypeVar("Item")


class ModelInput(NamedTuple):
    """An open scene: its name, its own grid, and the scene as it is preprocessed for a model."""

    source: Source
    native: Grid
    scene: Scene


class Cell(NamedTuple):
    """A square of labelled ground.

    Attributes:
        source: Its scene.
        grid: The scene's model grid.
        window: The cell on that grid, without the margin. It may reach beyond the grid.
        corrections: The scene's corrections.
        is_estimated: Whether only the hull of some polygons says that it is fully labelled.
    """

    source: Source
    grid: Grid
    window: Window
    corrections: Corrections
    is_estimated: bool


class SceneTiles(NamedTuple):
    """The tiles of all scenes.

    Attributes:
        cells: The labelled cells, or a sample of `MAX_CELLS` of them.
        labelled: The tile of each. Its target holds the labels, but not yet the corrections.
        unlabelled: Tiles of the other ground, in which labelled cells count as nodata.
        labelled_scenes: The number of scenes with a labelled cell.
        is_sampled: Whether labelled cells were left out.
    """

    cells: list[Cell]
    labelled: list[CachedExample]
    unlabelled: list[CachedExample]
    labelled_scenes: int
    is_sampled: bool


def read_scene_tiles(
    inputs: Iterable[ModelInput],
    labels: UserLabels,
    scratch: Path,
    *,
    unlabelled_count: int,
    seed: int,
    progress: Progress,
) -> SceneTiles:
    """Read and cache the tiles, with at most `unlabelled_count` spread evenly over the scenes."""
    rng = np.random.default_rng(seed)
    cells: list[Cell | None] = []  # None for an unlabelled tile
    cell_counts: list[int] = []

    def read_all() -> Iterator[CachedExample]:
        for done, (source, native, scene) in enumerate(inputs):
            progress(f"reading {source.name}", done / labels.scene_count)
            due = unlabelled_count * (done + 1) // labels.scene_count
            quota = min(due - cells.count(None), -(-unlabelled_count // labels.scene_count) * 2)
            with (
                labels.align(source, native, scene.grid) as aligned,
                limit_gdal_cache(scene, _SCAN_SIZE),
            ):
                windows = _labelled_cells(scene.grid, aligned)
                cell_counts.append(len(windows))
                for window in _sample(windows, MAX_CELLS, rng):
                    if example := _read_labelled(scene, aligned, window):
                        is_estimated = aligned.is_estimated(window)
                        cells.append(
                            Cell(
                                source,
                                scene.grid,
                                window,
                                aligned.corrections,
                                is_estimated=is_estimated,
                            )
                        )
                        yield convert_example(example, labels.kind)
                for example in islice(_read_unlabelled(scene, set(windows), rng), quota):
                    cells.append(None)
                    yield convert_example(example, labels.kind)

    examples = move_to_cache(read_all(), scratch)
    labels.require_all_used()
    pairs = list(zip(cells, examples, strict=True))
    labelled = _sample([(cell, example) for cell, example in pairs if cell], MAX_CELLS, rng)
    return SceneTiles(
        cells=[cell for cell, _ in labelled],
        labelled=[example for _, example in labelled],
        unlabelled=[example for cell, example in pairs if cell is None],
        labelled_scenes=int(np.count_nonzero(cell_counts)),
        is_sampled=sum(cell_counts) > MAX_CELLS,
    )


def _labelled_cells(grid: Grid, labels: SceneLabels) -> list[Window]:
    """Return the cells with a label or a correction, row by row."""
    cells = set()
    for block in filter(labels.may_label, grid.window.blocks(_SCAN_SIZE)):
        is_labelled = labels.read(block).classes != IGNORE_INDEX
        cells |= {cell for cell in _cells_over(block) if is_labelled[cell.slices_in(block)].any()}
    for area in labels.corrections.areas:
        nearby = _cells_over(window_around(area).intersection(grid.window))
        cells |= {cell for cell in nearby if shapely.intersects(area, cell.box())}
    return sorted(cells, key=lambda cell: (cell.top, cell.left))


def _cells_over(window: Window) -> Iterator[Window]:
    for top in range(window.top - window.top % CELL_SIZE, window.bottom, CELL_SIZE):
        for left in range(window.left - window.left % CELL_SIZE, window.right, CELL_SIZE):
            yield Window(left, top, CELL_SIZE, CELL_SIZE)


def _read_labelled(scene: Scene, labels: SceneLabels, cell: Window) -> Example | None:
    window = cell.pad(MARGIN)
    patch = scene.read_padded(window)
    if not patch.valid[cell.slices_in(window)].any():
        return None
    return Example(patch, *labels.read(window))


def _read_unlabelled(scene: Scene, labelled: set[Window], rng: Generator) -> Iterator[Example]:
    """Yield tiles in random order, without those that have hardly any unlabelled imagery."""
    windows = list(scene.grid.window.blocks(_UNLABELLED_TILE_SIZE))
    for index in rng.permutation(len(windows)):
        window = windows[index]
        cells = set(_cells_over(window))
        if cells <= labelled or min(window.shape) < MARGIN:
            continue
        patch = scene.read(window)
        for cell in cells & labelled:
            patch.valid[cell.slices_in(window)] = False
        if patch.valid.mean() >= _MIN_VALID_FRACTION:
            no_labels = np.full(window.shape, IGNORE_INDEX, np.uint8)
            yield Example(patch, no_labels, instances=np.zeros(window.shape, np.uint8))


def _sample(items: Sequence[Item], count: int, rng: Generator) -> list[Item]:
    """Return at most `count` random items, in their order."""
    return [items[index] for index in np.sort(rng.permutation(len(items))[:count])]
