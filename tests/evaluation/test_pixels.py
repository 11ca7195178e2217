import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rsnas.evaluation.metrics import BoundaryOverlap, Confusion
from rsnas.imagery.grid import Window

ALL = np.s_[:, :]


def bytes_of(*values):
    return np.array(values, np.uint8)


def test_scores_come_from_one_pooled_matrix():
    confusion = Confusion(3)
    confusion.add(bytes_of(0, 0, 0, 1, 255), bytes_of(0, 0, 1, 1, 1))
    confusion.add(bytes_of(1, 1, 0), bytes_of(0, 255, 0))
    assert confusion.matrix.tolist() == [[3, 1, 0], [1, 1, 0], [0, 0, 0]]
    assert confusion.scores(["field", "wood", "lake"]) == {
        "pixel_accuracy": pytest.approx(4 / 6),
        "mean_iou": pytest.approx((3 / 5 + 1 / 3) / 2),
        "iou": {"field": pytest.approx(3 / 5), "wood": pytest.approx(1 / 3), "lake": None},
        "f1": {"field": 0.75, "wood": 0.5, "lake": None},
    }


def test_nothing_counted_gives_no_scores():
    scores = Confusion(2).scores(["a", "b"])
    assert scores["pixel_accuracy"] is scores["mean_iou"] is BoundaryOverlap(2).iou is None


def test_a_value_beyond_the_classes_is_not_lost_quietly():
    with pytest.raises(ValueError, match="beyond the 2 classes"):
        Confusion(2).add(bytes_of(0, 2), bytes_of(0, 1))


def test_boundary_iou_of_an_edge_that_is_one_pixel_out():
    columns = np.tile(np.arange(20), (10, 1))
    overlap = BoundaryOverlap(3)
    overlap.add(columns < 10, columns < 11, columns >= 0, ALL)
    # Columns 7 to 9 against 8 to 10; the array's own edges add nothing.
    assert overlap.iou == 2 / 4


def test_the_edge_of_nodata_is_no_boundary():
    columns = np.tile(np.arange(30), (10, 1))
    overlap = BoundaryOverlap(3)
    overlap.add((columns < 20) & (columns > 4), columns < 21, columns > 4, ALL)
    assert overlap.iou == 2 / 4


@given(st.integers(0, 1000), st.integers(1, 4), st.integers(7, 30))
def test_boundary_iou_is_the_same_by_windows(seed, width, block):
    coarse = np.random.default_rng(seed).random((3, 8, 8)) > [[[0.5]], [[0.5]], [[0.1]]]
    arrays = coarse.repeat(5, axis=1).repeat(5, axis=2)
    whole, parts, scene = BoundaryOverlap(width), BoundaryOverlap(width), Window(0, 0, 40, 40)
    whole.add(*arrays, ALL)
    for core in scene.blocks(block):
        read = core.pad(width + 1).intersection(scene)
        parts.add(*arrays[:, *read.slices_in(scene)], core.slices_in(read))
    assert parts.iou == whole.iou
