"""Building footprints from a stream of predicted windows."""

import numpy as np
from numpy.typing import NDArray

from rsnas.card import Thresholds
from rsnas.footprints.atlas import Traced, packable, trace_groups
from rsnas.footprints.groups import Group, GroupCollector
from rsnas.footprints.instances import reaches
from rsnas.footprints.records import Footprints, ground_areas, measured_footprints
from rsnas.footprints.rings import build_polygons
from rsnas.footprints.spacing import Spacer
from rsnas.footprints.squaring import Squarer
from rsnas.footprints.style import FootprintStyle
from rsnas.imagery.grid import Grid, Window

# Complete groups wait until they hold this many pixels, so that each numpy call has enough to do.
_BATCH_PIXELS = 3_000_000


class BuildingTracer:
    """Takes every window of a grid, row by row, and gives back each building once and whole."""

    def __init__(self, grid: Grid, thresholds: Thresholds, style: FootprintStyle) -> None:
        self._grid = grid
        self._thresholds = thresholds
        self._style = style
        self._pixel_area = abs(grid.ground_steps.determinant)
        self._collector = GroupCollector(grid)
        self._squarer = Squarer(grid, style)
        self._spacer = Spacer(grid, self._squarer.reach)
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
        min_pixels = self._style.min_area / self._pixel_area
        self._complete += [group for group in groups if group.pixels >= min_pixels]
        if sum(group.pixels for group in self._complete) < _BATCH_PIXELS:
            return Footprints.empty()
        width, height = self._grid.width, self._grid.height
        unseen = [
            Window.between(window.right, window.top, width, height),
            Window.between(0, window.bottom, width, height),
        ]
        return self._draw(unseen + [group.box for group in self._collector.open_groups])

    def finish(self) -> Footprints:
        """The buildings that remain after the last window."""
        return self._draw([])

    def _draw(self, unfinished: list[Window]) -> Footprints:
        drawn = [self._draw_batch(batch) for batch in packable(self._complete)]
        self._complete = []
        ready = self._spacer.release(unfinished)
        areas = ground_areas(ready.geometry, self._grid)
        is_large = (areas > 0) & (areas >= self._style.min_area * (1 - 1e-6))
        return Footprints.joined([*drawn, ready[is_large]])

    def _draw_batch(self, groups: list[Group]) -> Footprints:
        """Raw polygons are ready at once; the others go to wait for their near neighbours."""
        traced = trace_groups(groups, self._thresholds, self._style, self._pixel_area)
        if not len(traced.group):
            return Footprints.empty()
        if self._style.shape == "raw":
            rings = traced.rings
            polygons = build_polygons(rings.points, rings.lengths, rings.label)
            return self._described(self._grid.to_map(polygons), traced)
        self._spacer.add(self._described(self._squarer.polygons(traced), traced), traced.neighbours)
        return Footprints.empty()

    def _described(self, polygons: NDArray[np.object_], traced: Traced) -> Footprints:
        classes = np.ones(len(polygons), np.uint8)
        return measured_footprints(self._grid, polygons, classes, traced.confidence, traced.cut)
