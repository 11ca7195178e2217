"""Read the images of datasets into the cache, and weight them for sampling."""

import logging
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from rsnas.datasets.image_folder import ImageFolder
from rsnas.datasets.mixture import Mixture
from rsnas.datasets.segmentation import Dataset, Example
from rsnas.errors import RsnasError
from rsnas.imagery.scene import Patch
from rsnas.records import Progress
from rsnas.training.data.cache import (
    UNLABELLED,
    CachedExample,
    cache_examples,
    cache_labelled_images,
)
from rsnas.training.recipes import Recipe
from rsnas.utils.threads import available_cores, map_ahead

# An image with this fraction of building pixels, or more, is oversampled in full.
_DENSE_BUILDING_FRACTION = 0.1

_log = logging.getLogger(__name__)


def read_training_examples(
    mixture: Mixture, recipe: Recipe, scratch: Path, *, progress: Progress
) -> list[CachedExample]:
    """Read and cache every dataset's training split, and give each example its weight."""
    oversampling = recipe.building_oversampling if mixture.encoding.kind == "buildings" else 1
    by_dataset = [
        _read_examples(mixture, dataset, "train", scratch=scratch, progress=progress)
        for dataset in mixture.datasets
    ]
    everything = list(chain.from_iterable(by_dataset))
    if not any(map(_foreground_fraction, everything)):
        name = mixture.encoding.classes[0].name
        path = mixture.datasets[0].path
        raise RsnasError(f"{path}: the training labels are all {name}; check the labels")
    total_pixels = sum(example.labelled_pixels for example in everything)
    # If no dataset tells buildings apart, a mask's blocks are the only instances to learn.
    knows_walls = not all(example.has_merged_instances for example in everything)

    weighted = []
    for index, examples in enumerate(by_dataset):
        weights = np.array([_oversampling_weight(example, oversampling) for example in examples])
        if mixture.weights:
            share = mixture.weights[index] / sum(mixture.weights)
            weights *= share * total_pixels / (weights @ [e.labelled_pixels for e in examples])
        weighted += [
            example._replace(
                weight=weight,
                gsd_factor=mixture.gsd_factor(mixture.datasets[index]),
                has_merged_instances=example.has_merged_instances and knows_walls,
            )
            for example, weight in zip(examples, weights.tolist(), strict=True)
        ]
    return weighted


def read_validation_examples(
    mixture: Mixture, scratch: Path, *, progress: Progress
) -> list[CachedExample]:
    """Read and cache the validation splits."""
    return [
        example
        for dataset in mixture.validation
        for example in _read_examples(mixture, dataset, "val", scratch=scratch, progress=progress)
    ]


def read_images(
    dataset: ImageFolder, split: str, scratch: Path, *, size: int, progress: Progress
) -> list[CachedExample]:
    """Read and cache one split of a classification dataset, resized to `size` pixels a side."""
    entries = dataset.splits[split]

    def read(entry: tuple[Path, int]) -> tuple[Patch, int]:
        path, label = entry
        return dataset.read(path, size), label

    def read_all() -> Iterator[tuple[Patch, int]]:
        for done, image in enumerate(map_ahead(read, entries, available_cores())):
            progress(f"reading {split} images", done / len(entries))
            yield image

    examples = cache_labelled_images(read_all(), scratch)
    if not examples:
        raise RsnasError(f"{dataset.path}: its {split} images are all nodata; check their tags")
    _log.info("%s: %d %s images", dataset.path, len(examples), split)
    return examples


def _oversampling_weight(example: CachedExample, oversampling: float) -> float:
    if oversampling == 1:
        return 1.0
    density = min(_foreground_fraction(example) / _DENSE_BUILDING_FRACTION, 1)
    return 1 + (oversampling - 1) * density


def _foreground_fraction(example: CachedExample) -> float:
    is_foreground = (example.target > 0) & (example.target < UNLABELLED)
    return np.count_nonzero(is_foreground) / example.labelled_pixels


def _read_examples(
    mixture: Mixture, dataset: Dataset, split: str, *, scratch: Path, progress: Progress
) -> list[CachedExample]:
    """Read and cache one split of a dataset, with the bands and values of the mixture."""
    pairs = dataset.splits[split]

    def read_all() -> Iterator[Example]:
        for done, pair in enumerate(pairs):
            progress(f"reading {split} images of {dataset.path.name}", done / len(pairs))
            yield from dataset.read(pair, mixture.imagery)

    examples = cache_examples(read_all(), dataset.encoding.kind, scratch)
    if not examples:
        raise RsnasError(f"{dataset.path}: no {split} image has labelled imagery; check the labels")
    megapixels = sum(example.labelled_pixels for example in examples) / 1e6
    _log.info("%s: %d %s images, %.2f labelled Mpx", dataset.path, len(pairs), split, megapixels)
    return examples
