"""Infer which class each value or colour of a set of label images stands for.

Every image is scanned once for its histogram of codes (see `label_histogram`). The first of these
that applies then gives the encoding:

1. The classes that the files name in their tags, as those written by rsnas do.
2. The classes of `--classes`, by colour, by value or by index.
3. A binary mask, in any of the usual ways to save one.
4. With `--kind buildings`, an instance ID for each building.
5. One unnamed class for each value.
"""

import logging
from collections import Counter
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from rsnas.card import BUILDING_CLASSES, IGNORE_INDEX, Kind, LabelClass
from rsnas.datasets.classes import LabelSpec, classes_from_names, find_class, unnamed_class
from rsnas.datasets.label_histogram import Histogram, binary_mask_table
from rsnas.datasets.label_raster import COLOR_FLAG, Codes, LabelRaster, color_code, describe_code
from rsnas.errors import RsnasError

# Up to this fraction of the pixels of colour labels may match no class. They are ignored.
_MAX_STRAY_FRACTION = 0.02
# Blends along smoothed edges are ignored too, up to this fraction.
_MAX_BLEND_FRACTION = 0.3
_MAX_CODES_IN_MESSAGE = 8

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelEncoding:
    """The classes of some label images, and the codes that stand for them.

    Attributes:
        kind: Whether the labels show buildings or land cover.
        classes: The classes, in the order of their indices.
        table: The class index of each code. Every other code is ignored.
        has_instances: Whether each building has a code of its own.
        stray_pixels: The number of pixels whose code matches no class.
        expected_classes: What the scan gave to `LabelRaster`. The images must be opened with the
            same, to give the same codes.
    """

    kind: Kind
    classes: tuple[LabelClass, ...]
    table: dict[int, int]
    has_instances: bool = False
    stray_pixels: int = 0
    expected_classes: tuple[LabelClass, ...] = ()

    @classmethod
    def of_indices(cls, kind: Kind, classes: tuple[LabelClass, ...]) -> Self:
        """Return the encoding of labels whose codes are already class indices."""
        return cls(kind, classes, {index: index for index in range(len(classes))})

    def with_kind(self, kind: Kind | None, source: Path) -> Self:
        """Apply `--kind`, if it is given. `source` names the labels in messages."""
        if kind is None:
            return self
        if kind == "buildings" and self.kind != kind and len(self.classes) > 2:
            raise RsnasError(f"{source}: holds {len(self.classes)} land-cover classes; drop --kind")
        return replace(self, kind=kind)

    def decode(self, codes: Codes) -> NDArray[np.uint8]:
        """Return the class index of each code, or `IGNORE_INDEX`, in an array of the same shape."""
        if codes.dtype == np.uint8:
            lookup = np.array([self.table.get(code, IGNORE_INDEX) for code in range(256)], np.uint8)
            return cv2.LUT(codes, lookup).astype(np.uint8, copy=False)
        known_codes, indices = np.array(sorted(self.table.items())).T
        positions = np.searchsorted(known_codes, codes).clip(max=len(known_codes) - 1)
        is_known = known_codes[positions] == codes
        return np.where(is_known, indices[positions], IGNORE_INDEX).astype(np.uint8)


def scan_labels(
    paths: Iterable[Path], spec: LabelSpec, source: Path, *, skip_broken: bool = False
) -> LabelEncoding:
    """Read every label image once, and infer their common encoding.

    Args:
        paths: The label images.
        spec: What the user says about them.
        source: The file or folder that stands for them all in messages.
        skip_broken: Leave out the images that cannot be read.
    """
    histogram = Histogram()
    # An example of each list of tagged classes. Files without tags are under the empty list.
    file_by_classes: dict[tuple[LabelClass, ...], Path] = {}
    for path in paths:
        with (
            suppress(RsnasError) if skip_broken else nullcontext(),
            LabelRaster(path, spec.classes or ()) as raster,
        ):
            file_by_classes.setdefault(raster.classes, path)
            if not raster.classes:
                histogram.add(raster)
    if len(file_by_classes) > 1:
        one, other, *_ = file_by_classes.values()
        raise RsnasError(
            f"{one}: encodes its classes differently from {other}; cut all the scenes with one "
            "rsnas tile command"
        )
    tagged_classes = next(iter(file_by_classes), ())
    if tagged_classes:
        encoding = _tagged_encoding(tagged_classes, spec, file_by_classes[tagged_classes])
    else:
        encoding = _infer_encoding(histogram, spec, source)
        _log.debug("%s: the commonest label codes are %s", source, _commonest(histogram.counts))
    _log.info(
        "%s: raster labels of %s, in %d classes", source, encoding.kind, len(encoding.classes)
    )
    return encoding


def _tagged_encoding(classes: tuple[LabelClass, ...], spec: LabelSpec, path: Path) -> LabelEncoding:
    """Return the encoding of files that name their classes, matched to `spec`'s by name."""
    if not spec.classes:
        kind: Kind = "buildings" if classes == BUILDING_CLASSES else "cover"
        return LabelEncoding.of_indices(kind, classes).with_kind(spec.kind, path)
    indices = [find_class(label.name, spec.classes) for label in classes]
    table = {code: index for code, index in enumerate(indices) if index is not None}
    if len(table) < len(classes):
        names = ", ".join(label.name for label in classes)
        wanted = ", ".join(label.name for label in spec.classes)
        raise RsnasError(f"{path}: holds the classes {names}, not {wanted}; check the path")
    return LabelEncoding("cover", spec.classes, table)


def _infer_encoding(histogram: Histogram, spec: LabelSpec, source: Path) -> LabelEncoding:
    if spec.classes:
        encoding = _named_encoding(histogram, spec, source)
        return replace(encoding, expected_classes=spec.classes)
    if mask_table := binary_mask_table(histogram):
        return LabelEncoding(spec.kind or "buildings", BUILDING_CLASSES, mask_table)
    if spec.kind == "buildings":
        return _instance_encoding(histogram, source)
    return _unnamed_encoding(histogram, source)


def _named_encoding(histogram: Histogram, spec: LabelSpec, source: Path) -> LabelEncoding:
    """Match colours by colour, and numbers by the classes' values or else by their indices."""
    classes = spec.classes or ()
    counts = histogram.counts
    colors = [int(color_code(*label.rgb)) for label in classes]
    values = [label.value for label in classes if label.value is not None]
    if len(classes) == 2 and not values:
        shows_class_color = any(color != 0 and color in counts for color in colors)
        mask_table = binary_mask_table(histogram)
        if mask_table and not shows_class_color:
            return LabelEncoding("cover", classes, mask_table)

    # The code of a grey is its level, so classes that are all grey go by colour in one band too.
    are_all_gray = max(colors) < COLOR_FLAG
    is_by_color = histogram.has_colors or (are_all_gray and not values)
    is_by_index = not is_by_color and not values
    if is_by_color:
        codes = colors
    elif is_by_index:
        codes = list(range(len(classes)))
    else:
        codes = values

    stray_codes = counts.keys() - histogram.ignored - {0, IGNORE_INDEX, *codes}
    stray = Counter({code: counts[code] for code in stray_codes})
    solid_stray = sum(histogram.solid_counts[code] for code in stray_codes)
    has_unlisted_color = (
        solid_stray > _MAX_STRAY_FRACTION * counts.total()
        or stray.total() > _MAX_BLEND_FRACTION * counts.total()
    )
    if is_by_color and has_unlisted_color:
        raise RsnasError(
            f"{source}: {stray.total() / counts.total():.0%} of the label pixels match no class "
            f"({_commonest(stray)}); give every class its colour in --classes, as water=#0000ff"
        )
    if is_by_index and (stray or 0 in histogram.nodata):
        raise RsnasError(
            f"{source}: its values ({_commonest(counts)}) do not count {len(classes)} classes "
            "from 0; give every class its value in --classes, as water=1,forest=2"
        )
    if not is_by_color and spec.are_classes_assumed and stray_codes - histogram.blends:
        raise RsnasError(
            f"{source}: holds values ({_commonest(stray)}) that no predicted class has; list the "
            "classes to evaluate in --classes, as water=1,forest=2"
        )
    table = {code: index for index, code in enumerate(codes)}
    return LabelEncoding("cover", classes, table, stray_pixels=stray.total())


def _instance_encoding(histogram: Histogram, source: Path) -> LabelEncoding:
    """Take each value other than 0 and nodata for one building."""
    codes = histogram.counts.keys()
    if histogram.has_colors or not codes & {0, *histogram.nodata}:
        raise RsnasError(
            f"{source}: holds {_commonest(histogram.counts)}, which is not buildings on a "
            "background; save it with 0 for background"
        )
    ignored = histogram.ignored - {0}
    # After IDs that count up from 1 and stop well short of it, 255 is no ID.
    ids = codes - ignored - {0, IGNORE_INDEX}
    if max(ids, default=0) == len(ids) < IGNORE_INDEX - 1:
        ignored.add(IGNORE_INDEX)
    table = {code: int(code != 0) for code in codes - ignored}
    return LabelEncoding("buildings", BUILDING_CLASSES, table, has_instances=True)


def _unnamed_encoding(histogram: Histogram, source: Path) -> LabelEncoding:
    """Take each value for a land-cover class, named after that value."""
    if histogram.has_colors:
        raise RsnasError(
            f"{source}: the labels are colours ({_commonest(histogram.counts)}); name them with "
            "--classes, as gid5, gid15 or water=#0000ff,forest=#00ff00"
        )
    blends = histogram.blends
    values = sorted(histogram.counts.keys() - histogram.ignored - blends - {IGNORE_INDEX})
    if not 2 <= len(values) < IGNORE_INDEX:
        raise RsnasError(
            f"{source}: the labels hold {len(values)} different values, not 2 to 254 classes; "
            "if each value is one building, pass --kind buildings"
        )
    classes = classes_from_names([unnamed_class(value) for value in values], values)
    table = {value: index for index, value in enumerate(values)}
    stray_pixels = sum(histogram.counts[code] for code in blends)
    return LabelEncoding("cover", classes, table, stray_pixels=stray_pixels)


def _commonest(counts: Counter[int]) -> str:
    return ", ".join(describe_code(code) for code, _ in counts.most_common(_MAX_CODES_IN_MESSAGE))
