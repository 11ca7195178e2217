"""The task of giving each pixel a class."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
import torch
from torch import Tensor
from torch.optim.swa_utils import update_bn

from rsnas.card import ModelCard, Thresholds, output_names
from rsnas.datasets.dataset import Dataset, Example
from rsnas.errors import RsnasError
from rsnas.nets.base import Net
from rsnas.progress import Progress
from rsnas.training import losses
from rsnas.training.recipe import FLIPS, Recipe
from rsnas.training.sampling import CropSampler
from rsnas.training.store import UNLABELLED, Stored, band_statistics, checksum, store_examples
from rsnas.training.task import Batch
from rsnas.training.validation import Validator

_PLAIN_SIDE, _PLAIN_CROPS = 256, 16  # as many batches as crops in each, at most


class Segmentation:
    def __init__(self, dataset: Dataset, recipe: Recipe, scratch: Path, progress: Progress) -> None:
        self.recipe = recipe
        kind, classes = dataset.coding.kind, dataset.coding.classes
        train, self.held_out = (_load(dataset, s, scratch, progress) for s in ("train", "val"))
        self._train = train
        self.checksum = checksum(train + self.held_out)
        mean, deviation = statistics = band_statistics(train)
        imagery = dataset.imagery
        if imagery.pixel_size:
            sizes = recipe.augmentation.trusted_sizes(*imagery.pixel_size)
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
        self._validator = Validator(self.held_out, self.card, recipe.crop_size)
        augmentation = recipe.augmentation
        if kind == "cover":  # which is told by its colours
            augmentation = replace(augmentation, band_mixing=0)
        self.samplers = {
            split: CropSampler(examples, statistics, recipe.crop_size, augmentation)
            for split, examples in (("train", train), ("val", self.held_out))
        }
        self.batches_per_epoch = self.samplers["train"].crops_per_epoch() / recipe.batch_size
        is_buildings = kind == "buildings"
        self._targets: Callable[..., np.ndarray] = (
            losses.building_targets if is_buildings else losses.cover_targets
        )
        self._loss = losses.building_loss if is_buildings else losses.cover_loss

    def batch(self, seed: int, number: int, split: str = "train") -> Batch:
        images, targets = self.samplers[split].draw(self.recipe.batch_size, seed, number)
        planes = torch.from_numpy(self._targets(targets))
        return torch.from_numpy(images).permute(0, 3, 1, 2), planes

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._loss(outputs, targets)

    def validate(self, net: Net) -> dict[str, float]:
        return self._validator.scores(net)

    def calibrate(self, net: Net) -> tuple[Thresholds, dict[str, float]]:
        """Also tries batch statistics of plain imagery, which is what the net will be given."""
        as_trained, weights = self._validator.best_thresholds(net), copy.deepcopy(net.state_dict())
        device = next(net.parameters()).device
        update_bn(self._plain_images(net), net, device)
        refitted = self._validator.best_thresholds(net)
        if refitted[1]["score"] > as_trained[1]["score"]:
            return refitted
        net.load_state_dict(weights)
        return as_trained

    def _plain_images(self, net: Net) -> Iterator[Tensor]:
        """Unaugmented, and large, since the edges of small crops skew the statistics."""
        side = int(median(min(example.target.shape) for example in self._train))
        largest = max(min(side - side % 32, _PLAIN_SIDE), 32)
        size = self.recipe.crop_size if net.is_windowed else largest
        sampler = CropSampler(self._train, (self.card.mean, self.card.deviation), size, FLIPS)
        for number in range(min(math.ceil(sampler.crops_per_epoch() / _PLAIN_CROPS), _PLAIN_CROPS)):
            yield torch.from_numpy(sampler.draw(_PLAIN_CROPS, 0, number).images).permute(0, 3, 1, 2)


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
