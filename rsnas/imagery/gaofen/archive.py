"""Unpack the members that matter from a package's .tar.gz, trusting nothing in it."""

import gzip
import shutil
import tarfile
import zlib
from pathlib import Path, PurePosixPath

from rsnas.errors import (
    MAX_MEMBERS,
    MAX_UNPACKED_BYTES,
    NO_ROOM,
    RsnasError,
    WriteError,
    first_line,
)
from rsnas.imagery.gaofen.members import member_name

_CHUNK_BYTES = 2**20


class _SmallReads(gzip.GzipFile):
    """tarfile reads an extended header whole, however large it claims to be."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= _CHUNK_BYTES:
            raise tarfile.ReadError("a header is too large")
        return super().read(size)


def unpack(archive: Path, folder: Path) -> None:
    """Write the TIFF, RPB and XML members straight into `folder`, under their bare names."""
    _require_space(archive, folder, archive.stat().st_size)
    place, total = "at its start", 0
    try:
        with _SmallReads(archive) as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
            for count, member in enumerate(tar, 1):
                place, total = f"in {member.name!r}", total + member.size
                if total > MAX_UNPACKED_BYTES or count > MAX_MEMBERS or member.size < 0:
                    raise _too_large(archive, member.name)
                if name := _wanted_name(archive, member):
                    if (folder / name).exists():
                        raise RsnasError(
                            f"{archive}: holds {name!r} twice; unpack it and name the right folder"
                        )
                    _require_space(archive, folder, member.size)
                    with (folder / name).open("xb") as target:
                        shutil.copyfileobj(tar.extractfile(member), target, _CHUNK_BYTES)  # type: ignore[arg-type]
            # gzip checks its sum only at the end of the stream.
            while stream.read(_CHUNK_BYTES):
                if stream.tell() > MAX_UNPACKED_BYTES:
                    raise _too_large(archive, "its padding")
    except (EOFError, tarfile.TarError, gzip.BadGzipFile, zlib.error) as error:
        raise RsnasError(
            f"{archive}: is cut off or damaged {place} ({first_line(error)}); download it again"
        ) from error
    except OSError as error:
        if error.errno in NO_ROOM:
            raise WriteError(folder.parent, f"{error.strerror}, unpacking {archive}") from error
        raise RsnasError(
            f"{archive}: cannot be unpacked {place} ({error.strerror}); check its permissions"
        ) from error


def _wanted_name(archive: Path, member: tarfile.TarInfo) -> str | None:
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


def _require_space(archive: Path, folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise WriteError(
            folder.parent,
            f"unpacking {archive} needs at least {needed / 1e6:,.0f} MB more, and "
            f"{free / 1e6:,.0f} MB are free",
        )


def _too_large(archive: Path, name: str) -> RsnasError:
    return RsnasError(
        f"{archive}: at {name!r} it passes the limit of {MAX_UNPACKED_BYTES / 1e9:g} GB or "
        f"{MAX_MEMBERS} members; if you trust it, unpack it and name the folder"
    )
