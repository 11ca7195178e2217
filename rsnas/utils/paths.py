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
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from rsnas.errors import RsnasError

# Path itself can be subclassed only from Python 3.12.
if TYPE_CHECKING:
    _Path = Path
else:
    _Path = type(Path())

_URL = re.compile(
    r"(?P<scheme>https?)://(?:[^/?#]*@)?(?P<host>[^/?#]+)(?P<path>[^?#]*)", re.IGNORECASE
)


class Url(_Path):
    """Made by `as_input`. It prints without its query and password, which only `address` has."""

    address = ""  # empty in a path that is derived from a URL, such as its parent

    def __str__(self) -> str:
        match = _URL.match(self.address)
        return match.expand(r"\g<scheme>://\g<host>\g<path>") if match else super().__str__()

    def __reduce__(self) -> tuple[Any, ...]:
        return as_input, (self.address or str(self),)


def as_input(text: str) -> Path:
    """A URL or else a local path, even one with a drive letter."""
    match = _URL.match(text)
    if not match:
        return Path(text)
    url = Url(f"{match['scheme']}:", match["host"], *unquote(match["path"]).split("/"))
    url.address = text
    return url


def address_of(path: Path) -> str:
    """The whole URL, to fetch and never to show; empty for a local path."""
    return path.address if isinstance(path, Url) else ""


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


def stem(path: Path) -> str:
    """The file name less its format suffix; other dots stay."""
    if path.is_dir():
        return path.resolve().name
    return path.name[: -len(".tar.gz")] if path.name.lower().endswith(".tar.gz") else path.stem


def require_file(path: Path) -> None:
    if path.exists():
        return
    if url := re.match(r"(\w{2,}):/+(?:[^/?]*@)?([^?]*)", str(path)):
        raise RsnasError(
            f"{url[1]}://{url[2]}: only scenes are read by URL, and only over http(s); download it"
        )
    raise RsnasError(f"{path}: no such file; check the path")
