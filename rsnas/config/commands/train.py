"""The options of `rsnas train`."""

from pathlib import Path
from typing import Self

from pydantic import PositiveFloat, model_validator

from rsnas.config.base import Config, option
from rsnas.config.groups import (
    RunOptions,
)
from rsnas.config.outputs import require_folder
from rsnas.config.values import (
    Attention,
    Grouping,
    Permutation,
    PositiveNumbers,
)

DENSEASPP_OPTIONS = ("attention", "attention_in_blocks", "grouping", "permutation")


class DatasetOptions(Config):
    """How the datasets of `rsnas train` are mixed and validated."""

    HEADING = "Datasets"

    weights: PositiveNumbers | None = option(
        None,
        "Each dataset's relative share of the training crops, as 3,1.",
        metavar="LIST",
        auto="in proportion to its labelled pixels",
    )
    val: Path | None = option(
        None,
        "Validate on this dataset, such as a held-out place, and train on the val splits too.",
        metavar="DATASET",
        auto="each dataset's val split",
    )
    resolution: PositiveNumbers | PositiveFloat | None = option(
        None,
        "The pixel size (GSD) of datasets without georeferencing: one for all of them, or one "
        "for each, as 0.3,1, with that of --val last.",
        metavar="METRES",
    )

    @property
    def resolutions(self) -> tuple[float, ...]:
        """The values of `resolution`."""
        return (self.resolution,) if isinstance(self.resolution, float) else self.resolution or ()


class TrainConfig(RunOptions, DatasetOptions):
    """The options of `rsnas train`."""

    HEADING = "Net"

    arch: str | Path | None = option(
        None,
        "The architecture: a name, timm:NAME, or the result of rsnas search, with its weights.",
        metavar="NAME|FILE",
        auto="rbpc, or timm:mobilenetv2_100 to classify",
    )
    init: Path | None = option(
        None, "Fine-tune this run, ONNX model or bundled model.", metavar="MODEL"
    )
    teacher: Path | None = option(
        None, "Also learn from this run or ONNX model, by knowledge distillation.", metavar="MODEL"
    )
    refine_labels: bool = option(
        False,
        "Use the teacher to move offset building labels onto their roofs, and to ignore buildings "
        "whose label is missing.",
    )
    pretrained: bool = option(
        True,
        "Start a timm net from its published weights, which are downloaded, and a searched "
        "net from its inherited ones.",
    )
    learning_rate: float | None = option(
        None, "The peak learning rate.", metavar="RATE", auto="the recipe's", gt=0
    )
    backbone: str | None = option(
        None, "The timm encoder of fpn or a DenseASPP.", metavar="NAME", auto="the architecture's"
    )
    attention: Attention | None = option(
        None, "Which attention a DenseASPP uses, and in what order.", auto="the architecture's"
    )
    attention_in_blocks: bool = option(
        False, "Put a DenseASPP's attention in every block, rather than once before them."
    )
    grouping: Grouping | None = option(
        None, "Which convolutions of a DenseASPP are grouped.", auto="the architecture's"
    )
    permutation: Permutation | None = option(
        None, "How a DenseASPP permutes channels between groups.", auto="the architecture's"
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        require_folder(self.output, "give -o FOLDER, and then run rsnas export")
        if self.init:
            self.refuse(
                ["arch", "backbone", *DENSEASPP_OPTIONS],
                "with --init, which brings its architecture",
            )
        if not self.teacher:
            self.refuse(["refine_labels"], "without --teacher")
        return self
