"""Line simplification by recursive splitting, vectorised over many lines.

A line starts as one chord between its ends. A chord that fits badly is split at its worst point,
and each round splits all such chords at once. There are two criteria:

* `douglas_peucker` splits a chord while a point is further from it than a tolerance.
* `simplify_coverage` splits a chord until it leaves every pixel centre on its original side. That
  keeps each polygon valid and clear of the others without looking at them. The regions on both
  sides of a boundary reach the same line independently, even in different windows.

`shapely.coverage_simplify` is about as fast (`benchmarks/plumbing.py`), but it needs all the
polygons of the scene at once.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rsnas.polygonize.contours import Rings
from rsnas.polygonize.labeling import OUTSIDE
from rsnas.polygonize.ragged import (
    Bools,
    Floats,
    Ints,
    Points,
    argmax_per_list,
    concat_ranges,
    predecessors,
    run_offsets,
    to_list_ids,
)

# Called with the indices of some points, and of the start and the end of each one's chord. It
# returns a score for each point, which is above zero if the chord should be split there.
SplitScore = Callable[[Ints, Ints, Ints], Floats]

# A point that is further than this from its chord, in half pixels, is on a bend and not a stair.
_STAIR_HEIGHT = 2
# Ties are broken by a hash of the position, which is the same from both sides of a boundary.
_TIE_BREAK_X = 0.7548776662
_TIE_BREAK_Y = 0.5698402910
_TIE_BREAK_WEIGHT = 1e-6


def douglas_peucker(points: Points, offsets: Ints, tolerance: float) -> Bools:
    """Return which points to keep, so that each line stays within `tolerance` of the original.

    Args:
        points: The points of all lines, as a ragged array.
        offsets: Where each line starts, and where the last one ends.
        tolerance: A distance in the units of `points`.
    """

    def excess_distance(inner: Ints, start: Ints, end: Ints) -> Floats:
        origin = points[start]
        chord = points[end] - origin
        offset = points[inner] - origin
        along = (offset * chord.conj()).real / np.maximum(chord.real**2 + chord.imag**2, 1e-12)
        distance = np.abs(offset - along.clip(0, 1) * chord)
        # The chord of a closed line has no length, and is always split.
        return distance - np.where(chord == 0, 0, tolerance)

    return _split_chords(len(points), offsets[:-1], offsets[1:] - 1, score=excess_distance)


def simplify_coverage(rings: Rings) -> tuple[Floats, Ints]:
    """Replace the pixel staircases of rings by straight lines that cross no pixel centre.

    Returns:
        The x and y of the new vertices in pixels, (vertices, 2), and how many each ring has.
    """
    candidates = _find_candidates(rings)
    fixed = np.flatnonzero(candidates.is_fixed)
    is_chord = ~candidates.is_ring_end[fixed[:-1]]
    is_kept = _split_chords(
        len(candidates.x), fixed[:-1][is_chord], fixed[1:][is_chord], score=candidates.split_score
    )
    is_kept &= ~candidates.is_ring_end
    vertices = np.column_stack([candidates.x[is_kept], candidates.y[is_kept]]) / 2
    return vertices, np.bincount(candidates.ring[is_kept])


def _split_chords(count: int, first: Ints, last: Ints, *, score: SplitScore) -> Bools:
    """Return which of `count` points remain after splitting the chords from `first` to `last`."""
    is_kept = np.zeros(count, bool)
    is_kept[first] = True
    is_kept[last] = True
    while (has_inner := last - first > 1).any():
        first, last = first[has_inner], last[has_inner]
        lengths = last - first - 1
        inner = concat_ranges(first + 1, lengths)
        scores = score(inner, np.repeat(first, lengths), np.repeat(last, lengths))
        worst = argmax_per_list(scores, lengths)
        is_split = scores[worst] > 0
        middle = inner[worst[is_split]]
        is_kept[middle] = True
        first = np.concatenate([first[is_split], middle])
        last = np.concatenate([middle, last[is_split]])
    return is_kept


@dataclass(frozen=True)
class _Candidates:
    """The points that may become vertices. Each ring runs from a fixed point round to it again.

    Attributes:
        x: In half pixels, so that the midpoint of a pixel edge is an integer.
        y: In half pixels.
        ring: The ring of each point.
        is_fixed: Whether the point has to be kept.
        is_midpoint: Whether it is the midpoint of a pixel edge, and not a pixel corner.
        is_horizontal: Whether that edge is horizontal.
        is_ring_end: Whether it is the repeat of its ring's first point.
    """

    x: Ints
    y: Ints
    ring: Ints
    is_fixed: Bools
    is_midpoint: Bools
    is_horizontal: Bools
    is_ring_end: Bools

    def split_score(self, inner: Ints, start: Ints, end: Ints) -> Floats:
        """Return 0 along a chord that crosses no pixel centre, and else how good a split is."""
        x, y = self.x, self.y
        dx, dy = x[end] - x[start], y[end] - y[start]
        px, py = x[inner] - x[start], y[inner] - y[start]
        cross = px * dy - py * dx
        chord = to_list_ids(np.diff(run_offsets(start)))

        def any_on_chord(condition: Bools) -> Bools:
            return np.bincount(chord, condition)[chord] > 0

        # The chord has to pass between the two pixel centres on either side of each edge.
        extent = np.where(self.is_horizontal[inner], dx, dy)
        along = np.where(self.is_horizontal[inner], px, py)
        misses_edge = (np.abs(cross) >= np.abs(extent)) | (along * (extent - along) <= 0)
        needs_split = any_on_chord(misses_edge & self.is_midpoint[inner])

        # A bend is split at its tip, and a closed ring at its farthest point.
        length_squared = dx * dx + dy * dy
        length = np.sqrt(np.maximum(length_squared, 1))
        distance = np.where(
            length_squared == 0, _STAIR_HEIGHT + px * px + py * py, np.abs(cross) / length
        )
        is_bend = any_on_chord(distance > _STAIR_HEIGHT)

        # On a straight staircase the tips are the worst places for a vertex. So that is split
        # near its middle, where it crosses its own mean line.
        mean_cross = np.bincount(chord, cross) / np.bincount(chord)
        off_line = np.abs(cross - mean_cross[chord]) / length
        off_middle = np.abs(2 * (px * dx + py * dy) - length_squared) / length**2
        score = np.where(is_bend, distance, 1 / (1 + off_line + off_middle**2))

        tie_break = (x[inner] * _TIE_BREAK_X + y[inner] * _TIE_BREAK_Y) % 1
        return needs_split * (score + _TIE_BREAK_WEIGHT * tie_break)


def _find_candidates(rings: Rings) -> _Candidates:
    """List the true corners of the rings, and the midpoints of the pixel edges at every corner."""
    previous = predecessors(rings.offsets)
    step = rings.points[rings.following] - rings.points
    step_length = np.abs(step).sum(axis=1)
    heading = np.sign(step)

    # Nodes, saddles and the edge of the imagery stay put. A ring with none keeps its first corner.
    is_node = rings.other != rings.other[previous]
    is_fixed = rings.is_saddle | is_node | (rings.other == OUTSIDE)
    has_no_fixed = np.bincount(rings.ring, is_fixed) == 0
    is_fixed[rings.offsets[:-1][has_no_fixed]] = True

    # Each corner has three slots: itself, unless it is only a stair, and then the midpoints of the
    # first and the last pixel edge on the way to the next corner.
    doubled = 2 * rings.points
    positions = np.stack([doubled, doubled + heading, doubled + 2 * step - heading], axis=1)
    is_true_corner = is_fixed | (np.minimum(step_length, step_length[previous]) > 1)
    corner, slot = np.nonzero(np.column_stack([is_true_corner, step_length > 0, step_length > 1]))

    is_fixed_slot = is_fixed[corner] & (slot == 0)
    order, is_ring_end = _close_at_fixed_point(rings.ring[corner], is_fixed_slot)
    corner, slot = corner[order], slot[order]
    x, y = positions[corner, slot].T
    return _Candidates(
        x=x,
        y=y,
        ring=rings.ring[corner],
        is_fixed=is_fixed_slot[order],
        is_midpoint=slot > 0,
        is_horizontal=heading[corner, 1] == 0,
        is_ring_end=is_ring_end,
    )


def _close_at_fixed_point(ring: Ints, is_fixed: Bools) -> tuple[Ints, Bools]:
    """Return indices that go round each ring from a fixed point back to it, and which are last."""
    offsets = run_offsets(ring)
    lengths = np.diff(offsets)
    closed_lengths = lengths + 1
    ring_start = np.repeat(offsets[:-1], closed_lengths)
    first_fixed = argmax_per_list(is_fixed, lengths)
    in_ring = concat_ranges(first_fixed, closed_lengths) - ring_start
    is_last = np.zeros(len(in_ring), bool)
    is_last[np.cumsum(closed_lengths) - 1] = True
    return ring_start + in_ring % np.repeat(lengths, closed_lengths), is_last
