"""Building polygons from a stream of predicted windows.

1. The connected components of the building mask are collected across windows, each until it is
   complete. So the polygons do not depend on where the window borders fall.
2. Each batch of complete components is packed side by side into a few images (`packing`).
   Instance separation and contour tracing then run once an image, and not for each building
   (`tracing`).
3. The batch's contours are regularized, unless the shape is `raw`.
4. Regularization can push nearby buildings into each other. So a polygon is held until no
   building that is still to come can reach it, and is trimmed if it overlaps another.

Steps 2 and 3 run on threads, while the caller goes on with the next windows.

Buildings that are too small or too unsure are dropped, and small holes are filled. Both are
reported as edits, so that the mask can show the same buildings as the polygons.
"""

import logging
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from rsnas.card import Thresholds
from rsnas.config.groups import PolygonOptions
from rsnas.imagery.grid import Grid, Window
from rsnas.polygonize.components import Component, ComponentCollector
from rsnas.polygonize.edits import Edits, EditSink, box_pixels, ignore_edits, pixels_inside
from rsnas.polygonize.instances import apply_threshold
from rsnas.polygonize.ragged import Bools
from rsnas.polygonize.regularize.overlaps import OverlapResolver
from rsnas.polygonize.regularize.regularizer import Regularizer
from rsnas.polygonize.tracing import BuildingTracer, TracedBatch
from rsnas.vector.features import Buildings, Footprints, measure_footprints, metric_areas

# Complete components wait until their boxes hold this many pixels. In smaller batches, the calls of
# NumPy are so short that threads mostly wait for the GIL. More threads than this would too.
_BATCH_PIXELS = 2_500_000
_MAX_THREADS = 4
# Components wait for no more of the scene than this many pixels, because the mask waits with them.
_MAX_WAIT_PIXELS = 64_000_000
# Nor is a batch left with the threads for longer than this many pixels take to arrive.
_MAX_LAG_PIXELS = 16_000_000
# A building of exactly the minimum area must not be lost to rounding.
_AREA_RTOL = 1e-6
_BACKGROUND = 0
_BUILDING = 1

_log = logging.getLogger(__name__)


# A batch's contours, its raw outlines in pixels, and its footprints.
_Polygonized = tuple[TracedBatch, NDArray[np.object_], Footprints]


class _Batch(NamedTuple):
    """Components that a thread is polygonizing.

    Attributes:
        result: What they will become; None if there are none.
        pending: Where the buildings of later batches may lie.
        top: The first row that this batch or a later one may edit.
        started: The number of pixels that had arrived when it was started.
    """

    result: Future[_Polygonized] | None
    pending: list[Window]
    top: int
    started: int


class BuildingPolygonizer:
    """Takes every window of a grid, row by row, and returns each building once and whole.

    The polygons are valid, are in the grid's map coordinates, and do not overlap.

    Args:
        grid: The grid that the windows divide.
        thresholds: How probabilities become buildings.
        options: The shape of the polygons, and their minimum area.
        on_edits: Gets the pixels of the dropped buildings and of the filled holes.
        has_ids: Whether `add` gets instance IDs in place of an outline. They then separate the
            buildings, exactly.
        threads: The number of batches that are traced and regularized at once.

    Attributes:
        dropped: The number of buildings that were dropped, under "min_area" and "min_confidence".
        dropped_pixels: Their area in pixels, under the same keys.
        settled_rows: How many of the grid's first rows will get no more edits.
    """

    def __init__(
        self,
        grid: Grid,
        thresholds: Thresholds,
        options: PolygonOptions,
        on_edits: EditSink = ignore_edits,
        *,
        has_ids: bool = False,
        threads: int = 1,
    ) -> None:
        self.dropped = Counter(min_area=0, min_confidence=0)
        self.dropped_pixels = self.dropped.copy()
        self.settled_rows = 0
        self._grid = grid
        self._thresholds = thresholds
        self._options = options
        self._on_edits = on_edits
        self._threads = min(threads, _MAX_THREADS)
        self._pool = ThreadPoolExecutor(self._threads)  # its threads end when it is garbage
        pixel_area = abs(grid.metric_transform.determinant)
        self._min_pixels = options.min_area / pixel_area
        self._tracer = BuildingTracer(
            thresholds=thresholds,
            pixel_area=pixel_area,
            min_pixels=self._min_pixels,
            has_ids=has_ids,
            fills_gaps=options.shape != "raw",
        )
        self._collector = ComponentCollector(grid)
        self._regularizer = Regularizer(grid, options)
        self._overlaps = OverlapResolver(grid, self._regularizer.max_shift_pixels)
        # The components that wait for a batch, the pixels of their boxes, and their first row.
        self._complete: list[Component] = []
        self._complete_pixels = 0
        self._complete_top = grid.height
        self._batches: deque[_Batch] = deque()
        self._arrived_pixels = 0
        self._last_start = 0
        # The raw outline, in pixels, and the ID of each building that `_overlaps` holds.
        self._held_outlines = np.empty(0, object)
        self._held_ids = np.empty(0, np.uint32)
        self._first_held_row = grid.height
        _log.info(
            "polygonizing buildings with shape %s; dropping those under %.1f pixels",
            options.shape,
            self._min_pixels,
        )

    def add(
        self,
        window: Window,
        building: NDArray[np.uint8],
        outline: NDArray[Any] | None,
        valid: Bools,
    ) -> Buildings:
        """Take the next window, and return the buildings that are ready, if any.

        Args:
            window: Where the arrays lie in the grid.
            building: The building probability times 255, (H, W).
            outline: The outline probability times 255, (H, W), if the model predicts one. With
                `has_ids`, each pixel's instance ID as uint32.
            valid: False at nodata, (H, W).
        """
        mask = apply_threshold(building, self._thresholds.building) & valid
        complete = self._collector.add(
            window, mask, building=building, outline=outline, valid=valid
        )
        self._drop_specks([c for c in complete if c.box_pixels < self._min_pixels])
        large = [c for c in complete if c.box_pixels >= self._min_pixels]
        self._complete += large
        self._complete_pixels += sum(component.box_pixels for component in large)

        width, height = self._grid.width, self._grid.height
        rest_of_row = Window.between(window.right, window.top, width, height)
        rows_below = Window.between(0, window.bottom, width, height)
        open_boxes = [component.box for component in self._collector.open_components]
        pending = [rest_of_row, rows_below, *open_boxes]
        self._complete_top = min([self._complete_top, *(component.box.top for component in large)])
        top = min(self._complete_top, *(box.top for box in pending if box.width))
        self._arrived_pixels += mask.size
        is_full = self._complete_pixels >= _BATCH_PIXELS
        if is_full or self._arrived_pixels - self._last_start >= _MAX_WAIT_PIXELS:
            self._start_batch(pending, top)
        ready = []
        while self._is_batch_due():
            ready.append(self._end_batch())
        self.settled_rows = min(self._first_held_row, top, *(each.top for each in self._batches))
        return Buildings.concat(ready)

    def finish(self) -> Buildings:
        """Return the buildings that remain after the last window."""
        self.settled_rows = self._grid.height
        self._start_batch(pending=[], top=self._grid.height)
        return Buildings.concat([self._end_batch() for _ in range(len(self._batches))])

    def _start_batch(self, pending: list[Window], top: int) -> None:
        result = self._pool.submit(self._polygonize, self._complete) if self._complete else None
        self._batches.append(_Batch(result, pending, top, started=self._arrived_pixels))
        self._complete = []
        self._complete_pixels = 0
        self._complete_top = self._grid.height
        self._last_start = self._arrived_pixels

    def _is_batch_due(self) -> bool:
        """Return whether to wait for the oldest batch. No clock decides, so runs are repeatable."""
        if not self._batches:
            return False
        lag = self._arrived_pixels - self._batches[0].started
        return len(self._batches) > self._threads or lag >= _MAX_LAG_PIXELS

    def _end_batch(self) -> Buildings:
        """Wait for the oldest batch, and return the buildings that are then ready."""
        batch = self._batches.popleft()
        if batch.result is None:
            return self._release(batch.pending)
        traced, outlines, footprints = batch.result.result()
        for reason, areas in traced.dropped_areas.items():
            self._count_dropped(reason, areas)
        self._on_edits(Edits.of(traced.dropped, _BACKGROUND))
        # These come after the drops, because a filled hole can hold a dropped building.
        self._on_edits(Edits.of(traced.filled, _BUILDING))
        if self._options.shape == "raw":
            return Buildings.of(footprints, traced.ids)
        self._overlaps.add(footprints, traced.contours.neighbors)
        self._held_outlines = np.concatenate([self._held_outlines, outlines])
        self._held_ids = np.concatenate([self._held_ids, traced.ids])
        return self._release(batch.pending)

    def _polygonize(self, components: Sequence[Component]) -> _Polygonized:
        traced = self._tracer.trace(components)
        contours = traced.contours
        _log.debug("traced %d buildings in %d components", len(contours), len(components))
        outlines = contours.rings.polygons()
        if not len(contours):
            return traced, outlines, Footprints.empty()
        if self._options.shape == "raw":
            polygons = self._grid.to_map(outlines)
        else:
            polygons = self._regularizer.regularize(contours)
        class_index = np.full(len(polygons), _BUILDING, np.uint8)
        footprints = measure_footprints(
            self._grid, polygons, class_index, confidence=contours.confidence, cut=contours.cut
        )
        return traced, outlines, footprints

    def _release(self, pending: list[Window]) -> Buildings:
        """Return the regularized buildings that are final, without those that shrank too far."""
        is_held = self._overlaps.within_reach(pending)
        outlines = self._held_outlines[~is_held]
        ids = self._held_ids[~is_held]
        self._held_outlines = self._held_outlines[is_held]
        self._held_ids = self._held_ids[is_held]
        tops = shapely.bounds(self._held_outlines)[:, 1]
        self._first_held_row = int(tops.min(initial=self._grid.height))

        regularized = self._overlaps.release(is_held)
        areas = metric_areas(regularized.geometry, self._grid)
        is_large = (areas > 0) & (areas >= self._options.min_area * (1 - _AREA_RTOL))
        self._count_dropped("min_area", shapely.area(outlines[~is_large]))
        self._on_edits(Edits.of(pixels_inside(outlines[~is_large]), _BACKGROUND))
        return Buildings.of(regularized, ids)[is_large]

    def _drop_specks(self, components: Sequence[Component]) -> None:
        """Drop components whose very boxes are too small, without the cost of tracing them."""
        if not components:
            return
        parts = [part for component in components for part in component.parts]
        is_own = np.concatenate([part.building.ravel() for part in parts]) > 0
        pixels = box_pixels(np.array([part.box for part in parts]))[is_own]
        self.dropped["min_area"] += len(components)
        self.dropped_pixels["min_area"] += len(pixels)
        self._on_edits(Edits.of(pixels, _BACKGROUND))

    def _count_dropped(self, reason: str, areas: NDArray[Any]) -> None:
        self.dropped[reason] += len(areas)
        self.dropped_pixels[reason] += int(areas.sum())
