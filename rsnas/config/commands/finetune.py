"""The options of `rsnas finetune`."""

from pathlib import Path
from typing import Self

from pydantic import model_validator

from rsnas.config.base import Config, option
from rsnas.config.groups import (
    BandOptions,
    DeviceOptions,
    LabelOptions,
    OrthoOptions,
    OverwriteOptions,
    ResolutionOptions,
    SeedOptions,
)
from rsnas.config.values import Duration, Paths
from rsnas.errors import UsageError

CORRECTION_OPTIONS = ("add", "remove", "edited")


class CorrectionOptions(Config):
    """What `rsnas finetune` learns from. Each flag may be repeated."""

    HEADING = "Labels"

    labels: Paths = option(
        (),
        "Labels of ground on which everything is labelled, in any form that rsnas tile takes. "
        "Repeat it for more files.",
        metavar="PATH",
    )
    add: Paths = option(
        (), "Polygons of buildings that the model missed. Repeat it for more files.", metavar="PATH"
    )
    remove: Paths = option(
        (),
        "Polygons or points on false buildings. Repeat it for more files.",
        metavar="PATH",
    )
    edited: Paths = option(
        (),
        "A layer or an output folder of rsnas segment, in which buildings were added, deleted or "
        "reshaped. Repeat it for more files.",
        metavar="PATH",
    )


class FinetuneConfig(
    OverwriteOptions,
    SeedOptions,
    CorrectionOptions,
    LabelOptions,
    BandOptions,
    ResolutionOptions,
    OrthoOptions,
    DeviceOptions,
):
    """The options of `rsnas finetune`."""

    HEADING = "Options"

    output: Path = option(..., "The .onnx file to write.", metavar="FILE", aliases=("-o",))
    model: Path | None = option(
        None,
        "The model to start from: a run folder, an ONNX model, or a bundled model's name.",
        metavar="MODEL",
        aliases=("-m",),
        auto="buildings",
    )
    teacher: Path | None = option(
        None,
        "The model whose predictions are learned wherever there are no labels.",
        metavar="MODEL",
        auto="buildings-large for buildings, else the starting model",
    )
    mosaic: bool = option(False, "Treat the inputs as adjacent tiles of one scene.")
    time: Duration | None = option(
        None, "The wall-clock budget, such as 90s or 10m.", metavar="TIME", auto="2m"
    )
    epochs: int | None = option(
        None, "A reproducible budget in epochs, in place of --time.", metavar="N", ge=1
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.output.suffix.lower() != ".onnx":
            raise UsageError(f"-o {self.output}: name the file to write, ending in .onnx")
        if not self.given_flags(CorrectionOptions.model_fields):
            raise UsageError("give something to learn from: --labels, --add, --remove or --edited")
        if not self.labels:
            self.refuse(LabelOptions.model_fields, "without --labels")
        if self.time is not None and self.epochs is not None:
            raise UsageError("give --time or --epochs, not both")
        return self
