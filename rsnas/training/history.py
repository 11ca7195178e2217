"""A training's log and curves."""

import csv
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from rsnas.files import atomic_file
from rsnas.training.fitting import Check, best_check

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
