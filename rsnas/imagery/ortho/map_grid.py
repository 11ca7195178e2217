"""Choose the map grid for a raw image."""

import math
from pathlib import Path

import numpy as np
import rasterio.crs
from affine import Affine
from pyproj import CRS, Geod, Transformer
from pyproj.exceptions import ProjError

from rsnas.errors import RsnasError, UsageError
from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.ortho.sensors import DEGREES, SensorModel, near_meridian, reproject
from rsnas.imagery.ortho.terrain import Terrain, spread_over

_OUTLINE_POINTS = 65  # a side
# A nominal pixel size is used when the measured one is this close to it.
_NOMINAL_TOLERANCE = 0.25
# A grid with this many times the image's pixels comes from a wrong model or projection.
_MAX_GROWTH = 50


def ground_pixel_size(path: Path, model: SensorModel, image: Window, height: float) -> float:
    """The side, in metres, of a square with the area of the central pixel."""
    corner = np.array([image.width, image.height]) / 2
    lon, lat = model.to_ground(corner + np.array([(0, 0), (8, 0), (8, 8), (0, 8)]), height).T
    area, _ = Geod(ellps="WGS84").polygon_area_perimeter(lon, lat)
    if not 0 < abs(area) < math.inf:
        raise RsnasError(
            f"{path}: its RPCs or control points do not place it on the Earth; get the file again"
        )
    return math.sqrt(abs(area)) / 8


def round_pixel_size(measured: float, nominal: float | None = None) -> float:
    """The sensor's nominal size, so that its scenes share a grid, or else two digits."""
    if nominal is not None and abs(measured / nominal - 1) <= _NOMINAL_TOLERANCE:
        return nominal
    return float(f"{measured:.2g}")


def map_grid(
    path: Path,
    model: SensorModel,
    image: Window,
    terrain: Terrain,
    crs_name: str | None,
    pixel_size: float,
) -> Grid:
    """A north-up grid around the image, with its edges on multiples of the pixel size."""
    ground, _ = terrain.intersect(model, spread_over(image, _OUTLINE_POINTS))
    middle = _OUTLINE_POINTS // 2
    lon, lat = near_meridian(ground[middle, middle], 0)
    crs = local_utm(lon, lat) if crs_name is None else _parse_crs(crs_name)
    places = reproject(Transformer.from_crs(DEGREES, crs, always_xy=True), ground)
    if crs.is_geographic:
        places = near_meridian(places, lon)
    unfit = RsnasError(
        f"{path}: lies at {lon:.2f}, {lat:.2f}, where {crs.name} cannot hold it; change --crs"
    )
    if not np.isfinite(places).all():
        raise unfit

    raster_crs = rasterio.crs.CRS.from_user_input(crs)
    probe = 1e-5 if crs.is_geographic else 1.0
    at_centre = Affine.translation(*places[middle, middle]) @ Affine.scale(probe, -probe)
    probe_metres = Grid(1, 1, at_centre, raster_crs).pixel_size
    if probe_metres is None:
        raise unfit
    steps = pixel_size * probe / np.array(probe_metres)
    left, bottom = np.floor(places.min(axis=(0, 1)) / steps)
    right, top = np.ceil(places.max(axis=(0, 1)) / steps)
    width, height = int(right - left), int(top - bottom)
    if width * height > _MAX_GROWTH * max(image.shape) ** 2:
        raise unfit
    step_x, step_y = steps.tolist()
    return Grid(
        width, height, Affine(step_x, 0, left * step_x, 0, -step_y, top * step_y), raster_crs
    )


def local_utm(longitude: float, latitude: float) -> CRS:
    """The UTM zone of a place, or polar stereographic beyond the zones."""
    zone = int((longitude + 180) // 6) % 60 + 1 if -80 <= latitude <= 84 else 61
    return CRS.from_epsg((32600 if latitude >= 0 else 32700) + zone)


def _parse_crs(name: str) -> CRS:
    refusal = UsageError(f"--crs {name} is not a map's CRS; give one such as EPSG:32650")
    try:
        crs = CRS.from_user_input(name)
        Transformer.from_crs(DEGREES, crs)
    except ProjError as error:
        raise refusal from error
    if not (crs.is_projected or crs.is_geographic):
        raise refusal
    return crs.to_2d()
