"""Splitting and tracing many complete groups at once, packed side by side in one image.

Building footprints from a stream of predicted windows.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from rsnas.card import Thresholds
from rsnas.config.groups import PolygonOptions
from rsnas.imagery.grid import Grid, Window
from rsnas.polygonize.components import (
    Group,
    GroupCollector,
    grow,
    label_groups,
    small_group_pixels,
)
from rsnas.polygonize.contours import (
    OUTSIDE,
    BuildingContours,
    build_polygons,
    find_corners,
    link_rings,
)
from rsnas.polygonize.instances import apply_threshold, separate_instances
from rsnas.polygonize.ragged import Ints, row_runs
from rsnas.polygonize.regularize.overlaps import OverlapResolver
from rsnas.polygonize.regularize.regularizer import Regularizer
from rsnas.vector.features import Footprints, measure_footprints, metric_areas

_SHELF_WIDTH = 1024


def packable(groups: Sequence[Group]) -> list[list[Group]]:
    """Groups that pack well together. A very long one goes alone, or the image would be vast."""
    usual = [group for group in groups if max(group.box.shape) < _SHELF_WIDTH]
    alone = [[group] for group in groups if max(group.box.shape) >= _SHELF_WIDTH]
    return [usual, *alone] if usual else alone


def trace_groups(
    groups: Sequence[Group], thresholds: Thresholds, style: PolygonOptions, pixel_area: float
) -> BuildingContours:
    """Split and trace the groups, leaving out buildings and holes under the least area."""
    min_pixels = style.min_area / pixel_area
    cells, shape = _pack([group.box.pad(1) for group in groups])
    shifts = np.array([group.box[:2] for group in groups]) - 1 - cells
    building = np.zeros(shape, np.uint8)
    has_outline = groups[0].patches[0].outline is not None
    outline = np.zeros(shape, np.uint8) if has_outline else None
    for group, (left, top) in zip(groups, shifts.tolist(), strict=True):
        for patch in group.patches:
            place = patch.window.slices_in(Window(left, top, 0, 0))
            building[place] |= patch.building
            if outline is not None and patch.outline is not None:
                outline[place] |= patch.outline
    labels = np.ascontiguousarray(separate_instances(building, outline, thresholds, pixel_area))

    starts, lengths = row_runs(labels)
    run_labels = labels.ravel()[starts]
    pixels = np.bincount(run_labels, lengths)
    sums = np.bincount(run_labels, np.add.reduceat(building.ravel(), starts, dtype=np.uint32))
    is_kept = (pixels >= max(min_pixels, 1)) & (sums >= thresholds.confidence * 255 * pixels)
    is_kept[0] = False
    # The last entry is the one that UNSEEN, being -1, looks up.
    renumber = np.append(np.cumsum(is_kept) * is_kept, OUTSIDE).astype(np.int32)

    for group, shift in zip(groups, shifts, strict=True):
        if group.rim:
            x, y = (np.concatenate(group.rim) - shift).T
            labels[y, x] = OUTSIDE
    if style.shape != "raw":
        _fill_pockets(labels, min_pixels)
    rings = link_rings(find_corners(labels, renumber))
    rings = rings.only(np.abs(rings.areas) >= min_pixels)

    # A ring starts at its top left, which `find_corners` counts from the pixel before.
    ring_group = _cell_at(cells, rings.points[rings.bounds[:-1]] + 1)
    group_of = np.zeros(is_kept.sum(), np.intp)
    group_of[rings.label - 1] = ring_group
    cut = np.zeros(len(group_of), bool)
    cut[rings.label[rings.ring[rings.other == OUTSIDE]] - 1] = True
    points = rings.points + np.repeat(shifts[ring_group] + 1, rings.lengths, axis=0)
    confidence = sums[is_kept] / pixels[is_kept] / 255
    return BuildingContours(replace(rings, points=points), group_of, confidence, cut)


def _fill_pockets(labels: NDArray[np.int32], min_pixels: float) -> None:
    """Share out the small gaps that buildings enclose, which would each put a notch in a wall."""
    is_outside = labels <= 0
    _, pockets = label_groups(is_outside)
    pixels = small_group_pixels(is_outside, pockets, min_pixels)
    pocket = pockets.ravel()[pixels]
    # The first pixel of the image lies in the space around the groups, however small that is.
    is_open = np.isin(pocket, np.append(pocket[labels.ravel()[pixels] == OUTSIDE], pockets[0, 0]))
    grow(labels, pixels[~is_open])


def _pack(boxes: Sequence[Window]) -> tuple[Ints, tuple[int, int]]:
    """Lay boxes on shelves, tallest first. Gives each box's x and y, and the shape of the whole."""
    width = max(min(_SHELF_WIDTH, sum(box.width for box in boxes)), *(box.width for box in boxes))
    cells = np.empty((len(boxes), 2), np.intp)
    x, top, bottom = width, 0, 0
    for index in sorted(range(len(boxes)), key=lambda index: -boxes[index].height):
        if x + boxes[index].width > width:
            x, top, bottom = 0, bottom, bottom + boxes[index].height
        cells[index] = x, top
        x += boxes[index].width
    return cells, (bottom, width)


def _cell_at(cells: Ints, points: Ints) -> Ints:
    shelves = np.unique(cells[:, 1])
    shelf = shelves[np.searchsorted(shelves, points[:, 1], "right") - 1]
    keys = (cells[:, 1] << 32) + cells[:, 0]
    order = np.argsort(keys)
    return order[np.searchsorted(keys[order], (shelf << 32) + points[:, 0], "right") - 1]


# Complete groups wait until they hold this many pixels, so that each numpy call has enough to do.
_BATCH_PIXELS = 3_000_000


class BuildingPolygonizer:
    """Takes every window of a grid, row by row, and gives back each building once and whole."""

    def __init__(self, grid: Grid, thresholds: Thresholds, style: PolygonOptions) -> None:
        self._grid = grid
        self._thresholds = thresholds
        self._style = style
        self._pixel_area = abs(grid.metric_transform.determinant)
        self._collector = GroupCollector(grid)
        self._regularizer = Regularizer(grid, style)
        self._spacer = OverlapResolver(grid, self._regularizer.reach)
        self._complete: list[Group] = []

    def add(
        self,
        window: Window,
        building: NDArray[np.uint8],
        outline: NDArray[np.uint8] | None,
        valid: NDArray[np.bool_],
    ) -> Footprints:
        """Take probabilities times 255, and return the buildings that are ready, if any."""
        mask = apply_threshold(building, self._thresholds.building) & valid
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
        areas = metric_areas(ready.geometry, self._grid)
        is_large = (areas > 0) & (areas >= self._style.min_area * (1 - 1e-6))
        return Footprints.concat([*drawn, ready[is_large]])

    def _draw_batch(self, groups: list[Group]) -> Footprints:
        """Raw polygons are ready at once; the others go to wait for their near neighbours."""
        traced = trace_groups(groups, self._thresholds, self._style, self._pixel_area)
        if not len(traced.group):
            return Footprints.empty()
        if self._style.shape == "raw":
            rings = traced.rings
            polygons = build_polygons(rings.points, rings.lengths, rings.label)
            return self._described(self._grid.to_map(polygons), traced)
        self._spacer.add(
            self._described(self._regularizer.polygons(traced), traced), traced.neighbors
        )
        return Footprints.empty()

    def _described(self, polygons: NDArray[np.object_], traced: BuildingContours) -> Footprints:
        classes = np.ones(len(polygons), np.uint8)
        return measure_footprints(self._grid, polygons, classes, traced.confidence, traced.cut)
