"""Compare the edges of two images, which survive a change of light, season and sensor.

Brightness is uint8 throughout, and 0 is nodata.
"""

from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from rsnas.utils.morphology import dilate

# Gradients of less than about this many grey levels a pixel are noise.
_NOISE_GRADIENT = 1.0
_EPSILON = 1e-6


class Edges(NamedTuple):
    """The edges of an image. There are none beside nodata.

    Attributes:
        orientation: A vector at each pixel, (H, W, 2). Its angle is twice the gradient's, so a dark
            roof on bright ground gives the same as a bright roof on dark ground. Its length
            saturates, so that a shadow does not outweigh a roof.
        strength: The gradient in grey levels a pixel, (H, W). It is never under that of noise.
    """

    orientation: NDArray[np.float32]
    strength: NDArray[np.float32]

    @classmethod
    def of(cls, gray: NDArray[np.uint8]) -> "Edges":
        """Find the edges of an image of shape (H, W)."""
        x, y = _gradients(gray)
        xx, yy = x * x, y * y
        energy = xx + yy + _NOISE_GRADIENT**2
        scale = 1 / (energy + cv2.mean(energy)[0] / 2)
        orientation: Any = cv2.merge([(xx - yy) * scale, 2 * x * y * scale])
        return cls(orientation, np.sqrt(energy))


def edge_strength(gray: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Return only the `strength` of an image's `Edges`."""
    x, y = _gradients(gray)
    return np.asarray(np.sqrt(x * x + y * y + _NOISE_GRADIENT**2))


def correlate_masked(
    search: NDArray[np.float32], patch: NDArray[np.float32], mask: NDArray[np.bool_]
) -> NDArray[np.float32]:
    """Return the correlation of a patch's orientations under a mask, at each place in `search`."""
    weights = mask.astype(np.float32)
    # Without its mean, the direction of the streets is no likeness.
    mean = np.array(cv2.mean(patch, mask.view(np.uint8))[:2], np.float32)
    template = (patch - mean) * weights[..., None]
    products = cv2.matchTemplate(search, template, cv2.TM_CCORR)
    energies = cv2.matchTemplate(search[..., 0] ** 2 + search[..., 1] ** 2, weights, cv2.TM_CCORR)
    return np.asarray(products / np.sqrt(np.abs(energies) * np.vdot(template, template) + _EPSILON))


def reduce(plane: NDArray[Any], factor: int) -> NDArray[Any]:
    """Average a plane over squares of `factor` pixels, repeating its far edges to fill them."""
    rows, columns = (-side % factor for side in plane.shape)
    padded = cv2.copyMakeBorder(plane, 0, rows, 0, columns, cv2.BORDER_REPLICATE)
    return cv2.resize(padded, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)


def _gradients(gray: NDArray[np.uint8]) -> tuple[Any, Any]:
    """Return the float32 derivatives along x and y."""
    x = cv2.Sobel(gray, cv2.CV_32F, 1, 0, scale=1 / 8)
    y = cv2.Sobel(gray, cv2.CV_32F, 0, 1, scale=1 / 8)
    if cv2.countNonZero(gray) == gray.size:
        return x, y
    is_clear = ~dilate(gray == 0, 1)
    return x * is_clear, y * is_clear
