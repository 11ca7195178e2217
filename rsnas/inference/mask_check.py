"""Recognize a mask that was given in place of imagery, from its tags or a sample of its pixels."""

import numpy as np
from numpy.typing import NDArray

from rsnas.errors import RsnasError
from rsnas.imagery.grid import Window
from rsnas.imagery.raster import RasterScene, translate_read_errors
from rsnas.imagery.scene import Patch, Scene, read_sample

_PROBE_SIZE = 64
# A value of a mask comes in runs of at least this many pixels on average, where imagery has 1 or 2.
_MIN_RUN_PIXELS = 4
_MIN_FLAT_SHARE = 0.8
_MAX_CLASS_VALUE = 32
_BYTE_SCALE = 255
_FULL_SCALES = (1, 100, _BYTE_SCALE, 2**16 - 1)
# As fractions of the full scale. The outer bins hold just 0 and the full scale itself.
_BIN_EDGES = np.array([0, 1e-6, 0.03, 0.1, 0.9, 1 - 1e-6, 1])
_ROW_STEP = 4
# The most pixels of a net's probabilities that lie in the middle bin.
_MAX_UNSURE_SHARE = 0.35
# A smoothed edge rises by this fraction of the scale within this many pixels.
_STEEP_STEP = 0.7
_EDGE_PIXELS = 4
# Values this close to the middle of the scale are neither black nor white, even after JPEG.
_GRAY_RADIUS = 0.47


def require_imagery(scene: Scene) -> None:
    """Refuse a scene that is a binary, probability, instance or class mask in shades of grey."""
    if isinstance(scene, RasterScene) and _is_mask(scene):
        raise RsnasError(
            f"{scene.path}: is a mask, not imagery; run rsnas polygonize on it or, if it is "
            "imagery, name its bands with --bands"
        )


def _is_mask(scene: RasterScene) -> bool:
    dataset = scene.dataset
    if "CLASS_0" in dataset.tags() or dataset.descriptions == ("building", "outline"):
        return True
    bands = [1, 2, 3] if dataset.count >= 3 else [1]

    # The stored values are read, because a mask's background would count as a collar.
    def read(window: Window) -> Patch:
        with translate_read_errors(scene.path):
            pixels = dataset.read(bands, window=window.for_rasterio())
        return Patch(pixels, np.ones(window.shape, bool))

    # Most imagery shows a colour in its first block, which has to be decoded anyway.
    extent = scene.extent
    corner = read(Window(*extent[:2], _PROBE_SIZE, _PROBE_SIZE).intersection(extent)).pixels
    if (corner != corner[0]).any():
        return False
    sample = np.nan_to_num(read_sample(read, extent).pixels, copy=False)
    rows = sample[0, ::_ROW_STEP]
    if (sample != sample[0]).any() or rows.min() == rows.max():
        return False
    if _is_piecewise_constant(rows):
        return True
    scale = next((top for top in _FULL_SCALES if rows.max() <= top), None)
    if scale is None:
        return False
    fractions = rows.astype(np.float32) / scale
    # Ground of 11 bits beside fill of 16 would be black beside white.
    return _is_u_shaped(fractions) or (scale <= _BYTE_SCALE and _has_only_steep_edges(fractions))


def _is_piecewise_constant(image: NDArray[np.number]) -> bool:
    """Return whether nearly every value fills areas, beside a background of 0 or as an index."""
    flat = image.ravel()
    is_start = flat[1:] != flat[:-1]
    if np.count_nonzero(is_start) * _MIN_RUN_PIXELS > flat.size:
        return False
    starts = np.flatnonzero(np.r_[True, is_start])
    values, value_of_run = np.unique(flat[starts], return_inverse=True)
    pixels = np.bincount(value_of_run, np.diff(starts, append=flat.size))
    is_flat = pixels >= _MIN_RUN_PIXELS * np.bincount(value_of_run)
    # Imagery that was enlarged without interpolation is flat too.
    has_background = values[pixels.argmax()] == 0 or (0 in values and len(values) <= 3)
    are_indices = values[0] <= 1 and values[-1] <= _MAX_CLASS_VALUE and not (values % 1).any()
    return bool(is_flat.mean() >= _MIN_FLAT_SHARE and (has_background or are_indices))


def _is_u_shaped(image: NDArray[np.floating]) -> bool:
    """Return whether values crowd towards 0 and 1, where imagery thins out before it is clipped."""
    counts, _ = np.histogram(image, _BIN_EDGES)
    _, faint, low, between, high, _ = (counts / image.size).tolist()
    return bool(faint > low and high > between / 8 and between < _MAX_UNSURE_SHARE)


def _has_only_steep_edges(image: NDArray[np.floating]) -> bool:
    """Return whether greys only line the edges between black and white, as after anti-aliasing."""
    steps = abs(image[:, _EDGE_PIXELS:] - image[:, :-_EDGE_PIXELS])
    grays = np.count_nonzero(abs(image - 0.5) < _GRAY_RADIUS)
    return bool(grays < _EDGE_PIXELS * np.count_nonzero(steps > _STEEP_STEP))
