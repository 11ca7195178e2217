"""Splitting and tracing many complete groups at once, packed side by side in one image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from rsnas.card import Thresholds
from rsnas.footprints.groups import Group
from rsnas.footprints.instances import split_buildings
from rsnas.footprints.labelling import grow, label_groups, small_group_pixels
from rsnas.footprints.ragged import Flags, Floats, Ints, row_runs
from rsnas.footprints.rings import UNSEEN, Rings, find_corners, link_rings
from rsnas.footprints.style import FootprintStyle
from rsnas.imagery.grid import Window

_SHELF_WIDTH = 1024


@dataclass(frozen=True)
class Traced:
    """Buildings as rings in the scene's pixels. Label n is row n - 1 of the other arrays."""

    rings: Rings
    group: Ints
    confidence: Floats
    cut: Flags

    @cached_property
    def neighbours(self) -> tuple[Ints, Ints]:
        """The rows of each pair that shares a wall, the lower first."""
        own, other = self.rings.label[self.rings.ring], self.rings.other
        pairs = np.unique(((own - 1 << 32) + other - 1)[other > own])
        return pairs >> 32, pairs & 0xFFFFFFFF


def packable(groups: Sequence[Group]) -> list[list[Group]]:
    """Groups that pack well together. A very long one goes alone, or the image would be vast."""
    usual = [group for group in groups if max(group.box.shape) < _SHELF_WIDTH]
    alone = [[group] for group in groups if max(group.box.shape) >= _SHELF_WIDTH]
    return [usual, *alone] if usual else alone


def trace_groups(
    groups: Sequence[Group], thresholds: Thresholds, style: FootprintStyle, pixel_area: float
) -> Traced:
    """Split and trace the groups, leaving out buildings and holes under the least area."""
    min_pixels = style.min_area / pixel_area
    cells, shape = _pack([group.box.grown(1) for group in groups])
    shifts = np.array([group.box[:2] for group in groups]) - 1 - cells
    building = np.zeros(shape, np.uint8)
    has_outline = groups[0].patches[0].outline is not None
    outline = np.zeros(shape, np.uint8) if has_outline else None
    for group, (left, top) in zip(groups, shifts.tolist(), strict=True):
        for patch in group.patches:
            place = patch.window.within(Window(left, top, 0, 0))
            building[place] |= patch.building
            if outline is not None and patch.outline is not None:
                outline[place] |= patch.outline
    labels = np.ascontiguousarray(split_buildings(building, outline, thresholds, pixel_area))

    starts, lengths = row_runs(labels)
    run_labels = labels.ravel()[starts]
    pixels = np.bincount(run_labels, lengths)
    sums = np.bincount(run_labels, np.add.reduceat(building.ravel(), starts, dtype=np.uint32))
    is_kept = (pixels >= max(min_pixels, 1)) & (sums >= thresholds.confidence * 255 * pixels)
    is_kept[0] = False
    # The last entry is the one that UNSEEN, being -1, looks up.
    renumber = np.append(np.cumsum(is_kept) * is_kept, UNSEEN).astype(np.int32)

    for group, shift in zip(groups, shifts, strict=True):
        if group.rim:
            x, y = (np.concatenate(group.rim) - shift).T
            labels[y, x] = UNSEEN
    if style.shape != "raw":
        _fill_pockets(labels, min_pixels)
    rings = link_rings(find_corners(labels, renumber))
    rings = rings.only(np.abs(rings.areas) >= min_pixels)

    # A ring starts at its top left, which `find_corners` counts from the pixel before.
    ring_group = _cell_at(cells, rings.points[rings.bounds[:-1]] + 1)
    group_of = np.zeros(is_kept.sum(), np.intp)
    group_of[rings.label - 1] = ring_group
    cut = np.zeros(len(group_of), bool)
    cut[rings.label[rings.ring[rings.other == UNSEEN]] - 1] = True
    points = rings.points + np.repeat(shifts[ring_group] + 1, rings.lengths, axis=0)
    confidence = sums[is_kept] / pixels[is_kept] / 255
    return Traced(replace(rings, points=points), group_of, confidence, cut)


def _fill_pockets(labels: NDArray[np.int32], min_pixels: float) -> None:
    """Share out the small gaps that buildings enclose, which would each put a notch in a wall."""
    is_outside = labels <= 0
    _, pockets = label_groups(is_outside)
    pixels = small_group_pixels(is_outside, pockets, min_pixels)
    pocket = pockets.ravel()[pixels]
    # The first pixel of the image lies in the space around the groups, however small that is.
    is_open = np.isin(pocket, np.append(pocket[labels.ravel()[pixels] == UNSEEN], pockets[0, 0]))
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
