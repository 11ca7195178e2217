"""The steps that all co-registration shares: correlate patches, reject outliers, fit a shift.

They align MSS with PAN in a Gaofen package, and one date with another in `rsnas compare`.
"""

from collections.abc import Callable

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import RBFInterpolator
from scipy.spatial import KDTree

from rsnas.imagery.ortho.sensors import Points

# An outlier is told by the distance of its shift from the median of this many neighbours.
_NEIGHBORS = 21
_OUTLIER_FACTOR = 3  # times the median of those distances
# The multiquadric that smooths the shifts, for positions in units of the image's longer side.
_RBF_EPSILON = 3
# The outermost tie points lie inside the image, so a trend may go on beyond them, by this fraction
# of the range of the measured shifts.
_MAX_EXTRAPOLATION = 0.15


def correlate(search: NDArray[np.float32], patch: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the normalized cross-correlation of a patch at each position in a larger image.

    Both are (rows, columns) or (rows, columns, channels).
    """
    return np.asarray(cv2.matchTemplate(search, patch, cv2.TM_CCOEFF_NORMED), np.float32)


def find_inliers(
    centers: Points, shifts: Points, *, min_distance: float, max_distance: float = np.inf
) -> NDArray[np.bool_]:
    """Return which tie points agree with their neighbours. Those on clouds, say, do not.

    Args:
        centers: Where the tie points lie, (N, 2).
        shifts: The shift at each, (N, 2).
        min_distance: A shift that is this near to its neighbours' median is always kept.
        max_distance: One that is further from it is never kept, however the rest scatter.
    """
    if len(centers) < 2:
        return np.ones(len(centers), bool)
    _, neighbors = KDTree(centers).query(centers, min(_NEIGHBORS, len(centers)))
    distances = np.linalg.norm(shifts - np.median(shifts[neighbors], axis=1), axis=1)
    limit = np.clip(_OUTLIER_FACTOR * np.median(distances), min_distance, max_distance)
    return np.asarray(distances < limit)


def fit_shift(
    centers: Points, shifts: Points, *, side: float, smoothing: float
) -> Callable[[Points], Points]:
    """Fit a smooth shift to tie points. Far from them, it stays near what they measured.

    Args:
        centers: Where the tie points lie, (N, 2).
        shifts: The shift at each, (N, 2).
        side: The longer side of the image, in the unit of `centers`.
        smoothing: That of the radial basis function. At 0 it passes through every tie point.
    """
    rbf = RBFInterpolator(
        centers / side,
        shifts,
        kernel="multiquadric",
        epsilon=_RBF_EPSILON,
        degree=0,
        smoothing=smoothing,
    )
    margin = _MAX_EXTRAPOLATION * np.ptp(shifts, axis=0)
    low, high = shifts.min(axis=0) - margin, shifts.max(axis=0) + margin

    def shift_at(points: Points) -> Points:
        return rbf(points.reshape(-1, 2) / side).clip(low, high).reshape(points.shape)

    return shift_at
