"""Divide a dataset between training and validation.

A dataset's own `train/`, `val/` and `test/` folders come first. Otherwise, tiles and georeferenced
images get a spatial block split, so that no area is in both splits, and other images are held out
by a hash of their names. Both are deterministic.
"""

import hashlib
import logging
import os
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from rsnas.imagery.grid import Grid, Window, lon_lat_transformer
from rsnas.utils.paths import subfolder

# The fraction that is held out of a dataset without a `val/` folder.
HOLD_OUT_FRACTION = 0.1
# The coordinate space of every tile that can be located on the Earth.
LON_LAT = "degrees"

_SPLIT_FOLDER_NAMES = {
    "train": ("train",),
    "val": ("val", "valid", "validation"),
    "test": ("test",),
}
_TILE_SIZES = (512, 256, 128, 64)
# The side of a block, in tiles.
_BLOCK_SIDES = (4, 2, 1)
# With fewer blocks than this, validation would rest on a handful of places.
_MIN_BLOCKS = 24
_RANDOM_DRAWS = 500
# Neighbouring tiles overlap by up to this fraction through rounding alone.
_OVERLAP_TOLERANCE = 1e-4

_log = logging.getLogger(__name__)


class TileExtent(NamedTuple):
    """The area that a tile shows.

    Attributes:
        coordinate_space: What `outline` is measured in. Tiles can overlap only if this is equal.
            It is `LON_LAT` where possible, and the image itself if that has no transform.
        outline: The tile's boundary.
    """

    coordinate_space: Hashable
    outline: shapely.Polygon


def find_split_folders(path: Path, is_split: Callable[[Path], bool]) -> dict[str, Path]:
    """Return the subfolders for "train", "val" and "test" that a dataset has.

    Their names may be in lower, title or upper case, and `val` may be `valid` or `validation`.

    Args:
        path: The dataset.
        is_split: Whether a folder of the right name also has the contents of a split.
    """
    found = {}
    for split, names in _SPLIT_FOLDER_NAMES.items():
        for name in names:
            folder = subfolder(path, name)
            if folder and is_split(folder):
                found[split] = folder
    return found


def hold_out_by_name(images: Sequence[Path]) -> set[Path]:
    """Return the tenth of the images whose stems have the lowest SHA-256 hashes.

    So the choice survives moving a dataset, or converting it to another format. At least one image
    is held out, unless that would leave none to train on.
    """
    count = max(1, round(HOLD_OUT_FRACTION * len(images)))
    count = min(count, len(images) - 1)
    ranked = sorted(images, key=lambda image: hashlib.sha256(os.fsencode(image.stem)).digest())
    return set(ranked[:count])


def choose_tile_size(pixel_count: float) -> int:
    """Return the largest tile size that cuts an area into enough blocks for a spatial split."""
    for size in _TILE_SIZES:
        if pixel_count >= _MIN_BLOCKS * size * size:
            return size
    return _TILE_SIZES[-1]


def tile_extent(grid: Grid, window: Window, image: Hashable) -> TileExtent:
    """Locate a window of an image, in the most widely shared coordinate space that it can have."""
    outline = grid.to_map(window.box())
    if grid.transform.is_identity:
        return TileExtent(image, outline)
    if grid.crs is None or not (grid.crs.is_projected or grid.crs.is_geographic):
        return TileExtent("map units", outline)
    wkt = grid.crs.to_wkt()
    transformer = lon_lat_transformer(wkt)
    if transformer is None:
        return TileExtent(wkt, outline)
    longitudes, latitudes = transformer.transform(*shapely.get_coordinates(outline).T)
    if not np.isfinite(longitudes).all():
        # It is off the Earth, as the corners of a geostationary image are.
        return TileExtent(wkt, outline)
    corners = np.column_stack([np.unwrap(longitudes, period=360), latitudes])
    return TileExtent(LON_LAT, shapely.multipoints(corners).convex_hull)


def spatial_block_split(
    extents: Sequence[TileExtent], class_counts: NDArray[Any], *, val_fraction: float, seed: int
) -> list[str | None]:
    """Assign tiles to training or validation in square blocks, stratified by class.

    Blocks are laid out on the map, so that scenes of one place are held out together.

    Args:
        extents: Where each tile lies.
        class_counts: The amount of each class on each tile, of shape (tiles, classes).
        val_fraction: The fraction of every class to hold out, as nearly as blocks allow.
        seed: The seed of the random search for the best choice of blocks.

    Returns:
        For each tile, "train", "val", or None if it must be dropped because it overlaps a
        validation tile.
    """
    outlines = np.array([extent.outline for extent in extents])
    space_ids = _factorize([extent.coordinate_space for extent in extents])
    block_ids = _assign_blocks(outlines, space_ids)
    is_val = _choose_val_blocks(block_ids, class_counts, val_fraction=val_fraction, seed=seed)
    leaking = _leaking_tiles(outlines, space_ids, is_val)
    splits: list[str | None] = ["val" if held_out else "train" for held_out in is_val]
    for index in leaking:
        splits[index] = None
    _log.info(
        "spatial split of %d blocks: %d tiles to train on, %d to validate on, %d dropped",
        block_ids.max() + 1,
        splits.count("train"),
        splits.count("val"),
        len(leaking),
    )
    return splits


def _assign_blocks(outlines: NDArray[Any], space_ids: NDArray[np.intp]) -> NDArray[np.intp]:
    """Return each tile's block: a square of cells, on a grid whose cells have a tile's size."""
    bounds = shapely.bounds(outlines)
    cells = np.zeros((len(outlines), 2), int)
    for members in _indices_by_id(space_ids):
        low, high = bounds[members, :2], bounds[members, 2:]
        centers = (low + high) / 2
        cell_size = (high - low).max(axis=0)
        cells[members] = (centers - low.min(axis=0)) // cell_size
    cell_count = len(np.unique(np.column_stack([space_ids, cells]), axis=0))
    # Blocks are as large as their number allows, which keeps validation away from training.
    side = next((n for n in _BLOCK_SIDES if cell_count >= 2 * _MIN_BLOCKS * n * n), 1)
    blocks = np.column_stack([space_ids, cells // side])
    return _factorize([tuple(block) for block in blocks.tolist()])


def _choose_val_blocks(
    block_ids: NDArray[np.intp], class_counts: NDArray[Any], *, val_fraction: float, seed: int
) -> NDArray[np.bool_]:
    """Return which tiles are held out, by the best balanced of many random choices of blocks."""
    block_count = int(block_ids.max()) + 1
    totals = np.zeros((block_count, class_counts.shape[1]))
    np.add.at(totals, block_ids, class_counts)
    totals = totals[:, totals.any(axis=0)]
    block_fractions = totals / totals.sum(axis=0)
    val_count = max(min(round(val_fraction * block_count), block_count - 1), 1)

    def imbalance(val_blocks: NDArray[np.intp]) -> float:
        fractions = block_fractions[val_blocks].sum(axis=0)
        missing_from_val = (fractions == 0).sum()
        missing_from_train = (fractions > 0.999).sum()
        # A class that is missing from training is worse than one missing from validation.
        return np.square(fractions - val_fraction).sum() + missing_from_val + 2 * missing_from_train

    rng = np.random.default_rng(seed)
    draws = (rng.choice(block_count, val_count, replace=False) for _ in range(_RANDOM_DRAWS))
    return np.isin(block_ids, min(draws, key=imbalance))


def _leaking_tiles(
    outlines: NDArray[Any], space_ids: NDArray[np.intp], is_val: NDArray[np.bool_]
) -> set[int]:
    """Return the indices of the training tiles that overlap a validation tile."""
    leaking: set[int] = set()
    for members in _indices_by_id(space_ids):
        train = members[~is_val[members]]
        val_outlines = outlines[members[is_val[members]]]
        train_hits, val_hits = shapely.STRtree(val_outlines).query(outlines[train], "intersects")
        touching = train[train_hits]
        overlap = shapely.area(shapely.intersection(outlines[touching], val_outlines[val_hits]))
        is_leaking = overlap > _OVERLAP_TOLERANCE * shapely.area(outlines[touching])
        leaking.update(touching[is_leaking].tolist())
    return leaking


def _factorize(keys: Sequence[Hashable]) -> NDArray[np.intp]:
    """Replace each key by an ID. IDs count from 0, in order of first appearance."""
    ids = {key: index for index, key in enumerate(dict.fromkeys(keys))}
    return np.array([ids[key] for key in keys])


def _indices_by_id(ids: NDArray[np.intp]) -> list[NDArray[np.intp]]:
    return np.split(np.argsort(ids), np.cumsum(np.bincount(ids))[:-1])
