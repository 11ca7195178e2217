"""The stages of the default search, and the trainer that prunes a net during one.

A stage is one pass through the learning-rate schedule. It prunes in rounds while the rate is high,
and recovers as the rate falls. What is pruned is taken out at once, so the steps get cheaper.
"""

import copy
import logging
import math
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rsnas.nets.base import Net, count_parameters, probe_image, weighted_layers
from rsnas.nets.cell_nets import CellNet
from rsnas.nets.registry import build_for
from rsnas.nets.spec import Architecture
from rsnas.search.branches import pruned_architecture
from rsnas.search.candidates import (
    LATENCY_MARGIN,
    Candidate,
    Constraints,
    Round,
    architecture_state,
    stored_architecture,
)
from rsnas.search.gates import Gates
from rsnas.search.reconstruction import reconstruct_inputs, sample_inputs
from rsnas.search.resources import ResourceModel
from rsnas.training import distributed
from rsnas.training.device import autocast
from rsnas.training.tasks import Task
from rsnas.training.trainer import State, Trainer

# A stage divides the cost by this at most, unless that would take more than so many stages.
_STAGE_RATIO = 2
_MAX_STAGES_TO_TARGET = 4
# A shorter stage on the way would go mostly on validating and timing a net that has not recovered.
_MIN_STAGE_STEPS = 50
# The parts of the budget: for all the stages on the way to the constraints, for the stage that
# meets them, and for each that goes on beyond them.
_APPROACH_SHARE = 0.25
_TARGET_SHARE = 0.5
_BEYOND_SHARE = 0.1
# A stage prunes in so many rounds, over this fraction of its schedule.
_ROUNDS = 8
_PRUNING_END = 0.4
_ALMOST_DONE = 0.999
_RECONSTRUCTION_BATCHES = 2

_log = logging.getLogger(__name__)


class Stage(NamedTuple):
    """A stage of the search.

    Attributes:
        share: Its part of the budget, relative to those of the other stages.
        parameters: The number of parameters to prune to.
        latency: The latency to prune to.
    """

    share: float
    parameters: float = math.inf
    latency: float = math.inf


# The first stage only fine-tunes the parent.
PARENT_STAGE = Stage(share=0.15)


def plan_stages(parent: Candidate, constraints: Constraints, parent_steps: int) -> list[Stage]:
    """Return the stages after the first: down to the constraints by equal ratios, and beyond.

    The steps that the first stage took tell how many stages on the way the budget affords.
    """
    start = _costs(parent)
    target = np.array([constraints.parameters, LATENCY_MARGIN * constraints.latency])
    halvings = math.ceil(math.log(max(start / target), _STAGE_RATIO))
    affordable = int(parent_steps * _APPROACH_SHARE / PARENT_STAGE.share / _MIN_STAGE_STEPS)
    count = min(halvings, 1 + affordable, _MAX_STAGES_TO_TARGET)
    approach = [
        Stage(_APPROACH_SHARE / (count - 1), *_on_the_way(start, target, number / count).tolist())
        for number in range(1, count)
    ]
    # A parent that fits gets a second smaller net, so that there is still a front to choose from.
    reached = np.where(np.isfinite(target), np.minimum(start, target), np.inf)
    beyond = [
        Stage(_BEYOND_SHARE, *(reached / _STAGE_RATIO**number).tolist())
        for number in ((1,) if count > 0 else (1, 2))
    ]
    target_share = _TARGET_SHARE if approach else _TARGET_SHARE + _APPROACH_SHARE
    return [*approach, Stage(target_share, *target.tolist()), *beyond]


class PruningTrainer(Trainer):
    """A trainer that prunes its net in the first part of a schedule.

    Attributes:
        architecture: That of the net as it is now.
        resources: The model of size and latency. Only that of rank 0 is used.
        measured: The costs of the net when it was last timed.
        rounds: The rounds that have pruned something.
    """

    measured: Candidate

    def __init__(
        self, net: Net, architecture: Architecture, task: Task, *, device: torch.device, seed: int
    ) -> None:
        super().__init__(net, task, device, seed)
        self.architecture = architecture
        self.resources = ResourceModel(task.card, "fp32")
        self.rounds: list[Round] = []
        self._start: list[float] = []  # the parameters and the latency when the stage began
        self._limits: list[float] = []
        self._round = 0
        self._gates: Gates | None = None

    @property
    def is_pruning(self) -> bool:
        """Whether the stage has more to prune."""
        return self._gates is not None

    def prune_to(self, stage: Stage) -> None:
        """Prune the net to a stage's limits during the next schedule. It must have been timed."""
        self._start = _costs(self.measured).tolist()
        self._limits = [stage.parameters, stage.latency]
        self._round = 0
        if not self._is_within_limits():
            self._watch()

    def time_net(self) -> None:
        """Time the net as it is now."""
        self.measured = distributed.broadcast_from_rank0(
            lambda: self.resources.measure(copy.deepcopy(self.net).cpu(), self.architecture)
        )

    def run(self) -> Iterator[Tensor]:
        """Train and prune to the end of the schedule, and yield each step's loss."""
        for loss in super().run():
            if self._gates:
                self._gates.end_step()
                due = min(int(self.schedule.progress / _PRUNING_END * _ROUNDS), _ROUNDS)
                if due > self._round or due == _ROUNDS:
                    self._round = due
                    self._end_round(self._gates)
            if self._gates:
                # However short the budget is, the stage goes on until it has met its limits.
                self.schedule.progress = min(self.schedule.progress, _ALMOST_DONE)
            yield loss

    def state(self) -> State:
        """Return all that is needed to resume."""
        return super().state() | {
            "architecture": architecture_state(self.architecture),
            "resources": (self.resources.precision, self.resources.timings),
            "measured": self.measured.to_state(),
            "rounds": list(map(asdict, self.rounds)),
            "stage": (self._start, self._limits, self._round),
            "fisher": self._gates.fisher if self._gates else None,
        }

    def restore(self, state: State) -> None:
        """Continue from what `state` returned."""
        self.architecture = stored_architecture(state["architecture"])
        self.net = build_for(self.architecture, self.task.card)
        if isinstance(self.net, CellNet):
            self.net.drop_path = self.task.recipe.drop_path
        self.restart_optimizers()
        super().restore(state)
        self.resources = ResourceModel(self.task.card, *state["resources"])
        self.measured = Candidate.from_state(state["measured"])
        self.rounds = [Round(**fields) for fields in state["rounds"]]
        self._start, self._limits, self._round = state["stage"]
        if state["fisher"] is not None:
            self._watch().fisher.copy_(state["fisher"])

    def _watch(self) -> Gates:
        card = self.task.card
        self._gates = Gates(self.net, probe_image(self.net, len(card.mean), card.input_size))
        return self._gates

    def _is_within_limits(self) -> bool:
        return bool((_costs(self.measured) <= self._limits).all())

    def _end_round(self, gates: Gates) -> None:
        """Prune to this round's limits. After the last, go on until a timing confirms them."""
        limits = _on_the_way(np.array(self._start), np.array(self._limits), self._round / _ROUNDS)
        cut = distributed.broadcast_from_rank0(lambda: gates.choose(self.resources, limits))
        with autocast(self.device, self.dtype):
            removed = gates.graph.in_layers(cut.channels, is_output=False)
            samples = sample_inputs(self.net, removed, self._shared_images())
        for layer, rows in samples.items():
            reconstruct_inputs(layer, removed[layer], rows)
        gates.close(cut)
        self._gates = None
        if not cut.is_empty:
            card = self.task.card
            self.architecture = pruned_architecture(self.net, self.architecture, card.task)
            self.restart_optimizers()
            self._note_round(self._watch(), cut.coefficient)
            return
        if self._round == _ROUNDS:
            if self.measured.architecture == self.architecture:  # nothing more can be removed
                return
            self.time_net()
            if self._is_within_limits():
                return
        self._watch()

    def _shared_images(self) -> Iterator[Tensor]:
        """Yield a few batches of images, which are the same on every rank."""
        for number in range(self.steps, self.steps + _RECONSTRUCTION_BATCHES):
            yield self.task.batch(self.seed, number)[0].to(self.device)

    def _note_round(self, gates: Gates, coefficient: float) -> None:
        _, macs, _ = gates.graph.costs(gates.graph.widths).tolist()
        live = len(weighted_layers(self.net))
        self.rounds.append(Round(self.steps, live, macs / gates.graph.pixels, coefficient))
        parameters = count_parameters(self.net)
        _log.debug("step %d: pruned to %d layers and %d parameters", self.steps, live, parameters)


def _costs(candidate: Candidate) -> NDArray[Any]:
    return np.array([candidate.parameters, candidate.latency])


def _on_the_way(start: NDArray[Any], limits: NDArray[Any], fraction: float) -> NDArray[Any]:
    """Interpolate geometrically from costs to their limits. A limit that is met stays as it is."""
    return limits * np.maximum(start / limits, 1) ** (1 - fraction)
