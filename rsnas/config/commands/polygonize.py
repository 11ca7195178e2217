"""The options of `rsnas polygonize`."""

from typing import Literal, Self

from pydantic import model_validator

from rsnas.config.base import option
from rsnas.config.groups import BatchOptions, ResolutionOptions
from rsnas.config.outputs import LayerOptions

MaskType = Literal["binary", "probability", "instances", "classes"]


class PolygonizeConfig(LayerOptions, ResolutionOptions, BatchOptions):
    """The options of `rsnas polygonize`."""

    HEADING = "Masks"

    mask_type: MaskType | None = option(
        None,
        "What the pixels hold: building or not, a probability, an ID for each building, or a "
        "land-cover class.",
        auto="from the pixels",
    )
    threshold: float | None = option(
        None,
        "The probability from which a pixel is a building.",
        metavar="PROBABILITY",
        auto="the one that segment used, else 0.5",
        gt=0,
        lt=1,
    )
    classes: str | None = option(
        None,
        "The names of the land-cover classes: gid5, gid15, a CSV file, or a list, as a,b (values "
        "from 0), a=1,b=2 or a=#ff0000,b=#00ff00. One named background gets no polygons.",
        metavar="LIST",
    )
    building_value: int | None = option(
        None, "Take the pixels of this value for buildings, and no others.", metavar="VALUE"
    )
    mosaic: bool = option(
        False, "Treat the masks as adjacent tiles of one mask, and name its outputs mosaic."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.building_value is not None:
            unused = ["mask_type", "classes", "threshold", "min_confidence"]
            self.refuse(unused, "with --building-value")
        if self.mask_type in ("binary", "instances"):
            self.refuse(["classes"], f"to --mask-type {self.mask_type}")
        if self.mask_type not in (None, "probability"):
            self.refuse(["threshold", "min_confidence"], f"to --mask-type {self.mask_type}")
        if self.classes or self.mask_type == "classes":
            self.refuse(["threshold", "min_confidence", "tolerance"], "to land cover")
        if self.mosaic:
            self.refuse(["shard"], "to --mosaic, which makes one result")
        return self
