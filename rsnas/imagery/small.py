"""Open plain JPEG and PNG files ten times faster than `open_scene`, with the same result.

The time goes into looking for sidecars, masks and map grids, which most such files lack. GDAL
still decodes them: other JPEG libraries round and enlarge the colours differently.
"""

import os
import warnings
from contextlib import closing, nullcontext
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from numpy.typing import NDArray
from rasterio._env import del_gdal_config, get_gdal_config, set_gdal_config
from rasterio._err import CPLE_BaseError
from rasterio.enums import MaskFlags
from rasterio.env import hasenv
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader

from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.opening import IMAGE_SUFFIXES, open_scene
from rsnas.imagery.raster import RGB
from rsnas.imagery.scene import Patch, Scene
from rsnas.urls import address_of

_DRIVERS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}
_LISTING = "GDAL_DISABLE_READDIR_ON_OPEN"
_MAX_PIXELS = 2048**2

# Once and for all: `catch_warnings` is slow, and leaks when threads open images side by side.
warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)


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


def opening_many() -> rasterio.Env:
    """Around a run of `open_image` calls, each of which would otherwise set GDAL up anew."""
    return rasterio.Env()


def open_image(path: Path) -> Scene:
    """Like `open_scene`, for an image that is to be read whole."""
    whole = path.absolute()
    driver = None if address_of(path) else _DRIVERS.get(path.suffix.lower())
    try:
        pixels = _decode(whole, driver) if driver and not _may_have_sidecar(whole) else None
    except (RasterioError, CPLE_BaseError, OSError, ValueError):
        pixels = None  # the general path says what is wrong
    return open_scene(path) if pixels is None else DecodedScene(path, pixels)


def _decode(path: Path, driver: str) -> NDArray[Any] | None:
    with nullcontext() if hasenv() else opening_many():
        # By hand, since entering an Env takes a third as long as decoding.
        before = get_gdal_config(_LISTING, normalize=False)
        set_gdal_config(_LISTING, "EMPTY_DIR")
        try:
            with closing(DatasetReader(path, driver=driver)) as dataset:
                return dataset.read() if _is_plain(dataset, driver) else None
        finally:
            if before is None:
                del_gdal_config(_LISTING)
            else:
                set_gdal_config(_LISTING, before, normalize=False)


def _is_plain(dataset: DatasetReader, driver: str) -> bool:
    return (
        (dataset.count == 3 or (dataset.count == 1 and driver == "JPEG"))
        and dataset.dtypes[0] == "uint8"
        and dataset.width * dataset.height <= _MAX_PIXELS
        and dataset.mask_flag_enums[0] == [MaskFlags.all_valid]
    )


def _may_have_sidecar(path: Path) -> bool:
    folder, name = os.path.split(path)
    return _root(name) in _sidecar_roots(folder, os.stat(folder).st_mtime_ns)  # noqa: PTH116 (speed)


@lru_cache(maxsize=4096)
def _sidecar_roots(folder: str, changed: int) -> frozenset[str]:
    """`changed` only keeps the cache fresh."""
    with os.scandir(folder) as entries:
        names = (entry.name.lower() for entry in entries)
        return frozenset(_root(name) for name in names if not name.endswith(IMAGE_SUFFIXES))


def _root(name: str) -> str:
    """What a.jpg shares with a.jgw, a.jpg.aux.xml and a_rpc.txt."""
    return name.lower().partition(".")[0].removesuffix("_rpc")
