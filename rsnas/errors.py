"""Errors that the user can mend. Each message is one line: the file, the cause and the remedy.

The largest files that are read. Each is above what users bring; docs/limits.md lists them.
"""

import errno
import os
from pathlib import Path

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class RsnasError(Exception):
    """An input cannot be used, or an output cannot be written."""


class UsageError(RsnasError):
    """The options are wrong, whatever the inputs hold."""


class WriteError(RsnasError):
    """The disk is at fault, not the input."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause)
        self.path = path
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.path}: cannot be written ({self.cause}); free some space, or change -o"


def as_write_error(error: OSError, path: Path) -> WriteError | None:
    return WriteError(path, os.strerror(error.errno)) if error.errno in NO_ROOM else None


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


MB, GB = 10**6, 10**9

MAX_SIDE = 1_000_000
MAX_BANDS = 512
MAX_RASTER_XML_BYTES = 256 * MB  # a VRT of 100,000 sheets is about 150 MB
MAX_GAOFEN_XML_BYTES = 2 * MB  # real ones are a few kB
MAX_TEXT_VECTOR_BYTES = 4 * GB  # the footprints of California are about 3.5 GB of GeoJSON
MAX_UNPACKED_BYTES = 16 * GB  # a GF-2 package is 2 GB in about 20 members
MAX_MEMBERS = 1000
MAX_MODEL_BYTES = 2 * GB  # about all that one ONNX file can hold
MAX_CLASS_FILE_BYTES = MB
MAX_DOCUMENT_BYTES = 16 * MB  # real ones are a few kB


def require_size(path: Path, limit: int, remedy: str) -> None:
    """Refuse a file by its size alone, before anything parses it."""
    if path.is_file() and (size := path.stat().st_size) > limit:
        raise RsnasError(
            f"{path}: is {describe_bytes(size)}, over the limit of {describe_bytes(limit)} for "
            f"such a file; {remedy}"
        )


def describe_bytes(size: int) -> str:
    return f"{size / GB:,.4g} GB" if size >= GB else f"{size / MB:.4g} MB"
