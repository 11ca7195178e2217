"""The plane that walls are fitted in: angles are as on the ground, and a pixel has an area of 1."""

import math

import numpy as np
from affine import Affine

from rsnas.footprints.ragged import Floats, Ints, Points
from rsnas.imagery.grid import Grid


class Plane:
    def __init__(self, grid: Grid) -> None:
        steps = grid.ground_steps
        self.metres = math.sqrt(abs(steps.determinant))  # per unit
        across, down = complex(steps.a, steps.d), complex(steps.b, steps.e)
        # Rows stay level and nothing is mirrored, so rings keep their sense of rotation.
        slant = down / across
        self._across = abs(across) / self.metres
        self._down = complex(slant.real, abs(slant.imag)) * self._across
        self._to_pixels = ~Affine(self._across, self._down.real, 0, 0, self._down.imag, 0)
        self._grid = grid

    def from_pixels(self, pixels: Ints, origins: Ints) -> Points:
        """Each point relative to its own origin, which keeps sums of squares precise."""
        x, y = (pixels - origins).T
        return x * self._across + y * self._down

    def to_map(self, points: Points, origins: Ints) -> Floats:
        """Map coordinates, held within the scene."""
        x, y = self._to_pixels @ (points.real, points.imag)
        x = np.clip(x + origins[:, 0], 0, self._grid.width)
        y = np.clip(y + origins[:, 1], 0, self._grid.height)
        return np.column_stack(self._grid.transform @ (x, y))

    def in_pixels(self, distance: float) -> int:
        """The most rows or columns that a distance can span."""
        a, b, _, d, e, _ = self._to_pixels[:6]
        return math.ceil(distance * max(math.hypot(a, b), math.hypot(d, e)))
