"""Train a supernet in rounds, and record the architectures that it passes through."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass

import torch
from torch import Tensor

from rsnas.nets.genotype import Genotype
from rsnas.search.arch_params import Gates
from rsnas.search.candidates import score_crops
from rsnas.search.costs import CostTable, resource_loss, zero_one_loss
from rsnas.search.pruning import FEWEST, Controller, Removable, remove_weakest, scheduled_count
from rsnas.search.spaces import Plan
from rsnas.search.supernet import Supernet, SupernetTrainer
from rsnas.training import distributed
from rsnas.training.tasks import Segmentation
from rsnas.training.trainer import State

ROUNDS = 60
_WARM_UP, _FIRST_PRUNING = 5, 9  # the rounds after which logits learn, and candidates go
_PAPER_ROUND_STEPS = 1579  # an epoch of WHU Building
_ZERO_ONE_WEIGHT = 0.003
# The controller removes no learned operation that takes the net below this share of its budget.
_FLOOR = 0.75
_LARGEST_RECORDED = 2  # times the budget; larger survivors are slow to time, and of no use
# A schedule proposes the cells at these numbers of operations.
_PROPOSED_COUNTS = (FEWEST, FEWEST + 4, 2 * FEWEST)


@dataclass(frozen=True)
class Round:
    """The state at a round's end."""

    step: int
    live: int
    macs_per_pixel: float
    coefficient: float


@dataclass
class Proposal:
    genotype: Genotype
    survived: int = 0  # rounds without a removal
    score: float | None = None  # of the supernet, when it last stood at these cells


class Proposing:
    """As it stands, the baseline: nothing is removed, and the likeliest cells are proposed."""

    paper_logit_rate = 3e-4

    def __init__(self, trainer: SupernetTrainer, plan: Plan) -> None:
        self.trainer, self.plan = trainer, plan
        self.rounds: list[Round] = []
        self.proposals: list[Proposal] = []
        self.controller = Controller()
        self.costs = CostTable(plan.layout, trainer.task.card)

    def run(self) -> Iterator[None]:
        """Yields after each step."""
        trainer = self.trainer
        for _ in trainer.run():
            while (done := len(self.rounds) + 1) <= trainer.schedule.progress * ROUNDS:
                if done >= _WARM_UP:
                    # Noise then moves the logits as far in a round as in the paper's long search.
                    shortening = _PAPER_ROUND_STEPS * done / trainer.steps
                    trainer.set_logit_rate(self.paper_logit_rate * max(shortening, 1) ** 0.5)
                if done >= _FIRST_PRUNING:
                    self.end_round(done)
                live = int(trainer.net.mixer.live.sum())
                macs = self.costs.total_macs(self.current())
                self.rounds.append(Round(trainer.steps, live, macs, self.controller.coefficient))
            yield

    def end_round(self, done: int) -> None:
        if done == ROUNDS:
            self.proposals.append(Proposal(self.current(), score=self.score()))

    def current(self, origin: str = "supernet") -> Genotype:
        return self.trainer.net.genotype(origin)

    def score(self) -> float:
        return distributed.broadcast_from_rank0(
            lambda: score_crops(self.trainer.task, self.trainer.net)
        )

    def state(self) -> State:
        return {
            "trainer": self.trainer.state(),
            "rounds": list(map(asdict, self.rounds)),
            "proposals": [(p.genotype.model_dump(), p.survived, p.score) for p in self.proposals],
            "controller": asdict(self.controller),
        }

    def restore(self, state: State) -> None:
        self.trainer.restore(state["trainer"])
        self.rounds = [Round(**fields) for fields in state["rounds"]]
        self.proposals = [Proposal(Genotype(**cells), *rest) for cells, *rest in state["proposals"]]
        self.controller = Controller(**state["controller"])


class _Gated(Proposing):
    paper_logit_rate = 3e-3

    @property
    def gates(self) -> Gates:
        assert isinstance(self.trainer.net.mixer, Gates)
        return self.trainer.net.mixer


class Scheduled(_Gated):
    """Cost is not charged at all: the contest holds the proposals to the budgets."""

    def end_round(self, done: int) -> None:
        progress = (done - _FIRST_PRUNING + 1) / (ROUNDS - _FIRST_PRUNING + 1)
        while self.gates.live.sum() > scheduled_count(progress, self.gates.live.numel()):
            remove_weakest(self.gates)
            if (live := int(self.gates.live.sum())) in _PROPOSED_COUNTS:
                self.proposals.insert(0, Proposal(self.current(f"supernet, at {live} operations")))


class Controlled(_Gated):
    """The paper's losses and adaptive controller."""

    def __init__(self, trainer: SupernetTrainer, plan: Plan) -> None:
        super().__init__(trainer, plan)
        self._relative_macs = (self.costs.macs / self.costs.macs.mean()).to(trainer.device)
        trainer.extra_losses.append(self._gate_losses)

    def end_round(self, done: int) -> None:
        removed = self.controller.end_round(self.gates, self._above_the_floor)
        if removed or not self.proposals:
            self.proposals.append(Proposal(self.current(f"supernet, from round {done}")))
        latest, largest = self.proposals[-1], _LARGEST_RECORDED * self.plan.parameters
        # In a very short search several rounds end at one step, which tests nothing anew.
        has_survived = not removed and self.trainer.steps > self.rounds[-1].step
        latest.survived += has_survived
        is_worth_scoring = self.costs.total_parameters(latest.genotype) <= largest
        if (has_survived and latest.survived == 1 and is_worth_scoring) or done == ROUNDS:
            latest.score = self.score()

    def _above_the_floor(self, candidates: list[Removable]) -> list[Removable]:
        total, budget = self.costs.total_parameters(self.current()), self.plan.parameters
        spare = math.inf if total > budget else max(total - _FLOOR * budget, 0)
        sizes = self.costs.parameters
        return [c for c in candidates if self.gates.of(sizes, c.kind, c.link) <= spare]

    def _gate_losses(self, images: Tensor, outputs: Tensor) -> Tensor:
        resources = resource_loss(self.gates, self._relative_macs, self.plan.computation_weight)
        zero_one = _ZERO_ONE_WEIGHT * zero_one_loss(self.gates)
        return self.controller.coefficient * resources + zero_one


def start_proposing(plan: Plan, task: Segmentation, device: torch.device, seed: int) -> Proposing:
    net = Supernet(plan.layout, plan.mechanics, len(task.card.mean), len(task.card.outputs))
    trainer = SupernetTrainer(net, task, device, seed)
    if not plan.mechanics.is_gated:
        return Proposing(trainer, plan)
    return (Controlled if plan.space == "paper" else Scheduled)(trainer, plan)
