"""How long to train: by the clock, or by a reproducible number of epochs.

The one training loop.

A whole training: validate averaged weights now and then, and keep the best.
"""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rsnas.errors import RsnasError
from rsnas.nets.base import Net, wide_depthwise_layers
from rsnas.training import distributed
from rsnas.training.device import fast_precision
from rsnas.training.optim import WeightAverage, follow_schedule, make_optimisers
from rsnas.training.tasks import Batch, Task
from rsnas.utils.threads import map_ahead

DEFAULT_SECONDS = 600.0

State = dict[str, Any]


@dataclass(frozen=True)
class Budget:
    seconds: float | None = None
    epochs: float | None = None
    started: float = field(default_factory=time.monotonic)

    @classmethod
    def since(cls, started: float, seconds: float | None, epochs: float | None) -> "Budget":
        return cls(None if epochs else seconds or DEFAULT_SECONDS, epochs, started)

    def after(self, seconds: float) -> "Budget":
        """The same budget, of which an earlier process has used some."""
        return replace(self, started=self.started - seconds)

    def elapsed(self) -> float:
        return time.monotonic() - self.started

    def share_of_rest(self, share: float, spent: float = 0) -> "Budget":
        """A budget that starts now, for a share of what is left.

        The clock knows what is left. For epochs, `spent` gives the fraction already handed out.
        """
        if self.epochs is not None:
            return Budget(epochs=self.epochs * (1 - spent) * share)
        return Budget(seconds=max((self.seconds or 0) - self.elapsed(), 0) * share)

    def with_half_left(self) -> "Budget":
        """The same budget, extended if need be, so that slow loading cannot starve the training."""
        if self.seconds is None:
            return self
        return replace(self, seconds=max(self.seconds, self.elapsed() + self.seconds / 2))

    def less(self, seconds: float) -> "Budget":
        """The same budget with some time kept back, but never more than a fifth of the rest."""
        if self.seconds is None:
            return self
        rest = max(self.seconds - self.elapsed(), 0)
        return replace(self, seconds=self.seconds - min(seconds, rest / 5))


_LOADER_THREADS = 4
_STATISTICS_BATCHES = 16


@dataclass
class ScheduleState:
    """One run through the schedule, which lasts for either seconds or steps."""

    seconds: float | None = None
    steps: float | None = None
    first_step: int = 0
    progress: float = 0.0


class Trainer:
    """A net with its optimisers. Each step depends only on the stored state and the seed."""

    def __init__(self, net: Net, task: Task, device: torch.device, seed: int) -> None:
        self.net: Net = net.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.task, self.device, self.seed = task, device, seed
        self.steps, self.schedule = 0, ScheduleState()
        # Added to the task's loss. Each takes the images and the net's outputs.
        self.extra_losses: list[Callable[[Tensor, Tensor], Tensor]] = []
        self._precision = fast_precision(device, net)
        self.optimizers = make_optimisers(self.trainable_module(), task.recipe, self._precision)
        if device.type == "cpu" and task.recipe.backbone_rate < 1:
            # Their gradients would take half of a pretrained ConvNeXt's step.
            for layer in wide_depthwise_layers(net):
                layer.requires_grad_(False)
        self._parallel = distributed.in_parallel(net)
        self._scaler = torch.amp.GradScaler(device.type, enabled=self._precision == torch.float16)

    @property
    def steps_per_epoch(self) -> float:
        return max(self.task.batches_per_epoch / distributed.get_world_size(), 1)

    def trainable_module(self) -> nn.Module:
        """What the recipe's optimisers train."""
        return self.net

    def begin(self, budget: Budget) -> None:
        steps = budget.epochs and budget.epochs * self.steps_per_epoch
        self.schedule = ScheduleState(
            distributed.broadcast_from_rank0(lambda: budget.seconds), steps, self.steps
        )

    def run(self) -> Iterator[Tensor]:
        """Train to the end of the leg, yielding each step's loss."""
        schedule, batches, clock = (
            self.schedule,
            self._batches(),
            distributed.broadcast_from_rank0(time.monotonic),
        )
        while schedule.progress < 1:
            self._prepare_step()
            try:
                loss = self.step(next(batches))
            except torch.OutOfMemoryError as error:
                raise RsnasError(
                    "the GPU's memory is full; lower --batch-size or --crop-size"
                ) from error
            self.steps += 1
            if schedule.steps:
                schedule.progress = min((self.steps - schedule.first_step) / schedule.steps, 1)
            else:
                before, clock = clock, distributed.broadcast_from_rank0(time.monotonic)
                schedule.progress = min(
                    schedule.progress + (clock - before) / max(schedule.seconds or 0, 1e-3), 1
                )
            yield loss

    def step(self, batch: Batch) -> Tensor:
        return self.optimize(batch, self.optimizers)

    def optimize(self, batch: Batch, optimizers: Sequence[Optimizer]) -> Tensor:
        images, targets = (tensor.to(self.device) for tensor in batch)
        is_mixed = self._precision != torch.float32
        with torch.autocast(self.device.type, self._precision, enabled=is_mixed):
            outputs = self._parallel(images)
        outputs = outputs.to(torch.float32, memory_format=torch.contiguous_format)
        loss = self.task.loss(outputs, targets)
        self._scaler.scale(sum((f(images, outputs) for f in self.extra_losses), loss)).backward()
        if limit := self.task.recipe.max_gradient_norm:
            for optimiser in optimizers:
                self._scaler.unscale_(optimiser)
            nn.utils.clip_grad_norm_(self.trainable_module().parameters(), limit)
        for optimiser in optimizers:
            self._scaler.step(optimiser)
        self._scaler.update()
        for optimiser in self.all_optimizers():
            optimiser.zero_grad()
        return loss.detach()

    def all_optimizers(self) -> list[Optimizer]:
        return self.optimizers

    def batch_number(self, step: int) -> int:
        return step * distributed.get_world_size() + distributed.get_rank()

    def recent_images(self) -> Iterator[Tensor]:
        for step in range(self.steps)[-_STATISTICS_BATCHES:]:
            yield self.task.batch(self.seed, self.batch_number(step))[0].to(self.device)

    def state(self) -> State:
        return {
            "net": self.net.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in self.all_optimizers()],
            "scaler": self._scaler.state_dict(),
            "steps": self.steps,
            "leg": {
                "seconds": self.schedule.seconds,
                "steps": self.schedule.steps,
                "first_step": self.schedule.first_step,
                "spent": self.schedule.progress,
            },
        }

    def restore(self, state: State) -> None:
        self.net.load_state_dict(state["net"])
        for optimiser, stored in zip(self.all_optimizers(), state["optimisers"], strict=True):
            optimiser.load_state_dict(stored)
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
        self.steps = state["steps"]
        stored = dict(state["leg"])
        self.schedule = ScheduleState(progress=stored.pop("spent"), **stored)

    def _batches(self) -> Iterator[Batch]:
        def draw(step: int) -> Batch:
            return self.task.batch(self.seed, self.batch_number(step))

        if self.device.type == "cpu":  # a loader thread would only take a core from the net
            return map(draw, count(self.steps))
        return map_ahead(draw, count(self.steps), _LOADER_THREADS)

    def _prepare_step(self) -> None:
        # Seeded afresh and alike on all ranks: they draw the same operations, and a resumed run
        # needs no stored generator.
        seed = hash((self.seed, self.steps)) % 2**32
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        if not self.net.training:
            self.net.train()
        self.net.set_progress(self.schedule.progress)
        worn = self.task.wear_after(self.steps / self.steps_per_epoch)
        for optimiser in self.optimizers:
            follow_schedule(optimiser, self.task.recipe, self.schedule.progress, worn)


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
            spent = trainer.schedule.progress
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
        trainer, schedule = self._trainer, self._trainer.schedule
        if not all(weights.isfinite().all() for weights in trainer.net.parameters()):
            raise RsnasError(f"training diverged by step {trainer.steps}; lower --learning-rate")

        def validate() -> tuple[dict[str, float], float]:
            before = time.monotonic()
            scores = trainer.task.validate(self._average.ready(trainer.recent_images()))
            return scores, time.monotonic() - before

        is_settled = schedule.progress > trainer.net.pruning_end
        trainer.net.set_progress(schedule.progress)
        scores, cost = distributed.broadcast_from_rank0(validate)
        epoch, seconds = trainer.steps / trainer.steps_per_epoch, time.monotonic() - started
        self.checks.append(Check(trainer.steps, epoch, seconds, loss, scores, is_settled))
        if best_check(self.checks) is self.checks[-1]:
            self._best = copy.deepcopy(self.averaged.state_dict())
        apart = 1 / _CHECKS
        if schedule.seconds:
            apart = max(apart, cost / schedule.seconds / _MAX_CHECKING_SHARE)
            if len(self.checks) == 1:  # the last check and the final scores take time too
                schedule.seconds = max(schedule.seconds - 4 * cost, 0.8 * schedule.seconds)
        self._due = schedule.progress + apart
        self._loss.zero_()
