"""Co-register the later date with the reference.

Patches all over the ground are matched by normalized cross-correlation, as those of a Gaofen
package are. Between dates, light and colour differ, so it is the orientation of the edges that is
correlated. A layer is drawn, and matched with the model's prediction. If few tie points
agree, a coarser and wider search is tried too.
"""

import logging
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from rsnas.change.dates import Date, Map, Placed, PlacedMap, Shift, no_shift
from rsnas.change.edges import Edges, reduce
from rsnas.change.ground import Ground
from rsnas.imagery.grid import Window
from rsnas.imagery.ortho.sensors import Points, apply_affine
from rsnas.imagery.tie_points import correlate, find_inliers, fit_shift
from rsnas.inference.model import Model
from rsnas.utils.threads import map_ahead


class _Search(NamedTuple):
    """How patches are matched. Lengths are in metres.

    Attributes:
        pixel_size: That of the patches.
        patch_size: Their side.
        radius: The largest shift along each axis.
        max_per_side: The most patches along a side of the ground.
    """

    pixel_size: float
    patch_size: float
    radius: float
    max_per_side: int


_FINE = _Search(pixel_size=1, patch_size=96, radius=20, max_per_side=12)
# Raw imagery is off by tens of metres.
_WIDE = _Search(pixel_size=2, patch_size=192, radius=120, max_per_side=4)
MAX_SHIFT = _WIDE.radius

_PATCH_SPACING = 600  # metres
_MIN_PER_SIDE = 4
_MIN_PATCH_PIXELS = 16
# A peak counts if it is this many standard deviations of the correlations high.
_MIN_PEAK_HEIGHT = 4.5
# Rows of equal houses match at many shifts. This share of a peak's height, at the search radius,
# is the price that makes the nearest win.
_DISTANCE_PENALTY = 0.3
# The limits of the distance at which a tie point is an outlier, in pixels of the search.
_OUTLIER_DISTANCES = (1.5, 5)
_MIN_TIE_POINTS = 4
_MIN_INLIER_SHARE = 0.5
# With less support and fewer tie points, the patches may have matched the wrong houses of a street.
_SURE_SUPPORT = 0.2
_SURE_TIE_POINTS = 20
# Roofs lean, so the tie points are noisy, and the fitted shift follows them loosely.
_SMOOTHING = 0.3
# The shift is one constant if nine in ten tie points are within this many pixels of their median.
_MAX_SCATTER = 1.0
# A smaller shift, in pixels of the search, is the error of the peak's interpolation.
_MIN_SHIFT = 0.15

_log = logging.getLogger(__name__)


class Alignment(NamedTuple):
    """The shift between two dates.

    Attributes:
        shift: The fitted shift.
        measured: The (x, y) shift at each tie point, in the grid's pixels, (N, 2).
        support: The mean correlation of all patches, with 0 for those that gave no tie point.
    """

    shift: Shift
    measured: Points
    support: float


def align(
    dates: Sequence[Date], ground: Ground, model: Model | None, threads: int
) -> Alignment | None:
    """Measure how far the later date lies from the reference; None if no shift is found."""
    measure = partial(_measure, dates, ground, model=model, threads=threads)
    near = measure(_FINE, no_shift)
    if near and (near.support >= _SURE_SUPPORT or len(near.measured) >= _SURE_TIE_POINTS):
        return near
    rough = measure(_WIDE, no_shift)
    far = measure(_FINE, rough.shift) if rough else None
    return max(filter(None, (near, far)), key=lambda alignment: alignment.support, default=None)


def _measure(
    dates: Sequence[Date],
    ground: Ground,
    search: _Search,
    guess: Shift,
    *,
    model: Model | None,
    threads: int,
) -> Alignment | None:
    """Find tie points around a first `guess`, and fit a shift to them if they agree."""
    grid = ground.grid
    placed = [dates[0].on(grid, no_shift), dates[1].on(grid, guess)]
    factor = max(round(search.pixel_size / ground.pixel_size), 1)
    radius = round(search.radius / ground.pixel_size / factor)
    # Patches of a small scene are smaller, so that one building cannot make them all agree.
    side = min(search.patch_size / ground.pixel_size, max(grid.window.shape) / 3)
    size = max(round(side / factor), _MIN_PATCH_PIXELS)
    # The model runs on the patch, and not on the larger window in which that is sought.
    is_swapped = isinstance(dates[0], Map)
    fixed, moving = placed[::-1] if is_swapped else placed
    has_layer = any(isinstance(date, Map) for date in dates)
    edges = partial(_edges, factor=factor, model=model if has_layer else None)

    def match(center: Points) -> NDArray[np.float64]:
        """Return the x and y of a patch's shift, and its correlation."""
        left, top = (center - size * factor / 2).astype(int).tolist()
        patch = Window(left, top, size * factor, size * factor)
        scores = correlate(edges(moving, patch.pad(radius * factor)), edges(fixed, patch))
        return np.append(_find_peak(scores) * (-factor if is_swapped else factor), scores.max())

    centers = _patch_centers(placed, ground, search.max_per_side)
    peaks = np.reshape(list(map_ahead(match, centers, threads)), (-1, 3))
    is_found = np.isfinite(peaks[:, 0])
    centers = centers[is_found]
    shifts = peaks[is_found, :2]
    nearest, furthest = np.multiply(_OUTLIER_DISTANCES, factor)
    is_inlier = find_inliers(centers, shifts, min_distance=nearest, max_distance=furthest)
    _log.info(
        "co-registration within %g m: %d patches, %d peaks, %d tie points",
        search.radius,
        len(is_found),
        len(shifts),
        is_inlier.sum(),
    )
    if is_inlier.sum() < max(_MIN_TIE_POINTS, _MIN_INLIER_SHARE * len(shifts)):
        return None
    on_map = apply_affine(grid.transform, centers[is_inlier])
    guessed = apply_affine(~grid.transform, on_map + guess(on_map)) - centers[is_inlier]
    shifts = shifts[is_inlier] + guessed
    support = peaks[is_found, 2][is_inlier].sum() / len(peaks)
    return Alignment(_fit(centers[is_inlier], shifts, ground, factor=factor), shifts, support)


def _fit(centers: Points, shifts: Points, ground: Ground, *, factor: int) -> Shift:
    """Fit a shift in map coordinates to tie points in the grid's pixels."""
    transform = ground.grid.transform
    median = np.median(shifts, axis=0)
    fitted = shifts
    if np.percentile(np.linalg.norm(shifts - median, axis=1), 90) <= _MAX_SCATTER * factor:
        if np.linalg.norm(median) < _MIN_SHIFT * factor:
            return no_shift
        fitted = np.broadcast_to(median, shifts.shape)
    in_pixels = fit_shift(centers, fitted, side=max(ground.grid.window.shape), smoothing=_SMOOTHING)

    def shift(points: Points) -> Points:
        pixels = apply_affine(~transform, points)
        return apply_affine(transform, pixels + in_pixels(pixels)) - points

    return shift


def _patch_centers(placed: Sequence[Placed], ground: Ground, max_per_side: int) -> Points:
    """Return a lattice over the ground. With a layer, each point moves to the nearest building."""
    axes = []
    for length in (ground.grid.width, ground.grid.height):
        count = np.clip(
            round(length * ground.pixel_size / _PATCH_SPACING), _MIN_PER_SIDE, max_per_side
        )
        axes.append((np.arange(count) + 0.5) * length / count)
    points = shapely.points(np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2))
    if layers := [date for date in placed if isinstance(date, PlacedMap)]:
        buildings = shapely.centroid(layers[0].buildings.geometry)
        buildings = buildings[shapely.intersects(ground.area, buildings)]
        _, nearest = shapely.STRtree(buildings).query_nearest(points, all_matches=False)
        points = buildings[np.unique(nearest)]
    return shapely.get_coordinates(points[shapely.intersects(ground.area, points)])


def _edges(
    date: Placed, window: Window, *, factor: int, model: Model | None
) -> NDArray[np.float32]:
    """Return the edge orientations of a layer, of imagery or, with a model, of its prediction."""
    if isinstance(date, PlacedMap):
        return Edges.of(reduce(date.draw(window), factor)).orientation
    patch = date.read(window)
    plane = model.predict([patch])[0][0] if model else date.brightness(patch)
    valid = reduce(patch.valid * np.uint8(255), factor) == 255
    return Edges.of(np.maximum(reduce(plane, factor), 1) * valid).orientation


def _find_peak(scores: NDArray[np.float32]) -> Points:
    """Return the (x, y) of the peak from the centre, to a fraction of a pixel; NaN without one."""
    radius = len(scores) // 2
    distances = np.hypot(*(np.indices(scores.shape) - radius)) / radius
    _, _, _, (column, row) = cv2.minMaxLoc(scores * (1 - _DISTANCE_PENALTY * distances))
    if not (0 < row < 2 * radius and 0 < column < 2 * radius):
        return np.full(2, np.nan)
    around = scores[row - 1 : row + 2, column - 1 : column + 2]
    peak = scores[row, column]
    low, high = np.array([[around[1, 0], around[0, 1]], [around[1, 2], around[2, 1]]], float)
    curvature = 2 * peak - low - high
    # A lone straight edge gives a ridge, which fixes the shift across it but not along it.
    if peak <= _MIN_PEAK_HEIGHT * scores.std() or curvature.min() <= 0:
        return np.full(2, np.nan)
    vertex = ((high - low) / (2 * curvature)).clip(-1, 1)
    return np.asarray(vertex + np.array([column, row]) - radius)
