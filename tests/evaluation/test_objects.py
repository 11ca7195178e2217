import numpy as np
import pytest
from shapely import box

from rsnas.evaluation.metrics import ObjectCounts, match_instances, match_polygons


def test_counts_add_up_and_give_scores():
    counts = sum([ObjectCounts(1, 1, 4), ObjectCounts(2, 3, 2)], ObjectCounts())
    assert (counts.precision, counts.recall, counts.f1) == (0.75, 0.5, 0.6)


def test_undefined_scores_are_none():
    assert ObjectCounts().f1 is None
    missed = ObjectCounts(0, 0, 3)
    assert (missed.precision, missed.recall, missed.f1) == (None, 0, 0)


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
    ids=["shifted", "merged", "halved", "too far", "specks", "empty"],
)
def test_instances_match_one_to_one(truth, predicted, min_pixels, expected):
    rasters = [np.array([list(row)], int) * 10**9 for row in (truth, predicted)]
    assert match_instances(*rasters, min_pixels) == ObjectCounts(*expected)


def test_polygons_match_their_best_partner_once():
    truth = [box(0, 0, 10, 10), box(20, 0, 30, 10), box(40, 0, 50, 10)]
    predicted = [box(44, 0, 54, 10), box(0, 0, 10, 6), box(0, 0, 10, 9), box(20, 0, 25, 10)]
    matches = match_polygons(np.array(truth), np.array(predicted))
    pairs = sorted(zip(matches.truth, matches.predicted, matches.iou, strict=True))
    assert pairs == [(0, 2, 0.9), (1, 3, 0.5)]
    assert matches.missed.tolist() == [2]
    assert matches.false_finds.tolist() == [0, 1]
    assert matches.counts == ObjectCounts(2, 4, 3)


def test_either_side_may_be_empty():
    one, none = np.array([box(0, 0, 1, 1)]), np.empty(0, object)
    assert match_polygons(one, none).counts == ObjectCounts(0, 0, 1)
    assert match_polygons(none, one).counts == ObjectCounts(0, 1, 0)
