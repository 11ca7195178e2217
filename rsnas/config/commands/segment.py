"""The options of `rsnas segment`."""

from pathlib import Path
from typing import Self

from pydantic import model_validator

from rsnas.config.base import option
from rsnas.config.groups import (
    AoiOptions,
    BandOptions,
    BatchOptions,
    FormatOptions,
    InferenceOptions,
    OrthoOptions,
    OutputFolderOptions,
    PolygonOptions,
    ResolutionOptions,
)
from rsnas.config.outputs import names_a_file, require_folder
from rsnas.config.values import (
    VECTOR_FORMAT_SUFFIXES,
)
from rsnas.errors import UsageError


class SegmentConfig(
    OutputFolderOptions,
    BandOptions,
    ResolutionOptions,
    AoiOptions,
    FormatOptions,
    PolygonOptions,
    InferenceOptions,
    OrthoOptions,
    BatchOptions,
):
    """The options of `rsnas segment`."""

    HEADING = "Options"

    output: Path = option(
        ...,
        "The folder to write into or, for one scene, the polygons' file, such as buildings.gpkg.",
        metavar="PATH",
        aliases=("-o",),
    )
    model: Path | None = option(
        None,
        "An ONNX model from rsnas export, or the name of a bundled model.",
        metavar="MODEL",
        aliases=("-m",),
        auto="buildings",
    )
    mosaic: bool = option(
        False, "Treat the inputs as adjacent tiles of one scene, and name its outputs mosaic."
    )
    polygons: bool | None = option(
        None, "Polygonize the mask into a vector file.", auto="for building models"
    )
    threshold: float | None = option(
        None,
        "The probability from which a pixel is a building. Lower it to find more buildings.",
        metavar="PROBABILITY",
        auto="the model's",
        gt=0,
        lt=1,
    )
    min_confidence: float = option(
        0.0,
        "Drop buildings whose mean probability is lower, from the polygons and the mask.",
        metavar="PROBABILITY",
        ge=0,
        le=1,
    )
    probabilities: bool = option(False, "Also write the probabilities, as <stem>.probability.tif.")
    preview: bool = option(False, "Also draw the result over the image, as <stem>.preview.png.")
    tta: bool = option(
        False, "Use test-time augmentation: average 8 flips and rotations, at 8 times the work."
    )

    @property
    def named_layer(self) -> Path | None:
        """`output` if it names the polygons' file, and not a folder."""
        is_layer = self.output.suffix in VECTOR_FORMAT_SUFFIXES.values()
        return self.output if is_layer and names_a_file(self.output) else None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.named_layer is None:
            suffixes = ", ".join(VECTOR_FORMAT_SUFFIXES.values())
            require_folder(self.output, f"give -o FOLDER, or a name that ends in {suffixes}")
        elif self.polygons is False:
            self.refuse(["polygons"], f"with -o {self.output}")
        elif "format" in self.model_fields_set and f".{self.format}" != self.output.suffix:
            raise UsageError(f"--format {self.format} contradicts -o {self.output}; drop it")
        if self.mosaic:
            self.refuse(["shard"], "to --mosaic, which makes one result")
        if self.shape == "raw":
            self.refuse(["tolerance"], "to --shape raw")
        return self
