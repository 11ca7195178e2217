"""The names of inputs: local paths and URLs, folder listings, and paths as GDAL needs them."""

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

# Folders that macOS, Windows, Linux and network drives create. Some of them hold thumbnails.
_SYSTEM_FOLDERS = {
    "__macosx",
    "$recycle.bin",
    "system volume information",
    "lost+found",
    "@eadir",
    "#recycle",
}
# A URL of any scheme, even after `Path` has merged its slashes. The groups leave out its secrets.
_ANY_URL = re.compile(r"(?P<scheme>\w{2,}):/+(?:[^/?]*@)?(?P<location>[^?]*)")


@dataclass(frozen=True)
class Url:
    """An input that is named by an http(s) URL. It prints without its query and password.

    Attributes:
        address: The whole URL. Use it to fetch, and never show or log it.
    """

    address: str = field(repr=False)

    def __str__(self) -> str:
        parts = urlsplit(self.address)
        host = parts.netloc.rpartition("@")[2]
        return f"{parts.scheme}://{host}{parts.path}"

    @property
    def name(self) -> str:
        """The name of the file, without any folder that its percent-escapes may hold."""
        parts = urlsplit(self.address)
        return Path(unquote(parts.path)).name or str(parts.hostname)


# What a user names as an input.
Source = Path | Url


def as_source(text: str) -> Source:
    """Parse an input as an http(s) URL or else as a local path, even one with a drive letter."""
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


def stem(path: Source) -> str:
    """Return a folder's name, or a file's name without its format suffix. Other dots stay."""
    if isinstance(path, Url):
        path = Path(path.name)
    elif path.is_dir():
        return path.resolve().name
    if path.name.lower().endswith(".tar.gz"):
        return path.name[: -len(".tar.gz")]
    return path.stem


def require_file(path: Source) -> Path:
    """Return a local path that exists, and refuse anything else."""
    if isinstance(path, Path) and path.exists():
        return path
    if url := _ANY_URL.match(str(path)):
        raise RsnasError(
            f"{url['scheme']}://{url['location']}: only scenes are read by URL, and only over "
            "http(s); download it"
        )
    raise RsnasError(f"{path}: no such file; check the path")


def visible_entries(folder: Path) -> list[Path]:
    """List a folder by name, without hidden files, system folders and cyclic links."""
    return sorted(
        path
        for path in folder.iterdir()
        if not path.name.startswith(".")
        and path.name.lower() not in _SYSTEM_FOLDERS
        and not _is_cyclic_link(path)
    )


def subfolder(folder: Path, *names: str) -> Path | None:
    """Return the first of the lower-case `names` that is a subfolder, in any usual letter case."""
    for name in names:
        for spelling in (name, name.title(), name.upper()):
            if (folder / spelling).is_dir():
                return folder / spelling
    return None


def unique_paths(paths: Iterable[Path]) -> list[Path]:
    """Sort paths, and keep only the most direct one to a file that a linked folder also reaches."""
    by_folder = defaultdict(list)
    for path in paths:
        by_folder[path.parent].append(path)

    def indirectness(folder: Path) -> tuple[bool, int, Path]:
        return folder.is_symlink(), len(folder.parts), folder

    most_direct: dict[Path, Path] = {}
    for folder in sorted(by_folder, key=indirectness):
        most_direct.setdefault(real_path(folder), folder)
    return sorted(path for folder in most_direct.values() for path in by_folder[folder])


def raster_name(path: Path) -> str:
    """Return the name to give rasterio. It is absolute, so that no part is taken for a scheme."""
    name = str(path.absolute())
    is_utf8 = name.encode(errors="replace").decode() == name
    if not is_utf8:
        raise RsnasError(f"{path}: its path is not UTF-8, which GDAL needs; rename it")
    return name


def vector_name(path: Path) -> str:
    """Return the name to give pyogrio for reading.

    A name that pyogrio would change is wrapped in a GDAL virtual path, which it leaves alone.
    """
    name = raster_name(path)
    if not _pyogrio_changes(name):
        return name
    if path.suffix.lower() == ".zip":
        return f"/vsizip/{name}"
    # From offset 0 and without a size, the subfile is the whole file.
    return f"/vsisubfile/0,{name}"


@contextmanager
def new_vector_name(path: Path) -> Iterator[str]:
    """Yield the name to give pyogrio for writing.

    No virtual path can create a file. So if pyogrio would change the name, the layer is written
    in a temporary folder, and copied to `path` with its sidecars afterwards. Moving it would keep
    that folder's owner-only permissions on Windows.
    """
    name = raster_name(path)
    if not _pyogrio_changes(name):
        yield name
        return
    with tempfile.TemporaryDirectory() as folder:
        yield str(Path(folder, f"layer{path.suffix}"))
        for file in Path(folder).iterdir():
            shutil.copyfile(file, path.with_suffix(file.suffix))


def _pyogrio_changes(name: str) -> bool:
    """Whether pyogrio, which parses every path as a URI, would take this one for another."""
    return re.search(r"[!;\t\r\n]|\?$", name) is not None


def _is_cyclic_link(path: Path) -> bool:
    """Whether a path is a link to a folder that holds the link itself."""
    if not path.is_symlink():
        return False
    target = real_path(path)
    ancestors = Path(os.path.normpath(path.absolute())).parents
    return any(real_path(folder).is_relative_to(target) for folder in ancestors)


def real_path(path: Path) -> Path:
    """Resolve links. `Path.resolve` would raise at a link to itself."""
    return Path(os.path.realpath(path))
