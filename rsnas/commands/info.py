"""What a bug report needs to say of the installation. It names no path, user or host.

Describe a scene, dataset, run, model or architecture.
"""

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

from rsnas import __version__
from rsnas.config import OrthoOptions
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
from rsnas.imagery.open import find_scenes, is_scene, open_input
from rsnas.inference.model import Model, resolve_model
from rsnas.inference.session import has_nvidia_gpu
from rsnas.nets.registry import BEST_NAME, find_architecture, is_named
from rsnas.records import Record, run_batch, succeeded
from rsnas.utils.paths import subfolder
from rsnas.utils.threads import available_cores


def describe_system() -> Record:
    wanted = {re.split(r"[^\w-]", line)[0] for line in requires("rsnas") or ()}
    installed = {package.name.lower(): package.version for package in distributions()}
    packages = {name: installed[name] for name in sorted(wanted - {"rsnas"}) if name in installed}
    record = {
        "rsnas": __version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cores": available_cores(),
        "nvidia_gpu": has_nvidia_gpu(),
        "gdal": rasterio.__gdal_version__,
        "proj": pyproj.proj_version_str,
        "geos": shapely.geos_version_string,
        "packages": packages,
    }
    if {"onnxruntime", "onnxruntime-gpu"} <= packages.keys():
        record["warning"] = "onnxruntime and onnxruntime-gpu clash; remove both, and install one"
    return succeeded("system", record)


def info(
    things: Iterable[Path], classes: int = 2, bands: int = 3, options: OrthoOptions = OrthoOptions()
) -> Iterator[Record]:
    """`classes` and `bands` size an architecture. "buildings" names the bundled model."""

    def describer(path: Path) -> Callable[[Path], Record] | None:
        suffix = path.suffix.lower()
        if path.name == MANIFEST_NAME or is_dataset(path):
            return _dataset
        if _is_divided_class_folders(path):
            return _class_folders
        if is_named(path) or suffix == ".json" or (path / BEST_NAME).exists():
            return partial(_architecture, classes=classes, bands=bands)
        if suffix == ".onnx" or (resolve_model(path) != path and not is_scene(path)):
            return _model
        if suffix == ".safetensors" or any(path.glob("*.safetensors")):
            return _run
        return None

    def describe(path: Path) -> Record:
        return (describer(path) or partial(_scene, options=options))(path)

    def expanded(thing: Path) -> Iterable[Path]:
        with suppress(OSError):  # it fails in its turn
            if not describer(thing):
                return find_scenes([thing])
        return [thing]

    return run_batch((path for thing in things for path in expanded(thing)), describe)


def _scene(path: Path, options: OrthoOptions) -> Record:
    with open_input(path, options) as scene:
        grid = scene.grid
        record = {
            "type": "scene",
            "width": grid.width,
            "height": grid.height,
            "bands": scene.bands,
            "dtype": scene.dtype.name,
            "crs": grid.crs.to_string() if grid.crs else None,
            "bounds": grid.to_map(grid.window.box()).bounds,
            "pixel_size": grid.pixel_size,
            "values": scene.values().model_dump(),
        }
        return record | scene.notes


def _dataset(path: Path) -> Record:
    path = path if path.is_dir() else path.parent
    if (path / MANIFEST_NAME).exists():
        return {"type": "dataset"} | Manifest.load(path / MANIFEST_NAME).model_dump(mode="json")
    splits = list(split_folders(path))
    dataset = open_dataset(path, LabelSpec(), splits)
    return {
        "type": "dataset",
        "kind": dataset.encoding.kind,
        "classes": [label.model_dump() for label in dataset.encoding.classes],
        "imagery": dataset.imagery.model_dump(),
        "splits": {split: {"tiles": len(pairs)} for split, pairs in dataset.splits.items()},
    }


def _is_divided_class_folders(path: Path) -> bool:
    """Without train/, folders of images may as well be scenes that are kept by year or place."""
    train = subfolder(path, "train") if os.path.isdir(path) else None  # noqa: PTH112 (never raises)
    return bool(train and is_image_folder(path) and len(images_by_class(train)) > 1)


def _class_folders(path: Path) -> Record:
    dataset = open_image_folder(path, list(class_split_folders(path)))
    splits = {}
    for split, images in dataset.splits.items():
        counts = Counter(dataset.classes[index].name for _, index in images)
        splits[split] = {"images": len(images), "by_class": dict(counts)}
    return {
        "type": "dataset",
        "task": "classification",
        "classes": [label.model_dump() for label in dataset.classes],
        "imagery": dataset.imagery.model_dump(),
        "image_size": dataset.image_size,
        "splits": splits,
    }


def _model(path: Path) -> Record:
    path = resolve_model(path)
    card = Model(path).card
    return {"type": "model", "bytes": path.stat().st_size} | card.model_dump(mode="json")


def _run(path: Path) -> Record:
    from rsnas.training.checkpoint import load_checkpoint, metadata_key

    _, architecture, card = load_checkpoint(path)
    described = card.model_dump(mode="json", exclude={"halo", "window", "precision"})
    key = metadata_key(architecture)
    return {"type": "run"} | described | {key: architecture.model_dump(mode="json")}


def _architecture(path: Path, classes: int, bands: int) -> Record:
    from rsnas.nets.factory import describe_costs

    architecture = find_architecture(str(path))
    costs = describe_costs(architecture, bands, classes)
    return {"type": "architecture"} | costs | architecture.model_dump(mode="json")
