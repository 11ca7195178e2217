"""Read polygons from any vector file, and lay them on a grid."""

import warnings
import zipfile
from dataclasses import dataclass
from functools import cache, cached_property, partial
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
from rsnas.imagery.grid import Grid, crs_transformer
from rsnas.imagery.scene import Scene
from rsnas.utils.paths import Source, require_file, unique_paths, vector_name, visible_entries

if TYPE_CHECKING:
    import geopandas

_TEXT_SUFFIXES = (".geojson", ".geojsonl", ".json", ".kml", ".gml")
VECTOR_SUFFIXES = (*_TEXT_SUFFIXES, ".gdb", ".gpkg", ".shp", ".fgb", ".parquet", ".zip")
_SPECK = 0.01  # of a pixel


def is_vector(path: Path) -> bool:
    return path.suffix.lower() in VECTOR_SUFFIXES


def vectors_in(folder: Path) -> list[Path]:
    """The vector files in a folder and below it."""
    found = []
    for entry in visible_entries(folder):
        found += [entry] if is_vector(entry) else vectors_in(entry) if entry.is_dir() else []
    return unique_paths(found)


@dataclass(frozen=True)
class Polygons:
    """The valid single polygons of a file."""

    path: Path
    geometry: NDArray[Any]
    crs: CRS | None
    values: NDArray[Any] | None  # of the field that was asked for, as text
    repaired: int
    skipped: int  # features that hold no polygon, or no value

    @cached_property
    def _tree(self) -> shapely.STRtree:
        return shapely.STRtree(self.geometry)

    def on_grid(self, grid: Grid) -> tuple[NDArray[Any], NDArray[np.intp]]:
        """The polygons on and around the grid, in its pixels, and their places in the file.

        Where either side lacks a CRS, both are taken to use the same coordinates.
        """
        if not len(self.geometry):
            return self.geometry, np.zeros(0, np.intp)
        # Polygons just off the grid still show how far the labelled ground reaches.
        around = grid.to_map(grid.window.pad(max(grid.width, grid.height) // 4).box())
        if self.crs and grid.crs and _passes_antimeridian(grid):
            near, placed = self._near_meridian(around, CRS(grid.crs))
        elif self.crs is None or grid.crs is None or self.crs == CRS(grid.crs):
            near = np.sort(self._tree.query(around))
            placed = self.geometry[near]
        else:
            to_grid = crs_transformer(self.crs, grid.crs, self.path)
            left, bottom, right, top = around.bounds
            bounds = to_grid.transform_bounds(left, bottom, right, top, direction="INVERSE")
            is_plain_box = np.isfinite(bounds).all() and bounds[0] < bounds[2]
            near = np.sort(self._tree.query(shapely.box(*bounds) if is_plain_box else self._all()))
            placed = shapely.transform(self.geometry[near], to_grid.transform, interleaved=False)
        is_placed = np.isfinite(shapely.bounds(placed)).all(axis=1)
        polygons = _repair(grid.to_pixels(placed[is_placed]))
        # Longitudes and latitudes are small numbers, so they fall on any picture, as specks.
        if self.crs and not grid.crs and len(polygons) and shapely.area(polygons).max() < _SPECK:
            raise RsnasError(
                f"{self.path}: is in {self.crs.name}, but the image has no CRS; georeference the "
                "image, or give the polygons in its pixels"
            )
        return polygons, near[is_placed]

    def area_on(self, grid: Grid, image: Source) -> shapely.Geometry:
        """The part of the grid that the polygons cover, in its pixels."""
        area = shapely.union_all(self.on_grid(grid)[0]).intersection(grid.window.box())
        if not area.area:
            raise self.no_overlap_error(grid, image)
        shapely.prepare(area)
        return area

    def no_overlap_error(self, grid: Grid, image: Source) -> RsnasError:
        if not len(self.geometry):
            return _no_polygons(self.path)
        own = _describe_place(shapely.total_bounds(self.geometry), self.crs)
        other = _describe_place(grid.to_map(grid.window.box()).bounds, grid.crs)
        return RsnasError(
            f"{self.path}: no polygon ({own}) lies on {image} ({other}); check that both show "
            "the same place and that each has the right CRS"
        )

    def _near_meridian(
        self, around: shapely.Polygon, crs: CRS
    ) -> tuple[NDArray[np.intp], NDArray[Any]]:
        """For a grid that counts on past 180 degrees, where polygons start again at -180."""
        to_grid, middle = crs_transformer(self.crs, crs, self.path), around.centroid.x

        def turned(x: NDArray[np.float64], y: NDArray[np.float64]) -> tuple[Any, Any]:
            x, y = to_grid.transform(x, y)
            return x - 360 * np.round((x - middle) / 360), y

        placed = shapely.transform(self.geometry, turned, interleaved=False)
        # One on the far side of the Earth is torn across the whole map.
        left, _, right, _ = shapely.bounds(placed).T
        near = np.flatnonzero(
            shapely.intersects(shapely.envelope(placed), around) & (right - left < 180)
        )
        return near, placed[near]

    def _all(self) -> shapely.Polygon:
        return shapely.box(*shapely.total_bounds(self.geometry))


def read_polygons(path: Path, field: str | None = None, may_be_empty: bool = False) -> Polygons:
    frame = _read_frame(path)
    if field is not None and frame.empty:
        frame[field] = None  # an empty GeoJSON file has no fields
    if field is not None and field not in frame.columns:
        fields = ", ".join(map(str, frame.columns.drop(frame.geometry.name))) or "none"
        raise RsnasError(f"{path}: has no field '{field}'; its fields are: {fields}")
    features = len(frame)
    if field is not None:
        frame = frame[frame[field].notna()]
    shapes = shapely.force_2d(frame.geometry.to_numpy())
    repaired = int((~shapely.is_valid(shapes) & ~shapely.is_missing(shapes)).sum())
    parts, owners = shapely.get_parts(_repair(shapes), return_index=True)
    parts, nested = shapely.get_parts(parts, return_index=True)  # multipolygons in collections
    is_polygon = shapely.area(parts) > 0
    parts, owners = parts[is_polygon], owners[nested][is_polygon]
    if not len(parts) and not may_be_empty:
        raise _no_polygons(path)
    crs = frame.crs
    # GeoJSON without a CRS is read as degrees, even when it plainly holds metres or pixels.
    if crs and crs.is_geographic and len(parts) and abs(shapely.bounds(parts)[:, 1::2]).max() > 90:
        crs = None
    values = None
    if field is not None:
        values = frame[field].convert_dtypes().astype(str).str.strip().to_numpy()[owners]
    return Polygons(path, parts, crs, values, repaired, features - len(np.unique(owners)))


def _read_frame(path: Path) -> "geopandas.GeoDataFrame":
    # These take half a second to import, and most runs of segment read no vector file.
    import geopandas
    import pyogrio
    from pyogrio.errors import DataLayerError, DataSourceError

    require_file(path)
    if path.suffix.lower() in _TEXT_SUFFIXES:
        require_size(path, MAX_TEXT_VECTOR_BYTES, "cut out your area with ogr2ogr -spat")
    try:
        if path.suffix.lower() == ".zip":
            _check_zip(path)
        if path.suffix.lower() == ".parquet":
            return geopandas.read_parquet(path)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # GDAL's remarks on what it mended
            layers = [name for name, shape in pyogrio.list_layers(vector_name(path)) if shape]
            if len(layers) != 1:
                raise RsnasError(
                    f"{path}: has {len(layers)} layers with shapes ({', '.join(layers)}); "
                    "save the one that is meant as a file of its own"
                )
            return pyogrio.read_dataframe(vector_name(path), layer=layers[0], on_invalid="fix")
    except (DataSourceError, DataLayerError, ValueError, zipfile.BadZipFile) as error:
        raise RsnasError(
            f"{path}: cannot be read as a vector file ({first_line(error).split(';')[0]}); "
            "check that it is complete"
        ) from error


def _check_zip(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        sizes = [member.file_size for member in archive.infolist()]
    if len(sizes) > MAX_MEMBERS or sum(sizes) > MAX_UNPACKED_BYTES:
        raise RsnasError(
            f"{path}: passes the limit of {describe_bytes(MAX_UNPACKED_BYTES)} unpacked or "
            f"{MAX_MEMBERS} members; if you trust it, unpack it and name the file"
        )


def _no_polygons(path: Path) -> RsnasError:
    return RsnasError(f"{path}: holds no polygons; points and lines cannot mark an area")


def _passes_antimeridian(grid: Grid) -> bool:
    assert grid.crs
    left, _, right, _ = grid.to_map(grid.window.box()).bounds
    return grid.crs.is_geographic and max(-left, right) > 180


def _repair(shapes: NDArray[Any]) -> NDArray[Any]:
    broken = ~shapely.is_valid(shapes)
    shapes = shapes.copy()
    shapes[broken] = shapely.make_valid(shapes[broken], method="structure", keep_collapsed=False)
    return shapes


def _describe_place(bounds: Any, crs: Any) -> str:
    x, y = (bounds[0] + bounds[2]) / 2, (bounds[1] + bounds[3]) / 2
    return f"around {x:.7g}, {y:.7g} in {CRS(crs).name if crs else 'no CRS'}"


class AreaOfInterest:
    """A vector file that is read once, however many scenes it limits."""

    def __init__(self, path: Path) -> None:

        # On first use, so that a bad file is reported in each scene's record.
        self._polygons = cache(partial(read_polygons, path))

    def on(self, scene: Scene) -> shapely.Geometry:
        """Its polygons as one area, in the scene's pixels."""
        return self._polygons().area_on(scene.grid, scene.path)
