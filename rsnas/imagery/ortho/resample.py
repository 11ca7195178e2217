"""Read chips of a raw image, and resample them at sub-pixel positions with OpenCV."""

import math
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from rsnas.imagery.grid import Window
from rsnas.imagery.scene import Scene

# Shape (rows, columns, 2): the (x, y) in a raw image of each output pixel. Pixel centres are at
# integers, as OpenCV has them, so these are half a pixel less than `Points`.
Positions = NDArray[np.float32]

# The radius of the cubic convolution kernel, in pixels.
CUBIC_RADIUS = 2

# The most channels that OpenCV interpolates in one call.
_MAX_CHANNELS = 4


class Chip(NamedTuple):
    """A rectangle of a raw image, in OpenCV's layout.

    Attributes:
        window: Where it lies in the image.
        pixels: float32 (rows, columns, bands).
        valid: bool (rows, columns); False at nodata and outside the image.
    """

    window: Window
    pixels: NDArray[np.float32]
    valid: NDArray[np.bool_]

    def sample(self, positions: Positions, method: int = cv2.INTER_CUBIC) -> NDArray[np.float32]:
        """Return the (rows, columns, bands) values at image positions; zero beyond the chip."""
        return remap(self.pixels, self.to_local(positions), method)

    def valid_at(self, positions: Positions) -> NDArray[np.bool_]:
        """Return a (rows, columns) mask of the image positions whose nearest pixel is valid."""
        return self.valid_at_local(self.to_local(positions))

    def valid_at_local(self, positions: Positions) -> NDArray[np.bool_]:
        """Do `valid_at` for positions in `pixels`."""
        if self.valid.all():
            return np.ones(positions.shape[:2], bool)
        mask = self.valid.view(np.uint8)[..., None]
        return remap(mask, positions, cv2.INTER_NEAREST)[..., 0].view(bool)

    def to_local(self, positions: Positions) -> Positions:
        """Convert positions in the image to positions in `pixels`."""
        # As one complex number, x and y are shifted several times faster.
        points = np.ascontiguousarray(positions, np.float32).view(np.complex64)
        return (points - complex(self.window.left, self.window.top)).view(np.float32)

    def blurred(self, sigma: float) -> "Chip":
        """Return the chip after a Gaussian blur of `sigma` pixels."""
        return self._replace(pixels=gaussian_blur(self.pixels, blur_radius(sigma), sigma))


def read_chip(image: Scene, window: Window, radius: int) -> Chip:
    """Read a window, with the margin that a filter of `radius` pixels needs.

    Nodata near valid pixels is filled from them, so that no filter leaves a dark fringe.
    """
    # Further from the image nothing is valid, so the chip's own edge can stand for the rest.
    limit = image.grid.window.pad(radius)
    chip = _read(image, window.pad(radius).intersection(limit))
    if chip.valid.any() and not chip.valid.all():
        # The fill needs a margin of its own, or windows would disagree where they meet.
        chip = _read(image, chip.window.pad(radius).intersection(limit))
        _fill_nodata_fringe(chip.pixels, chip.valid, radius)
    return chip


def bounding_window(positions: Positions) -> Window:
    """Return the window of the pixels that the positions lie among."""
    left, top, width, height = cv2.boundingRect(positions.reshape(-1, 2))
    return Window(left, top, width + 1, height + 1)


def remap(
    pixels: NDArray[Any], positions: Positions, method: int, border: int = cv2.BORDER_CONSTANT
) -> NDArray[Any]:
    """Apply `cv2.remap` to (rows, columns, bands) pixels with any number of bands."""
    parts = []
    for first in range(0, pixels.shape[2], _MAX_CHANNELS):
        channels = pixels[..., first : first + _MAX_CHANNELS]
        part = cv2.remap(channels, positions, None, interpolation=method, borderMode=border)
        parts.append(part.reshape(*positions.shape[:2], -1))
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=2)


def gaussian_blur(pixels: NDArray[Any], radius: int, sigma: float) -> NDArray[Any]:
    """Blur (rows, columns, bands) pixels, keeping the last axis even if there is one band."""
    side = 2 * radius + 1
    return cv2.GaussianBlur(pixels, (side, side), sigma).reshape(pixels.shape)


def blur_radius(sigma: float) -> int:
    """Return the radius in pixels of a Gaussian kernel that is truncated at three sigmas."""
    return math.ceil(3 * sigma)


def _read(image: Scene, window: Window) -> Chip:
    if not (window.width and window.height):
        # OpenCV takes no empty arrays, so one invalid pixel outside the image stands in.
        window = Window(left=-1, top=-1, width=1, height=1)
    bands, valid = image.read_padded(window)
    return Chip(window, np.moveaxis(bands, 0, -1).astype(np.float32, order="C"), valid)


def _fill_nodata_fringe(pixels: NDArray[np.float32], valid: NDArray[np.bool_], radius: int) -> None:
    """Set each nodata pixel, in place, to the mean of the valid ones within `radius`, or to 0."""
    side = 2 * radius + 1
    pixels[~valid] = 0
    valid_fraction = cv2.blur(valid.astype(np.float32), (side, side))
    has_valid_neighbor = valid_fraction > 0.5 / side**2
    fringe = np.nonzero(~valid & has_valid_neighbor)
    box_mean = cv2.blur(pixels, (side, side)).reshape(pixels.shape)
    pixels[fringe] = box_mean[fringe] / valid_fraction[fringe][:, None]
