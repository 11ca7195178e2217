"""Assemble the rings of regularized buildings from their walls.

A ring follows its arcs wall by wall, and passes from each wall to the next along the junction's
reference line. Its edges are then noded: each gets a vertex wherever any ring has one on it. In
floating point, two polygons share an oblique wall exactly only if both have the same vertices on
it.
"""

import numpy as np

from rsnas.polygonize.ragged import (
    Ints,
    Points,
    concat_ranges,
    predecessors,
    run_offsets,
    successors,
    to_list_ids,
    to_offsets,
)
from rsnas.polygonize.regularize.arcs import Arcs
from rsnas.polygonize.regularize.junctions import NO_REFERENCE, JunctionLayout


def assemble_rings(arcs: Arcs, wall_arc: Ints, layout: JunctionLayout) -> tuple[Points, Ints]:
    """Return the vertices of the rings in order, and the ring of each vertex.

    A ring may have collapsed to fewer than three vertices. One whose arcs have no walls has none.

    Args:
        arcs: The arcs, with the rings that use them.
        wall_arc: The arc of each wall, in ascending order.
        layout: Where the walls end.
    """
    wall_offsets = to_offsets(np.bincount(wall_arc, minlength=len(arcs)))
    first, last = wall_offsets[arcs.use_arc], wall_offsets[arcs.use_arc + 1] - 1
    use, wall = _directed_ranges(
        start=np.where(arcs.use_is_reversed, last, first),
        stop=np.where(arcs.use_is_reversed, first - 1, last + 1),
    )
    near_end = arcs.use_is_reversed[use].astype(np.intp)
    far_end = 1 - near_end

    # Each wall gives two edges: itself, and the way along the reference line to the next wall.
    line = np.column_stack([layout.line[wall], layout.references[wall, far_end]]).ravel()
    start = np.column_stack([layout.ends[wall, near_end], layout.ends[wall, far_end]]).ravel()
    ring = np.repeat(arcs.use_ring[use], 2)

    end = start[successors(run_offsets(ring))]
    has_length = (line != NO_REFERENCE) & (start != end)
    line = line[has_length]
    start = start[has_length]
    ring = ring[has_length]

    # Consecutive edges on one line become one edge, which also removes any doubling back.
    starts_line = line != line[predecessors(run_offsets(ring))]
    line = line[starts_line]
    start = start[starts_line]
    ring = ring[starts_line]

    end = start[successors(run_offsets(ring))]
    edge, vertices = _node_edges(line, start, end, directions=layout.directions)
    return vertices, ring[edge]


def _node_edges(
    line: Ints, start: Points, end: Points, *, directions: Points
) -> tuple[Ints, Points]:
    """List each edge's start, and then the ends of other edges of its line that lie within it.

    Returns:
        The edge of each vertex, and the vertex.
    """
    line = np.tile(line, 2)
    points = np.concatenate([start, end])
    direction = directions[line]
    along = points.real * direction.real + points.imag * direction.imag
    # This takes half the time of `np.lexsort`.
    _, rank = np.unique(along, return_inverse=True)
    order = np.argsort(line * len(rank) + rank, kind="stable")
    line = line[order]
    points = points[order]

    # The distinct points are numbered in order along each line, so an edge is a range of them.
    is_distinct = np.ones(len(order), bool)
    is_distinct[1:] = (line[1:] != line[:-1]) | (points[1:] != points[:-1])
    number = np.empty(len(order), np.intp)
    number[order] = np.cumsum(is_distinct) - 1
    edge, visited = _directed_ranges(start=number[: len(start)], stop=number[len(start) :])
    return edge, points[is_distinct][visited]


def _directed_ranges(start: Ints, stop: Ints) -> tuple[Ints, Ints]:
    """Count up or down from each start to just before its stop. Return the rows and the values."""
    lengths = np.abs(stop - start)
    row = to_list_ids(lengths)
    steps = concat_ranges(np.zeros_like(lengths), lengths)
    return row, start[row] + np.sign(stop - start)[row] * steps
