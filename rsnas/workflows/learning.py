"""What `search` and `train` share: their options, and the start of a run or its resumption."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from rsnas.datasets.classes import LabelOptions
from rsnas.errors import RsnasError, UsageError
from rsnas.files import OutputGuard, require_no_file
from rsnas.training import ranks
from rsnas.training.budget import Budget
from rsnas.training.recipe import Adjustments, Preset
from rsnas.training.resuming import RESUME_NAME, Resumption
from rsnas.training.task import Task


@dataclass(frozen=True)
class Learning:
    seconds: float | None = None  # wall-clock, loading included; 10 minutes if neither is given
    epochs: int | None = None
    seed: int = 0
    device: str = "auto"
    labels: LabelOptions = field(default_factory=LabelOptions)
    resolution: float | None = None  # of images without georeferencing
    recipe: Preset = "quick"
    adjustments: Adjustments = field(default_factory=Adjustments)
    resume: bool = False

    def __post_init__(self) -> None:
        if self.seconds is not None and self.epochs is not None:
            raise UsageError("give --time or --epochs, not both")

    def may_replace(self, output: Path, names: Iterable[str], overwrite: bool) -> bool:
        """Refuses to start where results would be lost. A resumed run replaces its own."""
        require_no_file(output)
        is_replacing = overwrite or (self.resume and (output / RESUME_NAME).exists())
        if not is_replacing and (output / RESUME_NAME).exists():
            raise RsnasError(
                f"{output}: already holds a run; pass --resume to continue it if it was stopped, "
                "or --overwrite to replace it, or change -o"
            )
        for name in names:
            OutputGuard(is_replacing).check(output / name)
        return is_replacing

    def start(self, task: Task, output: Path, started: float, **settings: Any) -> Resumption:
        """The budget runs from `started`. A run resumes only with the settings that it had."""
        epochs = self.epochs or (None if self.seconds else task.recipe.epochs)
        budget = Budget.since(started, self.seconds, epochs)
        settings |= {
            "time": budget.seconds,
            "epochs": budget.epochs,
            "seed": self.seed,
            "processes": ranks.count(),
            "recipe": asdict(task.recipe),
            "dataset": f"{task.card.to_json()} {task.checksum}",
        }
        torch.manual_seed(self.seed)
        return Resumption(output, settings, budget, self.resume)
