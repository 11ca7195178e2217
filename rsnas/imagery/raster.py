"""Any raster that GDAL reads, as a Scene: its band names and which pixels are valid."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from numpy.typing import NDArray
from pydantic import ValidationError
from rasterio._err import CPLE_BaseError
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader

from rsnas.card import ValueRange
from rsnas.errors import (
    MAX_BANDS,
    MAX_RASTER_XML_BYTES,
    MAX_SIDE,
    RsnasError,
    first_line,
    require_size,
)
from rsnas.imagery import gdal
from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.scene import Patch, Scaling, Scene
from rsnas.records import Notes
from rsnas.utils.paths import Source, Url, raster_name, require_file

RGB = ("red", "green", "blue")
BAND_NAMES = (*RGB, "nir", "pan", "coastal", "rededge", "swir1", "swir2")
VALUES_TAG = "RSNAS_VALUES"

_SPELLINGS = {
    "r": "red",
    "g": "green",
    "b": "blue",
    "n": "nir",
    "near infrared": "nir",
    "near-infrared": "nir",
    "panchromatic": "pan",
} | {name: name for name in BAND_NAMES}
_CACHE_BYTES = 48 * 2**20
_ALPHA_SAMPLE_SIDE = 512
_ALPHA_TWO_VALUED_SHARE = 0.9


@contextmanager
def translate_read_errors(path: Source) -> Iterator[None]:
    """Turn GDAL's complaints about a file into one line for the user."""
    try:
        with gdal.fetching() if isinstance(path, Url) else nullcontext():
            yield
    except (RasterioError, CPLE_BaseError) as error:
        if isinstance(path, Url):
            raise gdal.unreadable(path, error) from None
        if isinstance(error, CPLE_BaseError) and path.with_suffix(".xml").exists():
            # GDAL parses the sidecar unasked, and rasterio passes its complaint on unwrapped.
            raise RsnasError(
                f"{path.with_suffix('.xml')}: is damaged ({first_line(error)}); get it again, or "
                "delete it"
            ) from error
        cause = first_line(error.__cause__ or error)
        raise RsnasError(
            f"{path}: cannot be read as a raster ({cause}); check that it is a complete image"
        ) from error


def open_raster(path: Source) -> DatasetReader:
    with translate_read_errors(path), warnings.catch_warnings():
        warnings.simplefilter("ignore", NotGeoreferencedWarning)
        dataset = gdal.open_remote(path) if isinstance(path, Url) else _open_local(path)
    if fault := _unusable(dataset):
        dataset.close()
        raise RsnasError(f"{path}: {fault}")
    return dataset


def _open_local(path: Path) -> DatasetReader:
    require_file(path)
    if path.suffix.lower() == ".vrt":
        require_size(path, MAX_RASTER_XML_BYTES, "build a VRT of fewer sheets")
    # GDAL parses these whole, unasked.
    for sidecar in (f"{path.name}.aux.xml", f"{path.stem}.xml", f"{path.stem}.XML"):
        require_size(path.parent / sidecar, MAX_RASTER_XML_BYTES, "move it away from the image")
    return rasterio.open(raster_name(path))


def _unusable(dataset: DatasetReader) -> str | None:
    if not dataset.count:
        return "holds several rasters and no bands of its own; extract one with gdal_translate -sds"
    if max(dataset.shape) > MAX_SIDE or dataset.count > MAX_BANDS:
        return (
            f"{dataset.width} x {dataset.height} pixels in {dataset.count} bands, outside the "
            f"limits of {MAX_SIDE:,} a side and {MAX_BANDS} bands; extract a part of it"
        )
    if dataset.dtypes[0].startswith("complex"):
        return "holds complex numbers; convert it to amplitude"
    if len(set(dataset.dtypes)) > 1:
        return "its bands differ in type; give them one with gdal_translate -ot"
    if dataset.transform.is_degenerate or not np.isfinite(dataset.transform).all():
        return "its georeferencing gives its pixels no size; mend it with gdal_edit"
    return None


def limit_gdal_cache(scene: Scene, rows: int) -> rasterio.Env:
    """Hold GDAL's block cache, by default 5% of memory, to what windows `rows` high need."""
    return rasterio.Env(
        GDAL_CACHEMAX=_CACHE_BYTES + scene.strip_bytes * min(rows, scene.grid.height)
    )


def grid_of(dataset: DatasetReader) -> Grid:
    # A CRS without a transform places nothing.
    crs = dataset.crs if dataset.crs and not dataset.transform.is_identity else None
    return Grid(dataset.width, dataset.height, dataset.transform, crs)


class RasterScene(Scene):
    """A raster on its own pixel grid."""

    def __init__(self, path: Source) -> None:
        self.path, self.notes = path, Notes()
        self.dataset = dataset = open_raster(path)
        self.grid = grid_of(dataset)
        self.dtype = np.dtype(dataset.dtypes[0])
        if dataset.block_shapes[0][1] >= dataset.width:
            self.strip_bytes = dataset.width * (dataset.count * self.dtype.itemsize + 1)
        self._lock = threading.Lock()
        with translate_read_errors(path):
            self._alpha = _alpha_band(dataset)
        self._indexes = [index for index in dataset.indexes if index != self._alpha]
        self._has_mask = dataset.mask_flag_enums[0] == [MaskFlags.per_dataset]
        self._palette = _palette(dataset)
        if self._palette is None:
            self.bands = _band_names(dataset, self._indexes)
        else:
            self.bands, self.dtype = RGB, np.dtype(np.uint8)
        self.scaling = _scaling(dataset, self._indexes) if self._palette is None else None
        self._values = _tagged_values(dataset, len(self.bands))

    def read(self, window: Window) -> Patch:
        region = window.for_rasterio()
        valid = np.ones(window.shape, bool)
        with self._lock, translate_read_errors(self.path):
            pixels = self.dataset.read(self._indexes, window=region)
            if self._alpha:
                valid &= self.dataset.read(self._alpha, window=region) > 0
            if self._has_mask:
                valid &= self.dataset.read_masks(1, window=region) > 0
        if self.dataset.nodata is not None:
            # One band at the nodata value is only a dark or a saturated pixel.
            valid &= (pixels != self.dataset.nodata).any(axis=0)
        if pixels.dtype.kind == "f":
            valid &= np.isfinite(pixels).all(axis=0)
            pixels[:, ~valid] = 0
        if self._palette is not None:
            colors = self._palette[:, pixels[0]]
            pixels, valid = colors[:3], valid & (colors[3] > 0)
        return Patch(pixels, valid)

    def close(self) -> None:
        with self._lock:
            self.dataset.close()


def band_name(text: str | None) -> str | None:
    """The standard name of a band, if the text gives one."""
    return _SPELLINGS.get((text or "").strip().lower())


def _band_names(dataset: DatasetReader, indexes: list[int]) -> tuple[str | None, ...]:
    described = tuple(band_name(dataset.descriptions[index - 1]) for index in indexes)
    if any(described):
        return described
    tagged = tuple(band_name(dataset.colorinterp[index - 1].name) for index in indexes)
    return RGB if len(indexes) == 3 and not all(tagged) else tagged


def _alpha_band(dataset: DatasetReader) -> int | None:
    """The band that is a mask. Near infrared is often tagged alpha, so the values must agree."""
    if dataset.count == 1 or ColorInterp.alpha not in dataset.colorinterp:
        return None
    index = dataset.colorinterp.index(ColorInterp.alpha) + 1
    if band_name(dataset.descriptions[index - 1]):
        return None
    shape = tuple(min(side, _ALPHA_SAMPLE_SIDE) for side in dataset.shape)
    alpha = dataset.read(index, out_shape=shape)
    shown = alpha[alpha > 0]
    is_mask = not shown.size or (shown == shown.max()).mean() >= _ALPHA_TWO_VALUED_SHARE
    return index if is_mask else None


def _palette(dataset: DatasetReader) -> NDArray[Any] | None:
    """Red, green, blue and alpha by pixel value."""
    if dataset.count > 1 or dataset.colorinterp[0] != ColorInterp.palette:
        return None
    table = np.zeros((4, np.iinfo(dataset.dtypes[0]).max + 1), np.uint8)
    for value, color in dataset.colormap(1).items():
        table[:, value] = color
    return table


def _scaling(dataset: DatasetReader, indexes: list[int]) -> Scaling | None:
    pairs = tuple((dataset.scales[index - 1], dataset.offsets[index - 1]) for index in indexes)
    return None if set(pairs) == {(1, 0)} else pairs


def _tagged_values(dataset: DatasetReader, bands: int) -> ValueRange | None:
    try:
        values = ValueRange.model_validate_json(dataset.tags().get(VALUES_TAG, ""))
    except ValidationError:
        return None
    # Other tools copy tags even when they drop bands or convert to 8 bits.
    is_stale = len(values.low) != bands or (dataset.dtypes[0] == "uint8" and values.bits != 8)
    return None if is_stale else values
