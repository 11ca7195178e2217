"""For each pixel of a map grid, the position in a raw image that shows it."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from pyproj import Transformer

from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.ortho.chips import Positions, remap
from rsnas.imagery.ortho.lattice import interpolate, node_positions, nodes_around
from rsnas.imagery.ortho.sensors import DEGREES, SensorModel, apply_affine, reproject
from rsnas.imagery.ortho.terrain import Terrain

# Projections and sensor models are linear to a thousandth of a pixel over this many pixels.
_MODEL_STEP = 32
_SAMPLES_PER_DEM_CELL = 8


class Projection:
    """Models are costly but smooth, and relief is cheap but rough, so each has its own lattice."""

    def __init__(self, grid: Grid, terrain: Terrain, pixel_size: float) -> None:
        self.grid, self._terrain = grid, terrain
        self._to_degrees = Transformer.from_crs(grid.crs, DEGREES, always_xy=True)
        if terrain.dem is not None:
            low, high = float(terrain.dem.heights.min()), float(terrain.dem.heights.max())
            self._middle, self._half_range = (low + high) / 2, max((high - low) / 2, 1.0)
            spacing = terrain.dem.cell_size / _SAMPLES_PER_DEM_CELL / pixel_size
            self._relief_step = 2 ** int(np.clip(math.log2(spacing), 0, 3))

    def locate(self, window: Window, models: Sequence[SensorModel]) -> list[Positions]:
        """The positions of the window's pixels in each model's image."""
        dem = self._terrain.dem
        fine_step = 1 if dem is None else self._relief_step
        fine, step = nodes_around(window, fine_step), _MODEL_STEP // fine_step
        nodes = node_positions(nodes_around(fine, step), _MODEL_STEP)
        ground = reproject(self._to_degrees, apply_affine(self.grid.transform, nodes))
        base = self._terrain.base(ground)
        if dem is None:
            return [interpolate(m.to_image(ground, base) - 0.5, window, step) for m in models]

        cells = interpolate(dem.cells(ground), fine, step)
        relief = remap(dem.heights[..., None], cells, cv2.INTER_LINEAR, cv2.BORDER_REPLICATE)
        relief = np.repeat((relief - self._middle) / self._half_range, 2, axis=2)
        located = []
        for model in models:
            # A parabola in height, through the lowest, middle and highest ground.
            low, middle, high = (
                model.to_image(ground, base + self._middle + side * self._half_range) - 0.5
                for side in (-1, 0, 1)
            )
            constant, slope, curve = (
                interpolate(term, fine, step)
                for term in (middle, (high - low) / 2, (high + low) / 2 - middle)
            )
            positions = constant + relief * (slope + relief * curve)
            located.append(interpolate(positions, window, fine_step))
        return located
