"""What a user can choose about polygons. Light enough for the command line to import."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from rsnas.errors import UsageError

Shape = Literal["raw", "simple", "square"]
VectorFormat = Literal["gpkg", "geojson", "fgb", "shp", "parquet"]

FORMATS = {name: f".{name}" for name in get_args(VectorFormat)}


@dataclass(frozen=True)
class FootprintStyle:
    """How pixels become polygons. Sizes are ground metres in every CRS."""

    shape: Shape = "square"
    min_area: float = 4.0  # smaller polygons are dropped and smaller holes are filled
    tolerance: float | None = None  # the size of detail to smooth away; None suits the pixel size

    def __post_init__(self) -> None:
        if self.shape not in get_args(Shape):
            raise UsageError(f"--shape {self.shape}: unknown; choose raw, simple or square")
        if not 0 <= self.min_area < math.inf:
            raise UsageError(f"--min-area {self.min_area}: give square metres, zero or more")
        if self.tolerance is not None and not 0 < self.tolerance < math.inf:
            raise UsageError(f"--tolerance {self.tolerance}: give metres, above zero")
