"""The task of giving a whole image a class."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from rsnas.card import MAX_CLASSIFIER_INPUT_SIZE, ModelCard, Thresholds, output_names
from rsnas.datasets.image_folder import ImageFolder
from rsnas.errors import UsageError
from rsnas.inference.model import fill_and_pad
from rsnas.nets.base import Net
from rsnas.records import Progress
from rsnas.training.data.cache import (
    NO_IMAGERY,
    checksum,
)
from rsnas.training.data.loading import (
    read_images,
)
from rsnas.training.data.sampling import ImageSampler
from rsnas.training.recipes import Recipe
from rsnas.training.tasks import Batch, choose_statistics, to_tensor
from rsnas.training.validation import Predictor
from rsnas.utils.threads import in_batches

# More images than this add time to each validation, but no certainty.
_MAX_VALIDATION_IMAGES = 5000


class Classification:
    """The task of giving a whole image a class. Making one reads and caches the dataset.

    Args:
        dataset: The images of each class.
        recipe: The settings of the training. Images are resized to its `crop_size`.
        scratch: The folder for the cache.
        progress: Is told how much has been read.
        start: The card of the model to fine-tune, if any.
    """

    def __init__(
        self,
        dataset: ImageFolder,
        recipe: Recipe,
        scratch: Path,
        progress: Progress,
        *,
        start: ModelCard | None = None,
    ) -> None:
        self.recipe = recipe
        size = recipe.crop_size
        if size > MAX_CLASSIFIER_INPUT_SIZE:
            raise UsageError(
                f"--crop-size {size}: give a classifier {MAX_CLASSIFIER_INPUT_SIZE} at most"
            )
        train = read_images(dataset, "train", scratch, size=size, progress=progress)
        val = read_images(dataset, "val", scratch, size=size, progress=progress)
        stride = 1 + len(val) // _MAX_VALIDATION_IMAGES
        self.val_examples = val[::stride]
        self.checksum = checksum(train + self.val_examples)
        statistics = choose_statistics(train, dataset.imagery, start)
        self.card = ModelCard(
            task="classification",
            kind="cover",
            classes=dataset.classes,
            imagery=dataset.imagery,
            mean=statistics.mean,
            std=statistics.std,
            size_multiple=1,
            image_size=dataset.image_size,
            input_size=size,
            outputs=output_names("cover", dataset.classes),
            parameters=0,
        )
        self._sampler = ImageSampler(train, statistics, size=size, augmentation=recipe.augmentation)
        self.batches_per_epoch = len(train) / recipe.batch_size

    def batch(self, seed: int, number: int) -> Batch:
        """Return a batch of augmented images and their classes."""
        images, labels = self._sampler.draw(self.recipe.batch_size, seed, number)
        return to_tensor(images), torch.from_numpy(labels)

    def reg_strength(self, epochs: float) -> float:
        """Return the regularization strength after so many epochs."""
        return self._sampler.reg_strength(epochs)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the cross-entropy with label smoothing, averaged over the batch."""
        # Summed, because the mean of a batch whose images are all ignored would be NaN.
        total = F.cross_entropy(
            logits,
            targets,
            ignore_index=NO_IMAGERY,
            reduction="sum",
            label_smoothing=self.recipe.label_smoothing,
        )
        return total / len(targets)

    def validate(self, net: Net) -> dict[str, float]:
        """Return the accuracy, which is also the `score`."""
        predictor = Predictor(net, self.card)
        correct = 0
        for examples in in_batches(self.val_examples, self.recipe.batch_size):
            images = fill_and_pad([example.patch() for example in examples], self.card)
            predicted = predictor.run(images).argmax(axis=1)
            correct += int((predicted == [example.label for example in examples]).sum())
        accuracy = correct / len(self.val_examples)
        return {"accuracy": accuracy, "score": accuracy}

    def calibrate(self, net: Net) -> tuple[Thresholds, dict[str, float]]:
        """Return the default thresholds and the metrics. A classifier has nothing to tune."""
        return self.card.thresholds, self.validate(net)
