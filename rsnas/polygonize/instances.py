"""Joining neighbours into clusters, cheapest first, many pairs in each round.

Parting touching buildings along their predicted outlines.

A faint outline is enough to propose a wall, so that one weak spot does not join two houses. A
wall then stands only if its outline is strong on average, and stronger still if it cuts off a
small piece, which is more often a stairhead or a shadow than a house.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from rsnas.card import Thresholds
from rsnas.imagery.grid import ASSUMED_PIXEL_SIZE
from rsnas.polygonize.components import grow, label_groups, small_group_pixels
from rsnas.polygonize.ragged import Flags, Floats, Ints, ranges, row_runs, sums


def merge_neighbors(
    count: int,
    one: Ints,
    two: Ints,
    cost: Callable[[Ints, Ints], Floats],
    absorb: Callable[[Ints, Ints], None],
) -> Ints:
    """The item that stands for each item's cluster.

    `one[i]` and `two[i]` are neighbours. Two clusters join when their cost is below zero and each
    is the other's cheapest; `absorb(kept, gone)` then updates what the costs are made from. Costs
    are always between whole clusters, so a chain of small differences cannot add up unnoticed.
    """
    leader = np.arange(count)
    while len(one):
        costs = np.where(one == two, 0, cost(one, two))
        joined = cheapest_pairs(count, one, two, costs)
        absorb(one[joined], two[joined])
        step = np.arange(count)
        step[two[joined]] = one[joined]
        leader, one, two = step[leader], step[one[costs < 0]], step[two[costs < 0]]
        one, two = one[one != two], two[one != two]
    return leader


def cheapest_pairs(count: int, one: Ints, two: Ints, costs: Floats) -> Ints:
    """The pairs that cost less than nothing and are the cheapest of both their items."""
    wanted = np.flatnonzero(costs < 0)
    wanted = wanted[np.argsort(costs[wanted], kind="stable")]
    one, two, rank = one[wanted], two[wanted], np.arange(len(wanted))
    cheapest = np.full(count, len(wanted))
    np.minimum.at(cheapest, one, rank)
    np.minimum.at(cheapest, two, rank)
    return wanted[(cheapest[one] == rank) & (cheapest[two] == rank)]


_FAINT = 0.7  # times the outline threshold
_MIN_SEED_PIXELS = 12
_SMALL_PIECE = 15.0  # square metres
_MAX_DOUBT = 0.85  # so that a wall of which the net is sure stands, however small the piece


def separate_instances(
    building: NDArray[np.uint8],
    outline: NDArray[np.uint8] | None,
    thresholds: Thresholds,
    pixel_area: float | None = None,
) -> NDArray[np.int32]:
    """Give each building a number above 0, from probabilities times 255. Numbers may be skipped.

    The buildings fill the mask and are 4-connected. The result for a group of touching buildings
    depends on nothing outside that group. `pixel_area` is in square metres.
    """
    mask = apply_threshold(building, thresholds.building)
    if outline is None:
        return label_groups(mask)[1]
    # A border of background lets neighbours be found by flat index, with no bounds check.
    mask, outline = np.pad(mask, 1), np.pad(outline, 1)
    labels = _propose_pieces(mask, outline, thresholds.outline)
    small_pixels = _SMALL_PIECE / (pixel_area or ASSUMED_PIXEL_SIZE**2)
    _remove_weak_walls(labels, mask, outline, thresholds.outline, small_pixels)
    return labels[1:-1, 1:-1]


def apply_threshold(probability: NDArray[np.uint8], threshold: float) -> Flags:
    return probability >= math.ceil(threshold * 255)


def _propose_pieces(mask: Flags, outline: NDArray[np.uint8], threshold: float) -> NDArray[np.int32]:
    """What the outlines enclose are seeds, which grow until they fill the mask."""
    is_outline = apply_threshold(outline, _FAINT * threshold)
    seeds = mask & ~is_outline
    count, labels = label_groups(seeds)
    tiny = small_group_pixels(seeds, labels, _MIN_SEED_PIXELS)
    labels.ravel()[tiny] = 0

    # The strongest outline is flooded last, so that seeds meet along its crest.
    pixels = np.flatnonzero(mask & is_outline)
    is_crest = apply_threshold(outline.ravel()[pixels], threshold + (1 - threshold) / 4)
    left = grow(labels, np.concatenate([tiny, pixels.compress(~is_crest)]))
    left = grow(labels, np.concatenate([left, pixels.compress(is_crest)]))
    if len(left):
        labels.ravel()[left] = count + label_groups(labels < 0)[1].ravel()[left]
    return labels


def _remove_weak_walls(
    labels: NDArray[np.int32],
    mask: Flags,
    outline: NDArray[np.uint8],
    threshold: float,
    small_pixels: float,
) -> None:
    """Join pieces in place, across the weakest walls first."""
    flat, probs = labels.ravel(), outline.ravel()
    here, there = _across_walls(labels, mask)
    one, two = flat[here].astype(np.intp), flat[there].astype(np.intp)
    strength, length = np.maximum(probs[here], probs[there]).astype(float), np.ones(len(one))
    starts, lengths = row_runs(labels)
    run_label = flat[starts]
    areas = np.bincount(run_label, lengths).astype(np.intp)
    leader = np.arange(len(areas))
    while (is_wall := one != two).any():
        keys = np.minimum(one, two) * len(areas) + np.maximum(one, two)
        walls, wall = np.unique(keys[is_wall], return_inverse=True)
        strength, length = (
            sums(wall, values[is_wall], len(walls)) for values in (strength, length)
        )
        one, two = np.divmod(walls, len(areas))
        doubt = np.minimum(small_pixels / np.minimum(areas[one], areas[two]), _MAX_DOUBT)
        surplus = strength / length / 255 - (threshold + (1 - threshold) * doubt)
        joined = cheapest_pairs(len(areas), one, two, surplus)
        if not len(joined):
            break
        areas[one[joined]] += areas[two[joined]]
        step = np.arange(len(areas))
        step[two[joined]] = one[joined]
        leader, one, two = step[leader], step[one], step[two]
    moved = leader[run_label] != run_label
    flat[ranges(starts[moved], lengths[moved])] = np.repeat(
        leader[run_label[moved]], lengths[moved]
    )


def _across_walls(labels: NDArray[np.int32], mask: Flags) -> tuple[Ints, Ints]:
    """The flat indices of every two adjacent pixels that lie in different pieces."""
    flat, inside = labels.ravel(), mask.ravel()
    here, there = [], []
    for step in (1, labels.shape[1]):
        here.append(np.flatnonzero((flat[step:] != flat[:-step]) & inside[step:] & inside[:-step]))
        there.append(here[-1] + step)
    return np.concatenate(here), np.concatenate(there)
