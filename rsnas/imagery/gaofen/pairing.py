"""How the MSS and PAN images of a package lie on each other."""

from collections.abc import Callable
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from rsnas.imagery.grid import Window
from rsnas.imagery.ortho.chips import Chip, Positions
from rsnas.imagery.ortho.lattice import interpolate, node_positions, nodes_around
from rsnas.imagery.ortho.scene import RawImage
from rsnas.imagery.ortho.sensors import Points, SensorModel
from rsnas.imagery.ortho.terrain import Terrain

# The cameras look the same way, so relief moves one against the other by only a PAN pixel in 500 m.
_STEP = 32  # MSS pixels between nodes
_MARGIN = 64  # MSS pixels around the image in which positions are known


class Field(NamedTuple):
    """A smooth (x, y) function of MSS position, kept at the nodes of a lattice."""

    nodes: Window
    values: Points

    @classmethod
    def tabulate(cls, image: Window, function: Callable[[Points], Points]) -> "Field":
        nodes = nodes_around(image.grown(_MARGIN), _STEP)
        return cls(nodes, function(node_positions(nodes, _STEP)))

    def over(self, window: Window) -> Positions:
        """The value at each pixel of a window within the margin."""
        part = self.values[nodes_around(window, _STEP).within(self.nodes)]
        return interpolate(part, window, _STEP)

    def at(self, pixels: Points) -> Points:
        """The values at any positions; beyond the margin, the nearest."""
        indices = np.moveaxis(pixels / _STEP - 0.5 - self.nodes[:2], -1, 0)[::-1]
        parts = np.moveaxis(self.values, -1, 0)
        return np.stack(
            [ndimage.map_coordinates(part, indices, order=1, mode="nearest") for part in parts], -1
        )


class ShiftedModel(NamedTuple):
    """A model corrected by how far each pixel's content lies from where the model puts it."""

    model: SensorModel
    shift: Field

    def to_image(self, ground: Points, heights: ArrayLike) -> Points:
        predicted = self.model.to_image(ground, heights)
        return predicted + self.shift.at(predicted + self.shift.at(predicted))

    def to_ground(self, pixels: Points, heights: ArrayLike) -> Points:
        return self.model.to_ground(pixels - self.shift.at(pixels), heights)


def positions_in_pan(mss: RawImage, pan: RawImage, terrain: Terrain) -> Field:
    """Where the models put each MSS pixel in the PAN image, as `Positions`."""

    def in_pan(pixels: Points) -> Points:
        return pan.model.to_image(*terrain.intersect(mss.model, pixels)) - 0.5

    return Field.tabulate(mss.pixels.grid.window, in_pan)


def pixel_ratio(in_pan: Field) -> float:
    """PAN pixels to an MSS pixel, along a side."""
    steps = np.moveaxis(np.array(np.gradient(in_pan.values, _STEP, axis=(0, 1))), 0, -1)
    return float(np.sqrt(np.median(np.abs(np.linalg.det(steps)))))


def shifted(in_pan: Field, shift: Field) -> Field:
    """`positions_in_pan` once the MSS model is corrected by `shift`."""
    along_rows, along_columns = np.gradient(in_pan.values, _STEP, axis=(0, 1))
    moved = along_columns * shift.values[..., :1] + along_rows * shift.values[..., 1:]
    return Field(in_pan.nodes, in_pan.values - moved)


def blur_reach(sigma: float) -> int:
    return int(np.ceil(3 * sigma))


def blurred(chip: Chip, sigma: float) -> Chip:
    """A PAN chip as the MSS optics would see it."""
    side = 2 * blur_reach(sigma) + 1
    pixels: Any = cv2.GaussianBlur(chip.pixels, (side, side), sigma)
    return chip._replace(pixels=pixels[..., None])
