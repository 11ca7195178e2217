"""Unpack the images and sidecars of a package's .tar.gz, trusting nothing in it."""

import gzip
import logging
import math
import shutil
import tarfile
import zlib
from pathlib import Path, PurePosixPath

from rsnas.errors import (
    DISK_FULL_ERRNOS,
    GB,
    MAX_MEMBERS,
    MAX_UNPACKED_BYTES,
    MB,
    RsnasError,
    UnpackError,
    first_line,
)
from rsnas.imagery.gaofen.members import member_name

_CHUNK_BYTES = 2**20
# All the headers of one member. Real ones take a few kB.
_MAX_HEADER_BYTES = 2**17

_log = logging.getLogger(__name__)


def unpack(archive: Path, folder: Path) -> None:
    """Write an archive's TIFF, RPB and XML members straight into `folder`, by their bare names.

    Raises:
        UnpackError: If the disk has no room.
        RsnasError: If the archive is damaged or too large, or has an unsafe member.
    """
    _require_space(archive, folder, needed=archive.stat().st_size)
    position = "at its start"
    total_bytes = 0
    try:
        with _BoundedGzipFile(archive) as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
            for count, member in enumerate(tar, start=1):
                position = f"in {member.name!r}"
                total_bytes += member.size
                if total_bytes > MAX_UNPACKED_BYTES or count > MAX_MEMBERS or member.size < 0:
                    raise _limit_error(archive, member.name)
                stream.end = member.offset_data + member.size + _MAX_HEADER_BYTES
                if name := _name_to_extract(archive, member):
                    _extract(tar, member, folder / name, archive=archive)
            # gzip verifies its checksum only at the end of the stream.
            stream.end = math.inf
            while stream.read(_CHUNK_BYTES):
                if stream.tell() > MAX_UNPACKED_BYTES:
                    raise _limit_error(archive, "its padding")
    except (EOFError, tarfile.TarError, gzip.BadGzipFile, zlib.error) as error:
        raise RsnasError(
            f"{archive}: is cut off or damaged {position} ({first_line(error)}); download it again"
        ) from error
    except OSError as error:
        if error.errno in DISK_FULL_ERRNOS:
            raise UnpackError(archive, folder.parent, str(error.strerror)) from error
        raise RsnasError(
            f"{archive}: cannot be unpacked {position} ({error.strerror}); check its permissions"
        ) from error
    _log.info("%s: unpacked %.0f MB into %s", archive, total_bytes / MB, folder)


class _BoundedGzipFile(gzip.GzipFile):
    """Refuses to read past `end`, because tarfile loads a member's headers, whatever their size.

    A limit on each read would not do: newer versions of tarfile load them piece by piece.
    """

    end: float = _MAX_HEADER_BYTES

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= self.end - self.tell():
            raise tarfile.ReadError("a header is too large")
        return super().read(size)


def _name_to_extract(archive: Path, member: tarfile.TarInfo) -> str | None:
    """Return the bare name of a TIFF, RPB or XML member, or else None. Refuse an unsafe member."""
    path = PurePosixPath(member.name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or ":" in path.name:
        raise RsnasError(
            f"{archive}: member {member.name!r} points outside the archive; "
            "get the package from its source"
        )
    if member.isdir() or path.name.startswith(".") or member_name(Path(path.name)) is None:
        return None
    if not member.isfile():
        raise RsnasError(
            f"{archive}: member {member.name!r} is a link or a device, not a file; "
            "pack the file itself"
        )
    return path.name


def _extract(tar: tarfile.TarFile, member: tarfile.TarInfo, target: Path, *, archive: Path) -> None:
    if target.exists():
        raise RsnasError(
            f"{archive}: holds {target.name!r} twice; unpack it and name the right folder"
        )
    _require_space(archive, target.parent, needed=member.size)
    content = tar.extractfile(member)
    assert content is not None  # the member is a regular file
    with target.open("xb") as file:
        shutil.copyfileobj(content, file, _CHUNK_BYTES)


def _require_space(archive: Path, folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if free < needed:
        reason = f"it needs at least {needed / MB:,.0f} MB more, with {free / MB:,.0f} MB free"
        # `folder` itself is temporary, and will be gone when the message is read.
        raise UnpackError(archive, folder.parent, reason)


def _limit_error(archive: Path, name: str) -> RsnasError:
    return RsnasError(
        f"{archive}: at {name!r} it passes the limit of {MAX_UNPACKED_BYTES / GB:g} GB or "
        f"{MAX_MEMBERS} members; if you trust it, unpack it and name the folder"
    )
