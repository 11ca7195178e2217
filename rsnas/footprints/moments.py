"""Least-squares lines from sums that simply add up when two stretches of outline are joined.

Moments are four rows of complex numbers: the sums of 1, z, z² and |z|² along the outline.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rsnas.footprints.ragged import Floats, Points

Moments = NDArray[np.complex128]


def segment_moments(start: Points, end: Points, samples: NDArray[Any] | float = np.inf) -> Moments:
    """The moments of straight segments, each taken at the middles of `samples` equal parts."""
    step, middle = end - start, (start + end) / 2
    length = np.abs(step)
    spread = (1 - 1 / samples**2) / 12
    return np.stack(
        [
            length,
            length * middle,
            length * (middle**2 + spread * step**2),
            length * (middle.real**2 + middle.imag**2 + spread * length**2),
        ]
    )


def centre(moments: Moments) -> Points:
    return moments[1] / moments[0].real


def scatter(moments: Moments) -> tuple[Floats, Points]:
    """The sum of squared distances from the centre, and the stretch: the same sum of z².

    The stretch points at twice the angle of the best line.
    """
    middle = centre(moments)
    return moments[3].real - (moments[1] * middle.conj()).real, moments[2] - moments[1] * middle


def misfit(moments: Moments, direction: Points) -> Floats:
    """The sum of squared distances from the best line in a direction, or in any if that is 0."""
    total, stretch = scatter(moments)
    along = np.where(direction == 0, np.abs(stretch), (stretch * direction.conj() ** 2).real)
    return np.maximum(total - along, 0) / 2


def unit(vectors: Points) -> Points:
    """Vectors scaled to length one; a zero vector becomes 1."""
    size = np.abs(vectors)
    return np.where(size > 1e-9, vectors / np.maximum(size, 1e-9), 1)
