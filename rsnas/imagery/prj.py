"""Read the CRS of an image from its .prj file, which ArcGIS writes and GDAL mostly ignores."""

from functools import lru_cache
from pathlib import Path

import pyproj
from affine import Affine
from pyproj.exceptions import CRSError
from rasterio.crs import CRS

from rsnas.errors import MAX_DOCUMENT_BYTES, RsnasError, require_size

_REMEDY = "save the image's CRS in it as WKT, or remove it"
# The corner of a global image may lie a pixel beyond the pole.
_MAX_LATITUDE = 91
_MAX_LONGITUDE = 361


def find_prj(image: Path) -> Path | None:
    """Return `a.prj` or `a.png.prj` for `a.png`, if there is one."""
    names = (base + suffix for base in (image.stem, image.name) for suffix in (".prj", ".PRJ"))
    return next(filter(Path.is_file, map(image.with_name, names)), None)


def read_prj(path: Path, transform: Affine) -> CRS:
    """Return the CRS in a .prj file, for an image with that `transform`.

    Raises:
        RsnasError: If it holds no CRS, or one that cannot be the image's, as when it belongs to a
            Shapefile of the same name.
    """
    require_size(path, MAX_DOCUMENT_BYTES, _REMEDY)
    try:
        crs = _parse(path.read_text(encoding="utf-8-sig", errors="replace").strip())
    except CRSError as error:
        raise RsnasError(f"{path}: holds no CRS that can be read; {_REMEDY}") from error
    is_in_degrees = abs(transform.c) <= _MAX_LONGITUDE and abs(transform.f) <= _MAX_LATITUDE
    if crs.is_geographic and not is_in_degrees:
        raise RsnasError(f"{path}: is in degrees, but the image's coordinates are not; {_REMEDY}")
    return crs


# The search for the EPSG code, which ESRI's WKT lacks, takes longer than reading a tile.
@lru_cache(maxsize=16)
def _parse(text: str) -> CRS:
    crs = pyproj.CRS.from_user_input(text)
    code = crs.to_epsg()
    return CRS.from_epsg(code) if code else CRS.from_wkt(crs.to_wkt())
