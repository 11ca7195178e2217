"""The part of a height raster, DEM or geoid, that lies under a scene."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pyproj import CRS
from rasterio.enums import Resampling
from rasterio.fill import fillnodata
from rasterio.io import DatasetReader
from scipy import ndimage

from rsnas.errors import RsnasError
from rsnas.imagery.grid import Window, transformer
from rsnas.imagery.options import HEIGHT_RANGE
from rsnas.imagery.ortho.sensors import DEGREES, Points, apply_affine, near_meridian, reproject
from rsnas.imagery.raster import grid_of, open_raster, reading

# A finer raster is averaged down to this many cells a side, so that memory stays bounded.
MAX_SIDE = 4096
# Voids are filled this far from a known height, in metres.
VOID_REACH = 250

_FEET = {"ft": 0.3048, "foot": 0.3048, "feet": 0.3048, "us survey foot": 1200 / 3937}


class Surface:
    """Heights in metres, held in memory. Beyond what is known, the nearest height continues."""

    def __init__(self, path: Path, around: Points, max_side: int = MAX_SIDE) -> None:
        """Read the cells within the bounds of `around`, which are longitudes and latitudes."""
        self.path = path
        with open_raster(path) as dataset, reading(path):
            self._grid = grid = grid_of(dataset)
            if grid.crs is None or grid.pixel_size is None:
                raise RsnasError(f"{path}: is not georeferenced; give a raster with a CRS")
            crs = CRS.from_user_input(grid.crs)
            self.is_above_geoid: bool = crs.is_vertical
            self._from_degrees = transformer(DEGREES, crs.to_2d(), path)
            self._meridian = None
            if crs.is_geographic:
                self._meridian = (grid.transform @ (grid.width / 2, grid.height / 2))[0]
            window = self._window_around(around)
            shrink = math.ceil(max(window.shape) / max_side)
            height, width = (math.ceil(side / shrink) for side in window.shape)
            self._grid = grid.cropped(window).resized(width, height)
            heights = _read_metres(dataset, window, (height, width))
        self.cell_size = min(self._grid.pixel_size or grid.pixel_size)
        self._voids = self._gaps = np.isnan(heights)
        if self._voids.all():
            raise self.not_covering()
        if self._voids.any():
            heights = fillnodata(heights, ~self._voids, max(VOID_REACH / self.cell_size, 1))
            self._gaps = np.isnan(heights)
            nearest = ndimage.distance_transform_edt(
                self._gaps, return_distances=False, return_indices=True
            )
            heights = heights[tuple(nearest)]
        self.heights: NDArray[np.float32] = heights

    def cells(self, ground: Points) -> Points:
        """Where places lie in `heights`, with cell centres at whole numbers."""
        places = reproject(self._from_degrees, ground)
        if self._meridian is not None:
            places = near_meridian(places, self._meridian)
        return apply_affine(~self._grid.transform, places) - 0.5

    def at(self, ground: Points) -> NDArray[np.float64]:
        indices = np.moveaxis(self.cells(ground), -1, 0)[::-1]
        return ndimage.map_coordinates(self.heights, indices, np.float64, order=1, mode="nearest")

    def shares_unknown(self, ground: Points) -> tuple[float, float]:
        """The share of these places that have no height, and the share whose height is filled."""
        indices = np.moveaxis(self.cells(ground), -1, 0)[::-1]
        missing, void = (
            ndimage.map_coordinates(mask, indices, order=0, mode="grid-constant", cval=1).mean()
            for mask in (self._gaps, self._voids)
        )
        return float(missing), float(void - missing)

    def not_covering(self, share: float = 1.0) -> RsnasError:
        return RsnasError(
            f"{self.path}: does not cover the scene ({math.ceil(share * 100)}% has no height); "
            "give a raster that covers all of it, with large voids and the sea filled"
        )

    def _window_around(self, ground: Points) -> Window:
        cells = self.cells(ground).reshape(-1, 2)
        if not np.isfinite(cells).all():
            raise self.not_covering()
        (left, top), (right, bottom) = cells.min(axis=0), cells.max(axis=0)
        window = Window.between(int(left), int(top), int(right), int(bottom))
        window = window.grown(3).clipped(self._grid.window)
        if not (window.width and window.height):
            raise self.not_covering()
        return window


def _read_metres(
    dataset: DatasetReader, window: Window, shape: tuple[int, int]
) -> NDArray[np.float32]:
    """Heights, with NaN in the voids."""
    stored = dataset.read(
        1,
        window=window.for_rasterio(),
        out_shape=shape,
        out_dtype=np.float32,
        masked=True,
        resampling=Resampling.average,
    ).filled(np.nan)
    unit = _FEET.get((dataset.units[0] or "").lower(), 1.0)
    heights = (stored * dataset.scales[0] + dataset.offsets[0]) * unit
    # Many DEMs mark voids with -32768 or -9999 and do not declare it.
    heights[~((heights >= HEIGHT_RANGE[0]) & (heights <= HEIGHT_RANGE[1]))] = np.nan
    return heights
