"""Connected components of a scene that arrives in windows, row by row.

Each window is labelled alone, which gives parts of components. A seam is a border between a
window that has arrived and one that has not. `SeamTracker` remembers which part lies on each
pixel of the seams, and merges the parts that meet there by union-find. A component that is on no
seam can grow no further, so it is complete and is handed on.

    +-------+-------+-------+
    | done  | done  | done  |
    +-------+-------+=======+       =  the seam `above` the windows to come
    | done  | last  #  next |       #  the seam `beside` the next window
    +=======+=======+-------+

Land cover uses the tracker directly. Buildings use it through `ComponentCollector`, which keeps
the probabilities of each component for instance separation.
"""

import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from rsnas.imagery.grid import Grid, Window
from rsnas.polygonize.labeling import OUTSIDE, bounding_boxes, label_components, row_runs
from rsnas.polygonize.ragged import Bools, Ints

# To bound memory, a component of buildings is closed early, and so cut along window borders, once
# its bounding box holds more pixels than this.
MAX_COMPONENT_PIXELS = 5_000_000
# The largest are also closed while the boxes of all open components hold this many times as much.
_MAX_OPEN_FACTOR = 4

T = TypeVar("T", bound=Hashable)

_log = logging.getLogger(__name__)


class Borders(NamedTuple):
    """The part IDs along the four borders of a window. A value under 1 is no part."""

    top: Ints
    bottom: Ints
    left: Ints
    right: Ints


class SeamTracker(Generic[T]):
    """Merges the parts of components across window borders, and says when each is complete.

    For each window, call `open` with each of its parts, then `join`, then `pop_complete`.

    Args:
        width: The scene's width in pixels.
        merge: Called as `merge(kept, absorbed)` to add one component's data to another's. The
            data can be any object that is hashed by identity.
    """

    def __init__(self, width: int, merge: Callable[[T, T], None]) -> None:
        self._merge = merge
        self._next_id = 1
        self._component_of: dict[int, T] = {}
        self._ids_of: dict[T, list[int]] = {}
        self._above = np.full(width, OUTSIDE, np.intp)
        self._beside = np.empty(0, np.intp)

    def __getitem__(self, part_id: int) -> T:
        return self._component_of[part_id]

    @property
    def open_components(self) -> list[T]:
        """The components that have not been popped, in the order of their first parts."""
        return list(dict.fromkeys(self._component_of.values()))

    def open(self, part: T) -> int:
        """Start a component with one part, and return the part's ID."""
        part_id = self._next_id
        self._next_id += 1
        self._component_of[part_id] = part
        self._ids_of[part] = [part_id]
        return part_id

    def seams_before(self, window: Window) -> tuple[Ints, Ints]:
        """Return the IDs on the seams above and left of the next window.

        At the scene's edge they are `OUTSIDE`.
        """
        above = self._above[window.left : window.right]
        if window.left == 0:
            return above, np.full(window.height, OUTSIDE, np.intp)
        return above, self._beside

    def join(self, window: Window, borders: Borders) -> None:
        """Merge a window's parts with those above and left of it, and move the seams past it."""
        above, beside = self.seams_before(window)
        self._union(above, borders.top)
        if window.left > 0:
            self._union(beside, borders.left)
        self._above[window.left : window.right] = borders.bottom
        self._beside = borders.right

    def pop_complete(self) -> list[T]:
        """Remove and return the components that are on no seam."""
        seams = np.concatenate([self._above, self._beside])
        growing = {self[part_id] for part_id in set(seams[seams > 0].tolist())}
        complete = [component for component in self.open_components if component not in growing]
        for component in complete:
            self._forget(component)
        return complete

    def cut_off(self, component: T) -> tuple[Ints, Ints]:
        """Remove a component that is not complete. Later windows find `OUTSIDE` in its place.

        Returns:
            Where it was on the seams: the scene's columns, and the last window's rows.
        """
        part_ids = self._ids_of[component]
        columns = np.flatnonzero(np.isin(self._above, part_ids))
        rows = np.flatnonzero(np.isin(self._beside, part_ids))
        self._above[columns] = OUTSIDE
        self._beside[rows] = OUTSIDE
        self._forget(component)
        return columns, rows

    def _union(self, old: Ints, new: Ints) -> None:
        """Merge the components that meet along a seam, each smaller one into the larger."""
        meets = (old > 0) & (new > 0)
        pairs = set(zip(old[meets].tolist(), new[meets].tolist(), strict=True))
        for old_id, new_id in sorted(pairs):
            smaller, larger = self[old_id], self[new_id]
            if smaller is larger:
                continue
            if len(self._ids_of[smaller]) > len(self._ids_of[larger]):
                smaller, larger = larger, smaller
            self._merge(larger, smaller)
            moved_ids = self._ids_of.pop(smaller)
            self._ids_of[larger] += moved_ids
            self._component_of.update(dict.fromkeys(moved_ids, larger))

    def _forget(self, component: T) -> None:
        for part_id in self._ids_of.pop(component):
            del self._component_of[part_id]


@dataclass
class Part:
    """The part of a component of buildings that lies in one window.

    Attributes:
        box: Its bounding box in the scene.
        building: The building probability times 255 within `box`, and 0 outside the part.
        outline: The same for the outline probability or the instance IDs, if there are any.
    """

    box: Window
    building: NDArray[np.uint8]
    outline: NDArray[Any] | None


@dataclass(eq=False)
class Component:
    """A connected component of the building mask: one building, or several that touch.

    Attributes:
        box: Its bounding box in the scene.
        parts: Its pixels, window by window.
        outside_pixels: The x and y of the `OUTSIDE` pixels that it touches, in arrays of (N, 2).
    """

    box: Window
    parts: list[Part]
    outside_pixels: list[Ints] = field(default_factory=list)

    @property
    def box_pixels(self) -> int:
        """The area of the bounding box in pixels."""
        return self.box.width * self.box.height

    def merge(self, other: "Component") -> None:
        """Add the pixels of another component to this one."""
        self.box = Window.between(
            left=min(self.box.left, other.box.left),
            top=min(self.box.top, other.box.top),
            right=max(self.box.right, other.box.right),
            bottom=max(self.box.bottom, other.box.bottom),
        )
        self.parts += other.parts
        self.outside_pixels += other.outside_pixels


class ComponentCollector:
    """Collects the connected components of the building mask from a grid's windows."""

    def __init__(self, grid: Grid) -> None:
        self._scene = grid.window
        self._seams = SeamTracker(grid.width, Component.merge)

    @property
    def open_components(self) -> list[Component]:
        """The components that a later window may add to."""
        return self._seams.open_components

    def add(
        self,
        window: Window,
        mask: Bools,
        *,
        building: NDArray[np.uint8],
        outline: NDArray[Any] | None,
        valid: Bools,
    ) -> list[Component]:
        """Take the next window, and return the components that no later window can add to.

        Args:
            window: Where the arrays lie in the grid. Each has the window's shape.
            mask: The building pixels.
            building: The building probability times 255.
            outline: The outline probability times 255, or the instance IDs, if there are any.
            valid: False at nodata.
        """
        labels, parts = _split_into_parts(window, mask, building=building, outline=outline)
        part_ids = [self._seams.open(Component(part.box, [part])) for part in parts]
        id_of_label = np.array([0, *part_ids], np.intp)
        if parts and not valid.all():
            self._record_nodata(window, labels, id_of_label, valid=valid)
        sides = (np.s_[0], np.s_[-1], np.s_[:, 0], np.s_[:, -1])
        borders = Borders(*(np.where(valid[s], id_of_label[labels[s]], OUTSIDE) for s in sides))
        self._record_outside_across_seams(window, borders)
        self._seams.join(window, self._end_at_scene_edge(window, borders))
        return self._seams.pop_complete() + self._pop_oversized(window)

    def _record_nodata(
        self, window: Window, labels: NDArray[Any], id_of_label: Ints, *, valid: Bools
    ) -> None:
        """Record the nodata pixels that parts touch within the window."""
        is_building = labels > 0
        is_outside = np.pad(~valid, 1)
        for dx, dy in ((1, 0), (-1, 0), (0, 1), (0, -1)):
            neighbor_is_outside = is_outside[1 + dy :, 1 + dx :][: window.height, : window.width]
            y, x = np.divmod(np.flatnonzero(is_building & neighbor_is_outside), window.width)
            pixels = np.column_stack([x + window.left + dx, y + window.top + dy])
            self._record_outside(id_of_label[labels[y, x]], pixels)

    def _record_outside_across_seams(self, window: Window, borders: Borders) -> None:
        """Record where a part on either side of a seam faces `OUTSIDE` on the other."""
        above, beside = self._seams.seams_before(window)
        for part_ids, opposite, opposite_pixels in (
            (above, borders.top, _row_pixels(window, window.top)),
            (borders.top, above, _row_pixels(window, window.top - 1)),
            (beside, borders.left, _column_pixels(window, window.left)),
            (borders.left, beside, _column_pixels(window, window.left - 1)),
        ):
            is_outside = opposite == OUTSIDE
            self._record_outside(part_ids[is_outside], opposite_pixels[is_outside])

    def _end_at_scene_edge(self, window: Window, borders: Borders) -> Borders:
        """Record contact with the scene's bottom and right edges, and keep them off the seams."""
        if window.bottom == self._scene.bottom:
            self._record_outside(borders.bottom, _row_pixels(window, window.bottom))
            borders = borders._replace(bottom=np.full_like(borders.bottom, OUTSIDE))
        if window.right == self._scene.right:
            self._record_outside(borders.right, _column_pixels(window, window.right))
            borders = borders._replace(right=np.full_like(borders.right, OUTSIDE))
        return borders

    def _record_outside(self, part_ids: Ints, pixels: Ints) -> None:
        """Record that the part `part_ids[i]` touches the `OUTSIDE` pixel `pixels[i]`."""
        for part_id in set(part_ids[part_ids > 0].tolist()):
            self._seams[part_id].outside_pixels.append(pixels[part_ids == part_id])

    def _pop_oversized(self, window: Window) -> list[Component]:
        """Cut off the largest open components until the rest are within the memory limits."""
        largest_last = sorted(self.open_components, key=lambda component: component.box_pixels)
        open_pixels = sum(component.box_pixels for component in largest_last)
        max_open_pixels = _MAX_OPEN_FACTOR * MAX_COMPONENT_PIXELS
        oversized = []
        for component in reversed(largest_last):
            if component.box_pixels <= MAX_COMPONENT_PIXELS and open_pixels <= max_open_pixels:
                break
            _log.debug("cutting the component in %s to bound memory", component.box)
            open_pixels -= component.box_pixels
            x, rows = self._seams.cut_off(component)
            # Right of this window, the seam is still that of the row of windows above.
            y = np.where(x < window.right, window.bottom, window.top)
            component.outside_pixels.append(np.column_stack([x, y]))
            component.outside_pixels.append(_column_pixels(window, window.right)[rows])
            oversized.append(component)
        return oversized


def _split_into_parts(
    window: Window, mask: Bools, *, building: NDArray[np.uint8], outline: NDArray[Any] | None
) -> tuple[NDArray[Any], list[Part]]:
    """Return the label image of a window's components, and the `Part` of each label from 1."""
    if not mask.any():
        return np.zeros(mask.shape, np.uint16), []
    runs = row_runs(mask)
    count, labels = label_components(mask, run_count=len(runs[0]))
    boxes = bounding_boxes(labels, runs, count)
    parts = []
    for label, (left, top, right, bottom) in enumerate(boxes[1:].tolist(), start=1):
        crop = slice(top, bottom), slice(left, right)
        is_own = (labels[crop] == label).view(np.uint8)
        part = Part(
            box=Window(window.left + left, window.top + top, right - left, bottom - top),
            building=building[crop] * is_own,
            outline=None if outline is None else outline[crop] * is_own,
        )
        parts.append(part)
    return labels, parts


def _row_pixels(window: Window, y: int) -> Ints:
    """Return the x and y of the pixels of a row, across the window's columns."""
    return np.column_stack([np.arange(window.left, window.right), np.full(window.width, y)])


def _column_pixels(window: Window, x: int) -> Ints:
    """Return the x and y of the pixels of a column, down the window's rows."""
    return np.column_stack([np.full(window.height, x), np.arange(window.top, window.bottom)])
