"""Numbering the groups of a mask, and spreading numbers over neighbouring pixels.

Gathering groups of touching buildings from windows, until each is complete.
"""

from dataclasses import dataclass, field
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from rsnas.imagery.grid import Grid, Window
from rsnas.polygonize.contours import OUTSIDE
from rsnas.polygonize.ragged import Flags, Ints, ranges, row_runs, run_boxes

UNCLAIMED = -2


def label_groups(mask: Flags) -> tuple[int, NDArray[np.int32]]:
    """Count and number the 4-connected groups of a mask."""
    count, labels = cv2.connectedComponents(mask.view(np.uint8), connectivity=4, ltype=cv2.CV_32S)
    return count - 1, np.asarray(labels, np.int32)


def small_group_pixels(mask: Flags, labels: NDArray[Any], min_pixels: float) -> Ints:
    """The flat indices of the pixels in those groups of the mask that are under a size."""
    starts, lengths = row_runs(mask)
    label = labels.ravel()[starts]
    is_small = (np.bincount(label, lengths) < min_pixels)[label] & (label > 0)
    return ranges(starts[is_small], lengths[is_small])


def grow(labels: NDArray[np.int32], pixels: Ints, max_rounds: int | None = None) -> Ints:
    """Spread the labels above 0 over some pixels, a step a round, in place.

    The pixels are flat indices, and none may lie on the image's border. Returns those that no
    label reached, which now hold UNCLAIMED.
    """
    flat, width = labels.ravel(), labels.shape[1]
    steps = (1, -1, width, -width)
    flat[pixels] = UNCLAIMED
    found = np.maximum.reduce([flat.take(pixels - step) for step in steps])
    reached = np.flatnonzero(found > 0)
    front = pixels.take(reached)
    flat[front] = found.take(reached)
    # Later rounds look only around the pixels just claimed, so a deep region costs no more.
    for _ in range((max_rounds or labels.size) - 1):
        if not len(front):
            break
        claimed = []
        for step in steps:
            sources = front.compress(flat.take(front + step) == UNCLAIMED)
            claimed.append(sources + step)
            flat[claimed[-1]] = flat.take(sources)
        front = np.concatenate(claimed)
    return pixels.compress(flat.take(pixels) == UNCLAIMED)


# A group is closed early, and cut along window borders, once its bounding box holds this many
# pixels, or once all open groups together hold four times as many.
MAX_GROUP_PIXELS = 5_000_000


@dataclass
class Part:
    """The part of a group that lies in one window. `building` is zero outside the group."""

    window: Window
    building: NDArray[np.uint8]
    outline: NDArray[np.uint8] | None


@dataclass(eq=False)
class Group:
    box: Window
    patches: list[Part]
    ids: list[int]  # by which the seams know its patches
    rim: list[Ints] = field(default_factory=list)  # x and y of the unseen pixels that it touches

    @property
    def pixels(self) -> int:
        return self.box.width * self.box.height

    def absorb(self, other: "Group") -> None:
        one, two = self.box, other.box
        self.box = Window.between(
            min(one.left, two.left),
            min(one.top, two.top),
            max(one.right, two.right),
            max(one.bottom, two.bottom),
        )
        self.patches += other.patches
        self.ids += other.ids
        self.rim += other.rim


class GroupCollector:
    """Takes windows row by row, and gives back each group when no later window can add to it."""

    def __init__(self, grid: Grid) -> None:
        self._scene = grid.window
        self._open: dict[int, Group] = {}
        self._next_id = 1
        # The seams: ids of the last pixels seen in each column, and in each row of this window row.
        self._above = np.full(grid.width, OUTSIDE, np.intp)
        self._beside = np.empty(0, np.intp)

    @property
    def open_groups(self) -> list[Group]:
        return list(dict.fromkeys(self._open.values()))

    def add(
        self,
        window: Window,
        mask: Flags,
        building: NDArray[np.uint8],
        outline: NDArray[np.uint8] | None,
        valid: Flags,
    ) -> list[Group]:
        base = self._next_id - 1
        labels = self._open_patches(window, mask, building, outline)
        if not valid.all():
            labels[~valid] = OUTSIDE
            if mask.any():
                self._note_nodata(window, labels, base)
        top, bottom, left, right = (
            np.where(edge > 0, edge.astype(np.intp) + base, edge)
            for edge in (labels[0], labels[-1], labels[:, 0], labels[:, -1])
        )
        if window.left == 0:
            self._beside = np.full(window.height, OUTSIDE, np.intp)
        columns, rows = slice(window.left, window.right), slice(window.top, window.bottom)
        along_top = np.column_stack([np.r_[columns], np.full(window.width, window.top)])
        along_left = np.column_stack([np.full(window.height, window.left), np.r_[rows]])
        self._sew(self._above[columns], top, along_top - [0, 1], along_top)
        self._sew(self._beside, left, along_left - [1, 0], along_left)
        self._above[columns], self._beside = bottom, right

        below = along_top + np.array([0, window.height])
        beyond = along_left + np.array([window.width, 0])
        if window.bottom == self._scene.bottom:
            self._add_rim(bottom, below)
            self._above[columns] = OUTSIDE
        if window.right == self._scene.right:
            self._add_rim(right, beyond)
            self._beside = np.full(window.height, OUTSIDE, np.intp)
        return self._close_complete() + self._close_oversized(window, beyond)

    def _open_patches(
        self,
        window: Window,
        mask: Flags,
        building: NDArray[np.uint8],
        outline: NDArray[np.uint8] | None,
    ) -> NDArray[np.int32]:
        if not mask.any():
            return np.zeros(mask.shape, np.int32)
        count, labels = label_groups(mask)
        boxes = run_boxes(labels, *row_runs(mask), count)
        for label, (left, top, right, bottom) in enumerate(boxes[1:].tolist(), 1):
            crop = np.s_[top:bottom, left:right]
            box = Window(window.left + left, window.top + top, right - left, bottom - top)
            is_own = labels[crop] == label
            patch = Part(
                box, building[crop] * is_own, None if outline is None else outline[crop] * is_own
            )
            self._open[self._next_id] = Group(box, [patch], [self._next_id])
            self._next_id += 1
        return labels

    def _note_nodata(self, window: Window, labels: NDArray[np.int32], base: int) -> None:
        is_building = labels > 0
        is_unseen = np.pad(labels == OUTSIDE, 1)
        for right, down in ((1, 0), (-1, 0), (0, 1), (0, -1)):
            shifted = is_unseen[1 + down :, 1 + right :][: window.height, : window.width]
            y, x = np.divmod(np.flatnonzero(is_building & shifted), window.width)
            unseen = np.column_stack([x + window.left + right, y + window.top + down])
            self._add_rim(labels[y, x].astype(np.intp) + base, unseen)

    def _sew(self, old: Ints, new: Ints, old_pixels: Ints, new_pixels: Ints) -> None:
        """Join the groups that meet along a seam."""
        self._add_rim(old[new == OUTSIDE], new_pixels[new == OUTSIDE])
        self._add_rim(new[old == OUTSIDE], old_pixels[old == OUTSIDE])
        meets = (old > 0) & (new > 0)
        for ids in sorted(set(zip(old[meets].tolist(), new[meets].tolist(), strict=True))):
            small, large = sorted((self._open[id_] for id_ in ids), key=lambda g: len(g.ids))
            if small is not large:
                large.absorb(small)
                self._open.update(dict.fromkeys(small.ids, large))

    def _add_rim(self, ids: Ints, unseen: Ints) -> None:
        for id_ in set(ids[ids > 0].tolist()):
            self._open[id_].rim.append(unseen[ids == id_])

    def _close_complete(self) -> list[Group]:
        seams = np.concatenate([self._above, self._beside])
        growing = {self._open[id_] for id_ in set(seams[seams > 0].tolist())}
        complete = [group for group in self.open_groups if group not in growing]
        self._open = {id_: group for id_, group in self._open.items() if group in growing}
        return complete

    def _close_oversized(self, window: Window, beyond: Ints) -> list[Group]:
        groups = sorted(self.open_groups, key=lambda group: group.pixels)
        held = sum(group.pixels for group in groups)
        closed = []
        while groups and (groups[-1].pixels > MAX_GROUP_PIXELS or held > 4 * MAX_GROUP_PIXELS):
            group = groups.pop()
            held -= group.pixels
            x = np.flatnonzero(np.isin(self._above, group.ids))
            rows = np.isin(self._beside, group.ids)
            y = np.where(x < window.right, window.bottom, window.top)
            group.rim += [np.column_stack([x, y]), beyond[rows]]
            self._above[x] = self._beside[rows] = OUTSIDE
            for id_ in group.ids:
                del self._open[id_]
            closed.append(group)
        return closed
