"""Agglomerative clustering on an adjacency graph, by mutual best pairs.

The textbook algorithm merges the one cheapest pair at a time. Here each round merges every pair
of clusters that are each other's cheapest neighbour, so that a round is a few numpy calls.
"""

from collections.abc import Callable

import numpy as np

from rsnas.polygonize.ragged import Floats, Ints


def cluster_neighbors(
    count: int,
    pairs: tuple[Ints, Ints],
    *,
    cost: Callable[[Ints, Ints], Floats],
    merge: Callable[[Ints, Ints], None],
) -> Ints:
    """Merge adjacent clusters for as long as that has a negative cost.

    Costs are always between whole clusters, so a chain of small differences cannot add up
    unnoticed. A pair whose cost is not negative is not considered again.

    Args:
        count: The number of items. Each starts as a cluster of its own.
        pairs: The edges of the graph, as two arrays of items.
        cost: Returns the cost of merging each pair of clusters, which are named by their roots.
        merge: Called as `merge(kept, absorbed)` to update whatever the costs are computed from.

    Returns:
        The root of each item's cluster, which is the item that represents it, (count,).
    """
    one, two = pairs
    root = np.arange(count)
    while len(one):
        costs = np.where(one == two, 0, cost(one, two))
        best = mutual_best_pairs(count, one, two, costs)
        merge(one[best], two[best])
        parent = np.arange(count)
        parent[two[best]] = one[best]
        root = parent[root]
        one, two = parent[one[costs < 0]], parent[two[costs < 0]]
        one, two = one[one != two], two[one != two]
    return root


def mutual_best_pairs(count: int, one: Ints, two: Ints, costs: Floats) -> Ints:
    """Return the indices of the pairs whose cost is negative and the lowest for both their items.

    A tie goes to the earlier pair, so no item is in two of the pairs.

    Args:
        count: The number of items.
        one: The first item of each pair.
        two: The second item of each pair.
        costs: The cost of each pair.
    """
    candidates = np.flatnonzero(costs < 0)
    candidates = candidates[np.argsort(costs[candidates], kind="stable")]
    one, two = one[candidates], two[candidates]
    rank = np.arange(len(candidates))
    best_rank = np.full(count, len(candidates))
    np.minimum.at(best_rank, one, rank)
    np.minimum.at(best_rank, two, rank)
    return candidates[(best_rank[one] == rank) & (best_rank[two] == rank)]
