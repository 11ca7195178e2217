"""Open a classification dataset: a folder of images for each class."""

import hashlib
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rsnas.card import IGNORE_INDEX, ImagerySpec, LabelClass
from rsnas.datasets.classes import colored
from rsnas.datasets.segmentation import HELD_OUT_SHARE, SPLIT_FOLDERS, is_dataset
from rsnas.errors import RsnasError
from rsnas.imagery.chips import Bands, match_colors, open_image, read_image
from rsnas.imagery.open import is_scene, scenes_in
from rsnas.imagery.preprocess import declared_pixel_size
from rsnas.imagery.scene import Patch, measure_values
from rsnas.utils.paths import require_file, visible_entries

_SURVEYED_IMAGES = 256
_SAMPLED_PIXELS = 2**12  # of each surveyed image

Labelled = list[tuple[Path, int]]


@dataclass(frozen=True)
class ImageFolder:
    path: Path
    classes: tuple[LabelClass, ...]
    imagery: ImagerySpec
    image_size: int  # the median side
    splits: dict[str, Labelled]  # each image with its place in `classes`

    def read(self, image: Path, size: int) -> Patch:
        """An image fitted to `imagery`, `size` a side: uint8 if that is 8-bit, else float32."""
        return read_image(image, self.imagery, size)[0]


def is_image_folder(path: Path) -> bool:
    if not path.is_dir() or is_dataset(path) or is_scene(path):
        return False
    return any(
        _holds_image(folder)
        for split in class_split_folders(path).values()
        for folder in _subfolders(split)
    )


def class_split_folders(path: Path) -> dict[str, Path]:
    """The folders that hold the classes, by split. An undivided dataset is all "train"."""
    by_name = {folder.name.lower(): folder for folder in _subfolders(path)}
    found = {
        split: by_name[name]
        for split, names in SPLIT_FOLDERS.items()
        for name in names
        if name in by_name and _subfolders(by_name[name])
    }
    return found or {"train": path}


def images_by_class(folder: Path) -> dict[str, list[Path]]:
    """The images below each subfolder that has any."""
    found = {sub.name: scenes_in(sub) for sub in _subfolders(folder)}
    return {name: images for name, images in found.items() if images}


def open_image_folder(
    path: Path, splits: Sequence[str] = ("train", "val"), resolution: float | None = None
) -> ImageFolder:
    """Only the named splits are read. `resolution` is that of images without georeferencing."""
    require_file(path)
    folders = class_split_folders(path) if path.is_dir() else {}
    is_held_out = "val" in splits and "val" not in folders
    needed = {*splits, "train"} if is_held_out else set(splits)
    found = {s: images_by_class(folder) for s, folder in folders.items() if s in needed}
    if is_held_out and "train" in found:
        found["train"], found["val"] = hold_out(found["train"])
    if not found.get(splits[0]):
        raise RsnasError(
            f"{path}: has no images in {splits[0]}/CLASS/ or CLASS/; give a folder that holds a "
            "folder of images for each class"
        )
    names = _class_names(found, folders, path)
    labelled = {
        split: [(image, n) for n, name in enumerate(names) for image in found[split].get(name, ())]
        for split in splits
        if split in found
    }
    if "val" in labelled and not labelled["val"]:
        raise RsnasError(f"{path}: has no images to validate on; give each class two or more")
    imagery, side = _survey([image for image, _ in labelled[splits[0]]], resolution)
    return ImageFolder(path, colored(names), imagery, side, labelled)


def _class_names(
    found: dict[str, dict[str, list[Path]]], folders: dict[str, Path], path: Path
) -> list[str]:
    names = sorted({name for classes in found.values() for name in classes})
    if not 2 <= len(names) <= IGNORE_INDEX:
        raise RsnasError(
            f"{path}: a classifier needs 2 to {IGNORE_INDEX} classes, and this has {len(names)}; "
            "give a folder that holds a folder of images for each class"
        )
    for split, classes in found.items():
        if unknown := [name for name in classes if name not in found.get("train", classes)]:
            raise RsnasError(
                f"{folders[split] / unknown[0]}: this class has no images in {folders['train']}; "
                "spell both folders alike, or remove this one"
            )
    return names


def hold_out(
    classes: dict[str, list[Path]],
) -> tuple[dict[str, list[Path]], dict[str, list[Path]]]:
    """A tenth of each class, by name, so that every run gets the same. A lone image trains."""
    train, val = {}, {}
    for name, images in classes.items():
        count = min(max(1, round(HELD_OUT_SHARE * len(images))), len(images) - 1)
        ranked = sorted(images, key=lambda image: hashlib.sha256(os.fsencode(image.name)).digest())
        held = set(ranked[:count])
        train[name] = [image for image in images if image not in held]
        val[name] = [image for image in images if image in held]
    return train, val


def _survey(images: list[Path], resolution: float | None) -> tuple[ImagerySpec, int]:
    """What images from all over the dataset have in common, and their median side."""
    surveyed = images[:: 1 + len(images) // _SURVEYED_IMAGES]
    bands = _common_bands(surveyed)
    samples: dict[str, list[NDArray[Any]]] = {}
    sides, sizes = [], list[float]()
    for image in surveyed:
        with open_image(image) as scene:
            sample = match_colors(scene, bands).sample()
            # Values of different types cannot be pooled, so the commonest type decides.
            kind = "bytes" if sample.dtype == np.uint8 else sample.dtype.kind.replace("u", "i")
            thinned = sample[:, :: 1 + sample.shape[1] // _SAMPLED_PIXELS]
            samples.setdefault(kind, []).append(thinned.copy())
            sides.append(np.sqrt(scene.grid.width * scene.grid.height))
            sizes += declared_pixel_size(scene, resolution) or ()
    values = measure_values(np.concatenate(max(samples.values(), key=len), axis=1))
    pixel_size = (min(sizes), max(sizes)) if sizes else None
    spec = ImagerySpec(bands=bands, values=values, pixel_size=pixel_size)
    return spec, round(float(np.median(sides)))


def _common_bands(images: list[Path]) -> Bands:
    """The bands that the most images can supply; of those, the commonest."""
    counts, examples = Counter[Bands](), dict[Bands, Path]()
    for image in images:
        with open_image(image) as scene:
            counts[scene.bands] += 1
            examples[scene.bands] = image
    served = Counter[Bands]()
    for own, example in examples.items():
        with open_image(example) as scene:
            for wanted in counts:
                with suppress(RsnasError):
                    match_colors(scene, wanted)
                    served[wanted] += counts[own]
    return max(counts, key=lambda bands: (served[bands], counts[bands], len(bands)))


def _subfolders(folder: Path) -> list[Path]:
    return list(filter(Path.is_dir, visible_entries(folder)))


def _holds_image(folder: Path) -> bool:
    return any(is_scene(path) for path in folder.rglob("[!.]*") if path.is_file())
