"""Open a segmentation dataset: the output of `rsnas tile`, or plain `images/` and `labels/`.

Either may be divided into `train/`, `val/` and `test/`. `rsnas tile` adds `instances/`, with an ID
for each building, and the manifest `dataset.json`.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from rsnas.card import IGNORE_INDEX, Document, Frozen, ImagerySpec, Kind, LabelClass
from rsnas.config.values import Split
from rsnas.datasets.classes import LabelSpec
from rsnas.datasets.imagery_scan import (
    common_band_order,
    open_with_band_order,
    scan_imagery,
    subsample,
    with_resolution,
)
from rsnas.datasets.label_encoding import LabelEncoding, scan_labels
from rsnas.datasets.labels import RasterLabels
from rsnas.datasets.pairing import LabelFolder
from rsnas.datasets.splits import (
    HOLD_OUT_FRACTION,
    LON_LAT,
    TileExtent,
    find_split_folders,
    hold_out_by_name,
    spatial_block_split,
    tile_extent,
)
from rsnas.errors import RsnasError
from rsnas.imagery.bands import BandChoice, match_bands, match_model_bands
from rsnas.imagery.open import scenes_in
from rsnas.imagery.preprocess import match_pixel_size, match_value_range, needs_stretch
from rsnas.imagery.raster import RasterScene
from rsnas.imagery.scene import Patch, Scene
from rsnas.utils.paths import require_file, subfolder

MANIFEST_NAME = "dataset.json"
# A larger image is read as several examples.
_MAX_EXAMPLE_SIDE = 1024
_SCANNED_IMAGES = 64
_SCANNED_PIXELS_PER_IMAGE = 2**14

_log = logging.getLogger(__name__)


class SplitSize(Frozen):
    """How much one split of a tiled dataset holds.

    Attributes:
        tiles: The number of tiles.
        pixels: The number of labelled pixels, by class name.
        buildings: The number of buildings, if the labels tell them apart. Each counts once, in
            the split that holds most of it.
    """

    tiles: int
    pixels: dict[str, int]
    buildings: int | None


class Manifest(Document):
    """The contents of `dataset.json`, which `rsnas tile` writes beside its tiles.

    Attributes:
        kind: What the labels show; None for tiles without labels.
        classes: The classes, in the order of their indices in the label tiles.
        ignored: The value of unlabelled pixels in the label tiles.
        imagery: The bands, value range and pixel size of the tiles.
        tile_size: The side of a tile, in pixels.
        scenes: The file names of the scenes that were cut.
        splits: The sizes of "train" and "val"; empty for tiles without labels.
    """

    FORMAT = "rsnas dataset"
    VERSION = 1

    kind: Kind | None
    classes: tuple[LabelClass, ...]
    ignored: Literal[255] = 255
    imagery: ImagerySpec
    tile_size: int
    scenes: tuple[str, ...]
    splits: dict[str, SplitSize]


class LabelledImage(NamedTuple):
    """The files of one image: itself, its class labels, and its instance IDs if it has any."""

    image: Path
    label: Path
    instances: Path | None


class Example(NamedTuple):
    """Pixels with their labels.

    Attributes:
        patch: The pixels, of shape (bands, height, width), and which of them are valid.
        labels: Class indices of shape (height, width); `IGNORE_INDEX` where unlabelled or nodata.
        instances: Any distinct ID for each building, of shape (height, width); None if the labels
            do not tell buildings apart.
    """

    patch: Patch
    labels: NDArray[np.uint8]
    instances: NDArray[Any] | None

    def instance_ids(self) -> NDArray[np.int32]:
        """Return consecutive building IDs from 1, with 0 elsewhere, of shape (height, width).

        Without `instances` these are connected components, so buildings that touch share an ID.
        """
        is_building = self.labels == 1
        if self.instances is None:
            _, components = cv2.connectedComponents(is_building.view(np.uint8), connectivity=4)
            return components.astype(np.int32, copy=False)
        _, ranks = np.unique(self.instances[is_building], return_inverse=True)
        ids = np.zeros(self.labels.shape, np.int32)
        ids[is_building] = ranks + 1
        return ids


@dataclass(frozen=True)
class Dataset:
    """A segmentation dataset.

    Attributes:
        path: Its folder.
        encoding: The classes, and how the label images encode them.
        imagery: The bands, value range and pixel size of the images.
        splits: The images of each split that was read.
        is_tiled: Whether `rsnas tile` wrote it, so that each tile carries its scene's value range.
        band_order: The names for images with `DefaultTags`, as `--bands` would give them; None if
            the first image has other tags.
    """

    path: Path
    encoding: LabelEncoding
    imagery: ImagerySpec
    splits: dict[str, list[LabelledImage]]
    is_tiled: bool
    band_order: BandChoice | None = None

    def read(self, files: LabelledImage, imagery: ImagerySpec | None = None) -> Iterator[Example]:
        """Yield one image as examples of at most 1024 pixels a side.

        Args:
            files: An entry of `splits`.
            imagery: A model's imagery, to preprocess the image for. The default is the dataset's.
        """
        with open_with_band_order(files.image, self.band_order) as source:
            scene = self._preprocess(source, imagery or self.imagery)
            with self.labels_of(files).align(files.image, source.grid, scene.grid) as labels:
                for window in scene.grid.window.blocks(_MAX_EXAMPLE_SIDE):
                    patch = scene.read(window)
                    classes, instances = labels.read(window)
                    classes[~patch.valid] = IGNORE_INDEX
                    yield Example(patch, classes, instances)

    def labels_of(self, files: LabelledImage) -> RasterLabels:
        """Return the labels of an entry of `splits`."""
        return RasterLabels(files.label, self.encoding, instances=files.instances)

    def _preprocess(self, scene: Scene, imagery: ImagerySpec) -> Scene:
        scene = match_model_bands(scene, imagery)
        # One small image says little about the value range, and a dark one must stay dark. So it is
        # stretched only if it carries its scene's range, or if the whole dataset needs a stretch.
        if self.is_tiled or needs_stretch(self.imagery.values, imagery.values):
            scene = match_value_range(scene, imagery.values)
        else:
            self._check_bit_depth(scene, imagery.values.bits)
        if imagery is self.imagery:
            return scene
        declared = self.imagery.pixel_size[0] if self.imagery.pixel_size else None
        return match_pixel_size(scene, imagery, declared)

    def _check_bit_depth(self, scene: Scene, bits: int | None) -> None:
        remedy = "convert them to one type, or cut them with rsnas tile"
        if bits != 8 and scene.dtype == np.uint8:
            raise RsnasError(
                f"{scene.path}: is 8-bit, but other images of {self.path} are not; {remedy}"
            )
        if bits == 8 and scene.dtype != np.uint8 and scene.values().bits != 8:
            raise RsnasError(
                f"{scene.path}: is not 8-bit, but other images of {self.path} are; {remedy}"
            )


def open_dataset(
    path: Path,
    spec: LabelSpec,
    splits: Sequence[str] = ("train", "val"),
    resolution: float | None = None,
) -> Dataset:
    """Open a segmentation dataset.

    Args:
        path: The dataset's folder.
        spec: What the user says about the labels.
        splits: The splits to read. The first must exist. If "val" has no folder, it is held out
            of "train".
        resolution: The pixel size in metres, for images without georeferencing.
    """
    require_file(path)
    manifest_path = path / MANIFEST_NAME
    manifest = Manifest.load(manifest_path) if manifest_path.exists() else None
    if manifest and manifest.kind is None:
        raise RsnasError(f"{path}: its tiles have no labels; run rsnas tile again with --labels")
    folders = split_folders(path)
    if splits[0] not in folders:
        raise RsnasError(
            f"{path}: has no {splits[0]}/images/ or images/ folder; give the output of rsnas tile, "
            "or a folder with images/ and labels/"
        )
    found = {split: _pair_images(folders[split]) for split in splits if split in folders}
    all_files = [files for split_files in found.values() for files in split_files]

    encoding = scan_labels([files.label for files in all_files], spec, path)
    sampled = subsample([files.image for files in all_files], _SCANNED_IMAGES)
    band_order = None if manifest else common_band_order(sampled)
    imagery = manifest.imagery if manifest else _scan(sampled, band_order)
    if manifest and manifest.kind and not spec.classes:
        encoding = LabelEncoding.of_indices(manifest.kind, manifest.classes)
        encoding = encoding.with_kind(spec.kind, path)
    imagery = with_resolution(imagery, resolution, path)

    if "train" in found and "val" in splits and "val" not in found:
        found["train"], found["val"] = _hold_out(found["train"], path)
    _log.info("%s: images by split: %s", path, {split: len(found[split]) for split in found})
    return Dataset(
        path=path,
        encoding=encoding,
        imagery=imagery,
        splits=found,
        is_tiled=manifest is not None,
        band_order=band_order,
    )


def is_dataset(path: Path) -> bool:
    """Return whether a path is a folder with a manifest, or with `images/` in some split."""
    return (path / MANIFEST_NAME).is_file() or bool(split_folders(path))


def split_folders(path: Path) -> dict[str, Path]:
    """Return the folders that hold `images/`, by split. The dataset's own folder is "train"."""
    undivided = {"train": path} if _has_images_folder(path) else {}
    return undivided | find_split_folders(path, _has_images_folder)


def evaluation_split(path: Path, folders: dict[str, Path], wanted: Split | None) -> tuple[str, str]:
    """Choose the split to evaluate on: `wanted`, or else the first of test, val and train.

    Args:
        path: The folder of a segmentation or classification dataset.
        folders: Its split folders.
        wanted: The value of `--split`.

    Returns:
        The split, and its name in a record, which is "all" for an undivided dataset.
    """
    default = next((name for name in ("test", "val") if name in folders), "train")
    split = wanted or default
    reported_name = "all" if folders.get(split) == path else split
    return split, reported_name


def _has_images_folder(folder: Path) -> bool:
    return subfolder(folder, "images") is not None


def _pair_images(folder: Path) -> list[LabelledImage]:
    """Pair each image of one split with its label files, and leave out those that have none."""
    label_folder = subfolder(folder, "labels", "masks")
    if label_folder is None:
        raise RsnasError(f"{folder}: has images/ but no labels/; put the label images there")
    image_folder = subfolder(folder, "images") or folder / "images"
    label_images = scenes_in(label_folder)
    images = scenes_in(image_folder)
    if not images:
        raise RsnasError(f"{image_folder}: holds no images; check the path")
    if not label_images:
        raise RsnasError(
            f"{label_folder}: holds no label images; for polygons, first run rsnas tile "
            f"{image_folder} --labels {label_folder}"
        )
    labels = LabelFolder(label_folder, label_images)
    instance_folder = folder / "instances"
    instances = LabelFolder(instance_folder) if instance_folder.is_dir() else None
    paired = [
        LabelledImage(image, label, instances.find(image) if instances else None)
        for image in images
        if (label := labels.find(image))
    ]
    if not paired:
        labels.require(images[0])
    if len(paired) < len(images):
        _log.warning(
            "%s: %d of its %d images have no label in %s, so they are left out (such as %s)",
            image_folder,
            len(images) - len(paired),
            len(images),
            label_folder,
            next(image.name for image in images if not labels.find(image)),
        )
    return paired


def _scan(images: Sequence[Path], band_order: BandChoice | None) -> ImagerySpec:
    """Scan some images, with the bands of the first."""
    opener = partial(open_with_band_order, band_order=band_order)
    with opener(images[0]) as first:
        bands = first.bands
    scan = scan_imagery(
        images,
        bands,
        opener=opener,
        band_matcher=match_bands,
        pixels_per_image=_SCANNED_PIXELS_PER_IMAGE,
        commonest_type_only=False,
    )
    return scan.imagery


def _hold_out(
    all_files: Sequence[LabelledImage], path: Path
) -> tuple[list[LabelledImage], list[LabelledImage]]:
    """Return the images for training and for validation."""
    splits = _assign_splits([files.image for files in all_files])
    train = [files for files, split in zip(all_files, splits, strict=True) if split == "train"]
    val = [files for files, split in zip(all_files, splits, strict=True) if split == "val"]
    if not train or not val:
        raise RsnasError(
            f"{path}: its images cover too small an area to both train and validate on; cut them "
            "with rsnas tile"
        )
    return train, val


def _assign_splits(images: Sequence[Path]) -> list[str | None]:
    """Split images by spatial blocks if they are georeferenced, and otherwise by name."""
    extents = []
    for image in images:
        with RasterScene(image) as scene:
            extents.append(tile_extent(scene.grid, scene.grid.window, image))
    if _are_georeferenced(extents):
        one_class = np.ones((len(images), 1))
        return spatial_block_split(extents, one_class, val_fraction=HOLD_OUT_FRACTION, seed=0)
    _log.info("the images are not georeferenced, so a tenth is held out by name")
    # Images with one stem may share a label image, so they are held out together.
    val_stems = {image.stem for image in hold_out_by_name(images)}
    return ["val" if image.stem in val_stems else "train" for image in images]


def _are_georeferenced(extents: Sequence[TileExtent]) -> bool:
    if all(isinstance(extent.coordinate_space, Path) for extent in extents):
        return False
    # One placeholder transform for all the images does not locate them either.
    is_placeholder = len(set(extents)) == 1 and extents[0].coordinate_space != LON_LAT
    return not is_placeholder
