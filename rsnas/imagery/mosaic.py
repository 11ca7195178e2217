"""A virtual mosaic: adjacent tiles as one scene.

A GDAL VRT cannot do this job, because a tile may be a raw scene that is orthorectified as it is
read.
"""

import logging
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import shapely

from rsnas.errors import MAX_SIDE, RsnasError
from rsnas.imagery.grid import Window
from rsnas.imagery.scene import Patch, Scene
from rsnas.records import Notes
from rsnas.utils.paths import Source

_MAX_OPEN_TILES = 64
# How far a tile's far corner may lie from its true position, in pixels.
_MAX_DRIFT = 0.5

_log = logging.getLogger(__name__)


class MosaicScene(Scene):
    """Tiles on the first one's grid, aligned to the nearest pixel. Earlier ones cover later ones.

    Args:
        name: What messages call the mosaic.
        paths: The tiles, which must share their CRS, pixel size, bands and dtype.
        open_tile: Opens one of them. Only the most recently used tiles stay open.
    """

    def __init__(
        self, name: Path, paths: Sequence[Source], open_tile: Callable[[Source], Scene]
    ) -> None:
        self.path = name
        self.notes = Notes()
        self.notes.add(sheets=len(paths))
        self._paths = paths
        self._open_tile = open_tile
        self._open_tiles: dict[int, Scene] = {}  # the least recently used first
        self._lock = threading.Lock()

        first = self._tile(0)
        self.grid = first.grid
        self.bands = first.bands
        self.dtype = first.dtype
        try:
            windows = [self._locate(self._tile(index)) for index in range(len(paths))]
            extent = self._extent(windows)
        except BaseException:
            self.close()
            raise
        self.grid = self.grid.cropped(extent)
        self._windows = [window.relative_to(extent) for window in windows]
        self._tree = shapely.STRtree([window.box() for window in self._windows])
        _log.info("%s: joined %d tiles into %s", name, len(paths), self)

    def read(self, window: Window) -> Patch:
        """Read a window from the tiles that it overlaps. Gaps between tiles are nodata."""
        patch = self.blank(window)
        for index in sorted(self._tree.query(window.box()), reverse=True):
            tile_window = self._windows[index]
            overlap = window.intersection(tile_window)
            if not (overlap.width and overlap.height):
                continue
            with self._lock:
                pixels, valid = self._tile(index).read(overlap.relative_to(tile_window))
            rows, columns = overlap.slices_in(window)
            np.copyto(patch.pixels[:, rows, columns], pixels, where=valid)
            patch.valid[rows, columns] |= valid
        return patch

    def close(self) -> None:
        """Close the tiles that are open."""
        with self._lock:
            while self._open_tiles:
                _, tile = self._open_tiles.popitem()
                tile.close()

    def _tile(self, index: int) -> Scene:
        tile = self._open_tiles.pop(index, None)
        if tile is None:
            tile = self._open_tile(self._paths[index])
        self._open_tiles[index] = tile
        if len(self._open_tiles) > _MAX_OPEN_TILES:
            oldest = next(iter(self._open_tiles))
            self._open_tiles.pop(oldest).close()
        # A window may span two tiles side by side.
        self.strip_bytes = max(self.strip_bytes, 2 * tile.strip_bytes)
        return tile

    def _locate(self, tile: Scene) -> Window:
        """Return a tile's window on the first tile's grid, and take over its warnings."""
        for warning in tile.notes.warnings:
            self.notes.warn(warning)
        grid = tile.grid
        if grid.transform.is_identity:
            raise RsnasError(
                f"{tile.path}: is not georeferenced, so it has no place in a mosaic; drop --mosaic"
            )
        relative = ~self.grid.transform @ grid.transform
        scale_error = np.abs([relative.a - 1, relative.b, relative.d, relative.e - 1]).max()
        drift = scale_error * max(grid.width, grid.height)
        has_same_bands = tile.bands == self.bands and tile.dtype == self.dtype
        if grid.crs != self.grid.crs or drift > _MAX_DRIFT or not has_same_bands:
            raise RsnasError(
                f"{tile.path}: differs from {self._paths[0]} in CRS, pixel size, bands or type; "
                "warp the tiles to one grid, or drop --mosaic"
            )
        return Window(round(relative.c), round(relative.f), grid.width, grid.height)

    def _extent(self, windows: Sequence[Window]) -> Window:
        extent = Window.between(
            left=min(window.left for window in windows),
            top=min(window.top for window in windows),
            right=max(window.right for window in windows),
            bottom=max(window.bottom for window in windows),
        )
        if max(extent.shape) > MAX_SIDE:
            raise RsnasError(
                f"{self._paths[0]}: the tiles span over {MAX_SIDE:,} pixels; give adjacent ones"
            )
        return extent
