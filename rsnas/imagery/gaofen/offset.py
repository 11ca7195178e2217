"""Recover from RPCs that put MSS further from PAN than the search for tie points reaches.

A few large patches are correlated over a much wider area. Lengths are in MSS pixels.
"""

from collections.abc import Iterator
from itertools import product

import cv2
import numpy as np

from rsnas.errors import RsnasError
from rsnas.imagery.gaofen.coregister import ImagePair, ShiftedModel, VectorField, coregister
from rsnas.imagery.gaofen.matching import DEFAULT_BLUR, Match, high_pass
from rsnas.imagery.grid import Window
from rsnas.imagery.ortho.resample import blur_radius, bounding_window, read_chip
from rsnas.imagery.ortho.scene import RawImage
from rsnas.imagery.ortho.sensors import Points
from rsnas.imagery.ortho.terrain import Terrain
from rsnas.imagery.tie_points import correlate

_MAX_OFFSET = 60
_PATCH_SIZE = 64
_MIN_CORRELATION = 0.5
# The patches' centres, as fractions of the image's sides.
_POSITIONS = (0.2, 0.4, 0.6, 0.8)
# Land has detail of this fraction of its brightness. Sea and cloud have less.
_MIN_LAND_TEXTURE = 0.04


def coregister_from_afar(
    pair: ImagePair, terrain: Terrain, *, must_align: bool
) -> tuple[ImagePair, list[Match]]:
    """Do `coregister` again for a pair without tie points, from the offset of a wider search.

    Raises:
        RsnasError: If the images `must_align`, and MSS shows land that PAN does not.
    """
    mss = pair.mss
    patches = list(_patch_offsets(pair))
    offsets = [offset for offset, correlation in patches if correlation >= _MIN_CORRELATION]
    if not offsets:
        if must_align and 2 * len(patches) > len(_POSITIONS) ** 2:
            raise RsnasError(
                f"{pair.pan.scene.path}: does not show the ground of {mss.scene.path.name} within "
                f"{_MAX_OFFSET} of its pixels; check that each RPB belongs to its TIFF, or pass "
                "--no-pansharpen"
            )
        return pair, []
    offset = np.median(offsets, axis=0)
    shift = VectorField.tabulate(mss.scene.grid.window, lambda at: np.full(at.shape, offset))
    moved, matches = coregister(
        RawImage(mss.scene, ShiftedModel(mss.model, shift)), pair.pan, terrain
    )
    if not matches:
        return pair, []
    shifts = (offset + [match.shift for match in matches]) * pair.ratio
    moved.notes.add(
        shift_pan_px=np.median(shifts, axis=0).round(2).tolist(),
        largest_shift_pan_px=round(float(np.linalg.norm(shifts, axis=1).max()), 2),
    )
    return moved, matches


def _patch_offsets(pair: ImagePair) -> Iterator[tuple[Points, float]]:
    """Yield the (x, y) shift at which each patch of land is most like PAN, and how like."""
    image = pair.mss.scene.grid.window
    sigma = DEFAULT_BLUR * pair.ratio
    for y, x in product(_POSITIONS, repeat=2):
        center = Window(int(x * image.width), int(y * image.height), 0, 0)
        window = center.pad(_PATCH_SIZE // 2).intersection(image)
        bands, valid = pair.mss.scene.read(window)
        brightness = bands.mean(axis=0, dtype=np.float32)
        detail = high_pass(brightness)
        is_land = valid.all() and detail.std() > _MIN_LAND_TEXTURE * brightness.mean()
        if not is_land or 2 * min(window.shape) < _PATCH_SIZE:
            continue
        positions = pair.mss_to_pan.over(window.pad(_MAX_OFFSET))
        pan = read_chip(pair.pan.scene, bounding_window(positions), blur_radius(sigma))
        search = high_pass(pan.blurred(sigma).sample(positions, cv2.INTER_LINEAR))
        _, correlation, _, peak = cv2.minMaxLoc(correlate(search, detail))
        yield _MAX_OFFSET - np.array(peak, float), correlation
