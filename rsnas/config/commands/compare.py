"""The options of `rsnas compare`."""

from pathlib import Path
from typing import Self

from pydantic import model_validator

from rsnas.config.base import option
from rsnas.config.groups import (
    AoiOptions,
    BandOptions,
    InferenceOptions,
    OrthoOptions,
    OverwriteOptions,
    PolygonOptions,
    ResolutionOptions,
    ZoneOptions,
)
from rsnas.config.values import VECTOR_FORMAT_SUFFIXES, Bands
from rsnas.errors import UsageError


class CompareConfig(
    OverwriteOptions,
    BandOptions,
    ResolutionOptions,
    AoiOptions,
    PolygonOptions,
    ZoneOptions,
    InferenceOptions,
    OrthoOptions,
):
    """The options of `rsnas compare`."""

    HEADING = "Options"

    output: Path = option(
        ..., "The vector file to write, such as changes.gpkg.", metavar="FILE", aliases=("-o",)
    )
    model: Path | None = option(
        None,
        "A building model: an ONNX file, a run folder, or the name of a bundled model.",
        metavar="MODEL",
        aliases=("-m",),
        auto="buildings",
    )
    min_score: float = option(
        0.5,
        "The score from which a difference is a change. Raise it for fewer false changes.",
        metavar="SCORE",
        gt=0,
        lt=1,
    )
    coregister: bool = option(True, "Measure the shift between the two, and remove it.")
    before_bands: Bands | None = option(
        None, "--bands for the earlier imagery alone.", metavar="LIST", auto="--bands"
    )
    preview: bool = option(
        False, "Also draw both dates and the changes, as <output's stem>.preview.png."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.output.suffix not in VECTOR_FORMAT_SUFFIXES.values():
            suffixes = ", ".join(VECTOR_FORMAT_SUFFIXES.values())
            raise UsageError(f"-o {self.output}: must name a file that ends in {suffixes}")
        if self.shape == "raw":
            self.refuse(["tolerance"], "to --shape raw")
        return self
