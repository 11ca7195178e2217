"""Render imagery, labels and polygons as 8-bit RGB images, for previews and plots."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from rsnas.card import IGNORE_INDEX, LabelClass, ValueRange
from rsnas.imagery.raster import RGB
from rsnas.imagery.scene import Patch

# Shape (height, width, 3).
RgbImage = NDArray[np.uint8]

_NODATA_GRAY = 40
_OUTLINE_COLOR = (255, 255, 0)
_LABEL_OPACITY = 0.35
_HATCH_PERIOD = 8
_HATCH_WIDTH = 3
_SUBPIXEL_BITS = 4
_EPSILON = 1e-9


def true_color(patch: Patch, bands: Sequence[str | None], values: ValueRange) -> RgbImage:
    """Render a patch with a percentile stretch, and with nodata in dark grey.

    Without bands that are named red, green and blue, it shows the first three, or the first alone.
    """
    if set(RGB) <= set(bands):
        indexes = [bands.index(name) for name in RGB]
    elif len(bands) >= len(RGB):
        indexes = [0, 1, 2]
    else:
        indexes = [0, 0, 0]
    low, high = np.array(values.low)[indexes], np.array(values.high)[indexes]
    if values.bits == 8:
        low, high = low.min(), high.max()  # one stretch for all bands keeps the colours
    gain = 255 / np.maximum(high - low, _EPSILON)
    pixels = patch.pixels[indexes].transpose(1, 2, 0).astype(np.float32)
    image = ((pixels - low) * gain).clip(0, 255).astype(np.uint8)
    image[~patch.valid] = _NODATA_GRAY
    return image


def draw_labels(
    image: RgbImage,
    labels: NDArray[np.uint8],
    classes: Sequence[LabelClass],
    instances: NDArray[Any] | None = None,
) -> RgbImage:
    """Return an image with each class tinted, each instance outlined and ignored pixels hatched.

    Args:
        image: The image to draw over, which is not changed.
        labels: Class indices, of shape (height, width).
        classes: The classes. One whose colour is black is not tinted.
        instances: Instance IDs, of shape (height, width).
    """
    colors = np.zeros((256, 3))
    colors[: len(classes)] = [label.rgb for label in classes]
    opacity = np.where(colors.any(axis=1), _LABEL_OPACITY, 0)[labels][..., None]
    overlay = (image * (1 - opacity) + colors[labels] * opacity).astype(np.uint8)
    if instances is not None:
        overlay[:-1][instances[:-1] != instances[1:]] = _OUTLINE_COLOR
        overlay[:, :-1][instances[:, :-1] != instances[:, 1:]] = _OUTLINE_COLOR
    is_hatch = np.indices(labels.shape).sum(axis=0) % _HATCH_PERIOD < _HATCH_WIDTH
    overlay[(labels == IGNORE_INDEX) & is_hatch] = _NODATA_GRAY
    return overlay


def draw_polygons(
    image: RgbImage,
    polygons: NDArray[Any],
    scale: float,
    color: tuple[int, int, int],
    *,
    filled: bool = False,
) -> None:
    """Draw, in place, polygons whose coordinates times `scale` are the image's pixels."""
    for polygon in shapely.get_parts(polygons):
        rings = [_to_fixed_point(ring, scale) for ring in shapely.get_rings(polygon)]
        if filled:
            cv2.fillPoly(image, rings, color, shift=_SUBPIXEL_BITS)
        else:
            cv2.polylines(image, rings, isClosed=True, color=color, shift=_SUBPIXEL_BITS)


def _to_fixed_point(ring: shapely.LinearRing, scale: float) -> NDArray[np.int32]:
    # In OpenCV, integer coordinates are the centres of pixels and not their corners.
    points = shapely.get_coordinates(ring) * scale - 0.5
    return np.rint(points * 2**_SUBPIXEL_BITS).astype(np.int32)
