"""A virtual mosaic: adjacent tiles as one scene.

A GDAL VRT cannot do this job, because a tile may be a raw scene that is orthorectified as it is
read.
"""

import logging
import math
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray

from rsnas.errors import MAX_SIDE, RsnasError
from rsnas.imagery.grid import Window, crs_transformer
from rsnas.imagery.scene import Patch, Scene
from rsnas.records import Notes
from rsnas.utils.paths import Source

_MAX_OPEN_TILES = 64
# How far a tile's far corner may lie from its true position, in pixels.
_MAX_DRIFT = 0.5
# Reprojection changes a tile's pixel size a little. Beyond this fraction, it is other imagery.
_PIXEL_SIZE_TOLERANCE = 0.15
# A tile's position is found from this many points along each side.
_POINTS_PER_SIDE = 9

_log = logging.getLogger(__name__)


class MosaicScene(Scene):
    """Tiles on the first one's grid. Earlier ones cover later ones, except with their nodata.

    A tile that fits the grid is aligned to the nearest pixel. Any other, such as one in the next
    UTM zone, is reprojected as it is read.

    Args:
        name: What messages call the mosaic.
        paths: The tiles, which must share their bands and dtype, and about their pixel size.
        open_tile: Opens one of them. Only the most recently used tiles stay open.
        may_reproject: Whether to take a tile that does not fit the grid.

    Attributes:
        windows: Where each tile lies on the grid.
    """

    def __init__(
        self,
        name: Path,
        paths: Sequence[Source],
        open_tile: Callable[[Source], Scene],
        *,
        may_reproject: bool = True,
    ) -> None:
        self.path = name
        self.notes = Notes()
        self.notes.add(sheets=len(paths))
        self._paths = paths
        self._open_tile = open_tile
        self._may_reproject = may_reproject
        self._open_tiles: dict[int, Scene] = {}  # the least recently used first
        self._lock = threading.Lock()
        self._read_lock = threading.Lock() if len(paths) > _MAX_OPEN_TILES else nullcontext()
        self._reprojected: dict[int, Window] = {}  # on the first tile's grid

        first = self._tile(0)
        self._first_grid = first.grid
        self.bands = first.bands
        self.dtype = first.dtype
        self.scaling = first.scaling
        try:
            windows = [self._locate(index) for index in range(len(paths))]
            extent = self._extent(windows)
        except BaseException:
            self.close()
            raise
        self.grid = self._first_grid.cropped(extent)
        self.windows = [window.relative_to(extent) for window in windows]
        self._tree = shapely.STRtree([window.box() for window in self.windows])
        _log.info("%s: joined %d tiles into %s", name, len(paths), self)

    def read(self, window: Window) -> Patch:
        """Read a window from the tiles that it overlaps. Gaps between tiles are nodata."""
        patch = self.blank(window)
        for index in sorted(self._tree.query(window.box()), reverse=True):
            tile_window = self.windows[index]
            overlap = window.intersection(tile_window)
            if not (overlap.width and overlap.height):
                continue
            pixels, valid = self._read_tile(index, overlap.relative_to(tile_window))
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

    def _read_tile(self, index: int, window: Window) -> Patch:
        # Where tiles are closed to make room, no thread may close one that another is reading.
        with self._read_lock:
            with self._lock:
                tile = self._tile(index)
            return tile.read(window)

    def _tile(self, index: int) -> Scene:
        tile = self._open_tiles.pop(index, None)
        if tile is None:
            tile = self._open_tile(self._paths[index])
            if index in self._reprojected:
                tile = self._reproject(tile, self._reprojected[index])
        self._open_tiles[index] = tile
        if len(self._open_tiles) > _MAX_OPEN_TILES:
            oldest = next(iter(self._open_tiles))
            self._open_tiles.pop(oldest).close()
        # A window may span two tiles side by side.
        self.strip_bytes = max(self.strip_bytes, 2 * tile.strip_bytes)
        return tile

    def _locate(self, index: int) -> Window:
        """Return a tile's window on the first tile's grid, and take over its warnings."""
        tile = self._tile(index)
        for warning in tile.notes.warnings:
            self.notes.warn(warning)
        grid = tile.grid
        if grid.transform.is_identity:
            raise RsnasError(
                f"{tile.path}: is not georeferenced, so it has no place in a mosaic; drop --mosaic"
            )
        if tile.bands != self.bands or tile.dtype != self.dtype:
            raise self._mismatch(tile, "its bands or their type")
        if (grid.crs is None) != (self._first_grid.crs is None):
            raise self._mismatch(tile, "whether it has a CRS")

        fractions = np.linspace(0, 1, _POINTS_PER_SIDE)
        points = np.reshape(np.meshgrid(fractions * grid.width, fractions * grid.height), (2, -1))
        located = self._to_first_grid(tile, points)
        shifts = located - points
        if np.ptp(shifts, axis=1).max() <= _MAX_DRIFT:
            left, top = shifts[:, 0].tolist()
            return Window(round(left), round(top), grid.width, grid.height)

        if not self._may_reproject:
            raise self._mismatch(tile, "its CRS, rotation or pixel size")
        area, first_area = grid.pixel_area, self._first_grid.pixel_area
        if (
            not (area and first_area)
            or abs(math.sqrt(area / first_area) - 1) > _PIXEL_SIZE_TOLERANCE
        ):
            raise self._mismatch(tile, "pixel size")
        left, top = map(math.floor, located.min(axis=1))
        right, bottom = map(math.ceil, located.max(axis=1))
        self._reprojected[index] = Window.between(left, top, right, bottom)
        self._open_tiles[index] = self._reproject(tile, self._reprojected[index])
        return self._reprojected[index]

    def _reproject(self, tile: Scene, window: Window) -> Scene:
        # This needs OpenCV and SciPy, which are slow to import.
        from rsnas.imagery.ortho.reproject import reproject_scene

        return reproject_scene(tile, self._first_grid.cropped(window))

    def _to_first_grid(self, tile: Scene, points: NDArray[np.float64]) -> NDArray[np.float64]:
        """Convert columns and rows, in the shape (2, points), from a tile to the first one."""
        x, y = tile.grid.transform @ tuple(points)
        if tile.grid.crs != self._first_grid.crs:
            x, y = crs_transformer(tile.grid.crs, self._first_grid.crs, tile.path).transform(x, y)
        if not np.isfinite([x, y]).all():
            raise RsnasError(
                f"{tile.path}: lies outside the CRS of {self._paths[0]}; give adjacent tiles"
            )
        return np.array(~self._first_grid.transform @ (x, y))

    def _mismatch(self, tile: Scene, trait: str) -> RsnasError:
        return RsnasError(
            f"{tile.path}: differs from {self._paths[0]} in {trait}; make the tiles alike, or "
            "drop --mosaic"
        )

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
