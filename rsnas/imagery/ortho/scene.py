"""Choose the map grid for a raw image.

A raw image as a Scene on a map grid, orthorectified window by window as it is read.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import cv2
import numpy as np
import rasterio.crs
from affine import Affine
from numpy.typing import NDArray
from pyproj import CRS, Geod, Transformer
from pyproj.exceptions import ProjError

from rsnas.config.groups import OrthoOptions
from rsnas.errors import RsnasError, UsageError
from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.ortho.sensors import (
    DEGREES,
    GcpModel,
    RpcModel,
    SensorModel,
    near_meridian,
    reproject,
)
from rsnas.imagery.ortho.terrain import Terrain, spread_over, terrain_under
from rsnas.imagery.ortho.warp import CUBIC_REACH, Projection, extent, read_chip
from rsnas.imagery.raster import RasterScene
from rsnas.imagery.scene import Patch, Scene
from rsnas.records import Notes
from rsnas.utils.paths import Source

_OUTLINE_POINTS = 65  # a side
# A nominal pixel size is used when the measured one is this close to it.
_NOMINAL_TOLERANCE = 0.25
# A grid with this many times the image's pixels comes from a wrong model or projection.
_MAX_GROWTH = 50


def ground_pixel_size(path: Source, model: SensorModel, image: Window, height: float) -> float:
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
    path: Source,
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
    at_center = Affine.translation(*places[middle, middle]) @ Affine.scale(probe, -probe)
    probe_meters = Grid(1, 1, at_center, raster_crs).pixel_size
    if probe_meters is None:
        raise unfit
    steps = pixel_size * probe / np.array(probe_meters)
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


# Raw pixels are read for blocks of this size, which bounds memory, and resampled a few rows at a
# time, which keeps the work in the CPU's cache.
_BLOCK_SIZE = 1024
_ROWS_AT_ONCE = 64


class RawImage(NamedTuple):
    pixels: Scene
    model: SensorModel


class Rendering(NamedTuple):
    resample: Callable[[slice], NDArray[np.float32]]  # these rows, by columns, by bands
    valid: NDArray[np.bool_]
    brightest: float  # of the raw pixels that it was made from


class OrthoScene(Scene):
    """One raw image, resampled once by cubic convolution."""

    def __init__(
        self, image: RawImage, projection: Projection, bits: int | None, resources: ExitStack
    ) -> None:
        """`bits` is the sensor's depth, None for floats; closing the scene closes `resources`."""
        self.path, self.grid, self.notes = image.pixels.path, projection.grid, Notes()
        self.bands, self.dtype = image.pixels.bands, image.pixels.dtype
        self.strip_bytes, self.scaling = image.pixels.strip_bytes, image.pixels.scaling
        self._image, self._projection = image, projection
        self._bits, self._resources = bits, resources

    def read(self, window: Window) -> Patch:
        patch = self.blank(window)
        for block in window.blocks(_BLOCK_SIZE):
            rendering = self.render(block)
            if rendering is not None:
                rows, columns = block.slices_in(window)
                self._store(rendering, patch.pixels[:, rows, columns])
                patch.valid[rows, columns] = rendering.valid
        return patch

    def render(self, window: Window) -> Rendering | None:
        """None where the image has nothing to show."""
        (positions,) = self._projection.locate(window, [self._image.model])
        chip = read_chip(self._image.pixels, extent(positions), CUBIC_REACH)
        if not chip.valid.any():
            return None
        valid = chip.valid_at(positions)
        return Rendering(lambda rows: chip.sample(positions[rows]), valid, chip.pixels.max())

    def close(self) -> None:
        self._resources.close()

    def _store(self, rendering: Rendering, bands: NDArray[Any]) -> None:
        is_whole = self.dtype.kind != "f"
        if is_whole:
            # Overshoot at bright edges must not make 10-bit imagery pass for 11-bit.
            bits = max(self._bits or 0, int(rendering.brightest).bit_length())
            low, high = np.iinfo(self.dtype).min, min(2**bits - 1, np.iinfo(self.dtype).max)
        for top in range(0, bands.shape[1], _ROWS_AT_ONCE):
            rows = slice(top, top + _ROWS_AT_ONCE)
            if not rendering.valid[rows].any():
                continue
            pixels = rendering.resample(rows)
            if is_whole:
                np.rint(pixels.clip(low, high, out=pixels), out=pixels)
            for band, plane in zip(bands, cv2.split(pixels), strict=True):
                band[rows] = plane
        if is_whole and not bands[0].all():
            bands[:, rendering.valid & ~bands.any(axis=0)] = 1  # 0 in every band is nodata
        if not rendering.valid.all():
            bands *= rendering.valid


def project(
    image: RawImage, terrain: Terrain, crs: str | None, nominal_size: float | None = None
) -> Projection:
    """The projection of an image onto the map grid that suits it."""
    path, window = image.pixels.path, image.pixels.grid.window
    measured = ground_pixel_size(path, image.model, window, terrain.offset)
    size = round_pixel_size(measured, nominal_size)
    return Projection(map_grid(path, image.model, window, terrain, crs, size), terrain, size)


def place_by_rpcs(raster: RasterScene, source: Source, options: OrthoOptions) -> Scene:
    """`source` is the file that holds the RPCs. The result owns the raster."""
    model = RpcModel(raster.dataset, source)
    terrain = terrain_under(model, raster.grid.window, options, model.height_offset)
    return _placed(
        RawImage(raster, model), terrain, options, Notes({"placed_by": "RPCs"}).merge(terrain.notes)
    )


def place_by_control_points(raster: RasterScene, options: OrthoOptions) -> Scene:
    """The result owns the raster."""
    model = GcpModel(raster.dataset, raster.path)
    notes = Notes(
        {
            "placed_by": f"{model.count} control points",
            "control_error_px": round(model.rms_error, 2),
            "height_source": "none: control points take no heights",
        }
    )
    return _placed(RawImage(raster, model), Terrain(), options, notes)


def _placed(image: RawImage, terrain: Terrain, options: OrthoOptions, notes: Notes) -> Scene:
    projection, resources = project(image, terrain, options.crs), ExitStack()
    scene = OrthoScene(image, projection, image.pixels.values().bits, resources)
    scene.notes = notes
    resources.enter_context(image.pixels)
    return scene
