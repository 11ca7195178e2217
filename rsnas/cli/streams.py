"""Keep stdout for records, and write lines whole, since other processes may share the pipe."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import TextIO


@contextmanager
def private_stdout() -> Iterator[TextIO]:
    """Yield the only way to stdout. Whatever else is printed, by Python or C, goes to stderr."""
    records: TextIO = sys.stdout
    is_real = records is sys.__stdout__
    if not records:  # closed by the shell
        records = open(os.devnull, "w")  # noqa: PTH123, SIM115
    elif is_real:
        records.flush()
        records = os.fdopen(os.dup(1), "w", encoding=records.encoding, errors="backslashreplace")
        # For good, because C libraries empty their buffers only at exit.
        with suppress(OSError):
            os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield records
    finally:
        if records is not sys.stdout:
            with suppress(OSError):  # what a closed pipe left unwritten
                records.close()


def say(message: str) -> None:
    """Nobody reading stderr is no reason to stop."""
    with suppress(OSError, AttributeError):
        sys.stderr.write(f"rsnas: {message}\n")
        sys.stderr.flush()
