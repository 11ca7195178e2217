"""The options of `rsnas tile`."""

from pathlib import Path
from typing import Self

from pydantic import model_validator

from rsnas.config.base import option
from rsnas.config.groups import (
    AoiOptions,
    BandOptions,
    BatchOptions,
    LabelOptions,
    OrthoOptions,
    OutputFolderOptions,
    SeedOptions,
)
from rsnas.config.outputs import require_folder
from rsnas.errors import UsageError


class PrepareConfig(OutputFolderOptions, BandOptions, AoiOptions, OrthoOptions, BatchOptions):
    """The options of `rsnas tile --whole`."""

    HEADING = "Imagery"

    resolution: float | None = option(
        None,
        "Resample to this pixel size (GSD). For images without georeferencing, it declares "
        "their pixel size instead.",
        metavar="METRES",
        aliases=("--res",),
        gt=0,
    )
    rgb8: bool = option(False, "Convert to 8-bit RGB, with one contrast stretch for each scene.")

    @model_validator(mode="after")
    def _check_output(self) -> Self:
        require_folder(self.output)
        return self


class TileConfig(LabelOptions, SeedOptions, PrepareConfig):
    """The options of `rsnas tile`."""

    HEADING = "Dataset"

    labels: Path | None = option(
        None, "The labels: a vector file, a label image, or a folder of either.", metavar="PATH"
    )
    size: int | None = option(
        None,
        "The side of a tile.",
        metavar="PIXELS",
        auto="512, or less for small scenes",
        ge=32,
        le=8192,
    )
    val_share: float = option(
        0.2,
        "The fraction of the labelled area that is held out for validation.",
        metavar="FRACTION",
        ge=0.01,
        le=0.9,
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.labels is None:
            self.refuse([*LabelOptions.model_fields, "val_share", "seed"], "without --labels")
        if self.shard:
            raise UsageError(
                "a dataset has one split over all its scenes, so --shard needs --whole; tile the "
                "shards' COGs afterwards, or use --scheduler"
            )
        return self
