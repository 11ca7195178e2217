"""Total least squares line fitting from moments, which add up when two contours are joined.

With points as complex numbers z, the moments of a length of contour are the integrals of 1, z, z²
and |z|² along it. They give its centroid, its best line and its residual about a line in any
direction, each in constant time. A residual is the integral of the squared distance from the line,
so its unit is a length cubed.

A direction is a unit vector, or 0 for a line that is free to take the best one.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rsnas.polygonize.ragged import Floats, Points

# The integrals of 1, z, z² and |z|², with the shape (4, ...).
Moments = NDArray[np.complex128]

_EPSILON = 1e-9


def edge_moments(start: Points, end: Points, samples: NDArray[Any] | float = np.inf) -> Moments:
    """Return the moments of straight edges, sampled at the midpoints of `samples` equal parts."""
    step = end - start
    midpoint = (start + end) / 2
    length = np.abs(step)
    # This is the variance of the samples along an edge of length 1.
    variance = (1 - 1 / samples**2) / 12
    return np.stack(
        [
            length,
            length * midpoint,
            length * (midpoint**2 + variance * step**2),
            length * (midpoint.real**2 + midpoint.imag**2 + variance * length**2),
        ]
    )


def contour_length(moments: Moments) -> Floats:
    """Return the length of the contour."""
    return moments[0].real


def centroid(moments: Moments) -> Points:
    """Return the centroid, which the best line in any direction passes through."""
    # Dividing a complex array takes five times as long.
    return moments[1] * (1 / contour_length(moments))


def central_moments(moments: Moments) -> tuple[Floats, Points]:
    """Return the integrals of |z|² and z² about the centroid: the spread and the anisotropy.

    In terms of the scatter matrix, the spread is the sum of the eigenvalues. The anisotropy has
    their difference as its length, and twice the angle of the principal axis as its angle.
    """
    center = centroid(moments)
    spread = moments[3].real - (moments[1] * center.conj()).real
    anisotropy = moments[2] - moments[1] * center
    return spread, anisotropy


def residual(moments: Moments, direction: Points) -> Floats:
    """Return the residual about the best line in a direction, or in any direction if that is 0."""
    spread, anisotropy = central_moments(moments)
    along = np.where(direction == 0, np.abs(anisotropy), (anisotropy * direction.conj() ** 2).real)
    return np.maximum(spread - along, 0) / 2


def normalize(vectors: Points) -> Points:
    """Scale vectors to length 1. A zero vector becomes 1."""
    length = np.abs(vectors)
    return np.where(length > _EPSILON, vectors / np.maximum(length, _EPSILON), 1)
