"""Choose the map grid that a raw image is orthorectified onto: its CRS, pixel size and extent."""

import math

import numpy as np
import rasterio.crs
from affine import Affine
from pyproj import CRS, Geod, Transformer
from pyproj.exceptions import ProjError

from rsnas.errors import RsnasError, UsageError
from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.ortho.sensors import WGS84, SensorModel, reproject, wrap_points
from rsnas.imagery.ortho.terrain import Terrain, sample_points
from rsnas.utils.paths import Source

# The pixel size is measured over a square of this many pixels a side.
_MEASURED_SIDE = 8
# A nominal pixel size is used if the measured one is within this fraction of it.
_NOMINAL_TOLERANCE = 0.25
# The extent is found from this many sample points along each side of the image.
_EXTENT_POINTS = 65
# A grid with this many times the image's pixels comes from a wrong model or projection.
_MAX_GROWTH = 50
# The step, about a metre, over which a CRS in degrees is measured.
_PROBE_DEGREES = 1e-5

_EPSG_UTM_NORTH = 32600
_EPSG_UTM_SOUTH = 32700
# EPSG numbers the polar stereographic grids as if they were this UTM zone.
_POLAR_ZONE = 61


def measure_pixel_size(path: Source, model: SensorModel, image: Window, height: float) -> float:
    """Return the side in metres of a square with the ground area of an image's central pixel."""
    center = np.array([image.width, image.height]) / 2
    square = center + _MEASURED_SIDE * np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
    lon, lat = model.to_ground(square, height).T
    area, _ = Geod(ellps="WGS84").polygon_area_perimeter(lon, lat)
    if not 0 < abs(area) < math.inf:
        raise RsnasError(
            f"{path}: its RPCs or control points give no valid position on the Earth; "
            "get the file again"
        )
    return math.sqrt(abs(area)) / _MEASURED_SIDE


def round_pixel_size(measured: float, nominal: float | None = None) -> float:
    """Round to the sensor's nominal size, so that its scenes share a grid, or to two digits."""
    if nominal is not None and abs(measured / nominal - 1) <= _NOMINAL_TOLERANCE:
        return nominal
    return float(f"{measured:.2g}")


def map_grid(
    path: Source,
    model: SensorModel,
    image: Window,
    *,
    terrain: Terrain,
    crs_name: str | None,
    pixel_size: float,
) -> Grid:
    """Return a north-up grid around a raw image, with its edges on multiples of the pixel size.

    Args:
        path: The image's name, for messages.
        model: Its sensor model.
        image: Its extent, in its own pixels.
        terrain: The heights under it.
        crs_name: The CRS of the grid; None for the local UTM zone.
        pixel_size: In metres on the ground at the centre, whatever the units of the CRS.
    """
    ground, _ = terrain.intersect(model, sample_points(image, _EXTENT_POINTS))
    middle = _EXTENT_POINTS // 2
    lon, lat = wrap_points(ground[middle, middle], meridian=0)
    crs = _local_utm(lon, lat) if crs_name is None else _parse_crs(crs_name)
    coords = reproject(Transformer.from_crs(WGS84, crs, always_xy=True), ground)
    if crs.is_geographic:
        coords = wrap_points(coords, meridian=lon)
    outside_crs = RsnasError(
        f"{path}: lies at {lon:.2f}, {lat:.2f}, where {crs.name} cannot hold it; change --crs"
    )
    if not np.isfinite(coords).all():
        raise outside_crs

    # One probe pixel at the centre gives the scale of the CRS there.
    raster_crs = rasterio.crs.CRS.from_user_input(crs)
    probe_units = _PROBE_DEGREES if crs.is_geographic else 1.0
    probe = Affine.translation(*coords[middle, middle]) @ Affine.scale(probe_units, -probe_units)
    probe_meters = Grid(1, 1, transform=probe, crs=raster_crs).pixel_size
    if probe_meters is None:
        raise outside_crs
    resolution = pixel_size * probe_units / np.array(probe_meters)

    left, bottom = np.floor(coords.min(axis=(0, 1)) / resolution)
    right, top = np.ceil(coords.max(axis=(0, 1)) / resolution)
    width, height = int(right - left), int(top - bottom)
    if width * height > _MAX_GROWTH * max(image.shape) ** 2:
        raise outside_crs
    res_x, res_y = resolution.tolist()
    transform = Affine(res_x, 0, left * res_x, 0, -res_y, top * res_y)
    return Grid(width, height, transform=transform, crs=raster_crs)


def _local_utm(longitude: float, latitude: float) -> CRS:
    """Return the UTM zone of a point, or the polar stereographic CRS beyond the zones."""
    is_within_utm = -80 <= latitude <= 84
    zone = int((longitude + 180) // 6) % 60 + 1 if is_within_utm else _POLAR_ZONE
    hemisphere = _EPSG_UTM_NORTH if latitude >= 0 else _EPSG_UTM_SOUTH
    return CRS.from_epsg(hemisphere + zone)


def _parse_crs(name: str) -> CRS:
    not_a_map = UsageError(f"--crs {name} is not a map's CRS; give one such as EPSG:32650")
    try:
        crs = CRS.from_user_input(name)
        Transformer.from_crs(WGS84, crs)  # fails for a local site grid
    except ProjError as error:
        raise not_a_map from error
    if not (crs.is_projected or crs.is_geographic):
        raise not_a_map
    return crs.to_2d()
