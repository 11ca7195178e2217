"""Fingerprint inputs cheaply, with their sidecars, to tell whether they have changed."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from rsnas.errors import RsnasError
from rsnas.imagery import gdal
from rsnas.imagery.gaofen import members
from rsnas.imagery.open import is_scene
from rsnas.imagery.prj import find_prj
from rsnas.imagery.raster import open_raster, translate_read_errors
from rsnas.utils.paths import Source, Url, visible_entries

_NOT_RASTERS = (".onnx", ".gpkg", ".geojson", ".json", ".shp", ".fgb", ".parquet", ".gz", ".tgz")
_LAYERS_WITH_SIDECARS = (".shp", ".gpkg")
_LAYER_SIDECARS = (".shx", ".dbf", ".prj", ".cpg", ".gpkg-wal")
_MAX_HASHED_BYTES = 16 * 2**20
_MAX_HASHED_FILES = 64
_SAMPLE_COUNT = 16
_SAMPLE_BYTES = 2**14


def content_digest(paths: Iterable[Source]) -> str | None:
    """Return a SHA-256 digest of scenes, models, vector files or folders.

    A small file is hashed whole. A large one counts by its name, size, modification time and a
    few samples, and each file of a long list by the first three alone.

    Returns:
        The digest in hexadecimal; None if a change could go unnoticed.
    """
    digest = hashlib.sha256()
    files: list[Path] = []
    for path in paths:
        if isinstance(path, Path):
            files += _files_read_with(path, visited=set())
        elif fingerprint := _url_fingerprint(path):
            digest.update(fingerprint.encode())
        else:
            return None
    reads_content = len(files) <= _MAX_HASHED_FILES
    try:
        for file in files:
            digest.update(_file_digest(file, reads_content=reads_content))
    except OSError:
        return None
    return digest.hexdigest()


def _files_read_with(path: Path, visited: set[str]) -> list[Path]:
    """Return every file that is read for an input."""
    real_path = os.path.realpath(path)
    if real_path in visited:
        return []
    visited.add(real_path)
    if path.is_dir():
        return _folder_files(path, visited)
    if not path.is_file():
        return [path]
    if path.suffix.lower() in _NOT_RASTERS:
        return [path, *_layer_sidecars(path)]
    return _raster_files(path, visited)


def _folder_files(folder: Path, visited: set[str]) -> list[Path]:
    entries = visible_entries(folder)
    if is_scene(folder):  # a package's folder may also hold results
        return [entry for entry in entries if members.member_name(entry)]
    files = []
    for entry in entries:
        files += _files_read_with(entry, visited) if entry.is_dir() else [entry]
    return files


def _layer_sidecars(path: Path) -> list[Path]:
    if path.suffix.lower() not in _LAYERS_WITH_SIDECARS:
        return []
    suffixes = [spelling for suffix in _LAYER_SIDECARS for spelling in (suffix, suffix.upper())]
    return [file for file in map(path.with_suffix, suffixes) if file.is_file()]


def _raster_files(path: Path, visited: set[str]) -> list[Path]:
    companions = {members.image_files(path).rpb, *_package_files(path), *_gdal_files(path)}
    if prj := find_prj(path):
        companions.add(prj)
    others = sorted(companions - {path})
    if path.suffix.lower() != ".vrt":
        return [path, *filter(Path.is_file, others)]
    # A VRT's sources have sidecars of their own. A missing source stays, so there is no digest.
    files = [path]
    for other in others:
        if other.suffix != ".rpb" or other.exists():
            files += _files_read_with(other, visited)
    return files


def _package_files(path: Path) -> Iterator[Path]:
    """Yield the members of the Gaofen package that a file belongs to."""
    member = members.member_name(path)
    if member is None:
        return
    for entry in visible_entries(path.parent):
        other = members.member_name(entry)
        if other and other.package == member.package:
            yield entry


def _gdal_files(path: Path) -> list[Path]:
    """Return a raster's world file, mask and .aux.xml, and the sources of a VRT."""
    with (
        suppress(RsnasError),  # whoever reads the raster will say what is wrong
        gdal.find_sidecars(),
        open_raster(path) as dataset,
        translate_read_errors(path),
    ):
        return [Path(name) for name in dataset.files[1:] if not name.endswith(".ovr")]
    return []


def _url_fingerprint(url: Url) -> str | None:
    """Describe a remote GeoTIFF by its header; None if that says nothing about its pixels.

    Where the last block of a compressed GeoTIFF lies depends on the pixels of all the others.
    """
    with open_raster(url) as dataset, translate_read_errors(url):
        if not dataset.compression:
            return None
        block_height, block_width = dataset.block_shapes[0]
        last_block = gdal.block_position(
            dataset,
            band=dataset.count,
            column=(dataset.width - 1) // block_width,
            row=(dataset.height - 1) // block_height,
        )
        metadata = (dict(dataset.profile), dataset.tags(), dataset.descriptions)
        return repr((str(url), last_block, metadata)) if all(last_block) else None


def _file_digest(path: Path, *, reads_content: bool) -> bytes:
    status = path.stat()
    if reads_content and status.st_size <= _MAX_HASHED_BYTES:
        return hashlib.sha256(path.read_bytes()).digest()
    digest = hashlib.sha256(repr((path.name, status.st_size, status.st_mtime_ns)).encode())
    if reads_content:
        last_offset = status.st_size - _SAMPLE_BYTES
        with path.open("rb") as file:
            for index in range(_SAMPLE_COUNT):
                file.seek(index * last_offset // (_SAMPLE_COUNT - 1))
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.digest()
