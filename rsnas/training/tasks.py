"""What the training loop needs to know about a job.

The task of giving each pixel a class.

The task of giving a whole image a class.
"""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F
from torch.optim.swa_utils import update_bn

from rsnas.card import IGNORE_INDEX, MAX_CLASSIFIED_SIDE, ModelCard, Thresholds, output_names
from rsnas.datasets.image_folder import ImageFolder
from rsnas.datasets.segmentation import Dataset, Example
from rsnas.errors import RsnasError, UsageError
from rsnas.inference.model import fill_and_pad
from rsnas.nets.base import Net
from rsnas.records import Progress
from rsnas.training import distributed, losses
from rsnas.training.data import (
    NO_IMAGERY,
    UNLABELLED,
    CachedExample,
    CropSampler,
    ImageSampler,
    band_statistics,
    checksum,
    store_arrays,
    store_examples,
)
from rsnas.training.distillation import Teacher
from rsnas.training.recipes import FLIPS, Recipe
from rsnas.training.validation import Predictor, Validator
from rsnas.utils.threads import available_cores, in_batches, map_ahead

Batch = tuple[Tensor, Tensor]  # normalised images, and their targets


class Task(Protocol):
    recipe: Recipe
    card: ModelCard  # describes the data; whoever trains a net fills in the rest
    held_out: list[CachedExample]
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


_PLAIN_SIDE, _PLAIN_CROPS = 256, 16  # as many batches as crops in each, at most


class Segmentation:
    def __init__(self, dataset: Dataset, recipe: Recipe, scratch: Path, progress: Progress) -> None:
        self.recipe = recipe
        kind, classes = dataset.encoding.kind, dataset.encoding.classes
        train, self.held_out = (_load(dataset, s, scratch, progress) for s in ("train", "val"))
        self._train = train
        self.checksum = checksum(train + self.held_out)
        mean, std = band_statistics(train)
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
            std=std,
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
            answered = distributed.map_in_turns(lambda e: teacher.answer(e.patch()), self._train)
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

    def _sampler(self, examples: list[CachedExample]) -> CropSampler:
        card, augmentation = self.card, self.recipe.augmentation
        if card.kind == "cover":  # which is told by its colours
            augmentation = replace(augmentation, band_mixing=0)
        statistics = (card.mean, card.std)
        return CropSampler(examples, statistics, self.recipe.crop_size, augmentation)

    def _plain_images(self, net: Net) -> Iterator[Tensor]:
        """Unaugmented, and large, since the edges of small crops skew the statistics."""
        side = int(median(min(example.target.shape) for example in self._train))
        largest = max(min(side - side % 32, _PLAIN_SIDE), 32)
        size = self.recipe.crop_size if net.is_windowed else largest
        sampler = CropSampler(self._train, (self.card.mean, self.card.std), size, FLIPS)
        for number in range(min(math.ceil(sampler.crops_per_epoch() / _PLAIN_CROPS), _PLAIN_CROPS)):
            yield torch.from_numpy(sampler.draw(_PLAIN_CROPS, 0, number).images).permute(0, 3, 1, 2)


def _load(dataset: Dataset, split: str, scratch: Path, progress: Progress) -> list[CachedExample]:
    def examples() -> Iterator[Example]:
        pairs = dataset.splits[split]
        for done, pair in enumerate(pairs):
            progress(f"reading {split} images", done / len(pairs))
            yield from dataset.read(pair)

    stored = store_examples(examples(), dataset.encoding.kind, scratch)
    if not stored:
        raise RsnasError(f"{dataset.path}: no {split} image has labelled imagery; check the labels")
    has_class = (((example.target > 0) & (example.target < UNLABELLED)).any() for example in stored)
    if split == "train" and not any(has_class):
        name = dataset.encoding.classes[0].name
        raise RsnasError(f"{dataset.path}: the training labels are all {name}; check the labels")
    return stored


# More than this adds time to each check but no certainty.
_MAX_VALIDATED = 5000


class Classification:
    """An example's target holds its class wherever it has imagery."""

    def __init__(
        self, dataset: ImageFolder, recipe: Recipe, scratch: Path, progress: Progress
    ) -> None:
        self.recipe, size = recipe, recipe.crop_size
        if size > MAX_CLASSIFIED_SIDE:
            raise UsageError(f"--crop-size {size}: give a classifier {MAX_CLASSIFIED_SIDE} at most")
        train, val = (_load_images(dataset, s, size, scratch, progress) for s in ("train", "val"))
        self.held_out = val[:: 1 + len(val) // _MAX_VALIDATED]
        self.checksum = checksum(train + self.held_out)
        mean, std = statistics = band_statistics(train)
        self.card = ModelCard(
            task="classification",
            kind="cover",
            classes=dataset.classes,
            imagery=dataset.imagery,
            mean=mean,
            std=std,
            size_multiple=1,
            image_size=dataset.image_size,
            input_size=size,
            outputs=output_names("cover", dataset.classes),
            parameters=0,
        )
        self._sampler = ImageSampler(train, statistics, size, recipe.augmentation)
        self.batches_per_epoch = len(train) / recipe.batch_size

    def batch(self, seed: int, number: int) -> Batch:
        images, targets, *_ = self._sampler.draw(self.recipe.batch_size, seed, number)
        classes = torch.from_numpy(targets.min(axis=(1, 2)).astype(np.int64))
        return torch.from_numpy(images).permute(0, 3, 1, 2), classes

    def wear_after(self, epochs: float) -> float:
        return self._sampler.wear_after(epochs)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        smoothing = self.recipe.label_smoothing
        total = F.cross_entropy(
            outputs, targets, ignore_index=NO_IMAGERY, reduction="sum", label_smoothing=smoothing
        )
        return total / len(targets)

    def validate(self, net: Net) -> dict[str, float]:
        predictor, size, right = Predictor(net, self.card), self.recipe.batch_size, 0
        for examples in in_batches(self.held_out, size):
            probs = predictor.run(fill_and_pad([e.patch() for e in examples], self.card))
            right += int((probs.argmax(axis=1) == [e.target.min() for e in examples]).sum())
        return dict.fromkeys(("accuracy", "score"), right / len(self.held_out))

    def calibrate(self, net: Net) -> tuple[Thresholds, dict[str, float]]:
        return self.card.thresholds, self.validate(net)


def _load_images(
    dataset: ImageFolder, split: str, size: int, scratch: Path, progress: Progress
) -> list[CachedExample]:
    def read(labelled: tuple[Path, int]) -> Example:
        patch = dataset.read(labelled[0], size)
        return Example(
            patch, np.where(patch.valid, np.uint8(labelled[1]), np.uint8(IGNORE_INDEX)), None
        )

    def examples() -> Iterator[Example]:
        images = dataset.splits[split]
        for done, example in enumerate(map_ahead(read, images, available_cores())):
            progress(f"reading {split} images", done / len(images))
            yield example

    stored = store_examples(examples(), "cover", scratch)
    if not stored:
        raise RsnasError(f"{dataset.path}: its {split} images are all nodata; check their tags")
    return stored
