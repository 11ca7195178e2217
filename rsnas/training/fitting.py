"""A whole training: validate averaged weights now and then, and keep the best."""

import copy
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

import torch
from torch import Tensor

from rsnas.errors import RsnasError
from rsnas.nets.base import Net
from rsnas.training import ranks
from rsnas.training.averaging import WeightAverage
from rsnas.training.loop import Trainer
from rsnas.training.resuming import State

_CHECKS = 20
_MIN_STEPS_PER_CHECK = 50  # or the first check could use up a short budget
_MAX_CHECKING_SHARE = 0.05


@dataclass(frozen=True)
class Check:
    """The state of training at one validation."""

    step: int
    epoch: float
    seconds: float
    loss: float
    scores: dict[str, float]
    is_settled: bool  # false while the net is still being pruned


def best_check(checks: Sequence[Check]) -> Check:
    """Of equals, the later, which has trained longer."""
    return max(reversed(checks), key=lambda check: (check.is_settled, check.scores["score"]))


class Fitting:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._average = trainer, WeightAverage(trainer.net)
        self.checks: list[Check] = []
        self._best: dict[str, Tensor] = {}
        self._loss, self._due = torch.zeros((), device=trainer.device), 1 / _CHECKS

    @property
    def averaged(self) -> Net:
        """The net of the latest check."""
        return self._average.net

    def run(self, seconds_so_far: float) -> Iterator[bool]:
        """Yields after each step, with whether it ended in a check."""
        trainer, started = self._trainer, time.monotonic() - seconds_so_far
        for loss in trainer.run():
            self._loss += loss.nan_to_num(0, 0)  # in fp16 a step may overflow, and is then skipped
            self._average.update(trainer.steps)
            steps = trainer.steps - (self.checks[-1].step if self.checks else 0)
            spent = trainer.leg.spent
            is_due = spent >= 1 or (spent >= self._due and steps >= _MIN_STEPS_PER_CHECK)
            if is_due:
                self._check(self._loss.item() / steps, started)
            yield is_due

    def best(self) -> Net:
        self._trainer.net.load_state_dict(self._best)
        return self._trainer.net

    def state(self) -> State:
        return {
            "trainer": self._trainer.state(),
            "average": self.averaged.state_dict(),
            "checks": list(map(asdict, self.checks)),
            "best": self._best,
            "loss": self._loss,
            "due": self._due,
        }

    def restore(self, state: State) -> None:
        self._trainer.restore(state["trainer"])
        self.averaged.load_state_dict(state["average"])
        self.checks = [Check(**fields) for fields in state["checks"]]
        self._best, self._due = state["best"], state["due"]
        self._loss.copy_(state["loss"])

    def _check(self, loss: float, started: float) -> None:
        trainer, leg = self._trainer, self._trainer.leg
        if not all(weights.isfinite().all() for weights in trainer.net.parameters()):
            raise RsnasError(f"training diverged by step {trainer.steps}; lower --learning-rate")

        def validate() -> tuple[dict[str, float], float]:
            before = time.monotonic()
            scores = trainer.task.validate(self._average.ready(trainer.recent_images()))
            return scores, time.monotonic() - before

        is_settled = leg.spent > trainer.net.settles_at
        trainer.net.advance(leg.spent)
        scores, cost = ranks.from_leader(validate)
        epoch, seconds = trainer.steps / trainer.steps_per_epoch, time.monotonic() - started
        self.checks.append(Check(trainer.steps, epoch, seconds, loss, scores, is_settled))
        if best_check(self.checks) is self.checks[-1]:
            self._best = copy.deepcopy(self.averaged.state_dict())
        apart = 1 / _CHECKS
        if leg.seconds:
            apart = max(apart, cost / leg.seconds / _MAX_CHECKING_SHARE)
            if len(self.checks) == 1:  # the last check and the final scores take time too
                leg.seconds = max(leg.seconds - 4 * cost, 0.8 * leg.seconds)
        self._due = leg.spent + apart
        self._loss.zero_()
