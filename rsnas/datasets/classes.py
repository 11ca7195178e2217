"""Read classes from a CSV file, as a person or a spreadsheet saves it.

Class names and colours, as the user gives them.
"""

import colorsys
import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rsnas.card import BUILDING_CLASSES, IGNORE_INDEX, Kind, LabelClass
from rsnas.errors import MAX_CLASS_FILE_BYTES, RsnasError, UsageError, require_size
from rsnas.utils.paths import require_file

# What a column may be called, the likeliest first.
_HEADINGS = {
    "name": ("name", "classname", "class", "label", "category"),
    "value": ("value", "pixelvalue", "classvalue", "code", "id", "classid", "index"),
    "color": ("colour", "color", "hex"),
    "red": ("r", "red"),
    "green": ("g", "green"),
    "blue": ("b", "blue"),
}
_WHOLE = re.compile(r"([-+]?\d{1,9})(?:[.,]0{1,2})?")
_COLOR = re.compile("#?[0-9a-fA-F]{6}")


class ClassRow(NamedTuple):
    name: str
    value: int | None
    color: str | None


def read_class_file(path: Path) -> list[ClassRow]:
    """Every class has a value or none has, and the same goes for colours."""
    rows = {}
    for line, cells in _named_cells(path):
        try:
            rows[line] = _class_row(cells)
        except ValueError as error:
            raise RsnasError(f"{path}: line {line}: {error}") from error
    for field in ClassRow._fields:
        seen: dict[object, int] = {}
        for line, row in rows.items():
            if (mark := getattr(row, field)) is not None and seen.setdefault(mark, line) != line:
                raise RsnasError(
                    f"{path}: lines {seen[mark]} and {line} have the {field} {mark}; give each "
                    "class its own"
                )
        if seen and (lacking := rows.keys() - seen.values()):
            raise RsnasError(
                f"{path}: line {min(lacking)} has no {field}; give one for every class or for "
                "none, under the header name,value,colour"
            )
    return list(rows.values())


def _named_cells(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Under a header, cells go by their column. Without one, they go by their look."""
    rows = _rows(path)
    for start, (_, header) in enumerate(rows):
        columns = _columns(header, [cells for _, cells in rows[start + 1 : start + 2]])
        if "name" in columns and (start == 0 or len(columns) > 1 or header[0].lower() == "name"):
            for line, cells in rows[start + 1 :]:
                # Values under a heading that is not known must not pass for notes.
                others = (cell for at, cell in enumerate(cells) if cell and at != columns["name"])
                if len(columns) == 1 and any(_look_of(cell) != "name" for cell in others):
                    raise _unclear(path, line)
                yield line, {field: "".join(cells[at : at + 1]) for field, at in columns.items()}
            return
    for line, cells in rows:
        named = {_look_of(cell): cell for cell in cells if cell}
        if len(named) != sum(map(bool, cells)):
            raise _unclear(path, line)
        yield line, named


def _unclear(path: Path, line: int) -> RsnasError:
    return RsnasError(f"{path}: line {line}: its columns are unclear; head them name,value,colour")


def _rows(path: Path) -> list[tuple[int, list[str]]]:
    require_file(path)
    require_size(path, MAX_CLASS_FILE_BYTES, "give a CSV file with a line for each class")
    try:
        text = unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig"))
        delimiter = max(",;\t", key=text.count)
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        rows = [(reader.line_num, [" ".join(cell.split()) for cell in row]) for row in reader]
    except (UnicodeDecodeError, csv.Error) as error:
        raise RsnasError(f"{path}: is not CSV in UTF-8; save it as CSV UTF-8") from error
    return [(line, cells) for line, cells in rows if any(cells)]


def _columns(header: list[str], below: list[list[str]]) -> dict[str, int]:
    plain = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
    found = {f: [plain.index(n) for n in names if n in plain] for f, names in _HEADINGS.items()}
    # In "class,name" the class is the number.
    found["value"] += [
        at
        for at in found["name"][1:2]
        if all(_WHOLE.fullmatch("".join(cells[at : at + 1])) for cells in below)
    ]
    return {field: places[0] for field, places in found.items() if places}


def _look_of(cell: str) -> str:
    return "value" if _WHOLE.fullmatch(cell) else "color" if cell[0] == "#" else "name"


def _class_row(cells: dict[str, str]) -> ClassRow:
    name, value, color = (cells.get(field, "") for field in ClassRow._fields)
    if not name:
        raise ValueError("the class has no name; give it one")
    channels = [_whole(cells[band]) for band in ("red", "green", "blue") if cells.get(band)]
    if channels and not color:
        if len(channels) != 3 or not all(0 <= channel <= 255 for channel in channels):
            raise ValueError(f"{channels} is no colour; give red, green and blue from 0 to 255")
        color = bytes(channels).hex()
    if color and not _COLOR.fullmatch(color):
        raise ValueError(f"'{color}' is no colour; write it as #0000ff")
    return ClassRow(
        name, _whole(value) if value else None, f"#{color[-6:].lower()}" if color else None
    )


def _whole(cell: str) -> int:
    if not (match := _WHOLE.fullmatch(cell)):
        raise ValueError(f"'{cell}' is no whole number; give the class's value in the labels")
    return int(match[1])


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
class LabelSpec:
    """What the user says about labels. Whatever is None is worked out from the labels."""

    kind: Kind | None = None
    classes: tuple[LabelClass, ...] | None = None
    field: str | None = None  # of a vector file, holding the class

    @classmethod
    def parse(
        cls, kind: Kind | None = None, classes: str | None = None, field: str | None = None
    ) -> "LabelSpec":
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
    if not 2 <= len(rows) < IGNORE_INDEX:
        raise RsnasError(f"{path}: must list 2 to 254 classes, one a line, but has {len(rows)}")
    return tuple(
        LabelClass(name=row.name, color=row.color or label.color, value=row.value)
        for row, label in zip(rows, colored([row.name for row in rows]), strict=True)
    )


def _parse_classes(text: str) -> tuple[LabelClass, ...]:
    entries = [entry.partition("=") for entry in text.split(",")]
    names = [name.strip() for name, _, _ in entries]
    marks = [mark.strip().lower() for _, _, mark in entries]
    if not 2 <= len(set(names)) == len(names) < IGNORE_INDEX or not all(names):
        raise UsageError(
            "--classes takes gid5, gid15, a .csv file, or 2 to 254 different names with commas"
        )
    if not any(marks):
        return colored(names)
    if len(set(marks)) == len(names):
        if all(re.fullmatch(r"-?\d{1,9}", mark) for mark in marks):
            return colored(names, list(map(int, marks)))
        if all(re.fullmatch("#[0-9a-f]{6}", mark) for mark in marks):
            return tuple(LabelClass(name=n, color=c) for n, c in zip(names, marks, strict=True))
    raise UsageError(
        "--classes needs its own value or colour for each name: water=1 or water=#0000ff"
    )


def colored(names: Sequence[str], values: Sequence[int] = ()) -> tuple[LabelClass, ...]:
    """Classes with hues that stay far apart however many there are."""

    def color(index: int) -> str:
        if names[index] == BUILDING_CLASSES[0].name:
            return BUILDING_CLASSES[0].color
        channels = colorsys.hsv_to_rgb(index * _GOLDEN_TURN % 1, 0.75, 0.9)
        return "#" + bytes(round(255 * channel) for channel in channels).hex()

    return tuple(
        LabelClass(name=name, color=color(index), value=values[index] if values else None)
        for index, name in enumerate(names)
    )
