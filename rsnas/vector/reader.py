"""Read the polygons of any vector file, and reproject them onto a raster's pixel grid."""

import logging
import warnings
import zipfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import shapely
from numpy.typing import NDArray
from pyproj import CRS

from rsnas.errors import (
    MAX_MEMBERS,
    MAX_TEXT_VECTOR_BYTES,
    MAX_UNPACKED_BYTES,
    RsnasError,
    describe_bytes,
    first_line,
    require_size,
)
from rsnas.imagery.grid import Grid, crs_transformer, wrap_longitude
from rsnas.imagery.scene import Scene
from rsnas.utils.paths import Source, require_file, unique_paths, vector_name, visible_entries

if TYPE_CHECKING:
    import geopandas

_TEXT_SUFFIXES = (".geojson", ".geojsonl", ".json", ".kml", ".gml")
VECTOR_SUFFIXES = (*_TEXT_SUFFIXES, ".gdb", ".gpkg", ".shp", ".fgb", ".parquet", ".zip")
# If every polygon is smaller than this many pixels, the coordinates cannot be pixels.
_MIN_PIXEL_AREA = 0.01
_MAX_LATITUDE = 90
_MAX_LONGITUDE = 180

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Polygons:
    """The polygons of a vector file, made valid and with multipolygons exploded.

    Attributes:
        path: The file.
        geometry: The polygons, in the file's coordinates.
        crs: The file's CRS; None if it is unknown.
        values: Each polygon's value, as text, in the field that was asked for.
        repaired: The number of features whose geometry was invalid.
        skipped: The number of features without a polygon, or without a value.
    """

    path: Path
    geometry: NDArray[Any]
    crs: CRS | None
    values: NDArray[Any] | None
    repaired: int
    skipped: int

    def on_grid(self, grid: Grid) -> tuple[NDArray[Any], NDArray[np.intp]]:
        """Select the polygons on and around a grid, and convert them to its pixel coordinates.

        If either side lacks a CRS, both are taken to use the same map coordinates.

        Returns:
            The polygons, and their indices in `geometry`.
        """
        if not len(self.geometry):
            return self.geometry, np.zeros(0, np.intp)
        reprojected, indices = self._select_near(grid)
        is_finite = np.isfinite(shapely.bounds(reprojected)).all(axis=1)
        polygons = _make_valid(grid.to_pixels(reprojected[is_finite]))
        # Longitudes and latitudes are small numbers, so as pixels they would fall on any image.
        if self.crs and not grid.crs and _are_subpixel(polygons):
            raise RsnasError(
                f"{self.path}: is in {self.crs.name}, but the image has no CRS; georeference the "
                "image, or give the polygons in its pixels"
            )
        return polygons, indices[is_finite]

    def area_on(self, grid: Grid, image: Source) -> shapely.Geometry:
        """Return the part of an image's grid that the polygons cover, in pixel coordinates.

        Raises:
            RsnasError: If they cover none of it.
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
        return RsnasError(
            f"{self.path}: no polygon ({polygons_at}) lies on {image} ({image_at}); check that "
            "both show the same place and that each has the right CRS"
        )

    @cached_property
    def _tree(self) -> shapely.STRtree:
        return shapely.STRtree(self.geometry)

    def _select_near(self, grid: Grid) -> tuple[NDArray[Any], NDArray[np.intp]]:
        """Return the polygons near a grid in its map coordinates, and their indices."""
        # Polygons just off the grid still show how far the labelled area reaches.
        margin = max(grid.width, grid.height) // 4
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
        polygons = shapely.transform(self.geometry[indices], to_grid.transform, interleaved=False)
        return polygons, indices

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


class AreaOfInterest:
    """The polygons of `--aoi`, which are read once for any number of scenes."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def on(self, scene: Scene) -> shapely.Geometry:
        """Return the union of the polygons, in the scene's pixel coordinates."""
        return self._polygons.area_on(scene.grid, scene.path)

    @cached_property
    def _polygons(self) -> Polygons:
        # The file is read on first use, so that a bad one is reported in each scene's record.
        return read_polygons(self._path)


def read_polygons(path: Path, field: str | None = None, *, may_be_empty: bool = False) -> Polygons:
    """Read the polygons of a vector file with one layer. Points and lines are skipped.

    Args:
        path: A file with one of `VECTOR_SUFFIXES`.
        field: An attribute to read with them. Features without a value in it are skipped.
        may_be_empty: Whether to accept a file without polygons.
    """
    frame = _read_frame(path)
    feature_count = len(frame)
    if field is not None:
        frame = _rows_with_value(frame, field, path)
    geometries = shapely.force_2d(frame.geometry.to_numpy())
    is_invalid = ~shapely.is_valid(geometries) & ~shapely.is_missing(geometries)
    polygons, rows = _explode(_make_valid(geometries))
    if not len(polygons) and not may_be_empty:
        raise _no_polygons_error(path)
    values = None
    if field is not None:
        values = frame[field].convert_dtypes().astype(str).str.strip().to_numpy()[rows]
    _log.debug("%s: read %d polygons from %d features", path, len(polygons), feature_count)
    return Polygons(
        path=path,
        geometry=polygons,
        crs=_plausible_crs(frame.crs, polygons),
        values=values,
        repaired=int(is_invalid.sum()),
        skipped=feature_count - len(np.unique(rows)),
    )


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


def _read_frame(path: Path) -> "geopandas.GeoDataFrame":
    # These take half a second to import, and most runs of segment read no vector file.
    import geopandas
    import pyogrio
    from pyogrio.errors import DataLayerError, DataSourceError

    require_file(path)
    suffix = path.suffix.lower()
    if suffix in _TEXT_SUFFIXES:
        require_size(path, MAX_TEXT_VECTOR_BYTES, "cut out your area with ogr2ogr -spat")
    try:
        if suffix == ".zip":
            _check_zip_size(path)
        if suffix == ".parquet":
            return geopandas.read_parquet(path)
        # GDAL warns of each geometry that it fixes.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            all_layers = pyogrio.list_layers(vector_name(path))
            layers = [name for name, geometry_type in all_layers if geometry_type]
            if len(layers) != 1:
                raise RsnasError(
                    f"{path}: has {len(layers)} layers with shapes ({', '.join(layers)}); "
                    "save the one that is meant as a file of its own"
                )
            return pyogrio.read_dataframe(vector_name(path), layer=layers[0], on_invalid="fix")
    except (DataSourceError, DataLayerError, ValueError, zipfile.BadZipFile) as error:
        cause = first_line(error).partition(";")[0]
        raise RsnasError(
            f"{path}: cannot be read as a vector file ({cause}); check that it is complete"
        ) from error


def _check_zip_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        sizes = [member.file_size for member in archive.infolist()]
    if len(sizes) > MAX_MEMBERS or sum(sizes) > MAX_UNPACKED_BYTES:
        raise RsnasError(
            f"{path}: passes the limit of {describe_bytes(MAX_UNPACKED_BYTES)} unpacked or "
            f"{MAX_MEMBERS} members; if you trust it, unpack it and name the file"
        )


def _rows_with_value(
    frame: "geopandas.GeoDataFrame", field: str, path: Path
) -> "geopandas.GeoDataFrame":
    if frame.empty:
        frame[field] = None  # an empty GeoJSON file has no fields
    if field not in frame.columns:
        fields = ", ".join(map(str, frame.columns.drop(frame.geometry.name)))
        raise RsnasError(f"{path}: has no field '{field}'; its fields are: {fields or 'none'}")
    return frame[frame[field].notna()]


def _explode(geometries: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """Return the single polygons in some geometries, and the index of the geometry of each."""
    parts, rows = shapely.get_parts(geometries, return_index=True)
    # A geometry collection may hold multipolygons.
    parts, parents = shapely.get_parts(parts, return_index=True)
    is_polygon = shapely.area(parts) > 0
    return parts[is_polygon], rows[parents][is_polygon]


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
    return len(polygons) > 0 and shapely.area(polygons).max() < _MIN_PIXEL_AREA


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
