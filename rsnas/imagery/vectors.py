"""Read polygons from any vector file, and lay them on a grid."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import geopandas
import numpy as np
import pyogrio
import shapely
from numpy.typing import NDArray
from pyogrio.errors import DataLayerError, DataSourceError
from pyproj import CRS, Transformer

from rsnas.errors import RsnasError, first_line
from rsnas.files import require_file
from rsnas.imagery.grid import Grid

VECTOR_SUFFIXES = (
    ".geojson",
    ".geojsonl",
    ".gdb",
    ".json",
    ".gpkg",
    ".shp",
    ".fgb",
    ".parquet",
    ".kml",
    ".gml",
    ".zip",
)


def is_vector(path: Path) -> bool:
    return path.suffix.lower() in VECTOR_SUFFIXES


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
        # Polygons just off the grid still show how far the labelled ground reaches.
        around = grid.to_map(grid.window.grown(max(grid.width, grid.height) // 4).box())
        if self.crs is None or grid.crs is None or self.crs == CRS(grid.crs):
            near = np.sort(self._tree.query(around))
            placed = self.geometry[near]
        else:
            to_grid = Transformer.from_crs(self.crs, grid.crs, always_xy=True)
            left, bottom, right, top = around.bounds
            bounds = to_grid.transform_bounds(left, bottom, right, top, direction="INVERSE")
            is_plain_box = np.isfinite(bounds).all() and bounds[0] < bounds[2]
            near = np.sort(self._tree.query(shapely.box(*bounds) if is_plain_box else self._all()))
            placed = shapely.transform(self.geometry[near], to_grid.transform, interleaved=False)
        is_placed = np.isfinite(shapely.bounds(placed)).all(axis=1)
        return _repair(grid.to_pixels(placed[is_placed])), near[is_placed]

    def area_on(self, grid: Grid, image: Path) -> shapely.Geometry:
        """The part of the grid that the polygons cover, in its pixels."""
        area = shapely.union_all(self.on_grid(grid)[0]).intersection(grid.window.box())
        if not area.area:
            raise self.misses(grid, image)
        shapely.prepare(area)
        return area

    def misses(self, grid: Grid, image: Path) -> RsnasError:
        own = _describe_place(shapely.total_bounds(self.geometry), self.crs)
        other = _describe_place(grid.to_map(grid.window.box()).bounds, grid.crs)
        return RsnasError(
            f"{self.path}: no polygon ({own}) lies on {image} ({other}); check that both show "
            "the same place and that each has the right CRS"
        )

    def _all(self) -> shapely.Polygon:
        return shapely.box(*shapely.total_bounds(self.geometry))


def read_polygons(path: Path, field: str | None = None, may_be_empty: bool = False) -> Polygons:
    frame = _read_frame(path)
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
        raise RsnasError(f"{path}: holds no polygons; points and lines cannot mark an area")
    crs = frame.crs
    # GeoJSON without a CRS is read as degrees, even when it plainly holds metres or pixels.
    if crs and crs.is_geographic and len(parts) and abs(shapely.bounds(parts)[:, 1::2]).max() > 90:
        crs = None
    values = None
    if field is not None:
        values = frame[field].convert_dtypes().astype(str).str.strip().to_numpy()[owners]
    return Polygons(path, parts, crs, values, repaired, features - len(np.unique(owners)))


def _read_frame(path: Path) -> geopandas.GeoDataFrame:
    require_file(path)
    try:
        if path.suffix.lower() == ".parquet":
            return geopandas.read_parquet(path)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # GDAL's remarks on what it mended
            layers = [name for name, shape in pyogrio.list_layers(path.absolute()) if shape]
            if len(layers) != 1:
                raise RsnasError(
                    f"{path}: has {len(layers)} layers with shapes ({', '.join(layers)}); "
                    "save the one that is meant as a file of its own"
                )
            return pyogrio.read_dataframe(path.absolute(), layer=layers[0], on_invalid="fix")
    except (DataSourceError, DataLayerError, ValueError) as error:
        raise RsnasError(
            f"{path}: cannot be read as a vector file ({first_line(error).split(';')[0]}); "
            "check that it is complete"
        ) from error


def _repair(shapes: NDArray[Any]) -> NDArray[Any]:
    broken = ~shapely.is_valid(shapes)
    shapes = shapes.copy()
    shapes[broken] = shapely.make_valid(shapes[broken], method="structure", keep_collapsed=False)
    return shapes


def _describe_place(bounds: Any, crs: Any) -> str:
    x, y = (bounds[0] + bounds[2]) / 2, (bounds[1] + bounds[3]) / 2
    return f"around {x:.7g}, {y:.7g} in {CRS(crs).name if crs else 'no CRS'}"
