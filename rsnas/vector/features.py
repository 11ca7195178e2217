"""Finished polygons with their attributes, and the ground plane that they are measured in."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import shapely
from numpy.typing import NDArray

from rsnas.imagery.grid import Grid


@dataclass(frozen=True)
class Columns:
    """Arrays of one length, a row per thing."""

    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        columns = ([getattr(part, field.name) for part in parts] for field in fields(cls))
        return cls(*map(np.concatenate, columns))


@dataclass(frozen=True)
class Footprints(Columns):
    geometry: NDArray[np.object_]  # valid polygons in the grid's map coordinates
    class_index: NDArray[np.uint8]
    area: NDArray[np.float64]  # square metres; NaN if the pixel size is unknown
    confidence: NDArray[np.float64]  # the mean probability of its pixels
    cut: NDArray[np.bool_]  # the scene's edge or nodata cuts it

    @classmethod
    def empty(cls) -> Self:
        return cls(*(np.empty(0, kind) for kind in (object, np.uint8, float, float, bool)))

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        return super().concat(parts) if parts else cls.empty()


@dataclass(frozen=True)
class Features(Columns):
    """Footprints as they are stored in a layer."""

    id: NDArray[np.int64]
    class_name: NDArray[np.object_]
    area: NDArray[np.float64]
    confidence: NDArray[np.float64]
    cut: NDArray[np.bool_]
    geometry: NDArray[np.object_]


def metric_areas(polygons: NDArray[np.object_], grid: Grid) -> NDArray[np.float64]:
    """The square metres of polygons in map coordinates, by assumption if the grid does not say."""
    return shapely.area(polygons) * abs(
        grid.metric_transform.determinant / grid.transform.determinant
    )


def measure_footprints(
    grid: Grid,
    polygons: NDArray[np.object_],
    class_index: NDArray[np.uint8],
    confidence: NDArray[np.float64],
    cut: NDArray[np.bool_],
) -> Footprints:
    areas = metric_areas(polygons, grid) * (np.nan if grid.to_meters is None else 1)
    return Footprints(polygons, class_index, areas, confidence, cut)
