"""Work out which class each value or colour of a set of label images stands for."""

from collections import Counter
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from rsnas.card import BUILDING_CLASSES, IGNORE_INDEX, Kind, LabelClass
from rsnas.datasets.classes import LabelSpec, colored
from rsnas.datasets.label_raster import (
    COLOR,
    NOT_A_NUMBER,
    Codes,
    LabelRaster,
    color_code,
    describe_code,
)
from rsnas.errors import RsnasError

_MAX_STRAY_SHARE = 0.02
# A mask that was saved as JPEG, or resized, has many greys but nearly all at the two ends.
_SMUDGE = 32
_MAX_SMUDGED_SHARE = 0.1


@dataclass(frozen=True)
class LabelEncoding:
    kind: Kind
    classes: tuple[LabelClass, ...]
    table: dict[int, int]  # code to class; every other code is ignored
    has_instances: bool = False  # each building has a code of its own
    stray_pixels: int = 0
    expected: tuple[LabelClass, ...] = ()  # what the survey opened the images with

    @classmethod
    def of_indices(cls, kind: Kind, classes: tuple[LabelClass, ...]) -> "LabelEncoding":
        return cls(kind, classes, {index: index for index in range(len(classes))})

    def of_kind(self, kind: Kind | None, source: Path) -> "LabelEncoding":
        if kind == "buildings" and self.kind != kind and len(self.classes) > 2:
            raise RsnasError(f"{source}: holds {len(self.classes)} classes of cover; drop --kind")
        return replace(self, kind=kind or self.kind)

    def decode(self, codes: Codes) -> NDArray[np.uint8]:
        if codes.dtype == np.uint8:
            table = np.array([self.table.get(code, IGNORE_INDEX) for code in range(256)], np.uint8)
            return cv2.LUT(codes, table).astype(np.uint8, copy=False)
        known, classes = np.array(sorted(self.table.items())).T
        places = np.searchsorted(known, codes).clip(max=len(known) - 1)
        return np.where(known[places] == codes, classes[places], IGNORE_INDEX).astype(np.uint8)


def scan_labels(
    paths: Iterable[Path], options: LabelSpec, source: Path, skips_broken: bool = False
) -> LabelEncoding:
    """Read every label image once. `source` names them all in messages."""
    counts: Counter[int] = Counter()
    nodata, has_both = {NOT_A_NUMBER}, False
    self_described: dict[tuple[LabelClass, ...], Path] = {}
    for path in paths:
        with (
            suppress(RsnasError) if skips_broken else nullcontext(),
            LabelRaster(path, options.classes or ()) as raster,
        ):
            self_described.setdefault(raster.classes, path)
            if not raster.classes:
                own = raster.count_codes()
                counts += own
                has_both |= 1 in own and 255 in own
                nodata |= {raster.nodata} if raster.nodata is not None else set()
    if len(self_described) > 1:
        one, other, *_ = self_described.values()
        raise RsnasError(
            f"{one}: codes its classes differently from {other}; cut all the scenes with one "
            "rsnas tile command"
        )
    for classes, path in self_described.items():
        if classes:
            kind: Kind = "buildings" if classes == BUILDING_CLASSES else "cover"
            return _own_coding(LabelEncoding.of_indices(kind, classes), options, path)
    mask = _mask_table(counts, nodata, has_both)
    if options.classes:
        encoding = _named_coding(counts, nodata, options.classes, mask, source)
        return replace(encoding, expected=options.classes)
    if mask:
        return LabelEncoding(options.kind or "buildings", BUILDING_CLASSES, mask)
    if options.kind != "buildings":
        return _unnamed_coding(counts, nodata, source)
    if max(counts) >= COLOR or not counts.keys() & {0, *nodata}:
        raise RsnasError(
            f"{source}: holds {_commonest(counts)}, which is not buildings on a background; save "
            "it with 0 for background"
        )
    table = {code: int(code != 0) for code in counts.keys() - (nodata - {0})}
    return LabelEncoding("buildings", BUILDING_CLASSES, table, has_instances=True)


def _own_coding(encoding: LabelEncoding, options: LabelSpec, path: Path) -> LabelEncoding:
    """Labels that name their classes are matched to the wanted ones by name."""
    if not options.classes:
        return encoding.of_kind(options.kind, path)
    wanted = [label.name for label in options.classes]
    own = [label.name for label in encoding.classes]
    if not set(own) <= set(wanted):
        raise RsnasError(
            f"{path}: holds the classes {', '.join(own)}, not {', '.join(wanted)}; check the path"
        )
    return LabelEncoding("cover", options.classes, dict(enumerate(map(wanted.index, own))))


def _mask_table(counts: Counter[int], nodata: set[int], has_both: bool) -> dict[int, int] | None:
    """The table of labels that show one class on a background; None for any others."""
    codes = set(counts)
    if len(codes) <= 2 and (0 in codes or len(codes) < 2):
        # Here 255 is the class, even when tagged as nodata.
        return {0: 0} | dict.fromkeys(codes - (nodata - {255}) - {0}, 1)
    if len(codes) == 2 and codes & nodata:
        return {code: int(code not in nodata) for code in codes}
    if len(codes) == 3 and 0 in codes and len(marked := codes - nodata - {0}) == 1:
        return {0: 0, marked.pop(): 1}
    if codes == {0, 1, 255}:
        # Where no one image holds both 1 and 255, the masks were simply saved in two ways.
        return {0: 0, 1: 1} if has_both else {0: 0, 1: 1, 255: 1}
    if len(codes) > _SMUDGE // 4 and min(codes) >= 0 and max(codes) == 255:
        dark = sum(count for code, count in counts.items() if code < _SMUDGE)
        bright = sum(count for code, count in counts.items() if code > 255 - _SMUDGE)
        # Numbered buildings on a wide background also lie mostly at the dark end.
        between = counts.total() - dark - bright
        if between < min(_MAX_SMUDGED_SHARE * counts.total(), bright) and {1, 254} <= codes:
            return {code: int(code > 127) for code in range(256)}
    return None


def _named_coding(
    counts: Counter[int],
    nodata: set[int],
    classes: tuple[LabelClass, ...],
    mask: dict[int, int] | None,
    source: Path,
) -> LabelEncoding:
    """Colours go by colour. Numbers go by the classes' values, or else count from 0."""
    colors = [int(color_code(*label.rgb)) for label in classes]
    values = [label.value for label in classes if label.value is not None]
    is_colored = max(counts, default=0) >= COLOR or (max(colors) < COLOR and not values)
    if mask and len(classes) == 2 and not values and not counts.keys() & {*colors} - {0}:
        return LabelEncoding("cover", classes, mask)
    codes = colors if is_colored else values or list(range(len(classes)))
    stray = Counter(
        {code: counts[code] for code in counts.keys() - nodata - {0, IGNORE_INDEX, *codes}}
    )
    if is_colored and stray.total() > _MAX_STRAY_SHARE * counts.total():
        raise RsnasError(
            f"{source}: {stray.total() / counts.total():.0%} of the label pixels match no class "
            f"({_commonest(stray)}); give every class its colour in --classes, as water=#0000ff"
        )
    if not is_colored and not values and (stray or 0 in nodata):
        raise RsnasError(
            f"{source}: its values ({_commonest(counts)}) do not count {len(classes)} classes "
            "from 0; give every class its value in --classes, as water=1,forest=2"
        )
    table = {code: index for index, code in enumerate(codes)}
    return LabelEncoding("cover", classes, table, stray_pixels=stray.total())


def _unnamed_coding(counts: Counter[int], nodata: set[int], source: Path) -> LabelEncoding:
    if any(code >= COLOR for code in counts):
        raise RsnasError(
            f"{source}: the labels are colours ({_commonest(counts)}); name them with --classes, "
            "as gid5, gid15 or water=#0000ff,forest=#00ff00"
        )
    values = sorted(counts.keys() - nodata - {IGNORE_INDEX})
    if not 2 <= len(values) < IGNORE_INDEX:
        raise RsnasError(
            f"{source}: the labels hold {len(values)} different values, not 2 to 254 classes; "
            "if each value is one building, pass --kind buildings"
        )
    classes = colored([f"class {value}" for value in values], values)
    return LabelEncoding("cover", classes, {value: index for index, value in enumerate(values)})


def _commonest(counts: Counter[int]) -> str:
    return ", ".join(describe_code(code) for code, _ in counts.most_common(8))
