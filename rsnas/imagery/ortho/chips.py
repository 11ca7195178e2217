"""Pieces of a raw image, made ready to be sampled between pixels."""

from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from rsnas.imagery.grid import Window
from rsnas.imagery.scene import Scene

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
    limit = image.grid.window.grown(reach)
    chip = _read(image, window.grown(reach).clipped(limit))
    if chip.valid.any() and not chip.valid.all():
        # With all the pixels that the fill draws on, so that windows agree where they meet.
        chip = _read(image, chip.window.grown(reach).clipped(limit))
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
