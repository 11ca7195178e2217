"""Divide ground between training and validation."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from pyproj import Transformer
from rasterio.crs import CRS

from rsnas.imagery.grid import Grid, Window

_DRAWS = 500
_TILE_SIZES = (512, 256, 128, 64)
_BLOCK_TILES = (4, 2, 1)
# With fewer blocks than this, validation would rest on a handful of places.
_WANTED_BLOCKS = 24


class Place(NamedTuple):
    """Where a tile lies. Tiles can show the same ground only if their `plane` is the same."""

    plane: Hashable
    outline: shapely.Polygon


def choose_tile_size(pixels: float) -> int:
    """The largest tile that still cuts this much ground into enough blocks."""
    return next((s for s in _TILE_SIZES if pixels >= _WANTED_BLOCKS * s * s), _TILE_SIZES[-1])


def place_of(grid: Grid, window: Window, image: Hashable) -> Place:
    outline = grid.to_map(window.box())
    if grid.transform.is_identity:
        return Place(image, outline)
    if grid.crs is None or not (grid.crs.is_projected or grid.crs.is_geographic):
        return Place("map units", outline)
    longitudes, latitudes = _to_degrees(grid.crs).transform(*shapely.get_coordinates(outline).T)
    if not np.isfinite(longitudes).all():
        return Place(
            grid.crs.to_wkt(), outline
        )  # off the Earth, as a geostationary image's corners
    corners = np.column_stack([np.unwrap(longitudes, period=360), latitudes])
    return Place("degrees", shapely.multipoints(corners).convex_hull)


def split_ground(
    places: Sequence[Place], amounts: NDArray[Any], share: float, seed: int
) -> list[str | None]:
    """Give each tile "train", "val", or None if it would show validation ground to training.

    Whole blocks of ground are held out, with as near as possible `share` of every column of
    `amounts`, which is tiles by classes.
    """
    outlines = np.array([place.outline for place in places])
    planes = _numbered([place.plane for place in places])
    held_out = _choose_blocks(_blocks(outlines, planes), amounts, share, seed)
    leaking: set[int] = set()
    for own in _members(planes):
        kept, held = own[~held_out[own]], outlines[own[held_out[own]]]
        tile, other = shapely.STRtree(held).query(outlines[kept], "intersects")
        touching = outlines[kept[tile]]
        common = shapely.area(shapely.intersection(touching, held[other]))
        leaking.update(kept[tile][common > 1e-4 * shapely.area(touching)].tolist())
    return [
        "val" if is_held_out else None if index in leaking else "train"
        for index, is_held_out in enumerate(held_out)
    ]


def _blocks(outlines: NDArray[Any], planes: NDArray[np.intp]) -> NDArray[np.intp]:
    """Blocks are squares of ground, so that scenes of one place are held out together."""
    bounds, cells = shapely.bounds(outlines), np.zeros((len(outlines), 2), int)
    for own in _members(planes):
        low, high = bounds[own, :2], bounds[own, 2:]
        cells[own] = ((low + high) / 2 - low.min(axis=0)) // (high - low).max(axis=0)
    distinct = len(np.unique(np.column_stack([planes, cells]), axis=0))
    # Large blocks keep validation away from training.
    side = next((n for n in _BLOCK_TILES if distinct >= 2 * _WANTED_BLOCKS * n * n), 1)
    return _numbered(list(map(tuple, np.column_stack([planes, cells // side]).tolist())))


def _choose_blocks(
    block_of: NDArray[np.intp], amounts: NDArray[Any], share: float, seed: int
) -> NDArray[np.bool_]:
    blocks = int(block_of.max()) + 1
    totals = np.zeros((blocks, amounts.shape[1]))
    np.add.at(totals, block_of, amounts)
    totals = totals[:, totals.any(axis=0)]
    totals /= totals.sum(axis=0)
    count = max(min(round(share * blocks), blocks - 1), 1)
    random = np.random.default_rng(seed)

    def imbalance(held_out: NDArray[np.intp]) -> float:
        shares = totals[held_out].sum(axis=0)
        # A class missing from training is worse than one missing from validation.
        return np.square(shares - share).sum() + (shares == 0).sum() + 2 * (shares > 0.999).sum()

    draws = (random.choice(blocks, count, replace=False) for _ in range(_DRAWS))
    return np.isin(block_of, min(draws, key=imbalance))


def _members(planes: NDArray[np.intp]) -> list[NDArray[np.intp]]:
    return np.split(np.argsort(planes), np.cumsum(np.bincount(planes))[:-1])


def _numbered(keys: Sequence[Hashable]) -> NDArray[np.intp]:
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    return np.array([numbers[key] for key in keys])


@lru_cache
def _to_degrees(crs: CRS) -> Transformer:
    return Transformer.from_crs(crs, "EPSG:4326", always_xy=True)
