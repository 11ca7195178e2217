"""Tracing the edges of numbered regions into rings that know their neighbours.

Coordinates are pixel corners, with y down. A ring keeps its region on the right, so a shell has
a positive area by the shoelace formula and a hole a negative one.

Rings cut into arcs at the points where neighbours change, so that a shared wall exists once.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from rsnas.polygonize.ragged import (
    Flags,
    Floats,
    Ints,
    first_maxima,
    offsets,
    owners,
    predecessors,
    ranges,
    stretches,
    successors,
    sums,
)
from rsnas.vector.features import Columns

# In an image of labels: ground beyond the scene's edge, or without imagery.
OUTSIDE = -1


@dataclass(frozen=True)
class Corners(Columns):
    """Places where a region's edge turns or meets a new neighbour.

    Headings count east, south, west, north.
    """

    x: NDArray[np.int32]
    y: NDArray[np.int32]
    label: NDArray[np.int32]
    other: NDArray[np.int32]  # the label across the edge that leaves the corner
    arriving: NDArray[np.int8]
    leaving: NDArray[np.int8]
    is_saddle: Flags  # two equal pixels touch only at this point


@dataclass(frozen=True)
class Rings:
    """Closed rings in order of label, each shell before its holes."""

    points: Ints  # x and y of every corner, ring after ring
    other: Ints  # the label across the edge that leaves each corner
    is_saddle: Flags
    lengths: Ints  # corners per ring
    label: Ints  # per ring

    @cached_property
    def bounds(self) -> Ints:
        return offsets(self.lengths)

    @cached_property
    def ring(self) -> Ints:
        return owners(self.lengths)

    @cached_property
    def following(self) -> Ints:
        return successors(self.bounds)

    @cached_property
    def areas(self) -> Ints:
        x, y = self.points.T
        return sums(self.ring, x * (y[self.following] - y), len(self.lengths))

    def only(self, chosen: Flags) -> "Rings":
        corners = ranges(self.bounds[:-1][chosen], self.lengths[chosen])
        return Rings(
            self.points[corners],
            self.other[corners],
            self.is_saddle[corners],
            self.lengths[chosen],
            self.label[chosen],
        )


def find_corners(labels: NDArray[np.integer[Any]], renumber: NDArray[np.int32]) -> Corners:
    """The corners of the positive labels, among points that have four pixels around them.

    The point (0, 0) is the bottom right of the first pixel. `renumber` is a table to pass the
    labels through, which is quicker than changing the image.
    """
    flat, width = labels.ravel(), labels.shape[1]
    across, down = flat[1:] != flat[:-1], flat[width:] != flat[:-width]
    first = np.flatnonzero((across[:-width] | across[width:]) & (down[:-1] | down[1:]))
    first = first[first % width != width - 1]
    # Clockwise from the top left, so that turning the list turns the heading.
    around = renumber[flat[first[:, None] + [0, 1, width + 1, width]]]
    left, right, behind_right = (np.roll(around, -turns, axis=1) for turns in (1, 2, 3))
    is_convex = behind_right != right
    is_corner = (right > 0) & (right != left) & (is_convex | (around != left))
    kept = np.flatnonzero(is_corner)
    point, leaving = kept >> 2, (kept & 3).astype(np.int8)
    label, other, behind_left, behind_right = (
        pixels.ravel()[kept] for pixels in (right, left, around, behind_right)
    )
    is_convex = behind_right != label
    turn = np.where(is_convex, -1, behind_left == label)
    is_saddle = is_convex & (
        (behind_left == label) | (behind_right == other) & (behind_left != other)
    )
    y, x = np.divmod(first[point], width)
    arriving = ((leaving + turn) & 3).astype(np.int8)
    return Corners(
        x.astype(np.int32), y.astype(np.int32), label, other, arriving, leaving, is_saddle
    )


def link_rings(corners: Corners) -> Rings:
    """Join all the corners of some 4-connected regions into rings that never touch themselves."""
    x, y = corners.x.astype(np.intp), corners.y.astype(np.intp)
    span = max(x.max(initial=0), y.max(initial=0)) + 1
    by_row, by_column = y * span + x, x * span + y
    order = np.argsort(by_row * 4 + corners.leaving, kind="stable")
    corners, by_row, by_column = corners[order], by_row[order], by_column[order]

    # Where a region meets itself at a point, each ring goes round the pixel that is not its own.
    # That makes a shell and a hole that touch, which is valid, where one pinched ring is not.
    arriving = corners.arriving.copy()
    saddles = np.flatnonzero(corners.is_saddle)
    for gap in (1, 2):
        one, two = saddles[:-gap], saddles[gap:]
        pinched = (by_row[one] == by_row[two]) & (corners.label[one] == corners.label[two])
        arriving[one[pinched]] ^= 2
        arriving[two[pinched]] ^= 2

    # Along one line and heading, the n-th edge to start is the n-th to end.
    def along_lines(heading: NDArray[np.int8]) -> Ints:
        return np.argsort(np.where(heading & 1, by_column, by_row) + heading * span**2)

    following = np.empty(len(corners), np.intp)
    following[along_lines(corners.leaving)] = along_lines(arriving)
    head, steps_to_head = _rank_cycles(following)

    heads = np.flatnonzero(steps_to_head == 0)
    heads = heads[np.argsort(corners.label[heads], kind="stable")]
    lengths = steps_to_head[following[heads]] + 1
    ends = np.empty(len(corners), np.intp)
    ends[heads] = np.cumsum(lengths)
    place = ends[head] - steps_to_head
    place[heads] -= lengths
    order[place] = np.arange(len(corners))
    return Rings(
        np.column_stack([corners.x[order], corners.y[order]]).astype(np.intp),
        corners.other[order].astype(np.intp),
        corners.is_saddle[order],
        lengths,
        corners.label[heads].astype(np.intp),
    )


def _rank_cycles(following: Ints) -> tuple[Ints, Ints]:
    """Each item's lowest fellow in its cycle, and the steps to it, by doubling the stride."""
    # The lowest item is kept in the high bits and the steps in the low, so one minimum does both.
    best = np.arange(len(following)) << 32
    stride = 1
    while True:
        ahead = best[following] + stride
        if not (ahead < best).any():
            return best >> 32, best & 0xFFFFFFFF
        best = np.minimum(best, ahead)
        following, stride = following[following], stride * 2


def build_polygons(points: NDArray[Any], lengths: Ints, label: Ints) -> NDArray[np.object_]:
    """A polygon per label, from open rings in order of label."""
    if not len(lengths):
        return np.empty(0, object)
    starts = offsets(lengths)[:-1]
    closed = ranges(starts, lengths + 1)
    ring_bounds = offsets(lengths + 1)
    closed[ring_bounds[1:] - 1] = starts
    return shapely.from_ragged_array(
        shapely.GeometryType.POLYGON, points[closed].astype(float), (ring_bounds, stretches(label))
    )


@dataclass(frozen=True)
class Arcs:
    points: Ints  # x and y, arc after arc, both ends included
    lengths: Ints
    label: Ints  # on the right of each arc
    other: Ints  # on its left
    is_loop: Flags  # a whole ring with one neighbour
    # The way round each ring: a row for every time that a ring runs along an arc.
    use_ring: Ints
    use_arc: Ints
    use_is_reversed: Flags

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def bounds(self) -> Ints:
        return offsets(self.lengths)

    @cached_property
    def arc(self) -> Ints:
        return owners(self.lengths)

    @cached_property
    def neighbor(self) -> Ints:
        """The building on the left of each arc, or else its own."""
        return np.where(self.other > 0, self.other, self.label)


def split_into_arcs(rings: Rings) -> Arcs:
    """Both sides of every shared arc must be among the rings."""
    previous = predecessors(rings.bounds)
    is_start = rings.other != rings.other[previous]
    is_loop = np.bincount(rings.ring[is_start], minlength=len(rings.lengths)) == 0
    is_start[_far_corners(rings)[is_loop]] = True

    first = np.flatnonzero(is_start)
    ring = rings.ring[first]
    last = first[successors(stretches(ring))]
    other = rings.other[first]

    # Its first step names a use of an arc, and its last step, taken backwards, names its twin.
    forwards = _step_keys(rings.points[first], rings.points[rings.following[first]])
    backwards = _step_keys(rings.points[last], rings.points[previous[last]])
    is_reversed = (other > 0) & (backwards < forwards)
    kept = np.flatnonzero(~is_reversed)
    use_arc = np.cumsum(~is_reversed) - 1
    order = np.argsort(forwards[kept])
    use_arc[is_reversed] = order[np.searchsorted(forwards[kept][order], backwards[is_reversed])]

    start, size = rings.bounds[ring[kept]], rings.lengths[ring[kept]]
    lengths = (last[kept] - first[kept] - 1) % size + 2
    corners = ranges(first[kept] - start, lengths) % np.repeat(size, lengths)
    return Arcs(
        rings.points[corners + np.repeat(start, lengths)],
        lengths,
        rings.label[ring[kept]],
        other[kept],
        is_loop[ring[kept]],
        ring,
        use_arc,
        is_reversed,
    )


def _far_corners(rings: Rings) -> Ints:
    """Each ring's point farthest from its middle: a true corner, and the same from either side."""
    x, y = (rings.points - rings.points[rings.bounds[:-1]][rings.ring]).T
    middle = sums(rings.ring, x + 1j * y, len(rings.lengths)) / rings.lengths
    # An offset that suits no symmetry breaks ties alike in both directions of travel.
    return first_maxima(np.abs(x + 1j * y - (middle + 0.0137 + 0.0071j)[rings.ring]), rings.lengths)


def _step_keys(start: Ints, end: Ints) -> Ints:
    dx, dy = np.sign(end - start).T
    return (((start[:, 1] << 28) + start[:, 0]) << 4) + 3 * (dy + 1) + dx + 1


@dataclass(frozen=True)
class BuildingContours:
    """Buildings as rings in the scene's pixels. Label n is row n - 1 of the other arrays."""

    rings: Rings
    group: Ints
    confidence: Floats
    cut: Flags

    @cached_property
    def neighbors(self) -> tuple[Ints, Ints]:
        """The rows of each pair that shares a wall, the lower first."""
        own, other = self.rings.label[self.rings.ring], self.rings.other
        pairs = np.unique(((own - 1 << 32) + other - 1)[other > own])
        return pairs >> 32, pairs & 0xFFFFFFFF
