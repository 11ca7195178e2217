"""Labels that a teacher's predictions correct."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rsnas.training.data.cache import NO_IMAGERY, UNLABELLED
from rsnas.training.data.label_refinement import refine_labels


def roof(top, left, value, dtype):
    plane = np.zeros((64, 64), dtype)
    plane[top : top + 12, left : left + 16] = value
    return plane


@given(down=st.integers(-4, 4), right=st.integers(-4, 4))
def test_an_offset_footprint_moves_onto_its_roof(down, right):
    refined = refine_labels(roof(20 + down, 20 + right, 5, "u2"), roof(20, 20, 255, "u1"))
    np.testing.assert_array_equal(refined, roof(20, 20, 5, "u2"))


def test_a_building_without_a_label_is_ignored_and_not_learned_as_background():
    target = roof(8, 8, 1, "u2")
    missing = roof(40, 40, 255, "u1")
    refined = refine_labels(target, roof(8, 8, 255, "u1") + missing)
    assert (refined[missing > 0] == UNLABELLED).all()
    np.testing.assert_array_equal(refined[:36], target[:36])


def test_a_label_that_the_teacher_does_not_see_and_nodata_stay_as_they_are():
    target = roof(20, 20, 1, "u2")
    target[50:] = NO_IMAGERY
    np.testing.assert_array_equal(refine_labels(target, roof(52, 4, 255, "u1")), target)
