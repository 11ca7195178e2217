"""The part of a height raster, DEM or geoid, that lies under a scene.

The ground's height above the ellipsoid: a DEM or one height, and the geoid under it.
"""

import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pyproj import CRS
from rasterio.enums import Resampling
from rasterio.fill import fillnodata
from rasterio.io import DatasetReader
from scipy import ndimage

from rsnas.config.groups import OrthoOptions
from rsnas.config.values import HEIGHT_RANGE, MAX_GEOID_OFFSET
from rsnas.errors import RsnasError
from rsnas.imagery.grid import Window, crs_transformer
from rsnas.imagery.ortho.sensors import (
    DEGREES,
    Points,
    SensorModel,
    apply_affine,
    near_meridian,
    reproject,
)
from rsnas.imagery.raster import grid_of, open_raster, translate_read_errors
from rsnas.records import Notes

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
        with open_raster(path) as dataset, translate_read_errors(path):
            self._grid = grid = grid_of(dataset)
            if grid.crs is None or grid.pixel_size is None:
                raise RsnasError(f"{path}: is not georeferenced; give a raster with a CRS")
            crs = CRS.from_user_input(grid.crs)
            self.is_above_geoid: bool = crs.is_vertical
            self._from_degrees = crs_transformer(DEGREES, crs.to_2d(), path)
            self._meridian = None
            if crs.is_geographic:
                self._meridian = (grid.transform @ (grid.width / 2, grid.height / 2))[0]
            window = self._window_around(around)
            shrink = math.ceil(max(window.shape) / max_side)
            height, width = (math.ceil(side / shrink) for side in window.shape)
            self._grid = grid.cropped(window).resized(width, height)
            heights = _read_meters(dataset, window, (height, width))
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
        window = window.pad(3).intersection(self._grid.window)
        if not (window.width and window.height):
            raise self.not_covering()
        return window


def _read_meters(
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


# NGA's EGM96 geoid (public domain) at every half degree, in decimetres.
EGM96 = Path(__file__).with_name("egm96.tif")

_SURVEY_SIDE = 256  # cells in the first, rough look at a DEM
_SURVEY_SLACK = 500  # metres by which peaks and valleys may exceed that look
_COVERAGE_POINTS = 129  # a side


@dataclass(frozen=True)
class Terrain:
    """The height at a place is the sum of `offset`, `geoid` and `dem`."""

    offset: float = 0.0
    geoid: Surface | None = None
    dem: Surface | None = None
    notes: Notes = field(default_factory=Notes)

    def base(self, ground: Points) -> NDArray[np.float64]:
        """The smooth part of the height: all but the DEM."""
        level = np.full(ground.shape[:-1], self.offset)
        return level if self.geoid is None else level + self.geoid.at(ground)

    def at(self, ground: Points) -> NDArray[np.float64]:
        return self.base(ground) + (0 if self.dem is None else self.dem.at(ground))

    def intersect(self, model: SensorModel, pixels: Points) -> tuple[Points, NDArray[np.float64]]:
        """The places that these pixels show, and their heights."""
        if self.dem is None:
            heights = self.at(model.to_ground(pixels, self.offset))
            return model.to_ground(pixels, heights), heights
        # Bisect along each line of sight. Unlike iteration, this converges on steep slopes.
        low = float(self.dem.heights.min()) - MAX_GEOID_OFFSET
        span = float(np.ptp(self.dem.heights)) + 2 * MAX_GEOID_OFFSET
        foot = model.to_ground(pixels, low)
        sight = model.to_ground(pixels, low + span) - foot
        share = np.full(pixels.shape[:-1], 0.5)
        for step in 0.5 ** np.arange(2, np.log2(span) + 1):
            is_buried = self.at(foot + share[..., None] * sight) > low + share * span
            share += np.where(is_buried, step, -step)
        heights = low + share * span
        return model.to_ground(pixels, heights), heights


def spread_over(image: Window, count: int) -> Points:
    """A square lattice of pixel positions that includes the image's corners."""
    columns, rows = (np.linspace(0, side, count) for side in (image.width, image.height))
    return np.stack(np.meshgrid(columns, rows), axis=-1)


def terrain_under(
    model: SensorModel, image: Window, options: OrthoOptions, default_height: float
) -> Terrain:
    """The terrain that the options ask for, checked to cover the image."""
    outline = spread_over(image, 5)
    level = model.to_ground(outline, default_height)
    per_metre = (model.to_ground(outline, default_height + 100) - level) / 100

    def seen_between(low: float, high: float) -> Points:
        # Along straight lines, because RPCs run wild far outside the heights they were fitted to.
        return np.stack([level + (height - default_height) * per_metre for height in (low, high)])

    dem = None
    geoid = EGM96 if options.geoid == "egm96" else options.geoid
    if options.dem is None:
        offset = default_height if options.height is None else options.height
        source = "RPC height offset" if options.height is None else "--height"
        notes = Notes({"height_m": round(offset, 1), "height_source": source})
    else:
        rough = Surface(options.dem, seen_between(*HEIGHT_RANGE), _SURVEY_SIDE).heights
        low, high = float(rough.min()) - _SURVEY_SLACK, float(rough.max()) + _SURVEY_SLACK
        dem, offset = Surface(options.dem, seen_between(low, high)), 0.0
        notes = Notes({"height_source": "--dem", "dem": str(options.dem)})
        if geoid is None and dem.is_above_geoid:
            geoid = EGM96

    if isinstance(geoid, Path):
        path = geoid
        terrain = Terrain(offset, _geoid(path, seen_between(*HEIGHT_RANGE)), dem, notes)
        notes.facts["geoid"] = "egm96" if path == EGM96 else str(path)
    else:
        terrain = Terrain(offset + (geoid or 0), None, dem, notes)
        notes.facts["geoid"] = (
            "none: heights are taken as ellipsoidal" if geoid is None else "--geoid"
        )

    count = 5 if dem is None else _COVERAGE_POINTS
    ground, _ = terrain.intersect(model, spread_over(image, count))
    if geoid is not None:
        notes.facts["geoid_m"] = round(float(terrain.base(ground).mean()) - offset, 1)
    for surface in filter(None, (terrain.geoid, dem)):
        missing, filled = surface.shares_unknown(ground)
        if missing:
            raise surface.not_covering(missing)
        if surface is dem:
            heights = surface.at(ground)
            notes.facts["height_range_m"] = [round(heights.min()), round(heights.max())]
            notes.facts["dem_filled_share"] = round(filled, 4)
    return terrain


def _geoid(path: Path, around: Points) -> Surface:
    if not path.exists():
        raise RsnasError(f"{path}: no such file; --geoid takes metres, egm96, or a geoid grid")
    geoid = Surface(path, around)
    if np.abs(geoid.heights).max() > MAX_GEOID_OFFSET:
        raise RsnasError(
            f"{path}: holds heights beyond {MAX_GEOID_OFFSET:g} m, so it is no geoid; "
            "pass a terrain model as --dem"
        )
    return geoid
