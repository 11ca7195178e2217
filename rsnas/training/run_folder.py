"""A training's log and curves.

Train to the end, keeping the best checkpoint so far, the log and the curves on disk.
"""

import csv
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from rsnas.nets.base import Net, count_parameters
from rsnas.records import Progress
from rsnas.training import distributed
from rsnas.training.checkpoint import (
    CHECK_TILES_NAME,
    CHECKPOINT_NAME,
    Checkpoint,
    save_check_tiles,
    save_checkpoint,
)
from rsnas.training.resume import ResumeState
from rsnas.training.trainer import Check, Fitting, Trainer, best_check
from rsnas.utils.atomic import atomic_file

LOG_NAME, CURVES_NAME = "log.csv", "curves.png"


def write_log(path: Path, checks: Sequence[Check]) -> None:
    with atomic_file(path) as draft, draft.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["step", "epoch", "seconds", "loss", *checks[0].scores])
        for check in checks:
            figures = (check.epoch, check.seconds, check.loss, *check.scores.values())
            writer.writerow([check.step, *(round(figure, 4) for figure in figures)])


def draw_curves(path: Path, checks: Sequence[Check]) -> None:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    loss, scores = figure.subplots(1, 2)
    steps = [check.step for check in checks]
    loss.plot(steps, [check.loss for check in checks], marker=".")
    loss.set(title="Training loss", xlabel="step")
    for name in checks[0].scores:
        scores.plot(steps, [check.scores[name] for check in checks], marker=".", label=name)
    scores.axvline(best_check(checks).step, color="grey", linestyle=":", label="kept")
    scores.set(title="Validation", xlabel="step")
    scores.legend()
    with atomic_file(path) as draft:
        figure.savefig(draft)


RUN_FILES = (CHECKPOINT_NAME, CHECK_TILES_NAME, LOG_NAME, CURVES_NAME)
_CLOSING_SECONDS = 3  # for the thresholds and the curves


def fit_into(
    trainer: Trainer, trained: Checkpoint, run: ResumeState, output: Path, progress: Progress
) -> dict[str, Any] | None:
    fitting, task = Fitting(trainer), trainer.task
    if run.state:
        fitting.restore(run.state)
    else:  # a budget of its own, so that the schedule starts at the first step
        trainer.begin(run.begin().less(_CLOSING_SECONDS).share_of_rest(1))
        # Or, until the first check, an overwritten run's net would pass for this one's.
        for name in RUN_FILES if distributed.is_rank0() else ():
            (output / name).unlink(missing_ok=True)
    first_step, activity = trainer.steps, f"training on {trainer.device.type}"
    save = partial(_save, output, trained)
    run.keep(fitting.state)
    for is_check in fitting.run(run.budget.elapsed()):
        if is_check and distributed.is_rank0():
            best = best_check(fitting.checks)
            activity = f"training on {trainer.device.type}, best score {best.scores['score']:.3f}"
            if len(fitting.checks) == 1:
                save_check_tiles(output / CHECK_TILES_NAME, task.held_out, task.card)
            if best is fitting.checks[-1]:
                save(fitting.averaged, best.step, scores=best.scores)
            write_log(output / LOG_NAME, fitting.checks)
            draw_curves(output / CURVES_NAME, fitting.checks)
        run.keep(fitting.state)
        progress(activity, trainer.schedule.progress)
    if not distributed.is_rank0():
        return None
    net, best_step = fitting.best(), best_check(fitting.checks).step
    thresholds, scores = task.calibrate(net)
    parameters = save(net, best_step, scores=scores, thresholds=thresholds)
    return {
        "output": str(output),
        "task": task.card.task,
        "kind": task.card.kind,
        "architecture": trained.architecture.origin,
        "parameters": parameters,
        "device": trainer.device.type,
        "processes": distributed.get_world_size(),
        "steps": trainer.steps,
        "best_step": best_step,
        "validation": scores,
        "seconds": round(run.budget.elapsed(), 1),
    } | ({"resumed_at_step": first_step} if run.state else {})


def _save(output: Path, trained: Checkpoint, net: Net, step: int, **fields: object) -> int:
    """Gives the number of parameters, less those that pruning has removed."""
    parameters = count_parameters(net.for_inference())
    provenance = trained.card.provenance | {"steps": step}
    fields |= {"size_multiple": net.size_multiple, "parameters": parameters}
    card = trained.card.model_copy(update=fields | {"provenance": provenance})
    save_checkpoint(output / CHECKPOINT_NAME, Checkpoint(net, trained.architecture, card))
    return parameters
