"""Giving specks of land cover to the regions around them, window by window.

Land-cover polygons from a stream of classified windows.

Only the corners of an open region are kept, so it costs memory by its outline, not its area.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from rsnas.card import IGNORE_INDEX
from rsnas.config.groups import PolygonOptions
from rsnas.imagery.grid import Grid, Window
from rsnas.polygonize.components import grow, label_groups
from rsnas.polygonize.contours import OUTSIDE, Corners, build_polygons, find_corners, link_rings
from rsnas.polygonize.ragged import Floats, Ints, offsets, row_runs, run_boxes
from rsnas.polygonize.simplify import straighten
from rsnas.vector.features import Footprints, measure_footprints

# A speck is no longer than this, so that a margin around each window is enough to know one.
MAX_SPECK_LENGTH = 64


class Margins:
    """Lets windows lag behind those that arrive, so that each has a margin on every side."""

    def __init__(self, scene: Window, margin: int, layers: int) -> None:
        self._scene = scene
        self._margin = margin
        self._above = np.full((layers, 2 * margin, scene.width), IGNORE_INDEX, np.uint8)
        self._beside = np.empty(0, np.uint8)

    def add(self, window: Window, pixels: NDArray[np.uint8]) -> tuple[Window, NDArray[np.uint8]]:
        """A window, which may be empty, and the pixels of it and its margin."""
        margin, scene = self._margin, self._scene
        held = Window.between(
            window.left - 2 * margin,
            window.top - 2 * margin,
            window.right + margin * (window.right == scene.right),
            window.bottom + margin * (window.bottom == scene.bottom),
        )
        canvas = np.full((len(pixels), *held.shape), IGNORE_INDEX, np.uint8)
        rows, columns = window.slices_in(held)
        if window.left:
            canvas[:, :, : 2 * margin] = self._beside
        canvas[:, : 2 * margin, columns] = self._above[:, :, window.left : window.right]
        canvas[:, rows, columns] = pixels
        self._above[:, :, window.left : window.right] = canvas[:, -2 * margin :, columns]
        self._beside = canvas[:, :, -2 * margin :].copy()
        core = held.pad(-margin).intersection(scene)
        return core, canvas[:, *core.pad(margin).slices_in(held)]


def label_regions(
    classes: NDArray[np.uint8], background: int | None = None
) -> tuple[int, NDArray[np.int32]]:
    """Count and number the 4-connected regions of each class. Background and nodata get 0."""
    count, regions = 0, np.zeros(classes.shape, np.int32)
    for value in np.unique(classes.ravel()[row_runs(classes)[0]]):
        if value not in (IGNORE_INDEX, background):
            mask = classes == value
            found, labels = label_groups(mask)
            np.add(labels, count, out=regions, where=mask)
            count += found
    return count, regions


def speck_length(min_pixels: float) -> int:
    """How long a speck can be. Twice this is the margin that `absorb_specks` needs."""
    return int(np.clip(math.ceil(min_pixels) - 1, 0, MAX_SPECK_LENGTH))


def absorb_specks(classes: NDArray[np.uint8], min_pixels: float) -> NDArray[np.uint8]:
    """Let the larger regions grow over those under `min_pixels`, leaving no gap."""
    length = speck_length(min_pixels)
    if not length:
        return classes
    count, regions = label_regions(classes)
    starts, lengths = row_runs(classes)
    boxes = run_boxes(regions, starts, lengths, count)
    pixels = np.bincount(regions.ravel()[starts], lengths, count + 1)
    is_speck = (pixels < min_pixels) & ((boxes[:, 2:] - boxes[:, :2]).max(axis=1) <= length)
    is_speck[0] = False
    if not is_speck.any():
        return classes
    pad = np.pad(np.where(classes == IGNORE_INDEX, 0, classes.astype(np.int32) + 1), 1)
    grow(pad, np.flatnonzero(np.pad(is_speck[regions], 1)), length)
    pad = pad[1:-1, 1:-1]
    return np.where(pad > 0, pad - 1, classes).astype(np.uint8)


@dataclass(eq=False)
class _Region:
    ids: list[int]  # by which the seams know its parts
    corners: list[Corners]  # labelled with the class plus one
    totals: Floats  # its pixels, and the sum of their confidence


class LandCoverPolygonizer:
    """Takes every window of a grid, row by row, and gives back each region once and whole.

    Together the regions cover all valid pixels, except those of the `background` class.
    """

    def __init__(self, grid: Grid, style: PolygonOptions, background: int | None = None) -> None:
        self._grid = grid
        self._is_raw = style.shape == "raw"
        self._background = background
        self._min_pixels = style.min_area / abs(grid.metric_transform.determinant)
        self._margin = 2 * speck_length(self._min_pixels) + 1
        self._margins = Margins(grid.window, self._margin, layers=2)
        self._renumber = np.arange(1, 257, dtype=np.int32)
        self._renumber[IGNORE_INDEX] = OUTSIDE
        if background is not None:
            self._renumber[background] = 0
        self._open: dict[int, _Region] = {}
        self._last_id = 0
        # The seams: ids of the last pixels traced in each column, and down the last window.
        self._above = np.zeros(grid.width, np.intp)
        self._beside = np.zeros(0, np.intp)

    def add(
        self, window: Window, classes: NDArray[np.uint8], confidence: NDArray[np.uint8]
    ) -> Footprints:
        """Take classes (255 is nodata) and probabilities times 255; return what is complete."""
        core, (classes, confidence) = self._margins.add(window, np.stack([classes, confidence]))
        if not min(core.shape):
            return Footprints.empty()
        # A window owns the pixel corners on its top and left, and at the scene's end the rest too.
        area = Window.between(
            core.left - 1,
            core.top - 1,
            core.right + (core.right == self._grid.width),
            core.bottom + (core.bottom == self._grid.height),
        )
        held = core.pad(self._margin)
        classes = np.ascontiguousarray(
            absorb_specks(classes, self._min_pixels)[area.slices_in(held)]
        )
        count, regions = label_regions(classes, self._background)
        corners = find_corners(classes, self._renumber)
        # A corner's own pixel lies ahead and to the right.
        owner = regions[corners.y + (corners.leaving < 2), corners.x + (corners.leaving % 3 == 0)]
        corners = replace(corners, x=corners.x + core.left, y=corners.y + core.top)
        totals = _totals(regions[core.slices_in(area)], confidence[core.slices_in(held)], count)

        is_inner = self._hold_open(core, regions, corners, owner, totals)
        parts, owners = [corners[is_inner[owner]]], [np.cumsum(is_inner)[owner[is_inner[owner]]]]
        closed = self._close_complete()
        for number, region in enumerate(closed, int(is_inner.sum()) + 1):
            parts += region.corners
            owners.append(np.full(sum(map(len, region.corners)), number))
        totals = np.vstack([totals[is_inner], *(region.totals for region in closed)])
        return self._draw(Corners.concat(parts), np.concatenate(owners), totals)

    def finish(self) -> Footprints:
        """Nothing remains, because the last window completes every region."""
        return Footprints.empty()

    def _hold_open(
        self,
        core: Window,
        regions: NDArray[np.int32],
        corners: Corners,
        owner: Ints,
        totals: Floats,
    ) -> NDArray[np.bool_]:
        """Keep the regions that reach a seam, joined to their earlier parts. Say which do not."""
        columns = slice(1, core.width + 1)
        top, bottom = regions[0, columns], regions[-1, columns]
        left, right = regions[:, 0], regions[:, -1]
        is_inner = np.ones(len(totals), bool)
        is_inner[np.concatenate([[0], top, bottom, left, right])] = False

        base, self._last_id = self._last_id, self._last_id + len(totals)
        order = np.argsort(owner, kind="stable")
        bounds = offsets(np.bincount(owner, minlength=len(totals)))
        for label in np.flatnonzero(~is_inner)[1:].tolist():
            own = corners[order[bounds[label] : bounds[label + 1]]]
            self._open[base + label] = _Region([base + label], [own], totals[label].copy())

        def ids(labels: NDArray[np.int32]) -> Ints:
            return (labels.astype(np.intp) + base) * (labels > 0)

        self._sew(self._above[core.left : core.right], ids(top))
        if core.left:
            self._sew(self._beside, ids(left))
        self._above[core.left : core.right], self._beside = ids(bottom), ids(right)
        return is_inner

    def _sew(self, old: Ints, new: Ints) -> None:
        """Join the regions that two windows found in the same pixels."""
        for ids in set(zip(old[old > 0].tolist(), new[old > 0].tolist(), strict=True)):
            small, large = sorted((self._open[id_] for id_ in ids), key=lambda r: len(r.ids))
            if small is not large:
                large.ids += small.ids
                large.corners += small.corners
                large.totals += small.totals
                self._open.update(dict.fromkeys(small.ids, large))

    def _close_complete(self) -> list[_Region]:
        seams = np.concatenate([self._above, self._beside])
        growing = {self._open[id_] for id_ in np.unique(seams[seams > 0]).tolist()}
        complete = [
            region for region in dict.fromkeys(self._open.values()) if region not in growing
        ]
        self._open = {id_: region for id_, region in self._open.items() if region in growing}
        return complete

    def _draw(self, corners: Corners, owner: Ints, totals: Floats) -> Footprints:
        """Polygons of complete regions, which `owner` numbers from 1."""
        if not len(totals):
            return Footprints.empty()
        classes, cut = np.zeros(len(totals), np.uint8), np.zeros(len(totals), bool)
        classes[owner - 1] = corners.label - 1
        cut[owner[corners.other == OUTSIDE] - 1] = True
        rings = link_rings(replace(corners, label=owner.astype(np.int32)))
        points, lengths = (rings.points, rings.lengths) if self._is_raw else straighten(rings)
        polygons = self._grid.to_map(build_polygons(points, lengths, rings.label))
        confidence = totals[:, 1] / totals[:, 0] / 255
        return measure_footprints(self._grid, polygons, classes, confidence, cut)


def _totals(regions: NDArray[np.int32], confidence: NDArray[np.uint8], count: int) -> Floats:
    """For each label from 0: its pixels, and the sum of their confidence."""
    starts, lengths = row_runs(regions)
    label = regions.ravel()[starts]
    sums = np.add.reduceat(confidence.ravel(), starts, dtype=np.uint32)
    return np.column_stack([np.bincount(label, values, count + 1) for values in (lengths, sums)])
