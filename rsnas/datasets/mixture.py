"""Several segmentation datasets as one training set, each with its own weight and pixel size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from rsnas.card import ImagerySpec
from rsnas.datasets.classes import LabelSpec
from rsnas.datasets.imagery_scan import with_resolution
from rsnas.datasets.label_encoding import LabelEncoding
from rsnas.datasets.segmentation import Dataset, open_dataset, split_folders
from rsnas.errors import RsnasError, UsageError
from rsnas.imagery.preprocess import merge_imagery_specs

# Pixels that are more than this many times as wide as a model's coarsest are new to it.
_MAX_UPSAMPLING = 2


@dataclass(frozen=True)
class Mixture:
    """The datasets of one training, which have the same classes.

    Attributes:
        datasets: Those whose "train" split is trained on.
        validation: Those whose "val" split is validated on.
        imagery: The bands and the type of values of the first dataset, to which the others are
            matched, and the range of pixel sizes of all that are trained on.
        weights: Each dataset's relative share of the crops. None gives shares in proportion to
            the labelled pixels.
    """

    datasets: Sequence[Dataset]
    validation: Sequence[Dataset]
    imagery: ImagerySpec
    weights: Sequence[float] | None = None

    @property
    def encoding(self) -> LabelEncoding:
        """The kind and the classes."""
        return self.datasets[0].encoding

    def gsd_factor(self, dataset: Dataset) -> float:
        """Return how many times wider a dataset's finest pixels are than the mixture's."""
        if not dataset.imagery.pixel_size or not self.imagery.pixel_size:
            return 1
        size = min(dataset.imagery.pixel_size[0], self.imagery.upsample_to or math.inf)
        return max(size / self.imagery.pixel_size[0], 1)

    def for_model(self, model: ImagerySpec) -> Self:
        """Return the mixture with its imagery matched to a model's, as `rsnas segment` matches it.

        It keeps bands that differ from the model's, and pixels that are far too coarse for it.
        """
        own = self.imagery
        is_gray = model.accepts_gray and own.bands in ((None,), ("pan",))
        imagery = model if is_gray or own.bands == model.bands else own
        scale = model if _can_resample(own, model) else own
        sizes = {"pixel_size": scale.pixel_size, "upsample_to": scale.upsample_to}
        return replace(self, imagery=imagery.model_copy(update=sizes))


def open_mixture(
    paths: Sequence[Path],
    spec: LabelSpec,
    *,
    resolutions: Sequence[float] = (),
    weights: Sequence[float] | None = None,
    validation: Path | None = None,
) -> Mixture:
    """Open the datasets of a training. No dataset's "test" split is read.

    Args:
        paths: The datasets to train on.
        spec: What the user says about the labels.
        resolutions: Pixel sizes in metres for the datasets that state none: one for all of them,
            or one for each, with `validation` last.
        weights: One for each of `paths`.
        validation: A dataset to validate on, in place of the "val" splits of the others. These
            are then trained on too.
    """
    if weights and (len(weights) != len(paths) or len(paths) == 1):
        raise UsageError("--weights takes one number for each of two or more datasets")
    if validation:
        if any(path.resolve() == validation.resolve() for path in paths):
            raise UsageError(f"--val {validation}: is trained on too; give a held-out dataset")
        opened = [_open_as(path, spec, "train") for path in paths]
        opened.append(_open_as(validation, spec, "val"))
    else:
        opened = [open_dataset(path, spec) for path in paths]
    opened = _with_resolutions(opened, resolutions)
    _check_compatible(opened)

    datasets = opened[: len(paths)]
    first = datasets[0].imagery
    imagery = first if len(datasets) == 1 else _merge_imagery(datasets)
    return Mixture(datasets, opened[-1:] if validation else datasets, imagery, weights=weights)


def _can_resample(own: ImagerySpec, model: ImagerySpec) -> bool:
    if model.pixel_size is None:
        return False
    return not own.pixel_size or own.pixel_size[1] <= _MAX_UPSAMPLING * model.pixel_size[1]


def _open_as(path: Path, spec: LabelSpec, split: str) -> Dataset:
    """Open a dataset with its "train" and "val" images together in one split."""
    present = [name for name in split_folders(path) if name != "test"]
    dataset = open_dataset(path, spec, present or ["train"])
    images = [files for split_files in dataset.splits.values() for files in split_files]
    return replace(dataset, splits={split: images})


def _with_resolutions(datasets: list[Dataset], resolutions: Sequence[float]) -> list[Dataset]:
    if not resolutions:
        return datasets
    # If every dataset knows its pixel size, the first refuses the option.
    unknown = [index for index, each in enumerate(datasets) if not each.imagery.pixel_size] or [0]
    if len(resolutions) == 1:
        resolutions = [resolutions[0]] * len(unknown)
    if len(resolutions) != len(unknown):
        names = ", ".join(str(datasets[index].path) for index in unknown)
        raise UsageError(f"--resolution takes one pixel size, or one for each of {names}")
    declared = list(datasets)
    for index, resolution in zip(unknown, resolutions, strict=True):
        dataset = datasets[index]
        imagery = with_resolution(dataset.imagery, resolution, dataset.path)
        declared[index] = replace(dataset, imagery=imagery)
    return declared


def _check_compatible(datasets: Sequence[Dataset]) -> None:
    first = datasets[0]
    for dataset in datasets[1:]:
        if _describe_classes(dataset) != _describe_classes(first):
            raise RsnasError(
                f"{dataset.path}: holds {_describe_classes(dataset)}, but {first.path} holds "
                f"{_describe_classes(first)}; give all the same classes with --kind or --classes"
            )
    unknown = [dataset for dataset in datasets if not dataset.imagery.pixel_size]
    if 0 < len(unknown) < len(datasets):
        raise RsnasError(
            f"{unknown[0].path}: its pixel size is unknown, unlike that of another dataset; give "
            "it with --resolution"
        )


def _describe_classes(dataset: Dataset) -> str:
    encoding = dataset.encoding
    return f"{encoding.kind} ({', '.join(label.name for label in encoding.classes)})"


def _merge_imagery(datasets: Sequence[Dataset]) -> ImagerySpec:
    """A dataset with other bands than the first gives only its pixel size."""
    first = datasets[0].imagery
    return merge_imagery_specs(
        [
            dataset.imagery
            if dataset.imagery.bands == first.bands
            else first.model_copy(update={"pixel_size": dataset.imagery.pixel_size})
            for dataset in datasets
        ]
    )
