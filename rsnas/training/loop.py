"""The one training loop."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import count

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rsnas.errors import RsnasError
from rsnas.nets.base import Net, wide_depthwise_layers
from rsnas.parallel import map_ahead
from rsnas.training import ranks
from rsnas.training.budget import Budget
from rsnas.training.devices import fast_precision
from rsnas.training.optimiser import follow_schedule, make_optimisers
from rsnas.training.resuming import State
from rsnas.training.task import Batch, Task

_LOADER_THREADS = 4
_STATISTICS_BATCHES = 16


@dataclass
class Leg:
    """One run through the schedule, which lasts for either seconds or steps."""

    seconds: float | None = None
    steps: float | None = None
    first_step: int = 0
    spent: float = 0.0


class Trainer:
    """A net with its optimisers. Each step depends only on the stored state and the seed."""

    def __init__(self, net: Net, task: Task, device: torch.device, seed: int) -> None:
        self.net: Net = net.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.task, self.device, self.seed = task, device, seed
        self.steps, self.leg = 0, Leg()
        # Added to the task's loss. Each takes the images and the net's outputs.
        self.extra_losses: list[Callable[[Tensor, Tensor], Tensor]] = []
        self._precision = fast_precision(device, net)
        self.optimisers = make_optimisers(self.scheduled_part(), task.recipe, self._precision)
        if device.type == "cpu" and task.recipe.backbone_rate < 1:
            # Their gradients would take half of a pretrained ConvNeXt's step.
            for layer in wide_depthwise_layers(net):
                layer.requires_grad_(False)
        self._parallel = ranks.in_parallel(net)
        self._scaler = torch.amp.GradScaler(device.type, enabled=self._precision == torch.float16)

    @property
    def steps_per_epoch(self) -> float:
        return max(self.task.batches_per_epoch / ranks.count(), 1)

    def scheduled_part(self) -> nn.Module:
        """What the recipe's optimisers train."""
        return self.net

    def begin(self, budget: Budget) -> None:
        steps = budget.epochs and budget.epochs * self.steps_per_epoch
        self.leg = Leg(ranks.from_leader(lambda: budget.seconds), steps, self.steps)

    def run(self) -> Iterator[Tensor]:
        """Train to the end of the leg, yielding each step's loss."""
        leg, batches, clock = self.leg, self._batches(), ranks.from_leader(time.monotonic)
        while leg.spent < 1:
            self._prepare_step()
            try:
                loss = self.step(next(batches))
            except torch.OutOfMemoryError as error:
                raise RsnasError(
                    "the GPU's memory is full; lower --batch-size or --crop-size"
                ) from error
            self.steps += 1
            if leg.steps:
                leg.spent = min((self.steps - leg.first_step) / leg.steps, 1)
            else:
                before, clock = clock, ranks.from_leader(time.monotonic)
                leg.spent = min(leg.spent + (clock - before) / max(leg.seconds or 0, 1e-3), 1)
            yield loss

    def step(self, batch: Batch) -> Tensor:
        return self.learn(batch, self.optimisers)

    def learn(self, batch: Batch, optimisers: Sequence[Optimizer]) -> Tensor:
        images, targets = (tensor.to(self.device) for tensor in batch)
        is_mixed = self._precision != torch.float32
        with torch.autocast(self.device.type, self._precision, enabled=is_mixed):
            outputs = self._parallel(images)
        outputs = outputs.to(torch.float32, memory_format=torch.contiguous_format)
        loss = self.task.loss(outputs, targets)
        self._scaler.scale(sum((f(images, outputs) for f in self.extra_losses), loss)).backward()
        if limit := self.task.recipe.max_gradient_norm:
            for optimiser in optimisers:
                self._scaler.unscale_(optimiser)
            nn.utils.clip_grad_norm_(self.scheduled_part().parameters(), limit)
        for optimiser in optimisers:
            self._scaler.step(optimiser)
        self._scaler.update()
        for optimiser in self.all_optimisers():
            optimiser.zero_grad()
        return loss.detach()

    def all_optimisers(self) -> list[Optimizer]:
        return self.optimisers

    def batch_number(self, step: int) -> int:
        return step * ranks.count() + ranks.own()

    def recent_images(self) -> Iterator[Tensor]:
        for step in range(self.steps)[-_STATISTICS_BATCHES:]:
            yield self.task.batch(self.seed, self.batch_number(step))[0].to(self.device)

    def state(self) -> State:
        return {
            "net": self.net.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in self.all_optimisers()],
            "scaler": self._scaler.state_dict(),
            "steps": self.steps,
            "leg": asdict(self.leg),
        }

    def restore(self, state: State) -> None:
        self.net.load_state_dict(state["net"])
        for optimiser, stored in zip(self.all_optimisers(), state["optimisers"], strict=True):
            optimiser.load_state_dict(stored)
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
        self.steps, self.leg = state["steps"], Leg(**state["leg"])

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
        self.net.advance(self.leg.spent)
        worn = self.task.wear_after(self.steps / self.steps_per_epoch)
        for optimiser in self.optimisers:
            follow_schedule(optimiser, self.task.recipe, self.leg.spent, worn)
