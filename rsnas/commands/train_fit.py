"""The part of `rsnas train` that takes the steps, and chooses the weights to keep."""

import copy
import logging
import math
from pathlib import Path
from typing import NamedTuple

import torch

from rsnas.card import Thresholds
from rsnas.records import Notes, Progress
from rsnas.results.train import TrainResult
from rsnas.training import distributed
from rsnas.training.finetune import average_with_start
from rsnas.training.resume import ResumeState
from rsnas.training.run_folder import RunFolder
from rsnas.training.tasks import Segmentation
from rsnas.training.trainer import EvalResult, FitState, Trainer
from rsnas.training.validation import is_better

# The time that is reserved for tuning the thresholds and drawing the curves.
_CLOSING_SECONDS = 3

_log = logging.getLogger(__name__)


class _Start(NamedTuple):
    """A trained net's first weights, their validation, and the gain for which they are given up."""

    weights: dict[str, torch.Tensor]
    result: EvalResult
    min_gain: float


def guard_few_labels(trainer: Trainer) -> Notes:
    """Keep a few labels from undoing what a trained segmenter knows, and return the warnings."""
    task = trainer.task
    assert isinstance(task, Segmentation)
    notes = Notes()
    trainer.freezes_bn = not trainer.net.pruning_end
    if task.card.kind == "buildings" and task.ignore_unlabelled_buildings(trainer.net):
        notes.warn(
            "most buildings among the labels have no label, so they were not taught as background; "
            "give corrections to rsnas finetune --add"
        )
    return notes


def fit_run(
    trainer: Trainer,
    folder: RunFolder,
    resume: ResumeState,
    *,
    dataset: Path,
    progress: Progress,
    min_gain: float | None,
) -> TrainResult | None:
    """Train to the end of the budget, then tune and save the best weights.

    If `min_gain` is given, the net is trained for these classes already. It then keeps its first
    weights, unless the tuned ones validate better by so much.
    """
    start = None if min_gain is None else _validate_start(trainer, min_gain)
    earlier = [start.result] if start else []
    fit = FitState(trainer)
    if resume.state:
        fit.restore(resume.state)
    else:
        if start and distributed.is_rank0():
            folder.update(earlier, trainer.net)
        # The schedule gets a budget of its own, so that it starts at the first step.
        trainer.begin(resume.begin().less(_CLOSING_SECONDS).fraction_of_remaining(1))
    first_step = trainer.steps
    device = trainer.device.type
    activity = f"training on {device}"
    resume.keep(fit.state)
    for validation in trainer.fit(fit, elapsed=resume.budget.elapsed()):
        if validation and distributed.is_rank0():
            folder.update(earlier + fit.history, fit.ema.net)
            activity = f"training on {device}, best score {fit.best.scores['score']:.3f}"
        resume.keep(fit.state)
        progress(activity, trainer.schedule.progress)
    if not distributed.is_rank0():
        return None

    step, thresholds, scores = _finish(trainer, fit, start)
    if start:
        folder.plot(earlier + fit.history, step)
    card = folder.save(trainer.net, step=step, scores=scores, thresholds=thresholds)
    _log.info("kept the weights of step %d, which score %.4f", step, scores["score"])
    result = TrainResult(
        input=str(dataset),
        output=str(folder.path),
        task=card.task,
        kind=card.kind,
        architecture=folder.architecture.origin,
        parameters=card.parameters,
        device=device,
        processes=distributed.get_world_size(),
        steps=trainer.steps,
        best_step=step,
        validation=scores,
        validation_before=start.result.scores if start else None,
        seconds=round(resume.budget.elapsed(), 1),
        resumed_at_step=first_step if resume.state else None,
    )
    folder.discard_earlier_run()
    resume.finish(result)
    return result


def _validate_start(trainer: Trainer, min_gain: float) -> _Start:
    net = copy.deepcopy(trainer.net)
    scores = distributed.broadcast_from_rank0(lambda: trainer.task.validate(net))
    result = EvalResult(0, epoch=0, seconds=0, loss=math.nan, scores=scores, pruning_done=True)
    return _Start(net.state_dict(), result, min_gain)


def _finish(
    trainer: Trainer, fit: FitState, start: _Start | None
) -> tuple[int, Thresholds, dict[str, float]]:
    """Put the weights to keep into the net, and return their step, thresholds and metrics.

    The start has been tuned, so it is compared only with weights that have been tuned too.
    """
    net = trainer.net
    task = trainer.task
    net.load_state_dict(fit.best_weights)
    if not start:
        return fit.best.step, *task.calibrate(net)
    before = start.result.scores
    if trainer.freezes_bn:
        thresholds = task.card.thresholds
        scores = average_with_start(net, start.weights, task)
        has_gained = is_better(scores, before)
    else:
        thresholds, scores = task.calibrate(net)
        has_gained = scores["score"] >= before["score"] + start.min_gain
    if has_gained:
        return fit.best.step, thresholds, scores
    net.load_state_dict(start.weights)
    return 0, task.card.thresholds, before
