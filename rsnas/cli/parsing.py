"""Values as people type them."""

import codecs
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import typer

from rsnas.errors import UsageError
from rsnas.utils.paths import as_input

_SECONDS = {"s": 1, "m": 60, "h": 3600}
_MULTIPLES = {"": 1, "k": 1000, "m": 1_000_000}
_NUMBER = r"\d+(?:\.\d+)?"


def duration(text: str) -> float:
    """90s, 10m, 1.5h or 1h30m, in seconds."""
    if re.fullmatch(f"({_NUMBER}[smh])+", text):
        parts = re.findall(f"({_NUMBER})([smh])", text)
        if seconds := sum(float(number) * _SECONDS[unit] for number, unit in parts):
            return seconds
    raise typer.BadParameter("give a time with its unit, such as 90s, 10m or 1h30m")


def count(text: str) -> int:
    match = re.fullmatch(f"({_NUMBER})([km]?)", text.lower())
    if match and (number := round(float(match[1]) * _MULTIPLES[match[2]])):
        return number
    raise typer.BadParameter("give a number such as 250000, 250k or 1.5M")


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise typer.BadParameter("must be above zero")
    return float(text)


def numbers(text: str | None, option: str) -> tuple[float, ...] | None:
    try:
        return tuple(map(float, text.split(","))) if text else None
    except ValueError:
        raise UsageError(f"{option} takes numbers with commas between them") from None


def band_choice(text: str | None) -> list[int] | list[str] | None:
    if not text:
        return None
    entries = [entry.strip() for entry in text.split(",")]
    if all(entry.isdecimal() for entry in entries):
        return [int(entry) for entry in entries]
    if any(entry.isdecimal() for entry in entries):
        raise UsageError("--bands takes numbers, as 3,2,1, or names, as blue,green,red,nir")
    return entries


def with_stdin(inputs: list[Path]) -> Iterator[Path]:
    """Replace - by the paths listed on stdin, one a line."""
    for path in inputs:
        if str(path) != "-":
            yield path
            continue
        for text in codecs.iterdecode(sys.stdin.buffer, "utf-8-sig", "surrogateescape"):
            if "\0" in text:
                raise UsageError(
                    "the list on stdin is not UTF-8 with a path on each line; save it as UTF-8, "
                    "and give find no -print0"
                )
            yield from filter(None, map(_listed, re.split("[\r\n]", text)))


def _listed(line: str) -> Path | None:
    """A line as it stands if that names a file, or else as a spreadsheet or Windows meant it."""
    if os.path.lexists(line):
        return Path(line)
    name = line.strip("\ufeff").rstrip().rstrip(",;\t").strip()
    if re.fullmatch('".*"', name):
        name = name[1:-1].replace('""', '"').strip()
    if not os.path.lexists(name) and os.path.lexists(slashed := name.replace("\\", "/")):
        name = slashed
    return as_input(name) if name else None
