"""The options of `rsnas segment`."""

from pathlib import Path
from typing import Self

from pydantic import model_validator

from rsnas.config.base import option
from rsnas.config.groups import (
    AoiOptions,
    BandOptions,
    BatchOptions,
    InferenceOptions,
    OrthoOptions,
    ResolutionOptions,
)
from rsnas.config.outputs import LayerOptions


class SegmentConfig(
    LayerOptions,
    BandOptions,
    ResolutionOptions,
    AoiOptions,
    InferenceOptions,
    OrthoOptions,
    BatchOptions,
):
    """The options of `rsnas segment`."""

    HEADING = "Options"

    model: Path | None = option(
        None,
        "An ONNX model, a run folder, or the name of a bundled model.",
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
    probabilities: bool = option(False, "Also write the probabilities, as <stem>.probability.tif.")
    preview: bool = option(False, "Also draw the result over the image, as <stem>.preview.png.")
    tta: bool = option(
        False, "Use test-time augmentation: average 8 flips and rotations, at 8 times the work."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.named_layer and self.polygons is False:
            self.refuse(["polygons"], f"with -o {self.output}")
        if self.mosaic:
            self.refuse(["shard"], "to --mosaic, which makes one result")
        return self
