"""Object metrics: greedy one-to-one matching by IoU, the PoLiS distance, and corner counts."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from rsnas.evaluation.metrics import ratio

# An array of shapely polygons.
PolygonArray = NDArray[np.object_]

# A predicted object and a ground-truth object match from this IoU up.
MATCH_IOU = 0.5

# Keeps rounding from ruling out a pair whose IoU is exactly `MATCH_IOU`.
_ROUNDING_SLACK = 0.999
# A true and a predicted ID are packed into one integer, with this many bits for each.
_ID_BITS = 32
# A vertex that turns less than this lies on a straight wall, as where a neighbour's wall meets it.
_MIN_CORNER_DEGREES = 1.0
# A vertex that turns less than this is collinear, and is no part of the shape.
_COLLINEAR_DEGREES = 1e-3


@dataclass(frozen=True)
class ObjectCounts:
    """The counts from which object precision, recall and F1 follow. They can be summed.

    Attributes:
        true_positives: The number of matched pairs.
        predicted: The number of predicted objects.
        ground_truth: The number of ground-truth objects.
    """

    true_positives: int = 0
    predicted: int = 0
    ground_truth: int = 0

    def __add__(self, other: "ObjectCounts") -> "ObjectCounts":
        return ObjectCounts(
            self.true_positives + other.true_positives,
            self.predicted + other.predicted,
            self.ground_truth + other.ground_truth,
        )

    @property
    def precision(self) -> float | None:
        """The fraction of the predicted objects that are matched."""
        return ratio(self.true_positives, self.predicted)

    @property
    def recall(self) -> float | None:
        """The fraction of the ground-truth objects that are matched."""
        return ratio(self.true_positives, self.ground_truth)

    @property
    def f1(self) -> float | None:
        """The harmonic mean of precision and recall."""
        return ratio(2 * self.true_positives, self.predicted + self.ground_truth)

    def to_record(self) -> dict[str, Any]:
        """Return the metrics and counts under the keys that a record gives them."""
        return {
            "precision": self.precision,
            "recall": self.recall,
            "f1": self.f1,
            "hits": self.true_positives,
            "predicted": self.predicted,
            "truth": self.ground_truth,
        }


@dataclass(frozen=True)
class Matches:
    """The result of matching two arrays of polygons, as indices into them.

    Attributes:
        truth: The ground-truth polygon of each true positive.
        predicted: The predicted polygon of each true positive.
        iou: The IoU of each true positive.
        false_negatives: The ground-truth polygons without a match.
        false_positives: The predicted polygons without a match.
    """

    truth: NDArray[np.intp]
    predicted: NDArray[np.intp]
    iou: NDArray[np.float64]
    false_negatives: NDArray[np.intp]
    false_positives: NDArray[np.intp]

    @property
    def counts(self) -> ObjectCounts:
        """The number of true positives, and of objects on each side."""
        true_positives = len(self.iou)
        return ObjectCounts(
            true_positives=true_positives,
            predicted=true_positives + len(self.false_positives),
            ground_truth=true_positives + len(self.false_negatives),
        )


def match_instances(
    truth: NDArray[np.integer[Any]], predicted: NDArray[np.integer[Any]], min_pixels: int
) -> ObjectCounts:
    """Match the objects of two instance rasters.

    Args:
        truth: The ground truth, with an ID from 1 to 2**31 - 1 for each object and 0 elsewhere.
        predicted: The prediction, in the same form and shape.
        min_pixels: Smaller objects count on neither side.
    """
    if truth.shape != predicted.shape:
        raise ValueError(f"shapes differ: {truth.shape} and {predicted.shape}")
    true_ids = truth.ravel()
    predicted_ids = predicted.ravel()
    # Both are run-length encoded together, because there are far fewer runs than pixels.
    is_start = np.ones(truth.size, bool)
    is_start[1:] = (true_ids[1:] != true_ids[:-1]) | (predicted_ids[1:] != predicted_ids[:-1])
    starts = np.flatnonzero(is_start)
    lengths = np.diff(starts, append=truth.size)
    keys = true_ids[starts].astype(np.int64) << _ID_BITS | predicted_ids[starts]
    pairs, pair_of_run = np.unique(keys, return_inverse=True)
    intersection = np.bincount(pair_of_run, weights=lengths)

    true = _measure_instances(pairs >> _ID_BITS, intersection, min_pixels)
    pred = _measure_instances(pairs % (1 << _ID_BITS), intersection, min_pixels)
    true_index = true.index_of_part
    pred_index = pred.index_of_part
    iou = intersection / (true.areas[true_index] + pred.areas[pred_index] - intersection)
    are_objects = true.is_object[true_index] & pred.is_object[pred_index]
    matched = _match_greedily(true_index, pred_index, iou * are_objects)
    return ObjectCounts(
        true_positives=len(matched),
        predicted=int(pred.is_object.sum()),
        ground_truth=int(true.is_object.sum()),
    )


def match_polygons(truth: PolygonArray, predicted: PolygonArray) -> Matches:
    """Match two arrays of valid polygons that are in the same planar coordinates."""
    truth = np.asarray(truth, object)
    predicted = np.asarray(predicted, object)
    true_index, pred_index = _candidate_pairs(truth, predicted)
    true = truth[true_index]
    pred = predicted[pred_index]
    intersection = shapely.area(shapely.intersection(true, pred))
    iou = intersection / (shapely.area(true) + shapely.area(pred) - intersection)
    matched = _match_greedily(true_index, pred_index, iou)
    return Matches(
        truth=true_index[matched],
        predicted=pred_index[matched],
        iou=iou[matched],
        false_negatives=np.setdiff1d(np.arange(len(truth)), true_index[matched]),
        false_positives=np.setdiff1d(np.arange(len(predicted)), pred_index[matched]),
    )


def polis(truth: PolygonArray, predicted: PolygonArray) -> NDArray[np.float64]:
    """Return the PoLiS distance of each pair of polygons, in their own units.

    That is the mean distance from one polygon's vertices to the other's boundary, averaged over
    both directions.
    """
    return (_mean_vertex_distance(truth, predicted) + _mean_vertex_distance(predicted, truth)) / 2


def corner_counts(
    polygons: PolygonArray, min_degrees: float = _MIN_CORNER_DEGREES
) -> NDArray[np.intp]:
    """Return the number of vertices at which each polygon's outline turns, holes included."""
    _, polygon_of_corner = _corners(polygons, min_degrees)
    return np.bincount(polygon_of_corner, minlength=len(polygons))


class _Instances(NamedTuple):
    """The distinct IDs among the parts of an instance raster, background included."""

    index_of_part: NDArray[np.intp]
    areas: NDArray[Any]
    is_object: NDArray[np.bool_]


def _measure_instances(
    part_ids: NDArray[Any], part_areas: NDArray[Any], min_pixels: int
) -> _Instances:
    ids, index_of_part = np.unique(part_ids, return_inverse=True)
    areas = np.bincount(index_of_part, weights=part_areas)
    return _Instances(index_of_part, areas, is_object=(ids > 0) & (areas >= min_pixels))


def _candidate_pairs(
    truth: PolygonArray, predicted: PolygonArray
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the indices of the pairs that might match.

    Two polygons overlap no more than their bounding boxes do, which rules most pairs out cheaply.
    """
    true_index, pred_index = shapely.STRtree(predicted).query(truth)
    true_areas = shapely.area(truth)[true_index]
    pred_areas = shapely.area(predicted)[pred_index]
    true_bounds = shapely.bounds(truth)[true_index]
    pred_bounds = shapely.bounds(predicted)[pred_index]
    overlap_min = np.maximum(true_bounds[:, :2], pred_bounds[:, :2])
    overlap_max = np.minimum(true_bounds[:, 2:], pred_bounds[:, 2:])
    box_overlap = (overlap_max - overlap_min).prod(axis=1)
    max_intersection = np.minimum(box_overlap, np.minimum(true_areas, pred_areas))
    min_union = true_areas + pred_areas - max_intersection
    may_match = max_intersection >= _ROUNDING_SLACK * MATCH_IOU * min_union
    may_match &= max_intersection > 0
    return true_index[may_match], pred_index[may_match]


def _match_greedily(
    true_index: NDArray[np.intp], pred_index: NDArray[np.intp], iou: NDArray[np.floating[Any]]
) -> NDArray[np.intp]:
    """Return the pairs that match, taken from the highest IoU down, with no object used twice."""
    candidates = np.flatnonzero(iou >= MATCH_IOU)
    used_true = set()
    used_pred = set()
    matched = []
    for pair in candidates[np.argsort(-iou[candidates], kind="stable")]:
        if true_index[pair] not in used_true and pred_index[pair] not in used_pred:
            used_true.add(true_index[pair])
            used_pred.add(pred_index[pair])
            matched.append(pair)
    return np.sort(np.array(matched, np.intp))


def _mean_vertex_distance(polygons: PolygonArray, others: PolygonArray) -> NDArray[np.float64]:
    """Return the mean distance from each polygon's vertices to the boundary of its counterpart."""
    vertices, polygon_of_vertex = _corners(polygons, _COLLINEAR_DEGREES)
    boundaries = shapely.boundary(np.asarray(others, object))
    distances = shapely.distance(shapely.points(vertices), boundaries[polygon_of_vertex])
    totals = np.bincount(polygon_of_vertex, weights=distances, minlength=len(polygons))
    return totals / np.bincount(polygon_of_vertex, minlength=len(polygons))


def _corners(
    polygons: PolygonArray, min_degrees: float
) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
    """Return the (x, y) of the vertices that turn by `min_degrees` or more, and their polygons."""
    parts, polygon_of_part = shapely.get_parts(np.asarray(polygons, object), return_index=True)
    rings, part_of_ring = shapely.get_rings(parts, return_index=True)
    points, ring_of_point = shapely.get_coordinates(rings, return_index=True)

    # As complex numbers, the quotient of two edges has the angle between them.
    steps = np.diff(points[:, 0] + 1j * points[:, 1])
    is_within_ring = ring_of_point[1:] == ring_of_point[:-1]
    edge_starts = np.flatnonzero(is_within_ring & (steps != 0))
    edges = steps[edge_starts]
    ring_of_edge = ring_of_point[edge_starts]

    # The edge before a ring's first is its last.
    previous = np.arange(len(edges)) - 1
    is_first = np.diff(ring_of_edge, prepend=-1) != 0
    previous[is_first] = np.flatnonzero(np.diff(ring_of_edge, append=-1))
    is_corner = np.abs(np.angle(edges / edges[previous], deg=True)) >= min_degrees
    return points[edge_starts[is_corner]], polygon_of_part[part_of_ring[ring_of_edge[is_corner]]]
