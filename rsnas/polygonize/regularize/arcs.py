"""Arc-node topology: rings split into arcs, so that a shared wall exists only once.

A node is a point where a ring's neighbour changes, and an arc runs from one node to the next, as
in TopoJSON. A ring is a sequence of arcs, of which it may use some in reverse. Whatever is done
to a shared arc is done for the buildings on both sides, so no gap or overlap opens between them.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rsnas.polygonize.contours import Rings
from rsnas.polygonize.ragged import (
    Bools,
    Ints,
    argmax_per_list,
    concat_ranges,
    predecessors,
    run_offsets,
    successors,
    sum_by,
    to_list_ids,
    to_offsets,
)

# An offset in pixels that suits no symmetry, and so breaks ties alike in both directions of travel.
_TIE_BREAK = 0.0137 + 0.0071j


@dataclass(frozen=True)
class Arcs:
    """Arcs as a ragged array of points, and the rings that use them.

    The `use_` arrays have a row for each time that a ring runs along an arc, in order round each
    ring. A shared arc has two uses, and any other arc has one.

    Attributes:
        points: The x and y of each point in pixels, (points, 2). An arc includes both its ends.
        lengths: The number of points of each arc.
        label: The building on the right of each arc.
        other: The label on its left: a building, 0 for the background, or `OUTSIDE`.
        is_loop: Whether each arc is a whole ring, which then has a single neighbour.
        use_ring: The ring of each use.
        use_arc: The arc of each use.
        use_is_reversed: Whether the ring runs from the arc's end to its start.
    """

    points: Ints
    lengths: Ints
    label: Ints
    other: Ints
    is_loop: Bools
    use_ring: Ints
    use_arc: Ints
    use_is_reversed: Bools

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def offsets(self) -> Ints:
        """Where each arc starts among the points, and where the last one ends."""
        return to_offsets(self.lengths)

    @cached_property
    def arc(self) -> Ints:
        """The arc of each point."""
        return to_list_ids(self.lengths)

    @cached_property
    def is_shared(self) -> Bools:
        """Whether each arc lies between two buildings."""
        return self.other > 0

    @cached_property
    def neighbor(self) -> Ints:
        """The building on the left of each arc or, if there is none, the one on its right."""
        return np.where(self.is_shared, self.other, self.label)


def split_into_arcs(rings: Rings) -> Arcs:
    """Split rings at their nodes. Both sides of every shared arc must be among the rings."""
    previous = predecessors(rings.offsets)
    is_node = rings.other != rings.other[previous]
    is_loop = np.bincount(rings.ring[is_node], minlength=len(rings.lengths)) == 0
    is_node[_farthest_corners(rings)[is_loop]] = True

    # These have a row per use.
    first = np.flatnonzero(is_node)
    ring = rings.ring[first]
    last = first[successors(run_offsets(ring))]
    other = rings.other[first]

    # The first step identifies a use. The last step, taken backwards, identifies the neighbour's
    # use of the same arc. The use with the lower key defines the arc.
    own_key = _step_keys(rings.points[first], rings.points[rings.following[first]])
    twin_key = _step_keys(rings.points[last], rings.points[previous[last]])
    is_reversed = (other > 0) & (twin_key < own_key)
    forward = np.flatnonzero(~is_reversed)
    use_arc = np.cumsum(~is_reversed) - 1
    arc_keys = own_key[forward]
    by_key = np.argsort(arc_keys)
    use_arc[is_reversed] = by_key[np.searchsorted(arc_keys[by_key], twin_key[is_reversed])]

    # These have a row per arc. An arc may wrap round the end of its ring.
    ring_start = rings.offsets[ring[forward]]
    ring_length = rings.lengths[ring[forward]]
    lengths = (last[forward] - first[forward] - 1) % ring_length + 2
    in_ring = concat_ranges(first[forward] - ring_start, lengths) % np.repeat(ring_length, lengths)
    return Arcs(
        points=rings.points[in_ring + np.repeat(ring_start, lengths)],
        lengths=lengths,
        label=rings.label[ring[forward]],
        other=other[forward],
        is_loop=is_loop[ring[forward]],
        use_ring=ring,
        use_arc=use_arc,
        use_is_reversed=is_reversed,
    )


def _farthest_corners(rings: Rings) -> Ints:
    """Return the corner of each ring that is farthest from the mean of its corners.

    A loop starts there, because that is a true corner of the building, and is the same point for
    the rings on both sides.
    """
    x, y = (rings.points - rings.first_points[rings.ring]).T
    points = x + 1j * y
    mean = sum_by(rings.ring, points, len(rings.lengths)) / rings.lengths
    distance = np.abs(points - (mean + _TIE_BREAK)[rings.ring])
    return argmax_per_list(distance, rings.lengths)


def _step_keys(start: Ints, end: Ints) -> Ints:
    """Pack the start point and the heading of each step into one integer."""
    dx, dy = np.sign(end - start).T
    point_key = (start[:, 1] << 28) + start[:, 0]
    heading_key = 3 * (dy + 1) + dx + 1
    return (point_key << 4) + heading_key
