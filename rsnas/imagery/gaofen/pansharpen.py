"""Pan-sharpening: give each band the detail that PAN has and MSS lacks.

The detail is PAN less a copy of it that has been blurred, sampled and enlarged just as MSS has, so
the bands keep their colours at their own resolution. Detail is taken for light and shade, which
leave the hue alone, except as far as the finest MSS detail nearby shows that hue follows it.

A package's MSS and PAN images as one aligned, sharpened Scene.
"""

from contextlib import ExitStack
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from rsnas.errors import RsnasError
from rsnas.imagery.gaofen.coregister import (
    BLURS,
    MAX_SHIFT,
    USUAL_BLUR,
    Field,
    Match,
    ShiftedModel,
    blur_reach,
    blurred,
    find_matches,
    pixel_ratio,
    positions_in_pan,
    shift_field,
    shifted,
    texture,
)
from rsnas.imagery.grid import Window
from rsnas.imagery.ortho.scene import OrthoScene, RawImage, Rendering
from rsnas.imagery.ortho.terrain import Terrain
from rsnas.imagery.ortho.warp import CUBIC_REACH, Projection, extent, read_chip, remap
from rsnas.imagery.scene import Scene
from rsnas.records import Notes

Pixels = NDArray[Any]  # float32: rows, columns, bands

# Gaussian filters on the MSS grid, as (radius, sigma).
_FINEST = (2, 0.7)
_NEARBY = (4, 2.0)
FUSION_REACH = _FINEST[0] + _NEARBY[0]

# At the usual blur, the finest MSS detail is strengthened by this share to undo part of the blur.
_RESTORED = 0.8
_MAX_GAIN = 4.0
# Detail with less than this share of the scene's usual variance is too faint to fit a gain to.
_FAINT = 0.1
_NOISE_VARIANCE = 0.2
# Bands whose second principal component is this much weaker than their first are all the same.
_ALIKE = 1e-3


class Fusion(NamedTuple):
    """What is fitted once for a scene."""

    weights: NDArray[np.float64]  # of the bands, in the intensity that imitates PAN
    blur: float  # how much more blurred MSS is than PAN: a Gaussian's sigma, in MSS pixels
    contrast: float  # the usual variance of the finest detail of PAN on the MSS grid
    fallback: str | None = None  # why the weights are not fitted


def fit_fusion(matches: list[Match], mss_image: Scene, pan_image: Scene) -> Fusion:
    if not matches:
        return Fusion(_equal_weights(mss_image, pan_image), USUAL_BLUR, 0.0, "no texture to fit to")
    bands = len(mss_image.bands)
    mss = np.concatenate([texture(match.mss).reshape(-1, bands) for match in matches])
    pan = np.concatenate([texture(match.pan).reshape(-1, len(BLURS)) for match in matches])
    # The same least squares, on a few rows in place of every pixel.
    reduced: Any = np.linalg.qr(np.hstack([mss, pan]).astype(np.float64), mode="r")
    bands_part, pan_part = reduced[:, :bands], reduced[:, bands:]
    weights, misfits = zip(*(nnls(bands_part, view) for view in pan_part.T), strict=True)
    best = int(np.argmin(misfits / np.linalg.norm(pan_part, axis=0)))
    contrast = float(np.median([_finest(match.pan)[..., best].var() for match in matches]))
    first, second, *_ = np.linalg.svd(bands_part, compute_uv=False)
    if second < _ALIKE * first:
        equal = _equal_weights(mss_image, pan_image)
        return Fusion(equal, BLURS[best], contrast, "the bands are identical")
    return Fusion(weights[best], BLURS[best], contrast)


def _equal_weights(mss: Scene, pan: Scene) -> NDArray[np.float64]:
    """Scaled so that the intensity is as bright as PAN."""
    mss_mean, pan_mean = (np.append(image.sample(), 1).mean() for image in (mss, pan))
    return np.full(len(mss.bands), pan_mean / mss_mean / len(mss.bands))


def split_bands(mss: Pixels, pan: Pixels, fusion: Fusion) -> tuple[Pixels, Pixels]:
    """Colour and gain on the MSS grid, such that a sharp band is colour + gain * sharp PAN.

    `pan` is PAN as MSS would see it, on the same grid.
    """
    mss_detail, pan_detail = _finest(mss), _finest(pan)
    # From smoothed bands, so that one black pixel cannot make a wild ratio.
    soft = mss - mss_detail
    intensity = cv2.transform(soft, fusion.weights[None])[..., None]
    variance = _smooth(pan_detail**2, _NEARBY)
    # Repeated, because NumPy broadcasts slowly along a short last axis.
    pan, pan_detail, variance, intensity = (
        cv2.merge([plane] * mss.shape[2])
        for plane in (pan, pan_detail, variance, np.maximum(intensity, 1))
    )

    shading = soft / intensity
    hue_detail = mss_detail - shading * pan_detail
    covariance = _smooth(hue_detail * pan_detail, _NEARBY)
    slope = covariance / (variance + (_FAINT * fusion.contrast + _NOISE_VARIANCE))
    explained = covariance**2 / (_smooth(hue_detail**2, _NEARBY) * variance + 1e-3)
    gain = np.clip(shading + explained * slope, -_MAX_GAIN, _MAX_GAIN)
    restored = min(_RESTORED * (fusion.blur / USUAL_BLUR) ** 2, 1.0)
    return mss - gain * pan + restored * (mss_detail - gain * pan_detail), gain


def _finest(pixels: Pixels) -> Pixels:
    return pixels - _smooth(pixels, _FINEST)


def _smooth(pixels: Pixels, gaussian: tuple[int, float]) -> Pixels:
    radius, sigma = gaussian
    return cv2.GaussianBlur(pixels, (2 * radius + 1,) * 2, sigma).reshape(pixels.shape)


SENSOR_BITS = 10

_MSS_REACH = CUBIC_REACH + 1 + FUSION_REACH


class Pair(NamedTuple):
    """Two images, with the MSS model corrected to agree with PAN."""

    mss: RawImage
    pan: RawImage
    in_pan: Field
    ratio: float  # PAN pixels to an MSS pixel, along a side
    fusion: Fusion
    notes: Notes


def align(mss: RawImage, pan: RawImage, terrain: Terrain) -> Pair:
    in_pan = positions_in_pan(mss, pan, terrain)
    image = mss.pixels.grid.window
    overlap = extent(in_pan.values.astype(np.float32)).intersection(pan.pixels.grid.window)
    if not (overlap.width and overlap.height):
        raise RsnasError(
            f"{pan.pixels.path}: shows other ground than {mss.pixels.path.name}; "
            "check that each RPB belongs to its TIFF"
        )
    ratio = pixel_ratio(in_pan)
    matches = find_matches(mss.pixels, pan.pixels, in_pan, ratio)
    notes = Notes({"matched_patches": len(matches), "shift_pan_px": None})
    if matches:
        shift = shift_field(matches, image)
        mss, in_pan = mss._replace(model=ShiftedModel(mss.model, shift)), shifted(in_pan, shift)
        shifts = np.array([match.shift for match in matches]) * ratio
        notes.facts["shift_pan_px"] = np.median(shifts, axis=0).round(2).tolist()
        notes.facts["largest_shift_pan_px"] = round(float(np.linalg.norm(shifts, axis=1).max()), 2)
    else:
        reason = f"MSS and PAN share no texture within {MAX_SHIFT} MSS pixels"
        notes.fall_back(f"{reason}: kept the RPC alignment")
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
