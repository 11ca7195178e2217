"""Rings cut into arcs at the points where neighbours change, so that a shared wall exists once."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rsnas.footprints.ragged import (
    Flags,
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
from rsnas.footprints.rings import Rings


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
    def neighbour(self) -> Ints:
        """The building on the left of each arc, or else its own."""
        return np.where(self.other > 0, self.other, self.label)


def cut_into_arcs(rings: Rings) -> Arcs:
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
