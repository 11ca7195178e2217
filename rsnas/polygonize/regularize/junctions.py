"""Where fitted walls meet.

Walls that continue one another become one line. At each joint, one line is the spine, and the
others end where they cross it. Outlines pass from wall to wall along the spine, so neighbours
fit together whether or not the lines cross in a single point, and no wall has to bend.

Walking round each ring along the walls that have been laid out.
"""

from dataclasses import dataclass

import numpy as np

from rsnas.polygonize.contours import Arcs
from rsnas.polygonize.instances import merge_neighbors
from rsnas.polygonize.ragged import (
    Flags,
    Floats,
    Ints,
    Points,
    offsets,
    owners,
    predecessors,
    ranges,
    stretches,
    successors,
)
from rsnas.polygonize.regularize.line_fit import Walls, center, misfit, scatter, unit

REACH = 3.0  # times the tolerance: how far a corner may lie from the traced outline
_TINY_STEP = 0.5  # times the tolerance
NO_SPINE = -1
_MAX_WALLS = 4  # that can meet at the corner of a pixel
# Corners are rounded to this share of a pixel, so that those meant to be equal are equal.
_RESOLUTION = 2.0**-24


@dataclass(frozen=True)
class Joints:
    """The wall ends that meet at each joint. End 2n is the start of wall n, and 2n + 1 its end."""

    ends: Ints  # a row per joint, filled up by repeating its last end
    of_end: Ints


@dataclass(frozen=True)
class Lines:
    """A row per wall, of which only those that `of_wall` names are in use."""

    of_wall: Ints
    through: Points
    direction: Points
    length: Floats
    is_free: Flags  # not squared


@dataclass(frozen=True)
class Plan:
    """Walls laid out. The rows of `ends` and `spines` are walls, the columns their two ends."""

    line: Ints
    ends: Points
    spines: Ints
    directions: Points  # of every line and spine


def find_joints(arcs: Arcs, wall_arc: Ints, group: Ints) -> Joints:
    """Walls meet within an arc, and at the ends of arcs of one group. `group` is by label."""
    bounds = stretches(wall_arc)
    ids = np.column_stack([np.arange(len(wall_arc)), successors(bounds)])
    is_open = ~arcs.is_loop[wall_arc[bounds[:-1]]]
    first, last = bounds[:-1][is_open], bounds[1:][is_open] - 1
    arc = wall_arc[first]
    x, y = arcs.points[np.concatenate([arcs.bounds[arc], arcs.bounds[arc + 1] - 1])].T
    place = np.unique((y << 32) + x, return_inverse=True)[1]
    nodes = len(wall_arc) + place * (group.max() + 1) + np.tile(group[arcs.label[arc]], 2)
    ids[first, 0], ids[last, 1] = np.split(nodes, 2)

    _, of_end, counts = np.unique(ids.ravel(), return_inverse=True, return_counts=True)
    places = np.minimum(np.arange(_MAX_WALLS), counts[:, None] - 1)
    return Joints(np.argsort(of_end, kind="stable")[offsets(counts)[:-1, None] + places], of_end)


def align_walls(walls: Walls, joints: Joints, price: Floats, is_rigid: Flags) -> Lines:
    """Put walls that meet on one line, where the added misfit is less than a wall's price."""
    left, right = np.triu_indices(_MAX_WALLS, 1)
    is_new = np.diff(joints.ends, axis=1, prepend=-1) != 0
    is_pair = is_new[:, right]
    one, two = joints.ends[:, left][is_pair] // 2, joints.ends[:, right][is_pair] // 2
    is_loose = ~(is_rigid[one] | is_rigid[two])
    moments, direction, price = walls.moments.copy(), walls.direction.copy(), price.copy()
    own = misfit(moments, direction)

    def joined(one: Ints, two: Ints) -> tuple[Points, Floats]:
        """The longer wall decides the direction, unless it has none and the other is its match."""
        lengths = moments[0].real
        is_longer = lengths[one] >= lengths[two]
        long, short = np.where(is_longer, one, two), np.where(is_longer, two, one)
        both = moments[:, one] + moments[:, two]
        first, second = misfit(both, direction[long]), misfit(both, direction[short])
        is_second = (direction[long] == 0) & (second < first + price[long])
        return direction[np.where(is_second, short, long)], first

    def cost(one: Ints, two: Ints) -> Floats:
        added = joined(one, two)[1] - own[one] - own[two]
        return added - np.minimum(price[one], price[two])

    def absorb(kept: Ints, gone: Ints) -> None:
        direction[kept] = joined(kept, gone)[0]
        moments[:, kept] += moments[:, gone]
        own[kept] = misfit(moments[:, kept], direction[kept])
        price[kept] = np.minimum(price[kept], price[gone])

    of_wall = merge_neighbors(len(walls), one[is_loose], two[is_loose], cost, absorb)
    is_free = direction == 0
    direction[is_free] = np.sqrt(unit(scatter(moments[:, is_free])[1]))
    return Lines(of_wall, center(moments), direction, moments[0].real, is_free)


def lay_out(
    walls: Walls, joints: Joints, lines: Lines, is_shared: Flags, is_pinned: Flags, tolerance: float
) -> Plan:
    """Find where each wall ends. A joint with a pinned wall stays where it was traced."""
    wall, rows = joints.ends // 2, np.arange(len(joints.ends))
    line = lines.of_wall[wall]
    traced = np.column_stack([walls.start, walls.end]).ravel()[joints.ends[:, 0]]
    firmness = lines.length[line] + 1e9 * ~lines.is_free[line]
    firmest = line[rows, firmness.argmax(axis=1)]

    # Parallel walls need a step between them, so each joint offers one more line for that.
    through = np.concatenate([lines.through, traced])
    direction = np.concatenate([lines.direction, 1j * lines.direction[firmest]])
    choices = np.column_stack([line, len(walls) + rows])
    crossings = _cross(through, direction, choices[:, :, None], line[:, None, :])
    is_spine = choices[:, :, None] == line[:, None, :]
    distance = np.where(is_spine, 0, np.abs(crossings - traced[:, None, None])).max(axis=2)
    # A shared wall is the best spine, because following it gives no building an extra corner.
    reach = REACH * tolerance
    handicap = np.column_stack([np.where(is_shared[wall], 0, reach), np.full(len(rows), 2 * reach)])
    choice = np.where(distance <= reach, distance + handicap, np.inf).argmin(axis=1)
    spine, ends, is_spine = choices[rows, choice], crossings[rows, choice], is_spine[rows, choice]

    # A free wall gives way a little rather than leave a tiny step.
    anchor = ends[rows, np.where(is_spine, -1, firmness).argmax(axis=1)][:, None]
    gives_way = lines.is_free[line] & (np.abs(ends - anchor) < _TINY_STEP * tolerance)
    ends = np.where(is_spine | gives_way, anchor, ends)

    is_stuck = distance[rows, choice] > reach
    is_held = is_pinned[wall].any(axis=1)
    foot = _cross(through, direction, firmest, choices[:, -1])
    meeting = np.where(is_held | (np.abs(foot - traced) > reach), traced, foot)
    has_no_spine = is_stuck | is_held | is_spine.all(axis=1)
    ends = np.where(has_no_spine[:, None], meeting[:, None], ends)
    spine[has_no_spine] = NO_SPINE

    placed = np.empty(2 * len(walls), complex)
    placed[joints.ends] = np.round(ends / _RESOLUTION) * _RESOLUTION
    return Plan(
        lines.of_wall, placed.reshape(-1, 2), spine[joints.of_end].reshape(-1, 2), direction
    )


def _cross(through: Points, direction: Points, one: Ints, two: Ints) -> Points:
    """Where lines cross, to the last bit the same in either order; far away if they never do."""
    one, two = np.minimum(one, two), np.maximum(one, two)
    normal = direction[two].conj()
    sine = (direction[one] * normal).imag
    gap = ((through[two] - through[one]) * normal).imag
    along = np.divide(gap, sine, out=np.full(gap.shape, 1e9), where=np.abs(sine) > 1e-6)
    return through[one] + along * direction[one]


def walk_rings(arcs: Arcs, wall_arc: Ints, plan: Plan) -> tuple[Points, Ints]:
    """The vertices of all rings in order, and the ring of each. A ring may have collapsed."""
    bounds = offsets(np.bincount(wall_arc, minlength=len(arcs)))
    first, last = bounds[arcs.use_arc], bounds[arcs.use_arc + 1] - 1  # none, if not being drawn
    use, wall = _count_between(
        np.where(arcs.use_is_reversed, last, first),
        np.where(arcs.use_is_reversed, first - 1, last + 1),
    )
    entrance = arcs.use_is_reversed[use].astype(np.intp)

    # Each wall gives two edges: itself, and the way along a spine to the next wall.
    line = np.column_stack([plan.line[wall], plan.spines[wall, 1 - entrance]]).ravel()
    start = np.column_stack([plan.ends[wall, entrance], plan.ends[wall, 1 - entrance]]).ravel()
    ring = np.repeat(arcs.use_ring[use], 2)
    kept = (line != NO_SPINE) & (start != start[successors(stretches(ring))])
    line, start, ring = line[kept], start[kept], ring[kept]
    # Edges along one line become one edge, which also undoes any doubling back.
    kept = line != line[predecessors(stretches(ring))]
    line, start, ring = line[kept], start[kept], ring[kept]

    edge, vertices = _add_neighbors_corners(
        line, start, start[successors(stretches(ring))], plan.directions
    )
    return vertices, ring[edge]


def _add_neighbors_corners(
    line: Ints, start: Points, end: Points, directions: Points
) -> tuple[Ints, Points]:
    """Each edge's start, and then every corner that lies along it.

    Two polygons share a slanting wall exactly only if both have the same vertices on it.
    """
    line, points = np.tile(line, 2), np.concatenate([start, end])
    direction = directions[line]
    along = points.real * direction.real + points.imag * direction.imag
    order = np.lexsort((along, line))
    line, points = line[order], points[order]
    is_new = np.ones(len(order), bool)
    is_new[1:] = (line[1:] != line[:-1]) | (points[1:] != points[:-1])
    station = np.empty(len(order), np.intp)
    station[order] = np.cumsum(is_new) - 1
    edge, visited = _count_between(station[: len(start)], station[len(start) :])
    return edge, points[is_new][visited]


def _count_between(start: Ints, stop: Ints) -> tuple[Ints, Ints]:
    """Count up or down from each start to just short of its stop. Gives the row, and the count."""
    lengths = np.abs(stop - start)
    row = owners(lengths)
    return row, start[row] + np.sign(stop - start)[row] * ranges(np.zeros_like(lengths), lengths)
