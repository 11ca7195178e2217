"""Fit straight walls to arcs by segmented least squares, and regular polygons to circles.

An arc is first split into short segments. Dynamic programming then groups consecutive segments
into the walls with the least total cost. A wall's cost is its residual plus a fixed penalty, and
it is one of three kinds: parallel to the building's main direction, perpendicular to it, or
oblique. An oblique wall has a higher penalty. So a rounded corner or a wobble is not worth a wall
of its own, and a true diagonal is.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from rsnas.polygonize.ragged import (
    Bools,
    Floats,
    Ints,
    Points,
    concat_ranges,
    run_offsets,
    sum_by,
    to_list_ids,
    to_offsets,
)
from rsnas.polygonize.regularize.arcs import Arcs
from rsnas.polygonize.regularize.moments import (
    Moments,
    central_moments,
    contour_length,
    edge_moments,
)
from rsnas.vector.features import Columns

# The direction of each kind of wall, relative to the main one: parallel, perpendicular, oblique.
_KIND_DIRECTIONS = np.array([1, 1j, 0])
_OBLIQUE = 2
# An oblique wall's penalty is this many times that of an orthogonal wall.
OBLIQUE_PENALTY_FACTOR = 3.5
# A true diagonal is straight, and the rounded corner of a blob is not. So an oblique wall pays
# this many times over for any residual beyond that of a pixel staircase.
_ROUGHNESS_FACTOR = 15
_STAIRCASE_RESIDUAL_PER_LENGTH = 0.1
# The limit keeps the search linear in the length of an arc. Longer walls are merged afterwards.
_MAX_SEGMENTS_PER_WALL = 24
# Arcs are searched in groups of about this many segments, whose tables take 7 MB.
_SEGMENTS_PER_SEARCH = 12_000

# In tolerances. Anything smaller is as likely to be a blurred square.
_MIN_CIRCLE_RADIUS = 3.0
# The RMS distance of a contour from its circle, as a fraction of the radius. A square has 0.11.
_MAX_CIRCLE_ERROR = 0.035
# The distance in pixels that the pixel edges of a perfect circle have from it, on average.
_CIRCLE_PIXEL_ERROR = 0.27
_CIRCLE_SIDES = 24


@dataclass(frozen=True)
class Walls(Columns):
    """Lengths of contour that each become one straight line, in order along each arc.

    Attributes:
        arc: The arc that each is part of.
        start: Its first point on the contour.
        end: Its last point on the contour.
        moment_rows: Its moments, (walls, 4).
        direction: Its direction as a unit vector, or 0 if it is free to take any.
    """

    arc: Ints
    start: Points
    end: Points
    moment_rows: Moments
    direction: Points

    @property
    def moments(self) -> Moments:
        """The moments, (4, walls)."""
        return self.moment_rows.T

    @classmethod
    def chords(cls, arc: Ints, start: Points, end: Points) -> Self:
        """Make walls that run straight from `start` to `end`."""
        return cls(
            arc=arc,
            start=start,
            end=end,
            moment_rows=edge_moments(start, end).T,
            direction=np.zeros(len(arc), complex),
        )


def split_into_segments(arcs: Arcs, points: Points, is_break: Bools) -> Walls:
    """Split arcs into segments, of which a wall will be one or more.

    Args:
        arcs: The arcs.
        points: Their points in the ground frame.
        is_break: Whether a segment ends at each point. It is true at both ends of every arc.
    """
    # An edge is sampled once for each pixel along it.
    steps = np.abs(np.diff(arcs.points, axis=0))
    edges = edge_moments(points[:-1], points[1:], np.maximum(steps[:, 0] + steps[:, 1], 1.0))
    breaks = np.flatnonzero(is_break)
    first, last = breaks[:-1], breaks[1:]
    is_within_arc = arcs.arc[first] == arcs.arc[last]
    moment_rows = np.add.reduceat(edges, first, axis=1).T[is_within_arc]
    first, last = first[is_within_arc], last[is_within_arc]
    return Walls(
        arc=arcs.arc[first],
        start=points[first],
        end=points[last],
        moment_rows=moment_rows,
        direction=np.zeros(len(first), complex),
    )


def fit_walls(segments: Walls, main_direction: Points, penalty: Floats) -> Walls:
    """Group the segments of each arc into the walls with the least total cost.

    Args:
        segments: All the segments of some arcs.
        main_direction: The main direction of each arc. Where it is 0, every wall is free to take
            any direction, at the plain penalty.
        penalty: What each arc pays for a wall, in the units of a residual.
    """
    if not len(segments):
        return segments
    offsets = run_offsets(segments.arc)
    longest_first = np.argsort(-np.diff(offsets), kind="stable")
    counts = np.diff(offsets)[longest_first]
    kind_at_start = np.full(len(segments), -1)
    for start, end in pairwise(run_offsets(np.cumsum(counts) // _SEGMENTS_PER_SEARCH)):
        first = offsets[longest_first[start:end]]
        arc = segments.arc[first]
        search = _WallSearch(
            first, counts[start:end], main_direction=main_direction[arc], penalty=penalty[arc]
        )
        for wall_starts, kinds in search.best_walls(segments.moments):
            kind_at_start[wall_starts] = kinds
    starts = np.flatnonzero(kind_at_start >= 0)
    ends = np.append(starts[1:], len(segments)) - 1
    return Walls(
        arc=segments.arc[starts],
        start=segments.start[starts],
        end=segments.end[ends],
        moment_rows=np.add.reduceat(segments.moment_rows, starts),
        direction=main_direction[segments.arc[starts]] * _KIND_DIRECTIONS[kind_at_start[starts]],
    )


def fit_circles(arcs: Arcs, points: Points, tolerance: float) -> Walls:
    """Return the sides of a regular polygon for each loop that is a circle.

    Straight walls would spoil a round building or courtyard. A loop is compared with the circle
    that has its centroid and its area.

    Args:
        arcs: The arcs.
        points: Their points in the ground frame.
        tolerance: How far from the circle a point may lie, in the same units.
    """
    loops = np.flatnonzero(arcs.is_loop)
    edge_counts = arcs.lengths[loops] - 1
    edges = concat_ranges(arcs.offsets[loops], edge_counts)
    loop = to_list_ids(edge_counts)

    def sum_per_loop(values: Floats | Points) -> Floats:
        return sum_by(loop, values, len(loops))

    start, end = points[edges], points[edges + 1]
    cross = (start.conj() * end).imag
    area = sum_per_loop(cross) / 2
    center = sum_per_loop((start + end) * cross) / (6 * area)
    radius = np.sqrt(np.abs(area) / np.pi)

    edge_error = np.abs(np.abs((start + end) / 2 - center[loop]) - radius[loop])
    edge_length = np.abs(end - start)
    mean_square_error = sum_per_loop(edge_length * edge_error**2) / sum_per_loop(edge_length)
    corner_error = np.abs(np.abs(start - center[loop]) - radius[loop])
    max_error = np.maximum.reduceat(corner_error, to_offsets(edge_counts)[:-1])
    is_circle = (
        (radius >= _MIN_CIRCLE_RADIUS * tolerance)
        & (mean_square_error < (_MAX_CIRCLE_ERROR * radius) ** 2 + _CIRCLE_PIXEL_ERROR**2)
        & (max_error < tolerance)
    )

    # The corners lie a little outside the circle, so that the polygon has the same area.
    angle = 2 * np.pi / _CIRCLE_SIDES
    corner_radius = radius[is_circle, None] * np.sqrt(angle / np.sin(angle))
    winding = np.sign(area[is_circle, None])
    spokes = np.exp(1j * angle * np.arange(_CIRCLE_SIDES) * winding)
    corners = center[is_circle, None] + corner_radius * spokes
    return Walls.chords(
        arc=np.repeat(loops[is_circle], _CIRCLE_SIDES),
        start=corners.ravel(),
        end=np.roll(corners, -1, axis=1).ravel(),
    )


class _WallSearch:
    """The dynamic programming, which runs along all arcs in step, a segment at a time.

    Its tables have a column for each segment: the first segments of all arcs, then their second
    ones, and so on. The longest arcs come first, so each step works on plain slices.

    Args:
        first: The first segment of each arc.
        counts: Its number of segments, in descending order.
        main_direction: Its main direction, or 0.
        penalty: What it pays for a wall.
    """

    def __init__(
        self, first: Ints, counts: Ints, *, main_direction: Points, penalty: Floats
    ) -> None:
        arcs_per_step = np.searchsorted(-counts, -np.arange(counts[0]))
        self._counts = counts
        self._main_direction = main_direction
        self._offsets = to_offsets(arcs_per_step)
        self._step = to_list_ids(arcs_per_step)
        self._arc = concat_ranges(np.zeros_like(arcs_per_step), arcs_per_step)
        self._segment = first[self._arc] + self._step

        is_free = main_direction == 0
        orthogonal_penalty = np.where(is_free, np.inf, penalty)
        oblique_penalty = np.where(is_free, 1, OBLIQUE_PENALTY_FACTOR) * penalty
        self._kind_penalty = np.stack([orthogonal_penalty, orthogonal_penalty, oblique_penalty])
        # Two parallel walls in a row need a third between them. The shape is (kind, kind, arcs).
        self._transition_penalty = np.diag([1.0, 1.0, 0.0])[:, :, None] * penalty

    def best_walls(self, moments: Moments) -> Iterator[tuple[Ints, Ints]]:
        """Yield the first segment and the kind of each arc's last wall, then of the one before."""
        costs = self._residuals(moments[:, self._segment])
        least = self._accumulate(costs)

        arc = np.arange(len(self._counts))
        step = self._counts - 1
        transition = np.zeros((1, len(arc)))
        while len(arc):
            last = self._offsets[step] + arc
            kind = (least[:, last] + transition).argmin(axis=0)
            step = step - costs[:, kind, last].argmin(axis=0)
            yield self._segment[self._offsets[step] + arc], kind
            has_more = step > 0
            arc = arc[has_more]
            step = step[has_more] - 1
            transition = self._transition_penalty[:, kind[has_more], arc]

    def _residuals(self, moments: Moments) -> Floats:
        """Return the residual of each wall by its span, its kind and its last segment.

        The span is the number of earlier segments that it includes. The residual is infinite for a
        wall that would begin before its arc.
        """
        spans = min(self._counts[0], _MAX_SEGMENTS_PER_WALL)
        residuals = np.full((spans, len(_KIND_DIRECTIONS), len(self._arc)), np.inf)
        previous = self._offsets[self._step - 1] + self._arc
        roughness_factor = np.where(self._main_direction == 0, 0.0, _ROUGHNESS_FACTOR)[self._arc]
        to_main_axes = (self._main_direction.conj() ** 2)[self._arc]
        walls = moments
        for span, (start, next_start) in enumerate(pairwise(self._offsets[: spans + 1])):
            spread, anisotropy = central_moments(walls)
            along_main = (anisotropy * to_main_axes[start:]).real
            costs = (spread - np.stack([along_main, -along_main, np.abs(anisotropy)])) / 2
            staircase = _STAIRCASE_RESIDUAL_PER_LENGTH * contour_length(walls)
            costs[_OBLIQUE] += roughness_factor[start:] * np.maximum(costs[_OBLIQUE] - staircase, 0)
            residuals[span, :, start:] = costs
            # Each wall that has a segment after it takes that in.
            walls = walls.take(previous[next_start:] - start, axis=1)
            walls += moments[:, next_start:]
        return residuals

    def _accumulate(self, costs: Floats) -> Floats:
        """Add to each wall's residual, in place, the least cost of all that comes before it.

        Returns:
            The least cost of the arc up to a wall of each kind that ends with each segment.
        """
        least = np.empty(costs.shape[1:])
        # What comes before a wall that starts at each of the last steps, (spans, kinds, arcs).
        before = np.zeros((1, *self._kind_penalty.shape))
        for start, end in pairwise(self._offsets.tolist()):
            arcs = np.s_[..., : end - start]
            before = before[:_MAX_SEGMENTS_PER_WALL][arcs]
            totals = costs[: len(before), :, start:end]
            totals += before
            least[:, start:end] = best = totals.min(axis=0) + self._kind_penalty[arcs]
            before_next = (best + self._transition_penalty[arcs]).min(axis=1)
            before = np.concatenate([before_next[None], before])
        return least
