"""`rsnas evaluate`: masks, polygons or models against the ground truth."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from rsnas.batch.cache import stale_outputs
from rsnas.config.commands.evaluate import EvaluateConfig
from rsnas.config.groups import LabelOptions
from rsnas.config.values import VECTOR_FORMAT_SUFFIXES
from rsnas.datasets.classes import LabelSpec
from rsnas.errors import RsnasError, UsageError, WriteError
from rsnas.evaluation.comparison import compare_with_truth
from rsnas.evaluation.evaluator import evaluate_classifier, evaluate_segmenter
from rsnas.evaluation.inputs import GroundTruth
from rsnas.imagery.open import MASK_ENDING
from rsnas.inference.classifier import Classifier
from rsnas.inference.model import Model, resolve_model
from rsnas.records import Failure, Progress, attempt
from rsnas.results.evaluate import ClassifierScores, FootprintScores, SegmentationScores
from rsnas.utils.atomic import OutputGuard, staged_files
from rsnas.utils.paths import Source, Url, require_file
from rsnas.vector.writer import layer_files

Scores = SegmentationScores | ClassifierScores


def evaluate(
    inputs: Iterable[Source], config: EvaluateConfig, progress: Progress
) -> Iterator[Scores | Failure]:
    """Compare masks and polygons with labels, and run ONNX models over a dataset."""
    label_spec = LabelSpec.parse(config.kind, config.classes, config.label_field, config.encoding)
    require_file(config.truth)
    sources = [prediction for source in inputs for prediction in _predictions_in(source)]
    _check_options(sources, config)
    paths = [source for source in sources if isinstance(source, Path)]
    truth = GroundTruth(
        config.truth, label_spec, labelled_area=config.labelled_area, predictions=paths
    )
    inputs = [path for path in (*paths, config.truth, config.labelled_area) if path is not None]
    guard = OutputGuard(overwrite=config.overwrite, inputs=inputs)
    if config.map:
        _check_map(config.map, guard)
    evaluate_one = partial(_evaluate, truth=truth, config=config, guard=guard, progress=progress)
    return (attempt(evaluate_one, source) for source in sources)


def _predictions_in(source: Source) -> list[Source]:
    """A folder stands for each scene's polygons in it or, without polygons, the scene's mask."""
    if isinstance(source, Url):
        return [source]
    # Unlike those of Path, these tests never raise.
    if not os.path.isdir(source):  # noqa: PTH112
        return [source if os.path.exists(source) else resolve_model(source)]  # noqa: PTH110
    found: list[Source] = []
    for mask in sorted(source.glob(f"*{MASK_ENDING}")):
        scene_stem = mask.name.removesuffix(MASK_ENDING)
        stale = stale_outputs(mask)
        layers = (mask.with_name(scene_stem + end) for end in VECTOR_FORMAT_SUFFIXES.values())
        found.append(next((file for file in layers if file.exists() and file not in stale), mask))
    return found or [source]


def _is_model(source: Source) -> bool:
    return Path(source.name).suffix.lower() == ".onnx"


def _check_options(sources: list[Source], config: EvaluateConfig) -> None:
    if any(map(_is_model, sources)):
        config.refuse(
            ["labelled_area", "label_field", "encoding"], "to a model, which takes a dataset"
        )
    if not all(map(_is_model, sources)):
        config.refuse(["split", "resolution", "device"], "to masks or polygons, only to models")
    if config.map is None:
        config.refuse(["overwrite"], "without --map, the only file that evaluate writes")
        return
    if len(sources) != 1:
        raise UsageError("--map shows one mask, polygon file or classifier; give exactly one")
    if _is_model(sources[0]) and config.map.suffix.lower() != ".png":
        raise UsageError(f"--map {config.map}: a confusion matrix is an image; end it in .png")


def _evaluate(
    source: Source,
    *,
    truth: GroundTruth,
    config: EvaluateConfig,
    guard: OutputGuard,
    progress: Progress,
) -> Scores:
    path = require_file(source)
    if path.is_dir():
        raise RsnasError(f"{path}: holds no output of rsnas segment; name the files to evaluate")
    with _staged_map(config.map, guard) as map_file:
        if _is_model(path):
            scores = _evaluate_model(path, truth, config, map_file=map_file, progress=progress)
        else:
            scores = compare_with_truth(path, truth, map_path=map_file, progress=progress)
    if config.map and isinstance(scores, FootprintScores | ClassifierScores):
        scores = replace(scores, map=str(config.map))
    return scores


def _evaluate_model(
    path: Path,
    truth: GroundTruth,
    config: EvaluateConfig,
    *,
    map_file: Path | None,
    progress: Progress,
) -> Scores:
    model = Model(path, config.device)
    if model.card.task == "classification":
        unused = [*LabelOptions.model_fields, "resolution"]
        config.refuse(unused, "to a classifier, whose classes are the ground truth's folders")
        return evaluate_classifier(
            Classifier(model), truth.path, split=config.split, plot=map_file, progress=progress
        )
    config.refuse(["map"], "to a segmentation model, only to the output of rsnas segment")
    return evaluate_segmenter(
        model, truth, split=config.split, resolution=config.resolution, progress=progress
    )


def _check_map(path: Path, guard: OutputGuard) -> None:
    for file in layer_files(path):
        guard.check(file)


@contextmanager
def _staged_map(path: Path | None, guard: OutputGuard) -> Iterator[Path | None]:
    if path is None:
        yield None
        return
    names = [file.name for file in layer_files(path)]
    try:
        with staged_files(path.parent, names, partial(_check_map, path, guard)) as staging:
            yield staging / path.name
    except WriteError as error:
        raise WriteError(path, error.cause) from None
