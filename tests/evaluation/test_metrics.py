"""Pixel and classification metrics, against values worked out by hand."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rsnas.evaluation.metrics import BoundaryIoU, ClassificationMetrics, ConfusionMatrix
from rsnas.imagery.grid import Window

ALL = np.s_[:, :]


def bytes_of(*values):
    return np.array(values, np.uint8)


def test_pixel_metrics_come_from_one_pooled_confusion_matrix():
    confusion = ConfusionMatrix(3)
    confusion.add(bytes_of(0, 0, 0, 1, 255), bytes_of(0, 0, 1, 1, 1))
    confusion.add(bytes_of(1, 1, 0), bytes_of(0, 255, 0))
    assert confusion.matrix.tolist() == [[3, 1, 0], [1, 1, 0], [0, 0, 0]]
    assert confusion.scores(["field", "wood", "lake"])._asdict() == {
        "pixel_accuracy": pytest.approx(4 / 6),
        "mean_iou": pytest.approx((3 / 5 + 1 / 3) / 2),
        "iou": {"field": pytest.approx(3 / 5), "wood": pytest.approx(1 / 3), "lake": None},
        "f1": {"field": 0.75, "wood": 0.5, "lake": None},
    }


def test_pixel_metrics_of_no_pixels_are_none():
    scores = ConfusionMatrix(2).scores(["a", "b"])
    assert scores.pixel_accuracy is scores.mean_iou is BoundaryIoU(2).iou is None


def test_a_confusion_matrix_refuses_a_value_beyond_its_classes():
    with pytest.raises(ValueError, match="beyond the 2 classes"):
        ConfusionMatrix(2).add(bytes_of(0, 2), bytes_of(0, 1))


def test_boundary_iou_of_an_edge_that_is_one_pixel_out():
    columns = np.tile(np.arange(20), (10, 1))
    boundary = BoundaryIoU(3)
    boundary.add(columns < 10, columns < 11, columns >= 0, core=ALL)
    # Columns 7 to 9 against 8 to 10; the array's own edges add nothing.
    assert boundary.iou == 2 / 4


def test_boundary_iou_ignores_the_edge_of_nodata():
    columns = np.tile(np.arange(30), (10, 1))
    boundary = BoundaryIoU(3)
    boundary.add((columns < 20) & (columns > 4), columns < 21, columns > 4, core=ALL)
    assert boundary.iou == 2 / 4


@given(st.integers(0, 1000), st.integers(1, 4), st.integers(7, 30))
def test_boundary_iou_does_not_depend_on_the_window_size(seed, width, block):
    coarse = np.random.default_rng(seed).random((3, 8, 8)) > [[[0.5]], [[0.5]], [[0.1]]]
    arrays = coarse.repeat(5, axis=1).repeat(5, axis=2)
    whole = BoundaryIoU(width)
    parts = BoundaryIoU(width)
    scene = Window(0, 0, 40, 40)
    whole.add(*arrays, core=ALL)
    for core in scene.blocks(block):
        read = core.pad(width + 1).intersection(scene)
        parts.add(*arrays[:, *read.slices_in(scene)], core=core.slices_in(read))
    assert parts.iou == whole.iou


def test_mean_f1_is_over_the_classes_of_the_ground_truth():
    metrics = ClassificationMetrics(3)
    for truth, predicted in [(0, 0), (0, 2), (1, 1)]:
        metrics.add(truth, np.eye(3)[predicted])
    assert metrics.accuracy == pytest.approx(2 / 3)
    assert metrics.class_scores() == [(1, 0.5, 2 / 3, 2), (1, 1, 1, 1), (0, None, 0, 0)]
    assert metrics.mean_f1 == pytest.approx((2 / 3 + 1) / 2)
