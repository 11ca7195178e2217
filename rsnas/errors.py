"""The errors that a user can fix, and the size limits on input files.

Each message is one line: the file, the cause and the remedy. Each limit is above what users bring;
docs/reference/inputs.md lists them.
"""

import errno
import os
from pathlib import Path

MB = 10**6
GB = 10**9

MAX_SIDE = 1_000_000  # pixels
MAX_BANDS = 512
MAX_SEGMENTED_PIXELS = 10**11  # 9,000 square kilometres at 0.3 m, and an hour of two cores
MAX_TURNED_PIXELS = 256_000_000  # the largest cameras take 200 million
MAX_RASTER_XML_BYTES = 256 * MB  # a VRT of 100,000 mosaic tiles is about 150 MB
MAX_GAOFEN_XML_BYTES = 2 * MB  # real ones are a few kB
MAX_TEXT_VECTOR_BYTES = 4 * GB  # the footprints of California are about 3.5 GB of GeoJSON
MAX_UNPACKED_BYTES = 16 * GB  # a GF-2 package is 2 GB
MAX_MEMBERS = 1000  # a GF-2 archive has about 20
MAX_MODEL_BYTES = 2 * GB  # about all that one ONNX file can hold
MAX_CLASS_FILE_BYTES = MB
MAX_DOCUMENT_BYTES = 16 * MB  # real ones are a few kB

# The error numbers of a full disk, an exceeded quota and a file that is too large.
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class RsnasError(Exception):
    """An input cannot be used, or an output cannot be written."""


class UsageError(RsnasError):
    """The options are wrong, whatever the inputs hold."""


class WriteError(RsnasError):
    """A file cannot be written because of the disk, and not because of the input.

    Attributes:
        path: What could not be written.
        cause: Why not, such as "No space left on device".
    """

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause)
        self.path = path
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.path}: cannot be written ({self.cause}); free some space, or change -o"


class UnpackError(WriteError):
    """The disk has no room to unpack an archive.

    The remedy does not offer `-o`, since a command without it unpacks in the temporary folder.

    Attributes:
        archive: The archive.
        path: The folder that it was to be unpacked in.
        reason: Why it could not be.
        cause: The reason with the archive's name, for a message about the result that needed it.
    """

    def __init__(self, archive: Path, path: Path, reason: str) -> None:
        super().__init__(path, f"unpacking {archive}: {reason}")
        # Unpickling, as of an error from a Dask worker, calls the class with these.
        self.args = (archive, path, reason)
        self.archive = archive
        self.reason = reason

    def __str__(self) -> str:
        return (
            f"{self.archive}: cannot be unpacked in {self.path} ({self.reason}); "
            "free some space on that disk"
        )


def as_write_error(error: OSError, path: Path) -> WriteError | None:
    """Return a `WriteError` about `path` if `error` means that the disk is full, or else None."""
    if error.errno not in DISK_FULL_ERRNOS:
        return None
    return WriteError(path, os.strerror(error.errno))


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error, to quote as the cause in a message."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def require_size(path: Path, limit: int, remedy: str) -> None:
    """Refuse a file of more than `limit` bytes, before anything parses it."""
    if not path.is_file():
        return
    size = path.stat().st_size
    if size > limit:
        raise RsnasError(
            f"{path}: is {describe_bytes(size)}, over the limit of {describe_bytes(limit)} for "
            f"such a file; {remedy}"
        )


def describe_bytes(size: int) -> str:
    """Format a number of bytes as decimal MB or GB, with up to four significant digits."""
    return f"{size / GB:,.4g} GB" if size >= GB else f"{size / MB:.4g} MB"
