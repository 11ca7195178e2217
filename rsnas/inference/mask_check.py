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
# In probabilities, this share of the pixels lies within the margin of either end of the scale.
_MIN_SHARE_AT_ENDS = 0.85
_END_MARGIN = 0.1
_FULL_SCALES = (1, 100, 255, 2**16 - 1)
_MAX_PIXELS_PER_TRANSITION = 50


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
    extent = scene.grid.window
    corner = read(Window(0, 0, _PROBE_SIZE, _PROBE_SIZE).intersection(extent)).pixels
    if (corner != corner[0]).any():
        return False
    sample = np.nan_to_num(read_sample(read, extent).pixels, copy=False)
    if (sample != sample[0]).any() or sample.min() == sample.max():
        return False
    return _is_piecewise_constant(sample[0]) or _lies_at_both_ends(sample[0])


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
    are_indices = values[-1] <= _MAX_CLASS_VALUE and not (values % 1).any()
    return bool(is_flat.mean() >= _MIN_FLAT_SHARE and (has_background or are_indices))


def _lies_at_both_ends(image: NDArray[np.number]) -> bool:
    """Return whether values lie mostly near the ends of their scale, as probabilities do."""
    highest = float(image.max())
    scale = next((top for top in _FULL_SCALES if highest <= top), None)
    if scale is None:
        return False
    low = np.count_nonzero(image <= _END_MARGIN * scale)
    high = np.count_nonzero(image >= (1 - _END_MARGIN) * scale)
    between = image.size - low - high
    # Ground within a collar has few pixels near white, and dark ground beside fill none between.
    has_transitions = between / 2 < high < between * _MAX_PIXELS_PER_TRANSITION
    return bool(low + high >= _MIN_SHARE_AT_ENDS * image.size and low > high and has_transitions)
