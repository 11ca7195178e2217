"""Gradual pruning: by the paper's adaptive controller, or on a schedule."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from rsnas.nets.genotype import CELL_KINDS, INNER_NODES, EdgeOp
from rsnas.search.arch_params import Gates

FEWEST = len(CELL_KINDS) * len(INNER_NODES)
_EXPECTED_REMOVALS, _FACTOR = 4, 2
_FIRST_INCREMENT, _MAX_COEFFICIENT = 1e-5, 0.5
# Strengths. GOLD-NAS's fixed shares would prune wide nodes blindly, and stall on narrow ones.
_ALWAYS_BELOW, _PERHAPS_BELOW = 0.5, 0.85


class Removable(NamedTuple):
    strength: float  # its gate over the mean of the live gates that enter its node
    kind: str
    link: EdgeOp


Filter = Callable[[list[Removable]], list[Removable]]


def removable(gates: Gates) -> list[Removable]:
    """All but each node's last learned operation, so that no node is ever cut off.

    Operations without weights look best early on, and would otherwise crowd out the rest.
    """
    strengths, found = torch.mul(*gates.shares()).detach().cpu(), []
    for kind, links in gates.links().items():
        for node in INNER_NODES:
            entering = [link for link in links if link.node == node]
            learned = [link for link in entering if link.is_learned]
            found += [
                Removable(float(gates.of(strengths, kind, link)), kind, link)
                for link in entering
                if len(entering) > 1 and learned != [link]
            ]
    return found


def remove_weakest(gates: Gates) -> bool:
    weakest = min(removable(gates), default=None)
    if weakest:
        gates.remove(weakest.kind, weakest.link)
    return weakest is not None


def scheduled_count(progress: float, candidates: int) -> int:
    """How many may live, falling geometrically from all to one per node."""
    return round(candidates * (FEWEST / candidates) ** progress)


@dataclass
class Controller:
    """Raises the resource loss's coefficient while too few candidates go, else lowers it."""

    coefficient: float = 0.0  # the paper's zeta
    increment: float = _FIRST_INCREMENT

    def end_round(self, gates: Gates, allowed: Filter) -> int:
        """Gives the number removed. One goes at a time, since each removal shifts the rest."""
        removed = 0
        while weakest := min(allowed(removable(gates)), default=None):
            limit = _PERHAPS_BELOW if removed < _EXPECTED_REMOVALS else _ALWAYS_BELOW
            if weakest.strength >= limit:
                break
            gates.remove(weakest.kind, weakest.link)
            removed += 1
        if removed >= _EXPECTED_REMOVALS:
            self.increment, self.coefficient = _FIRST_INCREMENT, self.coefficient / _FACTOR
        else:
            self.increment = min(self.increment * _FACTOR, _MAX_COEFFICIENT)
            self.coefficient = min(self.coefficient + self.increment, _MAX_COEFFICIENT)
        return removed
