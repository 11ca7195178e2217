"""The one training loop, which `rsnas train` and every stage of `rsnas search` use.

`Trainer.run` only takes optimizer steps. `Trainer.fit` adds an EMA of the weights, validates it
at intervals, and keeps the best.
"""

import copy
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rsnas.errors import RsnasError
from rsnas.nets.base import Net, wide_depthwise_layers
from rsnas.training import distributed
from rsnas.training.budget import Budget
from rsnas.training.device import autocast, autocast_dtype
from rsnas.training.optim import ModelEma, apply_schedule, make_optimizers
from rsnas.training.tasks import Batch, Task
from rsnas.utils.threads import map_ahead

# Tensors and plain data, as resume.pt stores them. Their keys cannot change.
State = dict[str, Any]

_LOADER_THREADS = 4
# The number of batches from which BatchNorm statistics are recomputed.
_BN_BATCHES = 16
_MIN_SCHEDULE_SECONDS = 1e-3

# The fraction of the training between two validations, unless they are slow.
_EVAL_INTERVAL = 1 / 20
# With fewer steps before it, the first validation could use up a short budget.
_MIN_STEPS_PER_EVAL = 50
_MAX_EVAL_TIME_FRACTION = 0.05
# The last validation and the choice of thresholds take about as long as this many validations.
# That time is taken off the schedule, which keeps at least a fraction of its length.
_FINAL_EVALS = 4
_MIN_KEPT_SCHEDULE_FRACTION = 0.8

_log = logging.getLogger(__name__)


@dataclass
class ScheduleState:
    """The length of one pass through the learning-rate schedule, and the position in it.

    Attributes:
        seconds: The length by the wall clock; None if it is in steps.
        steps: The length in steps; None if it is in seconds.
        first_step: The trainer's step count when the schedule began.
        progress: The fraction that is done.
    """

    seconds: float | None = None
    steps: float | None = None
    first_step: int = 0
    progress: float = 0.0

    def to_state(self) -> State:
        """Return the stored form."""
        return {
            "seconds": self.seconds,
            "steps": self.steps,
            "first_step": self.first_step,
            "spent": self.progress,
        }

    @classmethod
    def from_state(cls, state: State) -> Self:
        """Rebuild a stored schedule."""
        return cls(state["seconds"], state["steps"], state["first_step"], progress=state["spent"])


@dataclass(frozen=True)
class EvalResult:
    """One validation of the EMA weights.

    Attributes:
        step: The number of steps so far.
        epoch: The number of epochs so far.
        seconds: The wall-clock time so far.
        loss: The mean training loss since the previous validation.
        scores: The validation metrics. Checkpoints are chosen by the one named `score`.
        pruning_done: False while the net is still being pruned.
    """

    step: int
    epoch: float
    seconds: float
    loss: float
    scores: dict[str, float]
    pruning_done: bool

    def to_state(self) -> State:
        """Return the stored form."""
        state = vars(self).copy()
        state["is_settled"] = state.pop("pruning_done")
        return state

    @classmethod
    def from_state(cls, state: State) -> Self:
        """Rebuild a stored result."""
        fields = state.copy()
        fields["pruning_done"] = fields.pop("is_settled")
        return cls(**fields)


def best_result(results: Sequence[EvalResult]) -> EvalResult:
    """Return the best validation after pruning ended, if any was. Of equals, it is the later."""
    return max(reversed(results), key=lambda result: (result.pruning_done, result.scores["score"]))


class FitState:
    """What `Trainer.fit` keeps besides the net and its optimizers.

    Attributes:
        ema: The moving average of the weights.
        history: Every validation so far.
        best_weights: The EMA net's `state_dict` at the best of them.
        loss_sum: The sum of the training losses since the last of them.
        next_eval: The progress at which the next is due.
    """

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer
        self.ema = ModelEma(trainer.net)
        self.history: list[EvalResult] = []
        self.best_weights: dict[str, Tensor] = {}
        self.loss_sum = torch.zeros((), device=trainer.device)
        self.next_eval = _EVAL_INTERVAL

    @property
    def best(self) -> EvalResult:
        """The validation of `best_weights`."""
        return best_result(self.history)

    def add(self, result: EvalResult) -> None:
        """Record a validation of the EMA weights, and copy them if it is the best."""
        self.history.append(result)
        if self.best is result:
            self.best_weights = copy.deepcopy(self.ema.net.state_dict())
        self.loss_sum.zero_()

    def state(self) -> State:
        """Return all that is needed to resume, the trainer's state included."""
        return {
            "trainer": self._trainer.state(),
            "average": self.ema.net.state_dict(),
            "checks": [result.to_state() for result in self.history],
            "best": self.best_weights,
            "loss": self.loss_sum,
            "due": self.next_eval,
        }

    def restore(self, state: State) -> None:
        """Continue from what `state` returned. This restores the trainer too."""
        self._trainer.restore(state["trainer"])
        self.ema.net.load_state_dict(state["average"])
        self.history = [EvalResult.from_state(stored) for stored in state["checks"]]
        self.best_weights = state["best"]
        self.loss_sum.copy_(state["loss"])
        self.next_eval = state["due"]


class Trainer:
    """Trains a net on a task. Each step depends only on the stored state and the seed.

    Attributes:
        net: The net, on `device` and with channels last.
        task: The data, loss and recipe.
        device: The device of this process.
        seed: The seed of the batches, of dropout and of a supernet's sampling.
        dtype: The type of the mixed-precision forward pass.
        optimizers: The recipe's optimizers.
        steps: The number of steps so far, over all schedules.
        schedule: The current schedule.
        freezes_bn: Whether the net trains in evaluation mode, so that BatchNorm keeps the
            statistics that it came with.
        extra_losses: Terms to add to the task's loss. Each takes the images and the logits.
    """

    def __init__(self, net: Net, task: Task, device: torch.device, seed: int) -> None:
        self.net = net
        self.task = task
        self.device = device
        self.seed = seed
        self.dtype = autocast_dtype(device, net)
        self.steps = 0
        self.schedule = ScheduleState()
        self.freezes_bn = False
        self.extra_losses: list[Callable[[Tensor, Tensor], Tensor]] = []
        self._scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        self.restart_optimizers()

    def restart_optimizers(self) -> None:
        """Make new optimizers. Pruning calls this too, once it has replaced the net's weights."""
        self.net.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        for layer in wide_depthwise_layers(self.net):
            layer.requires_grad_()  # an earlier start may have frozen it
        self.optimizers = make_optimizers(self.trainable_module(), self.task.recipe, self.dtype)
        has_pretrained_backbone = self.task.recipe.backbone_lr_scale < 1
        if self.device.type == "cpu" and has_pretrained_backbone:
            # The gradients of these layers would take half of a pretrained ConvNeXt's step.
            for layer in wide_depthwise_layers(self.net):
                layer.requires_grad_(requires_grad=False)
        self._parallel_net = distributed.data_parallel(self.net)

    @property
    def steps_per_epoch(self) -> float:
        """The number of steps in which all the ranks together cover the training data once."""
        return max(self.task.batches_per_epoch / distributed.get_world_size(), 1)

    def begin(self, budget: Budget) -> None:
        """Start a new schedule that lasts for the budget."""
        self.schedule = ScheduleState(
            seconds=distributed.broadcast_from_rank0(lambda: budget.seconds),
            steps=None if budget.epochs is None else budget.epochs * self.steps_per_epoch,
            first_step=self.steps,
        )

    def fit(self, state: FitState, elapsed: float) -> Iterator[EvalResult | None]:
        """Train to the end of the schedule, and validate at intervals and after the last step.

        Args:
            state: Gathers the validations and the best weights.
            elapsed: The seconds that the run has already taken.

        Yields:
            After each step, its validation, or None if it had none.
        """
        started = time.monotonic() - elapsed
        for loss in self.run():
            # In fp16 a step may overflow, and is then skipped.
            state.loss_sum += loss.nan_to_num(nan=0, posinf=0)
            state.ema.update(self.steps)
            steps = self.steps - (state.history[-1].step if state.history else 0)
            progress = self.schedule.progress
            if progress >= 1 or (progress >= state.next_eval and steps >= _MIN_STEPS_PER_EVAL):
                yield self._evaluate(state, loss=state.loss_sum.item() / steps, started=started)
            else:
                yield None

    def run(self) -> Iterator[Tensor]:
        """Train to the end of the schedule, and yield each step's loss."""
        schedule = self.schedule
        batches = self._batches()
        clock = distributed.broadcast_from_rank0(time.monotonic)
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
                progress = (self.steps - schedule.first_step) / schedule.steps
            else:
                now = distributed.broadcast_from_rank0(time.monotonic)
                length = max(schedule.seconds or 0, _MIN_SCHEDULE_SECONDS)
                progress = schedule.progress + (now - clock) / length
                clock = now
            schedule.progress = min(progress, 1)
            yield loss

    def step(self, batch: Batch) -> Tensor:
        """Take one training step, and return the task's loss. A subclass may do more."""
        return self.optimize(batch, self.optimizers)

    def optimize(self, batch: Batch, optimizers: Sequence[Optimizer]) -> Tensor:
        """Run a forward and a backward pass, step these optimizers, and return the task's loss."""
        images, targets = (tensor.to(self.device) for tensor in batch)
        with autocast(self.device, self.dtype):
            logits = self._parallel_net(images)
        logits = logits.to(torch.float32, memory_format=torch.contiguous_format)
        loss = self.task.loss(logits, targets)
        total_loss = sum((extra(images, logits) for extra in self.extra_losses), start=loss)
        self._scaler.scale(total_loss).backward()
        if max_norm := self.task.recipe.max_gradient_norm:
            for optimizer in optimizers:
                self._scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(self.trainable_module().parameters(), max_norm)
        for optimizer in optimizers:
            self._scaler.step(optimizer)
        self._scaler.update()
        for optimizer in self.all_optimizers():
            optimizer.zero_grad()
        return loss.detach()

    def trainable_module(self) -> nn.Module:
        """Return the part of the net that the recipe's optimizers train."""
        return self.net

    def all_optimizers(self) -> list[Optimizer]:
        """Return the recipe's optimizers, and any that a subclass adds."""
        return self.optimizers

    def batch_number(self, step: int) -> int:
        """Return the number of the batch that this rank trains on at a step."""
        return step * distributed.get_world_size() + distributed.get_rank()

    def recent_images(self) -> Iterator[Tensor]:
        """Yield the images of the last few steps, to recompute BatchNorm statistics from."""
        for step in range(self.steps)[-_BN_BATCHES:]:
            images, _ = self._batch(step)
            yield images.to(self.device)

    def state(self) -> State:
        """Return all that is needed to resume."""
        return {
            "net": self.net.state_dict(),
            "optimisers": [optimizer.state_dict() for optimizer in self.all_optimizers()],
            "scaler": self._scaler.state_dict(),
            "steps": self.steps,
            "leg": self.schedule.to_state(),
        }

    def restore(self, state: State) -> None:
        """Continue from what `state` returned."""
        self.net.load_state_dict(state["net"])
        for optimizer, stored in zip(self.all_optimizers(), state["optimisers"], strict=True):
            optimizer.load_state_dict(stored)
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
        self.steps = state["steps"]
        self.schedule = ScheduleState.from_state(state["leg"])

    def _batch(self, step: int) -> Batch:
        return self.task.batch(self.seed, self.batch_number(step))

    def _batches(self) -> Iterator[Batch]:
        if self.device.type == "cpu":
            # A loader thread would only take a core from the net.
            return map(self._batch, count(self.steps))
        return map_ahead(self._batch, count(self.steps), _LOADER_THREADS)

    def _prepare_step(self) -> None:
        # Every step is seeded, and alike on all ranks. So they sample the same operations of a
        # supernet, and a resumed run needs no stored generator.
        seed = hash((self.seed, self.steps)) % 2**32
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        if self.freezes_bn:
            self.net.eval()
        elif not self.net.training:
            self.net.train()
        progress = self.schedule.progress
        self.net.set_progress(progress)
        strength = self.task.reg_strength(self.steps / self.steps_per_epoch)
        for optimizer in self.optimizers:
            apply_schedule(optimizer, self.task.recipe, progress=progress, reg_strength=strength)

    def _evaluate(self, state: FitState, *, loss: float, started: float) -> EvalResult:
        """Validate the EMA weights on rank 0, record the result, and schedule the next."""
        if not all(weights.isfinite().all() for weights in self.net.parameters()):
            raise RsnasError(f"training diverged by step {self.steps}; lower --learning-rate")

        def timed_validation() -> tuple[dict[str, float], float]:
            before = time.monotonic()
            ema = state.ema
            net = ema.net if self.freezes_bn else ema.for_validation(self.recent_images())
            scores = self.task.validate(net)
            summary = ", ".join(f"{name} {value:.4f}" for name, value in scores.items())
            _log.info("step %d: training loss %.4f; validation %s", self.steps, loss, summary)
            return scores, time.monotonic() - before

        self.net.set_progress(self.schedule.progress)
        scores, eval_seconds = distributed.broadcast_from_rank0(timed_validation)
        result = EvalResult(
            step=self.steps,
            epoch=self.steps / self.steps_per_epoch,
            seconds=time.monotonic() - started,
            loss=loss,
            scores=scores,
            pruning_done=self.schedule.progress > self.net.pruning_end,
        )
        state.add(result)
        self._schedule_next_eval(state, eval_seconds)
        return result

    def _schedule_next_eval(self, state: FitState, eval_seconds: float) -> None:
        """Space slow validations out, and after the first, reserve time for the final ones."""
        schedule = self.schedule
        interval = _EVAL_INTERVAL
        if schedule.seconds:
            interval = max(interval, eval_seconds / schedule.seconds / _MAX_EVAL_TIME_FRACTION)
            if len(state.history) == 1:
                shortened = schedule.seconds - _FINAL_EVALS * eval_seconds
                schedule.seconds = max(shortened, _MIN_KEPT_SCHEDULE_FRACTION * schedule.seconds)
        state.next_eval = schedule.progress + interval
