"""Tell from its pixels what a mask holds, and open it with the reader for that.

The first of these that applies decides, unless an option does:

1. Floats with fractions from 0 to 1 are probabilities.
2. The classes that a file names in its tags, as those written by rsnas do.
3. Many integers that change from pixel to pixel are probabilities, or else imagery.
4. A binary mask, in any of the usual ways to save one.
5. Values that each mark one small region are instance IDs. Any others are classes.
"""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import cast

import numpy as np
from rasterio.enums import ColorInterp

from rsnas.card import BUILDING_CLASSES, IGNORE_INDEX, Thresholds
from rsnas.config.commands.polygonize import MaskType, PolygonizeConfig
from rsnas.config.groups import PolygonOptions
from rsnas.datasets.classes import LabelSpec, classes_from_names, unnamed_class
from rsnas.datasets.label_encoding import LabelEncoding, scan_labels
from rsnas.datasets.label_histogram import Histogram, binary_mask_table
from rsnas.datasets.label_raster import COLOR_FLAG, LabelRaster
from rsnas.errors import RsnasError
from rsnas.imagery import gdal
from rsnas.imagery.grid import Grid
from rsnas.imagery.raster import RasterScene, limit_gdal_cache
from rsnas.inference.mask_readers import CodedMask, InstanceMask, MaskReader
from rsnas.inference.probability_masks import (
    imagery_error,
    open_float_probabilities,
    open_integer_probabilities,
    scan_fractions,
    varies_smoothly,
)
from rsnas.inference.sliding_window import WINDOW_SIZE
from rsnas.polygonize.landcover import LandCoverPolygonizer
from rsnas.utils.paths import Source

# The rows of a striped file that a scan of its codes needs at a time, with some to spare.
_CACHED_ROWS = 3 * WINDOW_SIZE
# From this many values, a mask of fine pixels holds IDs. Those may repeat from tile to tile.
_MANY_VALUES = 64
# Under this many, a single region for each value may be chance.
_FEW_VALUES = 8
_MAX_REGIONS_PER_INSTANCE = 1.5
_MAX_BUILDING_M2 = 20_000
# Pixels of this many metres show land cover, and no single buildings.
_COARSE_PIXEL_SIZE = 5
# Regions are counted in pixels of the assumed size, without specks of under 16 or so.
_COUNTING_OPTIONS = PolygonOptions(shape="raw", min_area=1.5)
_SAMPLED_MASKS = 12
# A mask with more building than this may well be black on white.
_MAX_BUILT_UP_SHARE = 0.75

_log = logging.getLogger(__name__)


class BatchSample:
    """A few masks of a batch. A tile of land cover with only one class looks like a binary mask."""

    def __init__(self, batch: Sequence[Source]) -> None:
        step = len(batch) // _SAMPLED_MASKS + 1
        self._masks = sorted(batch, key=str)[::step] if len(batch) > 1 else []

    @cached_property
    def scanned(self) -> list[tuple[MaskType, set[int]]]:
        """The type of each mask by its own pixels, and its values. Empty masks are left out."""
        found = []
        for source in self._masks:
            # A file that cannot be used fails in its own turn.
            with suppress(RsnasError, OSError), _open(source) as (scene, raster):
                if scene.dtype.kind == "f" or raster.classes:
                    continue
                histogram = _scan(scene, raster)
                if values := set(_values(histogram)) - {0}:
                    found.append((_infer_type(scene, raster, histogram), values))
        return found

    def holds_classes(self, scene: RasterScene, values: set[int]) -> bool:
        """Return whether a mask with these values, besides 0, is one of a set of class masks."""
        if max(values, default=0) >= COLOR_FLAG:
            return any(max(others) >= COLOR_FLAG and others != values for _, others in self.scanned)
        if not values or max(values) >= IGNORE_INDEX:
            return False
        class_sets = [others for mask_type, others in self.scanned if mask_type == "classes"]
        if not class_sets or max(values) > max(set.union(*class_sets)):
            return False
        if 2 * len(class_sets) > len(self.scanned) or (len(values) == 1 and 1 not in values):
            return True
        scene.notes.warn(
            "read as buildings, but other masks of the batch hold classes; if this one does too, "
            "pass --mask-type classes"
        )
        return False


@contextmanager
def open_mask(
    source: Source,
    config: PolygonizeConfig,
    labels: LabelSpec,
    *,
    batch: BatchSample,
    tiles: Sequence[Source],
) -> Iterator[MaskReader]:
    """Open a mask of any type.

    Args:
        source: The raster.
        config: The options, which may say what it holds.
        labels: The classes of `--classes`.
        batch: The masks that it came with.
        tiles: The masks that it joins, if it is a mosaic.

    Raises:
        RsnasError: If it is no mask, its type is ambiguous, or an option does not apply to it.
    """
    with _open(source, labels) as (scene, raster):
        mask = _choose_reader(scene, raster, config=config, labels=labels, batch=batch, tiles=tiles)
        _log.info("%s: holds %s, of %s", source, mask.mask_type, mask.spec.kind)
        unused = []
        if mask.spec.kind == "cover":
            unused = ["threshold", "min_confidence", "tolerance"]
        elif not mask.spec.has_probabilities:
            unused = ["threshold", "min_confidence"]
        if flags := config.given_flags(unused):
            content = "land cover" if mask.spec.kind == "cover" else "no probabilities"
            raise RsnasError(
                f"{source}: holds {content}, so {flags[0]} does not apply; drop it, or pass "
                "--mask-type"
            )
        yield mask


@contextmanager
def _open(
    source: Source, labels: LabelSpec | None = None
) -> Iterator[tuple[RasterScene, LabelRaster]]:
    """Open a file both as values and as codes."""
    expected_classes = (labels.classes if labels else None) or ()
    with (
        gdal.find_sidecars(),
        RasterScene(source) as scene,
        limit_gdal_cache(scene, _CACHED_ROWS),
        LabelRaster(cast(Path, source), expected_classes) as raster,
    ):
        yield scene, raster


def _choose_reader(
    scene: RasterScene,
    raster: LabelRaster,
    *,
    config: PolygonizeConfig,
    labels: LabelSpec,
    batch: BatchSample,
    tiles: Sequence[Source],
) -> MaskReader:
    mask_type = config.mask_type
    may_be_probable = mask_type in (None, "probability") and config.building_value is None
    if may_be_probable and (mask := open_float_probabilities(scene, config, labels)):
        return mask
    _require_one_value_a_pixel(scene)
    if mask_type == "probability" and labels.classes:
        raise RsnasError(f"{scene.path}: has no float band for each class; drop --mask-type")
    is_tagged = bool(raster.classes) and mask_type in (None, "classes")
    if config.building_value is None and (labels.classes or is_tagged):
        encoding = scan_labels([raster.path], labels, raster.path)
        if encoding.stray_pixels:
            scene.notes.add(stray_label_pixels=encoding.stray_pixels)
        return CodedMask(scene, raster, encoding.with_kind(mask_type and "cover", raster.path))

    histogram = _scan(scene, raster)
    if config.building_value is not None:
        codes = histogram.counts.keys() - histogram.ignored - {IGNORE_INDEX}
        table = dict.fromkeys({0, *codes}, 0) | {config.building_value: 1}
        return CodedMask(scene, raster, LabelEncoding("buildings", BUILDING_CLASSES, table))
    if mask_type is None:
        mask_type = _infer_type(scene, raster, histogram)
        if mask_type in ("classes", "instances"):
            _require_whole_numbers(scene)
        values = set(_values(histogram)) - {0}
        if mask_type in ("binary", "instances") and batch.holds_classes(scene, values):
            mask_type = "classes"
    # A blank tile among probabilities, or one with only a few levels, looks like a binary mask.
    may_have_levels = mask_type == "binary" and len(histogram.counts) not in (2, 3)
    has_thresholds = bool(config.given_flags(["threshold", "min_confidence"]))
    if mask_type == "probability" or (may_have_levels and has_thresholds):
        thresholds = Thresholds(building=config.threshold or 0.5, confidence=config.min_confidence)
        return open_integer_probabilities(scene, raster, histogram, thresholds)
    if mask_type == "classes":
        return CodedMask(scene, raster, _class_encoding(scene, histogram))
    if mask_type == "instances":
        background = _background(histogram) or 0
        nodata = histogram.counts.keys() - {background, *_values(histogram)}
        return InstanceMask(scene, raster, background, nodata)
    if histogram.has_1_with_255 and IGNORE_INDEX not in histogram.nodata:
        _require_one_building_value(tiles)
    # Declared binary, a mask of any other values has a building at each value but 0.
    table = binary_mask_table(histogram) or {0: 0} | {v: int(v != 0) for v in _values(histogram)}
    counts = histogram.counts
    if sum(counts[code] for code in table if table[code]) > _MAX_BUILT_UP_SHARE * counts.total():
        scene.notes.warn(
            "most of the mask is building; if that is its background, pass --building-value"
        )
    return CodedMask(scene, raster, LabelEncoding("buildings", BUILDING_CLASSES, table))


def _require_one_building_value(tiles: Sequence[Source]) -> None:
    """Refuse a tile of 0 and 255 in a mosaic that also holds 1, beside which 255 is ignored."""
    for tile in tiles:
        with _open(tile) as (scene, raster):
            histogram = _scan(scene, raster)
        if histogram.counts.keys() - (histogram.ignored - {0}) == {0, IGNORE_INDEX}:
            raise RsnasError(
                f"{tile}: marks buildings with 255, and other masks of the mosaic with 1; drop "
                "--mosaic, or pass --building-value 1 if 255 is nodata"
            )


def _require_whole_numbers(scene: RasterScene) -> None:
    """Refuse measurements, such as heights, which rounding would turn into classes."""
    if scene.dtype.kind == "f" and (highest := scan_fractions(scene).high) > 1:
        raise RsnasError(
            f"{scene.path}: holds fractions up to {highest:.3g}, which are neither classes nor "
            "probabilities; threshold them, or scale them from 0 to 1"
        )


def _require_one_value_a_pixel(scene: RasterScene) -> None:
    """Refuse bands that are not one colour, since all but the first would be ignored."""
    meanings = [each for each in scene.dataset.colorinterp if each != ColorInterp.alpha]
    if len(meanings) != 1 and not (len(meanings) == 3 and scene.dtype == np.uint8):
        raise RsnasError(
            f"{scene.path}: has {len(meanings)} bands, which are neither colours nor "
            "probabilities; run rsnas segment on imagery, or extract the mask with "
            "gdal_translate -b"
        )


def _scan(scene: RasterScene, raster: LabelRaster) -> Histogram:
    # Counting the colours of a photograph would take gigabytes.
    if scene.dataset.count >= 3 and raster.looks_like_imagery():
        raise imagery_error(raster.path)
    histogram = Histogram()
    histogram.add(raster)
    return histogram


def _infer_type(scene: RasterScene, raster: LabelRaster, histogram: Histogram) -> MaskType:
    is_binary = binary_mask_table(histogram) is not None
    if varies_smoothly(raster, histogram, is_binary=is_binary):
        return "probability"
    if is_binary:
        return "binary"
    background = _background(histogram)
    is_coarse = min(scene.grid.pixel_size or [0]) >= _COARSE_PIXEL_SIZE
    if background is None or is_coarse or histogram.has_colors:
        return "classes"
    count = len(set(_values(histogram)) - {0})
    if count >= _MANY_VALUES:
        return "instances"
    if not _has_one_region_a_value(CodedMask(scene, raster, _class_encoding(scene, histogram))):
        return "classes"
    if count < _FEW_VALUES and 2 * histogram.counts[background] < histogram.counts.total():
        raise RsnasError(
            f"{scene.path}: each of its {count} values marks one region, which could be a building "
            "or a class; pass --mask-type instances or --mask-type classes"
        )
    return "instances"


def _has_one_region_a_value(mask: CodedMask) -> bool:
    """Return whether there are hardly more regions than values, and of the size of buildings."""
    grid = mask.scene.grid
    values = [label.value for label in mask.spec.classes]
    background = values.index(0) if 0 in values else None
    limit = _MAX_REGIONS_PER_INSTANCE * len(set(values) - {0})
    polygonizer = LandCoverPolygonizer(Grid(grid.width, grid.height), _COUNTING_OPTIONS, background)
    spans: list[bool] = []
    pixel_area = abs(grid.metric_transform.determinant)
    for window in grid.window.blocks(WINDOW_SIZE):
        prediction = mask.read(window)
        for region in polygonizer.add(window, prediction.mask, prediction.probs[0]).geometry:
            left, top, right, bottom = region.bounds
            crosses = right - left == grid.width or bottom - top == grid.height
            spans.append(crosses or region.area * pixel_area > _MAX_BUILDING_M2)
        if len(spans) > limit:
            return False
    return 2 * sum(spans) < max(len(spans), 1)


def _values(histogram: Histogram) -> list[int]:
    """Return the codes that stand for something, in ascending order."""
    values = histogram.counts.keys() - histogram.ignored
    # After values that stop well short of it, 255 is the usual mark of pixels to ignore.
    if 0 < max(values - {IGNORE_INDEX}, default=0) < min(_MANY_VALUES, 4 * len(values)):
        values.discard(IGNORE_INDEX)
    return sorted(values)


def _background(histogram: Histogram) -> int | None:
    """Return 0 if some pixel has it, and else the commonest code of nodata, if there is one."""
    counts = histogram.counts
    nodata = Counter({code: counts[code] for code in histogram.ignored})
    largest = max((counts[value] for value in _values(histogram) if value), default=0)
    # IDs may count from 0 on a ground of -1. Then 0 covers no more than a building does.
    if 0 in counts and not (counts[0] <= 2 * largest and counts[0] < counts[-1]):
        return 0
    return next((code for code, count in nodata.most_common(1) if count), None)


def _class_encoding(scene: RasterScene, histogram: Histogram) -> LabelEncoding:
    """Take each value for a class, named after that value."""
    if histogram.has_colors:
        raise RsnasError(
            f"{scene.path}: its classes are colours; name them with --classes, as gid5 or "
            "water=#0000ff,forest=#00ff00, or pass --mask-type instances"
        )
    blends = histogram.blends
    values = [value for value in _values(histogram) if value not in blends] or [0]
    if len(values) >= IGNORE_INDEX:
        raise RsnasError(
            f"{scene.path}: holds {len(values)} different values, not up to 254 classes; if each "
            "is one building, pass --mask-type instances"
        )
    classes = classes_from_names([unnamed_class(value) for value in values], values)
    table = {value: index for index, value in enumerate(values) if value not in histogram.nodata}
    return LabelEncoding("cover", classes, table or {0: IGNORE_INDEX})
