"""A classifier's input: an image, or a cell of a scene, preprocessed and resized to a chip.

Training, `classify` and `evaluate` all read through here, so they cannot disagree.
"""

import logging
import os
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from rasterio.enums import MaskFlags
from rasterio.io import DatasetReader

from rsnas.card import ImagerySpec, ValueRange
from rsnas.errors import RsnasError
from rsnas.imagery import gdal
from rsnas.imagery.band_order import RGBN
from rsnas.imagery.bands import BandChoice, choose_bands, gray_as_rgb, match_bands
from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.open import IMAGE_SUFFIXES, open_scene
from rsnas.imagery.orientation import UPRIGHT, read_orientation
from rsnas.imagery.preprocess import match_value_range
from rsnas.imagery.raster import RGB, DefaultTags, limit_gdal_cache
from rsnas.imagery.scene import Patch, Scene, SceneView
from rsnas.imagery.views import AreaView, BandView, ResampledScene, StretchedScene, resize_masked
from rsnas.records import Notes
from rsnas.utils.paths import Source

Bands = tuple[str | None, ...]

_GRAY = (None,)
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R BT.601
# A larger image or window is downsampled block by block, so that no scene is held in memory.
_MAX_IN_MEMORY_PIXELS = 2048**2
_CACHED_ROWS = 4096
# Snow and cloud are a few times brighter than a dataset's 98th percentile. An image that is
# brighter by this factor must be in other units.
_MAX_BRIGHTNESS = 16
# Image editors and libraries scale 8-bit values to these when they change the type.
_SCALED_WHITE_LEVELS = (1, 255 * 256, 255 * 257)
_FAST_PATH_DRIVERS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}
_DECODE_ERRORS = (*gdal.GDAL_ERRORS, OSError, ValueError)

_log = logging.getLogger(__name__)


def read_image(
    path: Source,
    spec: ImagerySpec,
    size: int,
    bands: BandChoice | None = None,
    white_level: float | None = None,
) -> tuple[Patch, Grid, Notes]:
    """Read a whole image as the input of a classifier.

    Args:
        path: The image.
        spec: The imagery that the classifier was trained on.
        size: The side of the chip, in pixels.
        bands: The value of `--bands`.
        white_level: The value of `--white-level`.

    Returns:
        The chip, the image's own grid, and notes on what was done to it.
    """
    with open_image(path) as source, ExitStack() as settings:
        window = source.grid.window
        is_large = window.width * window.height > _MAX_IN_MEMORY_PIXELS
        if not isinstance(source, DecodedScene):
            # `shared_gdal_env` hides sidecars, and a VRT opens its sources only when it is read.
            settings.enter_context(gdal.find_sidecars())
        if is_large:
            settings.enter_context(limit_gdal_cache(source, _CACHED_ROWS))
        # A tile carries the value range of its scene, and a large image is a scene.
        has_scene_range = is_large or source.has_known_values
        scene = match_colors(source, spec.bands, bands)
        if white_level:
            scene = match_white_level(scene, spec.values, white_level)
        else:
            scene = _match_chip_values(scene, spec.values, has_scene_range=has_scene_range)
        patch = read_resized(scene, window, spec.values, height=size, width=size)
        notes = source.notes.merge(scene.notes)
        _log.debug("%s: resized from %s to %d pixels; %s", path, window.shape, size, notes.facts)
        return patch, source.grid, notes


def read_resized(
    scene: Scene, window: Window, values: ValueRange, height: int, width: int
) -> Patch:
    """Read a window in another size, as uint8 for 8-bit `values` and otherwise as float32."""
    if window.width * window.height > _MAX_IN_MEMORY_PIXELS:
        part = scene if window == scene.grid.window else AreaView(scene, window.box())
        resampled = ResampledScene(part, part.grid.resized(width, height))
        patch = resampled.read(resampled.grid.window)
    else:
        patch = scene.read(window)
        if window.shape != (height, width):
            patch = resize_masked(patch, partial(_resize_band, height=height, width=width))
    return Patch(_cast(patch.pixels, values), patch.valid)


def match_colors(scene: Scene, wanted: Bands, choice: BandChoice | None = None) -> Scene:
    """Do `match_bands`, but convert between grey and RGB, which folders of photos often mix."""
    if scene.bands == wanted and not choice:
        return scene
    if isinstance(scene.bands, DefaultTags) and not choice and _may_lack_tags(wanted):
        return BandView(scene, range(len(wanted)), wanted)
    chosen = choose_bands(scene, choice)
    if wanted == RGB and (gray := gray_as_rgb(chosen)):
        return gray
    if wanted == _GRAY and chosen.bands == RGB:
        return _GrayView(chosen)
    return match_bands(scene, wanted, choice)


def match_white_level(scene: Scene, wanted: ValueRange, level: float) -> Scene:
    """Scale all bands alike, so that `level` becomes white in the model's units.

    For a model of more than 8 bits, white is the 98th percentile of its brightest band.
    """
    white = 255 if wanted.bits == 8 else max(wanted.high)
    count = len(scene.bands)
    current = ValueRange(bits=None, low=(0,) * count, high=(level,) * count)
    target = ValueRange(bits=wanted.bits, low=(0,) * count, high=(white,) * count)
    view = StretchedScene(scene, target, current=current)
    view.notes.add(stretched=f"{level:g} to the model's {white:g}")
    return view


def open_image(path: Source) -> Scene:
    """Do `open_scene`, with a fast path for a small JPEG or PNG that will be read whole.

    Most of the time of `open_scene` goes into looking for sidecars, masks and georeferencing,
    which such files seldom have: 300 EuroSAT JPEGs take 260 ms with it, and 72 ms here. GDAL
    still decodes them, because other JPEG libraries round and upsample the chroma differently.

    No collar is looked for, because an image of snow or of deep water may be all white or black.
    """
    if isinstance(path, Path) and (driver := _FAST_PATH_DRIVERS.get(path.suffix.lower())):
        with suppress(*_DECODE_ERRORS):  # `open_scene` will say what is wrong
            pixels = _decode_plain_image(path.absolute(), driver)
            if pixels is not None:
                return DecodedScene(path, pixels)
    return open_scene(path, trust_tags=True)


def shared_gdal_env() -> AbstractContextManager[object]:
    """Return a context for many `read_image` calls, each of which would otherwise set GDAL up."""
    return gdal.skip_sidecars()


class DecodedScene(Scene):
    """Grey or RGB `pixels` in memory, of shape (bands, height, width), without georeferencing."""

    def __init__(self, path: Path, pixels: NDArray[Any]) -> None:
        band_count, height, width = pixels.shape
        self.path = path
        self.grid = Grid(width, height)
        self.bands = RGB if band_count == len(RGB) else _GRAY
        self.dtype = pixels.dtype
        self.notes = Notes()
        self._pixels = pixels

    def read(self, window: Window) -> Patch:
        """Copy a window. All of its pixels are valid."""
        pixels = self._pixels[:, window.top : window.bottom, window.left : window.right]
        return Patch(pixels.copy(), np.ones(window.shape, bool))

    def close(self) -> None:
        """Do nothing, since no file is open."""


class _GrayView(SceneView):
    """The luma of an RGB scene."""

    def __init__(self, source: Scene) -> None:
        super().__init__(source)
        self.bands = _GRAY
        self.notes.add(bands_used="red, green and blue as one grey band")

    def read(self, window: Window) -> Patch:
        pixels, valid = self.source.read(window)
        gray = np.tensordot(_LUMA_WEIGHTS, pixels, axes=1)[None]
        if self.dtype.kind != "f":
            gray = np.rint(gray)
        return Patch(gray.astype(self.dtype), valid)


def _may_lack_tags(wanted: Bands) -> bool:
    """Return whether a model may have learned from `DefaultTags`, and so takes those in order.

    One small image seldom shows its order. Such a model has no name for one of its four bands.
    """
    return len(wanted) == len(RGBN) and None in wanted


def _match_chip_values(scene: Scene, wanted: ValueRange, *, has_scene_range: bool) -> Scene:
    """Do `match_value_range` for one small image, which says little about its sensor's range.

    Raises:
        RsnasError: If it needs a stretch, which would make a dark sea as bright as a town.
    """
    if _is_in_model_units(scene, wanted):
        return scene  # a dark image stays dark
    if not has_scene_range and wanted.bits == 8 and (level := _white_of_scaled_bytes(scene)):
        return match_white_level(scene, wanted, level)
    stretched = match_value_range(scene, wanted)
    if "stretched" not in stretched.notes.facts or has_scene_range or not scene.sample().size:
        return stretched
    raise RsnasError(
        f"{scene.path}: its {scene.dtype} values are not in the model's units, and a small image "
        "does not show how bright it is; convert it, or give classify the value that is white as "
        "--white-level"
    )


def _white_of_scaled_bytes(scene: Scene) -> float | None:
    """Return the value of white if an image is 8-bit imagery that was saved in another type."""
    if scene.dtype == np.uint8:
        return None
    pixels = scene.sample().astype(np.float32)
    for level in _SCALED_WHITE_LEVELS:
        as_bytes = pixels * (255 / level)
        rounded = np.rint(as_bytes).clip(0, 255)
        if rounded.any() and np.allclose(as_bytes, rounded, rtol=0, atol=1e-3):
            return level if level > 1 or scene.dtype.kind == "f" else None
    return None


def _is_in_model_units(scene: Scene, wanted: ValueRange) -> bool:
    """Return whether an image of high bit depth has the model's type, and plausible values."""
    if wanted.bits == 8 or scene.dtype == np.uint8:
        return False
    current = scene.values()
    holds_integers = current.bits is not None or not any(current.high)
    has_same_type = holds_integers if wanted.bits else scene.dtype.kind == "f"
    max_brightness = _MAX_BRIGHTNESS * np.abs(wanted.high).mean()
    return bool(has_same_type and np.mean(current.high) <= max_brightness)


def _resize_band(band: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    """Downsample by area averaging, and upsample bilinearly."""
    reduced_height, reduced_width = min(band.shape[0], height), min(band.shape[1], width)
    if band.shape != (reduced_height, reduced_width):
        band = cv2.resize(band, (reduced_width, reduced_height), interpolation=cv2.INTER_AREA)
    if band.shape != (height, width):
        band = cv2.resize(band, (width, height), interpolation=cv2.INTER_LINEAR)
    return band


def _cast(pixels: NDArray[Any], values: ValueRange) -> NDArray[Any]:
    if values.bits != 8:
        return pixels.astype(np.float32, copy=False)
    if pixels.dtype == np.uint8:
        return pixels
    return np.rint(pixels).clip(0, 255).astype(np.uint8)


def _decode_plain_image(path: Path, driver: str) -> NDArray[Any] | None:
    """Return the pixels of a small, upright 8-bit image without a mask or sidecar, or None."""
    if _may_have_sidecar(path):
        return None
    # `rasterio.open` enters an Env for each file: 500 JPEGs take 71 ms with it, 51 ms without.
    with (
        gdal.skip_sidecars(),
        gdal.allow_no_georeferencing(),
        closing(DatasetReader(path, driver=driver)) as dataset,
    ):
        is_plain = (
            (dataset.count == len(RGB) or (dataset.count == 1 and driver == "JPEG"))
            and dataset.dtypes[0] == "uint8"
            and dataset.width * dataset.height <= _MAX_IN_MEMORY_PIXELS
            and dataset.mask_flag_enums[0] == [MaskFlags.all_valid]
            and read_orientation(dataset) == UPRIGHT
        )
        return dataset.read() if is_plain else None


def _may_have_sidecar(path: Path) -> bool:
    folder, name = os.path.split(path)
    mtime_ns = os.stat(folder).st_mtime_ns  # noqa: PTH116 (pathlib is slower)
    return _base_name(name) in _sidecar_base_names(folder, mtime_ns)


@lru_cache(maxsize=4096)
def _sidecar_base_names(folder: str, mtime_ns: int) -> frozenset[str]:
    """List a folder's files other than images. `mtime_ns` serves only to invalidate the cache."""
    with os.scandir(folder) as entries:
        names = (entry.name.lower() for entry in entries)
        return frozenset(_base_name(name) for name in names if not name.endswith(IMAGE_SUFFIXES))


def _base_name(name: str) -> str:
    """Return what a.jpg shares with a.jgw, a.jpg.aux.xml and a_rpc.txt."""
    return name.lower().partition(".")[0].removesuffix("_rpc")
