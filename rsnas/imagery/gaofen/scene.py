"""A package's MSS and PAN images as one aligned, sharpened Scene."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import cv2
import numpy as np

from rsnas.errors import RsnasError
from rsnas.imagery.gaofen.fusion import FUSION_REACH, Fusion, Pixels, fit_fusion, split_bands
from rsnas.imagery.gaofen.matching import MAX_SHIFT, find_matches, shift_field
from rsnas.imagery.gaofen.notes import note_fallback
from rsnas.imagery.gaofen.pairing import (
    Field,
    ShiftedModel,
    blur_reach,
    blurred,
    pixel_ratio,
    positions_in_pan,
    shifted,
)
from rsnas.imagery.grid import Window
from rsnas.imagery.ortho.chips import CUBIC_REACH, extent, read_chip, remap
from rsnas.imagery.ortho.projection import Projection
from rsnas.imagery.ortho.scene import OrthoScene, RawImage, Rendering
from rsnas.imagery.ortho.terrain import Terrain

SENSOR_BITS = 10

_MSS_REACH = CUBIC_REACH + 1 + FUSION_REACH


class Pair(NamedTuple):
    """Two images, with the MSS model corrected to agree with PAN."""

    mss: RawImage
    pan: RawImage
    in_pan: Field
    ratio: float  # PAN pixels to an MSS pixel, along a side
    fusion: Fusion
    notes: dict[str, Any]


def align(mss: RawImage, pan: RawImage, terrain: Terrain) -> Pair:
    in_pan = positions_in_pan(mss, pan, terrain)
    image = mss.pixels.grid.window
    overlap = extent(in_pan.values.astype(np.float32)).clipped(pan.pixels.grid.window)
    if not (overlap.width and overlap.height):
        raise RsnasError(
            f"{pan.pixels.path}: shows other ground than {mss.pixels.path.name}; "
            "check that each RPB belongs to its TIFF"
        )
    ratio = pixel_ratio(in_pan)
    matches = find_matches(mss.pixels, pan.pixels, in_pan, ratio)
    notes: dict[str, Any] = {"matched_patches": len(matches), "shift_pan_px": None}
    if matches:
        shift = shift_field(matches, image)
        mss, in_pan = mss._replace(model=ShiftedModel(mss.model, shift)), shifted(in_pan, shift)
        shifts = np.array([match.shift for match in matches]) * ratio
        notes["shift_pan_px"] = np.median(shifts, axis=0).round(2).tolist()
        notes["largest_shift_pan_px"] = round(float(np.linalg.norm(shifts, axis=1).max()), 2)
    else:
        reason = f"MSS and PAN share no texture within {MAX_SHIFT} MSS pixels"
        note_fallback(notes, f"{reason}: kept the RPC alignment")
    return Pair(mss, pan, in_pan, ratio, fit_fusion(matches, mss.pixels, pan.pixels), notes)


class SharpenedScene(OrthoScene):
    """The MSS bands at the PAN resolution."""

    def __init__(self, pair: Pair, projection: Projection, resources: ExitStack) -> None:
        super().__init__(pair.mss, projection, SENSOR_BITS, resources)
        self._pair = pair
        self.strip_bytes += pair.pan.pixels.strip_bytes

    def render(self, window: Window) -> Rendering | None:
        pair = self._pair
        in_mss, in_pan = self._projection.locate(window, [pair.mss.model, pair.pan.model])
        mss = read_chip(pair.mss.pixels, extent(in_mss), _MSS_REACH)
        if not mss.valid.any():
            return None
        sigma = pair.fusion.blur * pair.ratio
        mss_in_pan = pair.in_pan.over(mss.window)
        reach = blur_reach(sigma) + round((_MSS_REACH + 1) * pair.ratio)
        pan = read_chip(pair.pan.pixels, extent(in_pan), reach)
        if not pan.valid.any():
            return None

        soft = blurred(pan, sigma).sample(mss_in_pan, cv2.INTER_LINEAR)
        # Cubic doubling and then a linear warp is as good as a cubic warp, at a third of the cost.
        layers = [
            cv2.resize(layer, None, None, 2, 2, cv2.INTER_CUBIC)
            for layer in split_bands(mss.pixels, soft, pair.fusion)
        ]

        def resample(rows: slice) -> Pixels:
            doubled = 2 * mss.local(in_mss[rows]) + 0.5
            pixels, gain = (remap(layer, doubled, cv2.INTER_LINEAR) for layer in layers)
            sharp = cv2.merge([pan.sample(in_pan[rows])] * len(self.bands))
            cv2.accumulateProduct(gain, sharp, pixels)
            return pixels

        return Rendering(resample, mss.valid_at(in_mss) & pan.valid_at(in_pan), mss.pixels.max())
