"""The options of `rsnas evaluate`."""

from pathlib import Path
from typing import Self

from pydantic import model_validator

from rsnas.config.base import option
from rsnas.config.groups import (
    DeviceOptions,
    LabelOptions,
    OverwriteOptions,
    ResolutionOptions,
)
from rsnas.config.outputs import MAP_SUFFIXES
from rsnas.config.values import (
    Split,
)
from rsnas.errors import UsageError


class EvaluateConfig(OverwriteOptions, LabelOptions, ResolutionOptions, DeviceOptions):
    """The options of `rsnas evaluate`."""

    truth: Path = option(
        ..., "The ground truth: vector or raster labels or, for a model, a dataset.", metavar="PATH"
    )
    split: Split | None = option(
        None,
        "The split of the dataset to evaluate a model on.",
        auto="test, else val, else all of it",
    )
    polygons: bool | None = option(
        None,
        "Polygonize a model's masks, as rsnas segment does, which also drops specks and fills "
        "small holes in them.",
        auto="for building models",
    )
    map: Path | None = option(
        None,
        "Also write a map of true positives, false positives and false negatives (.png, or a "
        "vector file such as .gpkg), or a classifier's confusion matrix (.png).",
        metavar="FILE",
    )
    image: Path | None = option(
        None,
        "The scene, or folder of sheets, to draw a .png map over.",
        metavar="PATH",
        auto="the scene that was segmented",
    )

    @property
    def draws_map(self) -> bool:
        """Whether `map` is an image, and not a layer."""
        return self.map is not None and self.map.suffix.lower() == ".png"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.map is not None and self.map.suffix.lower() not in MAP_SUFFIXES:
            raise UsageError(f"--map {self.map}: end its name in {', '.join(MAP_SUFFIXES)}")
        if not self.draws_map:
            self.refuse(["image"], "without --map FILE.png")
        return self
