"""Instance separation of touching buildings."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from rsnas.card import Thresholds
from rsnas.polygonize.instances import separate_instances
from tests.helpers.towns import noise


def pair_of_houses(wall=30, strength=200):
    """Return the probabilities of two houses, with an outline at the column `wall`."""
    building, outline = np.zeros((2, 34, 60), np.uint8)
    building[2:32, 4:56] = 200
    outline[2:32, wall - 2 : wall + 2] = strength
    return building, outline


def count_instances(
    building, outline, pixel_area=None, building_threshold=0.5, outline_threshold=0.5
):
    thresholds = Thresholds(building=building_threshold, outline=outline_threshold)
    labels = separate_instances(building, outline, thresholds, pixel_area)
    return len(np.unique(labels[labels > 0]))


def test_touching_houses_are_separated_along_the_middle_of_their_outline():
    labels = separate_instances(*pair_of_houses(), Thresholds())
    assert labels[2:32].tolist() == [[0] * 4 + [1] * 26 + [2] * 26 + [0] * 4] * 30


def test_instance_separation_uses_the_building_and_outline_thresholds():
    building, outline = pair_of_houses()
    assert count_instances(building, outline, outline_threshold=0.8) == 1
    assert count_instances(building, outline, building_threshold=0.8) == 0
    assert count_instances(building, None, building_threshold=0.78) == 1


def test_a_weak_spot_in_an_outline_does_not_merge_two_houses():
    building, outline = pair_of_houses()
    outline[10:14] //= 2
    assert count_instances(building, outline) == 2


def test_a_small_region_needs_a_stronger_outline_to_stay_separate():
    # The smaller region has 240 pixels: 15 m² at 0.25 m, and 60 m² at 0.5 m.
    assert count_instances(*pair_of_houses(wall=12), pixel_area=0.25**2) == 1
    assert count_instances(*pair_of_houses(wall=12), pixel_area=0.5**2) == 2
    assert count_instances(*pair_of_houses(wall=12, strength=250), pixel_area=0.25**2) == 2


def test_a_tiny_watershed_seed_makes_no_building():
    building, outline = pair_of_houses()
    outline[:, 28:] = 255
    outline[9:11, 40:42] = 0
    assert count_instances(building, outline) == 1


def test_components_without_a_seed_get_labels_of_their_own():
    building = np.array([[255, 0], [0, 255]], np.uint8)
    labels = separate_instances(building, building, Thresholds())
    assert 0 < labels[0, 0] != labels[1, 1] > 0


@given(st.integers(0, 10**6), st.floats(0.5, 5))
def test_instances_fill_the_mask_and_each_is_connected(seed, scale):
    building, outline = noise(seed, (40, 60), scale), noise(seed + 1, (40, 60), 2)
    labels = separate_instances(building, outline, Thresholds())
    np.testing.assert_array_equal(labels > 0, building >= 128)
    assert all(ndimage.label(labels == label)[1] == 1 for label in np.unique(labels[labels > 0]))
