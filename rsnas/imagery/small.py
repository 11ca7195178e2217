"""Open plain JPEG and PNG files ten times faster than `open_scene`, with the same result.

The time goes into looking for sidecars, masks and map grids, which most such files lack. GDAL
still decodes them: other JPEG libraries round and enlarge the colours differently.
"""

import os
import warnings
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rasterio._env import del_gdal_config, get_gdal_config, set_gdal_config
from rasterio._err import CPLE_BaseError
from rasterio.enums import MaskFlags
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader

from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.opening import IMAGE_SUFFIXES, open_scene
from rsnas.imagery.raster import RGB
from rsnas.imagery.scene import Patch, Scene

_DRIVERS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}
_LISTING = "GDAL_DISABLE_READDIR_ON_OPEN"
_MAX_PIXELS = 2048**2


class DecodedScene(Scene):
    """Grey or RGB pixels in memory, all valid and not on a map."""

    def __init__(self, path: Path, pixels: NDArray[Any]) -> None:
        self.path, self.notes, self.dtype, self._pixels = path, {}, pixels.dtype, pixels
        self.grid = Grid(pixels.shape[2], pixels.shape[1])
        self.bands = RGB if len(pixels) == 3 else (None,)

    def read(self, window: Window) -> Patch:
        pixels = self._pixels[:, window.top : window.bottom, window.left : window.right]
        return Patch(pixels.copy(), np.ones(window.shape, bool))

    def close(self) -> None:
        """Nothing is open."""


def open_image(path: Path) -> Scene:
    """Like `open_scene`, for an image that is to be read whole."""
    driver = _DRIVERS.get(path.suffix.lower())
    try:
        pixels = _decode(path, driver) if driver and not _may_have_sidecar(path) else None
    except (RasterioError, CPLE_BaseError, OSError, ValueError):
        pixels = None  # the general path says what is wrong
    return open_scene(path) if pixels is None else DecodedScene(path, pixels)


def _decode(path: Path, driver: str) -> NDArray[Any] | None:
    before = get_gdal_config(_LISTING, normalize=False)
    set_gdal_config(_LISTING, "EMPTY_DIR")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", NotGeoreferencedWarning)
            dataset = DatasetReader(path.absolute(), driver=driver)
        try:
            is_plain = (
                (dataset.count == 3 or (dataset.count == 1 and driver == "JPEG"))
                and dataset.dtypes[0] == "uint8"
                and dataset.width * dataset.height <= _MAX_PIXELS
                and dataset.mask_flag_enums[0] == [MaskFlags.all_valid]
            )
            return dataset.read() if is_plain else None
        finally:
            dataset.close()
    finally:
        if before is None:
            del_gdal_config(_LISTING)
        else:
            set_gdal_config(_LISTING, before, normalize=False)


def _may_have_sidecar(path: Path) -> bool:
    folder = path.parent
    return _root(path.name) in _sidecar_roots(folder, folder.stat().st_mtime_ns)


@lru_cache(maxsize=4096)
def _sidecar_roots(folder: Path, changed: int) -> frozenset[str]:
    """`changed` only keeps the cache fresh."""
    with os.scandir(folder) as entries:
        names = (entry.name.lower() for entry in entries)
        return frozenset(_root(name) for name in names if not name.endswith(IMAGE_SUFFIXES))


def _root(name: str) -> str:
    """What a.jpg shares with a.jgw, a.jpg.aux.xml and a_rpc.txt."""
    return name.lower().partition(".")[0].removesuffix("_rpc")
