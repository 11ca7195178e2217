"""`rsnas info`: describe a scene, dataset, run, model or architecture, or this installation."""

import os
import platform
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from importlib.metadata import distributions, requires
from pathlib import Path

import pyproj
import rasterio
import shapely

import rsnas
from rsnas.config.commands.info import InfoConfig
from rsnas.config.groups import OrthoOptions
from rsnas.datasets.classes import LabelSpec
from rsnas.datasets.image_folder import (
    class_split_folders,
    images_by_class,
    is_image_folder,
    open_image_folder,
)
from rsnas.datasets.segmentation import (
    MANIFEST_NAME,
    Manifest,
    is_dataset,
    open_dataset,
    split_folders,
)
from rsnas.errors import UsageError
from rsnas.imagery.bands import choose_bands
from rsnas.imagery.open import iter_scenes, open_scene
from rsnas.inference.model import Model, resolve_model
from rsnas.inference.session import has_nvidia_gpu
from rsnas.models import BUNDLED, BundledModel
from rsnas.nets.registry import (
    BEST_GENOTYPE_NAME,
    build_net,
    family_of,
    find_architecture,
    is_named,
)
from rsnas.records import Failure, Notes, attempt
from rsnas.results.info import BundledModelInfo, DocumentInfo, SceneInfo, SystemInfo
from rsnas.utils.extras import require_training
from rsnas.utils.paths import Source, subfolder
from rsnas.utils.threads import available_cores

# The side, in pixels, of the image for which a classifier's MACs are counted.
_CLASSIFIER_INPUT_SIZE = 224

Describer = Callable[[Path, InfoConfig], DocumentInfo]


def info(
    inputs: Iterable[Source] | None, config: InfoConfig
) -> Iterator[SceneInfo | DocumentInfo | BundledModelInfo | SystemInfo | Failure]:
    """Yield a record for each input or, if `inputs` is None, for each bundled model.

    A folder of scenes gives a record for each scene in it.
    """
    if config.system:
        if any(inputs or ()):
            raise UsageError("--system describes this installation; drop the inputs")
        yield _describe_system()
    elif inputs is None:
        config.refuse(InfoConfig.model_fields, "without an input")
        yield from map(_describe_bundled_model, BUNDLED)
    else:
        for argument in inputs:
            for source in _expand(argument):
                yield attempt(partial(_describe, config=config), source)


def _expand(source: Source) -> Iterable[Source]:
    """Return the scenes in a folder of scenes, and any other input as it is."""
    with suppress(OSError):  # `_describe` meets the same error, and reports it as a failure
        if isinstance(source, Path) and not _find_describer(source):
            return iter_scenes([source])
    return [source]


def _describe(source: Source, config: InfoConfig) -> SceneInfo | DocumentInfo:
    describe = _find_describer(source) if isinstance(source, Path) else None
    if describe is not _describe_architecture:
        config.refuse(["classes", "bands"], f"to {source}, which is not an architecture")
    if describe is None or not isinstance(source, Path):
        return _describe_scene(source, config)
    config.refuse(OrthoOptions.model_fields, f"to {source}, which is not raw imagery")
    return describe(source, config)


def _find_describer(path: Path) -> Describer | None:
    """Return the function that describes a path; None for a scene."""
    suffix = path.suffix.lower()
    if path.name == MANIFEST_NAME or is_dataset(path):
        return _describe_dataset
    if _is_split_image_folder(path):
        return _describe_image_folder
    if is_named(path) or suffix == ".json" or (path / BEST_GENOTYPE_NAME).exists():
        return _describe_architecture
    # A folder of the user's may well have the name of a bundled model.
    if suffix == ".onnx" or (resolve_model(path) != path and not path.exists()):
        return _describe_model
    if suffix == ".safetensors" or any(path.glob("*.safetensors")):
        return _describe_run
    return None


def _is_split_image_folder(path: Path) -> bool:
    """Return whether a path is a classification dataset with a train/ folder.

    Without train/, folders of images may as well be scenes that are kept by year or place.
    """
    if not os.path.isdir(path):  # noqa: PTH112 (this one never raises)
        return False
    train = subfolder(path, "train")
    return train is not None and is_image_folder(path) and len(images_by_class(train)) > 1


def _describe_scene(source: Source, config: InfoConfig) -> SceneInfo:
    with open_scene(source, config) as scene:
        grid = scene.grid
        return SceneInfo(
            input=str(source),
            width=grid.width,
            height=grid.height,
            bands=choose_bands(scene, None).bands,
            dtype=scene.dtype.name,
            crs=grid.crs.to_string() if grid.crs else None,
            bounds=grid.to_map(grid.window.box()).bounds,
            pixel_size=grid.pixel_size,
            value_range=scene.values().model_dump(),
            notes=scene.notes,
        )


def _describe_dataset(path: Path, config: InfoConfig) -> DocumentInfo:
    folder = path if path.is_dir() else path.parent
    if (folder / MANIFEST_NAME).exists():
        document = Manifest.load(folder / MANIFEST_NAME).model_dump(mode="json")
    else:
        dataset = open_dataset(folder, LabelSpec(), list(split_folders(folder)))
        document = {
            "kind": dataset.encoding.kind,
            "classes": [label.model_dump() for label in dataset.encoding.classes],
            "imagery": dataset.imagery.model_dump(),
            "splits": {split: {"tiles": len(pairs)} for split, pairs in dataset.splits.items()},
        }
    return DocumentInfo(input=str(path), type="dataset", document=document)


def _describe_image_folder(path: Path, config: InfoConfig) -> DocumentInfo:
    dataset = open_image_folder(path, list(class_split_folders(path)))
    splits = {}
    for split, images in dataset.splits.items():
        counts = Counter(dataset.classes[index].name for _, index in images)
        splits[split] = {"images": len(images), "by_class": dict(counts)}
    document = {
        "task": "classification",
        "classes": [label.model_dump() for label in dataset.classes],
        "imagery": dataset.imagery.model_dump(),
        "image_size": dataset.image_size,
        "splits": splits,
    }
    return DocumentInfo(input=str(path), type="dataset", document=document)


def _describe_model(path: Path, config: InfoConfig) -> DocumentInfo:
    file = resolve_model(path)
    card = Model(file).card
    return DocumentInfo(
        input=str(path),
        type="model",
        bytes=file.stat().st_size,
        parameters=card.parameters,
        document=card.model_dump(mode="json"),
    )


def _describe_bundled_model(model: BundledModel) -> BundledModelInfo:
    return BundledModelInfo(
        input=model.name,
        use=model.use,
        imagery=model.imagery,
        metric=model.metric,
        scores=dict(model.scores),
        latency_ms_per_mpx=model.latency if model.unit == "Mpx" else None,
        latency_ms_per_image=model.latency if model.unit == "image" else None,
        bytes=model.path.stat().st_size,
    )


def _describe_run(path: Path, config: InfoConfig) -> DocumentInfo:
    require_training(f"{path}: describing a run")
    from rsnas.training.checkpoint import load_checkpoint, metadata_key

    _, architecture, card = load_checkpoint(path)
    # Only export measures or chooses these.
    document = card.model_dump(mode="json", exclude={"halo", "window", "precision"})
    document[metadata_key(architecture)] = architecture.model_dump(mode="json")
    return DocumentInfo(input=str(path), type="run", parameters=card.parameters, document=document)


def _describe_architecture(path: Path, config: InfoConfig) -> DocumentInfo:
    """Count parameters and MACs after any pruning. A net that can classify is counted as such."""
    require_training(f"{path}: describing an architecture")
    from rsnas.nets.base import PROBE_SIZE, count_macs, count_parameters

    architecture = find_architecture(str(path))
    is_classifier = "classification" in family_of(architecture).tasks
    input_size = _CLASSIFIER_INPUT_SIZE if is_classifier else None
    net = build_net(architecture, config.bands, config.classes, input_size=input_size)
    net.set_progress(1)
    pruned = net.for_inference()
    return DocumentInfo(
        input=str(path),
        type="architecture",
        parameters=count_parameters(pruned),
        macs_per_pixel=round(count_macs(pruned, config.bands, input_size or PROBE_SIZE)),
        document=architecture.model_dump(mode="json"),
    )


def _describe_system() -> SystemInfo:
    required = {re.split(r"[^\w-]", line)[0] for line in requires("rsnas") or ()} - {"rsnas"}
    installed = {package.name.lower(): package.version for package in distributions()}
    packages = {name: installed[name] for name in sorted(required) if name in installed}
    notes = Notes()
    if {"onnxruntime", "onnxruntime-gpu"} <= packages.keys():
        notes.warn("onnxruntime and onnxruntime-gpu clash; remove both, and install one")
    return SystemInfo(
        input="system",
        rsnas=rsnas.__version__,
        python=platform.python_version(),
        platform=platform.platform(),
        cores=available_cores(),
        nvidia_gpu=has_nvidia_gpu(),
        gdal=rasterio.__gdal_version__,
        proj=pyproj.proj_version_str,
        geos=shapely.geos_version_string,
        packages=packages,
        notes=notes,
    )
