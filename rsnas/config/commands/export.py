"""The options of `rsnas export`."""

from pathlib import Path
from typing import Literal, Self

from pydantic import model_validator

from rsnas.card import Precision
from rsnas.config.base import option
from rsnas.config.groups import (
    OverwriteOptions,
)
from rsnas.errors import UsageError


class ExportConfig(OverwriteOptions):
    """The options of `rsnas export`."""

    output: Path = option(..., "The .onnx file to write.", metavar="FILE", aliases=("-o",))
    precision: Literal["auto", Precision] = option(
        "auto",
        "The number type to compute in. auto takes int8 if that is faster and costs under 0.005 "
        "of IoU or accuracy on validation tiles, and else fp32.",
    )
    compact: bool = option(False, "Compute in fp32, but store 16-bit weights: half the file.")
    upsample_to: float | None = option(
        None,
        "Have a segmenter enlarge coarser imagery to this pixel size. It finds more small "
        "objects, and takes longer.",
        metavar="METRES",
        gt=0,
    )
    halo: int | None = option(
        None,
        "The overlap of a segmenter's windows. A smaller one is faster, and leaves more seams.",
        metavar="PIXELS",
        auto="measured",
        ge=16,
        le=512,
    )
    description: str = option(
        "", "Text for the model card: the data, its credit, the model's limits.", metavar="TEXT"
    )
    for_: Literal["rsnas", "deepness"] = option(
        "rsnas", "The tool that will run the model. deepness is a QGIS plugin."
    )
    stac: bool = option(False, "Also write <stem>.stac.json, a STAC item with the MLM extension.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.output.suffix.lower() != ".onnx":
            raise UsageError(f"-o {self.output}: name the file to write, ending in .onnx")
        if self.precision not in ("auto", "fp32"):
            self.refuse(["compact"], f"to --precision {self.precision}, which is compact already")
            self.refuse(["for_"], f"to --precision {self.precision}, since Deepness gets fp32")
        if self.for_ == "deepness":
            self.refuse(["stac", "compact"], "with --for deepness")
        return self
