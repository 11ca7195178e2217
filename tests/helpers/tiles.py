"""Read back what `rsnas tile` wrote."""

from pathlib import Path

import numpy as np
import rasterio

from tests.helpers.builders import north_up

# Tiles are padded past the scene's edge by up to their size.
_MAX_TILE_SIZE = 512


def mosaic_tiles(part, folder="tiles", shape=(256, 256)):
    """Mosaic the first band of the "images", "labels" or "instances" of all splits.

    The result is on the grid of `north_up()`, and is -1 where there is no tile.
    """
    height, width = shape
    mosaic = np.full((height + _MAX_TILE_SIZE, width + _MAX_TILE_SIZE), -1)
    for path in Path(folder).glob(f"*/{part}/*.tif"):
        with rasterio.open(path) as tile:
            left, top = map(round, ~north_up() @ (tile.bounds.left, tile.bounds.top))
            region = mosaic[top : top + tile.height, left : left + tile.width]
            assert (region == -1).all(), "tiles share pixels"
            region[:] = tile.read(1)
    return mosaic[:height, :width]
