"""What the trainer needs of a task, and the task of segmenting a dataset."""

import copy
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim.swa_utils import update_bn

from rsnas.card import ImagerySpec, ModelCard, Thresholds, output_names
from rsnas.datasets.mixture import Mixture
from rsnas.imagery.preprocess import needs_stretch
from rsnas.imagery.raster import RGB
from rsnas.nets.base import Net
from rsnas.records import Progress
from rsnas.training import distributed, losses
from rsnas.training.data.cache import (
    UNLABELLED,
    BandStatistics,
    CachedExample,
    band_statistics,
    cache_arrays,
    checksum,
)
from rsnas.training.data.label_refinement import refine_labels
from rsnas.training.data.loading import (
    read_training_examples,
    read_validation_examples,
)
from rsnas.training.data.partial_labels import ignore_unlabelled_buildings, predicted_instances
from rsnas.training.data.sampling import CropSampler
from rsnas.training.distillation import Teacher
from rsnas.training.recipes import CROP_MULTIPLE, FLIPS, Augmentation, Recipe
from rsnas.training.validation import Validator

# Normalised images of shape (batch, bands, height, width), and their targets.
Batch = tuple[Tensor, Tensor]

# The unaugmented crops from which a finished net's BatchNorm statistics are recomputed.
_BN_MAX_CROP_SIZE = 256
_BN_BATCH_SIZE = 16
_BN_MAX_BATCHES = 16
_MAX_FEW_PIXELS = 4_000_000
# The pixels by which the estimated labelled area reaches beyond the outermost labels, at 0.3 m.
_HULL_MARGIN = 50

_log = logging.getLogger(__name__)


class Task(Protocol):
    """What the trainer needs to know about a dataset and what is to be learned from it.

    Attributes:
        recipe: The settings of the training.
        card: Describes the data. Whoever trains a net fills in the rest.
        val_examples: The validation split.
        batches_per_epoch: The number of batches that cover the training split once.
        checksum: Of the training and validation data, to tell whether a run may resume.
    """

    recipe: Recipe
    card: ModelCard
    val_examples: list[CachedExample]
    batches_per_epoch: float
    checksum: int

    def batch(self, seed: int, number: int) -> Batch:
        """Return a training batch, which depends only on the arguments."""

    def reg_strength(self, epochs: float) -> float:
        """Return the strength, in [0, 1], of the regularization against overfitting by then."""

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the loss of a batch."""

    def validate(self, net: Net) -> dict[str, float]:
        """Return the validation metrics. Checkpoints are chosen by the one named `score`."""

    def calibrate(self, net: Net) -> tuple[Thresholds, dict[str, float]]:
        """Tune a finished net on the validation split, and return its thresholds and metrics."""


class Segmentation:
    """The task of giving each pixel a class. Making one reads and caches the dataset.

    Args:
        mixture: The datasets.
        recipe: The settings of the training.
        scratch: The folder for the cache.
        progress: Is told how much has been read.
        start: The card of the model to fine-tune, if any. With the same classes, the datasets are
            matched to it, and what it says of running the model is kept.

    Attributes:
        samplers: The sampler of the `train` and of the `val` split.
    """

    def __init__(
        self,
        mixture: Mixture,
        recipe: Recipe,
        scratch: Path,
        progress: Progress,
        *,
        start: ModelCard | None = None,
    ) -> None:
        encoding = mixture.encoding
        outputs = output_names(encoding.kind, encoding.classes)
        inherited: dict[str, Any] = {}
        if start and start.outputs == outputs:
            mixture = mixture.for_model(start.imagery)
            inherited = _inherited_fields(start)
        imagery = mixture.imagery
        if not (start and inherited and imagery.pixel_size == start.imagery.pixel_size):
            imagery = _widen_pixel_sizes(imagery, recipe.augmentation)
        self.recipe = recipe
        self._train_examples = read_training_examples(mixture, recipe, scratch, progress=progress)
        self.val_examples = read_validation_examples(mixture, scratch, progress=progress)
        self.checksum = checksum(self._train_examples + self.val_examples)
        self._statistics = choose_statistics(self._train_examples, imagery, start)
        self.card = ModelCard(
            kind=encoding.kind,
            classes=encoding.classes,
            imagery=imagery,
            mean=self._statistics.mean,
            std=self._statistics.std,
            size_multiple=1,
            outputs=outputs,
            parameters=0,
            **inherited,
        )
        self._augmentation = _suit_augmentation(recipe.augmentation, self.card)
        self._validator = Validator(self.val_examples, self.card, recipe.crop_size)
        self.samplers = {
            "train": self._make_sampler(self._train_examples),
            "val": self._make_sampler(self.val_examples),
        }
        self.batches_per_epoch = self.samplers["train"].crops_per_epoch() / recipe.batch_size

    @property
    def has_few_labels(self) -> bool:
        """Whether a trained net would learn the training split by heart within minutes."""
        examples = self._train_examples + self.val_examples
        return sum(example.target.size for example in examples) <= _MAX_FEW_PIXELS

    @property
    def trains_on_gray(self) -> bool:
        """Whether some crops are turned panchromatic."""
        domain = self._augmentation.domain_augmentation
        return domain is not None and domain.gray_prob > 0

    def ignore_unlabelled_buildings(self, net: Net) -> bool:
        """Withdraw doubtful background under the buildings that a trained net finds.

        Returns:
            Whether the labels are partial. Images that are labelled all over never are.
        """
        examples = self._train_examples + self.val_examples
        if not any((example.target == UNLABELLED).any() for example in examples):
            return False
        thresholds = self.card.thresholds
        probs = Validator(examples, self.card, self.recipe.crop_size).predict(net)
        predictions = [
            predicted_instances(p, e, thresholds) for p, e in zip(probs, examples, strict=True)
        ]
        examples, is_partial = ignore_unlabelled_buildings(examples, predictions, _HULL_MARGIN)
        count = len(self._train_examples)
        self._train_examples = examples[:count]
        self.val_examples = examples[count:]
        self._validator = Validator(self.val_examples, self.card, self.recipe.crop_size)
        self.samplers["train"] = self._make_sampler(self._train_examples)
        return is_partial

    def distill_from(
        self, teacher: Teacher, scratch: Path, progress: Progress, *, refine: bool = False
    ) -> None:
        """Cache a teacher's predictions, and blend them into the targets from now on.

        Each example is predicted once, and the result is warped with every crop. Running the
        teacher on the crops themselves would take most of the training time. With `refine`, the
        predictions also correct the building labels.
        """
        examples = self._train_examples

        def predictions() -> Iterator[NDArray[np.uint8]]:
            results = distributed.map_across_ranks(lambda e: teacher.segment(e.patch()), examples)
            for done, probs in enumerate(results):
                progress("computing teacher predictions", done / len(examples))
                yield probs

        pairs = list(zip(examples, cache_arrays(predictions(), scratch), strict=True))
        with_teacher = [example._replace(teacher_probs=probs) for example, probs in pairs]
        if refine:
            targets = (refine_labels(example.target, probs[0]) for example, probs in pairs)
            refined = zip(with_teacher, cache_arrays(targets, scratch), strict=True)
            with_teacher = [example._replace(target=target) for example, target in refined]
        self.samplers["train"] = self._make_sampler(with_teacher)

    def batch(self, seed: int, number: int, split: str = "train") -> Batch:
        """Return a batch of augmented crops, which depends only on the arguments."""
        crops = self.samplers[split].draw(self.recipe.batch_size, seed, number)
        targets = losses.make_targets(crops, self.card.kind)
        return to_tensor(crops.images), torch.from_numpy(targets)

    def reg_strength(self, epochs: float) -> float:
        """Return the regularization strength, which ramps up later for a large dataset."""
        return self.samplers["train"].reg_strength(epochs)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the loss for buildings or for land cover."""
        return losses.segmentation_loss(logits, targets, self.card.kind)

    def validate(self, net: Net) -> dict[str, float]:
        """Return the validation metrics, and their mean as `score`."""
        return self._validator.scores(net)

    def calibrate(self, net: Net) -> tuple[Thresholds, dict[str, float]]:
        """Tune the thresholds, and return them with their metrics.

        It also tries BatchNorm statistics of unaugmented imagery, which is what the net will be
        given, and leaves them in the net if they score better.
        """
        thresholds, scores = self._validator.best_thresholds(net)
        weights = copy.deepcopy(net.state_dict())
        update_bn(self._unaugmented_images(net), net, next(net.parameters()).device)
        new_thresholds, new_scores = self._validator.best_thresholds(net)
        _log.debug(
            "score %.4f with BatchNorm statistics of augmented crops, %.4f of unaugmented ones",
            scores["score"],
            new_scores["score"],
        )
        if new_scores["score"] > scores["score"]:
            return new_thresholds, new_scores
        net.load_state_dict(weights)
        return thresholds, scores

    def _make_sampler(self, examples: list[CachedExample]) -> CropSampler:
        size = self.recipe.crop_size
        return CropSampler(examples, self._statistics, size=size, augmentation=self._augmentation)

    def _unaugmented_images(self, net: Net) -> Iterator[Tensor]:
        """Yield batches of large crops, because the edges of small ones skew the statistics."""
        if net.is_windowed:
            size = self.recipe.crop_size
        else:
            side = int(median(min(example.target.shape) for example in self._train_examples))
            size = max(min(side - side % CROP_MULTIPLE, _BN_MAX_CROP_SIZE), CROP_MULTIPLE)
        sampler = CropSampler(self._train_examples, self._statistics, size=size, augmentation=FLIPS)
        batches = min(math.ceil(sampler.crops_per_epoch() / _BN_BATCH_SIZE), _BN_MAX_BATCHES)
        for number in range(batches):
            yield to_tensor(sampler.draw(_BN_BATCH_SIZE, seed=0, number=number).images)


def _inherited_fields(start: ModelCard) -> dict[str, Any]:
    """Return the fields of a segmenter's card that hold after fine-tuning too."""
    halo = 0 if start.window else start.halo  # a window follows from the new crops
    return {"description": start.description, "halo": halo, "thresholds": start.thresholds}


def choose_statistics(
    examples: list[CachedExample], imagery: ImagerySpec, start: ModelCard | None
) -> BandStatistics:
    """Return the statistics of the examples, or those of a model to fine-tune on like imagery.

    Other statistics would change what its weights compute.
    """
    if (
        start
        and imagery.bands == start.imagery.bands
        and not needs_stretch(imagery.values, start.imagery.values)
    ):
        return BandStatistics(start.mean, start.std)
    return band_statistics(examples)


def to_tensor(images: NDArray[np.float32]) -> Tensor:
    """View (batch, height, width, bands) as torch's order of axes, with channels last in memory."""
    return torch.from_numpy(images).permute(0, 3, 1, 2)


def _suit_augmentation(augmentation: Augmentation, card: ModelCard) -> Augmentation:
    """Turn off the augmentations that would make these classes or bands meaningless."""
    domain = augmentation.domain_augmentation
    if domain and card.imagery.bands != RGB:
        domain = domain.replace(gray_prob=0, hue_prob=0)
    if card.kind == "buildings":
        return augmentation.replace(domain_augmentation=domain)
    # Land-cover classes are told apart by their colours, and none of them is a background.
    if domain:
        domain = domain.replace(
            gray_prob=0,
            hue_prob=0,
            cloud_prob=0,
            fill_prob=0,
            open_ground_prob=0,
            repainting_prob=0,
        )
    return augmentation.replace(band_mixing=0.0, domain_augmentation=domain)


def _widen_pixel_sizes(imagery: ImagerySpec, augmentation: Augmentation) -> ImagerySpec:
    """Return the imagery with the range of pixel sizes that augmentation prepares a net for."""
    if not imagery.pixel_size:
        return imagery
    sizes = augmentation.supported_pixel_sizes(*imagery.pixel_size)
    rounded = tuple(float(f"{size:.3g}") for size in sizes)
    return imagery.model_copy(update={"pixel_size": rounded})
