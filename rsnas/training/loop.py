"""The one training loop."""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count

import torch
from torch import Tensor, nn

from rsnas.errors import RsnasError
from rsnas.parallel import map_ahead
from rsnas.training.averaging import WeightAverage
from rsnas.training.budget import Budget
from rsnas.training.devices import fast_precision
from rsnas.training.optimiser import make_optimisers, schedule
from rsnas.training.task import Task

_CHECKS = 20
_MIN_STEPS_PER_CHECK = 50  # or the first check could use up a short budget
_MAX_CHECKING_SHARE = 0.05
_LOADER_THREADS = 4
_STATISTICS_BATCHES = 24


class Trainer:
    """A net with its optimisers. Those added to `fixed_rate` follow no schedule."""

    def __init__(self, net: nn.Module, task: Task, device: torch.device, seed: int) -> None:
        self.net = net.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.task, self.device, self.seed = task, device, seed
        self.steps = 0
        self.optimisers = make_optimisers(net, task.recipe.learning_rate, task.recipe.weight_decay)
        self.fixed_rate: list[torch.optim.Optimizer] = []
        self._precision = fast_precision(device)
        self._scaler = torch.amp.GradScaler(device.type, enabled=self._precision == torch.float16)

    def run(
        self, budget: Budget, rate: Callable[[float], float] = schedule
    ) -> Iterator[tuple[float, Tensor]]:
        """Train until the budget is spent, yielding the fraction spent and each step's loss."""
        first, spent = self.steps, 0.0
        for images, targets in self._batches():
            loss = self._step(images, targets, rate(spent))
            spent = min(budget.spent((self.steps - first) / self.task.steps_per_epoch), 1)
            yield spent, loss
            if spent >= 1:
                return

    def recent_images(self) -> Iterator[Tensor]:
        for step in range(self.steps)[-_STATISTICS_BATCHES:]:
            yield self.task.batch(self.seed, step)[0].to(self.device)

    def _batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        draw, steps = partial(self.task.batch, self.seed), count(self.steps)
        if self.device.type == "cpu":  # a loader thread would only take a core from the net
            return map(draw, steps)
        drawn = map_ahead(draw, steps, _LOADER_THREADS)
        return ((images.to(self.device), targets.to(self.device)) for images, targets in drawn)

    def _step(self, images: Tensor, targets: Tensor, rate: float) -> Tensor:
        if not self.net.training:
            self.net.train()
        is_mixed = self._precision != torch.float32
        with torch.autocast(self.device.type, self._precision, enabled=is_mixed):
            outputs = self.net(images)
        loss = self.task.loss(
            outputs.to(torch.float32, memory_format=torch.contiguous_format), targets
        )
        self._scaler.scale(loss).backward()
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = rate * self.task.recipe.learning_rate
        for optimiser in (*self.optimisers, *self.fixed_rate):
            self._scaler.step(optimiser)
            optimiser.zero_grad()
        self._scaler.update()
        self.steps += 1
        return loss.detach()


@dataclass(frozen=True)
class Check:
    """The state of training at one validation."""

    step: int
    epoch: float
    seconds: float
    loss: float
    scores: dict[str, float]


def best_check(checks: Sequence[Check]) -> Check:
    """Of equals, the later, which has trained longer."""
    return max(reversed(checks), key=lambda check: check.scores["score"])


def fit(
    trainer: Trainer,
    budget: Budget,
    report: Callable[[float], None],
    on_check: Callable[[list[Check], nn.Module], None],
) -> list[Check]:
    """Train, validating averaged weights now and then, and leave the net with the best of them."""
    average = WeightAverage(trainer.net)
    checks: list[Check] = []
    best: dict[str, Tensor] = {}
    losses, due = [], 1 / _CHECKS
    for spent, loss in trainer.run(budget):
        losses.append(loss)
        average.update(trainer.steps)
        report(spent)
        if spent < 1 and (spent < due or len(losses) < _MIN_STEPS_PER_CHECK):
            continue
        mean_loss = torch.stack(losses).mean()
        if not mean_loss.isfinite():
            raise RsnasError(f"training diverged by step {trainer.steps}; lower --learning-rate")
        started = time.monotonic()
        net = average.net(trainer.recent_images())
        scores = trainer.task.validate(net)
        epoch = trainer.steps / trainer.task.steps_per_epoch
        checks.append(Check(trainer.steps, epoch, budget.elapsed(), mean_loss.item(), scores))
        if best_check(checks) is checks[-1]:
            best = copy.deepcopy(net.state_dict())
        on_check(checks, net)
        cost = (time.monotonic() - started) / budget.seconds if budget.seconds else 0
        losses, due = [], spent + max(1 / _CHECKS, cost / _MAX_CHECKING_SHARE)
    trainer.net.load_state_dict(best)
    return checks
