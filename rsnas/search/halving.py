"""Selection in the fast space: successive halving over short trainings from scratch."""

import logging
import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

import torch
from torch.optim.swa_utils import update_bn

from rsnas.nets.genotype import Genotype
from rsnas.nets.registry import build_for
from rsnas.search.candidates import Candidate, Constraints, validation_loss
from rsnas.search.one_shot import OneShotSearch
from rsnas.search.population import designs_from, feasible_candidates
from rsnas.training import distributed
from rsnas.training.budget import Budget
from rsnas.training.trainer import State, Trainer

# The fraction of a search's budget that the supernet gets. Successive halving gets the rest.
SUPERNET_FRACTION = 0.25

# Each size of population, with the fewest seconds for which it is worth training a candidate in
# the first rung.
_MIN_SECONDS_BY_SIZE = {16: 30, 8: 6, 4: 6, 2: 0}
_SIZE_FOR_EPOCHS = 8
_MIN_FIRST_COHORT = 2
# The number of best designs that the second cohort tries in other layouts.
_RESIZED_DESIGNS = 2
# The time that is kept back from training, for the last evaluations and the results.
_RESERVED_SECONDS = 2
_RESERVED_SECONDS_PER_CANDIDATE = 0.5
_DIVERGED_LOSS = 1e9  # it sorts last, and unlike infinity, JSON can hold it

_log = logging.getLogger(__name__)


class SuccessiveHalving:
    """Trains a population in rungs, and promotes the half with the lower validation loss.

    Every rung has the same budget. A promoted candidate continues from its weights, and all
    candidates see the same crops. The first rung has two cohorts: the designs, and then the best
    of them in other layouts.

    Args:
        one_shot: The search whose proposals, task, device and seed it uses.
        constraints: What every candidate must meet.
    """

    def __init__(self, one_shot: OneShotSearch, constraints: Constraints) -> None:
        self._one_shot = one_shot
        self._task = one_shot.trainer.task
        self._constraints = constraints
        self._population: list[Candidate] = []
        # By index in the population. A candidate that is not promoted loses its trainer.
        self._trainers: dict[int, Trainer] = {}
        self._size = 0  # of the full population; 0 until it is chosen
        self._cohorts = 0  # how many have been added
        self._budget_used = 0.0  # the fraction that finished trainings have had
        self._is_mid_training = False

    @property
    def activity(self) -> str:
        """The text for the progress bar."""
        return f"successive halving of {len(self._population)} candidates"

    def run(self, budget: Budget) -> Iterator[float]:
        """Run every rung, and yield after each step the fraction that is done.

        After `restore`, this skips whatever had been finished.

        Args:
            budget: That of the whole search, of which the supernet has had its part.
        """
        designs = designs_from([proposal.genotype for proposal in self._one_shot.proposals])
        if not self._size:
            self._size = distributed.broadcast_from_rank0(
                lambda: _population_size(budget.fraction_of_remaining(1))
            )
        rungs = int(math.log2(self._size))
        budget = budget.less(_RESERVED_SECONDS_PER_CANDIDATE * self._size + _RESERVED_SECONDS)
        yield from self._run_first_rung(designs, budget, fraction=1 / rungs / self._size)

        promoted = self._everyone()
        for rung in range(1, rungs):
            promoted = self._by_loss(promoted, rung - 1)[: self._size // 2**rung]
            self._trainers = {
                index: trainer for index, trainer in self._trainers.items() if index in promoted
            }
            yield from self._train(promoted, budget, rung=rung, fraction=1 / rungs / len(promoted))

    def ranked(self) -> list[Candidate]:
        """Return the population, best first: by the last rung reached, and then by its loss."""
        return sorted(
            self._population, key=lambda candidate: (-len(candidate.losses), candidate.losses[-1])
        )

    def state(self) -> State:
        """Return the plain data from which `restore` continues."""
        return {
            "field": [candidate.to_state() for candidate in self._population],
            "trainers": {index: trainer.state() for index, trainer in self._trainers.items()},
            "progress": (self._size, self._cohorts, self._budget_used, self._is_mid_training),
        }

    def restore(self, state: State) -> None:
        """Continue from a stored state."""
        self._population = list(map(Candidate.from_state, state["field"]))
        self._size, self._cohorts, self._budget_used, self._is_mid_training = state["progress"]
        for index, trainer_state in state["trainers"].items():
            self._trainer(index).restore(trainer_state)

    def _run_first_rung(
        self, designs: Sequence[Genotype], budget: Budget, fraction: float
    ) -> Iterator[float]:
        self._add_cohort(1, designs, count=max(self._size // 2, _MIN_FIRST_COHORT))
        yield from self._train(self._everyone(), budget, rung=0, fraction=fraction)

        best = self._by_loss(self._everyone(), rung=0)[:_RESIZED_DESIGNS]
        best_designs = [self._population[index].genotype for index in best]
        self._add_cohort(2, best_designs, count=self._size - len(self._population))
        yield from self._train(self._everyone(), budget, rung=0, fraction=fraction)

    def _add_cohort(self, number: int, designs: Sequence[Genotype], count: int) -> None:
        """Add up to `count` new candidates, unless this cohort was added before a resumption."""
        if self._cohorts < number:
            present = [candidate.genotype for candidate in self._population]
            new = feasible_candidates(designs, self._task.card, self._constraints, exclude=present)
            self._population += distributed.broadcast_from_rank0(lambda: list(islice(new, count)))
            self._cohorts = number
        if not self._population:
            raise self._constraints.infeasible_error()

    def _train(
        self, indices: Sequence[int], budget: Budget, *, rung: int, fraction: float
    ) -> Iterator[float]:
        """Train and evaluate each candidate that has no result for this rung yet.

        Args:
            indices: The candidates of the rung.
            budget: That of the whole search.
            rung: The number of the rung, from 0.
            fraction: Each candidate's part of the budget of successive halving.
        """
        for index in indices:
            candidate = self._population[index]
            if len(candidate.scores) != rung:
                continue
            trainer = self._trainer(index)
            if not self._is_mid_training:
                search_used = SUPERNET_FRACTION + (1 - SUPERNET_FRACTION) * self._budget_used
                trainer.begin(
                    budget.fraction_of_remaining(fraction / (1 - self._budget_used), search_used)
                )
            self._is_mid_training = True
            for _ in trainer.run():
                yield self._budget_used + fraction * trainer.schedule.progress
            score, loss = distributed.broadcast_from_rank0(partial(self._evaluate, trainer))
            candidate.scores.append(score)
            candidate.losses.append(loss)
            self._budget_used += fraction
            self._is_mid_training = False
            _log.info(
                "rung %d, candidate %d (%s): validation loss %.4f and score %.4f after %d steps",
                rung + 1,
                index + 1,
                candidate.genotype.origin,
                loss,
                score,
                trainer.steps,
            )

    def _evaluate(self, trainer: Trainer) -> tuple[float, float]:
        """Recompute the BatchNorm statistics, and return the validation score and loss."""
        update_bn(trainer.recent_images(), trainer.net)
        loss = validation_loss(self._task, trainer.net)
        score = self._task.validate(trainer.net)["score"]
        return score, loss if math.isfinite(loss) else _DIVERGED_LOSS

    def _trainer(self, index: int) -> Trainer:
        """Return a candidate's trainer, which is made when it is first needed."""
        if index not in self._trainers:
            supernet_trainer = self._one_shot.trainer
            torch.manual_seed(supernet_trainer.seed)
            net = build_for(self._population[index].genotype, self._task.card)
            self._trainers[index] = Trainer(
                net, self._task, supernet_trainer.device, seed=supernet_trainer.seed
            )
        return self._trainers[index]

    def _everyone(self) -> list[int]:
        return list(range(len(self._population)))

    def _by_loss(self, indices: Sequence[int], rung: int) -> list[int]:
        return sorted(indices, key=lambda index: self._population[index].losses[rung])


def _population_size(budget: Budget) -> int:
    """Return the largest size of population that the budget affords."""
    if budget.seconds is None:
        return _SIZE_FOR_EPOCHS
    return next(
        size
        for size, min_seconds in _MIN_SECONDS_BY_SIZE.items()
        if budget.seconds >= min_seconds * size * math.log2(size)
    )
