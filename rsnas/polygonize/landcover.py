"""Land-cover polygons from a stream of classified windows.

Each window is sieved and labelled, and the corners of its regions are found. A region that lies
within the window is polygonized at once. One that reaches a window border stays open in a
`SeamTracker` until its last part has arrived. Only its corners are kept, so an open region costs
memory by the length of its boundary, and not by its area.

Windows are labelled with an overlap of one pixel. So each pixel corner is found by exactly one
window, and two parts belong to one region if they share a pixel.
"""

import logging
import math
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from rsnas.card import IGNORE_INDEX
from rsnas.config.groups import PolygonOptions
from rsnas.errors import RsnasError
from rsnas.imagery.grid import Grid, Window
from rsnas.polygonize.components import Borders, SeamTracker
from rsnas.polygonize.contours import Corners, build_polygons, find_corners, link_rings
from rsnas.polygonize.edits import Edits, EditSink, ignore_edits
from rsnas.polygonize.labeling import OUTSIDE, areas_and_sums
from rsnas.polygonize.ragged import Bools, Floats, Ints, to_offsets
from rsnas.polygonize.sieve import MAX_MIN_PIXELS, HaloBuffer, label_regions, sieve, sieve_halo
from rsnas.polygonize.simplify import simplify_coverage
from rsnas.vector.features import Footprints, measure_footprints

_log = logging.getLogger(__name__)


class LandCoverPolygonizer:
    """Takes every window of a grid, row by row, and returns each region once and whole.

    The polygons form a coverage of all valid pixels, without gaps or overlaps.

    Args:
        grid: The grid that the windows divide.
        options: Any shape but `raw` is simplified. The tolerance is not used.
        background: A class that gets no polygons.
        on_edits: Gets the pixels that the sieve gave to another class.

    Attributes:
        dropped_pixels: The number of those pixels, under "min_area".
        settled_rows: How many of the grid's first rows will get no more edits.
    """

    def __init__(
        self,
        grid: Grid,
        options: PolygonOptions,
        background: int | None = None,
        on_edits: EditSink = ignore_edits,
    ) -> None:
        self.dropped_pixels = Counter(min_area=0)
        self.settled_rows = 0
        self._grid = grid
        self._is_raw = options.shape == "raw"
        self._background = background
        self._on_edits = on_edits
        pixel_area = abs(grid.metric_transform.determinant)
        self._min_pixels = options.min_area / pixel_area
        if self._min_pixels > MAX_MIN_PIXELS:
            raise RsnasError(
                f"--min-area {options.min_area:.10g}: land cover is sieved up to {MAX_MIN_PIXELS} "
                f"pixels; give at most {math.floor(MAX_MIN_PIXELS * pixel_area)} for this scene"
            )
        # The extra pixel is for the overlap between windows.
        self._halo = sieve_halo(self._min_pixels) + 1
        self._buffer = HaloBuffer(grid.window, self._halo, bands=2)
        self._seams = SeamTracker(grid.width, _OpenRegion.merge)
        # Contour tracing needs labels above 0, so a corner's label is its class plus one.
        self._label_of_class = np.arange(1, 257, dtype=np.int32)
        self._label_of_class[IGNORE_INDEX] = OUTSIDE
        if background is not None:
            self._label_of_class[background] = 0
        _log.info("polygonizing land cover; sieving regions under %.1f pixels", self._min_pixels)

    def add(
        self, window: Window, classes: NDArray[np.uint8], confidence: NDArray[np.uint8]
    ) -> Footprints:
        """Take the next window, and return the regions that are now complete.

        Args:
            window: Where the arrays lie in the grid.
            classes: Class indices, with `IGNORE_INDEX` at nodata, (H, W).
            confidence: The probability of each pixel's class times 255, (H, W).
        """
        core, (classes, confidence) = self._buffer.add(window, np.stack([classes, confidence]))
        if 0 in core.shape:
            return Footprints.empty()
        labels, regions = self._trace(core, self._sieve(core, classes), confidence)
        is_interior = self._open_border_regions(core, labels, regions)
        return self._polygonize(_gather(regions, is_interior, self._seams.pop_complete()))

    def finish(self) -> Footprints:
        """Return no polygons, because the last window completes every region."""
        return Footprints.empty()

    def _sieve(self, core: Window, classes: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Sieve a window that has a halo, and report what changed within the window."""
        with_halo = core.pad(self._halo)
        sieved = sieve(classes, self._min_pixels, origin=(with_halo.left, with_halo.top))
        inner = core.slices_in(with_halo)
        is_changed = sieved[inner] != classes[inner]
        y, x = np.divmod(np.flatnonzero(is_changed), core.width)
        edits = Edits.of(np.column_stack([x + core.left, y + core.top]), sieved[inner][y, x])
        self._on_edits(edits)
        self.dropped_pixels["min_area"] += len(edits)
        if core.right == self._grid.width:
            self.settled_rows = core.bottom
        return sieved

    def _trace(
        self, core: Window, sieved: NDArray[np.uint8], confidence: NDArray[np.uint8]
    ) -> tuple[NDArray[np.int32], "_Regions"]:
        """Return the label image and the regions of a window that has a halo."""
        with_halo = core.pad(self._halo)
        # A window owns the pixel corners on its top and left. At the scene's bottom and right
        # edges it owns those too.
        with_overlap = Window.between(
            left=core.left - 1,
            top=core.top - 1,
            right=core.right + (1 if core.right == self._grid.width else 0),
            bottom=core.bottom + (1 if core.bottom == self._grid.height else 0),
        )
        sieved = np.ascontiguousarray(sieved[with_overlap.slices_in(with_halo)])
        count, labels = label_regions(sieved, self._background)
        corners = find_corners(sieved, self._label_of_class)
        totals = areas_and_sums(
            labels[core.slices_in(with_overlap)], confidence[core.slices_in(with_halo)], count
        )
        return labels, _Regions(
            corners=replace(corners, x=corners.x + core.left, y=corners.y + core.top),
            corner_region=labels[corners.own_pixels()],
            totals=np.column_stack(totals),
        )

    def _open_border_regions(
        self, core: Window, labels: NDArray[np.int32], regions: "_Regions"
    ) -> Bools:
        """Pass the regions on the window's borders to the tracker, and return which are not."""
        core_columns = slice(1, core.width + 1)
        top, bottom = labels[0, core_columns], labels[-1, core_columns]
        left, right = labels[:, 0], labels[:, -1]
        count = len(regions.totals)
        is_interior = np.ones(count, bool)
        is_interior[np.concatenate([[0], top, bottom, left, right])] = False

        by_region = np.argsort(regions.corner_region, kind="stable")
        offsets = to_offsets(np.bincount(regions.corner_region, minlength=count))
        id_of_label = np.zeros(count, np.intp)
        for label in np.flatnonzero(~is_interior)[1:].tolist():
            corners = regions.corners[by_region[offsets[label] : offsets[label + 1]]]
            part = _OpenRegion([corners], regions.totals[label].copy())
            id_of_label[label] = self._seams.open(part)
        borders = Borders(
            top=id_of_label[top],
            bottom=id_of_label[bottom],
            left=id_of_label[left],
            right=id_of_label[right],
        )
        self._seams.join(core, borders)
        return is_interior

    def _polygonize(self, regions: "_Regions") -> Footprints:
        """Return the polygons of complete regions."""
        count = len(regions.totals)
        if not count:
            return Footprints.empty()
        corners = regions.corners
        class_index = np.zeros(count, np.uint8)
        class_index[regions.corner_region] = corners.label - 1
        cut = np.zeros(count, bool)
        cut[regions.corner_region[corners.other == OUTSIDE]] = True
        areas, confidence_sums = regions.totals.T

        rings = link_rings(replace(corners, label=regions.corner_region.astype(np.int32) + 1))
        if self._is_raw:
            in_pixels = build_polygons(rings.points, rings.lengths, rings.label)
        else:
            vertices, lengths = simplify_coverage(rings)
            in_pixels = build_polygons(vertices, lengths, rings.label)
        polygons = self._grid.to_map(in_pixels)
        confidence = confidence_sums / areas / 255
        return measure_footprints(self._grid, polygons, class_index, confidence=confidence, cut=cut)


@dataclass(frozen=True)
class _Regions:
    """Some regions, numbered from 0.

    Attributes:
        corners: Their corners in the scene's pixels, labelled with the class plus one.
        corner_region: The region of each corner.
        totals: Each region's area in pixels and its sum of confidence, (regions, 2).
    """

    corners: Corners
    corner_region: NDArray[np.int32] | Ints
    totals: Floats


@dataclass(eq=False)
class _OpenRegion:
    """A region that reaches a seam: the corners of each of its parts, and its `totals`."""

    corners: list[Corners]
    totals: Floats

    def merge(self, other: "_OpenRegion") -> None:
        self.corners += other.corners
        self.totals += other.totals


def _gather(regions: _Regions, is_interior: Bools, completed: list[_OpenRegion]) -> _Regions:
    """Return a window's interior regions, followed by the open regions that it completed."""
    is_interior_corner = is_interior[regions.corner_region]
    new_number = np.cumsum(is_interior) - 1
    corners = [regions.corners[is_interior_corner]]
    corner_region = [new_number[regions.corner_region[is_interior_corner]]]
    totals = [regions.totals[is_interior]]
    for number, region in enumerate(completed, start=int(is_interior.sum())):
        corners += region.corners
        corner_region.append(np.full(sum(map(len, region.corners)), number))
        totals.append(region.totals)
    return _Regions(Corners.concat(corners), np.concatenate(corner_region), np.vstack(totals))
