"""The zones of `--zones`: read once, placed on each scene's grid, and written back."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import shapely
from numpy.typing import NDArray
from rasterio.crs import CRS

from rsnas.errors import RsnasError
from rsnas.imagery.grid import Grid, Window
from rsnas.records import Notes
from rsnas.utils.paths import Source
from rsnas.vector.features import FieldType, Schema
from rsnas.vector.fields import Fields, read_fields
from rsnas.vector.layer import read_layer
from rsnas.vector.reader import Polygons
from rsnas.vector.writer import feature_writer

SourceT = TypeVar("SourceT", bound=Source)

# What follows the stem of a result in that of its zones.
ZONES_ENDING = ".zones"

_AREA_DECIMALS = 2
_SHARE_DECIMALS = 4


class ZoneFile:
    """The zones of a vector file, which are read once for any number of scenes.

    Args:
        path: A vector file. Each feature is a zone, which may have several parts.
        field: The field that names the zones. The default is the first that tells them apart,
            preferring `name`, then such as `ward_name`, then any text. Without one, they are
            numbered from 1.

    Attributes:
        polygons: The parts of the zones. The value of each is its zone's row.
        fields: The zones' own fields.
        name_type: The type of their names.
        names: The name of each zone.
    """

    def __init__(self, path: Path, field: str | None = None) -> None:
        layer = read_layer(path, None, None)
        rows = np.arange(len(layer.geometry)).astype(object)
        self.polygons = Polygons.of(layer._replace(values=rows), path)
        if not len(self.polygons.geometry):
            raise RsnasError(f"{path}: holds no polygons; points and lines cannot mark a zone")
        self.fields = read_fields(path)
        if field is not None and field not in self.fields.types:
            known = ", ".join(self.fields.types) or "none"
            raise RsnasError(f"{path}: has no field '{field}'; its fields are: {known}")
        field = field or _naming_field(self.fields, np.unique(self._row_of_part))
        self.name_type: FieldType = self.fields.types[field] if field else "integer"
        self.names = self.fields.values[field] if field else rows + 1

    def on(self, grid: Grid, image: Source, *, must_overlap: bool = True) -> "Zones":
        """Return the zones that overlap an image's grid.

        Args:
            grid: The grid.
            image: Its name, for messages.
            must_overlap: Whether to refuse an image without a zone. Otherwise that is a warning,
                which suits a batch, whose outer sheets may lie beyond the last zone.
        """
        parts, indices = self.polygons.on_grid(grid)
        rows, geometry = _collect(parts, self._row_of_part[indices])
        # Parts that are far from the grid were not reprojected, but belong to their zones.
        own_areas = shapely.area(self.polygons.geometry)
        whole = np.bincount(self._row_of_part, own_areas)[rows]
        near = np.bincount(self._row_of_part[indices], own_areas[indices])[rows]
        pixel_counts = shapely.area(geometry) * whole / near
        inside = shapely.area(shapely.intersection(geometry, grid.window.box())) > 0
        zones = Zones(self, grid, rows[inside], geometry[inside], pixel_counts[inside], Notes())
        if not inside.any():
            if must_overlap:
                raise self.polygons.no_overlap_error(grid, image)
            zones.notes.warn(f"no zone of {self.polygons.path} lies on the scene")
        return zones

    def geometry(self, rows: NDArray[np.intp]) -> NDArray[np.object_]:
        """Return the multipolygons of some rows, which ascend, in the file's own coordinates."""
        is_wanted = np.isin(self._row_of_part, rows)
        return _collect(self.polygons.geometry[is_wanted], self._row_of_part[is_wanted])[1]

    @cached_property
    def _row_of_part(self) -> NDArray[np.intp]:
        return np.asarray(self.polygons.values, np.intp)


@dataclass(frozen=True)
class Zones:
    """The zones that overlap a grid. `ZoneFile.on` makes them.

    Attributes:
        file: All the zones.
        grid: The grid.
        rows: The row of each zone in the file.
        geometry: Its multipolygon, in the grid's pixels.
        pixel_counts: Its whole area in pixels, on the grid or beyond it.
        notes: Warnings for the record.
    """

    file: ZoneFile
    grid: Grid
    rows: NDArray[np.intp]
    geometry: NDArray[np.object_]
    pixel_counts: NDArray[np.float64]
    notes: Notes

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def tree(self) -> shapely.STRtree:
        """A spatial index of `geometry`, which is then prepared too."""
        shapely.prepare(self.geometry)
        return shapely.STRtree(self.geometry)

    def clipped(self, window: Window) -> Iterator[tuple[int, shapely.Geometry]]:
        """Yield the index of each zone in a window, with its part of the window."""
        for index in self.tree.query(window.box()).tolist():
            part = shapely.clip_by_rect(self.geometry[index], *window.box().bounds)
            if part.area:
                yield index, part

    def area_column(self, name: str, pixels: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """Return a field of areas in square metres or, without a pixel size, in pixels."""
        unit = "m2" if self.grid.pixel_area else "px"
        return {f"{name}_{unit}": (pixels * (self.grid.pixel_area or 1.0)).round(_AREA_DECIMALS)}

    def write(
        self,
        path: Path,
        covered: NDArray[Any],
        statistics: Mapping[str, NDArray[Any]],
        style: str | None = None,
    ) -> None:
        """Write the zones whole, in their own CRS, with their own fields and with statistics.

        Args:
            path: A new file in any vector format.
            covered: The area of each zone that has data, in pixels.
            statistics: Integer or float fields, with a value for each zone.
            style: The layer's QGIS style.
        """
        coverage = self.area_column("covered", covered)
        coverage["covered_share"] = area_share(covered, self.pixel_counts)
        # The names of classes are the user's, and may clash.
        added = _numeric_fields(statistics).avoiding(["zone", *coverage], "class_")
        own = self.file.fields.avoiding(["zone", *coverage, *added.types], "source_")
        types: dict[str, FieldType] = {"zone": self.file.name_type}
        types |= own.types | _numeric_fields(coverage).types | added.types
        names = {"zone": self.file.names[self.rows]}
        own_crs = self.file.polygons.crs
        crs = CRS.from_user_input(own_crs) if own_crs else self.grid.crs
        with feature_writer(path, Schema(crs, types, "MultiPolygon", style)) as write:
            write(
                self.file.geometry(self.rows), names | own.take(self.rows) | coverage | added.values
            )


# `ZoneFile.on` for one image, whose grid is not yet chosen.
PlaceZones = Callable[[Grid], Zones]


def without_zone_results(paths: Sequence[SourceT]) -> list[SourceT]:
    """Leave out the files that `--zones` wrote beside others of these, as `out/*.gpkg` finds."""
    zones = {zones_of(path) for path in paths if isinstance(path, Path) and path.suffix}
    return [path for path in paths if path not in zones]


def zones_of(layer: Path) -> Path:
    """Return where the zones of a layer of results are written."""
    return layer.with_suffix(ZONES_ENDING + layer.suffix)


def area_share(part: NDArray[Any], whole: NDArray[Any]) -> NDArray[np.float64]:
    """Divide areas, with NaN for a whole of 0. Counting pixels can take a part past its whole."""
    shares = np.divide(part, whole, out=np.full(len(part), np.nan), where=whole > 0)
    return np.minimum(shares, 1).round(_SHARE_DECIMALS)


def _naming_field(fields: Fields, rows: NDArray[np.intp]) -> str | None:
    """Return the field that best names the features in `rows`, if any tells them apart."""

    def tells_apart(name: str) -> bool:
        values = fields.values[name][rows].tolist()
        return len(set(values) - {None, ""}) == len(values)

    def rank(name: str) -> tuple[bool, ...]:
        folded = name.casefold()
        return folded != "name", "name" not in folded, fields.types[name] != "text"

    candidates = [name for name, kind in fields.types.items() if kind in ("text", "integer")]
    return next(filter(tells_apart, sorted(candidates, key=rank)), None)


def _collect(
    parts: NDArray[np.object_], rows: NDArray[np.intp]
) -> tuple[NDArray[np.intp], NDArray[np.object_]]:
    """Return the distinct rows of some polygons, which ascend, and the multipolygon of each."""
    # Repair after reprojection can have split a polygon.
    polygons, parents = shapely.get_parts(parts, return_index=True)
    distinct, indices = np.unique(rows[parents], return_inverse=True)
    if not len(distinct):
        return distinct, polygons
    return distinct, shapely.multipolygons(polygons, indices=indices)


def _numeric_fields(columns: Mapping[str, NDArray[Any]]) -> Fields:
    types: dict[str, FieldType] = {
        name: "integer" if values.dtype.kind == "i" else "real" for name, values in columns.items()
    }
    return Fields(types, dict(columns))
