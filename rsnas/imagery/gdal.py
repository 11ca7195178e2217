"""GDAL's settings, warnings and errors, for local files, URLs and writes.

This is the only module that imports rasterio's private modules.
"""

import ctypes
import errno
import math
import os
import re
import uuid
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from http import HTTPStatus
from itertools import product
from pathlib import Path

import numpy as np
import rasterio
from numpy.typing import NDArray
from rasterio import _io
from rasterio._err import CPLE_BaseError
from rasterio.enums import Interleaving
from rasterio.env import getenv, hasenv
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader

from rsnas.errors import DISK_FULL_ERRNOS, RsnasError, WriteError
from rsnas.utils.paths import Url

# An error of GDAL's that rasterio passes on without wrapping it in a `RasterioError`.
RawGdalError = CPLE_BaseError
GDAL_ERRORS = (RasterioError, RawGdalError)

_READDIR_OPTION = "GDAL_DISABLE_READDIR_ON_OPEN"
_NO_SIDECARS = "EMPTY_DIR"
# An entry of `warnings.filters`: action, message, category, module and line.
_NOT_GEOREFERENCED_FILTER = ("ignore", None, NotGeoreferencedWarning, None, 0)
# Environment variables of the same names override these.
_HTTP_DEFAULTS = {
    "GDAL_HTTP_MAX_RETRY": "5",
    "GDAL_HTTP_RETRY_DELAY": "1",
    "GDAL_HTTP_CONNECTTIMEOUT": "30",
    "GDAL_HTTP_LOW_SPEED_LIMIT": "1",
    "GDAL_HTTP_LOW_SPEED_TIME": "60",
    "GDAL_HTTP_MULTIRANGE": "SERIAL",  # ranges fetched in parallel are not retried
    "CPL_VSIL_CURL_USE_HEAD": "NO",  # a URL is signed for GET alone
}

_TiffErrorHandler = ctypes.CFUNCTYPE(
    None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p, use_errno=True
)
# The errno of each failed write. All threads share the list, because GDAL flushes a cached block
# in whichever thread needs the room.
_write_errors: list[int] = []


def find_sidecars() -> rasterio.Env:
    """Return a context in which GDAL looks for sidecars, such as world files, RPCs and masks.

    It overrides a setting that is common in the cloud, and that would hide them.
    """
    return rasterio.Env(**{_READDIR_OPTION: False})


def skip_sidecars() -> AbstractContextManager[object]:
    """Return a context in which GDAL looks for no sidecars. Nesting it costs nothing."""
    if hasenv() and getenv().get(_READDIR_OPTION) == _NO_SIDECARS:
        return nullcontext()
    return rasterio.Env(**{_READDIR_OPTION: _NO_SIDECARS})


@contextmanager
def allow_no_georeferencing() -> Iterator[None]:
    """Silence rasterio's `NotGeoreferencedWarning`, since such images are ordinary input.

    `warnings.catch_warnings` swaps the whole list of filters, which loses or leaks filters when
    threads open images side by side. Here each caller adds one entry, and removes one.
    """
    filters = warnings.filters
    assert isinstance(filters, list)
    filters.insert(0, _NOT_GEOREFERENCED_FILTER)
    try:
        yield
    finally:
        with suppress(ValueError):  # another thread has reset the filters
            filters.remove(_NOT_GEOREFERENCED_FILTER)


def http_settings() -> rasterio.Env:
    """Return a context for reading over HTTP, with retries and timeouts."""
    settings = {name: os.environ.get(name, value) for name, value in _HTTP_DEFAULTS.items()}
    # GDAL would look for sidecars by adding their suffix to the end of the query.
    settings[_READDIR_OPTION] = _NO_SIDECARS
    return rasterio.Env(**settings)


def open_url(url: Url) -> DatasetReader:
    """Open a GeoTIFF over HTTP.

    Other formats are refused, because a stranger's VRT could name local files and other hosts.
    """
    return rasterio.open(_vsicurl_name(url), driver="GTiff")


def url_error(url: Url, error: BaseException) -> RsnasError:
    """Translate GDAL's error about a URL.

    GDAL's own message is never quoted, because it holds pieces of the query.
    """
    message = f"{error} {error.__cause__}"
    if "not recognized as" in message:
        return RsnasError(
            f"{url}: is not a GeoTIFF, or its server does not serve byte ranges; check the URL, "
            "or download the file"
        )
    if http_error := _http_error(url, message) or _http_error(url, _error_of_new_request(url)):
        return http_error
    return RsnasError(
        f"{url}: was not read to the end, because the server stopped sending it or it is damaged; "
        "check that the server is up, still allows access and serves byte ranges, or download it"
    )


@contextmanager
def checked_write(path: Path, *, is_sparse: bool = False) -> Iterator[None]:
    """Check that the GeoTIFF that is written and closed in this context is complete.

    GDAL buffers its writes, and raises nothing if flushing the buffer fails, as on a full disk:
    libtiff prints a line, and the file is left truncated. So libtiff's error is intercepted, and
    the file's blocks are checked afterwards.

    Args:
        path: The GeoTIFF.
        is_sparse: Whether the file may lack blocks.

    Raises:
        WriteError: If the file is incomplete.
    """
    install_tiff_error_handler()
    earlier_errors = len(_write_errors)

    def write_error() -> WriteError:
        new_errors = _write_errors[earlier_errors:]
        return WriteError(path, os.strerror(new_errors[0]) if new_errors else "GDAL failed")

    try:
        with rasterio.Env():  # outside an Env, GDAL prints its errors
            yield
            has_failed = len(_write_errors) > earlier_errors
            is_complete = not has_failed and _has_all_blocks(path, is_sparse=is_sparse)
    # rasterio raises SystemError for a failure without a message.
    except (RasterioError, RawGdalError, SystemError) as error:
        raise write_error() from error
    if not is_complete:
        raise write_error()


@cache
def install_tiff_error_handler() -> None:
    """Intercept, once for the process, the I/O errors that libtiff would print on stderr.

    `checked_write` needs them as the cause of a failure. For a damaged input, they only repeat
    the error that GDAL raises.
    """
    with suppress(OSError, AttributeError):  # some builds of GDAL do not export their libtiff
        libtiff = ctypes.CDLL(_io.__file__)
        # If libtiff has no handlers for each file, GDAL needs the global one for itself.
        if hasattr(libtiff, "TIFFOpenOptionsAlloc"):
            libtiff.TIFFSetErrorHandler(_tiff_error_handler)


def block_position(raster: DatasetReader, band: int, column: int, row: int) -> list[str | None]:
    """Return a GeoTIFF block's offset and size in bytes, as text; None for a missing block."""
    tags = (f"BLOCK_OFFSET_{column}_{row}", f"BLOCK_SIZE_{column}_{row}")
    return [raster.get_tag_item(tag, "TIFF", band) for tag in tags]


def stored_blocks(raster: DatasetReader) -> NDArray[np.bool_]:
    """Return which blocks of a GeoTIFF are stored for any band, in the shape (rows, columns)."""
    is_stored = np.zeros(_block_counts(raster), bool)
    bands = raster.indexes if raster.interleaving == Interleaving.band else [1]
    for row, column in np.ndindex(is_stored.shape):
        tag = f"BLOCK_SIZE_{column}_{row}"
        is_stored[row, column] = any(raster.get_tag_item(tag, "TIFF", band) for band in bands)
    return is_stored


def _block_counts(raster: DatasetReader) -> tuple[int, int]:
    height, width = raster.block_shapes[0]
    return math.ceil(raster.height / height), math.ceil(raster.width / width)


def _vsicurl_name(url: Url) -> str:
    address = url.address.partition("#")[0].replace(" ", "%20")
    scheme, _, rest = address.partition(":")
    return f"/vsicurl/{scheme.lower()}:{rest}"


def _error_of_new_request(url: Url) -> str:
    """Open a URL afresh, and return GDAL's message if that fails.

    GDAL reports the status of a file's first request only, and a signature may expire later.
    """
    # The fragment is never sent, but keeps GDAL from answering out of its cache.
    name = f"{_vsicurl_name(url)}#{uuid.uuid4().hex}"
    try:
        with http_settings(), rasterio.Env(GDAL_HTTP_MAX_RETRY=0), allow_no_georeferencing():
            rasterio.open(name, driver="GTiff").close()
    except GDAL_ERRORS as error:
        return str(error)
    return ""


def _http_error(url: Url, message: str) -> RsnasError | None:
    """Translate GDAL's message, if it is about the server's status or the connection."""
    if match := re.search(r"HTTP (?:response|error) code\D*([45]\d\d)", message):
        status = int(match[1])
        return RsnasError(f"{url}: the server answered {status}; {_http_remedy(status)}")
    if "CURL error" in message:
        is_untrusted = "certificate" in message
        cause = "its certificate is not trusted" if is_untrusted else "it does not answer"
        return RsnasError(f"{url}: cannot reach the server ({cause}); check the URL and network")
    return None


def _http_remedy(status: int) -> str:
    if status >= HTTPStatus.TOO_MANY_REQUESTS:
        return "try again later"
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return "renew its signature or password"
    return "check the URL"


def _record_tiff_error(function: bytes | None, message: bytes | None, args: int | None) -> None:
    number = ctypes.get_errno()
    # Seeking flushes the buffer, but also fails in a damaged input.
    if function == b"_tiffWriteProc" or (
        function == b"_tiffSeekProc" and number in DISK_FULL_ERRNOS
    ):
        _write_errors.append(number or errno.EIO)


# libtiff keeps only a pointer, so the callback must live as long as the process.
_tiff_error_handler = _TiffErrorHandler(_record_tiff_error)


def _has_all_blocks(path: Path, *, is_sparse: bool) -> bool:
    file_size = path.stat().st_size
    with (
        allow_no_georeferencing(),
        skip_sidecars(),
        rasterio.open(path.absolute(), driver="GTiff", georef_sources="NONE") as raster,
    ):
        return all(0 < end <= file_size or (is_sparse and not end) for end in _block_ends(raster))


def _block_ends(raster: DatasetReader) -> Iterator[int]:
    """Yield where each block of the first and the last band ends; 0 for a missing block.

    In a COG the overviews come first, so these blocks reach the end of the file.
    """
    rows, columns = map(range, _block_counts(raster))
    for band, column, row in product({1, raster.count}, columns, rows):
        offset, size = block_position(raster, band, column=column, row=row)
        yield int(offset or 0) + int(size or 0)
