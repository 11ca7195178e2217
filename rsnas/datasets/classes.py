"""Parse the options that describe labels, and match, name and colour their classes."""

import colorsys
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rsnas.card import BUILDING_CLASSES, IGNORE_INDEX, Kind, LabelClass
from rsnas.datasets.class_file import read_class_file
from rsnas.errors import RsnasError, UsageError

# The classes of the Gaofen Image Dataset (GID), with the colours of its label images.
_PRESETS = {
    "gid5": "built-up=#ff0000,farmland=#00ff00,forest=#00ffff,meadow=#ffff00,water=#0000ff",
    "gid15": (
        "industrial=#c80000,urban residential=#fa0096,rural residential=#c89696,traffic=#fa9696,"
        "paddy=#00c800,irrigated=#96fa00,dry cropland=#96c896,garden=#c800c8,"
        "arbor woodland=#9600fa,shrub=#9696fa,natural grassland=#fac800,"
        "artificial grassland=#c8c800,river=#0000c8,lake=#0096c8,pond=#00c8fa"
    ),
}
_CLASS_FILE_SUFFIXES = (".csv", ".tsv", ".txt")
# What databases and spreadsheets write for no value, and Labelme's name for ground to ignore.
_NO_CLASS = ("", "null", "<null>", "nan", "ignore")
# The golden angle, as a fraction of the colour wheel.
_HUE_STEP = 0.381966
_SATURATION = 0.75
_BRIGHTNESS = 0.9


@dataclass(frozen=True)
class LabelSpec:
    """What the user says about the labels. Whatever is None is inferred from the labels.

    Attributes:
        kind: Whether they show buildings or land cover.
        classes: The classes, in the order of their indices.
        field: The field of a vector file that holds each polygon's class.
        encoding: The text encoding of the class names.
        are_classes_assumed: Whether `classes` are a prediction's, and were not given by the user.
    """

    kind: Kind | None = None
    classes: tuple[LabelClass, ...] | None = None
    field: str | None = None
    encoding: str | None = None
    are_classes_assumed: bool = False

    @classmethod
    def parse(
        cls,
        kind: Kind | None = None,
        classes: str | None = None,
        field: str | None = None,
        encoding: str | None = None,
    ) -> Self:
        """Make a spec from the values of `--kind`, `--classes`, `--label-field` and `--encoding`.

        `classes` is `gid5`, `gid15`, the path of a CSV file, or a comma-separated list of `NAME`,
        `NAME=VALUE` or `NAME=#RRGGBB`.
        """
        if kind == "buildings" and (classes or field):
            raise UsageError("--kind buildings has one class; drop --classes and --label-field")
        if not classes:
            return cls(kind, field=field, encoding=encoding)
        looks_like_path = "/" in classes and "," not in classes
        if looks_like_path or classes.lower().endswith(_CLASS_FILE_SUFFIXES):
            return cls("cover", _classes_from_file(Path(classes)), field, encoding=encoding)
        return cls(
            "cover", _classes_from_list(_PRESETS.get(classes, classes)), field, encoding=encoding
        )


def class_key(name: str) -> str:
    """Return what the spellings of one class share, or "" for a text that names no class.

    Case, Unicode normalisation, and the choice of spaces or underscores do not matter.
    """
    key = " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())
    return "" if key in _NO_CLASS else key


def find_class(text: str, classes: Sequence[LabelClass]) -> int | None:
    """Return the index of the class with this name, in any spelling, or else with this value."""
    names = [label.name for label in classes]
    if text in names:
        return names.index(text)
    keys = [class_key(name) for name in names]
    values = [str(label.value) if label.value is not None else "" for label in classes]
    key = class_key(text)
    return next((known.index(key) for known in (keys, values) if key and key in known), None)


def distinct_names(texts: Iterable[str]) -> list[str]:
    """Return the commonest spelling of each class, in order of name, with "2" before "10"."""
    counts = Counter(texts)
    spelling_of = {class_key(text): text for text in sorted(counts, key=lambda t: (counts[t], t))}
    keys = sorted(spelling_of.keys() - {""}, key=lambda key: (len(key) * key.isdigit(), key))
    return [spelling_of[key] for key in keys]


def background_index(classes: Sequence[LabelClass]) -> int:
    """Return the index of the class that is called background, or else `IGNORE_INDEX`."""
    index = find_class(BUILDING_CLASSES[0].name, classes)
    return IGNORE_INDEX if index is None else index


def unnamed_class(value: int) -> str:
    """Return the name of a class of which only its value in the labels is known."""
    return f"class {value}"


def classes_from_names(names: Sequence[str], values: Sequence[int] = ()) -> tuple[LabelClass, ...]:
    """Make classes with default colours, whose hues stay far apart however many there are.

    Args:
        names: The class names. One that is called `background` is black.
        values: The value of each class in the labels, if that is not its index.
    """
    return tuple(
        LabelClass(
            name=name, color=_default_color(name, index), value=values[index] if values else None
        )
        for index, name in enumerate(names)
    )


def _default_color(name: str, index: int) -> str:
    background = BUILDING_CLASSES[0]
    if name == background.name:
        return background.color
    channels = colorsys.hsv_to_rgb(index * _HUE_STEP % 1, _SATURATION, _BRIGHTNESS)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


def _classes_from_file(path: Path) -> tuple[LabelClass, ...]:
    rows = read_class_file(path)
    if not 2 <= len(rows) < IGNORE_INDEX:
        raise RsnasError(f"{path}: must list 2 to 254 classes, one a line, but has {len(rows)}")
    return tuple(
        LabelClass(
            name=row.name, color=row.color or _default_color(row.name, index), value=row.value
        )
        for index, row in enumerate(rows)
    )


def _classes_from_list(text: str) -> tuple[LabelClass, ...]:
    entries = [entry.partition("=") for entry in text.split(",")]
    names = [name.strip() for name, _, _ in entries]
    codes = [code.strip().lower() for _, _, code in entries]
    has_distinct_names = all(names) and len(set(names)) == len(names)
    if not has_distinct_names or not 2 <= len(names) < IGNORE_INDEX:
        raise UsageError(
            "--classes takes gid5, gid15, a .csv file, or 2 to 254 different names with commas"
        )
    if not any(codes):
        return classes_from_names(names)
    if len(set(codes)) == len(names):
        if all(re.fullmatch(r"-?\d{1,9}", code) for code in codes):
            return classes_from_names(names, [int(code) for code in codes])
        if all(re.fullmatch("#[0-9a-f]{6}", code) for code in codes):
            return tuple(
                LabelClass(name=name, color=code) for name, code in zip(names, codes, strict=True)
            )
    raise UsageError(
        "--classes needs its own value or colour for each name: water=1 or water=#0000ff"
    )
