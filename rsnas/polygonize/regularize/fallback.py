"""Fit walls to each arc, with fallback levels from orthogonal to unchanged.

The strictest level gives the neatest polygon, but on an irregular contour it can give one that is
invalid or distorted. Each level after it is looser and stays closer to the contour. The last is
the contour itself, which is always valid.
"""

from dataclasses import replace
from enum import IntEnum

import numpy as np

from rsnas.polygonize.labeling import OUTSIDE
from rsnas.polygonize.ragged import Bools, Floats, Ints, Points, concat_ranges
from rsnas.polygonize.regularize.arcs import Arcs
from rsnas.polygonize.regularize.line_fit import Walls, fit_circles, fit_walls, split_into_segments
from rsnas.polygonize.regularize.orientation import estimate_directions, refine_directions
from rsnas.polygonize.simplify import douglas_peucker

# A wall's penalty is the residual that it must save: this many times the tolerance cubed.
_WALL_PENALTY = 2.0
# It is at most this times the building's area and the tolerance, so that a shed gets four walls.
_SMALL_BUILDING_PENALTY = 0.08
# A net places a wall between two roofs less precisely, so a shared wall has a higher penalty.
_SHARED_WALL_PENALTY_FACTOR = 1.5
# The factor for each fallback level. The last two levels fit no walls.
_LEVEL_PENALTY_FACTORS = np.array([1, 0.35, 0.5, 0, 0])
# Arcs are split into segments by Douglas-Peucker, at this fraction of the tolerance.
_SEGMENT_TOLERANCE_FACTOR = 0.55
_MIN_SEGMENT_TOLERANCE_PX = 1.0


class FallbackLevel(IntEnum):
    """How a contour is regularized, from the strictest to the loosest.

    Attributes:
        ORTHOGONAL: Fitted walls, which prefer the building's main direction and its perpendicular.
        ORTHOGONAL_DETAILED: The same with a lower penalty, and so with more walls.
        ANY_ANGLE: Fitted walls in any direction.
        SIMPLIFIED: The corners of the contour that Douglas-Peucker keeps.
        UNCHANGED: The contour as it was traced.
    """

    ORTHOGONAL = 0
    ORTHOGONAL_DETAILED = 1
    ANY_ANGLE = 2
    SIMPLIFIED = 3
    UNCHANGED = 4


class WallFitter:
    """Holds the walls of all arcs, and refits those whose fallback level changes.

    Args:
        arcs: The arcs of a batch of buildings.
        points: Their points in the ground frame.
        areas: The area of each building in pixels, by label.
        tolerance: The size of detail to smooth away, in the ground frame.
        level: The level that all arcs start at.

    Attributes:
        walls: The current walls, in order of arc.
        is_pinned: Whether each arc's walls keep their own ends, instead of being extended until
            they meet. That is so for circles and for the levels that fit no walls.
    """

    def __init__(
        self, arcs: Arcs, points: Points, areas: Ints, *, tolerance: float, level: FallbackLevel
    ) -> None:
        self._arcs = arcs
        self._points = points
        self._levels = np.full(len(arcs), level)
        segment_tolerance = max(_SEGMENT_TOLERANCE_FACTOR * tolerance, _MIN_SEGMENT_TOLERANCE_PX)
        is_break = douglas_peucker(points, arcs.offsets, segment_tolerance)
        self._segments = split_into_segments(arcs, points, is_break)

        full_penalty = _WALL_PENALTY * tolerance**3
        smaller_area = np.minimum(areas[arcs.label], areas[arcs.neighbor])
        self._penalty = np.minimum(full_penalty, _SMALL_BUILDING_PENALTY * smaller_area * tolerance)
        self._penalty[arcs.is_shared] *= _SHARED_WALL_PENALTY_FACTOR

        circles = fit_circles(arcs, points, tolerance)
        self.is_pinned = np.zeros(len(arcs), bool)
        self.is_pinned[circles.arc] = True
        self._main_direction: Points = np.zeros(len(arcs), complex)
        if level == FallbackLevel.ORTHOGONAL:
            fitted = self._orient_and_fit(~self.is_pinned, len(areas), full_penalty)
        else:
            fitted = self._fit(~self.is_pinned)
        self.walls = _concat_by_arc([fitted, circles, self._chords(~self.is_pinned)])

    @property
    def penalty(self) -> Floats:
        """The penalty of a wall on each arc, at the arc's current level."""
        return self._penalty * _LEVEL_PENALTY_FACTORS[self._levels]

    def set_levels(self, building_levels: Ints) -> None:
        """Give each arc the looser level of its two buildings, whose levels are by label."""
        levels = np.maximum(building_levels[self._arcs.label], building_levels[self._arcs.neighbor])
        is_changed = levels != self._levels
        self._levels = levels
        self.is_pinned[is_changed] = levels[is_changed] >= FallbackLevel.SIMPLIFIED
        kept = self.walls[~is_changed[self.walls.arc]]
        self.walls = _concat_by_arc([kept, self._fit(is_changed), self._chords(is_changed)])

    @property
    def _is_fitted(self) -> Bools:
        """Whether each arc gets least squares walls, and not chords."""
        # Where the imagery ends is known exactly, and has nothing to do with the building.
        return (self._levels < FallbackLevel.SIMPLIFIED) & (self._arcs.other != OUTSIDE)

    def _orient_and_fit(self, is_selected: Bools, label_count: int, wall_penalty: float) -> Walls:
        """Estimate the main directions, fit the selected arcs, and refine the directions."""
        cluster, directions = estimate_directions(
            self._arcs, self._segments, label_count, wall_penalty=wall_penalty
        )
        self._main_direction = directions[cluster]
        walls = self._fit(is_selected)
        wall_directions, rotation = refine_directions(
            walls,
            main_direction=self._main_direction[walls.arc],
            cluster=cluster[walls.arc],
            penalty=self.penalty[walls.arc],
            label_count=label_count,
        )
        self._main_direction *= rotation[cluster]
        return replace(walls, direction=wall_directions)

    def _fit(self, is_selected: Bools) -> Walls:
        """Return the walls of those selected arcs that are fitted."""
        segments = self._segments[(is_selected & self._is_fitted)[self._segments.arc]]
        is_orthogonal = self._levels < FallbackLevel.ANY_ANGLE
        return fit_walls(segments, self._main_direction * is_orthogonal, self.penalty)

    def _chords(self, is_selected: Bools) -> Walls:
        """Return the walls of the other selected arcs: one for each segment, or for each edge."""
        arcs = self._arcs
        is_unchanged = self._levels == FallbackLevel.UNCHANGED
        is_simplified = ~self._is_fitted & ~is_unchanged
        segments = self._segments[(is_selected & is_simplified)[self._segments.arc]]
        unchanged = np.flatnonzero(is_selected & is_unchanged)
        edges = concat_ranges(arcs.offsets[unchanged], arcs.lengths[unchanged] - 1)
        return Walls.chords(
            arc=np.concatenate([segments.arc, arcs.arc[edges]]),
            start=np.concatenate([segments.start, self._points[edges]]),
            end=np.concatenate([segments.end, self._points[edges + 1]]),
        )


def _concat_by_arc(parts: list[Walls]) -> Walls:
    walls = Walls.concat(parts)
    return walls[np.argsort(walls.arc, kind="stable")]
