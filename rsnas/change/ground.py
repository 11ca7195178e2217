"""The ground that two dates both cover, and the grid on which they are compared."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import shapely
from affine import Affine
from rasterio.crs import CRS

from rsnas.change.dates import Date, Imagery, Map, PlacedMap, Shift, no_shift
from rsnas.errors import RsnasError
from rsnas.imagery.grid import ASSUMED_PIXEL_SIZE, Grid, crs_transformer
from rsnas.imagery.ortho.sensors import WGS84, apply_affine
from rsnas.imagery.views import window_around
from rsnas.records import Notes
from rsnas.utils.paths import Source
from rsnas.vector.reader import Polygons, read_polygons

# The grid of two layers has pixels of this size, and reaches this far beyond the later one. Both
# are in metres.
_LAYER_PIXEL_SIZE = 0.5
_LAYER_MARGIN = 2000
# Their area of interest may reach this many metres further.
_MAX_AOI_REACH = 1_000_000
# A later layer covers all of the reference if its hull, widened by this many metres, holds this
# share of it.
_HULL_MARGIN = 100
_MIN_HULL_SHARE = 0.9
# In metres, feet or pixels, some building has a larger area than this.
_MIN_PLAIN_AREA = 0.01


@dataclass(frozen=True)
class Ground:
    """Where two dates are compared.

    Attributes:
        grid: The grid around `area`, in the position of the reference.
        area: The ground that is judged, in the grid's pixels.
        known_pixel_size: The side of a pixel in metres; None if it is unknown.
        notes: A warning if the later layer covers only a part of the reference.
    """

    grid: Grid
    area: shapely.Geometry
    known_pixel_size: float | None
    notes: Notes = field(default_factory=Notes)

    @property
    def pixel_size(self) -> float:
        """The side of a pixel in metres, or else `ASSUMED_PIXEL_SIZE`."""
        return self.known_pixel_size or ASSUMED_PIXEL_SIZE


def common_ground(before: Date, after: Date, aoi: Path | None, shift: Shift = no_shift) -> Ground:
    """Return the ground that both dates cover, once the later one is moved onto the reference.

    The grid is that of the coarser imagery. A reference layer covers everything, because new
    settlements lie beyond its buildings. A later layer covers the `aoi`, or else its own hull.

    Raises:
        RsnasError: If there is no such ground.
    """
    images = [date for date in (before, after) if isinstance(date, Imagery)]
    if isinstance(after, Map) and not len(after.polygons.geometry):
        raise RsnasError(f"{after.path}: holds no buildings, so its place is unknown; check it")
    if images:
        _require_same_frame(images)
        coarser = max(images, key=lambda image: round(image.pixel_size or 0, 2))
        grid = coarser.scene.grid
        pixel_size = coarser.pixel_size
    else:
        assert isinstance(before, Map) and isinstance(after, Map)
        grid = _grid_around(after, before)
        pixel_size = _LAYER_PIXEL_SIZE if grid.crs else None

    area = before.extent_on(grid) if isinstance(before, Imagery) else None
    if isinstance(after, Imagery):
        extent = shapely.transform(
            after.extent_on(grid), lambda pixels: _unshift(pixels, grid, shift)
        )
        area = extent if area is None else extent.intersection(area)
    if area is None:
        area = grid.window.box()
    if area.area < 1:
        raise RsnasError(
            f"{after.path}: does not overlap {before.path}; check that both show the same place "
            "and that each has the right CRS"
        )
    for date, other in ((before, after), (after, before)):
        if isinstance(date, Map) and len(date.polygons.geometry) and not date.surrounds(grid):
            raise date.polygons.no_overlap_error(grid, other.path)

    ground = Ground(grid, area, pixel_size)
    if aoi and images:
        area = area.intersection(read_polygons(aoi).area_on(grid, after.path))
    elif aoi:
        area = _whole_area(read_polygons(aoi), grid, after.path)
    elif isinstance(after, Map):
        area = _layer_coverage(before, after, ground, shift)
    if area.area < 1:
        raise RsnasError(
            f"{aoi or after.path}: lies outside the ground that is compared; check that all files "
            "show the same place"
        )
    window = window_around(area)
    area = shapely.transform(area, lambda pixels: pixels - (window.left, window.top))
    shapely.prepare(area)
    return replace(ground, grid=grid.cropped(window), area=area)


def _require_same_frame(images: list[Imagery]) -> None:
    """Images without georeferencing can be compared only with each other, pixel for pixel."""
    grids = [image.scene.grid for image in images]
    plain = [image for image in images if not image.is_placed]
    if plain and (len(plain) < len(images) or grids[0] != grids[-1]):
        raise RsnasError(
            f"{plain[0].path}: has no georeferencing, so it can be compared only with a plain "
            "image of the same size; georeference both"
        )


def _grid_around(layer: Map, other: Map) -> Grid:
    """Return a grid around a layer, in an equal-area projection that is centred on it."""
    geometry = layer.polygons.geometry
    corners = shapely.bounds(geometry).reshape(-1, 2)
    source = layer.polygons.crs or other.polygons.crs
    crs = CRS.from_user_input(source) if source else None
    size = _LAYER_PIXEL_SIZE if crs else 1
    is_geographic = crs and crs.is_geographic
    if not (layer.polygons.crs or is_geographic) and shapely.area(geometry).max() < _MIN_PLAIN_AREA:
        raise RsnasError(f"{layer.path}: has no CRS, and seems to be in degrees; assign it its CRS")
    if (
        crs
        and layer.polygons.crs
        and other.polygons.crs
        and (crs.is_geographic or crs.is_projected)
    ):
        x, y = corners[np.argsort(corners[:, 0])[len(corners) // 2]]
        longitude, latitude = crs_transformer(source, WGS84, layer.path).transform(x, y)
        if not np.isfinite(longitude):
            raise RsnasError(f"{layer.path}: its coordinates do not fit its CRS; check the CRS")
        crs = CRS.from_dict(proj="laea", lon_0=longitude, lat_0=latitude, datum="WGS84")
        to_grid = crs_transformer(source, crs, layer.path)
        corners = np.column_stack(to_grid.transform(*corners.T))
        corners = corners[np.isfinite(corners).all(axis=1)]
    elif is_geographic:
        plain = other if layer.polygons.crs else layer
        if len(plain.polygons.geometry):
            raise RsnasError(f"{plain.path}: has no CRS, but the other layer has; assign it one")
    elif crs:
        size /= crs.units_factor[1]
    margin = _LAYER_MARGIN / _LAYER_PIXEL_SIZE * size
    left, bottom = corners.min(axis=0) - margin
    right, top = corners.max(axis=0) + margin
    width, height = math.ceil((right - left) / size), math.ceil((top - bottom) / size)
    return Grid(width, height, Affine(size, 0, left, 0, -size, top), crs)


def _whole_area(aoi: Polygons, grid: Grid, layer: Source) -> shapely.Geometry:
    """Return an area in a layer's pixels, also where it reaches far beyond that layer's grid."""
    polygons, _ = aoi.on_grid(grid, round(_MAX_AOI_REACH / _LAYER_PIXEL_SIZE))
    if not shapely.intersects(polygons, grid.window.box()).any():
        raise aoi.no_overlap_error(grid, layer)
    return shapely.union_all(polygons)


def _layer_coverage(before: Date, after: Map, ground: Ground, shift: Shift) -> shapely.Geometry:
    """Return the ground that a later layer covers, which no file states.

    A layer of one district must not remove the rest of the town. But a layer that reaches nearly
    all of the reference covers it whole, or no building at its edge could ever be removed.
    """
    hull = _hull(after.on(ground.grid, shift))
    reference = ground.area
    near_share = 1.0
    if isinstance(before, Map):
        # Only the buildings near the grid are placed on it.
        near = before.on(ground.grid, no_shift)
        near_share = len(near.buildings) / max(len(before.polygons.geometry), 1)
        reference = _hull(near)
    reached = reference.intersection(hull.buffer(_HULL_MARGIN / ground.pixel_size))
    if near_share * reached.area >= _MIN_HULL_SHARE * reference.area:
        return ground.area.intersection(reference.union(hull).envelope)
    ground.notes.warn(
        f"{after.path.name} covers only a part of {before.path.name}, so only the hull of its "
        "buildings was compared; give the area that it covers with --aoi"
    )
    return ground.area.intersection(hull)


def _hull(layer: PlacedMap) -> shapely.Geometry:
    return shapely.GeometryCollection(list(layer.buildings.geometry)).convex_hull


def _unshift(pixels: np.ndarray, grid: Grid, shift: Shift) -> np.ndarray:
    """Move an outline back by its median shift, in whole pixels so that no imagery is resampled."""
    if not len(pixels):
        return pixels
    on_map = apply_affine(grid.transform, pixels)
    offsets = apply_affine(~grid.transform, on_map + shift(on_map)) - pixels
    return pixels - np.rint(np.median(offsets, axis=0))
