"""Open plain JPEG and PNG files ten times faster than `open_scene`, with the same result.

The time goes into looking for sidecars, masks and map grids, which most such files lack. GDAL
still decodes them: other JPEG libraries round and enlarge the colours differently.

What a classifier sees: an image or a cell of a scene, fitted and resized to a square.

Training, `classify` and `evaluate` all read through here, so they cannot disagree.
"""

import os
import warnings
from contextlib import closing, nullcontext
from functools import lru_cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import rasterio
from numpy.typing import NDArray
from rasterio._env import del_gdal_config, get_gdal_config, set_gdal_config
from rasterio._err import CPLE_BaseError
from rasterio.enums import MaskFlags
from rasterio.env import hasenv
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader

from rsnas.card import ImagerySpec, ValueRange
from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.open import IMAGE_SUFFIXES, open_scene
from rsnas.imagery.preprocess import BandChoice, choose_bands, match_bands, match_value_range
from rsnas.imagery.raster import RGB, limit_gdal_cache
from rsnas.imagery.scene import Patch, Scene, SceneView
from rsnas.imagery.views import AreaView, BandView, ResampledScene, StretchedScene
from rsnas.records import Notes
from rsnas.utils.paths import Source, Url

_DRIVERS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}
_LISTING = "GDAL_DISABLE_READDIR_ON_OPEN"
_MAX_PIXELS = 2048**2

# Once and for all: `catch_warnings` is slow, and leaks when threads open images side by side.
warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)


class DecodedScene(Scene):
    """Grey or RGB pixels in memory, all valid and not on a map."""

    def __init__(self, path: Path, pixels: NDArray[Any]) -> None:
        self.path, self.notes, self.dtype, self._pixels = path, Notes(), pixels.dtype, pixels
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


def open_image(path: Source) -> Scene:
    """Like `open_scene`, for an image that is to be read whole."""
    if isinstance(path, Url):
        return open_scene(path)
    whole = path.absolute()
    driver = _DRIVERS.get(path.suffix.lower())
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


Bands = tuple[str | None, ...]

_GRAYS = ((None,), ("pan",))
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
# A larger window is reduced piece by piece, so that no scene is held whole.
_MAX_WHOLE_PIXELS = 2048**2
_CACHED_ROWS = 4096
# Snow and cloud are a few times brighter than a dataset's 98th percentile. This is another unit.
_MAX_BRIGHTNESS = 16


def read_image(
    path: Source, spec: ImagerySpec, size: int, bands: BandChoice | None = None
) -> tuple[Patch, tuple[int, int], Notes]:
    """A whole image as a classifier wants it, its original shape, and what was done to it."""
    with open_image(path) as source:
        whole = source.grid.window
        is_large = whole.width * whole.height > _MAX_WHOLE_PIXELS
        # A tile carries the range of its scene, and a large image is a scene.
        is_range_known = is_large or source.has_known_values
        with limit_gdal_cache(source, _CACHED_ROWS) if is_large else nullcontext():
            scene = match_colors(source, spec.bands, bands)
            scene = _fit_small_values(scene, spec.values, is_range_known)
            patch = read_resized(scene, whole, spec.values, size, size)
        return patch, whole.shape, source.notes.merge(scene.notes)


def read_resized(
    scene: Scene, window: Window, values: ValueRange, height: int, width: int
) -> Patch:
    """A window of a fitted scene in another size: uint8 for 8-bit `values`, else float32."""
    if window.width * window.height > _MAX_WHOLE_PIXELS:
        part = scene if window == scene.grid.window else AreaView(scene, window.box())
        reduced = ResampledScene(part, part.grid.resized(width, height))
        pixels, valid = reduced.read(reduced.grid.window)
    else:
        pixels, valid = _resized(scene.read(window), height, width)
    return Patch(_as_type(pixels, values), valid)


def _as_type(pixels: NDArray[Any], values: ValueRange) -> NDArray[Any]:
    if values.bits != 8:
        return pixels.astype(np.float32, copy=False)
    return pixels if pixels.dtype == np.uint8 else np.rint(pixels).clip(0, 255).astype(np.uint8)


def _resized(patch: Patch, height: int, width: int) -> Patch:
    """Reduce by averaging areas and enlarge bilinearly. Nodata does not bleed into imagery."""
    pixels, valid = patch
    if valid.shape == (height, width):
        return patch

    def resize(plane: NDArray[Any]) -> NDArray[Any]:
        smaller = (min(plane.shape[0], height), min(plane.shape[1], width))
        if plane.shape != smaller:
            plane = cv2.resize(plane, smaller[::-1], interpolation=cv2.INTER_AREA)
        if plane.shape != (height, width):
            plane = cv2.resize(plane, (width, height), interpolation=cv2.INTER_LINEAR)
        return plane

    if valid.all():
        planes = pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32)
        return Patch(np.stack(list(map(resize, planes))), np.ones((height, width), bool))
    share = resize(valid.astype(np.float32))
    sums = np.stack(list(map(resize, (pixels * valid).astype(np.float32))))
    return Patch(sums / np.maximum(share, 1e-6), share > 0.5)


def match_colors(scene: Scene, wanted: Bands, choice: BandChoice | None = None) -> Scene:
    """Like `fit_bands`, but grey and colour stand in for each other, as in any photo folder."""
    if scene.bands == wanted and not choice:
        return scene
    chosen = choose_bands(scene, choice)
    if wanted == RGB and chosen.bands in _GRAYS:
        fitted = BandView(chosen, [0, 0, 0], RGB)
        fitted.notes.facts["bands_used"] = "the one grey band as red, green and blue"
        return fitted
    if wanted == (None,) and chosen.bands == RGB:
        return _GrayScene(chosen)
    return match_bands(scene, wanted, choice)


class _GrayScene(SceneView):
    def __init__(self, source: Scene) -> None:
        super().__init__(source)
        self.bands = (None,)
        self.notes.facts["bands_used"] = "red, green and blue as one grey band"

    def read(self, window: Window) -> Patch:
        pixels, valid = self.source.read(window)
        gray = np.tensordot(_LUMA, pixels, 1)[None]
        return Patch((gray if self.dtype.kind == "f" else np.rint(gray)).astype(self.dtype), valid)


def _fit_small_values(scene: Scene, wanted: ValueRange, is_range_known: bool) -> Scene:
    """One small image says little of its range: if of the model's type, a dark one stays dark."""
    if wanted.bits != 8 and scene.dtype != np.uint8:
        own = scene.values()
        is_whole = own.bits is not None or not any(own.high)
        is_own_type = is_whole if wanted.bits else scene.dtype.kind == "f"
        if is_own_type and np.mean(own.high) <= _MAX_BRIGHTNESS * np.abs(wanted.high).mean():
            return scene
    stretched = match_value_range(scene, wanted)
    if stretched is scene or is_range_known:
        return stretched
    # Stretching each band would make a calm sea look like a town. One gain keeps colour and calm.
    own = scene.values()
    middles = [np.mean([values.low, values.high]) for values in (wanted, own)]
    if min(middles) <= 0:
        return stretched
    low, high = (np.array([own.low, own.high]) * middles[0] / middles[1]).tolist()
    scaled = StretchedScene(scene, ValueRange(bits=wanted.bits, low=low, high=high))
    scaled.notes = stretched.notes
    return scaled
