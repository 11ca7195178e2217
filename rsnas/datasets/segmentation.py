"""The description that `tile` leaves beside its tiles.

Open a folder of labelled images: the output of `tile`, or plain images/ and labels/.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from rsnas.card import IGNORE_INDEX, Document, Frozen, ImagerySpec, Kind, LabelClass
from rsnas.config.values import Split
from rsnas.datasets.classes import LabelSpec
from rsnas.datasets.label_encoding import LabelEncoding, scan_labels
from rsnas.datasets.label_raster import LabelRaster
from rsnas.datasets.labels import LabelFolder, RasterLabels
from rsnas.datasets.splits import place_of, split_ground
from rsnas.errors import RsnasError
from rsnas.imagery.open import open_scene, scenes_in
from rsnas.imagery.preprocess import match_bands, match_pixel_size, match_value_range, needs_stretch
from rsnas.imagery.raster import RasterScene
from rsnas.imagery.scene import Patch, Scene, measure_values
from rsnas.utils.paths import require_file, subfolder

MANIFEST_NAME = "dataset.json"


class SplitSize(Frozen):
    tiles: int
    pixels: dict[str, int]  # labelled, by class
    buildings: int | None  # one that lies on several tiles counts on each


class Manifest(Document):
    FORMAT = "rsnas dataset"
    VERSION = 1

    kind: Kind | None  # None for tiles without labels
    classes: tuple[LabelClass, ...]
    ignored: Literal[255] = 255
    imagery: ImagerySpec
    tile_size: int
    scenes: tuple[str, ...]
    splits: dict[str, SplitSize]


# Larger images are handed out in pieces.
EXAMPLE_SIZE = 1024
HELD_OUT_SHARE = 0.1
_SURVEYED_IMAGES = 64
SPLIT_FOLDERS = {"train": ("train",), "val": ("val", "valid", "validation"), "test": ("test",)}


class Pair(NamedTuple):
    image: Path
    label: Path
    instances: Path | None


class Example(NamedTuple):
    patch: Patch
    labels: NDArray[np.uint8]  # IGNORED where unlabelled or nodata
    instances: NDArray[Any] | None

    def instance_ids(self) -> NDArray[np.int32]:
        """Buildings counted from 1. A plain mask cannot tell touching ones apart."""
        is_building = self.labels == 1
        if self.instances is None:
            return cv2.connectedComponents(is_building.view(np.uint8), connectivity=4)[1].astype(
                np.int32, copy=False
            )
        numbers = np.zeros(self.labels.shape, np.int32)
        numbers[is_building] = np.unique(self.instances[is_building], return_inverse=True)[1] + 1
        return numbers


@dataclass(frozen=True)
class Dataset:
    path: Path
    encoding: LabelEncoding
    imagery: ImagerySpec
    splits: dict[str, list[Pair]]
    is_tiled: bool  # written by `tile`, so each tile carries its scene's value range

    def read(self, pair: Pair, imagery: ImagerySpec | None = None) -> Iterator[Example]:
        """One labelled image, fitted to `imagery`, which is the dataset's own unless given."""
        with open_scene(pair.image) as source:
            scene = self.fit(source, imagery or self.imagery)
            labels = RasterLabels(pair.label, self.encoding)
            with labels.align(pair.image, source.grid, scene.grid) as placed:
                for window in scene.grid.window.blocks(EXAMPLE_SIZE):
                    patch = scene.read(window)
                    classes, instances = placed.read(window)
                    classes[~patch.valid] = IGNORE_INDEX
                    if pair.instances:
                        with LabelRaster(pair.instances) as raster:
                            instances = raster.read(source.grid, scene.grid.cropped(window))
                    yield Example(patch, classes, instances)

    def fit(self, scene: Scene, imagery: ImagerySpec) -> Scene:
        scene = match_bands(scene, imagery.bands)
        # One small image says little of the range: a dark one must stay dark.
        if self.is_tiled or needs_stretch(self.imagery.values, imagery.values):
            scene = match_value_range(scene, imagery.values)
        elif imagery.values.bits != 8 and scene.dtype == np.uint8:
            raise RsnasError(
                f"{scene.path}: is 8-bit, but other images of {self.path} are not; convert them "
                "to one type, or cut them with rsnas tile"
            )
        elif imagery.values.bits == 8 and scene.dtype != np.uint8 and scene.values().bits != 8:
            raise RsnasError(
                f"{scene.path}: is not 8-bit, but other images of {self.path} are; convert them "
                "to one type, or cut them with rsnas tile"
            )
        if imagery is self.imagery:
            return scene
        declared = self.imagery.pixel_size[0] if self.imagery.pixel_size else None
        return match_pixel_size(scene, imagery.pixel_size, declared)


def is_dataset(path: Path) -> bool:
    return (path / MANIFEST_NAME).is_file() or bool(split_folders(path))


def split_folders(path: Path) -> dict[str, Path]:
    """The folders that hold images/, by split. An undivided dataset is all "train"."""
    found = {
        split: folder
        for split, names in SPLIT_FOLDERS.items()
        for name in names
        if (folder := subfolder(path, name)) and subfolder(folder, "images")
    }
    return ({"train": path} if subfolder(path, "images") else {}) | found


def scored_split(path: Path, folders: dict[str, Path], wanted: Split | None) -> tuple[str, str]:
    """The split that a model is scored on, and what a record calls it."""
    split = wanted or next((name for name in ("test", "val") if name in folders), "train")
    return split, "all" if folders.get(split) == path else split


def open_dataset(
    path: Path,
    options: LabelSpec,
    splits: Sequence[str] = ("train", "val"),
    resolution: float | None = None,
) -> Dataset:
    """Only the named splits are read. `resolution` is that of images without georeferencing."""
    require_file(path)
    manifest = Manifest.load(path / MANIFEST_NAME) if (path / MANIFEST_NAME).exists() else None
    if manifest and manifest.kind is None:
        raise RsnasError(f"{path}: its tiles have no labels; run rsnas tile again with --labels")
    folders = split_folders(path)
    if splits[0] not in folders:
        raise RsnasError(
            f"{path}: has no {splits[0]}/images/ or images/ folder; give the output of rsnas tile, "
            "or a folder with images/ and labels/"
        )
    pairs = {split: _pairs(folders[split]) for split in splits if split in folders}
    everything = [pair for split in pairs.values() for pair in split]
    encoding = scan_labels((pair.label for pair in everything), options, path)
    imagery = manifest.imagery if manifest else _survey_imagery(everything)
    if manifest and manifest.kind and not options.classes:
        encoding = LabelEncoding.of_indices(manifest.kind, manifest.classes).of_kind(
            options.kind, path
        )
    if resolution:
        if imagery.pixel_size:
            raise RsnasError(
                f"{path}: its pixel size is known, so --resolution does not apply; drop it"
            )
        imagery = imagery.model_copy(update={"pixel_size": (resolution, resolution)})
    if "train" in pairs and "val" in splits and "val" not in pairs:
        pairs["train"], pairs["val"] = _hold_out(pairs["train"], path)
    return Dataset(path, encoding, imagery, pairs, manifest is not None)


def _pairs(folder: Path) -> list[Pair]:
    label_folder = subfolder(folder, "labels", "masks")
    if label_folder is None:
        raise RsnasError(f"{folder}: has images/ but no labels/; put the label images there")
    image_folder = subfolder(folder, "images") or folder / "images"
    label_images, images = scenes_in(label_folder), scenes_in(image_folder)
    if not images:
        raise RsnasError(f"{image_folder}: holds no images; check the path")
    if not label_images:
        raise RsnasError(
            f"{label_folder}: holds no label images; for polygons, first run rsnas tile "
            f"{image_folder} --labels {label_folder}"
        )
    labels = LabelFolder(label_folder, label_images)
    instances = LabelFolder(folder / "instances") if (folder / "instances").is_dir() else None
    return [
        Pair(image, labels.require(image), instances.find(image) if instances else None)
        for image in images
    ]


def _hold_out(pairs: list[Pair], path: Path) -> tuple[list[Pair], list[Pair]]:
    """By ground where the images say where they lie, else by name. Every run gets the same."""
    places = []
    for pair in pairs:
        with RasterScene(pair.image) as scene:
            places.append(place_of(scene.grid, scene.grid.window, pair.image))
    # One made-up transform for all says nothing either.
    is_made_up = len(set(places)) == 1 and places[0].plane != "degrees"
    if is_made_up or all(isinstance(place.plane, Path) for place in places):
        names = [hashlib.sha256(bytes(Path(pair.image.stem))).digest() for pair in pairs]
        last = sorted(names)[max(1, round(HELD_OUT_SHARE * len(pairs))) - 1]
        splits: list[str | None] = ["val" if name <= last else "train" for name in names]
    else:
        splits = split_ground(places, np.ones((len(pairs), 1)), HELD_OUT_SHARE, seed=0)
    if "train" not in splits:
        raise RsnasError(
            f"{path}: its images cover too little ground to both train and validate on; cut them "
            "with rsnas tile"
        )
    train, val = (
        [p for p, s in zip(pairs, splits, strict=True) if s == n] for n in ("train", "val")
    )
    return train, val


def _survey_imagery(pairs: list[Pair]) -> ImagerySpec:
    with RasterScene(pairs[0].image) as first:
        bands = first.bands
    samples, sizes = [], list[float]()
    for pair in pairs[:: 1 + len(pairs) // _SURVEYED_IMAGES]:
        with open_scene(pair.image) as scene:
            sample = match_bands(scene, bands).sample()
            samples.append(sample[:, :: 1 + sample.shape[1] // 2**14])
            sizes += scene.grid.pixel_size or ()
    values = measure_values(np.concatenate(samples, axis=1))
    pixel_size = (min(sizes), max(sizes)) if sizes else None
    return ImagerySpec(bands=bands, values=values, pixel_size=pixel_size)
