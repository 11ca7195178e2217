"""Score masks, polygons or a model against the truth."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import PositiveFloat

from rsnas.batch.cache import stale_outputs
from rsnas.card import IGNORE_INDEX, Device
from rsnas.config import FORMATS
from rsnas.datasets.classes import LabelSpec
from rsnas.datasets.segmentation import Split, is_dataset, open_dataset, scored_split, split_folders
from rsnas.errors import RsnasError, UsageError
from rsnas.evaluation.comparison import (
    GroundTruth,
    check_same_classes,
    compare_with_truth,
    describe_objects,
)
from rsnas.evaluation.evaluator import SegmentationMetrics, score_classifier
from rsnas.imagery.open import MASK_ENDING
from rsnas.inference.classifier import Classifier
from rsnas.inference.model import Model, resolve_model
from rsnas.records import Progress, Record, run_batch, silent
from rsnas.utils.atomic import OutputGuard
from rsnas.utils.paths import require_file
from rsnas.vector.writer import layer_files

_MAP_SUFFIXES = (".png", *FORMATS.values())


@dataclass(frozen=True)
class Scoring:
    labels: LabelSpec = field(default_factory=LabelSpec)
    labelled_area: Path | None = None
    split: Split | None = None  # of a dataset; None: test, else val, else all of it
    resolution: PositiveFloat | None = None  # of a dataset without georeferencing
    map: Path | None = None  # of hits, misses and false finds: a picture or a vector file
    device: Device = "auto"


def evaluate(
    inputs: Iterable[Path],
    truth: Path,
    scoring: Scoring = Scoring(),
    overwrite: bool = False,
    progress: Progress = silent,
) -> Iterator[Record]:
    """Masks and polygons are compared with labels, and ONNX models with a dataset."""
    require_file(truth)
    paths = [result for path in inputs for result in _results_in(path)]
    if scoring.labelled_area and any(map(_is_model, paths)):
        raise UsageError("--labelled-area is for masks and polygons, not for models")
    if scoring.map:
        if len(paths) != 1:
            raise UsageError("--map shows one mask, polygon file or classifier; give exactly one")
        if _is_model(paths[0]) and scoring.map.suffix.lower() != ".png":
            raise UsageError(f"--map {scoring.map}: a classifier's is a picture; end it in .png")
        if scoring.map.suffix.lower() not in _MAP_SUFFIXES:
            raise UsageError(f"--map {scoring.map}: end its name in {', '.join(_MAP_SUFFIXES)}")
        guard = OutputGuard(overwrite, filter(None, [*paths, truth, scoring.labelled_area]))
        for file in layer_files(scoring.map):
            guard.check(file)
    labels = GroundTruth(truth, scoring.labels, scoring.labelled_area, paths)

    def evaluate_one(path: Path) -> Record:
        require_file(path)
        if path.is_dir():
            raise RsnasError(f"{path}: holds no output of rsnas segment; name the files to score")
        if not _is_model(path):
            return compare_with_truth(path, labels, scoring.map, progress)
        model = Model(path, scoring.device)
        if model.card.task == "classification":
            if scoring.labels != LabelSpec():
                raise UsageError(
                    "a classifier's classes are the truth's folders; drop the options for labels"
                )
            classifier, split = Classifier(model), scoring.split
            return score_classifier(classifier, truth, split, scoring.map, progress) | model.notes
        if scoring.map:
            raise UsageError("--map shows no segmentation model; give it the output of segment")
        return _score_model(model, truth, scoring, progress) | model.notes

    return run_batch(paths, evaluate_one)


def _results_in(path: Path) -> list[Path]:
    """In a folder, each scene's polygons or, without them, its mask."""
    if not os.path.isdir(path):  # noqa: PTH112 (never raises)
        return [path if os.path.exists(path) else resolve_model(path)]  # noqa: PTH110
    found = []
    for mask in sorted(path.glob(f"*{MASK_ENDING}")):
        name, stale = mask.name.removesuffix(MASK_ENDING), stale_outputs(mask)
        layers = (mask.with_name(name + suffix) for suffix in FORMATS.values())
        found.append(next((file for file in layers if file.exists() and file not in stale), mask))
    return found or [path]


def _is_model(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def _score_model(model: Model, truth: Path, scoring: Scoring, progress: Progress) -> Record:
    card = model.card
    if not is_dataset(truth):
        raise RsnasError(
            f"{truth}: a model is scored on a dataset, with images/ and labels/; to use these "
            "labels, run rsnas segment and evaluate its output"
        )
    split, split_name = scored_split(truth, split_folders(truth), scoring.split)
    labels = scoring.labels
    if card.kind == "cover":
        labels = replace(labels, kind="cover", classes=labels.classes or card.classes)
    dataset = open_dataset(truth, labels, [split], scoring.resolution)
    check_same_classes(truth, dataset.encoding, model.path, card)
    metrics, pairs = SegmentationMetrics(card), dataset.splits[split]
    for done, pair in enumerate(pairs):
        progress(f"scoring {model.path.name}", done / len(pairs))
        for example in dataset.read(pair, card.imagery):
            numbers = example.instance_ids() if card.kind == "buildings" else example.labels
            metrics.add(numbers, example.labels != IGNORE_INDEX, model.predict([example.patch])[0])
    record = {"split": split_name, "images": len(pairs)}
    objects = {"objects": describe_objects(metrics.objects)} if card.kind == "buildings" else {}
    return record | metrics.pixel_scores() | objects
