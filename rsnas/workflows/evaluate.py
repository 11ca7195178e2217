"""Score masks, polygons or a model against the truth."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from rsnas.batch import Record, run_batch
from rsnas.card import IGNORED
from rsnas.datasets.classes import LabelOptions
from rsnas.datasets.dataset import is_dataset, open_dataset, split_folders
from rsnas.errors import RsnasError, UsageError
from rsnas.files import check_output, require_file
from rsnas.inference.model import Model
from rsnas.inference.tally import Tally
from rsnas.progress import Progress, silent
from rsnas.workflows.compare import compare_with_truth, describe_objects


@dataclass(frozen=True)
class Scoring:
    labels: LabelOptions = field(default_factory=LabelOptions)
    labelled_area: Path | None = None
    split: str | None = None  # of a dataset; None: test, else val, else all of it
    map: Path | None = None  # of hits, misses and false finds: a picture or a vector file


def evaluate(
    inputs: Iterable[Path],
    truth: Path,
    scoring: Scoring = Scoring(),
    overwrite: bool = False,
    progress: Progress = silent,
) -> Iterator[Record]:
    """Masks and polygons are compared with labels, and ONNX models with a dataset."""
    require_file(truth)
    paths = list(inputs)
    if scoring.map:
        if len(paths) != 1 or _is_model(paths[0]):
            raise UsageError("--map shows one mask or polygon file; give exactly one")
        check_output(scoring.map, overwrite, [*paths, truth])

    def evaluate_one(path: Path) -> Record:
        require_file(path)
        if path.is_dir():
            raise RsnasError(f"{path}: is a folder; give masks, polygon files or an ONNX model")
        if _is_model(path):
            return _score_model(Model(path, "auto"), truth, scoring, progress)
        return compare_with_truth(
            path, truth, scoring.labels, scoring.labelled_area, scoring.map, progress
        )

    return run_batch(paths, evaluate_one, named_by_stem=False)


def _is_model(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def _score_model(model: Model, truth: Path, scoring: Scoring, progress: Progress) -> Record:
    card = model.card
    if not is_dataset(truth):
        raise RsnasError(
            f"{truth}: a model is scored on a dataset, with images/ and labels/; to use these "
            "labels, run rsnas segment and evaluate its output"
        )
    splits = split_folders(truth)
    split = scoring.split or next((name for name in ("test", "val") if name in splits), "train")
    labels = replace(scoring.labels, kind=card.kind)
    if card.kind == "cover" and not labels.classes:
        labels = replace(labels, classes=card.classes)
    dataset = open_dataset(truth, labels, [split])
    if len(dataset.coding.classes) != len(card.classes):
        raise RsnasError(
            f"{truth}: has {len(dataset.coding.classes)} classes, but {model.path} has "
            f"{len(card.classes)}; give a dataset with the model's classes"
        )
    tally, pairs = Tally(card), dataset.splits[split]
    for done, pair in enumerate(pairs):
        progress(f"scoring {model.path.name}", done / len(pairs))
        for example in dataset.read(pair, card.imagery):
            numbers = example.building_numbers() if card.kind == "buildings" else example.labels
            tally.add(numbers, example.labels != IGNORED, model.predict([example.patch])[0])
    record = {"split": "all" if splits[split] == truth else split, "images": len(pairs)}
    objects = {"objects": describe_objects(tally.objects)} if card.kind == "buildings" else {}
    return record | tally.pixel_scores() | objects
