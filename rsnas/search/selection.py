"""Short real trainings that halve the field until one candidate is left.

The result of a search in the paper's space: what survived pruning, and which of it to use.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

import torch
from torch.optim.swa_utils import update_bn

from rsnas.card import ModelCard
from rsnas.nets.base import count_parameters
from rsnas.nets.factory import build_for
from rsnas.nets.genotype import INNER_NODES, Genotype
from rsnas.nets.registry import NAS_HRIS
from rsnas.search.arch_params import Gates
from rsnas.search.candidates import Candidate, Limits, entrants, held_out_loss, measure, score_crops
from rsnas.search.one_shot import Proposing
from rsnas.search.pruning import remove_weakest
from rsnas.training import distributed
from rsnas.training.tasks import Segmentation
from rsnas.training.trainer import Budget, State, Trainer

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
        self.progress = 0.0
        self._trainers: dict[int, Trainer] = {}
        self._size, self._heats, self._handed_out, self._is_in_leg = 0, 0, 0.0, False

    def run(self, designs: Sequence[Genotype], budget: Budget, before: float) -> Iterator[None]:
        """Yields after each step. `before` is the share of the budget that went to the supernet."""
        self._size = self._size or distributed.broadcast_from_rank0(
            lambda: field_size(budget.share_of_rest(1))
        )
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
            self.field += distributed.broadcast_from_rank0(lambda: list(new))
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
                self.progress = self._handed_out + share * trainer.schedule.progress
                yield
            score, loss = distributed.broadcast_from_rank0(partial(self._judge, trainer))
            self.field[number].scores.append(score)
            self.field[number].losses.append(loss)
            self._handed_out, self._is_in_leg = self._handed_out + share, False

    def _judge(self, trainer: Trainer) -> tuple[float, float]:
        update_bn(trainer.recent_images(), trainer.net)
        loss = held_out_loss(self._task, trainer.net)
        return self._task.validate(trainer.net)["score"], loss if math.isfinite(loss) else _DIVERGED


STABLE_ROUNDS = 3
_NARROWER, _CHEAPER = (12, 10, 8, 6, 4), 0.9


def ranked_survivors(proposing: Proposing, limits: Limits) -> list[Candidate]:
    """First the longest survivor within the budgets, or else a net that was forced to fit."""
    card, survivors = proposing.trainer.task.card, []
    for proposal in proposing.proposals:
        if proposal.score is not None:
            candidate = measure(proposal.genotype, card)
            candidate.scores, candidate.survived = [proposal.score], proposal.survived
            survivors.append(candidate)
    survivors.sort(key=lambda c: (limits.allow(c), c.survived, c.scores), reverse=True)
    if limits.allow(survivors[0]):
        return survivors
    forced = next(filter(None, (limits.admit(cells, card) for cells in _smaller(proposing))), None)
    if forced is None:
        raise limits.nothing_fits()
    forced.scores = [score_crops(proposing.trainer.task, proposing.trainer.net)]
    return [forced, *survivors]


def can_fit(card: ModelCard, limits: Limits) -> bool:
    """Whether a narrow net with one separable convolution for each node does."""
    cell = tuple(f"{node} = sep_conv_5x5({node - 2})" for node in INNER_NODES)
    sparse = NAS_HRIS.model_copy(update={"normal": cell, "reduction": cell})
    smallest = _narrowed(sparse, _NARROWER[-1])
    if limits.latency == math.inf:
        return count_parameters(build_for(smallest, card)) <= limits.parameters
    return limits.admit(smallest, card) is not None


def _smaller(proposing: Proposing) -> Iterator[Genotype]:
    """Timing a net takes seconds, so each is within the parameters, and cheaper than the last."""
    mixer, costs, most_macs = proposing.trainer.net.mixer, proposing.costs, math.inf
    while isinstance(mixer, Gates) and remove_weakest(mixer):
        cells = proposing.current("supernet, forced")
        is_small = costs.total_parameters(cells) <= proposing.plan.parameters
        if is_small and costs.total_macs(cells) <= most_macs:
            most_macs = _CHEAPER * costs.total_macs(cells)
            yield cells
    for width in _NARROWER:
        yield _narrowed(proposing.current(f"supernet, forced, {width} wide"), width)


def _narrowed(genotype: Genotype, width: int) -> Genotype:
    stages = tuple(
        stage.model_copy(update={"width": width * 2**number})
        for number, stage in enumerate(genotype.stages)
    )
    return genotype.model_copy(update={"stem": (3 * width,), "stages": stages})
