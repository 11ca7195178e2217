"""Pixel scores, pooled over any number of tiles or windows.

Scores of a classifier, pooled over any number of images.

Matching predicted objects with true ones, one to one, at an IoU of a half or more.

How alike two outlines are, and how many corners they have.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, SupportsFloat

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from rsnas.card import IGNORE_INDEX


def ratio(part: SupportsFloat, whole: SupportsFloat) -> float | None:
    return float(part) / float(whole) if whole else None


class Confusion:
    """Counts of pixels, with a row per true class and a column per predicted class."""

    def __init__(self, classes: int) -> None:
        self.matrix = np.zeros((classes, classes), np.int64)

    def add(self, truth: NDArray[np.uint8], predicted: NDArray[np.uint8]) -> None:
        """Count the pixels that neither array marks as ignored."""
        if truth.shape != predicted.shape:
            raise ValueError(f"shapes differ: {truth.shape} and {predicted.shape}")
        pairs = truth.astype(np.uint16) << 8 | predicted.astype(np.uint16)
        counts = np.bincount(pairs.ravel(), minlength=256 * 256).reshape(256, 256)
        known = counts[: len(self.matrix), : len(self.matrix)]
        if known.sum() != counts[:IGNORE_INDEX, :IGNORE_INDEX].sum():
            raise ValueError(f"a value lies beyond the {len(self.matrix)} classes")
        self.matrix += known

    def scores(self, names: Sequence[str]) -> dict[str, Any]:
        """A class that is neither true nor predicted anywhere scores None, and is not averaged."""
        hits = np.diag(self.matrix)
        totals = self.matrix.sum(axis=0) + self.matrix.sum(axis=1)
        classes = list(zip(names, hits, totals, strict=True))
        iou = {name: ratio(hit, total - hit) for name, hit, total in classes}
        present = [score for score in iou.values() if score is not None]
        return {
            "pixel_accuracy": ratio(hits.sum(), self.matrix.sum()),
            "mean_iou": ratio(sum(present), len(present)),
            "iou": iou,
            "f1": {name: ratio(2 * hit, total) for name, hit, total in classes},
        }


class BoundaryOverlap:
    """Boundary IoU: the IoU of the bands that lie just inside the edges of two masks."""

    def __init__(self, width_px: int) -> None:
        y, x = np.ogrid[-width_px : width_px + 1, -width_px : width_px + 1]
        self._disc = (x * x + y * y <= width_px**2).astype(np.uint8)
        self._both = 0
        self._either = 0

    def add(
        self,
        truth: NDArray[np.bool_],
        predicted: NDArray[np.bool_],
        valid: NDArray[np.bool_],
        core: tuple[slice, slice],
    ) -> None:
        """Count `core`. The margin around it shows the edges that lie just outside."""
        true_band, predicted_band = (self._band(mask, valid)[core] for mask in (truth, predicted))
        self._both += int(np.count_nonzero(true_band & predicted_band))
        self._either += int(np.count_nonzero(true_band | predicted_band))

    @property
    def iou(self) -> float | None:
        return ratio(self._both, self._either)

    def _band(self, mask: NDArray[np.bool_], valid: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Only ground seen to be background makes an edge: nodata and the array's end do not."""
        near_background = cv2.dilate((valid & ~mask).view(np.uint8), self._disc)
        return mask & valid & (near_background > 0)


_TOP = 5


class LabelScores:
    def __init__(self, classes: int) -> None:
        # A row per true class and a column per predicted class.
        self.matrix = np.zeros((classes, classes), np.int64)
        self._among_top = 0

    def add(self, truth: int, probs: NDArray[Any]) -> None:
        ranked = np.argsort(-probs, kind="stable")
        self.matrix[truth, ranked[0]] += 1
        self._among_top += truth in ranked[:_TOP]

    def scores(self, names: Sequence[str]) -> dict[str, Any]:
        """A figure with nothing to count is None. The mean F1 is over the truth's classes."""
        hits, counts, claimed = np.diag(self.matrix), self.matrix.sum(1), self.matrix.sum(0)
        classes = {
            name: {
                "precision": ratio(hit, claims),
                "recall": ratio(hit, count),
                "f1": ratio(2 * hit, count + claims),
                "count": int(count),
            }
            for name, hit, count, claims in zip(names, hits, counts, claimed, strict=True)
        }
        present = [figures["f1"] or 0 for figures in classes.values() if figures["count"]]
        return {
            "accuracy": ratio(hits.sum(), counts.sum()),
            "top5_accuracy": ratio(self._among_top, counts.sum()),
            "mean_f1": ratio(sum(present), len(present)),
            "classes": classes,
        }


MATCH_IOU = 0.5


@dataclass(frozen=True)
class ObjectCounts:
    hits: int = 0
    predicted: int = 0
    truth: int = 0

    def __add__(self, other: "ObjectCounts") -> "ObjectCounts":
        return ObjectCounts(
            self.hits + other.hits, self.predicted + other.predicted, self.truth + other.truth
        )

    @property
    def precision(self) -> float | None:
        return ratio(self.hits, self.predicted)

    @property
    def recall(self) -> float | None:
        return ratio(self.hits, self.truth)

    @property
    def f1(self) -> float | None:
        return ratio(2 * self.hits, self.predicted + self.truth)


@dataclass(frozen=True)
class Matches:
    """Indices into the arrays that were matched. `truth[i]` and `predicted[i]` are a pair."""

    truth: NDArray[np.intp]
    predicted: NDArray[np.intp]
    iou: NDArray[np.float64]
    missed: NDArray[np.intp]  # true polygons without a partner
    false_finds: NDArray[np.intp]  # predicted polygons without a partner

    @property
    def counts(self) -> ObjectCounts:
        hits = len(self.iou)
        return ObjectCounts(hits, hits + len(self.false_finds), hits + len(self.missed))


def match_instances(
    truth: NDArray[np.integer[Any]], predicted: NDArray[np.integer[Any]], min_pixels: int
) -> ObjectCounts:
    """Match two rasters of ids above 0. Objects under `min_pixels` count on neither side."""
    if truth.shape != predicted.shape:
        raise ValueError(f"shapes differ: {truth.shape} and {predicted.shape}")
    true_ids, found_ids = truth.ravel(), predicted.ravel()
    # Stretches over which neither id changes are far fewer than pixels.
    is_start = np.ones(truth.size, bool)
    is_start[1:] = (true_ids[1:] != true_ids[:-1]) | (found_ids[1:] != found_ids[:-1])
    starts = np.flatnonzero(is_start)
    lengths = np.diff(starts, append=truth.size)

    def measure(ids: NDArray[Any]) -> tuple[NDArray[np.intp], NDArray[Any], NDArray[np.bool_]]:
        values, index = np.unique(ids[starts], return_inverse=True)
        areas = np.bincount(index, lengths)
        return index, areas, (values > 0) & (areas >= min_pixels)

    true, true_areas, is_true = measure(true_ids)
    found, found_areas, is_found = measure(found_ids)
    pairs, pair = np.unique(true * len(found_areas) + found, return_inverse=True)
    shared = np.bincount(pair, lengths)
    true, found = np.divmod(pairs, len(found_areas))
    iou = shared / (true_areas[true] + found_areas[found] - shared)
    hits = _best_pairs(true, found, iou * (is_true[true] & is_found[found]))
    return ObjectCounts(len(hits), int(is_found.sum()), int(is_true.sum()))


def match_polygons(truth: NDArray[np.object_], predicted: NDArray[np.object_]) -> Matches:
    """Match two arrays of valid polygons that lie in one plane."""
    truth, predicted = np.asarray(truth, object), np.asarray(predicted, object)
    true, found = shapely.STRtree(predicted).query(truth)
    true_areas, found_areas = shapely.area(truth)[true], shapely.area(predicted)[found]
    # Two polygons share no more than their boxes do, which rules most pairs out cheaply.
    one, two = shapely.bounds(truth)[true], shapely.bounds(predicted)[found]
    sides = np.minimum(one[:, 2:], two[:, 2:]) - np.maximum(one[:, :2], two[:, :2])
    at_most = np.minimum(sides.prod(axis=1), np.minimum(true_areas, found_areas))
    totals = true_areas + found_areas
    may_match = (at_most > 0) & (at_most >= 0.999 * MATCH_IOU * (totals - at_most))
    true, found, totals = true[may_match], found[may_match], totals[may_match]

    shared = shapely.area(shapely.intersection(truth[true], predicted[found]))
    iou = shared / (totals - shared)
    hits = _best_pairs(true, found, iou)
    return Matches(
        true[hits],
        found[hits],
        iou[hits],
        np.setdiff1d(np.arange(len(truth)), true[hits]),
        np.setdiff1d(np.arange(len(predicted)), found[hits]),
    )


def _best_pairs(
    true: NDArray[np.intp], found: NDArray[np.intp], iou: NDArray[np.floating[Any]]
) -> NDArray[np.intp]:
    """The pairs that match, taken from the highest IoU down, with no object used twice."""
    candidates = np.flatnonzero(iou >= MATCH_IOU)
    used_true, used_found, chosen = set(), set(), []
    for pair in candidates[np.argsort(-iou[candidates], kind="stable")]:
        if true[pair] not in used_true and found[pair] not in used_found:
            used_true.add(true[pair])
            used_found.add(found[pair])
            chosen.append(pair)
    return np.sort(np.array(chosen, np.intp))


# A vertex that turns less than this lies on a straight wall, as where a neighbour's wall meets it.
MIN_TURN_DEGREES = 1.0


def polis(truth: NDArray[np.object_], predicted: NDArray[np.object_]) -> NDArray[np.float64]:
    """The PoLiS distance of each pair, in the polygons' own units.

    That is the mean distance from one polygon's vertices to the other's boundary, averaged over
    both directions.
    """
    return (_mean_distance(truth, predicted) + _mean_distance(predicted, truth)) / 2


def corner_counts(polygons: NDArray[np.object_]) -> NDArray[np.intp]:
    """The number of vertices at which each polygon's outline turns, holes included."""
    return np.bincount(_corners(polygons, MIN_TURN_DEGREES)[1], minlength=len(polygons))


def _mean_distance(
    polygons: NDArray[np.object_], others: NDArray[np.object_]
) -> NDArray[np.float64]:
    # Repeated vertices and those along a straight wall are no part of the shape.
    points, polygon = _corners(polygons, 1e-3)
    boundaries = shapely.boundary(np.asarray(others, object))
    distances = shapely.distance(shapely.points(points), boundaries[polygon])
    count = len(polygons)
    return np.bincount(polygon, distances, count) / np.bincount(polygon, minlength=count)


def _corners(
    polygons: NDArray[np.object_], min_turn_degrees: float
) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
    """The vertices that turn, and the polygon of each."""
    parts, polygon = shapely.get_parts(np.asarray(polygons, object), return_index=True)
    rings, part = shapely.get_rings(parts, return_index=True)
    points, ring = shapely.get_coordinates(rings, return_index=True)
    steps = np.diff(points[:, 0] + 1j * points[:, 1])
    edges = np.flatnonzero((ring[1:] == ring[:-1]) & (steps != 0))
    steps, ring = steps[edges], ring[edges]
    previous = np.arange(len(edges)) - 1
    previous[np.diff(ring, prepend=-1) != 0] = np.flatnonzero(np.diff(ring, append=-1))
    turns = np.abs(np.angle(steps / steps[previous], deg=True)) >= min_turn_degrees
    return points[edges[turns]], polygon[part[ring[turns]]]
