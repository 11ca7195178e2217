"""What a user can choose about polygons. Light enough for the command line to import.

How raw imagery is put on the map. A raster that is on one ignores these, or refuses them.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from rsnas.errors import UsageError

Shape = Literal["raw", "simple", "square"]
VectorFormat = Literal["gpkg", "geojson", "fgb", "shp", "parquet"]

FORMATS = {name: f".{name}" for name in get_args(VectorFormat)}


@dataclass(frozen=True)
class PolygonOptions:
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


# From below the Dead Sea to above Everest; the geoid lies within 110 m of the ellipsoid.
HEIGHT_RANGE = (-600.0, 9000.0)
MAX_GEOID_OFFSET = 110.0


@dataclass(frozen=True)
class OrthoOptions:
    """The options of `open_scene`."""

    dem: Path | None = None
    height: float | None = None  # metres, for the whole scene
    # The geoid's height above the ellipsoid, which is added to `dem` or `height`: metres, as a
    # number or as text, or the path of a geoid grid.
    geoid: str | float | None = None
    crs: str | None = None  # None: the local UTM zone
    pansharpen: bool = True
    reflectance: bool = False
    gains: tuple[float, ...] | None = None  # radiance per count, one for each output band
    scratch: Path | None = None  # where to unpack; None: the system's temporary folder

    def __post_init__(self) -> None:
        if self.dem is not None and self.height is not None:
            raise UsageError("--dem and --height both give the terrain; pass only one")
        if self.height is not None and not HEIGHT_RANGE[0] <= self.height <= HEIGHT_RANGE[1]:
            raise UsageError(f"--height {self.height:g} is no height on Earth; give it in metres")
        if self.geoid is not None and self.dem is None and self.height is None:
            raise UsageError("--geoid corrects --dem or --height; pass one of them too")
        if isinstance(self.geoid_source, float) and not abs(self.geoid_source) <= MAX_GEOID_OFFSET:
            raise UsageError(
                f"--geoid {self.geoid} is not within {MAX_GEOID_OFFSET:g} m of the ellipsoid; "
                "give the geoid's height in metres, or a geoid grid"
            )
        if self.gains is not None and not self.reflectance:
            raise UsageError("--gains are used only for reflectance; pass --reflectance too")
        if self.gains is not None and not all(0 < gain < math.inf for gain in self.gains):
            raise UsageError("--gains must be positive numbers, one for each band")

    @property
    def geoid_source(self) -> float | Path | None:
        """`geoid` as metres or as a file."""
        if self.geoid is None:
            return None
        try:
            return float(self.geoid)
        except ValueError:
            return Path(str(self.geoid))
