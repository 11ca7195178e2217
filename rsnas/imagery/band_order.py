"""Tell the order of red, green, blue and near infrared (NIR) in four bands from their pixels.

NIR is the band that correlates least with its neighbour. Green lies between the other two, so it
remains to tell red from blue. `benchmarks/band_order.py` measures how often that is right.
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
# further apart than this, and NIR is usually several times as far from its neighbour.
_MAX_VISIBLE_DISTANCE = 0.25
_MIN_NIR_DISTANCE_RATIO = 2
# The log odds that red comes before blue. It takes more to overrule the tags than to confirm them.
_MIN_LOG_ODDS = 0.25
_MIN_CONTRARY_LOG_ODDS = 2
# A percentile stretch clips at least this fraction of each band, at either end.
_MIN_CLIPPED_FRACTION = 0.005
# Cloud is above this fraction of the range in every band.
_MIN_CLOUD_BRIGHTNESS = 0.85


def infer_band_order(sample: NDArray[Any]) -> tuple[str, ...] | None:
    """Return `RGBN`, `BGRN` or `NRGB`; None if the pixels do not settle it.

    Args:
        sample: Valid pixels in the shape (4, pixels), row by row.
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
    pixels = pixels[:, ~(is_black | is_white)]
    if pixels.shape[1] < _MIN_PIXELS:
        return None
    if not np.ptp(pixels[:3], axis=1).all():
        # No sensor gives a constant band. The image is drawn, and its tags are all there is.
        return RGBN

    distances = 1 - _standardize(pixels) @ _standardize(pixels).T / pixels.shape[1]
    first, middle, last = np.diagonal(distances, offset=1)
    if middle > _MAX_VISIBLE_DISTANCE and last < _MIN_NIR_DISTANCE_RATIO * middle:
        return None
    # No common product has NIR, blue, green, red, so only strong evidence counts against NRGB.
    may_end_in_rgb = is_stretched or _red_first_log_odds(pixels[1:]) > -_MIN_CONTRARY_LOG_ODDS
    if first > max(_MAX_VISIBLE_DISTANCE, _MIN_NIR_DISTANCE_RATIO * max(middle, last)):
        return NRGB if may_end_in_rgb else None

    # On bare ground NIR is much like red, so it may come first without standing out.
    may_end_in_blue = may_end_in_rgb and last <= distances[3, :2].min()
    may_start_with_nir = may_end_in_blue or first > _MAX_VISIBLE_DISTANCE
    if is_stretched or (may_start_with_nir and last < _MIN_NIR_DISTANCE_RATIO * first):
        return None
    log_odds = _red_first_log_odds(pixels[:3])
    if log_odds > _MIN_LOG_ODDS:
        return RGBN
    return BGRN if log_odds < -_MIN_CONTRARY_LOG_ODDS else None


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
