"""Errors that the user can mend. Each message is one line: the file, the cause and the remedy."""

import errno
import os
from pathlib import Path
from typing import Self

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class RsnasError(Exception):
    """An input cannot be used, or an output cannot be written."""


class UsageError(RsnasError):
    """The options are wrong, whatever the inputs hold."""


class WriteError(RsnasError):
    """The disk is at fault, not the input."""

    @classmethod
    def of(cls, path: Path, cause: str) -> Self:
        return cls(f"{path}: cannot be written ({cause}); free some space, or change -o")

    def at(self, path: Path) -> Self:
        """The same, of the result rather than of some draft in a hidden folder."""
        _, words, rest = str(self).partition(": cannot be written (")
        return type(self)(f"{path}{words}{rest}") if words else self


def as_write_error(error: OSError, path: Path) -> WriteError | None:
    return WriteError.of(path, os.strerror(error.errno)) if error.errno in NO_ROOM else None


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__
