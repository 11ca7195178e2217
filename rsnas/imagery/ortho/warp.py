"""Smooth functions of position, computed at sparse nodes and interpolated between them.

Node (i, j) lies at the centre of the square of `step` pixels in row i and column j. The nodes are
fixed to the grid, so a pixel gets the same value in whichever window it is read.

Pieces of a raw image, made ready to be sampled between pixels.

For each pixel of a map grid, the position in a raw image that shows it.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from pyproj import Transformer

from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.ortho.sensors import DEGREES, Points, SensorModel, apply_affine, reproject
from rsnas.imagery.ortho.terrain import Terrain
from rsnas.imagery.scene import Scene


def nodes_around(window: Window, step: int) -> Window:
    """The nodes from which every pixel of the window can be interpolated."""
    if step == 1:
        return window
    half = step // 2
    return Window.between(
        (window.left - half) // step,
        (window.top - half) // step,
        (window.right + half - 1) // step + 1,
        (window.bottom + half - 1) // step + 1,
    )


def node_positions(nodes: Window, step: int) -> Points:
    columns, rows = np.arange(nodes.left, nodes.right), np.arange(nodes.top, nodes.bottom)
    return (np.stack(np.meshgrid(columns, rows), axis=-1) + 0.5) * step


def interpolate(values: NDArray[Any], window: Window, step: int) -> NDArray[np.float32]:
    """Values at `nodes_around(window, step)`, as values at the window's pixels."""
    covered = Window(*(side * step for side in nodes_around(window, step)))
    dense: Any = cv2.resize(values.astype(np.float32, copy=False), (covered.width, covered.height))
    return np.ascontiguousarray(dense[window.slices_in(covered)])


# Rows, columns and (x, y): positions in a raw image, with pixel centres at whole numbers.
Positions = NDArray[np.float32]

CUBIC_REACH = 2
_CHANNELS_AT_ONCE = 4  # the most that OpenCV interpolates together


class Chip(NamedTuple):
    window: Window
    pixels: NDArray[np.float32]  # rows, columns, bands
    valid: NDArray[np.bool_]

    def sample(self, positions: Positions, method: int = cv2.INTER_CUBIC) -> NDArray[np.float32]:
        """Rows by columns by bands; zero beyond the chip."""
        return remap(self.pixels, self.local(positions), method)

    def valid_at(self, positions: Positions) -> NDArray[np.bool_]:
        if self.valid.all():
            return np.ones(positions.shape[:2], bool)
        flags = self.valid.view(np.uint8)[..., None]
        return remap(flags, self.local(positions), cv2.INTER_NEAREST)[..., 0].view(bool)

    def local(self, positions: Positions) -> Positions:
        local: Any = cv2.subtract(positions, (self.window.left, self.window.top, 0, 0))  # type: ignore[call-overload]
        return local


def remap(
    pixels: NDArray[Any], positions: Positions, method: int, border: int = cv2.BORDER_CONSTANT
) -> NDArray[Any]:
    """Sample an array of rows by columns by bands."""
    parts = [
        cv2.remap(
            pixels[..., first : first + _CHANNELS_AT_ONCE],
            positions,
            None,
            method,
            borderMode=border,
        ).reshape(*positions.shape[:2], -1)
        for first in range(0, pixels.shape[2], _CHANNELS_AT_ONCE)
    ]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=2)


def extent(positions: Positions) -> Window:
    """The pixels that the positions fall in."""
    left, top, width, height = cv2.boundingRect(positions.reshape(-1, 2))
    return Window(left, top, width + 1, height + 1)


def read_chip(image: Scene, window: Window, reach: int) -> Chip:
    """Read what a filter of radius `reach` needs around the window.

    Nodata near valid pixels takes their values, so that no filter draws a dark fringe.
    """
    # Further from the image nothing is valid, so the chip's own edge can stand for the rest.
    limit = image.grid.window.pad(reach)
    chip = _read(image, window.pad(reach).intersection(limit))
    if chip.valid.any() and not chip.valid.all():
        # With all the pixels that the fill draws on, so that windows agree where they meet.
        chip = _read(image, chip.window.pad(reach).intersection(limit))
        _fill_outwards(chip.pixels, chip.valid, reach)
    return chip


def _read(image: Scene, window: Window) -> Chip:
    if not (window.width and window.height):
        window = Window(-1, -1, 1, 1)
    bands, valid = image.read_padded(window)
    return Chip(window, np.moveaxis(bands, 0, -1).astype(np.float32, order="C"), valid)


def _fill_outwards(pixels: NDArray[np.float32], valid: NDArray[np.bool_], reach: int) -> None:
    box = (2 * reach + 1,) * 2
    pixels[~valid] = 0
    support = cv2.blur(valid.astype(np.float32), box)
    fringe = np.nonzero(~valid & (support > 0.5 / box[0] ** 2))
    pixels[fringe] = cv2.blur(pixels, box).reshape(pixels.shape)[fringe] / support[fringe][:, None]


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
