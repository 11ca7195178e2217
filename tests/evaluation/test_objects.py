"""Object matching, the PoLiS distance and corner counts, against values worked out by hand."""

import numpy as np
import pytest
from shapely import MultiPolygon, Polygon, box, segmentize

from rsnas.evaluation.objects import (
    ObjectCounts,
    corner_counts,
    match_instances,
    match_polygons,
    polis,
)

SQUARE = box(0, 0, 10, 10)


def test_summed_object_counts_give_precision_recall_and_f1():
    counts = sum([ObjectCounts(1, 1, 4), ObjectCounts(2, 3, 2)], ObjectCounts())
    assert (counts.precision, counts.recall, counts.f1) == (0.75, 0.5, 0.6)


def test_undefined_object_metrics_are_none():
    assert ObjectCounts().f1 is None
    unmatched = ObjectCounts(0, 0, 3)
    assert (unmatched.precision, unmatched.recall, unmatched.f1) == (None, 0, 0)


@pytest.mark.parametrize(
    ("truth", "predicted", "min_pixels", "expected"),
    [
        ("1111022220", "7770009999", 1, (2, 2, 2)),
        ("1112223330", "5555555550", 1, (0, 1, 3)),
        ("1111000000", "1122000000", 1, (1, 2, 1)),
        ("1111100000", "0001111000", 1, (0, 1, 1)),
        ("1110200000", "1110200030", 2, (1, 1, 1)),
        ("0000000000", "0000000000", 0, (0, 0, 0)),
    ],
    ids=["shifted", "merged", "halved", "too far", "too small", "empty"],
)
def test_instances_match_one_to_one(truth, predicted, min_pixels, expected):
    rasters = [np.array([list(row)], np.int32) * 2 * 10**8 for row in (truth, predicted)]
    assert match_instances(*rasters, min_pixels) == ObjectCounts(*expected)


def test_polygons_match_one_to_one_by_the_highest_iou():
    truth = [box(0, 0, 10, 10), box(20, 0, 30, 10), box(40, 0, 50, 10)]
    predicted = [box(44, 0, 54, 10), box(0, 0, 10, 6), box(0, 0, 10, 9), box(20, 0, 25, 10)]
    matches = match_polygons(np.array(truth), np.array(predicted))
    pairs = sorted(zip(matches.truth, matches.predicted, matches.iou, strict=True))
    assert pairs == [(0, 2, 0.9), (1, 3, 0.5)]
    assert matches.false_negatives.tolist() == [2]
    assert matches.false_positives.tolist() == [0, 1]
    assert matches.counts == ObjectCounts(2, 4, 3)


def test_polygons_can_be_matched_with_an_empty_array():
    one = np.array([box(0, 0, 1, 1)])
    none = np.empty(0, object)
    assert match_polygons(one, none).counts == ObjectCounts(0, 0, 1)
    assert match_polygons(none, one).counts == ObjectCounts(0, 1, 0)


def test_polis_averages_both_directions():
    predicted = np.array([SQUARE, box(1, 1, 9, 9), box(0, 0, 12, 10)])
    expected = [0, (1 + 2**0.5) / 2, (0 + 1) / 2]
    assert polis(np.array([SQUARE] * 3), predicted) == pytest.approx(expected)


def test_vertices_along_a_wall_do_not_change_polis():
    dense = segmentize(box(0, 0, 12, 10), 1)
    assert polis(np.array([SQUARE]), np.array([dense])) == pytest.approx([0.5])


def test_collinear_and_repeated_vertices_are_not_corners():
    polygons = [
        segmentize(SQUARE, 1),
        Polygon([(5, 0), (10, 0), (10, 0), (0, 10), (0, 0)]),
        SQUARE - box(4, 4, 6, 6),
        MultiPolygon([SQUARE, box(20, 0, 30, 10)]),
        Polygon(),
    ]
    assert corner_counts(np.array(polygons)).tolist() == [4, 3, 8, 8, 0]


def test_polis_and_corner_counts_of_no_polygons_are_empty():
    none = np.empty(0, object)
    assert len(polis(none, none)) == len(corner_counts(none)) == 0
