"""One-shot search: train a supernet in rounds, prune it, and propose the genotypes that it passes.

A round is an epoch in the paper. Here it is a sixtieth of the supernet's budget, however short.
"""

import logging
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial

from torch import Tensor

from rsnas.nets.genotype import Genotype
from rsnas.search.candidates import Round
from rsnas.search.paper.arch_params import SigmoidGates
from rsnas.search.paper.costs import CostTable, resource_loss, zero_one_loss
from rsnas.search.paper.pruning import Prunable, PruningController
from rsnas.search.paper.supernet import SupernetTrainer
from rsnas.training import distributed
from rsnas.training.trainer import State

ROUNDS = 60

_WARMUP_ROUNDS = 5  # the logits learn only after these
_FIRST_PRUNING_ROUND = 9
_FITTING_ROUND = 50  # by this the net should fit, which leaves rounds in which to survive
_PAPER_STEPS_PER_ROUND = 1579  # an epoch of WHU Building
_ZERO_ONE_WEIGHT = 0.003  # lambda
# The controller prunes no convolution that takes the net below this fraction of --max-params.
_MIN_SIZE_FRACTION = 0.75
# A proposal is scored only up to this multiple of --max-params. Larger ones are of no use, and
# their latency is slow to measure.
_MAX_SCORED_SIZE_RATIO = 2

_log = logging.getLogger(__name__)


@dataclass
class Proposal:
    """A genotype that the supernet stood for at some time.

    Attributes:
        genotype: The genotype.
        survived: The number of rounds that it lasted without an operation being pruned.
        score: The supernet's validation score at that time, if it was measured.
    """

    genotype: Genotype
    survived: int = 0
    score: float | None = None


class OneShotSearch:
    """Trains the supernet without pruning, and derives the argmax cells at the end (NAS-HRIS).

    Subclasses prune in `end_round`.

    Attributes:
        trainer: The supernet's trainer. The caller starts its schedule.
        rounds: The rounds that have ended.
        proposals: The genotypes that have been proposed.
        costs: The cost of each operation of the supernet.
    """

    # For a search that is as long as the paper's.
    BASE_ARCH_LEARNING_RATE = 3e-4

    def __init__(self, trainer: SupernetTrainer) -> None:
        self.trainer = trainer
        self.rounds: list[Round] = []
        self.proposals: list[Proposal] = []
        self.costs = CostTable(trainer.net.layout, trainer.task.card)
        # Only adaptive pruning uses it, but every search stores it and reports its coefficient.
        self._controller = PruningController()

    def run(self) -> Iterator[None]:
        """Train to the end of the schedule, and yield after each step."""
        for _ in self.trainer.run():
            while len(self.rounds) + 1 <= self.trainer.schedule.progress * ROUNDS:
                self._complete_round(len(self.rounds) + 1)
            yield

    def end_round(self, number: int) -> None:
        """Prune and propose after a round, from the ninth on. Rounds count from 1."""
        if number == ROUNDS:
            self.proposals.append(Proposal(self.genotype(), score=self.score()))

    def genotype(self, origin: str = "supernet") -> Genotype:
        """Derive the genotype that the supernet now stands for."""
        return self.trainer.net.genotype(origin)

    def score(self) -> float:
        """Return the supernet's validation score, the same on every rank."""
        return distributed.broadcast_from_rank0(self.trainer.validation_score)

    def state(self) -> State:
        """Return the plain data from which `restore` continues the search."""
        return {
            "trainer": self.trainer.state(),
            "rounds": list(map(asdict, self.rounds)),
            "proposals": [
                (proposal.genotype.model_dump(), proposal.survived, proposal.score)
                for proposal in self.proposals
            ],
            "controller": asdict(self._controller),
        }

    def restore(self, state: State) -> None:
        """Continue from a stored state."""
        self.trainer.restore(state["trainer"])
        self.rounds = [Round(**fields) for fields in state["rounds"]]
        self.proposals = [
            Proposal(Genotype(**fields), survived, score)
            for fields, survived, score in state["proposals"]
        ]
        self._controller = PruningController(**state["controller"])

    def _complete_round(self, number: int) -> None:
        trainer = self.trainer
        if number >= _WARMUP_ROUNDS:
            # With this scaling, noise moves the logits as far in a round as in the paper's search.
            shortening = _PAPER_STEPS_PER_ROUND * number / trainer.steps
            trainer.arch_learning_rate = self.BASE_ARCH_LEARNING_RATE * max(shortening, 1) ** 0.5
        if number >= _FIRST_PRUNING_ROUND:
            self.end_round(number)
        summary = Round(
            step=trainer.steps,
            live=int(trainer.net.mixer.live.sum()),
            macs_per_pixel=self.costs.total_macs(self.genotype()),
            coefficient=self._controller.coefficient,
        )
        self.rounds.append(summary)
        _log.info(
            "round %d of %d ended at step %d with %d live operations",
            number,
            ROUNDS,
            summary.step,
            summary.live,
        )


class AdaptivePruning(OneShotSearch):
    """The search of RBPC-NAS: a resource loss weakens the gates, and a controller prunes them.

    Args:
        trainer: The supernet's trainer.
        max_parameters: The most parameters that the result may have.
        gamma: The weight of MACs in the resource loss.
    """

    BASE_ARCH_LEARNING_RATE = 3e-3

    def __init__(self, trainer: SupernetTrainer, max_parameters: int, gamma: float) -> None:
        super().__init__(trainer)
        assert isinstance(trainer.net.mixer, SigmoidGates)
        self.gates = trainer.net.mixer
        self._max_parameters = max_parameters
        self._full_size = self.costs.total_parameters(self.genotype())
        self._gamma = gamma
        self._relative_macs = (self.costs.macs / self.costs.macs.mean()).to(trainer.device)
        trainer.extra_losses.append(self._gate_loss)

    def end_round(self, number: int) -> None:
        """Prune, and propose the new genotype. If nothing went, the latest one has survived."""
        size = self._scheduled_size(number)
        removed = self._controller.end_round(
            self.gates,
            partial(self._within_size_floor, size),
            is_too_large=self.costs.total_parameters(self.genotype()) > size,
        )
        if removed or not self.proposals:
            self.proposals.append(Proposal(self.genotype(f"supernet, from round {number}")))
        latest = self.proposals[-1]
        # In a very short search several rounds end at one step, which tests nothing anew.
        has_survived = not removed and self.trainer.steps > self.rounds[-1].step
        if has_survived:
            latest.survived += 1
        is_first_survival = has_survived and latest.survived == 1
        parameters = self.costs.total_parameters(latest.genotype)
        is_small = parameters <= _MAX_SCORED_SIZE_RATIO * self._max_parameters
        if (is_first_survival and is_small) or number == ROUNDS:
            latest.score = self.score()

    def _scheduled_size(self, number: int) -> float:
        """Return the parameters that a round may start with. They fall linearly, as n0 implies."""
        progress = min((number - _WARMUP_ROUNDS) / (_FITTING_ROUND - _WARMUP_ROUNDS), 1)
        return self._full_size + progress * (self._max_parameters - self._full_size)

    def _within_size_floor(self, size: float, prunable: list[Prunable]) -> list[Prunable]:
        """Keep the operations whose removal does not leave a net that fits `size` too small.

        The resource loss weakens all convolutions of a kind alike, so they would go in one round.
        """
        parameters = self.costs.total_parameters(self.genotype())
        floor = size - (1 - _MIN_SIZE_FRACTION) * self._max_parameters
        spare = math.inf if parameters > size else max(parameters - floor, 0)
        return [
            entry
            for entry in prunable
            if self.costs.parameters[self.gates.index(entry.kind, entry.op)] <= spare
        ]

    def _gate_loss(self, images: Tensor, outputs: Tensor) -> Tensor:
        """Return zeta (F' + gamma F) + lambda L01, which depends only on the gates."""
        resources = resource_loss(self.gates, self._relative_macs, self._gamma)
        zero_one = _ZERO_ONE_WEIGHT * zero_one_loss(self.gates)
        return self._controller.coefficient * resources + zero_one
