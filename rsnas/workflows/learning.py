"""What `search` and `train` share: their options, and a dataset made ready to learn from."""

from dataclasses import dataclass, field
from pathlib import Path

import torch

from rsnas.datasets.classes import LabelOptions
from rsnas.datasets.dataset import open_dataset
from rsnas.progress import Progress
from rsnas.training.budget import Budget
from rsnas.training.devices import choose_device
from rsnas.training.recipe import Recipe
from rsnas.training.task import Segmentation


@dataclass(frozen=True)
class Learning:
    seconds: float | None = None  # wall-clock, loading included; 10 minutes if neither is given
    epochs: int | None = None
    seed: int = 0
    device: str = "auto"
    labels: LabelOptions = field(default_factory=LabelOptions)
    resolution: float | None = None  # of images without georeferencing
    recipe: Recipe = field(default_factory=Recipe)

    def start(
        self, dataset: Path, output: Path, progress: Progress
    ) -> tuple[Segmentation, Budget, torch.device]:
        """The budget runs from this call."""
        budget = Budget.starting_now(self.seconds, self.epochs)
        device = choose_device(self.device)
        progress("reading labels", 0)
        opened = open_dataset(dataset, self.labels, resolution=self.resolution)
        output.mkdir(parents=True, exist_ok=True)
        task = Segmentation(opened, self.recipe, output, progress)
        torch.manual_seed(self.seed)
        return task, budget.with_half_left(), device
