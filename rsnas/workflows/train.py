"""A dataset to a trained net."""

from dataclasses import asdict
from pathlib import Path

from torch import nn

from rsnas import __version__
from rsnas.batch import Record, succeeded
from rsnas.files import OutputGuard
from rsnas.nets.costs import count_parameters
from rsnas.nets.named import DEFAULT_ARCHITECTURE, find_architecture
from rsnas.progress import Progress, silent
from rsnas.training.checkpoint import (
    CHECK_TILES_NAME,
    CHECKPOINT_NAME,
    build_net,
    save_check_tiles,
    save_checkpoint,
)
from rsnas.training.history import CURVES_NAME, LOG_NAME, draw_curves, write_log
from rsnas.training.loop import Check, Trainer, best_check, fit
from rsnas.workflows.learning import Learning

# For the last validation, the thresholds and the curves.
_CLOSING_SECONDS = 5


def train(
    dataset: Path,
    output: Path,
    architecture: str | Path = DEFAULT_ARCHITECTURE,
    learning: Learning = Learning(),
    overwrite: bool = False,
    progress: Progress = silent,
) -> Record:
    """The run folder holds the best checkpoint so far, so a run that is stopped still exports."""
    for name in (CHECKPOINT_NAME, CHECK_TILES_NAME, LOG_NAME, CURVES_NAME):
        OutputGuard(overwrite).check(output / name)
    genotype = find_architecture(architecture)
    task, budget, device = learning.start(dataset, output, progress)
    net = build_net(genotype, task.card)
    trainer = Trainer(net, task, device, learning.seed)
    provenance = {
        "rsnas": __version__,
        "dataset": dataset.resolve().name,
        "architecture": genotype.origin,
        "seed": learning.seed,
        "recipe": asdict(learning.recipe),
    }
    activity = f"training on {device.type}"

    def save(weights: nn.Module, step: int, **fields: object) -> None:
        fields |= {"size_multiple": net.size_multiple, "parameters": count_parameters(net)}
        card = task.card.model_copy(update=fields | {"provenance": provenance | {"steps": step}})
        save_checkpoint(output / CHECKPOINT_NAME, weights, genotype, card)

    def on_check(checks: list[Check], averaged: nn.Module) -> None:
        nonlocal activity
        best = best_check(checks)
        activity = f"training on {device.type}, best score {best.scores['score']:.3f}"
        if len(checks) == 1:
            save_check_tiles(output / CHECK_TILES_NAME, task.held_out)
        if best is checks[-1]:
            save(averaged, best.step, scores=best.scores)
        write_log(output / LOG_NAME, checks)
        draw_curves(output / CURVES_NAME, checks)

    # A budget of its own, so that the schedule starts at the first step rather than at loading.
    remaining = budget.less(_CLOSING_SECONDS).share_of_rest(1)
    checks = fit(trainer, remaining, lambda spent: progress(activity, spent), on_check)
    thresholds, scores = task.validator.best_thresholds(net)
    save(net, best_check(checks).step, scores=scores, thresholds=thresholds)
    return succeeded(
        dataset,
        {
            "output": str(output),
            "kind": task.card.kind,
            "parameters": count_parameters(net),
            "device": device.type,
            "steps": trainer.steps,
            "best_step": best_check(checks).step,
            "validation": scores,
            "seconds": round(budget.elapsed(), 1),
        },
    )
