"""Find tie points between the MSS and PAN images of a package.

A textured MSS patch is chosen in each cell of a grid over the image. Normalized cross-correlation
with blurred PAN finds its shift to the nearest pixel, and least-squares matching (Gauss-Newton)
refines that. Lengths are in MSS pixels throughout.
"""

from collections.abc import Callable, Iterator
from itertools import compress
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from rsnas.imagery.grid import Window
from rsnas.imagery.ortho.resample import Chip, Positions, blur_radius, bounding_window, read_chip
from rsnas.imagery.ortho.sensors import Points
from rsnas.imagery.scene import Scene
from rsnas.imagery.tie_points import correlate, find_inliers

# The search radius.
MAX_SHIFT = 8
# The Gaussian sigmas among which to find how much more blurred MSS is than PAN.
BLUR_CANDIDATES = (0.3, 0.4, 0.5, 0.65, 0.8)
# This blur passes 0.3 of the contrast at the Nyquist frequency.
DEFAULT_BLUR = 0.5

_HIGH_PASS_SIGMA = 3.0

# Choosing patches.
_PATCH_SIZE = 48
_MIN_PATCH_SIZE = 16
_CELLS_PER_SIDE = 12
_MAX_CELL_SIZE = 640  # enough to leave no gaps in a GF-2 scene
_MIN_TEXTURE = 0.01
_NODATA_TEXTURE = -1e6  # one such pixel rules a patch out

# Matching one patch.
_MIN_CORRELATION = 0.5  # at the best whole-pixel shift
_MAX_ITERATIONS = 8
_MAX_UPDATE = 0.5
_CONVERGED_UPDATE = 0.01
_DIFFERENCE_STEP = 0.25  # of the central differences that give the gradient
_BAND_RANK_TOLERANCE = 1e-4
_MIN_EXPLAINED = 0.6  # the fraction of the variance of PAN, at the refined shift
_MAX_UNCERTAINTY = 0.03
_MAX_CONDITION_NUMBER = 5

# A shift that is this near to the median of its neighbours is no outlier.
_MIN_OUTLIER_DISTANCE = 0.5


class Match(NamedTuple):
    """A patch of MSS that was found in PAN.

    Attributes:
        center: The (x, y) in MSS at which the shift applies.
        shift: The (x, y) shift of the MSS content from where the RPCs put it.
        mss: The patch, float32 (rows, columns, bands).
        pan: PAN, aligned and sampled like `mss`, with a channel for each of `BLUR_CANDIDATES`.
    """

    center: Points
    shift: Points
    mss: NDArray[np.float32]
    pan: NDArray[np.float32]


def find_matches(
    mss: Scene, pan: Scene, *, to_pan: Callable[[Window], Positions], ratio: float
) -> list[Match]:
    """Match patches all over the MSS image, and drop the outliers, such as those on clouds.

    Args:
        mss: The raw MSS image.
        pan: The raw PAN image.
        to_pan: Returns where the RPCs put each pixel of an MSS window in PAN.
        ratio: The number of PAN pixels along the side of an MSS pixel.
    """
    attempts = (
        _match_patch(patch, pan, to_pan=to_pan, ratio=ratio) for patch in _textured_patches(mss)
    )
    matches = [match for match in attempts if match is not None]
    centers = np.array([match.center for match in matches])
    shifts = np.array([match.shift for match in matches])
    is_inlier = find_inliers(centers, shifts, min_distance=_MIN_OUTLIER_DISTANCE)
    return list(compress(matches, is_inlier))


def high_pass(pixels: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the fine detail, which is free of haze and of the broad differences between bands."""
    return pixels - cv2.GaussianBlur(pixels, (0, 0), _HIGH_PASS_SIGMA).reshape(pixels.shape)


def _textured_patches(mss: Scene) -> Iterator[Chip]:
    """Yield the best patch of each cell of the image that has one."""
    # Near the edges, the PAN image may have ended.
    inset = min(MAX_SHIFT, min(mss.grid.window.shape) // 8)
    image = mss.grid.window.pad(-inset)
    size = min(_PATCH_SIZE, image.height // 2, image.width // 2)
    if size < _MIN_PATCH_SIZE:
        return
    for top, bottom in _cell_spans(image.top, image.height, size):
        for left, right in _cell_spans(image.left, image.width, size):
            patch = _best_patch(mss, Window.between(left, top, right, bottom), size)
            if patch is not None:
                yield patch


def _cell_spans(start: int, length: int, patch_size: int) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each cell along one axis. In a small image, cells overlap."""
    count = min(_CELLS_PER_SIDE, max(2 * length // patch_size - 2, 1))
    span = min(max(length // count, patch_size * 3 // 2), _MAX_CELL_SIZE, length)
    for first in np.linspace(start, start + length - span, count).astype(int).tolist():
        yield first, first + span


def _best_patch(mss: Scene, cell: Window, size: int) -> Chip | None:
    """Return the patch of a cell with the most widespread texture and no nodata nearby."""
    bands, valid = mss.read(cell)
    # The square root keeps one bright cloud edge from outweighing a town.
    texture = np.sqrt(np.abs(high_pass(bands.mean(axis=0, dtype=np.float32))))
    if not valid.all():
        texture[ndimage.maximum_filter(~valid, 2 * MAX_SHIFT + 1)] = _NODATA_TEXTURE
    # The mean texture of the patch whose top left corner is at each pixel.
    scores = cv2.blur(texture, (size, size), anchor=(0, 0))[: 1 - size, : 1 - size]
    _, best_score, _, (column, row) = cv2.minMaxLoc(scores)
    if best_score <= _MIN_TEXTURE:
        return None
    window = Window(cell.left + column, cell.top + row, width=size, height=size)
    rows, columns = window.slices_in(cell)
    pixels = np.moveaxis(bands[:, rows, columns], 0, -1).astype(np.float32, order="C")
    return Chip(window, pixels, valid[rows, columns])


def _match_patch(
    patch: Chip, pan: Scene, *, to_pan: Callable[[Window], Positions], ratio: float
) -> Match | None:
    """Find one MSS patch in PAN. Return None unless the match is reliable."""
    search_window = patch.window.pad(MAX_SHIFT)
    search_positions = to_pan(search_window)
    margin = blur_radius(max(BLUR_CANDIDATES) * ratio)
    sharp_pan = read_chip(pan, bounding_window(search_positions), margin)
    blurred_pan = sharp_pan.blurred(DEFAULT_BLUR * ratio)

    mss_detail = high_pass(patch.pixels)
    search_detail = high_pass(blurred_pan.sample(search_positions, cv2.INTER_LINEAR))
    scores = correlate(search_detail, mss_detail.mean(axis=2))
    _, correlation, _, peak = cv2.minMaxLoc(scores)
    if correlation < _MIN_CORRELATION:
        return None

    positions = search_positions[patch.window.slices_in(search_window)]
    # The rows are the steps in PAN for one MSS pixel along x, and along y.
    far_corners = np.array([search_positions[0, -1], search_positions[-1, 0]])
    jacobian = (far_corners - search_positions[0, 0]) / (search_window.width - 1)

    def positions_at(shift: Points) -> Positions:
        return positions - (shift @ jacobian).astype(np.float32)

    def pan_detail_at(shift: Points) -> NDArray[np.float32]:
        return high_pass(blurred_pan.sample(positions_at(shift), cv2.INTER_LINEAR)).ravel()

    shift = _refine_shift(MAX_SHIFT - np.array(peak, float), mss_detail, pan_detail_at)
    if shift is None:
        return None
    aligned = positions_at(shift)
    if not sharp_pan.valid_at(aligned).all():
        return None
    pan_by_blur = [
        sharp_pan.blurred(blur * ratio).sample(aligned, cv2.INTER_LINEAR)
        for blur in BLUR_CANDIDATES
    ]
    # The shift applies where the texture is, which may not be the middle of the patch.
    row, column = ndimage.center_of_mass((mss_detail**2).sum(axis=2))
    center = np.add((patch.window.left, patch.window.top), (column, row)) + 0.5
    return Match(center, shift, mss=patch.pixels, pan=np.concatenate(pan_by_blur, axis=2))


def _refine_shift(
    shift: Points,
    mss_detail: NDArray[np.float32],
    pan_detail_at: Callable[[Points], NDArray[np.float32]],
) -> Points | None:
    """Find the shift at which a linear mix of the MSS bands best explains PAN, by Gauss-Newton.

    The mix is free, so that a difference of colour is not taken for a shift.

    Args:
        shift: The first estimate, (x, y).
        mss_detail: The high-passed patch, (rows, columns, bands).
        pan_detail_at: Returns high-passed PAN under the patch at a shift, flattened.

    Returns:
        The shift; None if it does not converge, fits badly or is poorly determined.
    """
    bands = mss_detail.reshape(-1, mss_detail.shape[2]).astype(np.float64)
    pseudoinverse = np.linalg.pinv(bands, rtol=_BAND_RANK_TOLERANCE)
    for _ in range(_MAX_ITERATIONS):
        pan_detail = pan_detail_at(shift)
        gradients = [
            (pan_detail_at(shift + step) - pan_detail_at(shift - step)) / (2 * _DIFFERENCE_STEP)
            for step in np.eye(2) * _DIFFERENCE_STEP
        ]
        # What the bands can explain is projected out, which leaves the shift as the only unknown.
        columns = np.column_stack([pan_detail, *gradients])
        unexplained = columns - bands @ (pseudoinverse @ columns)
        residual = unexplained[:, 0]
        update, _, _, (strongest, weakest) = np.linalg.lstsq(unexplained[:, 1:], -residual)
        shift = shift + update.clip(-_MAX_UPDATE, _MAX_UPDATE)
        if np.abs(shift).max() > MAX_SHIFT:
            return None
        if np.abs(update).max() < _CONVERGED_UPDATE:
            is_explained = residual.var() < (1 - _MIN_EXPLAINED) * pan_detail.var()
            # A lone straight edge fixes the shift across it, but not along it.
            is_conditioned = weakest > strongest / _MAX_CONDITION_NUMBER
            is_precise = weakest > residual.std() / _MAX_UNCERTAINTY
            return shift if is_explained and is_conditioned and is_precise else None
    return None
