"""Class names and colours, as the user gives them."""

import colorsys
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rsnas.card import BUILDING_CLASSES, IGNORED, Kind, LabelClass
from rsnas.datasets.class_file import read_class_file
from rsnas.errors import RsnasError, UsageError

_BUILT_IN = {
    "gid5": "built-up=#ff0000,farmland=#00ff00,forest=#00ffff,meadow=#ffff00,water=#0000ff",
    "gid15": (
        "industrial=#c80000,urban residential=#fa0096,rural residential=#c89696,traffic=#fa9696,"
        "paddy=#00c800,irrigated=#96fa00,dry cropland=#96c896,garden=#c800c8,"
        "arbor woodland=#9600fa,shrub=#9696fa,natural grassland=#fac800,"
        "artificial grassland=#c8c800,river=#0000c8,lake=#0096c8,pond=#00c8fa"
    ),
}
_FILE_SUFFIXES = (".csv", ".tsv", ".txt")
_GOLDEN_TURN = 0.381966


@dataclass(frozen=True)
class LabelOptions:
    """What the user says about labels. Whatever is None is worked out from the labels."""

    kind: Kind | None = None
    classes: tuple[LabelClass, ...] | None = None
    field: str | None = None  # of a vector file, holding the class

    @classmethod
    def parse(
        cls, kind: Kind | None = None, classes: str | None = None, field: str | None = None
    ) -> "LabelOptions":
        """`classes` is gid5, gid15, a CSV file, or a list of NAME, NAME=VALUE or NAME=#RRGGBB."""
        if kind == "buildings" and (classes or field):
            raise UsageError("--kind buildings has one class; drop --classes and --label-field")
        if not classes:
            return cls(kind, field=field)
        if classes.lower().endswith(_FILE_SUFFIXES) or ("," not in classes and "/" in classes):
            return cls("cover", _classes_in(Path(classes)), field)
        return cls("cover", _parse_classes(_BUILT_IN.get(classes, classes)), field)


def _classes_in(path: Path) -> tuple[LabelClass, ...]:
    rows = read_class_file(path)
    if not 2 <= len(rows) < IGNORED:
        raise RsnasError(f"{path}: must list 2 to 254 classes, one a line, but has {len(rows)}")
    return tuple(
        LabelClass(name=row.name, colour=row.colour or label.colour, value=row.value)
        for row, label in zip(rows, coloured([row.name for row in rows]), strict=True)
    )


def _parse_classes(text: str) -> tuple[LabelClass, ...]:
    entries = [entry.partition("=") for entry in text.split(",")]
    names = [name.strip() for name, _, _ in entries]
    marks = [mark.strip().lower() for _, _, mark in entries]
    if not 2 <= len(set(names)) == len(names) < IGNORED or not all(names):
        raise UsageError(
            "--classes takes gid5, gid15, a .csv file, or 2 to 254 different names with commas"
        )
    if not any(marks):
        return coloured(names)
    if len(set(marks)) == len(names):
        if all(re.fullmatch(r"-?\d{1,9}", mark) for mark in marks):
            return coloured(names, list(map(int, marks)))
        if all(re.fullmatch("#[0-9a-f]{6}", mark) for mark in marks):
            return tuple(LabelClass(name=n, colour=c) for n, c in zip(names, marks, strict=True))
    raise UsageError(
        "--classes needs its own value or colour for each name: water=1 or water=#0000ff"
    )


def coloured(names: Sequence[str], values: Sequence[int] = ()) -> tuple[LabelClass, ...]:
    """Classes with hues that stay far apart however many there are."""

    def colour(index: int) -> str:
        if names[index] == BUILDING_CLASSES[0].name:
            return BUILDING_CLASSES[0].colour
        channels = colorsys.hsv_to_rgb(index * _GOLDEN_TURN % 1, 0.75, 0.9)
        return "#" + bytes(round(255 * channel) for channel in channels).hex()

    return tuple(
        LabelClass(name=name, colour=colour(index), value=values[index] if values else None)
        for index, name in enumerate(names)
    )
