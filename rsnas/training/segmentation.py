"""The task of giving each pixel a class."""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim.swa_utils import update_bn

from rsnas.card import ModelCard, Thresholds, output_names
from rsnas.datasets.dataset import Dataset, Example
from rsnas.errors import RsnasError
from rsnas.nets.base import Net
from rsnas.progress import Progress
from rsnas.training import losses, ranks
from rsnas.training.recipe import FLIPS, Recipe
from rsnas.training.sampling import CropSampler
from rsnas.training.store import (
    UNLABELLED,
    Stored,
    band_statistics,
    checksum,
    store_arrays,
    store_examples,
)
from rsnas.training.task import Batch
from rsnas.training.teacher import Teacher
from rsnas.training.validation import Validator

_PLAIN_SIDE, _PLAIN_CROPS = 256, 16  # as many batches as crops in each, at most


class Segmentation:
    def __init__(self, dataset: Dataset, recipe: Recipe, scratch: Path, progress: Progress) -> None:
        self.recipe = recipe
        kind, classes = dataset.coding.kind, dataset.coding.classes
        train, self.held_out = (_load(dataset, s, scratch, progress) for s in ("train", "val"))
        self._train = train
        self.checksum = checksum(train + self.held_out)
        mean, deviation = band_statistics(train)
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
        self.samplers = {"train": self._sampler(train), "val": self._sampler(self.held_out)}
        self.batches_per_epoch = self.samplers["train"].crops_per_epoch() / recipe.batch_size

    def learn_from(self, teacher: Teacher, scratch: Path, progress: Progress) -> None:
        """The teacher answers each example once: on every crop, it would take most of the time."""

        def answers() -> Iterator[NDArray[np.uint8]]:
            answered = ranks.map_in_turns(lambda e: teacher.answer(e.patch()), self._train)
            for done, answer in enumerate(answered):
                progress("asking the teacher", done / len(self._train))
                yield answer

        pairs = zip(self._train, store_arrays(answers(), scratch), strict=True)
        self.samplers["train"] = self._sampler([e._replace(answers=own) for e, own in pairs])

    def batch(self, seed: int, number: int, split: str = "train") -> Batch:
        crops = self.samplers[split].draw(self.recipe.batch_size, seed, number)
        targets = torch.from_numpy(losses.targets_of(crops, self.card.kind))
        return torch.from_numpy(crops.images).permute(0, 3, 1, 2), targets

    def wear_after(self, epochs: float) -> float:
        return self.samplers["train"].wear_after(epochs)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        is_buildings = self.card.kind == "buildings"
        return (losses.building_loss if is_buildings else losses.cover_loss)(outputs, targets)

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

    def _sampler(self, examples: list[Stored]) -> CropSampler:
        card, augmentation = self.card, self.recipe.augmentation
        if card.kind == "cover":  # which is told by its colours
            augmentation = replace(augmentation, band_mixing=0)
        statistics = (card.mean, card.deviation)
        return CropSampler(examples, statistics, self.recipe.crop_size, augmentation)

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
