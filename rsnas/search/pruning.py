"""Gradual pruning on a schedule, which a short search needs in place of the paper's controller."""

from collections.abc import Iterator

from rsnas.nets.genotype import CELL_KINDS, INNER_NODES, Link
from rsnas.search.gates import CANDIDATES, Gates

_KEPT_PER_NODE = 2
ALL = len(CELL_KINDS) * len(CANDIDATES)
FEWEST = len(CELL_KINDS) * len(INNER_NODES) * _KEPT_PER_NODE


def scheduled_count(progress: float) -> int:
    """How many candidates may live, falling geometrically from all to two per node."""
    return round(ALL * (FEWEST / ALL) ** progress)


def prune_to(gates: Gates, count: int) -> None:
    """Remove the weakest candidates, one at a time, since each removal shifts the others."""
    for _ in range(int(gates.live.sum()) - count):
        _, kind, link = min(_removable(gates))
        gates.remove(kind, link)


def _removable(gates: Gates) -> Iterator[tuple[float, str, Link]]:
    for kind in CELL_KINDS:
        strengths = gates.strengths(kind)
        for node in INNER_NODES:
            entering = [link for link in strengths if link.node == node]
            learned = [link for link in entering if link.operation != "skip_connect"]
            # Skips look best early on, and would otherwise crowd out every convolution.
            for link in entering if len(entering) > _KEPT_PER_NODE else ():
                if learned != [link]:
                    yield strengths[link], kind, link
