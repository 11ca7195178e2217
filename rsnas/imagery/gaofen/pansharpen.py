"""Pansharpening by detail injection: give each MSS band the detail that only PAN has.

    sharp band = MSS band + gain * (PAN - low-pass PAN)

Low-pass PAN is blurred, sampled and enlarged just as MSS is, so the bands keep their colours at
their own resolution. The gain starts as the band's ratio to the intensity, which treats detail as
light and shade and leaves the hue alone. A local regression adds to it as far as the finest MSS
detail nearby shows that the hue follows PAN.
"""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from rsnas.imagery.gaofen.coregister import ImagePair
from rsnas.imagery.gaofen.matching import BLUR_CANDIDATES, DEFAULT_BLUR, Match, high_pass
from rsnas.imagery.grid import Window
from rsnas.imagery.ortho.resample import (
    CUBIC_RADIUS,
    blur_radius,
    gaussian_blur,
    read_chip,
    remap,
)
from rsnas.imagery.ortho.scene import BlockResampler, OrthoScene
from rsnas.imagery.ortho.warp import Warp

# float32 (rows, columns, bands).
Pixels = NDArray[Any]

# The Gaussian that separates the finest detail on the MSS grid, in MSS pixels.
_DETAIL_RADIUS = 2
_DETAIL_SIGMA = 0.7
# The Gaussian window of the local regression, in MSS pixels.
_LOCAL_RADIUS = 4
_LOCAL_SIGMA = 2.0
# The MSS pixels that cubic upsampling, the linear warp and those two filters need around a block.
_MSS_MARGIN = CUBIC_RADIUS + 1 + _DETAIL_RADIUS + _LOCAL_RADIUS

# At the default blur, the finest MSS detail is boosted by this fraction to undo part of the blur.
_DEBLUR_STRENGTH = 0.8
_MAX_GAIN = 4.0
# The regression is damped by this fraction of the scene's usual detail variance, plus the variance
# of the noise in DN squared, because fainter detail cannot determine a gain.
_RIDGE_FRACTION = 0.1
_NOISE_VARIANCE = 0.2
# This keeps the R squared of a flat area finite.
_EPSILON = 1e-3
# The bands count as identical if their second singular value is below this fraction of the first.
_RANK_TOLERANCE = 1e-3

_log = logging.getLogger(__name__)


class PansharpenParams(NamedTuple):
    """The parameters that are fitted once for a scene.

    Attributes:
        weights: The weight of each MSS band in the intensity that imitates PAN.
        blur: How much more blurred MSS is than PAN, as a Gaussian's sigma in MSS pixels.
        detail_variance: The usual variance of the finest detail of PAN on the MSS grid.
        fallback: Why the weights are equal and not fitted, if they are.
    """

    weights: NDArray[np.float64]
    blur: float
    detail_variance: float
    fallback: str | None = None


class PansharpenedScene(OrthoScene):
    """The MSS bands at the resolution of PAN, orthorectified.

    Args:
        pair: The co-registered images.
        params: The result of `fit_pansharpening`.
        warp: The map grid, and its mapping into the images.
        bits: The bit depth of the sensor.
        resources: What to close when the scene is closed.
    """

    def __init__(
        self,
        pair: ImagePair,
        params: PansharpenParams,
        warp: Warp,
        *,
        bits: int,
        resources: ExitStack,
    ) -> None:
        super().__init__(pair.mss, warp, bits=bits, resources=resources)
        self.strip_bytes += pair.pan.scene.strip_bytes
        self._pair = pair
        self._params = params

    def load_block(self, block: Window) -> BlockResampler | None:
        """Read both images for a block of the map grid; None if either has no valid pixel."""
        pair = self._pair
        in_mss, in_pan = self._warp.locate(block, [pair.mss.model, pair.pan.model])
        mss = read_chip(pair.mss.scene, in_mss.bounds(), _MSS_MARGIN)
        if not mss.valid.any():
            return None
        sigma = self._params.blur * pair.ratio
        pan_margin = blur_radius(sigma) + round((_MSS_MARGIN + 1) * pair.ratio)
        pan = read_chip(pair.pan.scene, in_pan.bounds(), pan_margin)
        if not pan.valid.any():
            return None

        low_pass_pan = pan.blurred(sigma).sample(pair.mss_to_pan.over(mss.window), cv2.INTER_LINEAR)
        # Cubic doubling and then a linear warp is as good as a cubic warp, at a third of the cost.
        offset, gain = (
            cv2.resize(layer, None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC)
            for layer in _injection_model(mss.pixels, low_pass_pan, self._params)
        )

        in_doubled = in_mss.in_chip(mss, scale=2)
        in_pan_chip = in_pan.in_chip(pan)

        def resample(rows: slice) -> Pixels:
            positions = in_doubled.at(rows)
            pixels = remap(offset, positions, cv2.INTER_LINEAR)
            warped_gain = remap(gain, positions, cv2.INTER_LINEAR)
            sharp_pan = remap(pan.pixels, in_pan_chip.at(rows), cv2.INTER_CUBIC)
            cv2.accumulateProduct(warped_gain, _repeat_band(sharp_pan, len(self.bands)), pixels)
            return pixels

        valid = in_mss.valid_in(mss) & in_pan.valid_in(pan)
        return BlockResampler(resample, valid, raw_max=mss.pixels.max())


def fit_pansharpening(pair: ImagePair, matches: Sequence[Match]) -> PansharpenParams:
    """Fit the band weights and the blur of MSS to the patches that co-registration matched.

    For each candidate blur, non-negative least squares fits the weights to PAN's detail. The blur
    with the smallest relative residual is chosen.
    """
    if not matches:
        return PansharpenParams(
            _equal_weights(pair), DEFAULT_BLUR, detail_variance=0.0, fallback="no texture to fit to"
        )
    band_count = len(pair.mss.scene.bands)
    mss = np.concatenate([high_pass(match.mss).reshape(-1, band_count) for match in matches])
    pan = np.concatenate(
        [high_pass(match.pan).reshape(-1, len(BLUR_CANDIDATES)) for match in matches]
    )
    # The R of a QR decomposition poses the same least squares in a few rows, not one per pixel.
    reduced: Any = np.linalg.qr(np.hstack([mss, pan]).astype(np.float64), mode="r")
    reduced_mss, reduced_pan = reduced[:, :band_count], reduced[:, band_count:]
    fits = [nnls(reduced_mss, target) for target in reduced_pan.T]
    weights, residuals = zip(*fits, strict=True)
    best = int(np.argmin(residuals / np.linalg.norm(reduced_pan, axis=0)))
    variances = [_finest_detail(match.pan)[..., best].var() for match in matches]
    params = PansharpenParams(weights[best], BLUR_CANDIDATES[best], float(np.median(variances)))

    first, second, *_ = np.linalg.svd(reduced_mss, compute_uv=False)
    if second < _RANK_TOLERANCE * first:
        return params._replace(weights=_equal_weights(pair), fallback="the bands are identical")
    _log.info("pansharpening: weights %s, blur %g MSS px", params.weights.round(3), params.blur)
    return params


def _equal_weights(pair: ImagePair) -> NDArray[np.float64]:
    """Return equal weights with which the intensity is as bright as PAN."""
    # The extra value keeps the mean of an empty or black image above zero.
    mss_mean = np.append(pair.mss.scene.sample(), 1).mean()
    pan_mean = np.append(pair.pan.scene.sample(), 1).mean()
    band_count = len(pair.mss.scene.bands)
    return np.full(band_count, pan_mean / mss_mean / band_count)


def _injection_model(mss: Pixels, pan: Pixels, params: PansharpenParams) -> tuple[Pixels, Pixels]:
    """Compute an offset and a gain such that a sharp band is `offset + gain * sharp PAN`.

    Args:
        mss: The MSS bands.
        pan: Low-pass PAN on the same grid, with one band.
        params: The scene's parameters.

    Returns:
        The offset and the gain, each shaped like `mss`.
    """
    band_count = mss.shape[2]
    mss_detail = _finest_detail(mss)
    pan_detail = _finest_detail(pan)
    pan_variance = _repeat_band(_local_mean(pan_detail**2), band_count)
    pan_detail = _repeat_band(pan_detail, band_count)
    pan = _repeat_band(pan, band_count)

    # The ratio is that of smoothed bands, so that one black pixel cannot make it extreme.
    smooth_mss = mss - mss_detail
    intensity = cv2.transform(smooth_mss, params.weights[None])[..., None]
    ratio_gain = smooth_mss / _repeat_band(np.maximum(intensity, 1), band_count)

    # The detail that light and shade do not explain is regressed on that of PAN.
    hue_detail = mss_detail - ratio_gain * pan_detail
    covariance = _local_mean(hue_detail * pan_detail)
    ridge = _RIDGE_FRACTION * params.detail_variance + _NOISE_VARIANCE
    slope = covariance / (pan_variance + ridge)
    r_squared = covariance**2 / (_local_mean(hue_detail**2) * pan_variance + _EPSILON)
    gain = np.clip(ratio_gain + r_squared * slope, -_MAX_GAIN, _MAX_GAIN)

    deblur = min(_DEBLUR_STRENGTH * (params.blur / DEFAULT_BLUR) ** 2, 1.0)
    offset = mss - gain * pan + deblur * (mss_detail - gain * pan_detail)
    return offset, gain


def _finest_detail(pixels: Pixels) -> Pixels:
    return pixels - gaussian_blur(pixels, _DETAIL_RADIUS, _DETAIL_SIGMA)


def _local_mean(pixels: Pixels) -> Pixels:
    return gaussian_blur(pixels, _LOCAL_RADIUS, _LOCAL_SIGMA)


def _repeat_band(band: Pixels, count: int) -> Pixels:
    """Repeat one band, because NumPy broadcasts slowly along a short last axis."""
    return cv2.merge([band] * count)
