"""Evaluate a model: run it over a dataset's split, and pool the metrics of all its images."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rsnas.card import IGNORE_INDEX, ModelCard
from rsnas.config.groups import PolygonOptions
from rsnas.config.values import Split
from rsnas.datasets.image_folder import (
    class_split_folders,
    hold_out_per_class,
    images_by_class,
    is_image_folder,
)
from rsnas.datasets.imagery_scan import open_with_band_order
from rsnas.datasets.segmentation import evaluation_split, is_dataset, open_dataset, split_folders
from rsnas.errors import RsnasError
from rsnas.evaluation.comparison import Comparison
from rsnas.evaluation.inputs import GroundTruth, open_prediction
from rsnas.evaluation.metrics import ClassificationMetrics, ConfusionMatrix, PixelScores
from rsnas.evaluation.objects import ObjectCounts, match_instances
from rsnas.evaluation.plots import draw_confusion
from rsnas.evaluation.totals import Totals
from rsnas.imagery.grid import ASSUMED_PIXEL_SIZE
from rsnas.imagery.raster import RGB
from rsnas.imagery.scene import Scene
from rsnas.inference.classifier import Classifier, predict_images
from rsnas.inference.model import Model, predict_classes
from rsnas.polygonize.instances import separate_instances
from rsnas.records import Failure, Progress
from rsnas.results.evaluate import ClassifierScores, SegmentationScores

# Segments a scene, with the pixel size to declare if it has none. The context gives the file of the
# polygons or, without them, of the mask.
Segmenter = Callable[[Scene, float | None], AbstractContextManager[Path]]

_MAX_LISTED_CLASSES = 12

_log = logging.getLogger(__name__)


class SegmentationMetrics:
    """The pixel metrics and, for buildings, the object metrics of a model over many images.

    Training, search and export measure a model with this, since it is far quicker than making
    polygons. A pixel is taken to have the card's finest size, which is that of the training data.

    Attributes:
        confusion: The confusion matrix of the labelled pixels.
        objects: The counts of matched, predicted and ground-truth buildings.
    """

    def __init__(self, card: ModelCard) -> None:
        self._card = card
        self.confusion = ConfusionMatrix(len(card.classes))
        self.objects = ObjectCounts()
        self._pixel_area = min(card.imagery.pixel_size or [ASSUMED_PIXEL_SIZE]) ** 2
        self._min_pixels = max(1, round(PolygonOptions().min_area / self._pixel_area))

    def add(
        self, truth: NDArray[Any], labelled: NDArray[np.bool_], probs: NDArray[np.uint8]
    ) -> None:
        """Count one image.

        Args:
            truth: The class indices or, for buildings, the instance IDs, of shape (H, W).
            labelled: Where the ground truth is known, of shape (H, W).
            probs: The probabilities times 255, of shape (outputs, H, W).
        """
        if self._card.kind == "buildings":
            predicted = self._predict_instances(probs, labelled)
            self.objects += match_instances(truth * labelled, predicted, self._min_pixels)
            truth = truth > 0
        true_classes = np.where(labelled, truth, np.uint8(IGNORE_INDEX)).astype(np.uint8)
        self.confusion.add(true_classes, predict_classes(self._card, probs))

    def pixel_scores(self) -> PixelScores:
        """Return the pixel metrics of all the images counted so far."""
        return self.confusion.scores([label.name for label in self._card.classes])

    def summary(self) -> dict[str, float]:
        """Return the metrics by which models are compared, the IoU first. Undefined ones are 0."""
        scores = self.pixel_scores()
        if self._card.kind == "cover":
            return {"mean_iou": scores.mean_iou or 0}
        return {"building_iou": scores.iou["building"] or 0, "object_f1": self.objects.f1 or 0}

    def _predict_instances(
        self, probs: NDArray[np.uint8], labelled: NDArray[np.bool_]
    ) -> NDArray[np.int32]:
        """Return the instance IDs of the buildings. As in `segment`, all count, however unsure."""
        building, outline = probs
        return separate_instances(
            building * labelled, outline, self._card.thresholds, pixel_area=self._pixel_area
        )


def evaluate_segmenter(
    model: Model,
    truth: GroundTruth,
    segment: Segmenter,
    *,
    split: Split | None,
    resolution: float | None,
    progress: Progress,
) -> SegmentationScores:
    """Return the metrics of what `rsnas segment` gives with a model for a dataset's images.

    Args:
        model: The model.
        truth: A dataset with images/ and labels/.
        segment: Runs the model.
        split: The split to use; None for test, else val, else the whole dataset.
        resolution: The pixel size in metres of images without georeferencing.
        progress: Called for each image.
    """
    card = model.card
    if not is_dataset(truth.path):
        raise RsnasError(
            f"{truth.path}: a model is evaluated on a dataset, with images/ and labels/; to use "
            "these labels, run rsnas segment and evaluate its output"
        )
    if resolution and card.imagery.pixel_size is None:
        raise RsnasError(
            f"{model.path}: its pixel size is unknown and nothing is resampled for it, so "
            "--resolution does not apply; drop it"
        )
    chosen_split, split_name = evaluation_split(truth.path, split_folders(truth.path), split)
    spec = truth.spec_for(model.path, card)
    dataset = open_dataset(truth.path, spec, [chosen_split], resolution=resolution)
    lookup = truth.match_classes(dataset.encoding, model.path, card)
    pairs = dataset.splits[chosen_split]
    _log.info(
        "%s: evaluating on %d images (%s) of %s", model.path, len(pairs), split_name, truth.path
    )

    declared = dataset.imagery.pixel_size[0] if dataset.imagery.pixel_size else None
    # As in `segment`, a net that was trained on default tags takes the bands in order, and bands
    # whose order is unknown do not pass for named ones.
    is_settled = all(dataset.imagery.bands) and card.imagery.bands != (*RGB, None)
    band_order = dataset.band_order if is_settled else None
    totals = Totals(card.kind, card.classes)
    for done, files in enumerate(pairs):
        progress(f"evaluating {model.path.name}", done / len(pairs))
        with ExitStack() as stack:
            scene = stack.enter_context(open_with_band_order(files.image, band_order))
            resolution = None if scene.grid.pixel_size else declared
            result = stack.enter_context(segment(scene, resolution))
            prediction = stack.enter_context(open_prediction(result, truth))
            # A mask does not tell buildings from land cover with the same two classes.
            prediction = replace(
                prediction, path=files.image, kind=card.kind, resolution=resolution
            )
            with dataset.labels_of(files).align(files.image, scene.grid, prediction.grid) as labels:
                totals.add(Comparison(prediction, labels, lookup, progress=lambda fraction: None))
    totals.notes = model.notes
    return totals.scores(model.path, split=split_name)


def evaluate_classifier(
    classifier: Classifier,
    dataset: Path,
    *,
    split: Split | None,
    plot: Path | None,
    progress: Progress,
) -> ClassifierScores:
    """Return a classifier's metrics on a dataset.

    Args:
        classifier: The classifier.
        dataset: A folder of images for each class. The folders are matched to the model's classes
            by name, so some classes may be missing.
        split: The split to use; None for test, else val, else the whole dataset.
        plot: Where to draw the confusion matrix, as a PNG.
        progress: Called for each image.
    """
    split_name, class_images = _split_images(dataset, split)
    names = classifier.card.outputs
    if unknown := [name for name in class_images if name not in names]:
        listed = ", ".join(names[:_MAX_LISTED_CLASSES])
        if len(names) > _MAX_LISTED_CLASSES:
            listed += ", ..."
        raise RsnasError(
            f"{dataset}: has the class '{unknown[0]}', which {classifier.path} lacks; name the "
            f"folders as its classes: {listed}"
        )
    labels = {image: names.index(name) for name, images in class_images.items() for image in images}
    _log.info(
        "%s: evaluating on %d images (%s) of %s", classifier.path, len(labels), split_name, dataset
    )

    metrics = ClassificationMetrics(len(names))
    predictions = predict_images(classifier, labels)
    for done, (label, prediction) in enumerate(zip(labels.values(), predictions, strict=True)):
        progress(f"evaluating {classifier.path.name}", done / len(labels))
        if isinstance(prediction, Failure):
            # Metrics of only the readable images would be mistaken for those of the whole split.
            raise RsnasError(prediction.error)
        metrics.add(label, prediction.probs)
    if plot:
        draw_confusion(plot, metrics.matrix, names)

    class_scores = zip(names, metrics.class_scores(), strict=True)
    return ClassifierScores(
        input=str(classifier.path),
        split=split_name,
        images=len(labels),
        accuracy=metrics.accuracy,
        top5_accuracy=metrics.top5_accuracy,
        mean_f1=metrics.mean_f1,
        classes={name: scores.to_record() for name, scores in class_scores},
        notes=classifier.notes,
    )


def _split_images(dataset: Path, split: Split | None) -> tuple[str, dict[str, list[Path]]]:
    """Return the name of a classification dataset's split, and its images by class name."""
    if not is_image_folder(dataset):
        raise RsnasError(
            f"{dataset}: a classifier is evaluated on a folder that holds a folder of images for "
            "each class; give one"
        )
    folders = class_split_folders(dataset)
    chosen_split, split_name = evaluation_split(dataset, folders, split)
    class_images = {}
    if chosen_split in folders:
        class_images = images_by_class(folders[chosen_split])
    elif chosen_split == "val" and "train" in folders:
        _, class_images = hold_out_per_class(images_by_class(folders["train"]))
    if not any(class_images.values()):
        raise RsnasError(f"{dataset}: has no images in {chosen_split}/; choose another --split")
    return split_name, class_images
