"""The commands as functions, for scripts and notebooks.

Each function does the work of its command, writes the same files, prints nothing, and returns
the records that the command prints. Its keywords are named as the command's flags.

An input that cannot be used gives a `Failure` record. A model, dataset or output that cannot be
used raises `RsnasError`, options that do not go together raise `UsageError`, and a value of the
wrong type or range raises a `ValueError`. `search`, `train`, `finetune`, and any use of a run
folder or an architecture need the `train` extra. Nothing else imports torch.
"""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Unpack

from rsnas.config import keywords
from rsnas.config.commands.classify import ClassifyConfig, GridConfig
from rsnas.config.commands.compare import CompareConfig
from rsnas.config.commands.evaluate import EvaluateConfig
from rsnas.config.commands.export import ExportConfig
from rsnas.config.commands.finetune import FinetuneConfig
from rsnas.config.commands.info import InfoConfig
from rsnas.config.commands.polygonize import PolygonizeConfig
from rsnas.config.commands.search import SearchConfig
from rsnas.config.commands.segment import SegmentConfig
from rsnas.config.commands.tile import PrepareConfig, TileConfig
from rsnas.config.commands.train import TrainConfig
from rsnas.config.keywords import PathLike
from rsnas.errors import RsnasError, UsageError
from rsnas.records import Failure, Progress, Record, silent
from rsnas.results.classify import ClassifyResult, GridResult
from rsnas.results.compare import CompareResult
from rsnas.results.evaluate import ClassifierScores, FootprintScores, SegmentationScores
from rsnas.results.export import ExportResult
from rsnas.results.finetune import FinetuneResult
from rsnas.results.info import BundledModelInfo, DocumentInfo, SceneInfo, SystemInfo
from rsnas.results.polygonize import LayerResult, PolygonizeResult
from rsnas.results.search import SearchResult
from rsnas.results.segment import SegmentResult
from rsnas.results.tile import PrepareResult, TileResult
from rsnas.results.train import TrainResult
from rsnas.utils.extras import require_training
from rsnas.utils.paths import Source, as_source

__all__ = [
    "BundledModelInfo",
    "ClassifierScores",
    "ClassifyResult",
    "CompareResult",
    "DocumentInfo",
    "ExportResult",
    "Failure",
    "FinetuneResult",
    "FootprintScores",
    "GridResult",
    "LayerResult",
    "PolygonizeResult",
    "PrepareResult",
    "Record",
    "RsnasError",
    "SceneInfo",
    "SearchResult",
    "SegmentResult",
    "SegmentationScores",
    "SystemInfo",
    "TileResult",
    "TrainResult",
    "UsageError",
    "classify",
    "classify_grid",
    "compare",
    "evaluate",
    "export",
    "finetune",
    "info",
    "polygonize",
    "search",
    "segment",
    "tile",
    "train",
    "write_whole",
]

Inputs = PathLike | Iterable[PathLike]


def tile(
    inputs: Inputs,
    output: PathLike,
    *,
    progress: Progress = silent,
    **options: Unpack[keywords.TileKeywords],
) -> list[TileResult | Failure]:
    """Cut scenes and their labels into a dataset of tiles, as `rsnas tile` does.

    Args:
        inputs: One or more images, GF-2 packages, folders or URLs.
        output: The folder of the dataset.
        progress: Called with the name of the current activity and the fraction finished.
        **options: The flags of `rsnas tile`, such as `labels` and `resolution`.

    Returns:
        A record for each scene.
    """
    from rsnas.commands.tile import tile

    config = TileConfig.model_validate({"output": output, **options})
    return list(tile(_sources(inputs), config, progress))


def write_whole(
    inputs: Inputs,
    output: PathLike,
    *,
    progress: Progress = silent,
    **options: Unpack[keywords.PrepareKeywords],
) -> list[PrepareResult | Failure]:
    """Write each scene as one Cloud Optimized GeoTIFF, as `rsnas tile --whole` does.

    Args:
        inputs: One or more images, GF-2 packages, folders or URLs.
        output: The folder to write `<stem>.tif` into.
        progress: Called with the name of the current activity and the fraction finished.
        **options: The flags of `rsnas tile --whole`, such as `dem` and `rgb8`.

    Returns:
        A record for each scene.
    """
    from rsnas.commands.prepare import prepare

    config = PrepareConfig.model_validate({"output": output, **options})
    return list(prepare(_sources(inputs), config, progress))


def search(
    dataset: PathLike,
    output: PathLike,
    *,
    progress: Progress = silent,
    **options: Unpack[keywords.SearchKeywords],
) -> SearchResult | None:
    """Search for a small, fast architecture that suits a dataset, as `rsnas search` does.

    Args:
        dataset: The output of `tile`, or a folder with `images/` and `labels/`.
        output: The folder to write `best.json` and the report into.
        progress: Called with the name of the current activity and the fraction finished.
        **options: The flags of `rsnas search`, such as `time` and `max_params`.

    Returns:
        The record of the chosen architecture. Under torchrun, only rank 0 gets it.
    """
    config = SearchConfig.model_validate({"output": output, **options})
    require_training("search")
    from rsnas.commands.search import search

    return search(Path(dataset), config, progress)


def train(
    dataset: Inputs,
    output: PathLike,
    *,
    progress: Progress = silent,
    **options: Unpack[keywords.TrainKeywords],
) -> TrainResult | None:
    """Train a net and keep the checkpoint that validates best, as `rsnas train` does.

    Args:
        dataset: One or more outputs of `tile` or folders with `images/` and `labels/`, or one
            folder with a subfolder for each class.
        output: The run folder.
        progress: Called with the name of the current activity and the fraction finished.
        **options: The flags of `rsnas train`, such as `arch`, `time` and `init`.

    Returns:
        The record of the run. Under torchrun, only rank 0 gets it.
    """
    config = TrainConfig.model_validate({"output": output, **options})
    require_training("train")
    from rsnas.commands.train import train

    return train([Path(name) for name in _as_iterable(dataset)], config, progress)


def finetune(
    inputs: Inputs,
    output: PathLike,
    model: PathLike | None = None,
    *,
    progress: Progress = silent,
    **options: Unpack[keywords.FinetuneKeywords],
) -> FinetuneResult:
    """Improve a model with a few labels or corrections, as `rsnas finetune` does.

    Args:
        inputs: One or more images, GF-2 packages, folders or URLs.
        output: The `.onnx` file to write.
        model: The model to start from: a run folder, an ONNX model, or a bundled model's name.
        progress: Called with the name of the current activity and the fraction finished.
        **options: The flags of `rsnas finetune`, such as `labels`, `add` and `remove`.

    Returns:
        The record of the model, with its scores before and after.
    """
    config = FinetuneConfig.model_validate({"output": output, "model": model, **options})
    require_training("finetune")
    from rsnas.commands.finetune import finetune

    return finetune(_sources(inputs), config, progress)


def export(
    source: PathLike, output: PathLike, **options: Unpack[keywords.ExportKeywords]
) -> ExportResult:
    """Write a trained net as one self-contained ONNX file, as `rsnas export` does.

    Args:
        source: A run folder, an ONNX model, or a bundled model's name.
        output: The `.onnx` file to write.
        **options: The flags of `rsnas export`, such as `precision`. `--for` is `for_`.

    Returns:
        The record of the model.
    """
    from rsnas.commands.export import export

    config = ExportConfig.model_validate({"output": output, **options})
    return export(Path(source), config)


def segment(
    inputs: Inputs,
    output: PathLike,
    model: PathLike | None = None,
    *,
    progress: Progress = silent,
    **options: Unpack[keywords.SegmentKeywords],
) -> list[SegmentResult | Failure]:
    """Turn scenes into masks and building footprints, as `rsnas segment` does.

    Args:
        inputs: One or more images, GF-2 packages, folders or URLs.
        output: The folder to write `<stem>.mask.tif` and the polygons into or, for one scene, the
            polygons' file.
        model: An ONNX model from `export`, or a bundled model's name.
        progress: Called with the name of the current activity and the fraction finished.
        **options: The flags of `rsnas segment`, such as `aoi`, `format` and `preview`.

    Returns:
        A record for each scene.
    """
    from rsnas.commands.segment import segment

    config = SegmentConfig.model_validate({"output": output, "model": model, **options})
    return list(segment(_sources(inputs), config, progress))


def polygonize(
    inputs: Inputs,
    output: PathLike,
    *,
    progress: Progress = silent,
    **options: Unpack[keywords.PolygonizeKeywords],
) -> list[PolygonizeResult | Failure]:
    """Turn any tool's masks into footprints or land-cover polygons, as `rsnas polygonize` does.

    Args:
        inputs: One or more masks, folders or URLs.
        output: The folder to write the polygons into or, for one mask, their file.
        progress: Called with the name of the current activity and the fraction finished.
        **options: The flags of `rsnas polygonize`, such as `shape`, `format` and `zones`.

    Returns:
        A record for each mask.
    """
    from rsnas.commands.polygonize import polygonize

    config = PolygonizeConfig.model_validate({"output": output, **options})
    return list(polygonize(_sources(inputs), config, progress))


def classify(
    inputs: Inputs,
    model: PathLike | None = None,
    output: PathLike | None = None,
    *,
    progress: Progress = silent,
    **options: Unpack[keywords.ClassifyKeywords],
) -> list[ClassifyResult | Failure]:
    """Give each image a class, as `rsnas classify` does.

    Args:
        inputs: One or more images, folders or URLs.
        model: An ONNX classifier from `export`, or a bundled one's name. The default is `scenes`.
        output: A `.csv` file that also gets the records.
        progress: Called with the name of the current activity and the fraction finished.
        **options: The flags of `rsnas classify`, such as `top` and `bands`.

    Returns:
        A record for each image.
    """
    from rsnas.commands.classify import classify

    config = ClassifyConfig.model_validate({"output": output, "model": model, **options})
    return list(classify(_sources(inputs), config, progress))


def classify_grid(
    inputs: Inputs,
    model: PathLike | None = None,
    output: PathLike | None = None,
    *,
    progress: Progress = silent,
    **options: Unpack[keywords.GridKeywords],
) -> list[GridResult | Failure]:
    """Classify large scenes cell by cell, as `rsnas classify --grid` does.

    Args:
        inputs: One or more images, GF-2 packages, folders or URLs.
        model: An ONNX classifier from `export`, or a bundled one's name. The default is `scenes`.
        output: The folder to write `<stem>.classes.tif` and the polygons into. It is required.
        progress: Called with the name of the current activity and the fraction finished.
        **options: The flags of `rsnas classify --grid`, such as `cell` and `format`.

    Returns:
        A record for each scene.
    """
    from rsnas.commands.classify_grid import classify_grid

    config = GridConfig.model_validate({"output": output, "model": model, **options})
    return list(classify_grid(_sources(inputs), config, progress))


def compare(
    before: PathLike,
    after: PathLike,
    output: PathLike,
    *,
    progress: Progress = silent,
    **options: Unpack[keywords.CompareKeywords],
) -> CompareResult:
    """Find the buildings that are new, removed or changed, as `rsnas compare` does.

    Args:
        before: The reference: a layer of buildings, or the earlier imagery.
        after: A layer of buildings, or the later imagery.
        output: The vector file to write.
        progress: Called with the name of the current activity and the fraction finished.
        **options: The flags of `rsnas compare`, such as `model`, `zones` and `preview`.

    Returns:
        The record of the comparison.
    """
    from rsnas.commands.compare import compare

    config = CompareConfig.model_validate({"output": output, **options})
    reference, current = _sources([before, after])
    return compare(reference, current, config, progress)


def evaluate(
    inputs: Inputs,
    truth: PathLike,
    *,
    progress: Progress = silent,
    **options: Unpack[keywords.EvaluateKeywords],
) -> list[SegmentationScores | ClassifierScores | Failure]:
    """Measure masks, polygons or models against the ground truth, as `rsnas evaluate` does.

    Args:
        inputs: One or more masks, polygon files, output folders of `segment`, or ONNX models.
        truth: Vector or raster labels or, for a model, a dataset.
        progress: Called with the name of the current activity and the fraction finished.
        **options: The flags of `rsnas evaluate`, such as `split` and `map`.

    Returns:
        A record for each input. For building masks and polygons it is a `FootprintScores`.
    """
    from rsnas.commands.evaluate import evaluate

    config = EvaluateConfig.model_validate({"truth": truth, **options})
    return list(evaluate(_sources(inputs), config, progress))


def info(
    inputs: Inputs | None = None, **options: Unpack[keywords.InfoKeywords]
) -> list[SceneInfo | DocumentInfo | BundledModelInfo | SystemInfo | Failure]:
    """Describe scenes, datasets, runs, models or architectures, as `rsnas info` does.

    Args:
        inputs: One or more paths, URLs, or names of architectures or bundled models. Without
            it, the bundled models are listed.
        **options: The flags of `rsnas info`, such as `classes` and `system`.

    Returns:
        A record for each input.
    """
    from rsnas.commands.info import info

    config = InfoConfig.model_validate(options)
    return list(info(None if inputs is None else _sources(inputs), config))


def _sources(inputs: Inputs) -> Iterator[Source]:
    for name in _as_iterable(inputs):
        yield as_source(name) if isinstance(name, str) else Path(name)


def _as_iterable(inputs: Inputs) -> Iterable[PathLike]:
    return [inputs] if isinstance(inputs, str | os.PathLike) else inputs
