"""What the training loop needs to know about a job."""

from typing import Protocol

from torch import Tensor

from rsnas.card import ModelCard, Thresholds
from rsnas.nets.base import Net
from rsnas.training.recipe import Recipe
from rsnas.training.store import Stored

Batch = tuple[Tensor, Tensor]  # normalised images, and their targets


class Task(Protocol):
    recipe: Recipe
    card: ModelCard  # describes the data; whoever trains a net fills in the rest
    held_out: list[Stored]
    batches_per_epoch: float
    checksum: int  # of the training and validation data

    def batch(self, seed: int, number: int) -> Batch: ...

    def wear_after(self, epochs: float) -> float:
        """How far, from 0 to 1, the recipe guards against learning by heart by then."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor: ...

    def validate(self, net: Net) -> dict[str, float]:
        """Scores on the validation data; "score" is the one to choose by."""

    def calibrate(self, net: Net) -> tuple[Thresholds, dict[str, float]]:
        """Tune the finished net on validation. Gives its thresholds and scores."""
