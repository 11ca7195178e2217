"""How GDAL reads a GeoTIFF over HTTP, and what is said when it cannot."""

import os
import re
from pathlib import Path

import rasterio
from rasterio.io import DatasetReader

from rsnas.errors import RsnasError
from rsnas.urls import address_of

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


def open_remote(url: Path) -> DatasetReader:
    """GeoTIFF only: a stranger's VRT could name local files and other hosts."""
    scheme, _, rest = address_of(url).partition("#")[0].replace(" ", "%20").partition(":")
    return rasterio.open(f"/vsicurl/{scheme.lower()}:{rest}", driver="GTiff")


def unreadable(url: Path, error: BaseException) -> RsnasError:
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
