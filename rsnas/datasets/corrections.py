"""A reviewer's corrections of a model's buildings: those to add, and those to remove.

Corrections say nothing about the ground between them, so they label only what they touch.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.views import rasterize_polygons
from rsnas.utils.morphology import dilate
from rsnas.vector.reader import Polygons

# A point or a line marks what lies within this many pixels of it.
_TRACE_RADIUS = 3
# A polygon removes the whole of a predicted building if it covers this fraction of it. That takes
# the slivers by which a regularized polygon differs from its pixels.
_MIN_COVERED_FRACTION = 0.5
# An added building's wall shows in the two pixels outside it.
_WALL_PIXELS = 2


class CorrectedPixels(NamedTuple):
    """The corrections of a window, as arrays of shape (height, width).

    Attributes:
        added: An ID for each added building, and 0 elsewhere.
        removed: Where a building was removed.
        walls: The pixels just outside the added buildings, unless the model has a building there.
    """

    added: NDArray[np.int32]
    removed: NDArray[np.bool_]
    walls: NDArray[np.bool_]


class Corrections:
    """The corrections that lie on one grid. Where both apply, an addition outranks a removal.

    Args:
        grid: The grid.
        added: Files of buildings.
        removed: Files of polygons, points or lines on what is no building.

    Attributes:
        added: The added polygons, in the grid's pixels.
        removed: The removed polygons, points and lines.
    """

    def __init__(self, grid: Grid, added: Iterable[Polygons], removed: Iterable[Polygons]) -> None:
        self.added = _join(shapes_on(file, grid, traces=False) for file in added)
        self.removed = _join(shapes_on(file, grid, traces=True) for file in removed)
        self._is_trace = shapely.area(self.removed) == 0
        self._removed_areas = self.removed.copy()
        traces = self.removed[self._is_trace]
        self._removed_areas[self._is_trace] = shapely.buffer(traces, _TRACE_RADIUS)
        self._added_tree = shapely.STRtree(self.added)
        self._removed_tree = shapely.STRtree(self._removed_areas)

    @property
    def areas(self) -> NDArray[Any]:
        """A polygon for each correction."""
        return np.concatenate([self.added, self._removed_areas])

    def read(self, window: Window, predicted: NDArray[np.int32]) -> CorrectedPixels:
        """Rasterize a window, over the instance IDs that the model `predicted` in it."""
        nearby = np.sort(self._added_tree.query(window.box()))
        added = rasterize_polygons(self.added[nearby], np.arange(len(nearby)) + 1, window)
        is_near_added = dilate(added > 0, _WALL_PIXELS)
        removed = self._read_removed(window, predicted) & (added == 0)
        return CorrectedPixels(added, removed, is_near_added & (added == 0) & (predicted == 0))

    def _read_removed(self, window: Window, predicted: NDArray[np.int32]) -> NDArray[np.bool_]:
        def rasterize(indices: NDArray[np.intp]) -> NDArray[np.bool_]:
            return rasterize_polygons(self._removed_areas[indices], [1] * len(indices), window) > 0

        nearby = self._removed_tree.query(window.box())
        removed = rasterize(nearby[~self._is_trace[nearby]])
        areas = np.bincount(predicted.ravel())
        is_wrong = np.bincount(predicted.ravel(), removed.ravel()) >= _MIN_COVERED_FRACTION * areas
        for index in nearby[self._is_trace[nearby]]:
            marked = rasterize(index[None])
            if len(hits := predicted[marked & (predicted > 0)]):
                # A point near a party wall means the building that it is mostly on.
                is_wrong[np.bincount(hits).argmax()] = True
            else:
                removed |= marked
        is_wrong[0] = False
        return removed | is_wrong[predicted]


def shapes_on(file: Polygons, grid: Grid, *, traces: bool) -> NDArray[Any]:
    """Return the polygons that touch a grid, in its pixels, and with `traces` any other shapes."""
    polygons, _ = file.on_grid(grid)
    shapes = np.concatenate([polygons, file.traces_on(grid)]) if traces else polygons
    return shapes[shapely.intersects(shapes, grid.window.box())]


def _join(arrays: Iterable[NDArray[Any]]) -> NDArray[Any]:
    return np.concatenate([np.empty(0, object), *arrays])
