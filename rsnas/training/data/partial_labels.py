"""Keep buildings that nobody labelled from being taught as background.

The estimated area of a few labels also holds their neighbours. And some users label only the
buildings that a model missed. A trained model shows where those other buildings are.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rsnas.card import Thresholds
from rsnas.polygonize.instances import separate_instances
from rsnas.training.data.cache import NO_IMAGERY, UNLABELLED, CachedExample
from rsnas.utils.morphology import dilate

# Labels are partial if more than this fraction of the predicted building area among them has none.
_MAX_UNLABELLED_FRACTION = 0.5
# A predicted building has no label if labels cover less than this fraction of it.
_MIN_LABELLED_FRACTION = 0.1
# A wall reaches this many pixels to either side of a building's edge.
WALL_PIXELS = 2


def ignore_unlabelled_buildings(
    examples: Sequence[CachedExample], predictions: Sequence[NDArray[np.int32]], reach: int
) -> tuple[list[CachedExample], bool]:
    """Mark predicted buildings without a label as unlabelled, at the edge of the labelled area.

    Args:
        examples: Examples of buildings.
        predictions: The predicted instance IDs of each.
        reach: A building is at the edge within this many pixels of unlabelled ground.

    Returns:
        The examples, and whether their labels are partial. All such buildings are marked then.
    """
    pairs = list(zip(examples, predictions, strict=True))
    masks = [_without_label(example.target, predicted) for example, predicted in pairs]
    predicted_pixels = sum(np.count_nonzero(p[e.target < UNLABELLED]) for e, p in pairs)
    unlabelled_pixels = sum(np.count_nonzero(mask) for mask in masks)
    is_partial = bool(unlabelled_pixels > _MAX_UNLABELLED_FRACTION * predicted_pixels)

    results = []
    for (example, predicted), mask in zip(pairs, masks, strict=True):
        target = example.target.copy()
        at_edge = predicted[dilate(target == UNLABELLED, reach)]
        is_ignored = mask if is_partial else mask & np.isin(predicted, at_edge)
        target[dilate(is_ignored, WALL_PIXELS) & (target == 0)] = UNLABELLED
        results.append(example._replace(target=target))
    return results, is_partial


def predicted_instances(
    probs: NDArray[np.uint8] | None, example: CachedExample, thresholds: Thresholds
) -> NDArray[np.int32]:
    """Return the instance IDs for an example's probabilities times 255, of shape (2, H, W)."""
    assert probs is not None
    return separate_instances(probs[0] * (example.target != NO_IMAGERY), probs[1], thresholds)


def is_building(target: NDArray[np.uint16]) -> NDArray[np.bool_]:
    """Return where a target holds an instance ID."""
    return (target > 0) & (target < UNLABELLED)


def _without_label(target: NDArray[np.uint16], predicted: NDArray[np.int32]) -> NDArray[np.bool_]:
    """Return the background pixels of the predicted buildings that have no label."""
    areas = np.bincount(predicted.ravel())
    labelled = np.bincount(predicted.ravel(), is_building(target).ravel())
    return (labelled < _MIN_LABELLED_FRACTION * areas)[predicted] & (predicted > 0) & (target == 0)
