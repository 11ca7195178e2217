"""`rsnas evaluate`: masks, polygons or models against the ground truth."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from rsnas.batch.cache import OutputCache, result_source, stale_outputs
from rsnas.commands.segment import SegmentJob
from rsnas.config.commands.evaluate import EvaluateConfig
from rsnas.config.commands.segment import SegmentConfig
from rsnas.config.groups import LabelOptions
from rsnas.config.values import VECTOR_FORMAT_SUFFIXES
from rsnas.datasets.classes import LabelSpec
from rsnas.errors import RsnasError, UsageError, WriteError
from rsnas.evaluation.comparison import MatchedBuildings
from rsnas.evaluation.error_map import draw_error_map, write_error_layer
from rsnas.evaluation.evaluator import evaluate_classifier, evaluate_segmenter
from rsnas.evaluation.inputs import GroundTruth, mask_of
from rsnas.evaluation.totals import evaluate_predictions
from rsnas.imagery.grid import Grid
from rsnas.imagery.open import IMAGE_SUFFIXES, MASK_ENDING
from rsnas.imagery.scene import Scene
from rsnas.imagery.sheets import open_sheets
from rsnas.inference.classifier import Classifier
from rsnas.inference.model import Model, resolve_model
from rsnas.records import Failure, Notes, Progress, attempt, silent
from rsnas.results.evaluate import ClassifierScores, FootprintScores, SegmentationScores
from rsnas.utils.atomic import OutputGuard, staged_files
from rsnas.utils.paths import Source, Url, require_file
from rsnas.vector.writer import layer_files
from rsnas.vector.zones import without_zone_results

Scores = SegmentationScores | ClassifierScores


def evaluate(
    inputs: Iterable[Source], config: EvaluateConfig, progress: Progress
) -> Iterator[Scores | Failure]:
    """Compare masks and polygons with labels, and run ONNX models over a dataset.

    Each input gets one record, in which the scenes of a folder are pooled.
    """
    label_spec = LabelSpec.parse(config.kind, config.classes, config.label_field, config.encoding)
    require_file(config.truth)
    named = [(source, _predictions_in(source)) for source in without_zone_results(list(inputs))]
    sources = [prediction for _, predictions in named for prediction in predictions]
    _check_options(sources, config)
    paths = [source for source in sources if isinstance(source, Path)]
    truth = GroundTruth(
        config.truth, label_spec, labelled_area=config.labelled_area, predictions=paths
    )
    image = config.image or (_recorded_scene(paths[0]) if config.draws_map and paths else None)
    read = [
        path for path in (*paths, config.truth, config.labelled_area, image) if path is not None
    ]
    guard = OutputGuard(overwrite=config.overwrite, inputs=read, flag="--map")
    if config.map:
        _check_map(config.map, guard)
    job = partial(
        _evaluate, truth=truth, config=config, guard=guard, image=image, progress=progress
    )
    return (attempt(partial(job, predictions), source) for source, predictions in named)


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


def _recorded_scene(prediction: Path) -> Path | None:
    """Return the image that `rsnas segment` made a result from, if it is still there."""
    scene = result_source(mask_of(prediction))
    return scene if scene and scene.suffix.lower() in IMAGE_SUFFIXES else None


def _is_model(source: Source) -> bool:
    return Path(source.name).suffix.lower() == ".onnx"


def _check_options(sources: list[Source], config: EvaluateConfig) -> None:
    if any(map(_is_model, sources)):
        config.refuse(
            ["labelled_area", "label_field", "encoding", "image"],
            "to a model, which takes a dataset",
        )
    if not all(map(_is_model, sources)):
        config.refuse(
            ["split", "resolution", "device", "polygons"], "to masks or polygons, only to models"
        )
    if config.map is None:
        config.refuse(["overwrite"], "without --map, the only file that evaluate writes")
        return
    if len(sources) != 1:
        raise UsageError("--map shows one mask, polygon file or classifier; give exactly one")
    if _is_model(sources[0]) and not config.draws_map:
        raise UsageError(f"--map {config.map}: a confusion matrix is an image; end it in .png")


def _evaluate(
    predictions: Sequence[Source],
    source: Source,
    *,
    truth: GroundTruth,
    config: EvaluateConfig,
    guard: OutputGuard,
    image: Path | None,
    progress: Progress,
) -> Scores:
    paths = list(map(require_file, predictions))
    if paths[0].is_dir():
        raise RsnasError(f"{source}: holds no output of rsnas segment; name the files to evaluate")
    with _staged_map(config.map, guard) as map_file:
        if _is_model(paths[0]):
            scores = _evaluate_model(paths[0], truth, config, map_file=map_file, progress=progress)
        else:
            write_map = partial(_write_map, map_file, image, config) if map_file else None
            path = require_file(source)
            scores = evaluate_predictions(
                path, paths, truth, write_map=write_map, progress=progress
            )
    if config.map and isinstance(scores, FootprintScores | ClassifierScores):
        scores = replace(scores, map=str(config.map))
    return scores


def _write_map(
    path: Path,
    image: Path | None,
    config: EvaluateConfig,
    grid: Grid,
    buildings: MatchedBuildings,
    notes: Notes,
) -> None:
    if not config.draws_map:
        write_error_layer(path, grid, buildings, notes)
        return
    with open_sheets(image) if image else nullcontext() as scene:
        # A raw image would lie elsewhere without the heights that `segment` was given.
        if scene is None or ("placed_by" in scene.notes.facts and not config.image):
            notes.warn("the map has no imagery under it; name the scene with --image")
            draw_error_map(path, grid, buildings, None)
        else:
            draw_error_map(path, grid, buildings, scene)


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
        unused = [*LabelOptions.model_fields, "resolution", "polygons"]
        config.refuse(unused, "to a classifier, whose classes are the ground truth's folders")
        return evaluate_classifier(
            Classifier(model), truth.path, split=config.split, plot=map_file, progress=progress
        )
    config.refuse(["map"], "to a segmentation model, only to the output of rsnas segment")
    segment = partial(_segment, model, polygons=config.polygons)
    return evaluate_segmenter(
        model, truth, segment, split=config.split, resolution=config.resolution, progress=progress
    )


@contextmanager
def _segment(
    model: Model, scene: Scene, resolution: float | None, *, polygons: bool | None
) -> Iterator[Path]:
    """Run `rsnas segment` at its defaults, into a temporary folder."""
    with TemporaryDirectory() as folder:
        config = SegmentConfig(output=Path(folder), resolution=resolution, polygons=polygons)
        job = SegmentJob(config, OutputCache.for_config(config, []), mosaic_tiles=[])
        job.stored_model = model
        files = {field: Path(folder, name) for field, name in job.outputs("scene").items()}
        job.segment_scene(scene, files, silent)
        yield files.get("vectors", files["mask"])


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
