"""Building footprints from a stream of predicted windows."""

import numpy as np
import shapely
from numpy.typing import NDArray

from rsnas.card import Thresholds
from rsnas.footprints.atlas import trace_groups
from rsnas.footprints.groups import Group, GroupCollector
from rsnas.footprints.instances import reaches
from rsnas.footprints.records import Footprints, ground_steps
from rsnas.footprints.rings import build_polygons
from rsnas.footprints.style import FootprintStyle
from rsnas.imagery.grid import Grid, Window

__all__ = ["BuildingTracer", "Footprints"]

# Complete groups wait until they hold this many pixels, so that each numpy call has enough to do.
_BATCH_PIXELS = 1_500_000


class BuildingTracer:
    """Takes every window of a grid, row by row, and gives back each building once and whole."""

    def __init__(self, grid: Grid, thresholds: Thresholds, style: FootprintStyle) -> None:
        self._grid = grid
        self._thresholds = thresholds
        self._style = style
        self._min_pixels = style.min_area / abs(ground_steps(grid).determinant)
        self._collector = GroupCollector(grid)
        self._complete: list[Group] = []

    def add(
        self,
        window: Window,
        building: NDArray[np.uint8],
        outline: NDArray[np.uint8] | None,
        valid: NDArray[np.bool_],
    ) -> Footprints:
        """Take probabilities times 255, and return the buildings that are ready, if any."""
        mask = reaches(building, self._thresholds.building) & valid
        groups = self._collector.add(window, mask, building, outline, valid)
        self._complete += [group for group in groups if group.pixels >= self._min_pixels]
        if sum(group.pixels for group in self._complete) < _BATCH_PIXELS:
            return Footprints.empty()
        return self.finish()

    def finish(self) -> Footprints:
        """The buildings that remain after the last window."""
        groups, self._complete = self._complete, []
        if not groups:
            return Footprints.empty()
        traced = trace_groups(groups, self._thresholds, self._min_pixels)
        rings = traced.rings
        polygons = build_polygons(rings.points, rings.lengths, rings.label)
        return Footprints(
            self._grid.to_map(polygons),
            np.ones(len(polygons), np.uint8),
            shapely.area(polygons) * (self._grid.pixel_area or np.nan),
            traced.confidence,
            traced.cut,
        )
