"""Matching predicted objects with true ones, one to one, at an IoU of a half or more."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from rsnas.scoring.pixels import ratio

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
