"""Pooled scores of a model's answers on labelled examples.

Score a classifier on a folder per class.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rsnas.card import IGNORE_INDEX, ModelCard
from rsnas.config.groups import PolygonOptions
from rsnas.config.values import Split
from rsnas.datasets.classes import LabelSpec
from rsnas.datasets.image_folder import (
    class_split_folders,
    hold_out,
    images_by_class,
    is_image_folder,
)
from rsnas.datasets.segmentation import is_dataset, open_dataset, scored_split, split_folders
from rsnas.errors import RsnasError
from rsnas.evaluation.comparison import check_same_classes, describe_objects
from rsnas.evaluation.metrics import Confusion, LabelScores, ObjectCounts, match_instances
from rsnas.imagery.grid import ASSUMED_PIXEL_SIZE
from rsnas.inference.classifier import Classifier, predict_images
from rsnas.inference.model import Model, predict_classes
from rsnas.polygonize.instances import separate_instances
from rsnas.records import Failure, Progress
from rsnas.results import ClassifierScores, SegmentationScores


class SegmentationMetrics:
    def __init__(self, card: ModelCard) -> None:
        self._card = card
        self.confusion = Confusion(len(card.classes))
        self.objects = ObjectCounts(0, 0, 0)
        sizes = card.imagery.pixel_size
        self._pixel_area = sizes[0] * sizes[1] if sizes else ASSUMED_PIXEL_SIZE**2
        self._min_pixels = max(1, round(PolygonOptions().min_area / self._pixel_area))

    def add(
        self, truth: NDArray[Any], labelled: NDArray[np.bool_], probs: NDArray[np.uint8]
    ) -> None:
        """`truth` holds classes or, for buildings, a number for each building."""
        if self._card.kind == "buildings":
            found = separate_instances(
                probs[0] * labelled, probs[1], self._card.thresholds, self._pixel_area
            )
            if least := self._card.thresholds.confidence * 255:
                is_sure = np.bincount(found.ravel(), probs[0].ravel() - least) >= 0
                found = found * is_sure[found]
            self.objects += match_instances(truth * labelled, found, self._min_pixels)
            truth = truth > 0
        classes = np.where(labelled, truth, np.uint8(IGNORE_INDEX)).astype(np.uint8)
        self.confusion.add(classes, predict_classes(self._card, probs))

    def pixel_scores(self) -> dict[str, Any]:
        return self.confusion.scores([label.name for label in self._card.classes])

    def summary(self) -> dict[str, float]:
        scores = self.pixel_scores()
        if self._card.kind == "cover":
            return {"mean_iou": scores["mean_iou"] or 0}
        return {"building_iou": scores["iou"]["building"] or 0, "object_f1": self.objects.f1 or 0}


def evaluate_classifier(
    model: Classifier, truth: Path, split: Split | None, *, plot: Path | None, progress: Progress
) -> ClassifierScores:
    """Folders are matched to the model's classes by name, so the truth may lack some."""
    split_name, found = _truth(truth, split)
    names = model.card.outputs
    if unknown := [name for name in found if name not in names]:
        raise RsnasError(
            f"{truth}: has the class '{unknown[0]}', which {model.path} lacks; name the folders "
            f"as its classes: {', '.join(names[:12])}{', ...' * (len(names) > 12)}"
        )
    classes = {image: names.index(name) for name, images in found.items() for image in images}
    metrics = LabelScores(len(names))
    predictions = predict_images(model, classes)
    for done, (label, prediction) in enumerate(zip(classes.values(), predictions, strict=True)):
        progress(f"evaluating {model.path.name}", done / len(classes))
        if isinstance(prediction, Failure):
            # Metrics of only the readable images would pass for the whole set's.
            raise RsnasError(prediction.error)
        metrics.add(label, prediction.probs)
    if plot:
        from rsnas.evaluation.plots import draw_confusion  # matplotlib is slow to load

        draw_confusion(plot, metrics.matrix, names)
    return ClassifierScores(
        input=str(model.path),
        split=split_name,
        images=len(classes),
        notes=model.notes,
        **metrics.scores(names),
    )


def _truth(path: Path, split: Split | None) -> tuple[str, dict[str, list[Path]]]:
    if not is_image_folder(path):
        raise RsnasError(
            f"{path}: a classifier is scored on a folder that holds a folder of images for each "
            "class; give one"
        )
    folders = class_split_folders(path)
    chosen, name = scored_split(path, folders, split)
    found = {}
    if chosen in folders:
        found = images_by_class(folders[chosen])
    elif chosen == "val" and "train" in folders:
        found = hold_out(images_by_class(folders["train"]))[1]
    if not any(found.values()):
        raise RsnasError(f"{path}: has no images in {chosen}/; choose another --split")
    return name, found


def evaluate_segmenter(
    model: Model,
    truth: Path,
    labels: LabelSpec,
    *,
    split: Split | None,
    resolution: float | None,
    progress: Progress,
) -> SegmentationScores:
    card = model.card
    if not is_dataset(truth):
        raise RsnasError(
            f"{truth}: a model is scored on a dataset, with images/ and labels/; to use these "
            "labels, run rsnas segment and evaluate its output"
        )
    folder, split_name = scored_split(truth, split_folders(truth), split)
    if card.kind == "cover":
        labels = replace(labels, kind="cover", classes=labels.classes or card.classes)
    dataset = open_dataset(truth, labels, [folder], resolution)
    check_same_classes(truth, dataset.encoding, model.path, card)
    metrics, pairs = SegmentationMetrics(card), dataset.splits[folder]
    for done, pair in enumerate(pairs):
        progress(f"scoring {model.path.name}", done / len(pairs))
        for example in dataset.read(pair, card.imagery):
            numbers = example.instance_ids() if card.kind == "buildings" else example.labels
            metrics.add(numbers, example.labels != IGNORE_INDEX, model.predict([example.patch])[0])
    objects = describe_objects(metrics.objects) if card.kind == "buildings" else None
    return SegmentationScores(
        input=str(model.path),
        split=split_name,
        images=len(pairs),
        objects=objects,
        notes=model.notes,
        **metrics.pixel_scores(),
    )
