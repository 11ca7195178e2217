"""Recognize and open rasters of probabilities, in floats from 0 to 1 or in scaled integers."""

from typing import NamedTuple

import numpy as np
from pydantic import ValidationError

from rsnas.card import BUILDING_CLASSES, IGNORE_INDEX, LabelClass, Thresholds, output_names
from rsnas.config.commands.polygonize import PolygonizeConfig
from rsnas.datasets.classes import LabelSpec, classes_from_names, unnamed_class
from rsnas.datasets.label_histogram import Histogram
from rsnas.datasets.label_raster import LabelRaster
from rsnas.errors import RsnasError
from rsnas.imagery.grid import Window
from rsnas.imagery.raster import RasterScene
from rsnas.imagery.scene import Patch
from rsnas.inference.mask_readers import ProbabilityMask, read_codes
from rsnas.inference.model import OutputSpec
from rsnas.inference.outputs import THRESHOLDS_TAG
from rsnas.inference.sliding_window import WINDOW_SIZE
from rsnas.utils.paths import Source

# Cubic resampling takes probabilities this far beyond 0 and 1.
_OVERSHOOT = 0.25
_SUM_TOLERANCE = 0.1
# What an integer probability of 1 is stored as. Any other highest value is of 8 or 16 bits.
_FULL_SCALES = (1, 100, 255, 1000, 10_000)
_MIN_LEVELS = 16
# Integer probabilities have at least this share of their pixels in the lowest tenth of their scale.
_MIN_BACKGROUND_SHARE = 0.25
_BUILDING_OUTPUTS = output_names("buildings", BUILDING_CLASSES)


class Fractions(NamedTuple):
    """What a float raster holds. Whole numbers beside fractions may be fill, and do not count.

    Attributes:
        low: The lowest value with a fraction; infinite if there is none.
        high: The highest such value.
        sum_error: How far the sum of several bands is from 1, at most.
        is_gray: Whether all bands are equal.
    """

    low: float
    high: float
    sum_error: float
    is_gray: bool


def imagery_error(path: Source) -> RsnasError:
    """Return the error for imagery that was given as a mask."""
    return RsnasError(
        f"{path}: looks like imagery, not a mask; run rsnas segment on it or, if it holds "
        "probabilities, pass --mask-type probability"
    )


def open_float_probabilities(
    scene: RasterScene, config: PolygonizeConfig, labels: LabelSpec
) -> ProbabilityMask | None:
    """Open a raster of float probabilities. Return None for integers, even if stored as floats.

    One band is of buildings, and so are equal bands, and two bands, unless they have the names of
    other classes. More bands are of a class each.
    """
    if scene.dtype.kind != "f":
        return None
    count = len(scene.bands)
    low, high, sum_error, is_gray = scan_fractions(scene)
    if low < -_OVERSHOOT:
        raise RsnasError(
            f"{scene.path}: holds values from {low:.3g} to {high:.3g}, which are no probabilities; "
            "if they are logits, apply a sigmoid or softmax first"
        )
    names = scene.dataset.descriptions
    is_one_hot = count > 1 and sum_error <= _SUM_TOLERANCE
    has_no_fractions = low > high and not (is_one_hot or names == _BUILDING_OUTPUTS)
    if high > 1 + _OVERSHOOT or has_no_fractions:
        return None

    stored = _stored_thresholds(scene)
    thresholds = stored.model_copy(
        update={
            "building": config.threshold or stored.building,
            "confidence": config.min_confidence,
        }
    )
    spec = OutputSpec("buildings", BUILDING_CLASSES, thresholds)
    bands = list(range(count))
    if labels.classes or not (is_gray or names == _BUILDING_OUTPUTS):
        if count > 1 and sum_error > _SUM_TOLERANCE and config.mask_type is None:
            raise imagery_error(scene.path)
        if classes := _band_classes(scene, labels):
            spec = OutputSpec("cover", classes, thresholds)
        else:
            bands = [1]  # a softmax of background and building
    elif names != _BUILDING_OUTPUTS:
        bands = [0]

    def read(window: Window) -> Patch:
        pixels, valid = scene.read(window)
        # A nodata value of 0 only makes the background transparent.
        if scene.dataset.nodata == 0:
            valid = np.ones_like(valid)
        # Whatever is out of range is a whole number, such as an untagged -9999.
        valid &= (abs(pixels - 0.5) <= 0.5 + _OVERSHOOT).all(axis=0)
        return Patch(pixels[bands].astype(np.float32, copy=False), valid)

    return ProbabilityMask(scene, spec, read)


def varies_smoothly(raster: LabelRaster, histogram: Histogram, *, is_binary: bool) -> bool:
    """Return whether integers are probabilities, whose middle values lie only in thin bands.

    Args:
        raster: The file.
        histogram: Its codes.
        is_binary: Whether they could be those of a binary mask with smoothed edges.

    Raises:
        RsnasError: If they vary so, but have no background near 0, as in panchromatic imagery.
    """
    codes = histogram.counts.keys() - histogram.ignored
    if len(codes) < _MIN_LEVELS or histogram.has_colors:
        return False
    highest = max(codes)
    if histogram.is_solid({code for code in codes if highest / 4 <= code <= highest * 3 / 4}):
        return False
    scale = _full_scale(histogram)
    background = sum(count for code, count in histogram.counts.items() if code < scale / 10)
    has_background = background >= _MIN_BACKGROUND_SHARE * histogram.counts.total()
    # Imagery of 11 or 12 bits would lie in the lowest tenth of 16.
    fills_scale = scale <= IGNORE_INDEX or highest > scale / 2
    if not (is_binary or (has_background and fills_scale)):
        raise imagery_error(raster.path)
    # A smoothed mask may have any level for its class.
    return not is_binary or highest > scale * 3 / 4


def open_integer_probabilities(
    scene: RasterScene, raster: LabelRaster, histogram: Histogram, thresholds: Thresholds
) -> ProbabilityMask:
    """Open one band of probabilities of buildings, in percent, in 8 or 16 bits, or the like."""
    scale = np.float32(_full_scale(histogram))
    nodata = _nodata_codes(histogram)

    def read(window: Window) -> Patch:
        codes = read_codes(raster, window)
        valid = codes >= 0
        for code in nodata:
            valid &= codes != code
        return Patch((codes.astype(np.float32) / scale)[None], valid)

    return ProbabilityMask(scene, OutputSpec("buildings", BUILDING_CLASSES, thresholds), read)


def _nodata_codes(histogram: Histogram) -> set[int]:
    """A tag of 0 as nodata, or of the top of a range that is in use, only makes it transparent."""
    return {code for code in histogram.nodata if code and code - 1 not in histogram.counts}


def _full_scale(histogram: Histogram) -> int:
    highest = max(histogram.counts.keys() - _nodata_codes(histogram), default=1)
    if highest in _FULL_SCALES:
        return highest
    # Percentages that stop short of 100 crowd below it, where the bytes of a blank tile thin out.
    upper, top = (sum(histogram.counts[code + n] for n in range(10)) for code in (80, 90))
    if highest < 100 and top > upper:
        return 100
    return 2**8 - 1 if highest < 2**8 else 2**16 - 1


def scan_fractions(scene: RasterScene) -> Fractions:
    """Read all of a float raster."""
    low, high = np.inf, -np.inf
    sum_error = 0.0
    whole_sum_error = 0.0
    is_gray = True
    for window in scene.grid.window.blocks(WINDOW_SIZE):
        pixels, valid = scene.read(window)
        is_fraction = valid & (pixels != np.rint(pixels))
        low = float(pixels.min(initial=low, where=is_fraction))
        high = float(pixels.max(initial=high, where=is_fraction))
        if len(pixels) > 1:
            errors = abs(pixels.sum(axis=0) - 1)
            sum_error = float(errors.max(initial=sum_error, where=is_fraction.any(axis=0)))
            whole_sum_error = float(errors.max(initial=whole_sum_error, where=valid))
            is_gray = is_gray and bool((pixels == pixels[0]).all(where=valid))
    return Fractions(low, high, sum_error if low <= high else whole_sum_error, is_gray)


def _stored_thresholds(scene: RasterScene) -> Thresholds:
    try:
        return Thresholds.model_validate_json(scene.dataset.tags().get(THRESHOLDS_TAG, "{}"))
    except ValidationError as error:
        raise RsnasError(f"{scene.path}: its tag {THRESHOLDS_TAG} is damaged; remove it") from error


def _band_classes(scene: RasterScene, labels: LabelSpec) -> tuple[LabelClass, ...] | None:
    """Return the class of each band; None for two bands of background and building."""
    count = len(scene.bands)
    if count >= IGNORE_INDEX or (labels.classes and len(labels.classes) != count):
        raise RsnasError(
            f"{scene.path}: has {count} bands of probabilities; give one band for each of up to "
            "254 classes, and as many names in --classes"
        )
    if labels.classes:
        return labels.classes
    names = scene.dataset.descriptions
    has_names = all(names) and len(set(names)) == count
    if count == 2 and (not has_names or names[1].casefold().startswith("building")):
        return None
    return classes_from_names(names if has_names else list(map(unnamed_class, range(count))))
