"""Instance separation: split touching buildings along their predicted outlines.

1. A seeded watershed over-segments the building mask. The seeds are the areas that even a faint
   outline encloses, so that one weak spot in an outline does not join two houses.
2. Region merging removes the weak boundaries. A boundary stays only if its mean outline
   probability reaches the threshold. The threshold is higher where the boundary cuts off a small
   region, which is more often a stairhead or a shadow than a house.

The watershed floods in two levels, each a vectorised breadth-first search. It is about seven
times as fast as `skimage.segmentation.watershed` (`benchmarks/plumbing.py`).
"""

import math

import numpy as np
from numpy.typing import NDArray

from rsnas.card import Thresholds
from rsnas.imagery.grid import ASSUMED_PIXEL_SIZE
from rsnas.polygonize.clustering import mutual_best_pairs
from rsnas.polygonize.labeling import (
    UNASSIGNED,
    grow_regions,
    label_components,
    row_runs,
    small_component_pixels,
)
from rsnas.polygonize.ragged import Bools, Ints, concat_ranges, sum_by

# Seeds end where the outline probability reaches this fraction of its threshold.
_SEED_THRESHOLD_FACTOR = 0.7
_MIN_SEED_PIXELS = 12
# The second level of the watershed starts this far along the way from the threshold to 1.
_RIDGE_FRACTION = 0.25
# A boundary's threshold moves towards 1 by this area over that of the smaller region.
_SMALL_REGION_M2 = 15.0
# It moves no further than this, so that a confident boundary stays however small the region is.
_MAX_THRESHOLD_RISE = 0.85


def separate_instances(
    building: NDArray[np.uint8],
    outline: NDArray[np.uint8] | None,
    thresholds: Thresholds,
    pixel_area: float | None = None,
) -> NDArray[np.int32]:
    """Label each building of a prediction.

    The result for a connected component of the mask depends on nothing outside that component.

    Args:
        building: The building probability times 255, (H, W).
        outline: The outline probability times 255, (H, W). Without it, each connected component
            is one building.
        thresholds: The model's thresholds.
        pixel_area: The area of a pixel in square metres, if it is known.

    Returns:
        A label image, (H, W). The buildings are 4-connected and fill the mask. Some labels may be
        unused.
    """
    mask = apply_threshold(building, thresholds.building)
    if outline is None:
        return label_components(mask)[1]
    if not pixel_area:
        pixel_area = ASSUMED_PIXEL_SIZE**2
    # A border of background lets neighbours be found by flat index, with no bounds check.
    mask = np.pad(mask, 1)
    outline = np.pad(outline, 1)
    labels = _watershed(mask, outline, thresholds.outline)
    _merge_regions(
        labels,
        mask,
        outline,
        threshold=thresholds.outline,
        small_pixels=_SMALL_REGION_M2 / pixel_area,
    )
    return labels[1:-1, 1:-1]


def apply_threshold(probability: NDArray[np.uint8], threshold: float) -> Bools:
    """Return where a probability, which is stored times 255, reaches a threshold in [0, 1]."""
    return probability >= math.ceil(threshold * 255)


def _watershed(mask: Bools, outline: NDArray[np.uint8], threshold: float) -> NDArray[np.int32]:
    """Label the seeds, and grow them until they fill the mask."""
    is_outline = apply_threshold(outline, _SEED_THRESHOLD_FACTOR * threshold)
    seeds = mask & ~is_outline
    seed_count, labels = label_components(seeds)
    tiny_seeds = small_component_pixels(seeds, labels, _MIN_SEED_PIXELS)
    labels.ravel()[tiny_seeds] = 0

    # The strongest outline is flooded last, so that regions meet along its ridge.
    pixels = np.flatnonzero(mask & is_outline)
    ridge_threshold = threshold + (1 - threshold) * _RIDGE_FRACTION
    is_ridge = apply_threshold(outline.ravel()[pixels], ridge_threshold)
    unreached = grow_regions(labels, np.concatenate([tiny_seeds, pixels.compress(~is_ridge)]))
    unreached = grow_regions(labels, np.concatenate([unreached, pixels.compress(is_ridge)]))

    # A component without a seed is one building.
    if len(unreached):
        _, seedless = label_components(labels == UNASSIGNED)
        labels.ravel()[unreached] = seed_count + seedless.ravel()[unreached]
    return labels


def _merge_regions(
    labels: NDArray[np.int32],
    mask: Bools,
    outline: NDArray[np.uint8],
    *,
    threshold: float,
    small_pixels: float,
) -> None:
    """Merge regions in place, across the weakest boundaries first.

    `one` and `two` are the edges of the region adjacency graph. Each edge has the length of its
    boundary in pixels, and the sum of the outline probability along it.
    """
    flat = labels.ravel()
    probs = outline.ravel()
    here, there = _boundary_pixel_pairs(labels, mask)
    one, two = flat[here].astype(np.intp), flat[there].astype(np.intp)
    prob_sum = np.maximum(probs[here], probs[there]).astype(float)
    length = np.ones(len(one))

    run_starts, run_lengths = row_runs(labels)
    run_label = flat[run_starts]
    areas = np.bincount(run_label, run_lengths).astype(np.intp)
    count = len(areas)
    root = np.arange(count)
    while (is_boundary := one != two).any():
        # All edges between the same two regions become one.
        keys = np.minimum(one, two) * count + np.maximum(one, two)
        unique_keys, edge = np.unique(keys[is_boundary], return_inverse=True)
        prob_sum = sum_by(edge, prob_sum[is_boundary], len(unique_keys))
        length = sum_by(edge, length[is_boundary], len(unique_keys))
        one, two = np.divmod(unique_keys, count)

        rise = np.minimum(small_pixels / np.minimum(areas[one], areas[two]), _MAX_THRESHOLD_RISE)
        required = threshold + (1 - threshold) * rise
        mean_prob = prob_sum / length / 255
        weakest = mutual_best_pairs(count, one, two, costs=mean_prob - required)
        if not len(weakest):
            break
        areas[one[weakest]] += areas[two[weakest]]
        parent = np.arange(count)
        parent[two[weakest]] = one[weakest]
        root = parent[root]
        one, two = parent[one], parent[two]

    is_changed = root[run_label] != run_label
    changed_pixels = concat_ranges(run_starts[is_changed], run_lengths[is_changed])
    flat[changed_pixels] = np.repeat(root[run_label[is_changed]], run_lengths[is_changed])


def _boundary_pixel_pairs(labels: NDArray[np.int32], mask: Bools) -> tuple[Ints, Ints]:
    """Return the flat indices of every two adjacent pixels that lie in different regions."""
    flat = labels.ravel()
    inside = mask.ravel()
    here = []
    there = []
    for step in (1, labels.shape[1]):
        pixels = np.flatnonzero((flat[step:] != flat[:-step]) & inside[step:] & inside[:-step])
        here.append(pixels)
        there.append(pixels + step)
    return np.concatenate(here), np.concatenate(there)
