"""Building polygons from a stream of predicted windows.

1. The connected components of the building mask are collected across windows, each until it is
   complete. So the polygons do not depend on where the window borders fall.
2. A batch of complete components is packed side by side into one image, by shelf packing.
   Instance separation and contour tracing then run once for the batch, and not for each building.
3. The contours are regularized, unless the shape is `raw`.
4. Regularization can push nearby buildings into each other. So a polygon is held until no
   building that is still to come can reach it, and is trimmed if it overlaps another.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from rsnas.card import Thresholds
from rsnas.config.groups import PolygonOptions
from rsnas.imagery.grid import Grid, Window
from rsnas.polygonize.components import Component, ComponentCollector
from rsnas.polygonize.contours import BuildingContours, build_polygons, find_corners, link_rings
from rsnas.polygonize.instances import apply_threshold, separate_instances
from rsnas.polygonize.labeling import (
    OUTSIDE,
    areas_and_sums,
    grow_regions,
    label_components,
    small_component_pixels,
)
from rsnas.polygonize.ragged import Bools, Ints
from rsnas.polygonize.regularize.overlaps import OverlapResolver
from rsnas.polygonize.regularize.regularizer import Regularizer
from rsnas.vector.features import Footprints, measure_footprints, metric_areas

# Complete components wait until their boxes hold this many pixels, so that each numpy call has
# enough to do.
_BATCH_PIXELS = 3_000_000
# The width in pixels of the image that a batch is packed into.
_SHELF_WIDTH = 1024
# A building of exactly the minimum area must not be lost to rounding.
_AREA_RTOL = 1e-6

_log = logging.getLogger(__name__)


class BuildingPolygonizer:
    """Takes every window of a grid, row by row, and returns each building once and whole.

    The polygons are valid, are in the grid's map coordinates, and do not overlap.
    """

    def __init__(self, grid: Grid, thresholds: Thresholds, options: PolygonOptions) -> None:
        self._grid = grid
        self._thresholds = thresholds
        self._options = options
        self._pixel_area = abs(grid.metric_transform.determinant)
        self._min_pixels = options.min_area / self._pixel_area
        self._collector = ComponentCollector(grid)
        self._regularizer = Regularizer(grid, options)
        self._overlaps = OverlapResolver(grid, self._regularizer.max_shift_pixels)
        self._complete: list[Component] = []
        _log.info(
            "polygonizing buildings with shape %s; dropping those under %.1f pixels",
            options.shape,
            self._min_pixels,
        )

    def add(
        self,
        window: Window,
        building: NDArray[np.uint8],
        outline: NDArray[np.uint8] | None,
        valid: Bools,
    ) -> Footprints:
        """Take the next window, and return the buildings that are ready, if any.

        Args:
            window: Where the arrays lie in the grid.
            building: The building probability times 255, (H, W).
            outline: The outline probability times 255, (H, W), if the model predicts one.
            valid: False at nodata, (H, W).
        """
        mask = apply_threshold(building, self._thresholds.building) & valid
        complete = self._collector.add(
            window, mask, building=building, outline=outline, valid=valid
        )
        self._complete += [c for c in complete if c.box_pixels >= self._min_pixels]
        if sum(component.box_pixels for component in self._complete) < _BATCH_PIXELS:
            return Footprints.empty()

        width, height = self._grid.width, self._grid.height
        rest_of_row = Window.between(window.right, window.top, width, height)
        rows_below = Window.between(0, window.bottom, width, height)
        open_boxes = [component.box for component in self._collector.open_components]
        return self._flush(pending=[rest_of_row, rows_below, *open_boxes])

    def finish(self) -> Footprints:
        """Return the buildings that remain after the last window."""
        return self._flush(pending=[])

    def _flush(self, pending: list[Window]) -> Footprints:
        """Polygonize the complete components. `pending` is where more buildings may yet appear."""
        raw = []
        for batch in _split_into_batches(self._complete):
            contours = self._trace(batch)
            _log.debug("traced %d buildings in %d components", len(contours), len(batch))
            if not len(contours):
                continue
            if self._options.shape == "raw":
                rings = contours.rings
                polygons = build_polygons(rings.points, rings.lengths, rings.label)
                raw.append(self._footprints(self._grid.to_map(polygons), contours))
            else:
                polygons = self._regularizer.regularize(contours)
                self._overlaps.add(self._footprints(polygons, contours), contours.neighbors)
        self._complete = []

        regularized = self._overlaps.release(pending)
        areas = metric_areas(regularized.geometry, self._grid)
        is_large = (areas > 0) & (areas >= self._options.min_area * (1 - _AREA_RTOL))
        return Footprints.concat([*raw, regularized[is_large]])

    def _trace(self, components: Sequence[Component]) -> BuildingContours:
        """Separate and trace the buildings, leaving out those and the holes that are too small."""
        packed = _pack_components(components)
        labels = separate_instances(
            packed.building, packed.outline, self._thresholds, pixel_area=self._pixel_area
        )
        labels = np.ascontiguousarray(labels)

        areas, prob_sums = areas_and_sums(labels, packed.building)
        is_confident = prob_sums >= self._thresholds.confidence * 255 * areas
        is_kept = (areas >= max(self._min_pixels, 1)) & is_confident
        is_kept[0] = False
        # The kept buildings are numbered from 1. The last entry is the one that OUTSIDE reads.
        new_label = np.append(np.cumsum(is_kept) * is_kept, OUTSIDE).astype(np.int32)

        for component, shift in zip(components, packed.shifts, strict=True):
            if component.outside_pixels:
                x, y = (np.concatenate(component.outside_pixels) - shift).T
                labels[y, x] = OUTSIDE
        if self._options.shape != "raw":
            _fill_enclosed_gaps(labels, self._min_pixels)
        rings = link_rings(find_corners(labels, new_label))
        rings = rings.select(np.abs(rings.areas) >= self._min_pixels)

        # The point (0, 0) of `find_corners` is the top left of the packed image's pixel (1, 1).
        ring_component = packed.component_at(rings.first_points + 1)
        to_scene = np.repeat(packed.shifts[ring_component] + 1, rings.lengths, axis=0)
        building_component = np.zeros(is_kept.sum(), np.intp)
        building_component[rings.label - 1] = ring_component
        cut = np.zeros(len(building_component), bool)
        cut[rings.label[rings.ring[rings.other == OUTSIDE]] - 1] = True
        return BuildingContours(
            rings=replace(rings, points=rings.points + to_scene),
            component=building_component,
            confidence=prob_sums[is_kept] / areas[is_kept] / 255,
            cut=cut,
        )

    def _footprints(self, polygons: NDArray[np.object_], contours: BuildingContours) -> Footprints:
        class_index = np.ones(len(polygons), np.uint8)
        return measure_footprints(
            self._grid, polygons, class_index, confidence=contours.confidence, cut=contours.cut
        )


@dataclass(frozen=True)
class _PackedImage:
    """Components side by side in one image, each in a cell with a border of one pixel.

    Attributes:
        building: The building probability times 255.
        outline: The outline probability times 255, if the model predicts one.
        cells: The x and y of the top left of each component's cell, (components, 2).
        shifts: What to add to a pixel of each cell to get that of the scene, (components, 2).
    """

    building: NDArray[np.uint8]
    outline: NDArray[np.uint8] | None
    cells: Ints
    shifts: Ints

    def component_at(self, pixels: Ints) -> Ints:
        """Return the component whose cell holds each x and y: find the shelf, and then the cell."""
        shelf_tops = np.unique(self.cells[:, 1])
        shelf_top = shelf_tops[np.searchsorted(shelf_tops, pixels[:, 1], "right") - 1]
        cell_keys = (self.cells[:, 1] << 32) + self.cells[:, 0]
        pixel_keys = (shelf_top << 32) + pixels[:, 0]
        order = np.argsort(cell_keys)
        return order[np.searchsorted(cell_keys[order], pixel_keys, "right") - 1]


def _split_into_batches(components: Sequence[Component]) -> list[list[Component]]:
    """Give each very long component a batch of its own, or the packed image would be huge."""
    short = [c for c in components if max(c.box.shape) < _SHELF_WIDTH]
    long = [[c] for c in components if max(c.box.shape) >= _SHELF_WIDTH]
    return [short, *long] if short else long


def _pack_components(components: Sequence[Component]) -> _PackedImage:
    boxes = [component.box.pad(1) for component in components]
    cells, shape = _shelf_pack(boxes)
    shifts = np.array([(box.left, box.top) for box in boxes]) - cells
    building = np.zeros(shape, np.uint8)
    has_outline = components[0].parts[0].outline is not None
    outline = np.zeros(shape, np.uint8) if has_outline else None
    for component, (left, top) in zip(components, shifts.tolist(), strict=True):
        image_in_scene = Window(left, top, width=shape[1], height=shape[0])
        for part in component.parts:
            slices = part.box.slices_in(image_in_scene)
            building[slices] |= part.building
            if outline is not None and part.outline is not None:
                outline[slices] |= part.outline
    return _PackedImage(building=building, outline=outline, cells=cells, shifts=shifts)


def _shelf_pack(boxes: Sequence[Window]) -> tuple[Ints, tuple[int, int]]:
    """Lay boxes out in rows, tallest first. Return each one's x and y, and the whole's shape."""
    widths = [box.width for box in boxes]
    width = max(min(_SHELF_WIDTH, sum(widths)), max(widths))
    cells = np.empty((len(boxes), 2), np.intp)
    x = width  # The first box starts a shelf.
    top, bottom = 0, 0
    for index in sorted(range(len(boxes)), key=lambda index: -boxes[index].height):
        box = boxes[index]
        if x + box.width > width:
            x = 0
            top = bottom
            bottom += box.height
        cells[index] = x, top
        x += box.width
    return cells, (bottom, width)


def _fill_enclosed_gaps(labels: NDArray[np.int32], min_pixels: float) -> None:
    """Grow buildings over the small gaps that they enclose, which would each notch a wall."""
    is_gap = labels <= 0
    _, gaps = label_components(is_gap)
    pixels = small_component_pixels(is_gap, gaps, min_pixels)
    gap = gaps.ravel()[pixels]
    with_nodata = gap[labels.ravel()[pixels] == OUTSIDE]
    # The first pixel lies in the space around the components, however small that is.
    surroundings = gaps[0, 0]
    is_enclosed = ~np.isin(gap, np.append(with_nodata, surroundings))
    grow_regions(labels, pixels[is_enclosed])
