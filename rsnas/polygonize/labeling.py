"""Operations on label images: connected components, run-length statistics and region growing.

A label image holds a number above 0 for each region, 0 for the background, and `OUTSIDE` where
there is no imagery. Regions are 4-connected. A flat index is an index into `image.ravel()`.

Masks have long runs of equal pixels, so areas and bounding boxes are summed over a run-length
encoding instead of over the pixels.
"""

from functools import reduce
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from rsnas.polygonize.ragged import Bools, Ints, concat_ranges

# The label of a pixel that is nodata or beyond the scene's edge. As an index, it reads the last
# entry of a lookup table.
OUTSIDE = -1
# The label of a pixel that region growing has not reached.
UNASSIGNED = -2


def label_components(mask: Bools, run_count: float = np.inf) -> tuple[int, NDArray[Any]]:
    """Return the number of 4-connected components of a mask, and their label image.

    That is int32 or, if the number of the mask's `row_runs` shows that it is enough, uint16.
    """
    depth = cv2.CV_16U if run_count < np.iinfo(np.uint16).max else cv2.CV_32S
    count, labels = cv2.connectedComponents(mask.view(np.uint8), connectivity=4, ltype=depth)
    return count - 1, labels


def label_instances(ids: NDArray[np.uint32], mask: Bools) -> NDArray[np.int32]:
    """Return the label image of the 4-connected regions of equal IDs within a mask."""
    # Between each two pixels goes a link, which is set if they have the same ID.
    linked = np.zeros(np.multiply(mask.shape, 2), bool)
    linked[::2, ::2] = mask
    linked[::2, 1:-1:2] = mask[:, 1:] & (ids[:, 1:] == ids[:, :-1])
    linked[1:-1:2, ::2] = mask[1:] & (ids[1:] == ids[:-1])
    return label_components(linked)[1][::2, ::2]


def row_runs(image: NDArray[Any]) -> tuple[Ints, Ints]:
    """Return the flat start index and the length of each run of equal pixels within a row."""
    flat = image.ravel()
    is_start = np.empty(flat.size + 1, bool)
    np.not_equal(flat[1:], flat[:-1], out=is_start[1:-1])
    is_start[:: image.shape[1]] = True  # the last one ends the last run
    starts = np.flatnonzero(is_start)
    return starts[:-1], starts[1:] - starts[:-1]


def bounding_boxes(labels: NDArray[np.int32], runs: tuple[Ints, Ints], count: int) -> Ints:
    """Return the bounding box of each label, faster than OpenCV's component statistics do.

    Args:
        labels: A label image.
        runs: Its `row_runs`.
        count: The highest label.

    Returns:
        Left, top, right and bottom of the labels from 0, (count + 1, 4). Right and bottom are
        exclusive.
    """
    starts, lengths = runs
    run_label = labels.ravel()[starts]
    y, x = np.divmod(starts, labels.shape[1])
    boxes = np.zeros((4, count + 1), np.intp)
    boxes[:2] = labels.size
    np.minimum.at(boxes[0], run_label, x)
    np.minimum.at(boxes[1], run_label, y)
    np.maximum.at(boxes[2], run_label, x + lengths)
    np.maximum.at(boxes[3], run_label, y + 1)
    return boxes.T


def areas_and_sums(
    labels: NDArray[np.int32], values: NDArray[np.uint8], count: int = 0
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return each label's area in pixels and its sum of `values`, as float64.

    The arrays are indexed by label, up to `count` or the highest label if that is greater.
    """
    starts, lengths = row_runs(labels)
    run_label = labels.ravel()[starts]
    run_sums = np.add.reduceat(values.ravel(), starts, dtype=np.uint32)
    return np.bincount(run_label, lengths, count + 1), np.bincount(run_label, run_sums, count + 1)


def labelled_pixels(labels: NDArray[np.int32], is_selected: Bools) -> Ints:
    """Return the flat indices of the pixels whose label is selected."""
    if not is_selected.any():
        return np.empty(0, np.intp)
    starts, lengths = row_runs(labels)
    in_selection = is_selected[labels.ravel()[starts]]
    return concat_ranges(starts[in_selection], lengths[in_selection])


def small_component_pixels(mask: Bools, labels: NDArray[np.int32], min_pixels: float) -> Ints:
    """Return the flat indices of the pixels of all components that are under `min_pixels`."""
    starts, lengths = row_runs(mask)
    run_label = labels.ravel()[starts]
    areas = np.bincount(run_label, lengths)
    is_small = (areas < min_pixels)[run_label] & (run_label > 0)
    return concat_ranges(starts[is_small], lengths[is_small])


def fill_enclosed_gaps(labels: NDArray[np.int32], min_pixels: float) -> Ints:
    """Grow regions, in place, over the gaps under `min_pixels` that they enclose.

    Args:
        labels: A C-contiguous label image with no region on its border.
        min_pixels: The area from which a gap stays. One that holds nodata stays too.

    Returns:
        The flat indices of the pixels that were filled.
    """
    is_gap = labels <= 0
    _, gaps = label_components(is_gap)
    pixels = small_component_pixels(is_gap, gaps, min_pixels)
    gap = gaps.ravel()[pixels]
    with_nodata = gap[labels.ravel()[pixels] == OUTSIDE]
    # The first pixel lies in the space around the regions, however small that is.
    surroundings = gaps[0, 0]
    enclosed = pixels[~np.isin(gap, np.append(with_nodata, surroundings))]
    grow_regions(labels, enclosed)
    return enclosed


def grow_regions(labels: NDArray[np.int32], pixels: Ints, max_distance: int | None = None) -> Ints:
    """Give each of some pixels the label of the nearest region, in place.

    This is a breadth-first search from all regions at once, one pixel further in each round.

    Args:
        labels: A C-contiguous label image.
        pixels: The flat indices of the pixels to fill. None may lie on the image's border.
        max_distance: The most pixels that a region may grow by.

    Returns:
        Those of `pixels` that no region reached, which now hold `UNASSIGNED`.
    """
    flat = labels.ravel()
    width = labels.shape[1]
    steps = (1, -1, width, -width)
    flat[pixels] = UNASSIGNED
    neighbor_label = reduce(np.maximum, (flat[pixels - step] for step in steps))
    reached = np.flatnonzero(neighbor_label > 0)
    frontier = pixels.take(reached)
    flat[frontier] = neighbor_label.take(reached)

    # Later rounds look only around the frontier, so a deep region costs no more per pixel.
    rounds = labels.size if max_distance is None else max_distance
    for _ in range(rounds - 1):
        if not len(frontier):
            break
        assigned = []
        for step in steps:
            # Unlike `take` and `compress`, indexing keeps the GIL while the frontier is small.
            (found,) = (flat[frontier + step] == UNASSIGNED).nonzero()
            sources = frontier[found]
            targets = sources + step
            flat[targets] = flat[sources]
            assigned.append(targets)
        frontier = np.concatenate(assigned)
    return pixels.compress(flat.take(pixels) == UNASSIGNED)
