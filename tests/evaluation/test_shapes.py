import numpy as np
import pytest
from shapely import MultiPolygon, Polygon, box, segmentize

from rsnas.evaluation.metrics import corner_counts, polis

SQUARE = box(0, 0, 10, 10)


def test_polis_averages_both_directions():
    predicted = np.array([SQUARE, box(1, 1, 9, 9), box(0, 0, 12, 10)])
    expected = [0, (1 + 2**0.5) / 2, (0 + 1) / 2]
    assert polis(np.array([SQUARE] * 3), predicted) == pytest.approx(expected)


def test_vertices_along_a_wall_do_not_change_polis():
    dense = segmentize(box(0, 0, 12, 10), 1)
    assert polis(np.array([SQUARE]), np.array([dense])) == pytest.approx([0.5])


def test_only_true_turns_are_corners():
    polygons = [
        segmentize(SQUARE, 1),
        Polygon([(5, 0), (10, 0), (10, 0), (0, 10), (0, 0)]),
        SQUARE - box(4, 4, 6, 6),
        MultiPolygon([SQUARE, box(20, 0, 30, 10)]),
        Polygon(),
    ]
    assert corner_counts(np.array(polygons)).tolist() == [4, 3, 8, 8, 0]


def test_no_polygons():
    none = np.empty(0, object)
    assert len(polis(none, none)) == len(corner_counts(none)) == 0
