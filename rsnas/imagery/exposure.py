"""Correct 8-bit imagery that is underexposed or hazy, and leave ground that is dark or flat.

A narrow range of values does not tell the two apart, but the kind of contrast does. That of roofs
and roads lies in objects with sharp edges and pale highlights. That of water, forest and sand lies
in fine grain, slow gradients or one hue, and to amplify it would invent objects.
"""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from rsnas.card import ValueRange
from rsnas.imagery.grid import Window
from rsnas.imagery.ground import BLOCK_SIZE, block_means, find_ground, fine_detail
from rsnas.imagery.scene import PATCH_SIZE, Patch, Scene, measure_values, read_sample, select_pixels
from rsnas.imagery.views import StretchedScene

# Most scenes are well exposed, which the first of a few small probes shows: it has this fraction
# both of highlights and of shadows. The positions are fractions of the scene's sides.
_PROBE_POSITIONS = (0.05, 0.25, 0.5, 0.75)
_PROBE_SIZE = 128
_MIN_PROBE_FRACTION = 0.01
# Highlights with less fine detail than this, in grey levels, may be cloud over dark ground.
# That takes a quarter of all pixels below this fraction of the model's range.
_MIN_HIGHLIGHT_DETAIL = 2.5
_MAX_DARK_QUARTILE = 0.3
# As fractions of the model's range: a dark scene stays below the one, a hazy one above the other.
_MAX_DARK_LEVEL = 0.58
_MIN_HAZE_LEVEL = 0.4
# In a sample of the whole scene, even this fraction of each is enough.
_MIN_SAMPLE_FRACTION = 0.0005
# Fractions of a scene's contrast: what objects keep in block means, and the step at their edges.
_MIN_COARSE_CONTRAST = 0.8
_MIN_EDGE_STEP = 0.45
# The highlights of the darkest band, as a fraction of those of the brightest.
_MIN_PALENESS = 0.78
# With fewer pixels a side, or fewer grey levels, nothing can be told or recovered.
_MIN_SIDE = 64
_MIN_LEVELS = 12


def match_exposure(scene: Scene, wanted: ValueRange) -> Scene:
    """Stretch an 8-bit scene that is dark or hazy towards the `wanted` range of 8 bits."""
    extent = scene.extent
    if min(extent.shape) < _MIN_SIDE:
        return scene
    if _is_well_exposed(map(scene.read, _probes(extent)), wanted):
        return scene

    pixels, valid = read_sample(scene.read, extent)
    sample = Patch(pixels, find_ground(pixels, valid))
    ground = select_pixels(*sample)
    fault = _find_fault(ground, wanted, _MIN_SAMPLE_FRACTION)
    current = measure_values(ground)
    low, high = np.array([current.low, current.high])
    if fault is None or high.min() < _MIN_PALENESS * high.max() or not _shows_objects(sample):
        return scene
    # One gain for all bands keeps the colours. Haze adds light of its own colour to each band.
    if fault == "dark":
        gain = np.mean(wanted.high) / high.mean()
        target_low = low * gain
    else:
        target_low = np.array(wanted.low)
        gain = (np.mean(wanted.high) - target_low.mean()) / (high - low).mean()
    if gain <= 1:
        return scene
    target_high = target_low + gain * (high - low)
    target = ValueRange(bits=8, low=target_low.tolist(), high=target_high.tolist())
    view = StretchedScene(scene, target, current=current)
    view.notes.add(stretched=f"{fault} 8-bit values by a gain of {gain:.2g}")
    return view


def _probes(extent: Window) -> Iterator[Window]:
    """Yield a few small windows, from the top down, as a JPEG or PNG file must be decoded."""
    for y, x in product(_PROBE_POSITIONS, repeat=2):
        left, top = extent.left + int(x * extent.width), extent.top + int(y * extent.height)
        yield Window(left, top, _PROBE_SIZE, _PROBE_SIZE).intersection(extent)


def _is_well_exposed(probes: Iterable[Patch], wanted: ValueRange) -> bool:
    """Return whether a probe has both shadows and highlights, and those cannot be cloud."""
    has_full_range = False
    levels = []
    for probe in probes:
        pixels = select_pixels(probe.pixels, find_ground(*probe, keep_cloud=True))
        levels.append(pixels.max(axis=0))
        if pixels.size and not _find_fault(pixels, wanted, _MIN_PROBE_FRACTION):
            has_full_range = True
            if _has_sharp_highlights(probe, wanted):
                return True
    dark_level = _level(wanted, _MAX_DARK_QUARTILE)
    return has_full_range and bool(np.percentile(np.concatenate(levels), 25) > dark_level)


def _has_sharp_highlights(probe: Patch, wanted: ValueRange) -> bool:
    # The filter makes detail of a slope that meets the probe's edge.
    inner = np.s_[2:-2, 2:-2]
    detail = fine_detail(probe.pixels.mean(axis=0, dtype=np.float32))[inner]
    is_highlight = (probe.valid & _is_highlight(probe.pixels, wanted))[inner]
    return bool(np.sum(detail[is_highlight] >= _MIN_HIGHLIGHT_DETAIL) > is_highlight.sum() / 2)


def _find_fault(pixels: NDArray[Any], wanted: ValueRange, min_fraction: float) -> str | None:
    """Return "dark" or "hazy" if (bands, pixels) lack the model's highlights or its shadows."""
    min_count = min_fraction * pixels.shape[1]
    if np.count_nonzero(_is_highlight(pixels, wanted)) < min_count:
        return "dark"
    if np.count_nonzero(pixels.min(axis=0) < _level(wanted, _MIN_HAZE_LEVEL)) < min_count:
        return "hazy"
    return None


def _is_highlight(pixels: NDArray[Any], wanted: ValueRange) -> NDArray[np.bool_]:
    return np.asarray(pixels.max(axis=0) > _level(wanted, _MAX_DARK_LEVEL))


def _level(values: ValueRange, fraction: float) -> float:
    low, high = np.mean(values.low), np.mean(values.high)
    return float(low + fraction * (high - low))


def _shows_objects(sample: Patch) -> bool:
    """Return whether a sample's contrast survives averaging over blocks, and has sharp edges."""
    brightness = sample.pixels.mean(axis=0, dtype=np.float32)
    blocks = block_means(brightness)
    # Neither the edge of nodata nor a seam between the sample's patches is the edge of an object.
    is_whole = block_means(sample.valid) == 1
    seams = slice(None, None, PATCH_SIZE // BLOCK_SIZE)
    is_whole[seams] = is_whole[:, seams] = False
    is_inner = cv2.erode(is_whole.view(np.uint8), np.ones((3, 3), np.uint8)) > 0
    contrast = _spread(brightness[sample.valid])
    if contrast < _MIN_LEVELS or not is_inner.any():
        return False
    # Sobel's kernel gives four times the height of a step.
    steps = np.hypot(cv2.Sobel(blocks, -1, 1, 0), cv2.Sobel(blocks, -1, 0, 1)) / 4
    has_edges = np.percentile(steps[is_inner], 99) >= _MIN_EDGE_STEP * contrast
    return bool(has_edges and _spread(blocks[is_inner]) >= _MIN_COARSE_CONTRAST * contrast)


def _spread(values: NDArray[Any]) -> float:
    low, high = np.percentile(values, (2, 98))
    return float(high - low)
