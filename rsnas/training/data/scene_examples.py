"""Turn the tiles of scenes into examples to fine-tune on, and examples to judge the result on.

Only what the user labelled or corrected gets a label. All other ground gets a teacher's
probabilities. A spatial block split holds out some labelled cells, and training sees nodata there.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from rsnas.card import ModelCard
from rsnas.datasets.splits import spatial_block_split, tile_extent
from rsnas.imagery.scene import Patch
from rsnas.records import Notes, Progress
from rsnas.training.checkpoint import pick_check_tiles
from rsnas.training.data.cache import NO_IMAGERY, UNLABELLED, CachedExample, cache_arrays
from rsnas.training.data.partial_labels import (
    WALL_PIXELS,
    ignore_unlabelled_buildings,
    is_building,
    predicted_instances,
)
from rsnas.training.data.scene_tiles import CELL_SIZE, MARGIN, Cell, SceneTiles
from rsnas.utils.morphology import dilate
from rsnas.utils.paths import Source
from rsnas.utils.threads import available_cores, map_ahead

# Returns probabilities times 255, of shape (outputs, height, width).
Predict = Callable[[Patch], NDArray[np.uint8]]
Target = NDArray[np.uint16]

# With fewer buildings and corrections than this, chance would decide which model is the better.
MIN_LABELS = 10
# This fraction of them is held out, or else half of `MIN_LABELS`. Cells are not divided, so either
# side may get fewer, but not under `_MIN_SPLIT_LABELS`.
_HELD_OUT_FRACTION = 0.25
_MIN_SPLIT_LABELS = 3
_CHECK_TILES = 8
# A tile with this fraction of building pixels, or more, is drawn this many times as often as one
# without any.
_DENSE_FRACTION = 0.1
_DENSE_WEIGHT = 5
# The steps from a cell to the nine cells that its tile shows, row by row.
_NEIGHBORS = tuple(product((-CELL_SIZE, 0, CELL_SIZE), repeat=2))
_OWN_CELL = _NEIGHBORS.index((0, 0))


class SceneExamples(NamedTuple):
    """What a model is fine-tuned and judged on.

    Attributes:
        labelled: The training tiles with labels.
        unlabelled: Those without.
        validation: The held-out cells.
        held_out: The number of buildings and corrections in those or, for land cover, of cells.
    """

    labelled: list[CachedExample]
    unlabelled: list[CachedExample]
    validation: list[CachedExample]
    held_out: int

    def check_tiles(self, card: ModelCard) -> list[CachedExample]:
        """Return tiles of one size, with and without labels, to check and calibrate an export."""
        parts = (self.labelled, self.unlabelled)
        sample = [tile for part in parts for tile in part[:: 1 + len(part) // _CHECK_TILES]]
        return pick_check_tiles(sample, card)


class _LabelledTile(NamedTuple):
    """A cell's tile, with its corrections and the teacher's probabilities in `example`.

    Attributes:
        truth: The target to judge a model by.
        owners: For each pixel, the index in `_NEIGHBORS` of the cell that it is held out with.
        objects: The number of buildings and corrections that belong to this cell.
    """

    cell: Cell
    example: CachedExample
    truth: Target
    owners: NDArray[np.uint8]
    objects: int


def make_examples(
    tiles: SceneTiles,
    card: ModelCard,
    *,
    start: Predict,
    teacher: Predict,
    scratch: Path,
    seed: int,
    notes: Notes,
    progress: Progress,
) -> SceneExamples | None:
    """Apply the corrections, hold out some cells, and add the teacher's probabilities.

    Returns:
        The examples, or None if the labels are too few to both learn from and judge by.
    """

    def teach(example: CachedExample) -> NDArray[np.uint8]:
        return teacher(example.patch())

    examples = _with_teacher(tiles.labelled, teach, scratch, progress)
    if card.kind == "buildings":
        examples = _without_false_background(examples, tiles.cells, card, notes)
    labelled = [
        _finish_tile(*pair, card=card, start=start)
        for pair in zip(tiles.cells, examples, strict=True)
    ]
    splits = _split(labelled, card, seed)
    train = [tile for tile, split in zip(labelled, splits, strict=True) if split == "train"]
    val = [tile for tile, split in zip(labelled, splits, strict=True) if split == "val"]
    held_out = sum(tile.objects for tile in val)
    if min(held_out, sum(tile.objects for tile in train)) < _MIN_SPLIT_LABELS:
        return None

    unlabelled = _with_teacher(tiles.unlabelled, teach, scratch, progress)
    unlabelled = sorted(
        (_weighted(example, card) for example in unlabelled), key=lambda e: e.weight
    )
    validation = [_for_validation(tile) for tile in val]
    has_buildings = any(is_building(example.target).any() for example in validation)
    if card.kind == "buildings" and not has_buildings and unlabelled:
        # On false buildings alone, a model that finds nothing at all would be the best.
        densest = unlabelled.pop()
        predicted = predicted_instances(start(densest.patch()), densest, card.thresholds)
        validation.append(densest._replace(target=_with_consensus(densest, predicted, card)))
    hidden = {(tile.cell.source, *tile.cell.window[:2]) for tile in val}
    return SceneExamples(
        [_for_training(tile, hidden) for tile in train], unlabelled, validation, held_out=held_out
    )


def revise_teacher(
    examples: SceneExamples, *, start: Predict, tuned: Predict, scratch: Path, progress: Progress
) -> SceneExamples:
    """Move the teacher's probabilities towards those of a net that was `tuned` on the labels.

    A pixel moves by as much as the labels have driven the net away from the teacher. So where the
    net still disagrees only as its `start` did, the teacher holds.
    """

    def revise(example: CachedExample) -> NDArray[np.uint8]:
        assert example.teacher_probs is not None
        taught = example.teacher_probs.astype(np.float32)
        change = tuned(example.patch()) - taught
        drift = abs(change).max(axis=0) - abs(start(example.patch()) - taught).max(axis=0)
        return np.rint(taught + change * np.maximum(drift, 0) / 255).astype(np.uint8)

    return examples._replace(
        labelled=_with_teacher(examples.labelled, revise, scratch, progress),
        unlabelled=_with_teacher(examples.unlabelled, revise, scratch, progress),
    )


def _with_teacher(
    examples: Sequence[CachedExample],
    teach: Callable[[CachedExample], NDArray[np.uint8]],
    scratch: Path,
    progress: Progress,
) -> list[CachedExample]:
    def predictions() -> Iterator[NDArray[np.uint8]]:
        for done, probs in enumerate(map_ahead(teach, examples, available_cores())):
            progress("computing teacher predictions", done / len(examples))
            yield probs

    pairs = zip(examples, cache_arrays(predictions(), scratch), strict=True)
    return [example._replace(teacher_probs=probs) for example, probs in pairs]


def _without_false_background(
    examples: Sequence[CachedExample], cells: Sequence[Cell], card: ModelCard, notes: Notes
) -> list[CachedExample]:
    """Withdraw doubtful background from the cells whose labelled area is only an estimate."""
    indices = [index for index, cell in enumerate(cells) if cell.is_estimated]
    estimated = [examples[index] for index in indices]
    predictions = [predicted_instances(e.teacher_probs, e, card.thresholds) for e in estimated]
    estimated, is_partial = ignore_unlabelled_buildings(estimated, predictions, reach=0)
    if is_partial:
        notes.warn(
            "most buildings among the --labels have no label, so these were taken as --add; if "
            "that ground is fully labelled, give --labelled-area"
        )
        for example in estimated:
            target = example.target
            target[(target == 0) & ~dilate(is_building(target), WALL_PIXELS)] = UNLABELLED
    changed = dict(zip(indices, estimated, strict=True))
    return [changed.get(index, example) for index, example in enumerate(examples)]


def _finish_tile(
    cell: Cell, example: CachedExample, *, card: ModelCard, start: Predict
) -> _LabelledTile:
    if card.kind == "cover":
        owners = _owners(np.zeros(example.target.shape, np.int32))[0]
        return _LabelledTile(cell, example, example.target, owners=owners, objects=1)
    predicted = predicted_instances(start(example.patch()), example, card.thresholds)
    added, removed, walls = cell.corrections.read(cell.window.pad(MARGIN), predicted)
    target = example.target.copy()
    is_valid = target != NO_IMAGERY
    target[(removed | (walls & (target == UNLABELLED))) & is_valid] = 0
    target = _overlay(target, added, (added > 0) & is_valid)
    example = example._replace(target=target)

    objects = _overlay(target * is_building(target), predicted, removed & (predicted > 0))
    owners, count = _owners(objects.astype(np.int32))
    is_own = owners == _OWN_CELL
    # The labels of a cell that the user only corrected are too sparse to judge by.
    has_background = (is_own & (target == 0) & ~dilate(objects > 0, WALL_PIXELS) & ~removed).any()
    truth = target if has_background else _with_consensus(example, predicted, card)
    return _LabelledTile(cell, example, truth, owners=owners, objects=count)


def _with_consensus(
    example: CachedExample, predicted: NDArray[np.int32], card: ModelCard
) -> Target:
    """Return the target, filled in with the start's prediction where the teacher agrees with it.

    The walls stay unlabelled, since no other model would put them on the very same pixels.
    """
    is_found = predicted > 0
    is_wall = dilate(is_found, WALL_PIXELS) & dilate(~is_found, WALL_PIXELS)
    is_agreed = is_found == (
        predicted_instances(example.teacher_probs, example, card.thresholds) > 0
    )
    return _overlay(
        example.target, predicted, (example.target == UNLABELLED) & is_agreed & ~is_wall
    )


def _owners(objects: NDArray[np.int32]) -> tuple[NDArray[np.uint8], int]:
    """Return each pixel's cell, and the own cell's count. An object goes whole with its centre."""
    steps = ((np.arange(len(objects)) + CELL_SIZE - MARGIN) // CELL_SIZE).astype(np.uint8)
    owners = 3 * steps[:, None] + steps
    ids = np.unique(objects[objects > 0])
    centers = np.reshape(ndimage.center_of_mass(objects > 0, objects, ids), (-1, 2)).astype(int)
    owner_by_id = np.zeros(objects.max() + 1, np.uint8)
    owner_by_id[ids] = owners[tuple(centers.T)]
    grown = np.where(objects > 0, objects, ndimage.grey_dilation(objects, 2 * WALL_PIXELS + 1))
    count = int(np.count_nonzero(owner_by_id[ids] == _OWN_CELL))
    return np.where(grown > 0, owner_by_id[grown], owners), count


def _split(tiles: Sequence[_LabelledTile], card: ModelCard, seed: int) -> list[str | None]:
    total = sum(tile.objects for tile in tiles)
    if total < MIN_LABELS:
        return [None] * len(tiles)
    extents = [tile_extent(cell.grid, cell.window, cell.source) for cell, *_ in tiles]
    counts = np.array([_amounts(tile, len(card.classes)) for tile in tiles])
    fraction = max(_HELD_OUT_FRACTION, MIN_LABELS / 2 / total)
    return spatial_block_split(extents, counts, val_fraction=fraction, seed=seed)


def _amounts(tile: _LabelledTile, class_count: int) -> NDArray[np.intp]:
    """Return what the split balances: the count, and the labelled pixels of each class."""
    target = tile.example.target[tile.owners == _OWN_CELL]
    classes = np.minimum(target[target < UNLABELLED], class_count - 1)  # any ID is a building
    return np.r_[tile.objects, np.bincount(classes, minlength=class_count)]


def _for_training(tile: _LabelledTile, hidden: set[tuple[Source, int, int]]) -> CachedExample:
    source, _, (left, top, *_), *_ = tile.cell
    is_hidden = np.array([(source, left + x, top + y) in hidden for y, x in _NEIGHBORS])
    target = np.where(is_hidden[tile.owners], np.uint16(NO_IMAGERY), tile.example.target)
    pixels = int(np.count_nonzero((tile.owners == _OWN_CELL) & (target != NO_IMAGERY)))
    weight = _DENSE_WEIGHT if tile.objects else 1
    return tile.example._replace(target=target, labelled_pixels=pixels, weight=weight)


def _for_validation(tile: _LabelledTile) -> CachedExample:
    is_kept = (tile.owners == _OWN_CELL) | (tile.truth == NO_IMAGERY)
    return tile.example._replace(target=np.where(is_kept, tile.truth, np.uint16(UNLABELLED)))


def _weighted(example: CachedExample, card: ModelCard) -> CachedExample:
    """Give an unlabelled tile its odds, which are higher where the teacher finds buildings."""
    assert example.teacher_probs is not None
    is_valid = example.target != NO_IMAGERY
    weight = 1.0
    if card.kind == "buildings":
        density = example.teacher_probs[0][is_valid].mean() / 255 / _DENSE_FRACTION
        weight += (_DENSE_WEIGHT - 1) * min(density, 1)
    return example._replace(labelled_pixels=int(is_valid.sum()), weight=weight)


def _overlay(target: Target, ids: NDArray[np.int32], where: NDArray[np.bool_]) -> Target:
    """Copy buildings into a target under new IDs, and background as it is."""
    first_free = int(target[target < UNLABELLED].max(initial=0))
    return np.where(where, (ids + first_free) * (ids > 0), target).astype(np.uint16)
