"""The seam tracker, which merges connected components across window borders."""

from dataclasses import dataclass

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from rsnas.imagery.grid import Window
from rsnas.polygonize.components import Borders, SeamTracker
from tests.helpers.towns import noise

SCENE = Window(0, 0, 40, 30)


@dataclass(eq=False)
class Area:
    pixels: int

    def merge(self, other):
        self.pixels += other.pixels


@given(st.integers(0, 10**6), st.floats(0.5, 4), st.integers(3, 45))
def test_seam_tracker_finds_the_components_of_the_whole_mask(seed, scale, window_size):
    # A border of background keeps components off the seams at the scene's edge.
    mask = np.pad(noise(seed, SCENE.pad(-1).shape, scale) >= 128, 1)
    tracker = SeamTracker(SCENE.width, Area.merge)
    complete = []
    for window in SCENE.blocks(window_size):
        labels, _ = ndimage.label(mask[window.slices_in(SCENE)])
        part_ids = [tracker.open(Area(pixels)) for pixels in np.bincount(labels.ravel())[1:]]
        ids = np.array([0, *part_ids])[labels]
        tracker.join(window, Borders(top=ids[0], bottom=ids[-1], left=ids[:, 0], right=ids[:, -1]))
        complete += tracker.pop_complete()

    expected = np.bincount(ndimage.label(mask)[0].ravel())[1:]
    assert sorted(area.pixels for area in complete) == sorted(expected)
    assert not tracker.open_components
