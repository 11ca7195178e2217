"""Walking round each ring along the walls that have been laid out."""

import numpy as np

from rsnas.footprints.arcs import Arcs
from rsnas.footprints.joints import NO_SPINE, Plan
from rsnas.footprints.ragged import (
    Ints,
    Points,
    offsets,
    owners,
    predecessors,
    ranges,
    stretches,
    successors,
)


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

    edge, vertices = _add_neighbours_corners(
        line, start, start[successors(stretches(ring))], plan.directions
    )
    return vertices, ring[edge]


def _add_neighbours_corners(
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
