"""The ground's height above the ellipsoid: a DEM or one height, and the geoid under it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rsnas.errors import RsnasError
from rsnas.imagery.grid import Window
from rsnas.imagery.options import HEIGHT_RANGE, MAX_GEOID_OFFSET, SceneOptions
from rsnas.imagery.ortho.sensors import Points, SensorModel
from rsnas.imagery.ortho.surfaces import Surface

# NGA's EGM96 geoid (public domain) at every half degree, in decimetres.
EGM96 = Path(__file__).with_name("egm96.tif")

_SURVEY_SIDE = 256  # cells in the first, rough look at a DEM
_SURVEY_SLACK = 500  # metres by which peaks and valleys may exceed that look
_COVERAGE_POINTS = 129  # a side


@dataclass(frozen=True)
class Terrain:
    """The height at a place is the sum of `offset`, `geoid` and `dem`."""

    offset: float = 0.0
    geoid: Surface | None = None
    dem: Surface | None = None
    notes: dict[str, Any] = field(default_factory=dict)

    def base(self, ground: Points) -> NDArray[np.float64]:
        """The smooth part of the height: all but the DEM."""
        level = np.full(ground.shape[:-1], self.offset)
        return level if self.geoid is None else level + self.geoid.at(ground)

    def at(self, ground: Points) -> NDArray[np.float64]:
        return self.base(ground) + (0 if self.dem is None else self.dem.at(ground))

    def intersect(self, model: SensorModel, pixels: Points) -> tuple[Points, NDArray[np.float64]]:
        """The places that these pixels show, and their heights."""
        if self.dem is None:
            heights = self.at(model.to_ground(pixels, self.offset))
            return model.to_ground(pixels, heights), heights
        # Bisect along each line of sight. Unlike iteration, this converges on steep slopes.
        low = float(self.dem.heights.min()) - MAX_GEOID_OFFSET
        span = float(np.ptp(self.dem.heights)) + 2 * MAX_GEOID_OFFSET
        foot = model.to_ground(pixels, low)
        sight = model.to_ground(pixels, low + span) - foot
        share = np.full(pixels.shape[:-1], 0.5)
        for step in 0.5 ** np.arange(2, np.log2(span) + 1):
            is_buried = self.at(foot + share[..., None] * sight) > low + share * span
            share += np.where(is_buried, step, -step)
        heights = low + share * span
        return model.to_ground(pixels, heights), heights


def spread_over(image: Window, count: int) -> Points:
    """A square lattice of pixel positions that includes the image's corners."""
    columns, rows = (np.linspace(0, side, count) for side in (image.width, image.height))
    return np.stack(np.meshgrid(columns, rows), axis=-1)


def terrain_under(
    model: SensorModel, image: Window, options: SceneOptions, default_height: float
) -> Terrain:
    """The terrain that the options ask for, checked to cover the image."""
    outline = spread_over(image, 5)
    level = model.to_ground(outline, default_height)
    per_metre = (model.to_ground(outline, default_height + 100) - level) / 100

    def seen_between(low: float, high: float) -> Points:
        # Along straight lines, because RPCs run wild far outside the heights they were fitted to.
        return np.stack([level + (height - default_height) * per_metre for height in (low, high)])

    dem, geoid = None, options.geoid_source
    if options.dem is None:
        offset = default_height if options.height is None else options.height
        source = "RPC height offset" if options.height is None else "--height"
        notes: dict[str, Any] = {"height_m": round(offset, 1), "height_source": source}
    else:
        rough = Surface(options.dem, seen_between(*HEIGHT_RANGE), _SURVEY_SIDE).heights
        low, high = float(rough.min()) - _SURVEY_SLACK, float(rough.max()) + _SURVEY_SLACK
        dem, offset = Surface(options.dem, seen_between(low, high)), 0.0
        notes = {"height_source": "--dem", "dem": str(options.dem)}
        if geoid is None and dem.is_above_geoid:
            geoid = EGM96

    if isinstance(geoid, Path):
        path = EGM96 if str(geoid).lower() == "egm96" else geoid
        terrain = Terrain(offset, _geoid(path, seen_between(*HEIGHT_RANGE)), dem, notes)
        notes["geoid"] = "egm96" if path == EGM96 else str(path)
    else:
        terrain = Terrain(offset + (geoid or 0), None, dem, notes)
        notes["geoid"] = "none: heights are taken as ellipsoidal" if geoid is None else "--geoid"

    count = 5 if dem is None else _COVERAGE_POINTS
    ground, _ = terrain.intersect(model, spread_over(image, count))
    if geoid is not None:
        notes["geoid_m"] = round(float(terrain.base(ground).mean()) - offset, 1)
    for surface in filter(None, (terrain.geoid, dem)):
        missing, filled = surface.shares_unknown(ground)
        if missing:
            raise surface.not_covering(missing)
        if surface is dem:
            heights = surface.at(ground)
            notes["height_range_m"] = [round(heights.min()), round(heights.max())]
            notes["dem_filled_share"] = round(filled, 4)
    return terrain


def _geoid(path: Path, around: Points) -> Surface:
    if not path.exists():
        raise RsnasError(f"{path}: no such file; --geoid takes metres, egm96, or a geoid grid")
    geoid = Surface(path, around)
    if np.abs(geoid.heights).max() > MAX_GEOID_OFFSET:
        raise RsnasError(
            f"{path}: holds heights beyond {MAX_GEOID_OFFSET:g} m, so it is no geoid; "
            "pass a terrain model as --dem"
        )
    return geoid
