"""How GDAL reads a GeoTIFF over HTTP, and what is said when it cannot.

Notice when a GeoTIFF was not written to the end.

GDAL buffers its writes, and what fails when the buffer is emptied raises nothing: libtiff prints
a line, and the file is left short. So that line is caught, and the file is looked at afterwards.
"""

import ctypes
import errno
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path

import rasterio
from rasterio import _io
from rasterio._err import CPLE_BaseError
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader

from rsnas.errors import NO_ROOM, RsnasError, WriteError
from rsnas.utils.paths import Url

# The environment outranks these.
_PATIENCE = {
    "GDAL_HTTP_MAX_RETRY": "5",
    "GDAL_HTTP_RETRY_DELAY": "1",
    "GDAL_HTTP_CONNECTTIMEOUT": "30",
    "GDAL_HTTP_LOW_SPEED_LIMIT": "1",
    "GDAL_HTTP_LOW_SPEED_TIME": "60",
    "GDAL_HTTP_MULTIRANGE": "SERIAL",  # ranges fetched in parallel are not retried
    "CPL_VSIL_CURL_USE_HEAD": "NO",  # a URL is signed for GET alone
}
_REMEDIES = {401: "renew its signature or password", 403: "renew its signature or password"}


def fetching() -> rasterio.Env:
    settings = {name: os.environ.get(name, value) for name, value in _PATIENCE.items()}
    # GDAL would look for sidecars by adding their suffix to the end of the query.
    return rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR", **settings)


def open_remote(url: Url) -> DatasetReader:
    """GeoTIFF only: a stranger's VRT could name local files and other hosts."""
    scheme, _, rest = url.address.partition("#")[0].replace(" ", "%20").partition(":")
    return rasterio.open(f"/vsicurl/{scheme.lower()}:{rest}", driver="GTiff")


def unreadable(url: Url, error: BaseException) -> RsnasError:
    """GDAL's own words are never quoted, because they hold pieces of the query."""
    said = f"{error} {error.__cause__}"
    if status := re.search(r"HTTP (?:response|error) code\D*([45]\d\d)", said):
        code = int(status[1])
        remedy = "try again later" if code >= 429 else _REMEDIES.get(code, "check the URL")
        return RsnasError(f"{url}: the server answered {code}; {remedy}")
    if "CURL error" in said:
        cause = "its certificate is not trusted" if "certificate" in said else "it does not answer"
        return RsnasError(f"{url}: cannot reach the server ({cause}); check the URL and network")
    return RsnasError(
        f"{url}: is not a GeoTIFF, or was not read to the end; check that the server is up and "
        "serves byte ranges, or download the file"
    )


# Of all threads, because GDAL writes a cached block in whichever one needs the room.
_failures: list[int] = []


def _note_failure(function: bytes | None, message: bytes | None, arguments: int | None) -> None:
    number = ctypes.get_errno()
    # Seeking empties the buffer, but also fails in a damaged input.
    if function == b"_tiffWriteProc" or (function == b"_tiffSeekProc" and number in NO_ROOM):
        _failures.append(number or errno.EIO)


_HandlerType = ctypes.CFUNCTYPE(
    None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p, use_errno=True
)
_handler = _HandlerType(_note_failure)
with suppress(OSError, AttributeError):  # some builds of GDAL keep their libtiff to themselves
    _libtiff = ctypes.CDLL(_io.__file__)
    # Before libtiff had handlers for each file, GDAL needed this global one for itself.
    if hasattr(_libtiff, "TIFFOpenOptionsAlloc"):
        _libtiff.TIFFSetErrorHandler(_handler)


@contextmanager
def checked_write(path: Path, is_sparse: bool = False) -> Iterator[None]:
    """Around the writing and closing of a GeoTIFF. A sparse one may lack blocks."""
    before = len(_failures)

    def failure() -> WriteError:
        has_cause = len(_failures) > before
        return WriteError(path, os.strerror(_failures[before]) if has_cause else "GDAL failed")

    try:
        with rasterio.Env():  # outside one, GDAL prints its complaints
            yield
            is_whole = len(_failures) == before and _is_whole(path, is_sparse)
    # SystemError is rasterio's word for a failure without a message.
    except (RasterioError, CPLE_BaseError, SystemError) as error:
        raise failure() from error
    if not is_whole:
        raise failure()


def _is_whole(path: Path, is_sparse: bool) -> bool:
    length = path.stat().st_size
    with warnings.catch_warnings(), rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR"):
        warnings.simplefilter("ignore", NotGeoreferencedWarning)
        with rasterio.open(path.absolute(), driver="GTiff", georef_sources="NONE") as raster:
            return all(0 < end <= length or (is_sparse and not end) for end in _block_ends(raster))


def _block_ends(raster: DatasetReader) -> Iterator[int]:
    """In a COG the overviews come first, so these blocks reach the end of the file."""
    height, width = raster.block_shapes[0]
    columns, rows = range(-(-raster.width // width)), range(-(-raster.height // height))
    for band, column, row in product({1, raster.count}, columns, rows):
        items = (f"BLOCK_{item}_{column}_{row}" for item in ("OFFSET", "SIZE"))
        yield sum(int(raster.get_tag_item(item, "TIFF", band) or 0) for item in items)
