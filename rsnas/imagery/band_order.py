"""Tell the order of red, green, blue and near infrared (NIR) in four bands from their pixels.

NIR is the band that correlates least with its neighbour. Green lies between the other two, so it
remains to tell red from blue. That rests on how the ground usually looks, so it may stay open.
`benchmarks/band_order.py` measures how often it is right.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

RGBN = ("red", "green", "blue", "nir")
BGRN = ("blue", "green", "red", "nir")
NRGB = ("nir", "red", "green", "blue")

_MAX_PIXELS = 2**16
_MIN_PIXELS = 256
_EPSILON = 1e-9
# The distance between two bands is 1 minus their correlation. Adjacent visible bands are seldom
# further apart than this. NIR is several times as far from its neighbour, and beyond this limit
# wherever there are plants or water.
_MAX_VISIBLE_DISTANCE = 0.25
_MIN_FIRST_DISTANCE_RATIO = 2
_MIN_LAST_DISTANCE_RATIO = 1.5
_MIN_RED_NIR_DISTANCE = 0.15
# The log odds that settle whether red or blue comes first, and those that confirm aerial RGB.
_MIN_LOG_ODDS = 2
_MIN_AERIAL_LOG_ODDS = 0.25
# In metres. Between these, aerial and satellite imagery are both common.
_USUAL_AERIAL_PIXEL_SIZE = 0.65
_MAX_AERIAL_PIXEL_SIZE = 1.2
# A percentile stretch clips at least this fraction of each band, at either end.
_MIN_CLIPPED_FRACTION = 0.005
# Cloud is above this fraction of the range in every band.
_MIN_CLOUD_BRIGHTNESS = 0.85
# The limits of `_is_varied`.
_SKEWNESS_RANGE = (-0.6, 3)
_MIN_RED_BLUE_SPREAD = 0.12
_MAX_COLOR_CAST = 2.3
_MAX_BLACK_FRACTION = 0.03


def infer_band_order(
    sample: NDArray[Any], pixel_size: float | None = None
) -> tuple[str, ...] | None:
    """Return `RGBN`, `BGRN` or `NRGB`; None if the pixels do not settle it.

    Args:
        sample: Valid pixels in the shape (4, pixels), row by row.
        pixel_size: In metres; None if it is unknown.
    """
    pixels = sample[:, :: 1 + sample.shape[1] // _MAX_PIXELS].astype(np.float64)
    if pixels.shape[1] < _MIN_PIXELS:
        return None
    low, high = pixels.min(axis=1, keepdims=True), pixels.max(axis=1, keepdims=True)
    # Stretching each band on its own erases what tells red from blue.
    is_stretched = np.mean([pixels == low, pixels == high], axis=2).min() >= _MIN_CLIPPED_FRACTION
    # Fill and cloud would make all bands correlate.
    is_black = (pixels == low).all(axis=0)
    is_white = (pixels >= low + _MIN_CLOUD_BRIGHTNESS * (high - low)).all(axis=0)
    pixels = pixels.compress(~(is_black | is_white), axis=1)
    if pixels.shape[1] < _MIN_PIXELS:
        return None
    if not np.ptp(pixels[:3], axis=1).all():
        # No sensor gives a constant band. The image is drawn, and its tags are all there is.
        return RGBN

    standardized = _standardize(pixels)
    distances = 1 - standardized @ standardized.T / pixels.shape[1]
    first, middle, last = np.diagonal(distances, offset=1)
    if middle > _MAX_VISIBLE_DISTANCE:
        return None
    if first > max(_MAX_VISIBLE_DISTANCE, _MIN_FIRST_DISTANCE_RATIO * max(middle, last)):
        # No common product has NIR, blue, green, red, so only strong evidence counts against NRGB.
        return NRGB if is_stretched or _red_first_log_odds(pixels[1:]) > -_MIN_LOG_ODDS else None
    if is_stretched or last < _MIN_LAST_DISTANCE_RATIO * max(first, middle):
        return None

    # On bare ground NIR is much like red, so a last band that is near the third may be either NIR
    # after red, or blue after green.
    visible = pixels[:3]
    log_odds = _red_first_log_odds(visible)
    if log_odds < -_MIN_LOG_ODDS:
        return BGRN if last > _MIN_RED_NIR_DISTANCE and _is_varied(visible) else None
    is_bare = last <= _MAX_VISIBLE_DISTANCE
    if is_bare and last <= distances[3, :2].min():
        return None
    return RGBN if log_odds > _log_odds_for_rgb(visible, pixel_size, is_bare=is_bare) else None


def _log_odds_for_rgb(
    visible: NDArray[np.float64], pixel_size: float | None, *, is_bare: bool
) -> float:
    """Return the log odds that it takes to confirm the tags.

    Aerial imagery is nearly always RGB, and satellite imagery seldom, so fine pixels need less.
    """
    if pixel_size and pixel_size < _USUAL_AERIAL_PIXEL_SIZE:
        return _MIN_AERIAL_LOG_ODDS
    if not _is_varied(visible):
        return np.inf
    if is_bare or (pixel_size and pixel_size > _MAX_AERIAL_PIXEL_SIZE):
        return _MIN_LOG_ODDS
    return 2 * _MIN_AERIAL_LOG_ODDS


def _is_varied(visible: NDArray[np.float64]) -> bool:
    """Return whether bands of shape (3, pixels) show enough kinds of ground to tell red from blue.

    Over sand, snow, water or forest alone, the colour balance decides, and bluish sand in RGB is
    just like yellow sand in BGR.
    """
    brightness = visible.mean(axis=0)
    tones = _standardize(brightness)
    first, _, last = _standardize(visible)
    least, most = _SKEWNESS_RANGE
    has_even_tones = least <= np.mean(tones**2 * tones) <= most
    has_hues = np.std(first - last) >= _MIN_RED_BLUE_SPREAD
    has_cast = abs(np.mean(visible[0] - visible[2])) > _MAX_COLOR_CAST * brightness.std()
    is_clipped = np.mean(visible.min(axis=0) <= 0) > _MAX_BLACK_FRACTION
    return bool(has_even_tones and has_hues and not has_cast and not is_clipped)


def _red_first_log_odds(visible: NDArray[np.float64]) -> float:
    """Return the log odds that bands of shape (3, pixels) are RGB rather than BGR.

    It is a logistic regression on three cues, each of which changes sign with the order. The
    weights are rounded from a fit to about 500 aerial, drone and satellite tiles.
    """
    red, _, blue = visible
    # Haze takes contrast from blue, and the ground varies most in red.
    red_detail, _, blue_detail = np.abs(np.diff(visible)).sum(axis=1) + _EPSILON
    contrast = np.log(red_detail / blue_detail)
    # Soil, plants and most roofs reflect more red than blue.
    warmth = np.sign(red - blue).mean()
    # Shadows are blue and highlights are white, so the midtones are the reddest.
    standardized = _standardize(visible)
    brightness = _standardize(standardized.sum(axis=0))
    redness = _standardize(standardized[0] - standardized[2])
    midtone_warmth = -(redness * brightness**2).mean()
    return float(35 * contrast.clip(-0.2, 0.2) + warmth / 2 + 4 * midtone_warmth.clip(-0.35, 0.35))


def _standardize(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Scale the last axis to mean 0 and standard deviation 1. Constant values become 0."""
    deviation = values.std(axis=-1, keepdims=True)
    centered = values - values.mean(axis=-1, keepdims=True)
    return np.divide(centered, deviation, out=np.zeros_like(values), where=deviation > 0)
