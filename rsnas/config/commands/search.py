"""The options of `rsnas search`."""

from pathlib import Path
from typing import Literal, Self

from pydantic import model_validator

from rsnas.config.base import option
from rsnas.config.groups import ResolutionOptions, RunOptions
from rsnas.config.outputs import require_folder
from rsnas.config.values import Count, MethodName, SpaceName


class SearchConfig(RunOptions, ResolutionOptions):
    """The options of `rsnas search`."""

    HEADING = "Search"

    max_params: Count | None = option(
        None,
        "The most parameters that the net may have.",
        metavar="N",
        auto="without --max-latency, 250k or a quarter of a timm net's; 210k in the paper's space",
    )
    max_latency: float | None = option(
        None,
        "The highest latency that the net may have, in milliseconds of one core per megapixel, or "
        "for a classifier per image.",
        metavar="MS",
        gt=0,
    )
    init: str | Path | None = option(
        None,
        "The parent to prune: a run, a model, a search, timm:NAME, or an architecture to train "
        "from scratch.",
        metavar="MODEL",
        auto="buildings, or timm:mobilenetv2_100 to classify",
    )
    pretrained: bool = option(True, "Start from the parent's weights, and not from scratch.")
    precision: Literal["auto", "fp32", "int8"] = option(
        "auto", "The number type to time the nets in. auto is what export takes for the parent."
    )
    space: SpaceName = option(
        "fast",
        "The search space. fast prunes a parent; paper trains the published supernet, for a GPU.",
    )
    method: MethodName = option(
        "rbpc", "The method of --space paper: RBPC-NAS, one of its two ablations, or its baseline."
    )
    gamma: float | None = option(
        None,
        "The weight of MACs in the resource loss of --space paper.",
        metavar="WEIGHT",
        auto="0.5",
        ge=0,
        le=100,
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        require_folder(self.output)
        if self.space == "fast":
            self.refuse(["method", "gamma"], "without --space paper")
        else:
            self.refuse(
                ["init", "pretrained", "precision"], "to --space paper, which has no parent"
            )
        if self.method not in ("rbpc", "pruning-only"):
            self.refuse(["gamma"], f"to --method {self.method}, which has no resource loss")
        return self
