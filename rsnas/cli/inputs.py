"""The inputs of a command: paths, URLs, and lists of them on stdin."""

import codecs
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from rsnas.errors import UsageError
from rsnas.utils.paths import Source, as_source


def read_inputs(arguments: Iterable[str]) -> Iterator[Source]:
    """Yield the inputs that the arguments name. A `-` stands for the lines of stdin."""
    for argument in arguments:
        if argument == "-":
            yield from _read_stdin()
        else:
            yield as_source(argument)


def _read_stdin() -> Iterator[Source]:
    for text in codecs.iterdecode(sys.stdin.buffer, "utf-8-sig", "surrogateescape"):
        if "\0" in text:
            raise UsageError(
                "the list on stdin is not UTF-8 with a path on each line; save it as UTF-8, "
                "and give find no -print0"
            )
        for line in re.split("[\r\n]", text):
            if source := _parse_line(line):
                yield source


def _parse_line(line: str) -> Source | None:
    """Take a line as it stands if it names a file, or else as a spreadsheet or Windows meant it."""
    if os.path.lexists(line):
        return Path(line)
    name = line.strip("\ufeff").rstrip().rstrip(",;\t").strip()
    if re.fullmatch('".*"', name):
        name = name[1:-1].replace('""', '"').strip()
    with_slashes = name.replace("\\", "/")
    if not os.path.lexists(name) and os.path.lexists(with_slashes):
        name = with_slashes
    return as_source(name) if name else None
