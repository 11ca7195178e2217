"""Selection in the paper space: the genotype that survived pruning for the most rounds.

If no proposal meets the constraints, the supernet is pruned and narrowed until one does.
"""

import logging
import math
from collections.abc import Iterator

from rsnas.card import ModelCard
from rsnas.nets.base import count_parameters
from rsnas.nets.genotype import INNER_NODES, Genotype
from rsnas.nets.registry import NAS_HRIS, build_for
from rsnas.search.arch_params import SigmoidGates
from rsnas.search.candidates import Candidate, Constraints, measure, validation_score
from rsnas.search.one_shot import OneShotSearch
from rsnas.search.pruning import prune_weakest
from rsnas.training import distributed
from rsnas.training.budget import Budget
from rsnas.training.trainer import State

# The base widths C that are tried when pruning is not enough. The published net has 12.
_BASE_WIDTHS = (12, 10, 8, 6, 4)
_STEM_MULTIPLIER = 3  # the stem has 3 C channels
# Timing a net takes seconds, so each forced genotype has at most this fraction of the last's MACs.
_MACS_STEP = 0.9

_log = logging.getLogger(__name__)


class LongestSurvivor:
    """Ranks the proposals of a one-shot search as RBPC-NAS does, with no further training."""

    activity = "timing the candidates"

    def __init__(self, one_shot: OneShotSearch, constraints: Constraints) -> None:
        self._one_shot = one_shot
        self._task = one_shot.trainer.task
        self._constraints = constraints

    def run(self, budget: Budget) -> Iterator[float]:
        """Yield nothing, since there are no training steps."""
        yield from ()

    def ranked(self) -> list[Candidate]:
        """Time the proposals that have a score, and return them best first.

        The first is the longest survivor that meets the constraints, or else a forced genotype.
        Ties go to the better score.
        """
        return distributed.broadcast_from_rank0(self._rank)

    def state(self) -> State:
        """Return an empty state, since all that it needs is in that of the one-shot search."""
        return {}

    def restore(self, state: State) -> None:
        """Do nothing, since it has no state."""

    def _rank(self) -> list[Candidate]:
        survivors = []
        for proposal in self._one_shot.proposals:
            if proposal.score is not None:
                candidate = measure(proposal.genotype, self._task.card)
                candidate.scores = [proposal.score]
                candidate.survived = proposal.survived
                survivors.append(candidate)
        is_feasible = self._constraints.are_met_by
        survivors.sort(key=lambda c: (is_feasible(c), c.survived, c.scores), reverse=True)
        if is_feasible(survivors[0]):
            return survivors
        _log.info("none of %d survivors fits %s; forcing one", len(survivors), self._constraints)
        return [self._force(), *survivors]

    def _force(self) -> Candidate:
        for genotype in self._smaller_genotypes():
            if candidate := self._constraints.admit(genotype, self._task.card):
                candidate.scores = [validation_score(self._task, self._one_shot.trainer.net)]
                return candidate
        raise self._constraints.infeasible_error()

    def _smaller_genotypes(self) -> Iterator[Genotype]:
        """Prune the supernet further and then narrow it, yielding the genotypes worth timing."""
        one_shot = self._one_shot
        arch_params = one_shot.trainer.net.mixer
        max_macs = math.inf
        while isinstance(arch_params, SigmoidGates) and prune_weakest(arch_params):
            genotype = one_shot.genotype("supernet, forced")
            macs = one_shot.costs.total_macs(genotype)
            is_small = one_shot.costs.total_parameters(genotype) <= self._constraints.parameters
            if is_small and macs <= max_macs:
                max_macs = _MACS_STEP * macs
                yield genotype
        for width in _BASE_WIDTHS:
            yield _with_base_width(one_shot.genotype(f"supernet, forced, {width} wide"), width)


def can_be_forced(card: ModelCard, constraints: Constraints) -> bool:
    """Return whether the narrowest net with one separable convolution for each node fits."""
    cell = tuple(f"{node} = sep_conv_5x5({node - 2})" for node in INNER_NODES)
    sparse = NAS_HRIS.model_copy(update={"normal": cell, "reduction": cell})
    smallest = _with_base_width(sparse, min(_BASE_WIDTHS))
    if constraints.latency == math.inf:
        return count_parameters(build_for(smallest, card)) <= constraints.parameters
    return constraints.admit(smallest, card) is not None


def _with_base_width(genotype: Genotype, width: int) -> Genotype:
    stages = tuple(
        stage.model_copy(update={"width": width * 2**number})
        for number, stage in enumerate(genotype.stages)
    )
    return genotype.model_copy(update={"stem": (_STEM_MULTIPLIER * width,), "stages": stages})
