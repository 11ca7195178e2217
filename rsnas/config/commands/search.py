"""The options of `rsnas search`."""

from typing import Self

from pydantic import model_validator

from rsnas.config.base import option
from rsnas.config.groups import (
    ResolutionOptions,
    RunOptions,
)
from rsnas.config.outputs import require_folder
from rsnas.config.values import (
    Count,
    MethodName,
    SpaceName,
)
from rsnas.errors import UsageError


class SearchConfig(RunOptions, ResolutionOptions):
    """The options of `rsnas search`."""

    HEADING = "Search"

    max_params: Count | None = option(
        None,
        "The most parameters that the net may have.",
        metavar="N",
        auto="250k, or 210k in the paper's space",
    )
    max_latency: float | None = option(
        None,
        "The highest latency that the net may have, in milliseconds of one core per megapixel.",
        metavar="MS",
        auto="1.5 times the starter net's, or any in the paper's space",
        gt=0,
    )
    space: SpaceName = option(
        "fast", "The search space. fast is built for speed; paper is the published one, for a GPU."
    )
    method: MethodName = option(
        "rbpc", "The search method: RBPC-NAS, one of its two ablations, or its baseline."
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
        if self.space == "fast" and self.method == "pruning-only":
            raise UsageError("in the fast space, pruning-only is rbpc itself; add --space paper")
        has_resource_loss = self.space == "paper" and self.method in ("rbpc", "pruning-only")
        if self.gamma is not None and not has_resource_loss:
            raise UsageError("--gamma is for --space paper, with --method rbpc or pruning-only")
        return self
