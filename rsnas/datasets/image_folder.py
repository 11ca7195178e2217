"""Open a classification dataset: a folder of images for each class, as torchvision's `ImageFolder`.

The class folders lie either in the dataset's folder, or in its `train/`, `val/` and `test/`.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rsnas.card import IGNORE_INDEX, ImagerySpec, LabelClass
from rsnas.datasets.classes import classes_from_names
from rsnas.datasets.imagery_scan import (
    ImageryScan,
    common_band_order,
    common_bands,
    scan_imagery,
    subsample,
    with_resolution,
)
from rsnas.datasets.segmentation import is_dataset
from rsnas.datasets.splits import find_split_folders, hold_out_by_name
from rsnas.errors import RsnasError
from rsnas.imagery.chips import match_colors, open_image, read_image
from rsnas.imagery.open import is_scene, scenes_in
from rsnas.imagery.raster import RGB, DefaultTags
from rsnas.imagery.scene import Patch
from rsnas.utils.paths import require_file, visible_entries

_SCANNED_IMAGES = 256
_SCANNED_PIXELS_PER_IMAGE = 2**12

ImagesByClass = dict[str, list[Path]]

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImageFolder:
    """A classification dataset.

    Attributes:
        path: Its folder.
        classes: The classes, in order of name.
        imagery: The bands, value range and pixel size that the images have in common.
        image_size: The median side of an image, in pixels.
        splits: The images of each split, each with its index into `classes`.
    """

    path: Path
    classes: tuple[LabelClass, ...]
    imagery: ImagerySpec
    image_size: int
    splits: dict[str, list[tuple[Path, int]]]

    def read(self, image: Path, size: int) -> Patch:
        """Read an image, preprocessed to match `imagery`.

        Returns:
            Pixels of shape (bands, size, size): uint8 if `imagery` is 8-bit, and else float32.
        """
        return read_image(image, self.imagery, size)[0]


def open_image_folder(
    path: Path, splits: Sequence[str] = ("train", "val"), resolution: float | None = None
) -> ImageFolder:
    """Open a classification dataset.

    Args:
        path: The dataset's folder.
        splits: The splits to read. The first must exist, and is the one whose imagery is scanned.
            If "val" has no folder, it is held out of "train".
        resolution: The pixel size in metres, for images without georeferencing.
    """
    require_file(path)
    folders = class_split_folders(path) if path.is_dir() else {}
    found = _find_images(folders, splits)
    if not found.get(splits[0]):
        raise RsnasError(
            f"{path}: has no images in {splits[0]}/CLASS/ or CLASS/; give a folder that holds a "
            "folder of images for each class"
        )
    names = _class_names(found, folders, path)
    labelled = {
        split: _with_class_indices(found[split], names) for split in splits if split in found
    }
    if "val" in labelled and not labelled["val"]:
        raise RsnasError(f"{path}: has no images to validate on; give each class two or more")
    counts = {split: len(images) for split, images in labelled.items()}
    _log.info("%s: %d classes; images by split: %s", path, len(names), counts)
    scan = _scan([image for image, _ in labelled[splits[0]]])
    return ImageFolder(
        path=path,
        classes=classes_from_names(names),
        imagery=with_resolution(scan.imagery, resolution, path),
        image_size=scan.median_side,
        splits=labelled,
    )


def is_image_folder(path: Path) -> bool:
    """Return whether a path has subfolders of images, and is no segmentation dataset or scene."""
    if not path.is_dir() or is_dataset(path) or is_scene(path):
        return False
    return any(
        _has_image(class_folder)
        for split_folder in class_split_folders(path).values()
        for class_folder in _subfolders(split_folder)
    )


def class_split_folders(path: Path) -> dict[str, Path]:
    """Return the folders that hold the class folders, by split. An undivided dataset is "train"."""
    found = find_split_folders(path, lambda folder: bool(_subfolders(folder)))
    return found or {"train": path}


def images_by_class(folder: Path) -> ImagesByClass:
    """Return the images at any depth below each subfolder that has some."""
    found = {class_folder.name: scenes_in(class_folder) for class_folder in _subfolders(folder)}
    return {name: images for name, images in found.items() if images}


def hold_out_per_class(classes: ImagesByClass) -> tuple[ImagesByClass, ImagesByClass]:
    """Hold out a tenth of each class by name, and return the training and validation images."""
    train = {}
    val = {}
    for name, images in classes.items():
        held_out = hold_out_by_name(images)
        train[name] = [image for image in images if image not in held_out]
        val[name] = [image for image in images if image in held_out]
    return train, val


def _find_images(folders: dict[str, Path], splits: Sequence[str]) -> dict[str, ImagesByClass]:
    needs_hold_out = "val" in splits and "val" not in folders
    needed = {*splits, "train"} if needs_hold_out else set(splits)
    found = {split: images_by_class(folder) for split, folder in folders.items() if split in needed}
    if needs_hold_out and "train" in found:
        found["train"], found["val"] = hold_out_per_class(found["train"])
    return found


def _class_names(
    found: dict[str, ImagesByClass], folders: dict[str, Path], path: Path
) -> list[str]:
    """Return the sorted class names, and refuse a class that has nothing to train on."""
    names = sorted({name for classes in found.values() for name in classes})
    if not 2 <= len(names) <= IGNORE_INDEX:
        raise RsnasError(
            f"{path}: a classifier needs 2 to {IGNORE_INDEX} classes, and this has {len(names)}; "
            "give a folder that holds a folder of images for each class"
        )
    if "train" in found:
        for split, classes in found.items():
            if unknown := [name for name in classes if name not in found["train"]]:
                raise RsnasError(
                    f"{folders[split] / unknown[0]}: this class has no images in "
                    f"{folders['train']}; spell both folders alike, or remove this one"
                )
    return names


def _with_class_indices(classes: ImagesByClass, names: Sequence[str]) -> list[tuple[Path, int]]:
    return [(image, index) for index, name in enumerate(names) for image in classes.get(name, ())]


def _scan(images: Sequence[Path]) -> ImageryScan:
    """Scan images from all over the dataset, which may differ in their bands and types."""
    sampled = subsample(images, _SCANNED_IMAGES)
    bands = common_bands(sampled)
    if isinstance(bands, DefaultTags) and (order := common_band_order(sampled)):
        # The unnamed band tells `match_colors` that images with default tags are in this order.
        bands = tuple(name if name in RGB else None for name in map(str, order))
    return scan_imagery(
        sampled,
        bands,
        opener=open_image,
        band_matcher=match_colors,
        pixels_per_image=_SCANNED_PIXELS_PER_IMAGE,
        commonest_type_only=True,
    )


def _subfolders(folder: Path) -> list[Path]:
    return [entry for entry in visible_entries(folder) if entry.is_dir()]


def _has_image(folder: Path) -> bool:
    return any(is_scene(path) for path in folder.rglob("[!.]*") if path.is_file())
