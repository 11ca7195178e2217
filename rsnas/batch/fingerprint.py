"""Tell cheaply whether an input is the same as before, with all that is read along with it."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import rasterio

from rsnas.errors import RsnasError
from rsnas.imagery.gaofen import members
from rsnas.imagery.open import is_scene
from rsnas.imagery.raster import open_raster, translate_read_errors
from rsnas.utils.paths import Source, Url, visible_entries

_NOT_RASTERS = (".onnx", ".gpkg", ".geojson", ".json", ".shp", ".fgb", ".parquet", ".gz", ".tgz")
_VECTOR_SIDECARS = (".shx", ".dbf", ".prj", ".cpg", ".gpkg-wal")
# A larger file is known by its time of change and by samples, and so are the files of a long list.
_WHOLE_BYTES = 16 * 2**20
_SAMPLES, _SAMPLE_BYTES = 16, 2**14
_READ_FILES = 64


def content_digest(paths: Iterable[Source]) -> str | None:
    """Of scenes, models, vector files or folders. None if a change could go unseen."""
    digest, files = hashlib.sha256(), list[Path]()
    for path in paths:
        if isinstance(path, Path):
            files += _source_files(path, set())
        elif layout := _remote_layout(path):
            digest.update(layout.encode())
        else:
            return None
    for file in files:
        try:
            digest.update(_file_digest(file, is_read=len(files) <= _READ_FILES))
        except OSError:
            return None
    return digest.hexdigest()


def _source_files(path: Path, seen: set[str]) -> list[Path]:
    if os.path.realpath(path) in seen:
        return []
    seen.add(os.path.realpath(path))
    if path.is_dir():
        entries = visible_entries(path)
        if is_scene(path):  # a package's folder may also hold results
            return [entry for entry in entries if members.member_name(entry)]
        return [f for e in entries for f in (_source_files(e, seen) if e.is_dir() else [e])]
    if not path.is_file():
        return [path]
    if path.suffix.lower() in _NOT_RASTERS:
        sidecars = (path.with_suffix(s) for end in _VECTOR_SIDECARS for s in (end, end.upper()))
        is_layer = path.suffix.lower() in (".shp", ".gpkg")
        return [path, *filter(Path.is_file, sidecars if is_layer else ())]
    others = {members.image_files(path).rpb, *_package_files(path), *_gdal_files(path)} - {path}
    files = [path]
    for other in sorted(others):
        if path.suffix.lower() == ".vrt":
            files += _source_files(other, seen) if other.suffix != ".rpb" or other.exists() else []
        elif other.is_file():
            files.append(other)
    return files


def _package_files(path: Path) -> Iterator[Path]:
    if own := members.member_name(path):
        for entry in visible_entries(path.parent):
            if (name := members.member_name(entry)) and name.package == own.package:
                yield entry


def _gdal_files(path: Path) -> list[Path]:
    """World files, masks, .aux.xml, and the sheets of a VRT."""
    with (
        suppress(RsnasError),  # whoever reads it will say what is wrong
        rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN=False),
        open_raster(path) as dataset,
        translate_read_errors(path),
    ):
        return [Path(name) for name in dataset.files[1:] if not name.endswith(".ovr")]
    return []


def _remote_layout(url: Url) -> str | None:
    """Where the last block of a compressed GeoTIFF lies depends on the pixels of all the others."""
    with open_raster(url) as dataset, translate_read_errors(url):
        if not dataset.compression:
            return None
        height, width = dataset.block_shapes[0]
        last = f"{(dataset.width - 1) // width}_{(dataset.height - 1) // height}"
        place = [
            dataset.get_tag_item(f"BLOCK_{item}_{last}", "TIFF", dataset.count)
            for item in ("OFFSET", "SIZE")
        ]
        described = (dict(dataset.profile), dataset.tags(), dataset.descriptions)
        return repr((str(url), place, described)) if all(place) else None


def _file_digest(path: Path, is_read: bool) -> bytes:
    status = path.stat()
    if is_read and status.st_size <= _WHOLE_BYTES:
        return hashlib.sha256(path.read_bytes()).digest()
    digest = hashlib.sha256(repr((path.name, status.st_size, status.st_mtime_ns)).encode())
    if is_read:
        with path.open("rb") as file:
            for sample in range(_SAMPLES):
                file.seek(sample * (status.st_size - _SAMPLE_BYTES) // (_SAMPLES - 1))
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.digest()
