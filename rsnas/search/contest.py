"""Short real trainings that halve the field until one candidate is left."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

import torch
from torch.optim.swa_utils import update_bn

from rsnas.nets.factory import build_for
from rsnas.nets.genotype import Genotype
from rsnas.search.candidates import Candidate, Limits
from rsnas.search.field import entrants
from rsnas.search.judging import held_out_loss
from rsnas.training import ranks
from rsnas.training.budget import Budget
from rsnas.training.loop import Trainer
from rsnas.training.resuming import State
from rsnas.training.segmentation import Segmentation

# Sizes of the field, each with the least training that its first round is worth running on.
_FIELDS = ((16, 30), (8, 6), (4, 6), (2, 0))
_FIELD_BY_EPOCHS = 8
_RESIZED_DESIGNS = 2
_DIVERGED = 1e9  # a loss that sorts last, and that JSON can hold


def field_size(budget: Budget) -> int:
    if budget.seconds is None:
        return _FIELD_BY_EPOCHS
    return next(size for size, least in _FIELDS if budget.seconds >= least * size * math.log2(size))


class Contest:
    """Rounds cost the same. Survivors train on from where they were, on the same crops.

    The first round has two heats: the designs, and then the best of them at other sizes.
    """

    def __init__(self, task: Segmentation, limits: Limits, device: torch.device, seed: int) -> None:
        self._task, self._limits, self._device, self._seed = task, limits, device, seed
        self.field: list[Candidate] = []
        self.spent = 0.0
        self._trainers: dict[int, Trainer] = {}
        self._size, self._heats, self._handed_out, self._is_in_leg = 0, 0, 0.0, False

    def run(self, designs: Sequence[Genotype], budget: Budget, before: float) -> Iterator[None]:
        """Yields after each step. `before` is the share of the budget that went to the supernet."""
        self._size = self._size or ranks.from_leader(lambda: field_size(budget.share_of_rest(1)))
        rounds = int(math.log2(self._size))
        train = partial(self._train, budget.less(self._size / 2 + 2), before)
        self._enter(designs, max(self._size // 2, 2), heat=1)
        yield from train(range(len(self.field)), 0, 1 / rounds / self._size)
        best = [self.field[number].genotype for number in self._best(range(len(self.field)), 0)]
        self._enter(best[:_RESIZED_DESIGNS], self._size - len(self.field), heat=2)
        yield from train(range(len(self.field)), 0, 1 / rounds / self._size)
        running: Sequence[int] = range(len(self.field))
        for round_ in range(1, rounds):
            running = self._best(running, round_ - 1)[: self._size >> round_]
            self._trainers = {n: t for n, t in self._trainers.items() if n in running}
            yield from train(running, round_, 1 / rounds / len(running))

    def ranked(self) -> list[Candidate]:
        return sorted(self.field, key=lambda c: (-len(c.losses), c.losses[-1]))

    def state(self) -> State:
        return {
            "field": [candidate.state() for candidate in self.field],
            "trainers": {number: trainer.state() for number, trainer in self._trainers.items()},
            "progress": (self._size, self._heats, self._handed_out, self._is_in_leg),
        }

    def restore(self, state: State) -> None:
        self.field = list(map(Candidate.restored, state["field"]))
        self._size, self._heats, self._handed_out, self._is_in_leg = state["progress"]
        for number, stored in state["trainers"].items():
            self._trainer(number).restore(stored)

    def _enter(self, designs: Sequence[Genotype], count: int, heat: int) -> None:
        if self._heats < heat:
            taken = [candidate.genotype for candidate in self.field]
            new = islice(entrants(designs, self._task.card, self._limits, taken), count)
            self.field += ranks.from_leader(lambda: list(new))
            self._heats = heat
        if not self.field:
            raise self._limits.nothing_fits()

    def _best(self, numbers: Sequence[int], round_: int) -> list[int]:
        return sorted(numbers, key=lambda number: self.field[number].losses[round_])

    def _trainer(self, number: int) -> Trainer:
        if number not in self._trainers:
            torch.manual_seed(self._seed)
            net = build_for(self.field[number].genotype, self._task.card)
            self._trainers[number] = Trainer(net, self._task, self._device, self._seed)
        return self._trainers[number]

    def _train(
        self, budget: Budget, before: float, numbers: Sequence[int], round_: int, share: float
    ) -> Iterator[None]:
        """Those that have this round's score, as after a resumption, are passed over."""
        for number in (n for n in numbers if len(self.field[n].scores) == round_):
            trainer = self._trainer(number)
            if not self._is_in_leg:
                gone = before + (1 - before) * self._handed_out
                trainer.begin(budget.share_of_rest(share / (1 - self._handed_out), gone))
            self._is_in_leg = True
            for _ in trainer.run():
                self.spent = self._handed_out + share * trainer.leg.spent
                yield
            score, loss = ranks.from_leader(partial(self._judge, trainer))
            self.field[number].scores.append(score)
            self.field[number].losses.append(loss)
            self._handed_out, self._is_in_leg = self._handed_out + share, False

    def _judge(self, trainer: Trainer) -> tuple[float, float]:
        update_bn(trainer.recent_images(), trainer.net)
        loss = held_out_loss(self._task, trainer.net)
        return self._task.validate(trainer.net)["score"], loss if math.isfinite(loss) else _DIVERGED
