"""Gradual pruning of sigmoid gates by the adaptive controller of RBPC-NAS.

The controller follows GOLD-NAS, from which RBPC-NAS takes its settings. The comments give the
symbols of those papers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from rsnas.nets.genotype import INNER_NODES, EdgeOp
from rsnas.search.paper.arch_params import SigmoidGates

_EXPECTED_REMOVALS = 4  # n0, in each round
_ADJUSTMENT_FACTOR = 2  # c0
_INITIAL_INCREMENT = 1e-5  # delta
# The cap on zeta and delta. A few times the noise in the gates' gradients, it outweighs the task
# loss. Any higher, and the gates of all poolings saturate together, so that none of them is pruned.
_MAX_COEFFICIENT = 0.005
# xi_min and xi_max, as thresholds on the strength n q. GOLD-NAS's thresholds on q itself would
# prune blindly where many operations enter a node, and stall where few do.
_HARD_THRESHOLD = 0.5
_SOFT_THRESHOLD = 0.85


class Prunable(NamedTuple):
    """An operation that may be pruned. The weakest sorts first.

    Attributes:
        strength: Its gate over the mean of the live gates that enter its node.
        kind: The kind of its cell.
        op: The operation and its edge.
    """

    strength: float
    kind: str
    op: EdgeOp


PrunableFilter = Callable[[list[Prunable]], list[Prunable]]


@dataclass
class PruningController:
    """Prunes after each round, and adapts the weight of the resource loss to the rate of pruning.

    Attributes:
        coefficient: Zeta, the weight of the resource loss.
        increment: Delta, the amount by which zeta last rose.
    """

    coefficient: float = 0.0
    increment: float = _INITIAL_INCREMENT

    def end_round(
        self, gates: SigmoidGates, allowed: PrunableFilter, *, is_too_large: bool = False
    ) -> int:
        """Prune weak operations, and raise zeta if fewer than n0 went, or else lower it.

        Noise alone takes n0 gates below the threshold in most rounds, so by that published rule
        zeta stays at 0. It therefore also rises while the net is larger than it should be by now.

        Args:
            gates: The gates to prune.
            allowed: Narrows down the operations that may be pruned next.
            is_too_large: Whether the net is behind on its way to the limit on parameters.

        Returns:
            The number of operations that were pruned.
        """
        removed = _prune_below_thresholds(gates, allowed)
        if removed >= _EXPECTED_REMOVALS and not is_too_large:
            self.increment = _INITIAL_INCREMENT
            self.coefficient /= _ADJUSTMENT_FACTOR
        else:
            self.increment = min(self.increment * _ADJUSTMENT_FACTOR, _MAX_COEFFICIENT)
            self.coefficient = min(self.coefficient + self.increment, _MAX_COEFFICIENT)
        return removed


def prune_weakest(gates: SigmoidGates) -> bool:
    """Prune the weakest operation that may go, and return whether there was one."""
    weakest = min(_find_prunable(gates), default=None)
    if weakest is None:
        return False
    gates.remove(weakest.kind, weakest.op)
    return True


def _prune_below_thresholds(gates: SigmoidGates, allowed: PrunableFilter) -> int:
    """Prune one operation at a time, because each removal changes the strengths of the rest."""
    removed = 0
    while weakest := min(allowed(_find_prunable(gates)), default=None):
        threshold = _SOFT_THRESHOLD if removed < _EXPECTED_REMOVALS else _HARD_THRESHOLD
        if weakest.strength >= threshold:
            break
        gates.remove(weakest.kind, weakest.op)
        removed += 1
    return removed


def _find_prunable(gates: SigmoidGates) -> list[Prunable]:
    """Return the live operations, except the last one and the last convolution of each node.

    So no node is ever disconnected. Operations without weights look best early in a search, and
    would otherwise crowd out the convolutions.
    """
    strengths = gates.strengths().detach().cpu()
    prunable = []
    for kind, edge_ops in gates.derive_cells().items():
        for node in INNER_NODES:
            incoming = [op for op in edge_ops if op.node == node]
            learned = [op for op in incoming if op.is_learned]
            prunable += [
                Prunable(float(strengths[gates.index(kind, op)]), kind, op)
                for op in incoming
                if len(incoming) > 1 and learned != [op]
            ]
    return prunable
