"""The options of `rsnas classify`."""

from pathlib import Path
from typing import Self

from pydantic import model_validator

from rsnas.config.base import option
from rsnas.config.groups import (
    BandOptions,
    BatchOptions,
    FormatOptions,
    InferenceOptions,
    OutputFolderOptions,
    OverwriteOptions,
    ResolutionOptions,
)
from rsnas.config.outputs import names_a_file
from rsnas.errors import UsageError


class ClassifierOptions(OverwriteOptions, BandOptions, InferenceOptions, BatchOptions):
    """The options that `rsnas classify` has both with and without `--grid`."""

    HEADING = "Options"

    model: Path | None = option(
        None,
        "An ONNX classifier from rsnas export, or the name of a bundled one.",
        metavar="MODEL",
        aliases=("-m",),
        auto="scenes, which is for 10 m RGB imagery",
    )
    white_level: float | None = option(
        None,
        "The pixel value that is white, such as 3000, for images of another value type than the "
        "model's. 0 is black.",
        metavar="VALUE",
        gt=0,
    )


class ClassifyConfig(ClassifierOptions):
    """The options of `rsnas classify`."""

    output: Path | None = option(
        None,
        "Also write the records to this .csv file. With --grid, the folder to write into.",
        metavar="PATH",
        aliases=("-o",),
    )
    top: int = option(3, "How many of the most probable classes to list.", metavar="K", ge=1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.output is not None and self.output.suffix.lower() != ".csv":
            raise UsageError(
                f"-o {self.output}: name a .csv file, or pass --grid to write a folder"
            )
        if self.skip_existing:
            raise UsageError(
                "--skip-existing is for --grid: checking an image takes as long as classifying it"
            )
        return self


class GridConfig(OutputFolderOptions, ClassifierOptions, ResolutionOptions, FormatOptions):
    """The options of `rsnas classify --grid`."""

    cell: float | None = option(
        None,
        "The side of a cell of --grid.",
        metavar="METRES",
        auto="the extent of a training image",
        gt=0,
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if names_a_file(self.output):
            raise UsageError("--grid writes a raster and polygons; give -o FOLDER")
        return self
