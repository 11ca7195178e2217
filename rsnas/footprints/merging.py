"""Joining neighbours into clusters, cheapest first, many pairs in each round."""

from collections.abc import Callable

import numpy as np

from rsnas.footprints.ragged import Floats, Ints


def merge_neighbours(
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
