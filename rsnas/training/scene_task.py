"""The task of `rsnas finetune`: a few labels, and a teacher's predictions on the ground around.

A net that trains on a hundred buildings alone learns them by heart, and gets worse elsewhere even
while their held-out neighbours score better. So most crops of a batch are of unlabelled ground.

But a teacher would then drown out the labels wherever it shares the mistake that they correct. So a
short first stage trains on the labelled tiles alone, and what it learns may revise the teacher.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rsnas.card import Kind, ModelCard, Thresholds
from rsnas.nets.base import Net
from rsnas.nets.spec import Architecture, ArchSpec
from rsnas.training import losses
from rsnas.training.data.cache import UNLABELLED, BandStatistics, checksum
from rsnas.training.data.sampling import CropBatch, CropSampler
from rsnas.training.data.scene_examples import SceneExamples
from rsnas.training.finetune import for_few_labels
from rsnas.training.recipes import Augmentation, Recipe, segmentation_recipe
from rsnas.training.tasks import Batch, to_tensor
from rsnas.training.validation import Validator


class Stage(NamedTuple):
    """The settings of one stage of fine-tuning.

    Attributes:
        lr_scale: The factor on the learning rate of training from scratch.
        labelled_fraction: The fraction of the crops that are of labelled tiles.
        teacher_weight: The weight of a pixel that has only the teacher's probabilities.
        augmentation: The random changes to each crop.
    """

    lr_scale: float
    labelled_fraction: float
    teacher_weight: float
    augmentation: Augmentation


_AUGMENTATION = Augmentation(overhang_fraction=0)
LABELS_STAGE = Stage(
    lr_scale=1 / 16, labelled_fraction=1, teacher_weight=0.5, augmentation=_AUGMENTATION
)
DISTILLATION_STAGE = Stage(
    lr_scale=1 / 8,
    labelled_fraction=0.25,
    teacher_weight=1,
    # The net is for these very scenes, so it gains little from imitations of others.
    augmentation=_AUGMENTATION.replace(
        max_zoom=1.1,
        rotation_prob=0.2,
        contrast=0.1,
        brightness=0.1,
        color_jitter=0.03,
        blur_prob=0,
    ),
)


class SceneTask:
    """Fine-tunes a segmenter on scenes.

    Args:
        examples: The tiles of the scenes.
        card: The card of the exported starting model.
        architecture: Its architecture.
        stage: The settings.

    Attributes:
        validator: Scores a net or a model on the held-out cells.
    """

    def __init__(
        self, examples: SceneExamples, card: ModelCard, architecture: Architecture, *, stage: Stage
    ) -> None:
        self.card = card
        self.recipe = _recipe(architecture, card, stage)
        self._stage = stage
        self.val_examples = examples.validation
        self.checksum = checksum(examples.labelled + examples.validation)
        size = self.recipe.crop_size
        self.validator = Validator(self.val_examples, card, size)
        statistics = BandStatistics(card.mean, card.std)
        self._labelled, self._unlabelled = (
            CropSampler(part, statistics, size=size, augmentation=self.recipe.augmentation)
            for part in (examples.labelled, examples.unlabelled or examples.labelled)
        )
        crops = self._labelled.crops_per_epoch() + self._unlabelled.crops_per_epoch()
        self.batches_per_epoch = crops / self.recipe.batch_size

    def batch(self, seed: int, number: int) -> Batch:
        """Return crops of labelled and of unlabelled ground, which depend only on the arguments."""
        size = self.recipe.batch_size
        count = round(self._stage.labelled_fraction * size)
        parts = [self._labelled.draw(count, seed, 2 * number)]
        if count < size:
            parts.append(self._unlabelled.draw(size - count, seed, 2 * number + 1))
        crops = CropBatch(*map(np.concatenate, zip(*parts, strict=True)))
        targets = _targets(crops, self.card.kind, self._stage.teacher_weight)
        return to_tensor(crops.images), torch.from_numpy(targets)

    def reg_strength(self, epochs: float) -> float:
        """Return 0, because the teacher is the regularization."""
        return 0

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the loss for buildings or for land cover."""
        return losses.segmentation_loss(logits, targets, self.card.kind)

    def validate(self, net: Net) -> dict[str, float]:
        """Return the metrics on the held-out cells, and their mean as `score`."""
        return self.validator.scores(net)

    def calibrate(self, net: Net) -> tuple[Thresholds, dict[str, float]]:
        """Return the start's thresholds and the metrics. So few cells cannot choose better ones."""
        return self.card.thresholds, self.validate(net)


def _recipe(architecture: Architecture, card: ModelCard, stage: Stage) -> Recipe:
    has_backbone = isinstance(architecture, ArchSpec) and architecture.backbone is not None
    recipe = segmentation_recipe(architecture, "quick", pretrained=has_backbone)
    size = card.window or recipe.crop_size
    return for_few_labels(recipe, stage.lr_scale).replace(
        crop_size=size, augmentation=stage.augmentation
    )


def _targets(crops: CropBatch, kind: Kind, teacher_weight: float) -> NDArray[Any]:
    """Return the labels as they are, and the teacher's probabilities wherever there are none."""
    is_unlabelled = (crops.targets == UNLABELLED)[:, None]
    if kind == "cover":
        classes = np.arange(crops.teacher_probs.shape[1])[:, None, None]
        soft_targets = teacher_weight * crops.teacher_probs
        return np.where(is_unlabelled, soft_targets, crops.targets[:, None] == classes)
    planes = losses.building_targets(crops.targets)
    building, outline, weight = np.split(planes, 3, axis=1)
    teacher_building, teacher_outline = np.split(crops.teacher_probs, 2, axis=1)
    # Inside a block of a plain mask, only the teacher knows of party walls.
    may_be_wall = (building > outline) & crops.has_merged_instances[:, None, None, None]
    np.copyto(building, teacher_building, where=is_unlabelled)
    np.copyto(outline, teacher_outline, where=is_unlabelled | may_be_wall)
    weight[is_unlabelled] = teacher_weight
    return planes
