"""What the training loop needs to know about a job, and segmentation as one such job."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from rsnas.card import ModelCard, output_names
from rsnas.datasets.dataset import Dataset, Example
from rsnas.errors import RsnasError
from rsnas.progress import Progress
from rsnas.training import losses
from rsnas.training.recipe import Recipe
from rsnas.training.sampling import CropSampler
from rsnas.training.store import UNLABELLED, Stored, band_statistics, store_examples
from rsnas.training.validation import Validator

# The card's range of pixel sizes lies well inside what augmentation shows the net.
_TRUSTED_ZOOM = 0.4


class Task(Protocol):
    recipe: Recipe
    steps_per_epoch: float

    def batch(self, seed: int, step: int) -> tuple[Tensor, Tensor]: ...

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor: ...

    def validate(self, net: nn.Module) -> dict[str, float]:
        """Scores on the validation data; "score" is the one to choose by."""


class Segmentation:
    """`card` describes the data; whoever trains a net fills in the rest."""

    def __init__(self, dataset: Dataset, recipe: Recipe, scratch: Path, progress: Progress) -> None:
        self.recipe = recipe
        kind, classes = dataset.coding.kind, dataset.coding.classes
        train, self.held_out = (_load(dataset, s, scratch, progress) for s in ("train", "val"))
        mean, deviation = statistics = band_statistics(train)
        imagery = dataset.imagery
        if imagery.pixel_size:
            zoom = recipe.augmentation.zoom**_TRUSTED_ZOOM
            sizes = (imagery.pixel_size[0] / zoom, imagery.pixel_size[1] * zoom)
            imagery = imagery.model_copy(
                update={"pixel_size": tuple(float(f"{s:.3g}") for s in sizes)}
            )
        self.card = ModelCard(
            kind=kind,
            classes=classes,
            imagery=imagery,
            mean=mean,
            deviation=deviation,
            size_multiple=1,
            outputs=output_names(kind, classes),
            parameters=0,
        )
        self.validator = Validator(self.held_out, self.card)
        augmentation = recipe.augmentation
        if kind == "cover":  # which is told by its colours
            augmentation = replace(augmentation, band_mixing=0)
        self._sampler = CropSampler(train, statistics, recipe.crop_size, augmentation)
        self.steps_per_epoch = max(self._sampler.crops_per_epoch() / recipe.batch_size, 1)
        is_buildings = kind == "buildings"
        self._targets: Callable[..., np.ndarray] = (
            losses.building_targets if is_buildings else losses.cover_targets
        )
        self._loss = losses.building_loss if is_buildings else losses.cover_loss

    def batch(self, seed: int, step: int) -> tuple[Tensor, Tensor]:
        images, targets = self._sampler.draw(self.recipe.batch_size, seed, step)
        return torch.from_numpy(images).permute(0, 3, 1, 2), torch.from_numpy(
            self._targets(targets)
        )

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._loss(outputs, targets)

    def validate(self, net: nn.Module) -> dict[str, float]:
        return self.validator.scores(net)


def _load(dataset: Dataset, split: str, scratch: Path, progress: Progress) -> list[Stored]:
    def examples() -> Iterator[Example]:
        pairs = dataset.splits[split]
        for done, pair in enumerate(pairs):
            progress(f"reading {split} images", done / len(pairs))
            yield from dataset.read(pair)

    stored = store_examples(examples(), dataset.coding.kind, scratch)
    if not stored:
        raise RsnasError(f"{dataset.path}: no {split} image has labelled imagery; check the labels")
    has_class = (((example.target > 0) & (example.target < UNLABELLED)).any() for example in stored)
    if split == "train" and not any(has_class):
        name = dataset.coding.classes[0].name
        raise RsnasError(f"{dataset.path}: the training labels are all {name}; check the labels")
    return stored
