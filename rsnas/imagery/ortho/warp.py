"""The inverse warp: for each pixel of a map grid, the position in a raw image that shows it.

Sensor models are too slow to evaluate at every pixel. So they are evaluated at the nodes of an
interpolation grid, and interpolated bilinearly between them. Node (i, j) lies at the centre of the
square of `step` pixels in row i and column j. The nodes are fixed to the image and not to a window,
so a pixel gets the same value in whichever window it is read.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from pyproj import Transformer

from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.ortho.resample import Chip, Positions, bounding_window, remap
from rsnas.imagery.ortho.sensors import WGS84, Points, SensorModel, apply_affine, reproject
from rsnas.imagery.ortho.terrain import Terrain

# Projections and sensor models are linear to a thousandth of a pixel over this many pixels.
_MODEL_STEP = 32
# A DEM is sampled at least this often along a cell, at a step of 1, 2, 4 or 8 pixels.
_SAMPLES_PER_DEM_CELL = 8
_MAX_DEM_STEP_LOG2 = 3


class PositionField(NamedTuple):
    """The positions in a raw image of a window's pixels, which are interpolated as they are used.

    Attributes:
        nodes: The (rows, columns, 2) positions at `nodes_around(window, step)`.
        window: The window of the map grid.
        step: The pixels from one node to the next.
    """

    nodes: NDArray[Any]
    window: Window
    step: int

    def bounds(self) -> Window:
        """Return a window of the image that holds all the positions."""
        return bounding_window(self.nodes.astype(np.float32))

    def in_chip(self, chip: Chip, scale: int = 1) -> "PositionField":
        """Return the positions in a chip's pixels, after those are enlarged `scale` times."""
        origin = np.array([chip.window.left, chip.window.top], self.nodes.dtype)
        local = (self.nodes - origin) * scale + (scale - 1) / 2
        return self._replace(nodes=local.astype(np.float32, copy=False))

    def at(self, rows: slice = slice(None)) -> Positions:
        """Return the positions of some rows of the window."""
        top, bottom, _ = rows.indices(self.window.height)
        strip = self.window._replace(top=self.window.top + top, height=bottom - top)
        part = nodes_around(strip, self.step).slices_in(nodes_around(self.window, self.step))
        return interpolate(self.nodes[part], strip, self.step)

    def valid_in(self, chip: Chip) -> NDArray[np.bool_]:
        """Return which of the window's pixels have a valid nearest pixel in a chip."""
        if chip.valid.all():
            return np.ones(self.window.shape, bool)
        return chip.valid_at_local(self.in_chip(chip).at())


class Warp:
    """Maps the pixels of a map grid, over a terrain, into raw images.

    Sensor models are costly but smooth, and a DEM is cheap but rough, so each has its own
    interpolation grid. On the coarse one, the image position is fitted as a parabola in height,
    through the lowest, middle and highest ground. On the fine one, that parabola is evaluated at
    the DEM's height.

    Args:
        grid: The map grid.
        terrain: The heights under it.
        pixel_size: The size of the grid's pixels, in metres.
    """

    def __init__(self, grid: Grid, terrain: Terrain, pixel_size: float) -> None:
        self.grid = grid
        self._terrain = terrain
        self._to_wgs84 = Transformer.from_crs(grid.crs, WGS84, always_xy=True)
        if terrain.dem is not None:
            low, high = float(terrain.dem.heights.min()), float(terrain.dem.heights.max())
            self._mid_height = (low + high) / 2
            self._half_range = max((high - low) / 2, 1.0)
            spacing = terrain.dem.cell_size / _SAMPLES_PER_DEM_CELL / pixel_size
            self._dem_step: int = 2 ** int(np.clip(math.log2(spacing), 0, _MAX_DEM_STEP_LOG2))

    def locate(self, window: Window, models: Sequence[SensorModel]) -> list[PositionField]:
        """Return the positions of a window's pixels in the image of each sensor model."""
        dem = self._terrain.dem
        if dem is None:
            ground = self._ground_at(nodes_around(window, _MODEL_STEP))
            heights = self._terrain.base_height(ground)
            return [
                PositionField(model.to_image(ground, heights) - 0.5, window, _MODEL_STEP)
                for model in models
            ]

        fine_nodes = nodes_around(window, self._dem_step)
        fine_per_coarse = _MODEL_STEP // self._dem_step
        ground = self._ground_at(nodes_around(fine_nodes, fine_per_coarse))
        base_heights = self._terrain.base_height(ground)

        cells = interpolate(dem.to_cells(ground), fine_nodes, fine_per_coarse)
        dem_heights = remap(
            dem.heights[..., None], cells, cv2.INTER_LINEAR, border=cv2.BORDER_REPLICATE
        )
        # The height scaled to [-1, 1], once for x and once for y.
        relief = np.repeat((dem_heights - self._mid_height) / self._half_range, 2, axis=2)

        located = []
        for model in models:
            constant, linear, quadratic = (
                interpolate(coefficient, fine_nodes, fine_per_coarse)
                for coefficient in self._fit_parabola(model, ground, base_heights)
            )
            positions = constant + relief * (linear + relief * quadratic)
            located.append(PositionField(positions, window, self._dem_step))
        return located

    def _ground_at(self, coarse_nodes: Window) -> Points:
        """Return the longitude and latitude of nodes of the coarse grid."""
        pixels = node_positions(coarse_nodes, _MODEL_STEP)
        return reproject(self._to_wgs84, apply_affine(self.grid.transform, pixels))

    def _fit_parabola(
        self, model: SensorModel, ground: Points, base_heights: NDArray[np.float64]
    ) -> tuple[Points, Points, Points]:
        """Return the constant, linear and quadratic terms of image position in scaled height."""
        low, middle, high = (
            model.to_image(ground, base_heights + self._mid_height + side * self._half_range) - 0.5
            for side in (-1, 0, 1)
        )
        return middle, (high - low) / 2, (high + low) / 2 - middle


def nodes_around(window: Window, step: int) -> Window:
    """Return the indices of the nodes from which every pixel of a window is interpolated."""
    if step == 1:
        return window
    half = step // 2
    return Window.between(
        left=(window.left - half) // step,
        top=(window.top - half) // step,
        right=(window.right + half - 1) // step + 1,
        bottom=(window.bottom + half - 1) // step + 1,
    )


def node_positions(nodes: Window, step: int) -> Points:
    """Return the (rows, columns, 2) positions of nodes, in pixels from the image's corner."""
    columns = np.arange(nodes.left, nodes.right)
    rows = np.arange(nodes.top, nodes.bottom)
    return (np.stack(np.meshgrid(columns, rows), axis=-1) + 0.5) * step


def interpolate(values: NDArray[Any], window: Window, step: int) -> NDArray[np.float32]:
    """Interpolate values at `nodes_around(window, step)` bilinearly to the window's pixels."""
    covered = Window(*(side * step for side in nodes_around(window, step)))
    dense: Any = cv2.resize(values.astype(np.float32, copy=False), (covered.width, covered.height))
    return dense[window.slices_in(covered)]
