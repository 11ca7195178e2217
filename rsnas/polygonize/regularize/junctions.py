"""Find where fitted walls meet.

A junction is a point of the contours where two to four walls end. After fitting, their lines
rarely cross in a single point.

1. `find_junctions` groups the wall ends.
2. `merge_collinear` puts walls that continue one another on one line.
3. `lay_out_junctions` takes one line at each junction as the reference line. The other walls end
   where they cross it.

An outline then passes from one wall to the next along the reference line. So neighbours fit
together whether or not the lines cross in one point, and no wall has to bend.

      A   |    B        The wall between A and B is not quite in line with that between C and D.
    ======+=+======     Each ends on the reference line (=), which all four outlines follow.
      C     |  D
"""

from dataclasses import dataclass

import numpy as np

from rsnas.polygonize.clustering import cluster_neighbors
from rsnas.polygonize.ragged import Bools, Floats, Ints, Points, run_offsets, successors, to_offsets
from rsnas.polygonize.regularize.arcs import Arcs
from rsnas.polygonize.regularize.line_fit import Walls
from rsnas.polygonize.regularize.moments import (
    Moments,
    central_moments,
    centroid,
    contour_length,
    normalize,
    residual,
)

# How far a corner may move from the contour, in tolerances.
MAX_CORNER_SHIFT = 3.0
# In place of a reference line, where all the walls of a junction end in one point.
NO_REFERENCE = -1

# An oblique wall bends rather than leave a step that is shorter than this, in tolerances.
_MIN_STEP = 0.5
# No more walls than this can meet at the corner of a pixel.
_MAX_WALLS = 4
# Corners are rounded to this fraction of a pixel, so that those meant to be equal are equal.
_SNAP_GRID = 2.0**-24
# Lines are parallel if the sine of their angle is no more than this.
_PARALLEL_SINE = 1e-6
# A length that is greater than any in a scene.
_FAR = 1e9


@dataclass(frozen=True)
class Junctions:
    """The wall ends that meet at each junction. End 2n is the start of wall n, and 2n + 1 its end.

    Attributes:
        ends: The ends at each junction, (4, junctions). A column is padded with its last end.
        of_end: The junction of each end, (2 * walls,).
    """

    ends: Ints
    of_end: Ints


@dataclass(frozen=True)
class Lines:
    """The lines that walls lie on. There is a row per wall, but only those in `of_wall` are used.

    Attributes:
        of_wall: The line of each wall.
        point: A point on each line.
        direction: Its direction as a unit vector.
        length: The length of the contour that it was fitted to.
        is_free: Whether it took its own best direction, and not one of the main directions.
    """

    of_wall: Ints
    point: Points
    direction: Points
    length: Floats
    is_free: Bools


@dataclass(frozen=True)
class JunctionLayout:
    """Where each wall ends, and along which line an outline goes on from there.

    Attributes:
        line: The line of each wall.
        ends: The start and the end point of each wall, (walls, 2).
        references: The reference line at each of those, or `NO_REFERENCE`, (walls, 2).
        directions: The direction of every line, including those that are only reference lines.
    """

    line: Ints
    ends: Points
    references: Ints
    directions: Points


def find_junctions(arcs: Arcs, wall_arc: Ints, component: Ints) -> Junctions:
    """Group the ends of walls that follow each other on an arc, or that meet at a node.

    Args:
        arcs: The arcs.
        wall_arc: The arc of each wall, in ascending order.
        component: The connected component of each building, by label. Two components that touch
            diagonally do not share a junction.
    """
    # Ends meet if they have the same key. Within an arc, it is the wall that starts there.
    offsets = run_offsets(wall_arc)
    keys = np.column_stack([np.arange(len(wall_arc)), successors(offsets)])

    # At the ends of an arc that is no loop, it is made of the node and the component.
    is_open = ~arcs.is_loop[wall_arc[offsets[:-1]]]
    first_wall, last_wall = offsets[:-1][is_open], offsets[1:][is_open] - 1
    arc = wall_arc[first_wall]
    x, y = arcs.points[np.concatenate([arcs.offsets[arc], arcs.offsets[arc + 1] - 1])].T
    _, node = np.unique((y << 32) + x, return_inverse=True)
    node_component = np.tile(component[arcs.label[arc]], 2)
    node_keys = len(wall_arc) + node * (component.max() + 1) + node_component
    keys[first_wall, 0], keys[last_wall, 1] = np.split(node_keys, 2)

    _, of_end, counts = np.unique(keys.ravel(), return_inverse=True, return_counts=True)
    by_junction = np.argsort(of_end, kind="stable")
    padded_rows = np.minimum(np.arange(_MAX_WALLS)[:, None], counts - 1)
    return Junctions(by_junction[to_offsets(counts)[:-1] + padded_rows], of_end)


def merge_collinear(
    walls: Walls, junctions: Junctions, *, penalty: Floats, is_fixed: Bools
) -> Lines:
    """Put walls that meet on one line, where that adds less residual than a wall's penalty.

    Args:
        walls: The walls.
        junctions: Where they meet.
        penalty: The penalty of each wall.
        is_fixed: Whether each wall has to keep its own line.
    """
    one, two = _meeting_walls(junctions)
    can_merge = ~(is_fixed[one] | is_fixed[two])
    moments = walls.moments.copy()
    direction = walls.direction.copy()
    penalty = penalty.copy()
    own_residual = residual(moments, direction)

    def join(one: Ints, two: Ints) -> tuple[Ints, Ints, Moments]:
        """Return the longer of two lines, the shorter, and the moments of both as one."""
        length = contour_length(moments)
        is_longer = length[one] >= length[two]
        both = moments.take(one, axis=1) + moments.take(two, axis=1)
        return np.where(is_longer, one, two), np.where(is_longer, two, one), both

    def cost(one: Ints, two: Ints) -> Floats:
        longer, _, both = join(one, two)
        added_residual = residual(both, direction[longer]) - own_residual[one] - own_residual[two]
        return added_residual - np.minimum(penalty[one], penalty[two])

    def merge(kept: Ints, absorbed: Ints) -> None:
        longer, shorter, both = join(kept, absorbed)
        along_longer, along_shorter = residual(both, direction[np.stack([longer, shorter])])
        # The longer decides, unless it is free and the shorter's direction fits about as well.
        fits_shorter = along_shorter < along_longer + penalty[longer]
        shorter_decides = (direction[longer] == 0) & fits_shorter
        direction[kept] = direction[np.where(shorter_decides, shorter, longer)]
        moments[:, kept] = both
        own_residual[kept] = np.where(shorter_decides, along_shorter, along_longer)
        penalty[kept] = np.minimum(penalty[kept], penalty[absorbed])

    pairs = one[can_merge], two[can_merge]
    of_wall = cluster_neighbors(len(walls), pairs, cost=cost, merge=merge)
    is_free = direction == 0
    _, anisotropy = central_moments(moments[:, is_free])
    direction[is_free] = np.sqrt(normalize(anisotropy))
    return Lines(
        of_wall=of_wall,
        point=centroid(moments),
        direction=direction,
        length=contour_length(moments),
        is_free=is_free,
    )


def lay_out_junctions(
    walls: Walls,
    junctions: Junctions,
    lines: Lines,
    *,
    is_shared: Bools,
    is_pinned: Bools,
    tolerance: float,
) -> JunctionLayout:
    """Choose each junction's reference line, and end its walls where they cross that line.

    Args:
        walls: The walls.
        junctions: Where they meet.
        lines: The lines that they lie on.
        is_shared: Whether each wall borders another building or the edge of the imagery.
        is_pinned: Whether each wall's junctions stay where they are on the contour.
        tolerance: The size of detail to smooth away, in the ground frame.
    """
    # Arrays have a column per junction. Those with two axes have a row per wall end.
    max_shift = MAX_CORNER_SHIFT * tolerance
    columns = np.arange(junctions.ends.shape[1])
    wall = junctions.ends // 2
    line = lines.of_wall[wall]
    on_contour = np.column_stack([walls.start, walls.end]).ravel()[junctions.ends[0]]
    # An orthogonal line outranks any free one, and then a longer line outranks a shorter.
    rank = (lines.length + np.where(lines.is_free, 0, _FAR))[line]
    dominant = line[rank.argmax(axis=0), columns]

    # Parallel walls need a step between them. So each junction has one more candidate: the
    # perpendicular to its dominant line, through its point on the contour.
    point = np.concatenate([lines.point, on_contour])
    direction = np.concatenate([lines.direction, 1j * lines.direction[dominant]])
    perpendicular = len(walls) + columns
    candidates = np.vstack([line, perpendicular])

    # The best candidate moves the ends least. A shared wall is preferred, because following it
    # gives no building an extra corner. The perpendicular is the last resort.
    shift = _largest_shifts(candidates, point[candidates] - on_contour, direction[candidates])
    bias = np.vstack([~is_shared[wall], np.full(len(columns), 2)]) * max_shift
    best = np.where(shift <= max_shift, shift + bias, np.inf).argmin(axis=0)
    reference = candidates[best, columns]
    ends = _intersect(point, direction, (reference, line))
    is_on_reference = line == reference

    # Walls on the reference line end where the highest-ranking other wall crosses it. So does a
    # free wall that would otherwise leave a tiny step.
    anchor = ends[np.where(is_on_reference, -1, rank).argmax(axis=0), columns]
    is_snapped = lines.is_free[line] & (np.abs(ends - anchor) < _MIN_STEP * tolerance)
    ends = np.where(is_on_reference | is_snapped, anchor, ends)

    # Without a reference line, all walls end in one point. That is the contour's point, projected
    # onto the dominant line if it may move that far.
    has_pinned_wall = is_pinned[wall].any(axis=0)
    shifts_too_far = shift[best, columns] > max_shift
    has_no_reference = shifts_too_far | has_pinned_wall | is_on_reference.all(axis=0)
    projected = _intersect(point, direction, (dominant, perpendicular))
    stays = has_pinned_wall | (np.abs(projected - on_contour) > max_shift)
    ends = np.where(has_no_reference, np.where(stays, on_contour, projected), ends)
    reference[has_no_reference] = NO_REFERENCE

    wall_ends = np.empty(2 * len(walls), complex)
    wall_ends[junctions.ends] = ends
    wall_ends = (np.rint(wall_ends.view(float) / _SNAP_GRID) * _SNAP_GRID).view(complex)
    return JunctionLayout(
        line=lines.of_wall,
        ends=wall_ends.reshape(-1, 2),
        references=reference[junctions.of_end].reshape(-1, 2),
        directions=direction,
    )


def _meeting_walls(junctions: Junctions) -> tuple[Ints, Ints]:
    """Return every pair of walls that meet at a junction."""
    earlier, later = np.triu_indices(_MAX_WALLS, 1)
    is_pair = junctions.ends[later] != junctions.ends[later - 1]  # and not padding
    junction, pair = np.divmod(np.flatnonzero(is_pair.T), len(later))
    wall = junctions.ends // 2
    return wall[earlier[pair], junction], wall[later[pair], junction]


def _largest_shifts(line: Ints, point: Points, direction: Points) -> Floats:
    """Return how far from the origin each line crosses the others of its column, at most.

    The arguments have the shape (lines, junctions), as has the result. The last row's lines are
    not among the others.
    """
    offset = (point * direction.conj()).imag
    x, y = direction.real.copy(), direction.imag.copy()
    largest = np.zeros(line.shape)
    for other in range(len(line) - 1):
        # The law of cosines gives the square of the distance from the two lines' offsets.
        cosine = x * x[other] + y * y[other]
        chord_squared = offset**2 + offset[other] ** 2 - 2 * (offset * offset[other]) * cosine
        sine_squared = 1 - cosine**2
        is_parallel = sine_squared <= _PARALLEL_SINE**2
        squared = chord_squared / np.maximum(sine_squared, _PARALLEL_SINE**2) + is_parallel * _FAR
        np.maximum(largest, squared * (line != line[other]), out=largest)
    return np.sqrt(largest)


def _intersect(point: Points, direction: Points, pairs: tuple[Ints, Ints]) -> Points:
    """Return where each pair of lines crosses, or a far point if they are parallel."""
    # The order is fixed so that a pair gives the same bits whichever line is named first.
    one, two = np.minimum(*pairs), np.maximum(*pairs)
    to_axes_of_two = direction[two].conj()
    sine = (direction[one] * to_axes_of_two).imag
    gap = ((point[two] - point[one]) * to_axes_of_two).imag
    along = np.divide(gap, sine, out=np.full(gap.shape, _FAR), where=np.abs(sine) > _PARALLEL_SINE)
    return point[one] + along * direction[one]
