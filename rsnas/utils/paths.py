"""Inputs named by http(s) URL. They pass wherever a path does, and never show their secrets.

The entries of folders as people keep them.

Local paths spelt so that GDAL's bindings take them literally.
"""

import os
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from rsnas.errors import RsnasError, UsageError


@dataclass(frozen=True)
class Url:
    """An input that is named by an http(s) URL.

    It prints without its query and password, which only `address` has. That is to fetch, and
    never to show.
    """

    address: str = field(repr=False)

    def __str__(self) -> str:
        parts = urlsplit(self.address)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    @property
    def name(self) -> str:
        """The name of the file, without any folder that its escapes may hold."""
        path = unquote(urlsplit(self.address).path)
        return Path(path).name or str(urlsplit(self.address).hostname)


# What a user names as an input.
Source = Path | Url


def as_source(text: str) -> Source:
    """Return a URL or else a local path, even one with a drive letter."""
    if not text.lower().startswith(("http://", "https://")):
        return Path(text)
    try:
        urlsplit(text)
    except ValueError:
        # Nothing of it is quoted, since its secrets cannot be told from the rest.
        raise UsageError("an input starts with http, but is not a valid URL; check it") from None
    return Url(text)


def absolute(source: Source) -> Source:
    """Return an input that means the same from any working directory."""
    return source if isinstance(source, Url) else source.absolute()


# What macOS, Windows, Linux and network drives leave behind. Some of them hold thumbnails.
_SYSTEM_FOLDERS = {
    "__macosx",
    "$recycle.bin",
    "system volume information",
    "lost+found",
    "@eadir",
    "#recycle",
}


def visible_entries(folder: Path) -> list[Path]:
    """In order of name, without hidden files, system folders and links that lead in a circle."""
    return sorted(
        path
        for path in folder.iterdir()
        if not path.name.startswith(".")
        and path.name.lower() not in _SYSTEM_FOLDERS
        and not (path.is_symlink() and _leads_back(path))
    )


def subfolder(folder: Path, *names: str) -> Path | None:
    """The first of these lower-case names that is a folder here, in any usual case."""
    spellings = (folder / spelt for name in names for spelt in (name, name.title(), name.upper()))
    return next(filter(Path.is_dir, spellings), None)


def unique_paths(paths: Iterable[Path]) -> list[Path]:
    """In order of name. A file reached both directly and through a linked folder counts once."""
    by_folder = defaultdict(list)
    for path in paths:
        by_folder[path.parent].append(path)
    direct: dict[Path, Path] = {}
    for folder in sorted(by_folder, key=lambda at: (at.is_symlink(), len(at.parts), at)):
        direct.setdefault(_real(folder), folder)
    return sorted(path for folder in direct.values() for path in by_folder[folder])


def _leads_back(link: Path) -> bool:
    target = _real(link)
    way_here = Path(os.path.normpath(link.absolute())).parents
    return any(_real(folder).is_relative_to(target) for folder in way_here)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises at a link to itself


def raster_name(path: Path) -> str:
    """Absolute, so that no name is taken for a URL scheme."""
    name = str(path.absolute())
    if name.encode(errors="replace").decode() != name:
        raise RsnasError(f"{path}: its path is not UTF-8, which GDAL needs; rename it")
    return name


def vector_name(path: Path) -> str:
    """For reading. pyogrio leaves GDAL's virtual paths alone, such as that for a whole file."""
    name = raster_name(path)
    if not _would_be_cut(name):
        return name
    return f"/vsizip/{name}" if path.suffix.lower() == ".zip" else f"/vsisubfile/0,{name}"


@contextmanager
def new_vector_name(path: Path) -> Iterator[str]:
    """For writing. No virtual path makes a new file, so such a layer is made elsewhere first."""
    if not _would_be_cut(raster_name(path)):
        yield raster_name(path)
        return
    with tempfile.TemporaryDirectory() as folder:
        yield str(Path(folder, f"layer{path.suffix}"))
        for part in Path(folder).iterdir():
            shutil.move(part, path.with_suffix(part.suffix))


def _would_be_cut(name: str) -> bool:
    """pyogrio parses every path as a URI, and keeps only a part of one that has ! or ;."""
    return "!" in name or ";" in name


def stem(path: Source) -> str:
    """The file name less its format suffix; other dots stay."""
    if isinstance(path, Url):
        path = Path(path.name)
    elif path.is_dir():
        return path.resolve().name
    return path.name[: -len(".tar.gz")] if path.name.lower().endswith(".tar.gz") else path.stem


def require_file(path: Source) -> Path:
    """Return a local path that exists, and refuse anything else."""
    if isinstance(path, Path) and path.exists():
        return path
    if url := re.match(r"(\w{2,}):/+(?:[^/?]*@)?([^?]*)", str(path)):
        raise RsnasError(
            f"{url[1]}://{url[2]}: only scenes are read by URL, and only over http(s); download it"
        )
    raise RsnasError(f"{path}: no such file; check the path")
