"""The records of `classify` as a CSV file that a spreadsheet opens safely."""

import csv
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rsnas.batch import Record
from rsnas.errors import RsnasError, as_write_error
from rsnas.files import OutputGuard
from rsnas.publishing import drafts

# A cell that begins with one of these, or with its full-width form, is run as a formula.
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


class _NothingLabelledError(Exception):
    """Abandons the draft, so that an earlier table stays. The records say what failed."""


def written_to_csv(
    records: Iterator[Record], path: Path, top: int, overwrite: bool, model: Path
) -> Iterator[Record]:
    """Pass the records on. The file appears after the last of them."""
    if path.is_dir():
        raise RsnasError(f"{path}: is a folder, but a CSV file goes here; change -o")
    guard, statuses = OutputGuard(overwrite, [model]), set()
    ranked = [f"{name}_{rank}" for rank in range(2, top + 1) for name in ("label", "score")]
    try:
        with (
            suppress(_NothingLabelledError),
            drafts(path.parent, [path.name], lambda: guard.check(path)) as folder,
            # Without the byte order mark, Excel reads names in the local code page.
            (folder / path.name).open("w", -1, "utf-8-sig", "backslashreplace", "") as file,
        ):
            table = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
            table.writerow(["input", "status", "label", "score", *ranked, "message"])
            for record in records:
                if record["status"] == "failed" and _is_same(record["input"], path):
                    OutputGuard(overwrite, [path]).protect_inputs(path)
                table.writerow(_row(record, top))
                statuses.add(record["status"])
                yield record
            if statuses == {"failed"}:
                raise _NothingLabelledError
    except OSError as error:
        raise as_write_error(error, path) or error from None


def _is_same(name: str, path: Path) -> bool:
    return os.path.realpath(name) == os.path.realpath(path)


def _row(record: Record, top: int) -> list[str | float]:
    best: list[str | float] = []
    for entry in record.get("top", ()):
        best += [_as_text(entry["label"]), round(entry["score"], 6)]
    message = record.get("error") or record.get("warning", "")
    return [
        _as_text(record["input"]),
        record["status"],
        *(best or [""] * 2 * top),
        _as_text(message),
    ]


def _as_text(cell: str) -> str:
    is_formula = cell.startswith(("\t", "\r")) or cell.lstrip().startswith(_FORMULA_STARTS)
    return f"'{cell}" if is_formula else cell
