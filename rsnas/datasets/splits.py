"""Divide ground between training and validation."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

_DRAWS = 500
_TILE_SIZES = (512, 256, 128, 64)
_BLOCK_TILES = (4, 2, 1)
# With fewer blocks than this, validation would rest on a handful of places.
_WANTED_BLOCKS = 24


def choose_tile_size(pixels: float) -> int:
    """The largest tile that still cuts this much ground into enough blocks."""
    return next((s for s in _TILE_SIZES if pixels >= _WANTED_BLOCKS * s * s), _TILE_SIZES[-1])


def choose_block_tiles(tiles: int) -> int:
    """Tiles along the side of a block: large blocks keep validation away from training."""
    return next((n for n in _BLOCK_TILES if tiles >= 2 * _WANTED_BLOCKS * n * n), 1)


def choose_validation(
    blocks: Sequence[Hashable], amounts: NDArray[Any], share: float, seed: int
) -> NDArray[np.bool_]:
    """Which tiles to hold out: whole blocks, with as near as possible `share` of every class.

    `blocks` names each tile's block, and `amounts` is tiles by classes.
    """
    numbers = {block: number for number, block in enumerate(dict.fromkeys(blocks))}
    block_of = np.array([numbers[block] for block in blocks])
    totals = np.zeros((len(numbers), amounts.shape[1]))
    np.add.at(totals, block_of, amounts)
    totals = totals[:, totals.any(axis=0)]
    totals /= totals.sum(axis=0)
    count = int(np.clip(round(share * len(numbers)), 1, len(numbers) - 1))
    random = np.random.default_rng(seed)

    def imbalance(held_out: NDArray[np.intp]) -> float:
        shares = totals[held_out].sum(axis=0)
        # A class missing from training is worse than one missing from validation.
        return np.square(shares - share).sum() + (shares == 0).sum() + 2 * (shares > 0.999).sum()

    draws = (random.choice(len(numbers), count, replace=False) for _ in range(_DRAWS))
    return np.isin(block_of, min(draws, key=imbalance))


def shares_ground(outlines: NDArray[Any], held_out: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Training tiles that show validation ground, as happens where scenes overlap."""
    tile, other = shapely.STRtree(outlines[held_out]).query(outlines, "intersects")
    common = shapely.area(shapely.intersection(outlines[tile], outlines[held_out][other]))
    leaking = np.zeros(len(outlines), bool)
    leaking[tile[common > 1e-6 * shapely.area(outlines[tile])]] = True
    return leaking & ~held_out
