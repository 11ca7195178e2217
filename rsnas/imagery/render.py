"""Imagery and labels as pictures for people."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray
from PIL import Image

from rsnas.card import IGNORE_INDEX, LabelClass, ValueRange
from rsnas.imagery.raster import RGB
from rsnas.imagery.scene import Patch
from rsnas.utils.atomic import atomic_file

Picture = NDArray[np.uint8]  # rows, columns, red-green-blue

_NODATA_GRAY = 40
_TINT = 0.35
_SUBPIXEL_BITS = 4


def true_color(patch: Patch, bands: Sequence[str | None], values: ValueRange) -> Picture:
    if set(RGB) <= set(bands):
        shown = [bands.index(name) for name in RGB]
    else:
        shown = [0, 1, 2] if len(bands) >= 3 else [0, 0, 0]
    low, high = np.array(values.low)[shown], np.array(values.high)[shown]
    if values.bits == 8:
        low, high = low.min(), high.max()  # one stretch for all, which keeps the colours
    pixels = patch.pixels[shown].transpose(1, 2, 0).astype(np.float32)
    picture = ((pixels - low) * (255 / np.maximum(high - low, 1e-9))).clip(0, 255).astype(np.uint8)
    picture[~patch.valid] = _NODATA_GRAY
    return picture


def draw_labels(
    picture: Picture,
    labels: NDArray[np.uint8],
    classes: Sequence[LabelClass],
    instances: NDArray[Any] | None = None,
) -> Picture:
    """Tint each class, outline each instance, and hatch what is ignored."""
    colors = np.zeros((256, 3))
    colors[: len(classes)] = [label.rgb for label in classes]
    tint = np.where(colors.any(axis=1), _TINT, 0)[labels][..., None]
    drawn = (picture * (1 - tint) + colors[labels] * tint).astype(np.uint8)
    if instances is not None:
        drawn[:-1][instances[:-1] != instances[1:]] = (255, 255, 0)
        drawn[:, :-1][instances[:, :-1] != instances[:, 1:]] = (255, 255, 0)
    drawn[(labels == IGNORE_INDEX) & (np.indices(labels.shape).sum(axis=0) % 8 < 3)] = _NODATA_GRAY
    return drawn


def save_image(image: Image.Image, path: Path) -> None:
    with atomic_file(path) as draft:
        image.save(draft)


def draw_polygons(
    picture: Picture,
    polygons: NDArray[Any],
    scale: float,
    color: tuple[int, int, int],
    filled: bool = False,
) -> None:
    """Draw, in place, polygons whose coordinates times `scale` are the picture's pixels."""
    for polygon in shapely.get_parts(polygons):
        rings = [
            np.rint((shapely.get_coordinates(ring) * scale - 0.5) * 2**_SUBPIXEL_BITS).astype(
                np.int32
            )
            for ring in shapely.get_rings(polygon)
        ]
        if filled:
            cv2.fillPoly(picture, rings, color, shift=_SUBPIXEL_BITS)
        else:
            cv2.polylines(picture, rings, True, color, shift=_SUBPIXEL_BITS)
