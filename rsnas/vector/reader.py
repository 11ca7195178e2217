"""Read the polygons of any vector file, and reproject them onto a raster's pixel grid."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import shapely
from affine import Affine
from numpy.typing import NDArray
from pyproj import CRS

from rsnas.errors import RsnasError
from rsnas.imagery.grid import Grid, crs_transformer, wrap_longitude
from rsnas.utils.paths import Source, unique_paths, visible_entries
from rsnas.vector.layer import TEXT_SUFFIXES, Layer, read_layer

VECTOR_SUFFIXES = (*TEXT_SUFFIXES, ".gdb", ".gpkg", ".shp", ".fgb", ".parquet", ".zip")
# If every polygon is smaller than this many pixels, the coordinates cannot be pixels.
_MIN_PIXEL_AREA = 0.01
# Shapes in an image's pixels reach past its top by at most this fraction of their height.
_MAX_OVERHANG = 0.25
# An edge that is no longer bends by a few centimetres in reprojection. The second is in map units.
_MAX_EDGE_DEGREES = 0.01
_MAX_EDGE_LENGTH = 1000
# An outline of more such edges has a damaged coordinate.
_MAX_EDGE_STEPS = 1e6
_MAX_LATITUDE = 90
_MAX_LONGITUDE = 180

_log = logging.getLogger(__name__)


class NoOverlapError(RsnasError):
    """The polygons of a file miss an image."""


@dataclass(frozen=True)
class Polygons:
    """The polygons of a vector file, made valid and with multipolygons exploded.

    Attributes:
        path: The file.
        geometry: The polygons, in the file's coordinates.
        crs: The file's CRS; None if it is unknown.
        rows: The row of each polygon's feature, from 0.
        values: Each polygon's value, as text, in the field that was asked for; "" for none.
        traces: The features that have a place but no area: points, open lines, flat polygons.
        repaired: The number of features whose geometry was invalid, or was a closed line.
        skipped: The number of features without a polygon, or without a value.
    """

    path: Path
    geometry: NDArray[Any]
    crs: CRS | None
    rows: NDArray[np.intp]
    values: NDArray[Any] | None
    traces: NDArray[Any]
    repaired: int
    skipped: int

    @classmethod
    def of(cls, layer: Layer, path: Path) -> Self:
        """Repair the features of a layer that was read from `path`."""
        geometries = shapely.force_2d(layer.geometry)
        is_present = ~shapely.is_missing(geometries) & ~shapely.is_empty(geometries)
        parts, rows = _explode(_make_valid(geometries))
        # CAD drawings and OpenStreetMap give an outline as a closed line.
        is_outline = shapely.is_closed(parts) & (shapely.get_num_points(parts) > 3)
        parts[is_outline] = [shapely.Polygon(line) for line in parts[is_outline]]
        is_repaired = is_present & ~shapely.is_valid(geometries)
        is_repaired[rows[is_outline]] = True
        parts, parents = _explode(_make_valid(parts))
        has_area = shapely.area(parts) > 0
        rows = rows[parents][has_area]
        has_polygon = np.isin(np.arange(len(geometries)), rows)
        is_used = has_polygon if layer.values is None else has_polygon & (layer.values != "")
        return cls(
            path=path,
            geometry=parts[has_area],
            crs=_plausible_crs(layer.crs, parts[has_area]),
            rows=rows,
            values=None if layer.values is None else layer.values[rows],
            traces=_as_traces(geometries[is_present & ~has_polygon]),
            repaired=int(is_repaired.sum()),
            skipped=int(np.count_nonzero(~is_used)),
        )

    def on_grid(self, grid: Grid, margin: int = 0) -> tuple[NDArray[Any], NDArray[np.intp]]:
        """Select the polygons on and around a grid, and convert them to its pixel coordinates.

        If either side lacks a CRS, both are taken to use the same map coordinates. On an
        image without georeferencing, rows may also count down from 0, as QGIS shows them.

        Args:
            grid: The grid.
            margin: Select at least this many pixels around it.

        Returns:
            The polygons, and their indices in `geometry`.
        """
        if not len(self.geometry):
            return self.geometry, np.zeros(0, np.intp)
        counts_rows = grid.crs is None and grid.transform.e > 0 and grid.transform.f >= 0
        if counts_rows and self.has_negative_rows:
            grid = replace(grid, transform=Affine.scale(1, -1) @ grid.transform)
        reprojected, indices = self._select_near(grid, margin)
        is_finite = np.isfinite(shapely.bounds(reprojected)).all(axis=1)
        polygons = _make_valid(grid.to_pixels(reprojected[is_finite]))
        # Longitudes and latitudes are small numbers, so as pixels they would fall on any image.
        if self.crs and not grid.crs and _are_subpixel(polygons):
            raise RsnasError(
                f"{self.path}: is in {self.crs.name}, but the image has no CRS; georeference the "
                "image, or give the polygons in its pixels"
            )
        return polygons, indices[is_finite]

    def traces_on(self, grid: Grid) -> NDArray[Any]:
        """Return the `traces` on and around a grid, in its pixel coordinates."""
        traces, _ = self._traces.on_grid(grid)
        return traces

    @cached_property
    def has_negative_rows(self) -> bool:
        """Whether the polygons lie below y = 0."""
        _, bottom, _, top = shapely.total_bounds(self.geometry)
        return bool(top < _MAX_OVERHANG * (top - bottom) and bottom < 0)

    def area_on(self, grid: Grid, image: Source) -> shapely.Geometry:
        """Return the part of an image's grid that the polygons cover, in pixel coordinates.

        Raises:
            NoOverlapError: If they cover none of it.
        """
        polygons, _ = self.on_grid(grid)
        area = shapely.union_all(polygons).intersection(grid.window.box())
        if not area.area:
            raise self.no_overlap_error(grid, image)
        shapely.prepare(area)
        return area

    def no_overlap_error(self, grid: Grid, image: Source) -> RsnasError:
        """Return the error for polygons that miss an image, which says where each side lies."""
        if not len(self.geometry):
            return _no_polygons_error(self.path)
        polygons_at = _describe_location(shapely.total_bounds(self.geometry), self.crs)
        image_at = _describe_location(grid.to_map(grid.window.box()).bounds, grid.crs)
        return NoOverlapError(
            f"{self.path}: no polygon ({polygons_at}) lies on {image} ({image_at}); check that "
            "both show the same place and that each has the right CRS"
        )

    @cached_property
    def _traces(self) -> Self:
        return replace(self, geometry=self.traces, values=None)

    @cached_property
    def _tree(self) -> shapely.STRtree:
        return shapely.STRtree(self.geometry)

    def _select_near(self, grid: Grid, margin: int) -> tuple[NDArray[Any], NDArray[np.intp]]:
        """Return the polygons near a grid in its map coordinates, and their indices."""
        # Polygons just off the grid still show how far the labelled area reaches.
        margin = max(grid.width // 4, grid.height // 4, margin)
        extent = grid.to_map(grid.window.pad(margin).box())
        if self.crs and grid.crs and _crosses_antimeridian(grid):
            return self._select_across_antimeridian(extent, CRS(grid.crs))
        if self.crs is None or grid.crs is None or self.crs == CRS(grid.crs):
            indices = np.sort(self._tree.query(extent))
            return self.geometry[indices], indices

        to_grid = crs_transformer(self.crs, grid.crs, self.path)
        left, bottom, right, top = extent.bounds
        bounds = to_grid.transform_bounds(left, bottom, right, top, direction="INVERSE")
        is_ordinary_box = np.isfinite(bounds).all() and bounds[0] < bounds[2]
        query_bounds = bounds if is_ordinary_box else shapely.total_bounds(self.geometry)
        indices = np.sort(self._tree.query(shapely.box(*query_bounds)))
        polygons = self.geometry[indices]
        # A long edge, such as a border along a parallel, is a curve in another CRS.
        max_length = _MAX_EDGE_DEGREES if self.crs.is_geographic else _MAX_EDGE_LENGTH
        steps = shapely.length(polygons) / max_length
        is_long = (steps > 2) & (steps < _MAX_EDGE_STEPS)
        polygons[is_long] = shapely.segmentize(polygons[is_long], max_length)
        return shapely.transform(polygons, to_grid.transform, interleaved=False), indices

    def _select_across_antimeridian(
        self, extent: shapely.Polygon, crs: CRS
    ) -> tuple[NDArray[Any], NDArray[np.intp]]:
        """Select for a grid whose longitudes go on past 180, where the file's restart at -180."""
        to_grid = crs_transformer(self.crs, crs, self.path)
        center = extent.centroid.x

        def reproject(x: NDArray[np.float64], y: NDArray[np.float64]) -> tuple[Any, Any]:
            longitudes, latitudes = to_grid.transform(x, y)
            return wrap_longitude(longitudes, center), latitudes

        polygons = shapely.transform(self.geometry, reproject, interleaved=False)
        # Wrapping stretches a polygon on the far side of the Earth across the whole map.
        left, _, right, _ = shapely.bounds(polygons).T
        is_intact = right - left < _MAX_LONGITUDE
        indices = np.flatnonzero(shapely.intersects(shapely.envelope(polygons), extent) & is_intact)
        return polygons[indices], indices


def read_polygons(
    path: Path, field: str | None = None, *, encoding: str | None = None, may_be_empty: bool = False
) -> Polygons:
    """Read the polygons of a vector file with one layer.

    Args:
        path: A file with one of `VECTOR_SUFFIXES`.
        field: An attribute to read with them.
        encoding: That of the file's text. The default is the declared one, or else UTF-8.
        may_be_empty: Whether to accept a file without polygons.
    """
    layer = read_layer(path, field, encoding)
    polygons = Polygons.of(layer, path)
    if not len(polygons.geometry) and not may_be_empty:
        raise _no_polygons_error(path)
    _log.debug("%s: %d polygons in %d features", path, len(polygons.geometry), len(layer.geometry))
    return polygons


def is_vector(path: Path) -> bool:
    """Return whether a path has the suffix of a vector format."""
    return path.suffix.lower() in VECTOR_SUFFIXES


def vectors_in(folder: Path) -> list[Path]:
    """Return the vector files in a folder and below it, in order of name."""
    found = []
    for entry in visible_entries(folder):
        if is_vector(entry):
            found.append(entry)
        elif entry.is_dir():
            found += vectors_in(entry)
    return unique_paths(found)


def _explode(geometries: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """Return the single parts of some geometries, and the index of the geometry of each."""
    parts, rows = shapely.get_parts(geometries, return_index=True)
    # A geometry collection may hold multipolygons.
    parts, parents = shapely.get_parts(parts, return_index=True)
    return parts, rows[parents]


def _as_traces(geometries: NDArray[Any]) -> NDArray[Any]:
    """Return valid points and lines for geometries that have no area."""
    parts, _ = _explode(shapely.make_valid(geometries, method="structure", keep_collapsed=True))
    return parts[~shapely.is_empty(parts)]


def _make_valid(geometries: NDArray[Any]) -> NDArray[Any]:
    is_invalid = ~shapely.is_valid(geometries)
    result = geometries.copy()
    result[is_invalid] = shapely.make_valid(
        geometries[is_invalid], method="structure", keep_collapsed=False
    )
    return result


def _plausible_crs(crs: CRS | None, polygons: NDArray[Any]) -> CRS | None:
    """GeoJSON without a CRS is read as degrees, even when it plainly holds metres or pixels."""
    if not crs or not crs.is_geographic or not len(polygons):
        return crs
    latitudes = shapely.bounds(polygons)[:, 1::2]
    return None if abs(latitudes).max() > _MAX_LATITUDE else crs


def _are_subpixel(polygons: NDArray[Any]) -> bool:
    return bool(0 < shapely.area(polygons).max(initial=0) < _MIN_PIXEL_AREA)


def _crosses_antimeridian(grid: Grid) -> bool:
    assert grid.crs
    left, _, right, _ = grid.to_map(grid.window.box()).bounds
    return grid.crs.is_geographic and max(-left, right) > _MAX_LONGITUDE


def _no_polygons_error(path: Path) -> RsnasError:
    return RsnasError(f"{path}: holds no polygons; points and lines cannot mark an area")


def _describe_location(bounds: Any, crs: Any) -> str:
    left, bottom, right, top = bounds
    x, y = (left + right) / 2, (bottom + top) / 2
    return f"around {x:.7g}, {y:.7g} in {CRS(crs).name if crs else 'no CRS'}"
