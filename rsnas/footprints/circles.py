"""Round buildings and courtyards, which straight walls would spoil."""

import numpy as np

from rsnas.footprints.arcs import Arcs
from rsnas.footprints.ragged import Points, offsets, owners, ranges, sums
from rsnas.footprints.walls import Walls

_MIN_RADIUS = 3.0  # times the tolerance; anything smaller is as likely a blurred square
_MAX_ROUGHNESS = 0.035  # times the radius; a square has 0.11
_PIXEL_ROUGHNESS = 0.27  # how far the pixel edges of a perfect circle stray from it, on average
_SIDES = 24


def round_walls(arcs: Arcs, points: Points, tolerance: float) -> Walls:
    """Regular polygons in place of those loops that are circles."""
    loops = np.flatnonzero(arcs.is_loop)
    lengths = arcs.lengths[loops] - 1
    edges, loop = ranges(arcs.bounds[loops], lengths), owners(lengths)
    start, end = points[edges], points[edges + 1]
    twice_area = (start.conj() * end).imag
    area = sums(loop, twice_area, len(loops)) / 2
    middle = sums(loop, (start + end) * twice_area, len(loops)) / (6 * area)
    radius = np.sqrt(np.abs(area) / np.pi)

    stray = np.abs(np.abs((start + end) / 2 - middle[loop]) - radius[loop])
    weight = np.abs(end - start)
    variance = sums(loop, weight * stray**2, len(loops)) / sums(loop, weight, len(loops))
    corner_stray = np.abs(np.abs(start - middle[loop]) - radius[loop])
    is_round = (
        (radius >= _MIN_RADIUS * tolerance)
        & (variance < (_MAX_ROUGHNESS * radius) ** 2 + _PIXEL_ROUGHNESS**2)
        & (np.maximum.reduceat(corner_stray, offsets(lengths)[:-1]) < tolerance)
    )

    # The polygon reaches a little beyond the circle, so as to keep its area.
    angle = 2 * np.pi / _SIDES
    turns = np.exp(1j * angle * np.arange(_SIDES) * np.sign(area[is_round, None]))
    corners = (
        middle[is_round, None] + radius[is_round, None] * np.sqrt(angle / np.sin(angle)) * turns
    )
    return Walls.chords(
        np.repeat(loops[is_round], _SIDES), corners.ravel(), np.roll(corners, -1, axis=1).ravel()
    )
