"""The height of the ground above the ellipsoid: a DEM or one height, plus the geoid."""

import logging
import math
from dataclasses import dataclass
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
    WGS84,
    Points,
    SensorModel,
    apply_affine,
    reproject,
    wrap_points,
)
from rsnas.imagery.raster import grid_of, open_raster, translate_read_errors
from rsnas.records import Notes

# NGA's EGM96 geoid (public domain) at every half degree, in decimetres.
EGM96 = Path(__file__).with_name("egm96.tif")

# A finer raster is averaged down to this many cells a side, so that memory stays bounded.
_MAX_CELLS = 4096
_MARGIN_CELLS = 3
# Voids are interpolated up to this many metres from a known height.
_MAX_FILL_DISTANCE = 250
_METERS_PER_UNIT = {"ft": 0.3048, "foot": 0.3048, "feet": 0.3048, "us survey foot": 1200 / 3937}

# A DEM is first read at this many cells a side, to find its range of heights. Peaks and valleys
# may exceed that range by this many metres.
_COARSE_CELLS = 256
_COARSE_HEIGHT_MARGIN = 500

# The number of sample points along each side of an image, to bound it and to check a DEM's cover.
_BOUNDS_POINTS = 5
_COVERAGE_POINTS = 129
# The difference of height, in metres, over which the direction of a line of sight is measured.
_SIGHT_BASELINE = 100

_log = logging.getLogger(__name__)


class HeightRaster:
    """The part of a DEM or a geoid grid that lies under a scene, held in memory.

    Small voids are interpolated. In large ones, and beyond the raster, the nearest height is used.

    Args:
        path: The raster.
        around: Longitudes and latitudes. The cells within their bounds are read.
        max_side: The most cells to hold along a side. A finer raster is averaged down.

    Attributes:
        heights: Metres, float32 (rows, columns), all finite.
        cell_size: The shorter side of a cell of `heights`, in metres.
        is_above_geoid: Whether the raster's CRS declares a vertical datum.
    """

    def __init__(self, path: Path, around: Points, max_side: int = _MAX_CELLS) -> None:
        self.path = path
        with open_raster(path) as dataset, translate_read_errors(path):
            grid = grid_of(dataset)
            if grid.crs is None or grid.pixel_size is None:
                raise RsnasError(f"{path}: is not georeferenced; give a raster with a CRS")
            crs = CRS.from_user_input(grid.crs)
            self.is_above_geoid: bool = crs.is_vertical
            self._from_wgs84 = crs_transformer(WGS84, crs.to_2d(), path)
            center_x, _ = grid.transform @ (grid.width / 2, grid.height / 2)
            self._meridian = center_x if crs.is_geographic else None

            # The window is found on the file's grid, which then narrows to what is read.
            self._grid = grid
            window = self._window_around(around)
            decimation = math.ceil(max(window.shape) / max_side)
            height, width = (math.ceil(side / decimation) for side in window.shape)
            self._grid = grid.cropped(window).resized(width, height)
            heights = _read_meters(dataset, window, (height, width))
        self.cell_size = min(self._grid.pixel_size or grid.pixel_size)

        self._voids = np.isnan(heights)
        if self._voids.all():
            raise self.coverage_error()
        self.heights, self._unfilled = _fill_voids(heights, self._voids, self.cell_size)

    def to_cells(self, ground: Points) -> Points:
        """Return the column and row in `heights` of ground points, with centres at integers."""
        coords = reproject(self._from_wgs84, ground)
        if self._meridian is not None:
            coords = wrap_points(coords, self._meridian)
        return apply_affine(~self._grid.transform, coords) - 0.5

    def at(self, ground: Points) -> NDArray[np.float64]:
        """Return the height of each ground point in metres, by bilinear interpolation."""
        indices = self._indices(ground)
        return ndimage.map_coordinates(self.heights, indices, np.float64, order=1, mode="nearest")

    def void_fractions(self, ground: Points) -> tuple[float, float]:
        """Return the fractions of the ground points with no height, and with a filled one."""
        indices = self._indices(ground)
        missing, void = (
            ndimage.map_coordinates(mask, indices, order=0, mode="grid-constant", cval=1).mean()
            for mask in (self._unfilled, self._voids)
        )
        return float(missing), float(void - missing)

    def coverage_error(self, missing_fraction: float = 1.0) -> RsnasError:
        """Return the error for a raster that leaves a part of the scene without a height."""
        percent = math.ceil(missing_fraction * 100)
        return RsnasError(
            f"{self.path}: does not cover the scene ({percent}% has no height); "
            "give a raster that covers all of it, with large voids and the sea filled"
        )

    def _indices(self, ground: Points) -> NDArray[np.float64]:
        """Return (row, column) along the first axis, as `map_coordinates` takes them."""
        return np.moveaxis(self.to_cells(ground), -1, 0)[::-1]

    def _window_around(self, ground: Points) -> Window:
        cells = self.to_cells(ground).reshape(-1, 2)
        if not np.isfinite(cells).all():
            raise self.coverage_error()
        left, top = map(int, cells.min(axis=0))
        right, bottom = map(int, cells.max(axis=0))
        window = Window.between(left, top, right, bottom).pad(_MARGIN_CELLS)
        window = window.intersection(self._grid.window)
        if not (window.width and window.height):
            raise self.coverage_error()
        return window


@dataclass(frozen=True)
class Terrain:
    """The height of the ground above the ellipsoid, as the sum of up to three terms.

    Attributes:
        offset: A constant, in metres.
        geoid: The height of the geoid above the ellipsoid.
        dem: The elevation model.
    """

    offset: float = 0.0
    geoid: HeightRaster | None = None
    dem: HeightRaster | None = None

    def base_height(self, ground: Points) -> NDArray[np.float64]:
        """Return the smooth part of each ground point's height, which is all but the DEM."""
        heights = np.full(ground.shape[:-1], self.offset)
        return heights if self.geoid is None else heights + self.geoid.at(ground)

    def height(self, ground: Points) -> NDArray[np.float64]:
        """Return the height of each ground point, in metres."""
        heights = self.base_height(ground)
        return heights if self.dem is None else heights + self.dem.at(ground)

    def intersect(self, model: SensorModel, pixels: Points) -> tuple[Points, NDArray[np.float64]]:
        """Return the ground points that pixel positions show, and their heights.

        With a DEM, each line of sight is bisected to about a metre of height. Unlike fixed-point
        iteration, bisection converges on steep slopes.
        """
        if self.dem is None:
            heights = self.height(model.to_ground(pixels, self.offset))
            return model.to_ground(pixels, heights), heights

        lowest = float(self.dem.heights.min()) - MAX_GEOID_OFFSET
        span = float(np.ptp(self.dem.heights)) + 2 * MAX_GEOID_OFFSET
        origin = model.to_ground(pixels, lowest)
        direction = model.to_ground(pixels, lowest + span) - origin
        fraction = np.full(pixels.shape[:-1], 0.5)
        for step in 0.5 ** np.arange(2, np.log2(span) + 1):
            ground = origin + fraction[..., None] * direction
            is_underground = self.height(ground) > lowest + fraction * span
            fraction += np.where(is_underground, step, -step)
        heights = lowest + fraction * span
        return model.to_ground(pixels, heights), heights


def load_terrain(
    model: SensorModel, image: Window, options: OrthoOptions, default_height: float
) -> tuple[Terrain, Notes]:
    """Load the terrain that the options ask for, and check that it covers an image.

    Args:
        model: The sensor model of the image.
        image: The extent of the image, in its own pixels.
        options: Gives `dem`, `height` and `geoid`.
        default_height: The height in metres to use if the options give none.

    Returns:
        The terrain, and notes on where its heights came from.
    """
    sight_lines = _SightLines(model, image, default_height)
    notes = Notes()
    dem = None
    if options.dem is not None:
        dem = _load_dem(options.dem, sight_lines)
        height = 0.0
        notes.add(height_source="--dem", dem=str(options.dem))
    elif options.height is not None:
        height = options.height
        notes.add(height_m=round(height, 1), height_source="--height")
    else:
        height = default_height
        notes.add(height_m=round(height, 1), height_source="RPC height offset")

    geoid = EGM96 if options.geoid == "egm96" else options.geoid
    if geoid is None and dem is not None and dem.is_above_geoid:
        geoid = EGM96
    if geoid is None:
        terrain = Terrain(height, dem=dem)
        notes.add(geoid="none: heights are taken as ellipsoidal")
    elif isinstance(geoid, Path):
        terrain = Terrain(height, geoid=_load_geoid(geoid, sight_lines), dem=dem)
        notes.add(geoid="egm96" if geoid == EGM96 else str(geoid))
    else:
        terrain = Terrain(height + geoid, dem=dem)
        notes.add(geoid="--geoid")

    count = _BOUNDS_POINTS if dem is None else _COVERAGE_POINTS
    ground, _ = terrain.intersect(model, sample_points(image, count))
    if geoid is not None:
        notes.add(geoid_m=round(float(terrain.base_height(ground).mean()) - height, 1))
    if terrain.geoid is not None:
        _require_coverage(terrain.geoid, ground)
    if dem is not None:
        filled_fraction = _require_coverage(dem, ground)
        heights = dem.at(ground)
        notes.add(
            height_range_m=[round(heights.min()), round(heights.max())],
            dem_filled_share=round(filled_fraction, 4),
        )
    _log.info("terrain: %s", ", ".join(f"{key}={value}" for key, value in notes.facts.items()))
    return terrain, notes


def sample_points(image: Window, count: int) -> Points:
    """Return (count, count, 2) evenly spaced pixel positions that include an image's corners."""
    columns = np.linspace(0, image.width, count)
    rows = np.linspace(0, image.height, count)
    return np.stack(np.meshgrid(columns, rows), axis=-1)


class _SightLines:
    """Lines of sight that bound an image.

    They are straight, because RPCs diverge far outside the heights that they were fitted to.
    """

    def __init__(self, model: SensorModel, image: Window, height: float) -> None:
        pixels = sample_points(image, _BOUNDS_POINTS)
        self._height = height
        self._ground = model.to_ground(pixels, height)
        raised = model.to_ground(pixels, height + _SIGHT_BASELINE)
        self._per_meter = (raised - self._ground) / _SIGHT_BASELINE

    def between(self, low: float, high: float) -> Points:
        """Return ground points that bound what the image can show between two heights."""
        return np.stack(
            [self._ground + (height - self._height) * self._per_meter for height in (low, high)]
        )


def _load_dem(path: Path, sight_lines: _SightLines) -> HeightRaster:
    """Read a DEM twice: coarsely for its range of heights, then only as far as that range needs."""
    coarse = HeightRaster(path, sight_lines.between(*HEIGHT_RANGE), max_side=_COARSE_CELLS)
    low = float(coarse.heights.min()) - _COARSE_HEIGHT_MARGIN
    high = float(coarse.heights.max()) + _COARSE_HEIGHT_MARGIN
    dem = HeightRaster(path, sight_lines.between(low, high))
    _log.debug("%s: holding %s cells of %.1f m", path, dem.heights.shape, dem.cell_size)
    return dem


def _load_geoid(path: Path, sight_lines: _SightLines) -> HeightRaster:
    if not path.exists():
        raise RsnasError(f"{path}: no such file; --geoid takes metres, egm96, or a geoid grid")
    geoid = HeightRaster(path, sight_lines.between(*HEIGHT_RANGE))
    if np.abs(geoid.heights).max() > MAX_GEOID_OFFSET:
        raise RsnasError(
            f"{path}: holds heights beyond {MAX_GEOID_OFFSET:g} m, so it is not a geoid; "
            "pass a terrain model as --dem"
        )
    return geoid


def _require_coverage(raster: HeightRaster, ground: Points) -> float:
    """Refuse a raster with no height for a ground point. Return the fraction that was filled."""
    missing, filled = raster.void_fractions(ground)
    if missing:
        raise raster.coverage_error(missing)
    return filled


def _read_meters(
    dataset: DatasetReader, window: Window, shape: tuple[int, int]
) -> NDArray[np.float32]:
    """Read a window of heights, averaged down to `shape`, with NaN in the voids."""
    stored = dataset.read(
        1,
        window=window.for_rasterio(),
        out_shape=shape,
        out_dtype=np.float32,
        masked=True,
        resampling=Resampling.average,
    ).filled(np.nan)
    meters_per_unit = _METERS_PER_UNIT.get((dataset.units[0] or "").lower(), 1.0)
    heights = (stored * dataset.scales[0] + dataset.offsets[0]) * meters_per_unit
    # Many DEMs mark voids with -32768 or -9999 and do not declare it.
    lowest, highest = HEIGHT_RANGE
    is_plausible = (heights >= lowest) & (heights <= highest)
    heights[~is_plausible] = np.nan
    return heights


def _fill_voids(
    heights: NDArray[np.float32], voids: NDArray[np.bool_], cell_size: float
) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """Interpolate small voids, and give the cells of large ones the nearest height.

    Returns:
        The heights, and a mask of the cells that were too far from a known one to interpolate.
    """
    if not voids.any():
        return heights, voids
    max_cells = max(_MAX_FILL_DISTANCE / cell_size, 1)
    heights = fillnodata(heights, mask=~voids, max_search_distance=max_cells)
    unfilled = np.isnan(heights)
    nearest = ndimage.distance_transform_edt(unfilled, return_distances=False, return_indices=True)
    return heights[tuple(nearest)], unfilled
