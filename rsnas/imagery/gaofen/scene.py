"""A package's MSS and PAN images as one aligned, sharpened Scene."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import cv2
import numpy as np

from rsnas.errors import RsnasError
from rsnas.imagery.gaofen.fusion import FUSION_REACH, Fusion, fit_fusion, split_bands
from rsnas.imagery.gaofen.matching import find_matches, shift_field
from rsnas.imagery.gaofen.pairing import (
    Field,
    ShiftedModel,
    blur_reach,
    blurred,
    positions_in_pan,
    shifted,
)
from rsnas.imagery.grid import Window
from rsnas.imagery.ortho.chips import CUBIC_REACH, extent, read_chip, remap
from rsnas.imagery.ortho.projection import Projection
from rsnas.imagery.ortho.scene import OrthoScene, RawImage, Rendering
from rsnas.imagery.ortho.terrain import Terrain

SENSOR_BITS = 10


class Pair(NamedTuple):
    """Two images, with the MSS model corrected to agree with PAN."""

    mss: RawImage
    pan: RawImage
    in_pan: Field
    ratio: float  # PAN pixels to an MSS pixel, along a side
    fusion: Fusion
    notes: dict[str, Any]


def align(mss: RawImage, pan: RawImage, terrain: Terrain, ratio: float) -> Pair:
    in_pan = positions_in_pan(mss, pan, terrain)
    image = mss.pixels.grid.window
    overlap = extent(in_pan.values.astype(np.float32)).clipped(pan.pixels.grid.window)
    if not (overlap.width and overlap.height):
        raise RsnasError(
            f"{pan.pixels.path}: shows other ground than {mss.pixels.path.name}; "
            "check that each RPB belongs to its TIFF"
        )
    matches = find_matches(mss.pixels, pan.pixels, in_pan, ratio)
    notes: dict[str, Any] = {"matched_patches": len(matches), "shift_pan_px": None}
    if matches:
        shift = shift_field(matches, image)
        mss, in_pan = mss._replace(model=ShiftedModel(mss.model, shift)), shifted(in_pan, shift)
        shifts = np.array([match.shift for match in matches]) * ratio
        notes["shift_pan_px"] = np.median(shifts, axis=0).round(2).tolist()
        notes["largest_shift_pan_px"] = round(float(np.linalg.norm(shifts, axis=1).max()), 2)
    else:
        notes["fallbacks"] = ["no texture that MSS and PAN share: kept the RPC alignment"]
    return Pair(mss, pan, in_pan, ratio, fit_fusion(matches, len(mss.pixels.bands)), notes)


class SharpenedScene(OrthoScene):
    """The MSS bands at the PAN resolution. Each image is resampled once."""

    def __init__(self, pair: Pair, projection: Projection, resources: ExitStack) -> None:
        super().__init__(pair.mss, projection, SENSOR_BITS, resources)
        self._pair = pair

    def render(self, window: Window) -> Rendering | None:
        pair = self._pair
        in_mss, in_pan = self._projection.locate(window, [pair.mss.model, pair.pan.model])
        mss = read_chip(pair.mss.pixels, extent(in_mss), CUBIC_REACH + FUSION_REACH)
        if not mss.valid.any():
            return None
        sigma = pair.fusion.blur * pair.ratio
        mss_in_pan = pair.in_pan.over(mss.window)
        reach = blur_reach(sigma) + round((CUBIC_REACH + FUSION_REACH + 1) * pair.ratio)
        pan = read_chip(pair.pan.pixels, extent(in_pan), reach)
        if not pan.valid.any():
            return None

        soft = blurred(pan, sigma).sample(mss_in_pan, cv2.INTER_LINEAR)
        colour, gain = split_bands(mss.pixels, soft, pair.fusion)
        local = mss.local(in_mss)
        pixels = remap(colour, local, cv2.INTER_CUBIC)
        sharp = cv2.merge([pan.sample(in_pan)] * pixels.shape[2])
        cv2.accumulateProduct(remap(gain, local, cv2.INTER_CUBIC), sharp, pixels)
        valid = mss.valid_at(in_mss) & pan.valid_at(in_pan)
        return Rendering(pixels, valid, mss.pixels.max())
