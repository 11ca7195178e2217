"""The search of the paper's space: the genotype that survived pruning for the most rounds wins.

If no proposal meets the constraints, the supernet is pruned and narrowed until one does.
"""

import logging
import math
from collections.abc import Iterator

import torch

from rsnas.config.commands.search import SearchConfig
from rsnas.nets.base import count_parameters
from rsnas.nets.genotype import INNER_NODES, Genotype
from rsnas.nets.registry import NAS_HRIS, build_for
from rsnas.nets.spec import BuildOptions
from rsnas.search.candidates import Candidate, Constraints, Round, measure
from rsnas.search.paper.arch_params import SigmoidGates
from rsnas.search.paper.one_shot import AdaptivePruning, OneShotSearch
from rsnas.search.paper.pruning import prune_weakest
from rsnas.search.paper.supernet import METHODS, Supernet, SupernetTrainer
from rsnas.training import distributed
from rsnas.training.budget import Budget
from rsnas.training.tasks import Segmentation
from rsnas.training.trainer import State

_DEFAULT_MAX_PARAMETERS = 210_000
_DEFAULT_GAMMA = 0.5
# This much of the budget is kept back, to time the survivors.
_TIMING_SECONDS = 20
# The base widths C that are tried when pruning is not enough. The published net has 12.
_BASE_WIDTHS = (12, 10, 8, 6, 4)
_STEM_MULTIPLIER = 3  # the stem has 3 C channels
# Timing a net takes seconds, so each forced genotype has at most this fraction of the last's MACs.
_MACS_STEP = 0.9

_log = logging.getLogger(__name__)


class LongestSurvivor:
    """Runs a one-shot search, and ranks its proposals as RBPC-NAS does, with no further training.

    Attributes:
        constraints: What the winner must keep to.
        trainer: The supernet's trainer.
    """

    def __init__(self, task: Segmentation, config: SearchConfig, device: torch.device) -> None:
        self._card = task.card
        max_parameters = config.max_params or _DEFAULT_MAX_PARAMETERS
        self.constraints = Constraints(max_parameters, config.max_latency or math.inf)
        method = METHODS[config.method]
        options = BuildOptions(bands=len(task.card.mean), outputs=len(task.card.outputs))
        net = Supernet(NAS_HRIS, method, options)
        self.trainer = SupernetTrainer(net, task, device, seed=config.seed)
        if method.is_gated:
            gamma = _DEFAULT_GAMMA if config.gamma is None else config.gamma
            self._one_shot: OneShotSearch = AdaptivePruning(self.trainer, max_parameters, gamma)
        else:
            self._one_shot = OneShotSearch(self.trainer)

    @property
    def rounds(self) -> list[Round]:
        """The rounds that have ended."""
        return self._one_shot.rounds

    def run(self, budget: Budget) -> Iterator[tuple[str, float]]:
        """Train the supernet, and yield after each step the activity and the fraction done."""
        trainer = self.trainer
        if not trainer.steps:
            distributed.broadcast_from_rank0(self._require_feasible)
            _log.info("searching the paper's space for a net within %s", self.constraints)
            trainer.begin(budget.less(_TIMING_SECONDS).fraction_of_remaining(1))
        for _ in self._one_shot.run():
            yield "training the supernet", trainer.schedule.progress

    def ranked(self) -> list[Candidate]:
        """Time the proposals that have a score, and return them best first.

        The first is the longest survivor that meets the constraints, or else a forced genotype.
        Ties go to the better score.
        """
        return distributed.broadcast_from_rank0(self._rank)

    def state(self) -> State:
        """Return the plain data from which `restore` continues."""
        return {"supernet": self._one_shot.state()}

    def restore(self, state: State) -> None:
        """Continue from a stored state."""
        self._one_shot.restore(state["supernet"])

    def _require_feasible(self) -> None:
        """Refuse limits that the narrowest net, with one convolution for each node, exceeds."""
        cell = tuple(f"{node} = sep_conv_5x5({node - 2})" for node in INNER_NODES)
        sparse = NAS_HRIS.model_copy(update={"normal": cell, "reduction": cell})
        smallest = _with_base_width(sparse, min(_BASE_WIDTHS))
        if self.constraints.latency == math.inf and self._is_small(smallest):
            return
        if not self.constraints.are_met_by(candidate := self._measure(smallest)):
            raise self.constraints.infeasible_error(candidate)

    def _is_small(self, genotype: Genotype) -> bool:
        return count_parameters(build_for(genotype, self._card)) <= self.constraints.parameters

    def _measure(self, genotype: Genotype) -> Candidate:
        return measure(build_for(genotype, self._card), genotype, self._card)

    def _rank(self) -> list[Candidate]:
        survivors = []
        for proposal in self._one_shot.proposals:
            if proposal.score is not None:
                candidate = self._measure(proposal.genotype)
                candidate.validation = {"score": proposal.score}
                candidate.survived = proposal.survived
                survivors.append(candidate)
        is_feasible = self.constraints.are_met_by
        survivors.sort(key=lambda c: (is_feasible(c), c.survived, c.score), reverse=True)
        if is_feasible(survivors[0]):
            return survivors
        _log.info("none of %d survivors fits %s; forcing one", len(survivors), self.constraints)
        return [self._force(), *survivors]

    def _force(self) -> Candidate:
        for genotype in self._smaller_genotypes():
            # Timing a net takes seconds, so its size is checked first.
            if not self._is_small(genotype):
                continue
            if self.constraints.are_met_by(candidate := self._measure(genotype)):
                candidate.validation = {"score": self.trainer.validation_score()}
                return candidate
        raise self.constraints.infeasible_error(self._measure(genotype))

    def _smaller_genotypes(self) -> Iterator[Genotype]:
        """Prune the supernet further and then narrow it, yielding the genotypes worth timing."""
        one_shot = self._one_shot
        arch_params = one_shot.trainer.net.mixer
        max_macs = math.inf
        while isinstance(arch_params, SigmoidGates) and prune_weakest(arch_params):
            genotype = one_shot.genotype("supernet, forced")
            macs = one_shot.costs.total_macs(genotype)
            is_small = one_shot.costs.total_parameters(genotype) <= self.constraints.parameters
            if is_small and macs <= max_macs:
                max_macs = _MACS_STEP * macs
                yield genotype
        for width in _BASE_WIDTHS:
            yield _with_base_width(one_shot.genotype(f"supernet, forced, {width} wide"), width)


def _with_base_width(genotype: Genotype, width: int) -> Genotype:
    stages = tuple(
        stage.model_copy(update={"width": width * 2**number})
        for number, stage in enumerate(genotype.stages)
    )
    return genotype.model_copy(update={"stem": (_STEM_MULTIPLIER * width,), "stages": stages})
