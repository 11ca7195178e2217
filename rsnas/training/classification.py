"""The task of giving a whole image a class."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rsnas.card import IGNORED, MAX_CLASSIFIED_SIDE, ModelCard, Thresholds, output_names
from rsnas.datasets.class_folders import ClassFolders
from rsnas.datasets.dataset import Example
from rsnas.errors import RsnasError, UsageError
from rsnas.inference.model import fill_and_pad
from rsnas.nets.base import Net
from rsnas.parallel import available_cores, in_batches, map_ahead
from rsnas.progress import Progress
from rsnas.training.predictor import Predictor
from rsnas.training.recipe import Recipe
from rsnas.training.sampling import ImageSampler
from rsnas.training.store import NO_IMAGERY, Stored, band_statistics, checksum, store_examples
from rsnas.training.task import Batch

# More than this adds time to each check but no certainty.
_MAX_VALIDATED = 5000


class Classification:
    """An example's target holds its class wherever it has imagery."""

    def __init__(
        self, dataset: ClassFolders, recipe: Recipe, scratch: Path, progress: Progress
    ) -> None:
        self.recipe, size = recipe, recipe.crop_size
        if size > MAX_CLASSIFIED_SIDE:
            raise UsageError(f"--crop-size {size}: give a classifier {MAX_CLASSIFIED_SIDE} at most")
        train, val = (_load(dataset, s, size, scratch, progress) for s in ("train", "val"))
        self.held_out = val[:: 1 + len(val) // _MAX_VALIDATED]
        self.checksum = checksum(train + self.held_out)
        mean, deviation = statistics = band_statistics(train)
        self.card = ModelCard(
            task="classification",
            kind="cover",
            classes=dataset.classes,
            imagery=dataset.imagery,
            mean=mean,
            deviation=deviation,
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
            chances = predictor.run(fill_and_pad([e.patch() for e in examples], self.card))
            right += int((chances.argmax(axis=1) == [e.target.min() for e in examples]).sum())
        return dict.fromkeys(("accuracy", "score"), right / len(self.held_out))

    def calibrate(self, net: Net) -> tuple[Thresholds, dict[str, float]]:
        return self.card.thresholds, self.validate(net)


def _load(
    dataset: ClassFolders, split: str, size: int, scratch: Path, progress: Progress
) -> list[Stored]:
    def read(labelled: tuple[Path, int]) -> Example:
        patch = dataset.read(labelled[0], size)
        return Example(patch, np.where(patch.valid, np.uint8(labelled[1]), np.uint8(IGNORED)), None)

    def examples() -> Iterator[Example]:
        images = dataset.splits[split]
        for done, example in enumerate(map_ahead(read, images, available_cores())):
            progress(f"reading {split} images", done / len(images))
            yield example

    stored = store_examples(examples(), "cover", scratch)
    if not stored:
        raise RsnasError(f"{dataset.path}: its {split} images are all nodata; check their tags")
    return stored
