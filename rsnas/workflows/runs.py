"""The start of a training or a search in its folder, or its resumption."""

from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from rsnas.errors import RsnasError
from rsnas.files import OutputGuard, require_no_file
from rsnas.training import ranks
from rsnas.training.budget import Budget
from rsnas.training.resuming import RESUME_NAME, Resumption
from rsnas.training.task import Task
from rsnas.workflows.learning import Learning


def may_replace(output: Path, names: Iterable[str], overwrite: bool, resume: bool) -> bool:
    """Refuses to start where results would be lost. A resumed run replaces its own."""
    require_no_file(output)
    holds_run = (output / RESUME_NAME).exists()
    is_replacing = overwrite or (resume and holds_run)
    if holds_run and not is_replacing:
        raise RsnasError(
            f"{output}: already holds a run; pass --resume to continue it if it was stopped, "
            "or --overwrite to replace it, or change -o"
        )
    for name in names:
        OutputGuard(is_replacing).check(output / name)
    return is_replacing


def start_run(
    learning: Learning, task: Task, output: Path, started: float, **settings: Any
) -> Resumption:
    """The budget runs from `started`. A run resumes only with the settings that it had."""
    epochs = learning.epochs or (None if learning.seconds else task.recipe.epochs)
    budget = Budget.since(started, learning.seconds, epochs)
    settings |= {
        "time": budget.seconds,
        "epochs": budget.epochs,
        "seed": learning.seed,
        "processes": ranks.count(),
        "recipe": asdict(task.recipe),
        "dataset": f"{task.card.to_json()} {task.checksum}",
    }
    torch.manual_seed(learning.seed)
    return Resumption(output, settings, budget, learning.resume)
