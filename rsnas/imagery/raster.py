"""Any raster that GDAL reads, as a `Scene` with band names and a validity mask."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from numpy.typing import NDArray
from pydantic import ValidationError
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.io import DatasetReader

from rsnas.card import ValueRange
from rsnas.config.values import VECTOR_FORMAT_SUFFIXES
from rsnas.errors import (
    MAX_BANDS,
    MAX_RASTER_XML_BYTES,
    MAX_SIDE,
    RsnasError,
    first_line,
    require_size,
)
from rsnas.imagery import gdal
from rsnas.imagery.band_names import band_name, names_from_descriptions
from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.orientation import UPRIGHT, read_orientation, turned
from rsnas.imagery.prj import find_prj, read_prj
from rsnas.imagery.scene import Patch, Scaling, Scene
from rsnas.records import Notes
from rsnas.utils.paths import Source, Url, raster_name, require_file

RGB = ("red", "green", "blue")
# The GeoTIFF tag in which a tile keeps the value range of its scene.
VALUES_TAG = "RSNAS_VALUES"

# The USDA's name for a sheet of NAIP, such as m_3712213_sw_10_060_20200524.tif.
_NAIP_NAME = re.compile(r"(^|[/\\])m_\d{7}_[ns][ew]_\d\d_(h|\d+)(_\d{8})+\.(tif|jp2)\b")
_VECTOR_SUFFIXES = (*VECTOR_FORMAT_SUFFIXES.values(), ".geojsonl", ".kml", ".gml")
_RAW_PREFIX = "GTIFF_RAW:"
_BASE_CACHE_BYTES = 32 * 2**20
_REDUCED_SIDE = 512
# In a true alpha band, at least this fraction of the visible pixels is fully opaque.
_MIN_OPAQUE_FRACTION = 0.9


class DefaultTags(tuple[str | None, ...]):
    """Red, green, blue and one other: the tags that GDAL gives four bands, whatever they hold.

    They equal those names when a user or a description declares them, but are not to be trusted.
    """


class RasterScene(Scene):
    """A raster on its own pixel grid.

    Its alpha band, mask, nodata value and NaNs make the validity mask. A paletted image is RGB.

    Attributes:
        dataset: The open rasterio dataset.
    """

    def __init__(self, path: Source) -> None:
        dataset = open_raster(path)
        self.dataset = dataset
        self.path = path
        self.notes = Notes()
        self.grid = grid_of(dataset)
        self.dtype = np.dtype(dataset.dtypes[0])
        _, block_width = dataset.block_shapes[0]
        if block_width >= dataset.width:
            bytes_per_pixel = dataset.count * self.dtype.itemsize + 1  # with one for the mask
            self.strip_bytes = dataset.width * bytes_per_pixel

        self._lock = threading.Lock()
        with translate_read_errors(path):
            self._alpha_index = _find_alpha_band(dataset)
        self._indexes = [index for index in dataset.indexes if index != self._alpha_index]
        self._has_mask = dataset.mask_flag_enums[0] == [MaskFlags.per_dataset]
        self._palette = _read_palette(dataset)
        self._stored_black = _read_stored_black(dataset)
        if self._palette is None:
            self.bands = _read_band_names(dataset, self._indexes)
            self.scaling = _read_scaling(dataset, self._indexes)
        else:
            self.bands = RGB
            self.dtype = np.dtype(np.uint8)
        self._values = _read_value_range(dataset, len(self.bands))

    def read(self, window: Window) -> Patch:
        """Read a window and its validity mask."""
        region = window.for_rasterio()
        valid = np.ones(window.shape, bool)
        with self._lock, translate_read_errors(self.path):
            pixels = self._read_bands(window)
            if self._alpha_index:
                valid &= self.dataset.read(self._alpha_index, window=region) > 0
            if self._has_mask:
                valid &= self.dataset.read_masks(1, window=region) > 0
        if self.dataset.nodata is not None:
            # One band at the nodata value is only a dark or a saturated pixel.
            valid &= (pixels != self.dataset.nodata).any(axis=0)
        if pixels.dtype.kind == "f":
            valid &= np.isfinite(pixels).all(axis=0)
            pixels[:, ~valid] = 0
        if self._palette is not None:
            rgba = self._palette[:, pixels[0].astype(np.intp).clip(-1, self._palette.shape[1] - 1)]
            return Patch(rgba[:3], valid & (rgba[3] > 0))
        return Patch(self._stored_black - pixels if self._stored_black else pixels, valid)

    def _read_bands(self, window: Window) -> NDArray[Any]:
        return self.dataset.read(self._indexes, window=window.for_rasterio())

    def close(self) -> None:
        """Close the dataset, once no thread is reading it."""
        with self._lock:
            self.dataset.close()


def open_raster(path: Source) -> DatasetReader:
    """Open a file or URL with rasterio. A photo comes upright, as a viewer shows it.

    Raises:
        RsnasError: If it cannot be read, is too large, or has bands of an unusable type.
    """
    gdal.install_tiff_error_handler()
    with translate_read_errors(path), gdal.allow_no_georeferencing():
        dataset = gdal.open_url(path) if isinstance(path, Url) else _open_local(path)
        problem = _find_problem(dataset)
    if problem:
        dataset.close()
        raise RsnasError(f"{path}: {problem}")
    if isinstance(path, Path) and (orientation := read_orientation(dataset)) != UPRIGHT:
        with translate_read_errors(path):
            return turned(dataset, orientation)
    return dataset


def orientation_of(image: Source) -> int:
    """Return the EXIF orientation by which `open_raster` turns an input."""
    if isinstance(image, Path):
        # A Gaofen package is no raster.
        with (
            suppress(*gdal.GDAL_ERRORS),
            gdal.allow_no_georeferencing(),
            _open_local(image) as dataset,
        ):
            return read_orientation(dataset)
    return UPRIGHT


@contextmanager
def translate_read_errors(path: Source) -> Iterator[None]:
    """Turn GDAL's errors about a file into `RsnasError`, and apply the HTTP settings to a URL."""
    try:
        with gdal.http_settings() if isinstance(path, Url) else nullcontext():
            yield
    except gdal.GDAL_ERRORS as error:
        if isinstance(path, Url):
            raise gdal.url_error(path, error) from None
        if isinstance(error, gdal.RawGdalError) and path.with_suffix(".xml").exists():
            # GDAL parses this sidecar of its own accord, and rasterio does not wrap the error.
            raise RsnasError(
                f"{path.with_suffix('.xml')}: is damaged ({first_line(error)}); get it again, or "
                "delete it"
            ) from error
        if path.suffix.lower() in _VECTOR_SUFFIXES:
            raise RsnasError(
                f"{path}: is a vector file, not imagery; describe it with ogrinfo, or pass it as "
                "--labels, --truth or --aoi"
            ) from error
        cause = first_line(error.__cause__ or error)
        raise RsnasError(
            f"{path}: cannot be read as a raster ({cause}); check that it is a complete image"
        ) from error


def limit_gdal_cache(scene: Scene, rows: int) -> rasterio.Env:
    """Limit GDAL's block cache, by default 5% of memory, to what windows `rows` high need."""
    strip_cache_bytes = scene.strip_bytes * min(rows, scene.grid.height)
    return rasterio.Env(GDAL_CACHEMAX=_BASE_CACHE_BYTES + strip_cache_bytes)


def grid_of(dataset: DatasetReader) -> Grid:
    """Return a dataset's grid, with the CRS of its .prj file if it has none of its own.

    A CRS without a transform georeferences nothing, and is dropped.
    """
    if dataset.transform.is_identity:
        return Grid(dataset.width, dataset.height)
    crs = dataset.crs or None
    is_local = not dataset.name.startswith("/vsi")
    if crs is None and is_local and (prj := find_prj(Path(dataset.name.removeprefix(_RAW_PREFIX)))):
        crs = read_prj(prj, dataset.transform)
    return Grid(dataset.width, dataset.height, dataset.transform, crs=crs)


def _open_local(path: Path) -> DatasetReader:
    require_file(path)
    if path.suffix.lower() == ".vrt":
        require_size(path, MAX_RASTER_XML_BYTES, "build a VRT of fewer tiles")
    # GDAL loads and parses these whole whenever it opens the image.
    for sidecar in (f"{path.name}.aux.xml", f"{path.stem}.xml", f"{path.stem}.XML"):
        require_size(path.parent / sidecar, MAX_RASTER_XML_BYTES, "move it away from the image")
    dataset = rasterio.open(raster_name(path))
    return _without_false_cmyk(dataset) if dataset.driver == "GTiff" else dataset


def _without_false_cmyk(dataset: DatasetReader) -> DatasetReader:
    """Reopen a TIFF for its stored bands, if GDAL would wrongly convert them from CMYK.

    MATLAB and Pillow tag any four bands as CMYK. True inks have a colour profile, or no black.
    """
    is_cmyk = dataset.tags(ns="IMAGE_STRUCTURE").get("SOURCE_COLOR_SPACE") == "CMYK"
    if not is_cmyk or dataset.tags(ns="COLOR_PROFILE"):
        return dataset
    stored = rasterio.open(_RAW_PREFIX + dataset.name)
    wanted, other = (stored, dataset) if _read_reduced(stored, 4).any() else (dataset, stored)
    other.close()
    return wanted


def _read_reduced(dataset: DatasetReader, index: int) -> NDArray[Any]:
    shape = tuple(min(side, _REDUCED_SIDE) for side in dataset.shape)
    return np.asarray(dataset.read(index, out_shape=shape))


def _find_problem(dataset: DatasetReader) -> str | None:
    """Return why a dataset cannot be used, and the remedy; None if it can."""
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
        return "its georeferencing gives its pixels no size; fix it with gdal_edit"
    if dataset.colorinterp[0] == ColorInterp.palette:
        try:
            dataset.colormap(1)
        except ValueError:
            return "its palette is missing; copy it with gdal_translate -colorinterp gray"
        if dataset.dtypes[0].startswith("float"):
            return "is paletted but holds floats; convert it with gdal_translate -ot UInt16"
    return None


def _read_band_names(dataset: DatasetReader, indexes: list[int]) -> tuple[str | None, ...]:
    """Name the bands by their descriptions, or else by their colour interpretation."""
    descriptions = [dataset.descriptions[index - 1] or "" for index in indexes]
    if described := names_from_descriptions(descriptions):
        return described
    tagged = tuple(band_name(dataset.colorinterp[index - 1].name) for index in indexes)
    if tagged == (*RGB, None):
        return (*RGB, "nir") if _NAIP_NAME.search(dataset.name) else DefaultTags(tagged)
    return RGB if len(indexes) == len(RGB) and not all(tagged) else tagged


def _find_alpha_band(dataset: DatasetReader) -> int | None:
    """Return the index of the alpha band, counted from 1.

    Near infrared is often tagged as alpha, so the band's values must also look like a mask.
    """
    if dataset.count == 1 or ColorInterp.alpha not in dataset.colorinterp:
        return None
    index = dataset.colorinterp.index(ColorInterp.alpha) + 1
    if band_name(dataset.descriptions[index - 1]):
        return None
    alpha = _read_reduced(dataset, index)
    visible = alpha[alpha > 0]
    is_mask = not visible.size or (visible == visible.max()).mean() >= _MIN_OPAQUE_FRACTION
    return index if is_mask else None


def _read_palette(dataset: DatasetReader) -> NDArray[np.uint8] | None:
    """Return the RGBA lookup table of a paletted image, in the shape (4, colours + 1).

    The last entry is transparent, and is for the values that have no colour.
    """
    if dataset.count > 1 or dataset.colorinterp[0] != ColorInterp.palette:
        return None
    return np.array([*dataset.colormap(1).values(), (0, 0, 0, 0)], np.uint8).T


def _read_stored_black(dataset: DatasetReader) -> int:
    """Return the value of black, which is the largest one in a TIFF whose zero is white."""
    dtype = np.dtype(dataset.dtypes[0])
    is_gray = dataset.count == 1 and dtype.kind == "u"
    if not is_gray or "MINISWHITE" not in dataset.tags(ns="IMAGE_STRUCTURE"):
        return 0
    bits = int(dataset.tags(1, ns="IMAGE_STRUCTURE").get("NBITS", 8 * dtype.itemsize))
    return (1 << bits) - 1


def _read_scaling(dataset: DatasetReader, indexes: list[int]) -> Scaling | None:
    pairs = tuple((dataset.scales[index - 1], dataset.offsets[index - 1]) for index in indexes)
    return None if set(pairs) == {(1, 0)} else pairs


def _read_value_range(dataset: DatasetReader, band_count: int) -> ValueRange | None:
    try:
        values = ValueRange.model_validate_json(dataset.tags().get(VALUES_TAG, ""))
    except ValidationError:
        return None
    # Other tools copy tags even when they drop bands or convert to 8 bits.
    has_other_bands = len(values.low) != band_count
    has_other_depth = dataset.dtypes[0] == "uint8" and values.bits != 8
    return None if has_other_bands or has_other_depth else values
