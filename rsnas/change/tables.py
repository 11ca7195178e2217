"""The tables of a comparison: each date's buildings, the links between them, and the result."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from rsnas.polygonize.ragged import Bools, Floats, Ints
from rsnas.vector.features import Columns

BEFORE = 0
AFTER = 1
NO_ROW = -1


@dataclass(frozen=True)
class DateBuildings(Columns):
    """The buildings of one date.

    Attributes:
        geometry: Valid polygons in the grid's pixels.
        row: The index of each among the polygons of its layer; `NO_ROW` for imagery.
        confidence: The mean probability; NaN for a layer.
        cut: Whether the edge of the imagery or nodata cuts the polygon.
    """

    geometry: NDArray[np.object_]
    row: Ints
    confidence: Floats
    cut: Bools

    @classmethod
    def of_layer(cls, geometry: NDArray[Any], row: Ints) -> Self:
        """Describe some polygons of a layer."""
        return cls(geometry, row, np.full(len(row), np.nan), cut=np.zeros(len(row), bool))

    @classmethod
    def empty(cls) -> Self:
        """Return a table without rows."""
        return cls.of_layer(np.empty(0, object), np.empty(0, np.intp))


@dataclass(frozen=True)
class Changes(Columns):
    """The buildings of the result. A number that is unknown is NaN.

    Attributes:
        geometry: In the grid's pixels. It is the later date's for a new or changed building.
        row: The polygon of the reference layer that each continues, or `NO_ROW`.
        change: `new`, `removed`, `changed` or `unchanged`; None if it could not be judged.
        how: `extended`, `reduced`, `split` or `merged` for a changed building, and else None.
        score: The highest score of the building's candidates; 0 if it had none.
        confidence: The mean probability, on the later date if the net found it there.
        before: The earlier area in pixels.
        after: The later area in pixels.
        iou: The IoU of the two.
    """

    geometry: NDArray[np.object_]
    row: Ints
    change: NDArray[np.object_]
    how: NDArray[np.object_]
    score: Floats
    confidence: Floats
    before: Floats
    after: Floats
    iou: Floats

    @classmethod
    def of(cls, buildings: DateBuildings, change: str | None, **columns: Any) -> Self:
        """Describe buildings with one change. A column is an array, a number or left out."""
        count = len(buildings)
        numbers = {
            name: np.full(count, columns.get(name, np.nan), float)
            for name in ("score", "before", "after", "iou")
        }
        return cls(
            geometry=buildings.geometry,
            row=buildings.row,
            change=np.full(count, change, object),
            how=np.full(count, columns.get("how"), object),
            confidence=buildings.confidence,
            **numbers,
        )


class Links(NamedTuple):
    """Pairs of an earlier and a later building, as indices, and the area that each pair shares."""

    before: Ints
    after: Ints
    overlap: Floats

    @classmethod
    def between(cls, before: NDArray[Any], after: NDArray[Any]) -> "Links":
        """Return every pair of polygons that overlap."""
        earlier, later = shapely.STRtree(after).query(before)
        overlap = shapely.area(shapely.intersection(before[earlier], after[later]))
        return cls(earlier, later, overlap).select(overlap > 0)

    def select(self, rows: Any) -> "Links":
        """Return some of the pairs."""
        return Links(self.before[rows], self.after[rows], self.overlap[rows])

    def of(self, date: int) -> Ints:
        """Return the indices of one date's buildings."""
        return self.after if date == AFTER else self.before

    def total(self, date: int, count: int, values: Any = None) -> Floats:
        """Sum a value of each pair, by default the overlap, for each of a date's buildings."""
        weights = self.overlap if values is None else values
        return np.bincount(self.of(date), weights, minlength=count).astype(float)

    def best(self, date: int, values: Floats) -> Ints:
        """Return the pair with the highest value for each building of a date that has a pair."""
        order = np.argsort(-values, kind="stable")
        return order[np.unique(self.of(date)[order], return_index=True)[1]]

    def partners(self, date: int, indices: Ints) -> list[Ints]:
        """Return, for each of some buildings of a date, the buildings that it is paired with."""
        order = np.argsort(self.of(date), kind="stable")
        starts, ends = np.searchsorted(self.of(date)[order], [indices, indices + 1])
        partners = self.of(1 - date)[order]
        return [partners[start:end] for start, end in zip(starts, ends, strict=True)]

    def apportion(self, date: int, count: int, other_areas: Floats) -> Floats:
        """Return the other date's area for each building. Several share one by their overlaps."""
        others = self.of(1 - date)
        shares = self.overlap / self.total(1 - date, len(other_areas))[others]
        return self.total(date, count, shares * other_areas[others])


def repair(polygons: NDArray[Any]) -> NDArray[Any]:
    """Mend, in place, polygons that touched themselves and that rounding has made cross."""
    for index in np.flatnonzero(~shapely.is_valid(polygons)):
        polygons[index] = largest_part(polygons[index].buffer(0))
    return polygons


def largest_part(geometry: shapely.Geometry) -> shapely.Polygon:
    """Return the largest polygon of a geometry; an empty one if it has none."""
    return max(shapely.get_parts(geometry), key=shapely.area, default=shapely.Polygon())


def label_groups(before: Ints, after: Ints, counts: tuple[int, int]) -> tuple[Ints, Ints]:
    """Number the groups that pairs of indices connect, and return the labels of each date."""
    total = sum(counts)
    graph = coo_array((np.ones(len(before)), (before, after + counts[0])), shape=(total, total))
    _, labels = connected_components(graph, directed=False)
    return labels[: counts[0]], labels[counts[0] :]
