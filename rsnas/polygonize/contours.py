"""Contour tracing: from a label image to rings that know their neighbours.

The contours follow the pixel edges, and are found without walking along them:

1. `find_corners` looks at each 2 x 2 block of pixels, and lists the points where a region's
   boundary turns or meets a new neighbour. Windows can be searched separately.
2. `link_rings` finds the next corner of each corner by sorting, and orders the resulting cycles
   by pointer jumping.
3. `build_polygons` turns rings into shapely polygons.

This takes half the time of `rasterio.features.shapes` (`benchmarks/plumbing.py`), and it also keeps
the label across each edge, from which `arcs` builds the topology.

Coordinates are pixel corners, with y down. A ring has its region on the right, so by the shoelace
formula a shell has a positive area and a hole a negative one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import shapely
from numpy.typing import NDArray

from rsnas.polygonize.ragged import (
    Bools,
    Floats,
    Ints,
    concat_ranges,
    run_offsets,
    successors,
    sum_by,
    to_list_ids,
    to_offsets,
)
from rsnas.vector.features import Columns

# Headings count clockwise, so adding 1 is a right turn and the odd ones are vertical.
_EAST = 0
_SOUTH = 1
_NORTH = 3
_LOW_32_BITS = 0xFFFFFFFF


@dataclass(frozen=True)
class Corners(Columns):
    """The points where a region's boundary turns or meets a new neighbour, in no order.

    A point has a row for each region that has a corner there.

    Attributes:
        x: The point's column.
        y: The point's row.
        label: The region, which is on the right of the boundary.
        other: The label across the edge that leaves the corner.
        arriving: The heading of the edge that arrives: 0 to 3 for east, south, west and north.
        leaving: The heading of the edge that leaves.
        is_saddle: Whether two pixels of one label touch only at this point.
    """

    x: NDArray[np.int32]
    y: NDArray[np.int32]
    label: NDArray[np.int32]
    other: NDArray[np.int32]
    arriving: NDArray[np.int8]
    leaving: NDArray[np.int8]
    is_saddle: Bools

    def own_pixels(self) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """Return the row and column of a pixel of each corner's region in the searched image.

        It is the pixel ahead of the corner and to the right.
        """
        is_below = (self.leaving == _EAST) | (self.leaving == _SOUTH)
        is_right = (self.leaving == _EAST) | (self.leaving == _NORTH)
        return self.y + is_below, self.x + is_right


@dataclass(frozen=True)
class Rings:
    """Rings as a ragged array of corners, in order of label, each shell before its holes.

    A ring starts at the leftmost corner of its top row, and does not repeat it at the end.

    Attributes:
        points: The x and y of each corner, (corners, 2).
        other: The label across the edge that leaves each corner.
        is_saddle: Whether each corner is a point where two pixels of one label touch diagonally.
        lengths: The number of corners of each ring.
        label: The region of each ring.
    """

    points: Ints
    other: Ints
    is_saddle: Bools
    lengths: Ints
    label: Ints

    @cached_property
    def offsets(self) -> Ints:
        """Where each ring starts among the corners, and where the last one ends."""
        return to_offsets(self.lengths)

    @property
    def first_points(self) -> Ints:
        """The x and y of each ring's first corner, (rings, 2)."""
        return self.points[self.offsets[:-1]]

    @cached_property
    def ring(self) -> Ints:
        """The ring of each corner."""
        return to_list_ids(self.lengths)

    @cached_property
    def following(self) -> Ints:
        """The index of the corner after each corner."""
        return successors(self.offsets)

    @cached_property
    def areas(self) -> Ints:
        """The area of each ring in pixels, which is negative for a hole."""
        x, y = self.points.T
        return sum_by(self.ring, x * (y[self.following] - y), len(self.lengths))

    def polygons(self) -> NDArray[np.object_]:
        """Return a shapely polygon for each label."""
        return build_polygons(self.points, self.lengths, self.label)

    def select(self, is_kept: Bools) -> "Rings":
        """Return the rings for which `is_kept` is true."""
        corners = concat_ranges(self.offsets[:-1][is_kept], self.lengths[is_kept])
        return Rings(
            points=self.points[corners],
            other=self.other[corners],
            is_saddle=self.is_saddle[corners],
            lengths=self.lengths[is_kept],
            label=self.label[is_kept],
        )


@dataclass(frozen=True)
class BuildingContours:
    """The contours of some buildings. The building with label n is row n - 1 of the arrays.

    Attributes:
        rings: Their rings, in the scene's pixels.
        component: The connected component that each building is in.
        confidence: The mean probability of each building's pixels.
        cut: Whether the scene's edge or nodata cuts each building.
    """

    rings: Rings
    component: Ints
    confidence: Floats
    cut: Bools

    def __len__(self) -> int:
        return len(self.component)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        """Join some contours. The labels and components of each follow on from those before."""
        rings = [part.rings for part in parts]
        offsets = to_offsets(np.array([len(part) for part in parts]))[:-1]
        numbered = list(zip(rings, offsets, strict=True))
        component_counts = np.array([part.component.max(initial=-1) + 1 for part in parts])
        components = zip(parts, to_offsets(component_counts), strict=False)
        return cls(
            rings=Rings(
                points=np.concatenate([each.points for each in rings]),
                other=np.concatenate([each.other + n * (each.other > 0) for each, n in numbered]),
                is_saddle=np.concatenate([each.is_saddle for each in rings]),
                lengths=np.concatenate([each.lengths for each in rings]),
                label=np.concatenate([each.label + n for each, n in numbered]),
            ),
            component=np.concatenate([part.component + n for part, n in components]),
            confidence=np.concatenate([part.confidence for part in parts]),
            cut=np.concatenate([part.cut for part in parts]),
        )

    @cached_property
    def neighbors(self) -> tuple[Ints, Ints]:
        """The rows of each pair of buildings that share a wall, the lower row first."""
        row = self.rings.label[self.rings.ring] - 1
        other_row = self.rings.other - 1
        pairs = np.unique(((row << 32) + other_row)[other_row > row])
        return pairs >> 32, pairs & _LOW_32_BITS


def find_corners(labels: NDArray[np.integer[Any]], lookup: NDArray[np.int32]) -> Corners:
    """Find the corners of all regions, among the points that have four pixels around them.

    Args:
        labels: A label image. The point (0, 0) is the bottom right of its first pixel.
        lookup: The label to report for each value of the image, which is faster than relabelling
            the image. Only labels above 0 get corners.
    """
    flat = labels.ravel()
    width = labels.shape[1]
    # A 2 x 2 block, named by its top left pixel, can have a corner only if it varies both ways.
    differs_across = flat[1:] != flat[:-1]
    differs_down = flat[width:] != flat[:-width]
    blocks = np.flatnonzero(
        (differs_across[:-width] | differs_across[width:]) & (differs_down[:-1] | differs_down[1:])
    )
    blocks = blocks[blocks % width != width - 1]

    # Each array is (blocks, 4): a pixel as seen from the block's centre, for each heading. The
    # pixels are listed clockwise from the top left, so rolling the list turns the heading.
    behind_left = lookup.take(flat[blocks[:, None] + [0, 1, width + 1, width]])
    left = np.roll(behind_left, -1, axis=1)
    right = np.roll(behind_left, -2, axis=1)
    behind_right = np.roll(behind_left, -3, axis=1)
    has_edge = (right > 0) & (right != left)
    is_corner = has_edge & ((behind_right != right) | (behind_left != left))

    # From here on, each array has a row per corner.
    found = np.flatnonzero(is_corner)
    block = found >> 2
    leaving = (found & 3).astype(np.int8)
    label = right.ravel()[found]
    other = left.ravel()[found]
    behind_left = behind_left.ravel()[found]
    behind_right = behind_right.ravel()[found]

    is_convex = behind_right != label
    meets_itself = behind_left == label
    other_meets_itself = (behind_right == other) & (behind_left != other)
    # The boundary turned right at a convex corner, left at a concave one, or else ran straight on.
    turn_back = np.where(is_convex, -1, meets_itself)
    y, x = np.divmod(blocks[block], width)
    return Corners(
        x=x.astype(np.int32),
        y=y.astype(np.int32),
        label=label,
        other=other,
        arriving=((leaving + turn_back) & 3).astype(np.int8),
        leaving=leaving,
        is_saddle=is_convex & (meets_itself | other_meets_itself),
    )


def link_rings(corners: Corners) -> Rings:
    """Link all the corners of some 4-connected regions into rings that never touch themselves."""
    x, y = corners.x.astype(np.intp), corners.y.astype(np.intp)
    span = max(x.max(initial=0), y.max(initial=0)) + 1
    row_key = y * span + x
    column_key = x * span + y
    raster_order = np.argsort(row_key * 4 + corners.leaving, kind="stable")
    corners = corners[raster_order]
    row_key = row_key[raster_order]
    column_key = column_key[raster_order]

    def sort_along_lines(heading: NDArray[np.int8]) -> Ints:
        position = np.where(heading & 1, column_key, row_key)
        return np.argsort(position + heading * span**2)

    # Along one grid line and heading, the n-th edge to start is the n-th to end.
    arriving = _resolve_saddles(corners, row_key)
    following = np.empty(len(corners), np.intp)
    following[sort_along_lines(corners.leaving)] = sort_along_lines(arriving)
    head, steps_to_head = _rank_cycles(following)

    # A ring's head is its first corner in raster order, so a shell comes before its holes.
    heads = np.flatnonzero(steps_to_head == 0)
    heads = heads[np.argsort(corners.label[heads], kind="stable")]
    lengths = steps_to_head[following[heads]] + 1
    ring_end = np.empty(len(corners), np.intp)
    ring_end[heads] = np.cumsum(lengths)
    position = ring_end[head] - steps_to_head
    position[heads] -= lengths
    order = np.empty(len(corners), np.intp)
    order[position] = np.arange(len(corners))
    return Rings(
        points=np.column_stack([corners.x[order], corners.y[order]]).astype(np.intp),
        other=corners.other[order].astype(np.intp),
        is_saddle=corners.is_saddle[order],
        lengths=lengths,
        label=corners.label[heads].astype(np.intp),
    )


def build_polygons(points: NDArray[Any], lengths: Ints, label: Ints) -> NDArray[np.object_]:
    """Build a shapely polygon for each label.

    Args:
        points: The x and y of the vertices, (vertices, 2). A ring does not repeat its first.
        lengths: The number of vertices of each ring.
        label: The label of each ring, in ascending order, with each shell before its holes.
    """
    if not len(lengths):
        return np.empty(0, object)
    starts = to_offsets(lengths)[:-1]
    closed = concat_ranges(starts, lengths + 1)
    ring_offsets = to_offsets(lengths + 1)
    closed[ring_offsets[1:] - 1] = starts
    return shapely.from_ragged_array(
        shapely.GeometryType.POLYGON,
        points[closed].astype(float),
        (ring_offsets, run_offsets(label)),
    )


def _resolve_saddles(corners: Corners, point_key: Ints) -> NDArray[np.int8]:
    """Return the arriving headings, swapped wherever a region meets itself at a point.

    Each ring then goes round the pixel that is not its own. That makes a shell and a hole that
    touch, which is a valid polygon, whereas a ring that touches itself is not.
    """
    arriving = corners.arriving.copy()
    saddles = np.flatnonzero(corners.is_saddle)
    # The corners are sorted, and one of another region may lie between the two.
    for gap in (1, 2):
        one, two = saddles[:-gap], saddles[gap:]
        is_pair = (point_key[one] == point_key[two]) & (corners.label[one] == corners.label[two])
        arriving[one[is_pair]] ^= 2
        arriving[two[is_pair]] ^= 2
    return arriving


def _rank_cycles(following: Ints) -> tuple[Ints, Ints]:
    """Return the lowest index in each item's cycle, and the number of steps forward to it.

    This is list ranking by pointer jumping: each round looks twice as far ahead as the last.
    """
    # The index is kept in the high bits and the steps in the low, so one minimum updates both.
    best = np.arange(len(following)) << 32
    stride = 1
    while True:
        ahead = best[following] + stride
        if not (ahead < best).any():
            return best >> 32, best & _LOW_32_BITS
        best = np.minimum(best, ahead)
        following = following[following]
        stride *= 2
