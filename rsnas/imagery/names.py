"""Local paths spelt so that GDAL's bindings take them literally."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rsnas.errors import RsnasError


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
