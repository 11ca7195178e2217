"""Estimate the main direction of each building, which its walls are made orthogonal to.

1. The segments of a building's contour vote for a direction, and mean shift finds the mode. Angles
   are multiplied by four for this, so that segments at right angles vote alike.
2. Buildings that touch and nearly agree are clustered and share one direction, so that a terrace
   comes out straight.
3. Once walls are fitted, each cluster's direction is refined by least squares over its walls.
"""

import numpy as np

from rsnas.polygonize.clustering import cluster_neighbors
from rsnas.polygonize.labeling import OUTSIDE
from rsnas.polygonize.ragged import Bools, Floats, Ints, Points, sum_by
from rsnas.polygonize.regularize.arcs import Arcs
from rsnas.polygonize.regularize.line_fit import OBLIQUE_PENALTY_FACTOR, Walls
from rsnas.polygonize.regularize.moments import central_moments, normalize, residual

# The concentration of the von Mises kernel in each round of mean shift.
_KERNEL_CONCENTRATIONS = (1.5, 3, 4)
# A direction of its own costs a building this many times the penalty of a wall.
_OWN_DIRECTION_PENALTY_FACTOR = 2.0
# Rotating four walls of length L by a small angle a adds 4 L³ a² / 12 to their residual. That is
# their total length cubed, over this number, times a².
_ROTATION_DIVISOR = 192
_MIN_WEIGHT = 1e-6
# An oblique wall this close to orthogonal helps to refine the direction.
_NEARLY_ORTHOGONAL = np.radians(10)


def estimate_directions(
    arcs: Arcs, segments: Walls, label_count: int, *, wall_penalty: float
) -> tuple[Ints, Points]:
    """Estimate the main directions, and cluster the buildings that can share one.

    Args:
        arcs: The arcs of the buildings.
        segments: The segments of those arcs.
        label_count: The highest label plus one. A cluster is named by one of its labels.
        wall_penalty: The penalty of a wall, in the units of a residual.

    Returns:
        The cluster that each arc follows, and each cluster's direction as a unit vector. An arc
        between two clusters follows the one with the greater weight.
    """
    # A vector's angle is four times the direction. Its length is the weight: the residual that a
    # rotation adds, per radian squared.
    weighted = _vote(arcs, segments, label_count)

    def cost(one: Ints, two: Ints) -> Floats:
        weight_one, weight_two = np.abs(weighted[one]), np.abs(weighted[two])
        angle = np.angle(weighted[one] * weighted[two].conj()) / 4
        added_residual = weight_one * weight_two / (weight_one + weight_two) * angle**2
        return added_residual - _OWN_DIRECTION_PENALTY_FACTOR * wall_penalty

    def merge(kept: Ints, absorbed: Ints) -> None:
        weighted[kept] += weighted[absorbed]

    touching = arcs.label[arcs.is_shared], arcs.other[arcs.is_shared]
    cluster = cluster_neighbors(label_count, touching, cost=cost, merge=merge)
    right, left = cluster[arcs.label], cluster[arcs.neighbor]
    arc_cluster = np.where(np.abs(weighted[left]) > np.abs(weighted[right]), left, right)
    return arc_cluster, np.exp(0.25j * np.angle(weighted))


def refine_directions(
    walls: Walls, *, main_direction: Points, cluster: Ints, penalty: Floats, label_count: int
) -> tuple[Points, Points]:
    """Rotate each cluster's direction to fit its walls.

    Whole walls show the direction better than the segments did, so some that seemed oblique turn
    out to be orthogonal.

    Args:
        walls: The fitted walls.
        main_direction: The direction that each wall was fitted with.
        cluster: The cluster of each wall.
        penalty: The penalty of each wall.
        label_count: The highest label plus one.

    Returns:
        The new direction of each wall, which is 0 if it stays oblique, and the rotation of each
        cluster as a unit vector.
    """
    _, anisotropy = central_moments(walls.moments)
    is_orthogonal = walls.direction != 0
    is_perpendicular = (anisotropy * main_direction.conj() ** 2).real < 0
    nearest_axis = np.where(
        is_orthogonal, walls.direction, main_direction * np.where(is_perpendicular, 1j, 1)
    )
    # The angle of this is twice that from the axis to the wall's best line.
    deviation = anisotropy * nearest_axis.conj() ** 2

    def best_rotation(is_used: Bools) -> Points:
        return np.sqrt(normalize(sum_by(cluster, deviation * is_used, label_count)))

    is_close = deviation.real > np.abs(deviation) * np.cos(2 * _NEARLY_ORTHOGONAL)
    trial_rotation = best_rotation(is_orthogonal | is_close)
    trial_residual = residual(walls.moments, nearest_axis * trial_rotation[cluster])
    added_residual = trial_residual - residual(walls.moments, walls.direction)
    is_orthogonal |= added_residual < (OBLIQUE_PENALTY_FACTOR - 1) * penalty
    rotation = best_rotation(is_orthogonal)
    return nearest_axis * rotation[cluster] * is_orthogonal, rotation


def _vote(arcs: Arcs, segments: Walls, label_count: int) -> Points:
    """Return each building's direction, with its angle times four, scaled by its weight."""
    # The edge of the imagery has no vote, and a shared segment votes for both its buildings.
    on_right = np.flatnonzero(arcs.other[segments.arc] != OUTSIDE)
    on_left = np.flatnonzero(arcs.is_shared[segments.arc])
    voter = np.concatenate([on_right, on_left])
    building = np.concatenate(
        [arcs.label[segments.arc[on_right]], arcs.other[segments.arc[on_left]]]
    )
    _, anisotropy = central_moments(segments.moments)
    heading = normalize(anisotropy)[voter] ** 2
    length = np.abs(segments.end - segments.start)[voter]

    # Mean shift moves from the mean to the mode, so that a diagonal wall does not bias the others.
    votes = heading * length**2
    direction = normalize(sum_by(building, votes, label_count))
    for concentration in _KERNEL_CONCENTRATIONS:
        kernel = np.exp(concentration * ((heading * direction[building].conj()).real - 1))
        direction = normalize(sum_by(building, votes * kernel, label_count))

    agreeing_length = sum_by(building, length * kernel, label_count)
    weight = agreeing_length**3 / _ROTATION_DIVISOR + _MIN_WEIGHT
    return direction * weight
