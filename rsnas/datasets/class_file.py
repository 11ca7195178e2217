"""Read a list of classes from a CSV file, as a person or a spreadsheet saves it.

The delimiter is the commonest of comma, semicolon and tab. Columns are found by their headings.
Without a header, each cell is told by its form: an integer, a `#rrggbb` colour, or else a name.
A file that could be read in two ways is refused.
"""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rsnas.errors import MAX_CLASS_FILE_BYTES, RsnasError, require_size
from rsnas.utils.paths import require_file

# The headings that each column may have, in order of preference.
_HEADINGS = {
    "name": ("name", "classname", "class", "label", "category"),
    "value": ("value", "pixelvalue", "classvalue", "code", "id", "classid", "index"),
    "color": ("colour", "color", "hex"),
    "red": ("r", "red"),
    "green": ("g", "green"),
    "blue": ("b", "blue"),
}
_DELIMITERS = ",;\t"
# Spreadsheets may write 10 as "10.0" or "10,00". "1.000" is left out, since it may mean 1000.
_INTEGER = re.compile(r"([-+]?\d{1,9})(?:[.,]0{1,2})?")
_HEX_COLOR = re.compile("#?[0-9a-fA-F]{6}")


class ClassRow(NamedTuple):
    """One class of a class file.

    Attributes:
        name: The class name.
        value: Its value in the labels, if the file gives values.
        color: Its colour as lower-case `#rrggbb`, if the file gives colours.
    """

    name: str
    value: int | None
    color: str | None


class _Line(NamedTuple):
    number: int
    cells: list[str]


def read_class_file(path: Path) -> list[ClassRow]:
    """Read the classes of a CSV file, in the file's order.

    Names, values and colours are unique. Either every class has a value or none has, and the same
    holds for colours.
    """
    rows = {}
    for line_number, cells in _cells_by_field(path):
        try:
            rows[line_number] = _parse_row(cells)
        except ValueError as error:
            raise RsnasError(f"{path}: line {line_number}: {error}") from error
    for field in ClassRow._fields:
        _check_unique_and_complete(rows, field, path)
    return list(rows.values())


def _cells_by_field(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each class's line number, and its cells under the keys of `_HEADINGS`."""
    lines = _read_lines(path)
    for index, header in enumerate(lines):
        body = lines[index + 1 :]
        columns = _find_columns(header, body[0] if body else None)
        # A title may precede the header. But below the first line, a lone "label" or "class" is
        # more likely the name of a class.
        may_be_header = index == 0 or len(columns) > 1 or header.cells[0].lower() == "name"
        if "name" in columns and may_be_header:
            for line in body:
                yield line.number, _cells_by_column(line, columns, path)
            return
    for line in lines:
        yield line.number, _cells_by_form(line, path)


def _read_lines(path: Path) -> list[_Line]:
    """Return the lines that are not blank, with the white space in each cell collapsed."""
    require_file(path)
    require_size(path, MAX_CLASS_FILE_BYTES, "give a CSV file with a line for each class")
    try:
        text = unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig"))
        delimiter = max(_DELIMITERS, key=text.count)
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        lines = [_Line(reader.line_num, [" ".join(cell.split()) for cell in row]) for row in reader]
    except (UnicodeDecodeError, csv.Error) as error:
        raise RsnasError(f"{path}: is not CSV in UTF-8; save it as CSV UTF-8") from error
    return [line for line in lines if any(line.cells)]


def _find_columns(header: _Line, next_line: _Line | None) -> dict[str, int]:
    """Return the column of each field that `header` has a known heading for."""
    headings = [re.sub(r"[\W_]", "", cell.lower()) for cell in header.cells]
    candidates = {
        field: [headings.index(heading) for heading in known if heading in headings]
        for field, known in _HEADINGS.items()
    }
    # Under the header "class,name", the class is the value.
    if len(candidates["name"]) > 1:
        column = candidates["name"][1]
        if next_line is None or _INTEGER.fullmatch(_cell(next_line, column)):
            candidates["value"].append(column)
    return {field: columns[0] for field, columns in candidates.items() if columns}


def _cells_by_column(line: _Line, columns: dict[str, int], path: Path) -> dict[str, str]:
    if len(columns) == 1:
        # Values or colours under an unknown heading must not be skipped as if they were notes.
        for column, cell in enumerate(line.cells):
            if cell and column != columns["name"] and _field_by_form(cell) != "name":
                raise _unclear_columns_error(path, line)
    return {field: _cell(line, column) for field, column in columns.items()}


def _cells_by_form(line: _Line, path: Path) -> dict[str, str]:
    filled = [cell for cell in line.cells if cell]
    cells = {_field_by_form(cell): cell for cell in filled}
    if len(cells) != len(filled):
        raise _unclear_columns_error(path, line)
    return cells


def _field_by_form(cell: str) -> str:
    if _INTEGER.fullmatch(cell):
        return "value"
    return "color" if cell.startswith("#") else "name"


def _cell(line: _Line, column: int) -> str:
    return line.cells[column] if column < len(line.cells) else ""


def _unclear_columns_error(path: Path, line: _Line) -> RsnasError:
    return RsnasError(
        f"{path}: line {line.number}: its columns are unclear; head them name,value,colour"
    )


def _parse_row(cells: dict[str, str]) -> ClassRow:
    name = cells.get("name")
    if not name:
        raise ValueError("the class has no name; give it one")
    color = _parse_color(cells)
    value = _parse_integer(cells["value"]) if cells.get("value") else None
    return ClassRow(name, value, color)


def _parse_color(cells: dict[str, str]) -> str | None:
    """Return the colour from its own column, or else from those for red, green and blue."""
    channels = [_parse_integer(cells[band]) for band in ("red", "green", "blue") if cells.get(band)]
    if color := cells.get("color"):
        if not _HEX_COLOR.fullmatch(color):
            raise ValueError(f"'{color}' is not a colour; write it as #0000ff")
        return "#" + color.removeprefix("#").lower()
    if not channels:
        return None
    if len(channels) != 3 or not all(0 <= channel <= 255 for channel in channels):
        raise ValueError(f"{channels} is not a colour; give red, green and blue from 0 to 255")
    return "#" + bytes(channels).hex()


def _parse_integer(cell: str) -> int:
    match = _INTEGER.fullmatch(cell)
    if not match:
        raise ValueError(f"'{cell}' is not an integer; give the class's value in the labels")
    return int(match[1])


def _check_unique_and_complete(rows: dict[int, ClassRow], field: str, path: Path) -> None:
    line_of: dict[object, int] = {}
    for line_number, row in rows.items():
        entry = getattr(row, field)
        if entry in line_of:
            raise RsnasError(
                f"{path}: lines {line_of[entry]} and {line_number} have the {field} {entry}; give "
                "each class its own"
            )
        if entry is not None:
            line_of[entry] = line_number
    lines_without = rows.keys() - line_of.values()
    if line_of and lines_without:
        raise RsnasError(
            f"{path}: line {min(lines_without)} has no {field}; give one for every class or for "
            "none, under the header name,value,colour"
        )
