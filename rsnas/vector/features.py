"""Polygons with their attributes, held as one array for each column, and a layer's schema."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, Self

import numpy as np
import shapely
from numpy.typing import NDArray
from rasterio.crs import CRS

from rsnas.imagery.grid import Grid

FieldType = Literal["integer", "real", "boolean", "text", "date"]
# An array for each field of a schema. None and NaN are null, and a date is ISO 8601 text.
Attributes = Mapping[str, NDArray[Any]]
# Appends polygons and their attributes to a layer that is being written.
FeatureSink = Callable[[NDArray[np.object_], Attributes], None]


@dataclass(frozen=True)
class Schema:
    """What a new layer will hold.

    Attributes:
        crs: The CRS of its coordinates; None if it is unknown.
        fields: The type of each field, in order.
        geometry_type: In a layer of multipolygons, a polygon is stored as one with a single part.
        style: A QGIS style from `rsnas.vector.style`. Only a GeoPackage can carry it.
    """

    crs: CRS | None
    fields: Mapping[str, FieldType]
    geometry_type: Literal["Polygon", "MultiPolygon"] = "Polygon"
    style: str | None = None


@dataclass(frozen=True)
class Columns:
    """A table as a struct of arrays: each field of a subclass is a column of the same length.

    Indexing selects rows from every column, as NumPy does.
    """

    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        """Join the rows of one or more tables."""
        columns = ([getattr(part, field.name) for part in parts] for field in fields(cls))
        return cls(*map(np.concatenate, columns))


@dataclass(frozen=True)
class Footprints(Columns):
    """The polygons of buildings or of land cover.

    Attributes:
        geometry: Valid polygons in the grid's map coordinates.
        class_index: The index of each polygon's class.
        area: In square metres; NaN if the pixel size is unknown.
        confidence: The mean probability of the polygon's pixels.
        cut: Whether the scene's edge or nodata cuts the polygon.
    """

    geometry: NDArray[np.object_]
    class_index: NDArray[np.uint8]
    area: NDArray[np.float64]
    confidence: NDArray[np.float64]
    cut: NDArray[np.bool_]

    @classmethod
    def empty(cls) -> Self:
        """Return a table without rows."""
        return cls(*(np.empty(0, dtype) for dtype in (object, np.uint8, float, float, bool)))

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        """Join the rows of any number of tables."""
        return super().concat(parts) if parts else cls.empty()


@dataclass(frozen=True)
class Buildings(Footprints):
    """The footprints of buildings.

    Attributes:
        instance: The ID that each had in an instance mask; 0 if the mask was of another type.
    """

    instance: NDArray[np.uint32]

    @classmethod
    def of(cls, footprints: Footprints, instance: NDArray[np.uint32]) -> Self:
        """Add the IDs to footprints."""
        return cls(**vars(footprints), instance=instance)

    @classmethod
    def empty(cls) -> Self:
        """Return a table without rows."""
        return cls.of(Footprints.empty(), np.empty(0, np.uint32))


def metric_areas(polygons: NDArray[np.object_], grid: Grid) -> NDArray[np.float64]:
    """Return the areas in square metres of polygons in a grid's map coordinates.

    If the grid has no pixel size, `ASSUMED_PIXEL_SIZE` is used.
    """
    area_scale = abs(grid.metric_transform.determinant / grid.transform.determinant)
    return shapely.area(polygons) * area_scale


def measure_footprints(
    grid: Grid,
    polygons: NDArray[np.object_],
    class_index: NDArray[np.uint8],
    confidence: NDArray[np.float64],
    cut: NDArray[np.bool_],
) -> Footprints:
    """Make `Footprints` of polygons in a grid's map coordinates, by measuring their areas."""
    has_pixel_size = grid.to_meters is not None
    areas = metric_areas(polygons, grid) if has_pixel_size else np.full(len(polygons), np.nan)
    return Footprints(polygons, class_index, area=areas, confidence=confidence, cut=cut)
