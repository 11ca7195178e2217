"""The part of `rsnas train` that takes the steps, and chooses the weights to keep."""

import copy
import logging
from pathlib import Path

import torch

from rsnas.card import Thresholds
from rsnas.records import Notes, Progress
from rsnas.results.train import TrainResult
from rsnas.training import distributed
from rsnas.training.finetune import (
    average_with_start,
)
from rsnas.training.resume import ResumeState
from rsnas.training.run_folder import RunFolder
from rsnas.training.tasks import Segmentation
from rsnas.training.trainer import FitState, Trainer
from rsnas.training.validation import is_better

# The time that is reserved for tuning the thresholds and drawing the curves.
_CLOSING_SECONDS = 3

_log = logging.getLogger(__name__)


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
    is_trained: bool,
) -> TrainResult | None:
    """Train to the end of the budget, then tune and save the best weights.

    If the net `is_trained` for these classes already, its first weights may be the best.
    """
    first_weights = copy.deepcopy(trainer.net.state_dict())
    fit = FitState(trainer)
    if resume.state:
        fit.restore(resume.state)
    else:
        if is_trained:
            trainer.validate_start(fit, resume.budget.elapsed())
            if distributed.is_rank0():
                folder.update(fit)
        # The schedule gets a budget of its own, so that it starts at the first step.
        trainer.begin(resume.begin().less(_CLOSING_SECONDS).fraction_of_remaining(1))
    first_step = trainer.steps
    device = trainer.device.type
    activity = f"training on {device}"
    resume.keep(fit.state)
    for validation in trainer.fit(fit, elapsed=resume.budget.elapsed()):
        if validation and distributed.is_rank0():
            folder.update(fit)
            activity = f"training on {device}, best score {fit.best.scores['score']:.3f}"
        resume.keep(fit.state)
        progress(activity, trainer.schedule.progress)
    if not distributed.is_rank0():
        return None

    step, thresholds, scores = _finish(trainer, fit, first_weights)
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
        validation_before=fit.history[0].scores if fit.history[0].step == 0 else None,
        seconds=round(resume.budget.elapsed(), 1),
        resumed_at_step=first_step if resume.state else None,
    )
    folder.discard_earlier_run()
    resume.finish(result)
    return result


def _finish(
    trainer: Trainer, fit: FitState, first_weights: dict[str, torch.Tensor]
) -> tuple[int, Thresholds, dict[str, float]]:
    """Put the weights to keep into the net, and return their step, thresholds and metrics."""
    net = trainer.net
    task = trainer.task
    best = fit.best
    net.load_state_dict(fit.best_weights)
    if not best.step:
        return 0, task.card.thresholds, best.scores
    if not trainer.freezes_bn:
        return best.step, *task.calibrate(net)
    scores = average_with_start(net, first_weights, task)
    if is_better(scores, fit.history[0].scores):
        return best.step, task.card.thresholds, scores
    net.load_state_dict(first_weights)
    return 0, task.card.thresholds, fit.history[0].scores
