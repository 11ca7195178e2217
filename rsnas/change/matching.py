"""Pair the buildings of two dates, and say what became of each.

1. A building is linked to the one of the other date that covers most of it.
2. A building without a link is a candidate for a change, and so is a large part of a linked one
   that the other date does not cover. Each candidate gets a score.
3. A whole candidate that passes is new or removed. A part that passes makes its building changed.

All geometry is in the pixels of one grid.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from rsnas.change.tables import (
    AFTER,
    BEFORE,
    NO_ROW,
    Changes,
    DateBuildings,
    Links,
    label_groups,
    largest_part,
)
from rsnas.polygonize.ragged import Bools, Floats, Ints

# Scores candidates of a date, given which are parts. NaN means that one cannot be judged.
Scorer = Callable[[NDArray[Any], int, Bools], Floats]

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
_WALL_TOLERANCE = 0.05  # pixels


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
        """Return each building's score: 0 if it has a link, and NaN if it cannot be judged."""
        is_linked = self._is_linked[date]
        # Imagery is read only on the ground that is judged, but two layers reach beyond that.
        is_scored = ~is_linked if any(self._rules.is_imagery) else np.ones_like(is_linked)
        candidates = self._dates[date].geometry[is_scored]
        scores = np.zeros(len(is_linked))
        scores[is_scored] = self._rules.score(candidates, date, np.zeros(len(candidates), bool))
        scores[is_linked & ~np.isnan(scores)] = 0
        return scores

    def _unlinked(self) -> list[Changes]:
        """Return the rows of the buildings that have no link, or that cannot be judged."""
        threshold = self._rules.threshold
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
        later_area = links.apportion(BEFORE, len(before), self._areas[AFTER])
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
        return table[self._is_linked[BEFORE] & is_kept & ~np.isnan(table.score)]

    def _changed(self) -> tuple[Changes, Bools]:
        """Return the rows of the changed buildings, and which of the reference they replace."""
        before, after = self._dates
        lost = self._score_parts(BEFORE)
        gained = self._score_parts(AFTER)
        links = self._links
        has_imagery = any(self._rules.is_imagery)
        if not has_imagery:
            # Only in layers is a shared wall certain. A net often draws one, or leaves it out.
            lost[links.before[np.bincount(links.before)[links.before] > 1]] = 1
            gained[links.before[np.bincount(links.after)[links.after] > 1]] = 1
        scores = self._scores[BEFORE]
        np.maximum(scores, np.maximum(lost, gained), out=scores, where=self._is_linked[BEFORE])
        is_affected = scores >= self._rules.threshold
        # A polygon that the edge of the imagery cuts cannot replace a whole one.
        is_affected[links.before[after.cut[links.after] | before.cut[links.before]]] = False

        geometry = self._without_neighbors(is_affected)
        links = links.select(is_affected[links.before] & (shapely.area(geometry)[links.after] > 0))
        if has_imagery:
            links = _dissolve(links, geometry)
        areas = shapely.area(geometry)
        how = self._describe(links, areas, lost=lost, gained=gained)
        links = links.select(how != "")
        best = links.best(AFTER, links.overlap)
        rows = links.after[best]
        overlap = links.total(AFTER, len(after))[rows]
        earlier_area = links.apportion(AFTER, len(after), self._areas[BEFORE])[rows]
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

    def _describe(
        self, links: Links, later_areas: Floats, *, lost: Floats, gained: Floats
    ) -> NDArray[np.str_]:
        """Return how the group of each link changed; "" if its outlines belie the evidence.

        `lost` and `gained` are the scores of each building of the reference.
        """
        counts = (len(lost), len(later_areas))
        earlier, later = label_groups(links.before, links.after, counts)

        def total(labels: Ints, values: Any = None) -> NDArray[Any]:
            return np.bincount(labels, values, minlength=sum(counts))[earlier[links.before]]

        has_lost = total(earlier, lost >= self._rules.threshold) > 0
        has_gained = total(earlier, gained >= self._rules.threshold) > 0
        surplus = total(later) - total(earlier)
        earlier_area = total(earlier, self._areas[BEFORE])
        growth = (total(later, later_areas) - earlier_area) / self._min_part_area(earlier_area)
        kinds = {
            "split": has_lost & (surplus > 0),
            "merged": has_gained & (surplus < 0),
            "extended": has_gained & (growth >= 1),
            "reduced": has_lost & (growth <= -1),
        }
        return np.select(list(kinds.values()), list(kinds), "")

    def _score_parts(self, date: int) -> Floats:
        """Return, for each building of the reference, the top score of a date's parts beside it."""
        areas = self._areas[date]
        min_areas = self._min_part_area(areas)
        uncovered = areas * (1 - self._covered[date])
        owners = np.flatnonzero(self._is_linked[date] & (uncovered >= min_areas))
        others = self._dates[1 - date].geometry
        rests = self._dates[date].geometry[owners]
        for index, partners in enumerate(self._overlaps.partners(date, owners)):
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
        linked = self._links.partners(AFTER, owners)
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
        for index, partners in zip(joined, neighbors.partners(AFTER, joined), strict=True):
            rest = geometry[index].difference(shapely.union_all(before.geometry[partners]))
            geometry[index] = largest_part(self._open(rest))
        return geometry

    def _open(self, polygons: Any) -> Any:
        """Remove what is too narrow to be a part, by a morphological opening."""
        radius = _MIN_PART_WIDTH / 2 / self._rules.pixel_size
        eroded = shapely.buffer(polygons, -radius, join_style="mitre")
        return shapely.buffer(eroded, radius, join_style="mitre", mitre_limit=2)

    def _min_part_area(self, areas: Floats) -> Floats:
        low, high = np.divide(_MIN_PART_AREAS, self._rules.pixel_size**2)
        return np.clip(_MIN_PART_SHARE * areas, low, high)


def _dissolve(links: Links, geometry: NDArray[Any]) -> Links:
    """Join, in place, the later polygons that touch and that continue the same building."""
    targets = np.arange(len(geometry))
    for members in links.partners(BEFORE, np.flatnonzero(np.bincount(links.before) > 1)):
        distinct = np.unique(targets[members])
        points = shapely.point_on_surface(geometry[distinct])
        # A shared wall is not quite shared once it has been rounded.
        grown = shapely.buffer(geometry[distinct], _WALL_TOLERANCE, join_style="mitre")
        for piece in shapely.get_parts(shapely.union_all(grown)):
            joined = distinct[piece.contains(points)]
            if len(joined) > 1:
                geometry[joined[0]] = largest_part(
                    piece.buffer(-_WALL_TOLERANCE, join_style="mitre")
                )
                targets[np.isin(targets, joined)] = joined[0]
    return links._replace(after=targets[links.after])
