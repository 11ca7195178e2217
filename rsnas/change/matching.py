"""Pair the buildings of two dates, and say what became of each.

1. A building is linked to the one of the other date that covers most of it.
2. A building without a link is a candidate for a change, and so is a large part of a linked one
   that the other date does not cover. Each candidate gets a score.
3. A whole candidate that passes is new or removed. A part that passes makes its building changed.

All geometry is in the pixels of one grid.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from rsnas.vector.features import Columns

Ints = NDArray[np.intp]
Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]
# Scores candidates of a date, given which are parts. NaN means that one cannot be judged.
Scorer = Callable[[NDArray[Any], int, Bools], Floats]

BEFORE = 0
AFTER = 1
NO_ROW = -1

# A building is linked to one that covers this share of it.
_LINK_SHARE = 0.5
# A building of which the other date covers less was built or pulled down as a whole.
_MIN_COVERED_SHARE = 0.25
# A building that only the later date shows is left out if the reference covers this share of it.
_DUPLICATE_SHARE = 0.1
# A part counts from this share of its building, within these limits in square metres.
_MIN_PART_SHARE = 0.15
_MIN_PART_AREAS = (10, 50)
# A narrower part, in metres, comes from how the outlines were drawn.
_MIN_PART_WIDTH = 2.5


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


def repair(polygons: NDArray[Any]) -> NDArray[Any]:
    """Mend, in place, polygons that touched themselves and that rounding has made cross."""
    for index in np.flatnonzero(~shapely.is_valid(polygons)):
        polygons[index] = _largest_part(polygons[index].buffer(0))
    return polygons


def _largest_part(geometry: shapely.Geometry) -> shapely.Polygon:
    return max(shapely.get_parts(geometry), key=shapely.area, default=shapely.Polygon())


def label_groups(before: Ints, after: Ints, counts: tuple[int, int]) -> tuple[Ints, Ints]:
    """Number the groups that pairs of indices connect, and return the labels of each date."""
    total = sum(counts)
    graph = coo_array((np.ones(len(before)), (before, after + counts[0])), shape=(total, total))
    _, labels = connected_components(graph, directed=False)
    return labels[: counts[0]], labels[counts[0] :]


@dataclass(frozen=True)
class Rules:
    """How buildings are compared.

    Attributes:
        score: Scores the candidates.
        threshold: The score from which a candidate is a change.
        pixel_size: The side of a pixel, in metres.
        is_imagery: Whether each date is imagery.
    """

    score: Scorer
    threshold: float
    pixel_size: float
    is_imagery: tuple[bool, bool]


class Comparison:
    """Compares two sets of buildings, which no building outside them overlaps.

    Attributes:
        doubtful: The number of detections that a layer lacks, but whose score is too low to say so.
    """

    def __init__(self, before: DateBuildings, after: DateBuildings, rules: Rules) -> None:
        self.doubtful = 0
        self._rules = rules
        self._dates = (before, after)
        self._areas = (shapely.area(before.geometry), shapely.area(after.geometry))
        self._overlaps = Links.between(before.geometry, after.geometry)
        self._covered = [
            self._overlaps.total(date, len(areas)) / areas for date, areas in enumerate(self._areas)
        ]
        self._links = self._link()
        self._is_linked = [
            self._links.total(date, len(areas)) > 0 for date, areas in enumerate(self._areas)
        ]
        self._scores = [self._score_wholes(BEFORE), self._score_wholes(AFTER)]

    def changes(self) -> Changes:
        """Return a row for each building."""
        changed, is_replaced = self._changed()
        return Changes.concat([self._unchanged(~is_replaced), changed, *self._unlinked()])

    def _link(self) -> Links:
        pairs = self._overlaps
        areas = [self._areas[date][pairs.of(date)] for date in (BEFORE, AFTER)]
        iou = pairs.overlap / (areas[BEFORE] + areas[AFTER] - pairs.overlap)
        is_link = np.zeros(len(iou), bool)
        for date in (BEFORE, AFTER):
            is_enough = pairs.overlap >= _LINK_SHARE * areas[date]
            best = pairs.best(date, iou * is_enough)
            is_link[best] |= is_enough[best]
        for date in (BEFORE, AFTER):
            is_link &= self._covered[date][pairs.of(date)] >= _MIN_COVERED_SHARE
        return pairs.select(is_link)

    def _score_wholes(self, date: int) -> Floats:
        """Return the score of each building without a link, and 0 for the rest."""
        is_alone = ~self._is_linked[date]
        candidates = self._dates[date].geometry[is_alone]
        scores = np.zeros(len(is_alone))
        scores[is_alone] = self._rules.score(candidates, date, np.zeros(len(candidates), bool))
        return scores

    def _unlinked(self) -> list[Changes]:
        """Return the rows of the buildings that have no link."""
        threshold = self._rules.threshold
        # Whatever stood under a new building is gone, though the later date shows a roof there.
        pairs = self._overlaps
        is_under = pairs.overlap >= _LINK_SHARE * self._areas[BEFORE][pairs.before]
        pairs = pairs.select(is_under & (self._scores[AFTER][pairs.after] >= threshold))
        np.fmax.at(self._scores[BEFORE], pairs.before, self._scores[AFTER][pairs.after])

        tables = []
        for date, change, own, other in (
            (BEFORE, "removed", "before", "after"),
            (AFTER, "new", "after", "before"),
        ):
            buildings = self._dates[date]
            scores = self._scores[date]
            is_alone = ~self._is_linked[date]
            is_missed = is_alone & (scores < threshold)
            if date == AFTER:
                buildings = replace(buildings, row=np.full(len(buildings), NO_ROW))
                is_missed &= self._covered[AFTER] < _DUPLICATE_SHARE
            # A layer misses nothing by chance, so here it is the detection that is in doubt.
            if not self._rules.is_imagery[1 - date]:
                self.doubtful += int(is_missed.sum())
                is_missed[:] = False
            known = {"score": scores, own: self._areas[date]}
            found = Changes.of(buildings, change, iou=0, **known, **{other: 0})
            tables += [
                found[is_alone & (scores >= threshold)],
                Changes.of(buildings, "unchanged", **known)[is_missed],
                Changes.of(buildings, None)[np.isnan(scores) & (buildings.row != NO_ROW)],
            ]
        return tables

    def _unchanged(self, is_kept: Bools) -> Changes:
        """Return the rows of those linked buildings of the reference that are kept."""
        before, after = self._dates
        links = self._links
        overlap = links.total(BEFORE, len(before))
        later_area = _apportion(links, BEFORE, len(before), self._areas[AFTER])
        confidence = before.confidence.copy()
        if self._rules.is_imagery[AFTER]:
            best = links.select(links.best(BEFORE, links.overlap))
            confidence[best.before] = after.confidence[best.after]
        table = Changes.of(
            replace(before, confidence=confidence),
            "unchanged",
            score=self._scores[BEFORE],
            before=self._areas[BEFORE],
            after=later_area,
            iou=overlap / (self._areas[BEFORE] + later_area - overlap),
        )
        return table[self._is_linked[BEFORE] & is_kept]

    def _changed(self) -> tuple[Changes, Bools]:
        """Return the rows of the changed buildings, and which of the reference they replace."""
        before, after = self._dates
        lost = self._score_parts(BEFORE)
        gained = self._score_parts(AFTER)
        links = self._links
        if not any(self._rules.is_imagery):
            # Only in layers is a shared wall certain. A net often draws one, or leaves it out.
            degrees = [np.bincount(links.of(date))[links.of(date)] for date in (BEFORE, AFTER)]
            is_regrouped = (degrees[BEFORE] > 1) | (degrees[AFTER] > 1)
            lost[links.before[is_regrouped]] = 1
        scores = self._scores[BEFORE]
        np.fmax(scores, np.fmax(lost, gained), out=scores, where=self._is_linked[BEFORE])
        is_affected = scores >= self._rules.threshold
        # A polygon that the edge of the imagery cuts cannot replace a whole one.
        is_affected[links.before[after.cut[links.after] | before.cut[links.before]]] = False

        geometry = self._without_neighbors(is_affected)
        areas = shapely.area(geometry)
        links = links.select(is_affected[links.before] & (areas[links.after] > 0))
        earlier, later = label_groups(links.before, links.after, (len(before), len(after)))
        group_count = len(before) + len(after)
        surplus = np.bincount(later, minlength=group_count)
        surplus -= np.bincount(earlier, minlength=group_count)
        is_single = np.bincount(later, minlength=group_count)[later[links.after]] == 1

        # One building for one has changed if its area did, in the way that the evidence shows.
        growth = areas[links.after] - self._areas[BEFORE][links.before]
        has_evidence = np.where(growth > 0, gained[links.before], lost[links.before])
        is_resized = np.abs(growth) >= self._min_part_area(self._areas[BEFORE][links.before])
        is_resized &= has_evidence >= self._rules.threshold
        surplus = surplus[later[links.after]]
        how = np.select(
            [surplus > 0, (surplus < 0) | ~is_single, is_resized & (growth > 0), is_resized],
            ["split", "merged", "extended", "reduced"],
            "",
        )
        links = links.select(how != "")
        best = links.best(AFTER, links.overlap)
        rows = links.after[best]
        overlap = links.total(AFTER, len(after))[rows]
        earlier_area = _apportion(links, AFTER, len(after), self._areas[BEFORE])[rows]
        table = Changes.of(
            replace(after[rows], geometry=geometry[rows], row=before.row[links.before[best]]),
            "changed",
            how=how[how != ""][best],
            score=scores[links.before[best]],
            before=earlier_area,
            after=areas[rows],
            iou=np.minimum(overlap / (areas[rows] + earlier_area - overlap), 1),
        )
        return table, links.total(BEFORE, len(before)) > 0

    def _score_parts(self, date: int) -> Floats:
        """Return, for each building of the reference, the top score of a date's parts beside it."""
        areas = self._areas[date]
        min_areas = self._min_part_area(areas)
        uncovered = areas * (1 - self._covered[date])
        owners = np.flatnonzero(self._is_linked[date] & (uncovered >= min_areas))
        others = self._dates[1 - date].geometry
        rests = self._dates[date].geometry[owners]
        for index, partners in enumerate(_partners(self._overlaps, date, owners)):
            rests[index] = rests[index].difference(shapely.union_all(others[partners]))
        parts, index = shapely.get_parts(self._open(rests), return_index=True)
        is_large = shapely.area(parts) >= min_areas[owners[index]]
        parts = parts[is_large]
        owners = owners[index[is_large]]
        part_scores = self._rules.score(parts, date, np.ones(len(parts), bool))

        scores = np.zeros(len(self._dates[BEFORE]))
        if date == BEFORE:
            np.fmax.at(scores, owners, part_scores)
            return scores
        linked = _partners(self._links, AFTER, owners)
        for part, score, partners in zip(parts, part_scores, linked, strict=True):
            distances = shapely.distance(part, others[partners])
            touched = partners[distances <= distances.min() + 1]
            scores[touched] = np.fmax(scores[touched], score)
        return scores

    def _without_neighbors(self, is_affected: Bools) -> NDArray[Any]:
        """Return the later polygons, less the unchanged neighbours that the net joined to them."""
        before, after = self._dates
        geometry = after.geometry.copy()
        links = self._links
        neighbors = links.select(~is_affected[links.before])
        joined = np.intersect1d(neighbors.after, links.after[is_affected[links.before]])
        for index, partners in zip(joined, _partners(neighbors, AFTER, joined), strict=True):
            rest = geometry[index].difference(shapely.union_all(before.geometry[partners]))
            geometry[index] = _largest_part(self._open(rest))
        return geometry

    def _open(self, polygons: Any) -> Any:
        """Remove what is too narrow to be a part, by a morphological opening."""
        radius = _MIN_PART_WIDTH / 2 / self._rules.pixel_size
        eroded = shapely.buffer(polygons, -radius, join_style="mitre")
        return shapely.buffer(eroded, radius, join_style="mitre", mitre_limit=2)

    def _min_part_area(self, areas: Floats) -> Floats:
        low, high = np.divide(_MIN_PART_AREAS, self._rules.pixel_size**2)
        return np.clip(_MIN_PART_SHARE * areas, low, high)


def _partners(links: Links, date: int, indices: Ints) -> list[Ints]:
    """Return, for each of some buildings of a date, the buildings that it is paired with."""
    order = np.argsort(links.of(date), kind="stable")
    starts, ends = np.searchsorted(links.of(date)[order], [indices, indices + 1])
    partners = links.of(1 - date)[order]
    return [partners[start:end] for start, end in zip(starts, ends, strict=True)]


def _apportion(links: Links, date: int, count: int, other_areas: Floats) -> Floats:
    """Return the other date's area for each building. Several share one by their overlaps."""
    others = links.of(1 - date)
    shares = links.overlap / links.total(1 - date, len(other_areas))[others]
    return links.total(date, count, shares * other_areas[others])
