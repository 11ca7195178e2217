"""The options of `rsnas info`."""

from typing import Self

from pydantic import model_validator

from rsnas.config.base import option
from rsnas.config.groups import (
    OrthoOptions,
)
from rsnas.errors import MAX_BANDS


class InfoConfig(OrthoOptions):
    """The options of `rsnas info`."""

    HEADING = "Options"

    system: bool = option(False, "Describe this installation, for a bug report.")
    classes: int = option(
        2, "Count an architecture's parameters for this many classes.", metavar="N", ge=1, le=254
    )
    bands: int = option(
        3,
        "Count an architecture's parameters for this many bands.",
        metavar="N",
        ge=1,
        le=MAX_BANDS,
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.system:
            self.refuse(["classes", "bands", *OrthoOptions.model_fields], "to --system")
        return self
