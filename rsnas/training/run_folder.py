"""The files that a training writes: its checkpoint, check tiles, log and curves."""

import csv
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure

from rsnas.card import ModelCard, Thresholds
from rsnas.nets.base import Net, count_parameters
from rsnas.nets.spec import Architecture
from rsnas.training.checkpoint import (
    CHECK_TILES_NAME,
    CHECKPOINT_NAME,
    Checkpoint,
    save_check_tiles,
    save_checkpoint,
)
from rsnas.training.data.cache import CachedExample
from rsnas.training.trainer import EvalResult, best_result
from rsnas.utils.atomic import atomic_file, staged_files

LOG_NAME = "log.csv"
CURVES_NAME = "curves.png"
REPLACED_RUN_NAME = "replaced-run"
RUN_FILES = (CHECKPOINT_NAME, CHECK_TILES_NAME, LOG_NAME, CURVES_NAME)


@dataclass(frozen=True)
class RunFolder:
    """A folder that always holds the best checkpoint so far, so that a stopped run still exports.

    Each file is replaced atomically. Only rank 0 may call the methods.

    Attributes:
        path: The folder.
        architecture: The architecture that is being trained.
        card: The card of the data, with the run's provenance.
        val_examples: The validation split, from which the check tiles are taken.
    """

    path: Path
    architecture: Architecture
    card: ModelCard
    val_examples: Sequence[CachedExample]

    def update(self, history: Sequence[EvalResult], net: Net) -> None:
        """Bring the files up to date after a validation, which was of `net`."""
        if len(history) == 1:
            self._set_aside_earlier_run()
            save_check_tiles(self.path / CHECK_TILES_NAME, self.val_examples, self.card)
        best = best_result(history)
        if best is history[-1]:
            self.save(net, step=best.step, scores=best.scores)
        _write_log(self.path / LOG_NAME, history)
        self.plot(history, best.step)

    def plot(self, history: Sequence[EvalResult], kept_step: int) -> None:
        """Draw the curves, with a mark at the step whose weights are kept."""
        _plot_curves(self.path / CURVES_NAME, history, kept_step)

    def save(
        self,
        net: Net,
        *,
        step: int,
        scores: dict[str, float],
        thresholds: Thresholds | None = None,
    ) -> ModelCard:
        """Write a net as the run's checkpoint, and return its card.

        Args:
            net: The net.
            step: The number of steps that it was trained for.
            scores: Its validation metrics.
            thresholds: Its tuned thresholds; None for the default ones.
        """
        card = trained_card(self.card, net, step=step, scores=scores)
        card = card.model_copy(update={"thresholds": thresholds or card.thresholds})
        save_checkpoint(self.path / CHECKPOINT_NAME, Checkpoint(net, self.architecture, card))
        return card

    def discard_earlier_run(self) -> None:
        """Delete the run that this one replaces, if any. Call it once this one has finished."""
        earlier = self.path / REPLACED_RUN_NAME
        for name in RUN_FILES:
            (earlier / name).unlink(missing_ok=True)
        with suppress(OSError):
            earlier.rmdir()

    def _set_aside_earlier_run(self) -> None:
        """Keep an earlier net until this run has finished, since it may yet diverge or be stopped.

        A run that is already set aside stays, because the files beside it are of an unfinished one.
        """
        earlier = self.path / REPLACED_RUN_NAME
        files = [self.path / name for name in RUN_FILES if (self.path / name).exists()]
        if files and not (earlier / CHECKPOINT_NAME).exists():
            with staged_files(earlier, RUN_FILES) as staging:
                for file in files:
                    shutil.copyfile(file, staging / file.name)
        for file in files:
            file.unlink()


def trained_card(card: ModelCard, net: Net, *, step: int, scores: dict[str, float]) -> ModelCard:
    """Return the card of a run's data with the facts of a net, after so many steps."""
    fields = {
        "size_multiple": net.size_multiple,
        # This leaves out the weights that pruning has removed.
        "parameters": count_parameters(net.for_inference()),
        "scores": scores,
        "provenance": card.provenance | {"steps": step},
    }
    return card.model_copy(update=fields)


def _write_log(path: Path, history: Sequence[EvalResult]) -> None:
    with atomic_file(path) as staged, staged.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["step", "epoch", "seconds", "loss", *history[0].scores])
        for result in history:
            values = (result.epoch, result.seconds, result.loss, *result.scores.values())
            writer.writerow([result.step, *(round(value, 4) for value in values)])


def _plot_curves(path: Path, history: Sequence[EvalResult], best_step: int) -> None:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    loss_axes, score_axes = figure.subplots(1, 2)
    steps = [result.step for result in history]
    loss_axes.plot(steps, [result.loss for result in history], marker=".")
    loss_axes.set(title="Training loss", xlabel="step")
    for name in history[0].scores:
        score_axes.plot(steps, [result.scores[name] for result in history], marker=".", label=name)
    score_axes.axvline(best_step, color="grey", linestyle=":", label="kept")
    score_axes.set(title="Validation", xlabel="step")
    score_axes.legend()
    with atomic_file(path) as staged:
        figure.savefig(staged)
