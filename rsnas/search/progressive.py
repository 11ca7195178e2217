"""The default search: fine-tune a parent, and prune it in stages to the constraints and beyond.

Every stage ends in a candidate with weights, so one search gives the whole Pareto set. While a net
is being pruned it also learns from the parent, by knowledge distillation.
"""

import copy
import logging
import math
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch.optim.swa_utils import update_bn

from rsnas.card import Precision
from rsnas.config.commands.export import ExportConfig
from rsnas.config.commands.search import SearchConfig
from rsnas.errors import RsnasError
from rsnas.export.onnx import export_checkpoint
from rsnas.nets.base import Net, count_parameters
from rsnas.nets.genotype import Genotype
from rsnas.records import Notes, silent
from rsnas.search.candidates import Candidate, Constraints, Round, measure
from rsnas.search.resources import ResourceModel, require_prunable, smallest_net
from rsnas.search.stages import PARENT_STAGE, PruningTrainer, Stage, plan_stages
from rsnas.training import distributed
from rsnas.training.budget import Budget
from rsnas.training.checkpoint import Checkpoint, pick_check_tiles
from rsnas.training.device import autocast
from rsnas.training.distillation import Teacher
from rsnas.training.tasks import Segmentation, Task
from rsnas.training.trainer import State, Trainer

_DEFAULT_MAX_PARAMETERS = 250_000  # for a net of cells
_DEFAULT_SIZE_FRACTION = 0.25  # of any other parent
# The time that is kept back for tuning the winner and writing the results.
_CLOSING_SECONDS = 4
# Calibrating a candidate takes about 40 steps' time. So unless the parent's stage had so many
# steps, only the winner is calibrated.
_MIN_STEPS_TO_CALIBRATE_ALL = 100

_log = logging.getLogger(__name__)


class ProgressivePruning:
    """The search of the fast space, and of any other net that has channels to lose.

    Args:
        parent: The net to prune, with the card of the data.
        task: The data, loss and recipe.
        config: The command's options.
        device: The device of this process.
        is_trained: Whether the parent predicts these classes already, and so is a candidate as
            it is.

    Attributes:
        constraints: What the winner must keep to.
        trainer: The trainer of the net that is being pruned.
        candidates: One for each architecture that a stage ended in. The parent is the first.
    """

    constraints: Constraints

    def __init__(
        self,
        parent: Checkpoint,
        task: Task,
        config: SearchConfig,
        *,
        device: torch.device,
        is_trained: bool,
    ) -> None:
        net, architecture, self._card = parent
        self._config = config
        self._is_trained = is_trained
        self.trainer = PruningTrainer(net, architecture, task, device=device, seed=config.seed)
        self.candidates: list[Candidate] = []
        self._stages = [PARENT_STAGE]
        self._index = -1  # of the stage that has begun
        self._finished = 0  # the number of stages that have ended
        self._validation_seconds = 0.0
        self._distills = False
        self._calibrates_all = False
        self._distillation: _Distillation | None = None

    @property
    def rounds(self) -> list[Round]:
        """The rounds that have pruned something."""
        return self.trainer.rounds

    def run(self, budget: Budget) -> Iterator[tuple[str, float]]:
        """Run the stages, and yield after each step the activity and the fraction done."""
        trainer = self.trainer
        if self._index < 0:
            self._start()
        while self._finished < len(self._stages):
            stage = self._stages[self._finished]
            shares = [other.share for other in self._stages]
            # Until the others are planned, the first stage's share is one of the whole.
            total = sum(shares) if self._finished else 1
            spent = sum(shares[: self._finished]) / total
            if self._index < self._finished:
                self._index += 1
                reserved = self._validation_seconds * (len(shares) - self._index) + _CLOSING_SECONDS
                fraction = stage.share / total / (1 - spent)
                trainer.begin(budget.less(reserved).fraction_of_remaining(fraction, spent))
                trainer.prune_to(stage)
            activity = "pruning" if self._index else "fine-tuning the parent"
            self._distill_while_pruning()
            for _ in trainer.run():
                self._distill_while_pruning()
                yield activity, spent + stage.share / total * trainer.schedule.progress
            self._end_stage()
        if distributed.is_rank0() and not self._calibrates_all:
            self._calibrate(self.ranked()[0])

    def ranked(self) -> list[Candidate]:
        """Return the best candidate within the constraints, and then the rest from the largest.

        If later timings have left none within them, the first is the smallest.
        """
        within = filter(self.constraints.are_met_by, self.candidates)
        winner = max(within, key=lambda candidate: candidate.score, default=self.candidates[-1])
        return [winner, *(candidate for candidate in self.candidates if candidate is not winner)]

    def state(self) -> State:
        """Return the plain data from which `restore` continues."""
        return {
            "limits": asdict(self.constraints),
            "trainer": self.trainer.state(),
            "candidates": [candidate.to_state() for candidate in self.candidates],
            "stages": list(map(tuple, self._stages)),
            "progress": (self._index, self._finished, self._validation_seconds, self._distills),
            "calibrates_all": self._calibrates_all,
        }

    def restore(self, state: State) -> None:
        """Continue from a stored state."""
        self.constraints = Constraints(**state["limits"])
        self.trainer.restore(state["trainer"])
        self.candidates = list(map(Candidate.from_state, state["candidates"]))
        self._stages = [Stage(*fields) for fields in state["stages"]]
        self._index, self._finished, self._validation_seconds, self._distills = state["progress"]
        self._calibrates_all = state["calibrates_all"]

    def _start(self) -> None:
        """Set the constraints, refuse any that cannot be met, and validate a trained parent."""
        trainer = self.trainer
        self.constraints = distributed.broadcast_from_rank0(self._find_constraints)
        _log.info("pruning %s to %s", trainer.architecture.origin, self.constraints)
        # The costs are filled in after the first stage, once the precision is known.
        trainer.measured = Candidate(trainer.architecture, 0, 0, latency=0, precision="fp32")
        if self._is_trained:
            self._add_candidate()

    def _find_constraints(self) -> Constraints:
        config = self._config
        net = self.trainer.net
        require_prunable(net, self.trainer.architecture, self._card)
        smallest = smallest_net(net, self._card)
        parameters = config.max_params or math.inf
        if config.max_params is None and config.max_latency is None:
            is_cell_net = isinstance(self.trainer.architecture, Genotype)
            fraction = round(_DEFAULT_SIZE_FRACTION * count_parameters(net))
            default = _DEFAULT_MAX_PARAMETERS if is_cell_net else fraction
            parameters = max(default, count_parameters(smallest))
        constraints = Constraints(parameters, config.max_latency or math.inf)
        if config.max_latency or count_parameters(smallest) > parameters:
            precisions = ("int8", "fp32") if config.precision == "auto" else (config.precision,)
            self._require_feasible(constraints, smallest, *precisions)
        return constraints

    def _require_feasible(
        self, constraints: Constraints, smallest: Net, *precisions: Precision
    ) -> None:
        architecture = self.trainer.architecture
        timed = [measure(smallest, architecture, self._card, each) for each in precisions]
        fastest = min(timed, key=lambda candidate: candidate.latency)
        if not constraints.are_met_by(fastest):
            raise constraints.infeasible_error(fastest)

    def _end_stage(self) -> None:
        if not self._finished:
            self._calibrates_all = self.trainer.steps >= _MIN_STEPS_TO_CALIBRATE_ALL
        started = time.monotonic()
        self._add_candidate()
        self._validation_seconds = time.monotonic() - started
        if not self._finished:
            self._plan()
        self._finished += 1

    def _add_candidate(self) -> None:
        """Validate the net. Of two sets of weights for one architecture, the better is kept."""
        trainer = self.trainer
        if not all(weights.isfinite().all() for weights in trainer.net.parameters()):
            raise RsnasError(f"training diverged by step {trainer.steps}; use another --recipe")
        new = distributed.broadcast_from_rank0(self._validate)
        parameters = count_parameters(trainer.net)
        _log.info("step %d: %d parameters score %.4f", trainer.steps, parameters, new.score)
        if not self.candidates or self.candidates[-1].architecture != new.architecture:
            self.candidates.append(new)
        elif new.score > self.candidates[-1].score:
            self.candidates[-1] = new

    def _validate(self) -> Candidate:
        """Return the net as a candidate."""
        trainer = self.trainer
        net = copy.deepcopy(trainer.net)
        if trainer.steps:
            # After a short recovery, the statistics would still be those of the net before pruning.
            with autocast(trainer.device, trainer.dtype):
                update_bn(trainer.recent_images(), net)
        candidate = replace(
            trainer.measured,
            validation=trainer.task.validate(net),
            weights=net.cpu().state_dict(),
            thresholds=trainer.task.card.thresholds,
            steps=trainer.steps,
        )
        if self._calibrates_all:
            self._calibrate(candidate)
        return candidate

    def _calibrate(self, candidate: Candidate) -> None:
        """Tune a candidate as `train` tunes its result, unless it is the untouched parent."""
        if not candidate.steps:
            return
        net = candidate.trained_net(self._card)
        net.to(self.trainer.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        thresholds, scores = self.trainer.task.calibrate(net)
        if scores["score"] > candidate.score:
            candidate.thresholds = thresholds
            candidate.validation = scores
            candidate.weights = net.cpu().state_dict()

    def _plan(self) -> None:
        """Time the fine-tuned parent in the precision of its export, and plan the other stages."""
        trainer = self.trainer
        trainer.resources = distributed.broadcast_from_rank0(self._survey)
        trainer.time_net()
        for cost in ("parameters", "macs_per_pixel", "latency", "precision"):
            setattr(self.candidates[0], cost, getattr(trainer.measured, cost))
        self._stages += plan_stages(trainer.measured, self.constraints, trainer.steps)
        # Predicting the whole training split pays only if the search goes over it several times.
        self._distills = trainer.steps >= trainer.steps_per_epoch

    def _survey(self) -> ResourceModel:
        trainer = self.trainer
        net = copy.deepcopy(trainer.net).cpu()
        parent = Checkpoint(net, trainer.architecture, self._card)
        asked = self._config.precision
        precision = _exported_precision(parent, trainer.task) if asked == "auto" else asked
        resources = ResourceModel(self._card, precision)
        if self._config.max_latency:
            self._require_feasible(self.constraints, smallest_net(net, self._card), precision)
            resources.survey(net, trainer.architecture)
        return resources

    def _distill_while_pruning(self) -> None:
        """Learn from the parent during the rounds of pruning, and from the labels alone after.

        A pruned net soon overtakes a parent that was only briefly fine-tuned, which would then
        hold it back.
        """
        is_due = self._distills and self.trainer.is_pruning
        if is_due and not self._distillation:
            parent = self.candidates[0]
            teacher = Checkpoint(parent.trained_net(self._card), parent.architecture, self._card)
            self._distillation = _Distillation(teacher, self.trainer, self._config.output)
        if self._distillation:
            self._distillation.switch(is_on=is_due)


class _Distillation:
    """Knowledge distillation that can be switched on and off. It caches in the folder `scratch`."""

    def __init__(self, source: Checkpoint, trainer: Trainer, scratch: Path) -> None:
        self._trainer = trainer
        task = trainer.task
        card = source.card.model_copy(update={"size_multiple": source.net.size_multiple})
        checkpoint = source._replace(card=card)
        self._teacher = Teacher(scratch, task.card, trainer.device, checkpoint=checkpoint)
        if isinstance(task, Segmentation):
            self._samplers = {False: task.samplers["train"]}
            task.distill_from(self._teacher, scratch, silent)
            self._samplers[True] = task.samplers["train"]

    def switch(self, *, is_on: bool) -> None:
        trainer = self._trainer
        if isinstance(trainer.task, Segmentation):
            trainer.task.samplers["train"] = self._samplers[is_on]
        else:
            trainer.extra_losses = [self._teacher.classification_loss] if is_on else []


def _exported_precision(parent: Checkpoint, task: Task) -> Precision:
    """Return the precision that `rsnas export` would choose for a net."""
    net, architecture, card = parent
    # Any halo spares the export from measuring one.
    card = card.model_copy(update={"size_multiple": net.size_multiple, "halo": net.size_multiple})
    name = Path("parent.onnx")  # nothing is written
    tiles = pick_check_tiles(task.val_examples, card)
    config = ExportConfig(output=name)
    checkpoint = Checkpoint(net, architecture, card)
    return export_checkpoint(checkpoint, tiles, config, notes=Notes(), source=name).card.precision
