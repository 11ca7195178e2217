"""Render imagery, labels and polygons as 8-bit RGB images, for previews and plots."""

from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from rsnas.card import IGNORE_INDEX, LabelClass, ValueRange
from rsnas.imagery.raster import RGB
from rsnas.imagery.scene import Patch

# Shape (height, width, 3).
RgbImage = NDArray[np.uint8]
Rgb = tuple[int, int, int]

_NODATA_GRAY = 40
_OUTLINE_COLOR = (255, 255, 0)
_LABEL_OPACITY = 0.35
_HATCH_PERIOD = 8
_HATCH_WIDTH = 3
_SUBPIXEL_BITS = 4
_EPSILON = 1e-9
_SQUARE = np.ones((3, 3), np.uint8)
# The casing of an outline keeps this fraction of the image's brightness.
_CASING_BRIGHTNESS = 0.25
# A larger image is shown reduced, where a line of one pixel would blend with its casing.
_MAX_THIN_LINE_SIDE = 1280
_MIN_LEGEND_FONT_PIXELS = 14
# A legend's text is this fraction of the image's width, so it can be read when the image is fitted.
_LEGEND_FONT_FRACTION = 1 / 60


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
    is_tinted = (colors.max(axis=1) > 0)[labels]
    overlay = image.copy()
    tint = colors[labels[is_tinted]] * _LABEL_OPACITY
    overlay[is_tinted] = image[is_tinted] * (1 - _LABEL_OPACITY) + tint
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
    color: Rgb,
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


class Outlines:
    """Outlines that stand out on any roof, because each bright line has a dark casing.

    They gather in a layer of their own, so polygons can be added before the imagery under them is
    drawn, and no casing covers a neighbour's line.

    Args:
        shape: The height and width of the image.
        scale: The image's pixels for each unit of the polygons' coordinates.
    """

    def __init__(self, shape: tuple[int, int], scale: float = 1) -> None:
        self._lines = np.zeros((*shape, 3), np.uint8)
        self._scale = scale

    def add(self, polygons: NDArray[Any], color: Rgb) -> None:
        """Outline polygons in any colour but black, over those that were added before."""
        draw_polygons(self._lines, polygons, self._scale, color)

    def add_mask(self, mask: NDArray[np.bool_], color: Rgb) -> None:
        """Outline the true pixels of a mask that has the image's shape."""
        self._lines[mask & (cv2.erode(mask.view(np.uint8), _SQUARE) == 0)] = color

    def over(self, image: RgbImage) -> RgbImage:
        """Return a copy of an image with the outlines on it."""
        lines = self._lines
        if max(lines.shape) > _MAX_THIN_LINE_SIDE:
            lines = np.asarray(cv2.dilate(lines, _SQUARE[1:, 1:]), np.uint8)
        is_line = lines.any(axis=2)
        is_casing = cv2.dilate(np.asarray(is_line, np.uint8), _SQUARE) > 0
        result = image.copy()
        result[is_casing] = image[is_casing] * _CASING_BRIGHTNESS
        result[is_line] = lines[is_line]
        return result


def add_legend(image: RgbImage, entries: Mapping[str, Rgb]) -> RgbImage:
    """Return an image with a strip below it, which names each colour in as many rows as it takes.

    The font has only Latin characters.
    """
    width = image.shape[1]
    size = max(round(width * _LEGEND_FONT_FRACTION), _MIN_LEGEND_FONT_PIXELS)
    font = ImageFont.load_default(size)
    margin = size // 2
    corners: list[tuple[int, int]] = []
    left, top = margin, margin
    for text in entries:
        entry_width = size + margin + round(font.getlength(text))
        if corners and left + entry_width > width:
            left, top = margin, top + size + margin
        corners.append((left, top))
        left += entry_width + size + margin
    strip = Image.new("RGB", (width, top + size + margin), "white")
    draw = ImageDraw.Draw(strip)
    for (left, top), (text, color) in zip(corners, entries.items(), strict=True):
        draw.rectangle((left, top, left + size, top + size), fill=color, outline="black")
        draw.text((left + size + margin, top + margin), text, "black", font=font, anchor="lm")
    return np.vstack([image, np.asarray(strip)])


def _to_fixed_point(ring: shapely.LinearRing, scale: float) -> NDArray[np.int32]:
    # In OpenCV, integer coordinates are the centres of pixels and not their corners.
    points = shapely.get_coordinates(ring) * scale - 0.5
    return np.rint(points * 2**_SUBPIXEL_BITS).astype(np.int32)
