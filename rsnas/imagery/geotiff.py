"""Write GeoTIFF tiles, and Cloud Optimized GeoTIFFs (COGs) of any size window by window.

Each file is checked to be complete. It is written in place, since commands stage their outputs.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import rasterio.shutil
from numpy.typing import NDArray
from rasterio.enums import ColorInterp
from rasterio.io import DatasetWriter

from rsnas.card import IGNORE_INDEX, LabelClass
from rsnas.imagery import gdal
from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.raster import RGB, VALUES_TAG, grid_of, open_raster
from rsnas.imagery.scene import Patch, Scaling, Scene
from rsnas.records import Progress
from rsnas.utils.atomic import scratch_folder
from rsnas.utils.paths import raster_name
from rsnas.utils.threads import available_cores, map_ahead

# Windows that are aligned to the blocks are compressed only once.
BLOCK_SIZE = 512
COPY_WINDOW_SIZE = 1024
# Imagery hardly compresses, and no further at higher levels. Classes shrink a hundredfold.
IMAGERY_DEFLATE_LEVEL = 1
CLASS_DEFLATE_LEVEL = 5
_MAX_COPY_THREADS = 8  # each has its own working memory

_SCRATCH_OPTIONS: dict[str, Any] = {
    "tiled": True,
    "blockxsize": BLOCK_SIZE,
    "blockysize": BLOCK_SIZE,
    "interleave": "band",
    "sparse_ok": True,
    "bigtiff": "if_safer",
    "photometric": "minisblack",
}
_CLASS_SCRATCH_OPTIONS = _SCRATCH_OPTIONS | {"compress": "zstd", "zstd_level": 1}
_IMAGERY_COG_OPTIONS = {
    "level": IMAGERY_DEFLATE_LEVEL,
    "predictor": "yes",
    "overview_resampling": "average",
}
_CLASS_COG_OPTIONS = {
    "level": CLASS_DEFLATE_LEVEL,
    "predictor": "no",
    "overview_resampling": "nearest",
}

# Writes pixels of shape (bands, height, width), or (height, width) for one band, to a window.
WriteWindow = Callable[[Window, NDArray[Any]], None]

_log = logging.getLogger(__name__)


def write_image_tile(path: Path, grid: Grid, patch: Patch, scene: Scene) -> None:
    """Write a patch of a scene, with its mask and the scene's band names, scaling and range."""
    dtype = patch.pixels.dtype
    is_rgb = tuple(scene.bands) == RGB and dtype == np.uint8
    photometric = "rgb" if is_rgb else "minisblack"
    with _create(
        path,
        grid,
        count=len(scene.bands),
        dtype=dtype,
        compress="deflate",
        zlevel=IMAGERY_DEFLATE_LEVEL,
        predictor=1 if dtype.kind == "f" else 2,
        photometric=photometric,
    ) as tile:
        tile.write(patch.pixels * patch.valid)
        if not patch.valid.all():
            tile.write_mask(patch.valid)
        tile.descriptions = tuple(scene.bands)
        _tag_scaling(tile, scene.scaling)
        tile.update_tags(**{VALUES_TAG: scene.values().model_dump_json()})


def write_label_tile(
    path: Path, grid: Grid, labels: NDArray[Any], classes: Sequence[LabelClass] = ()
) -> None:
    """Write class indices with their colour map or, without `classes`, any other integers."""
    with _create(path, grid, count=1, dtype=labels.dtype, compress="deflate") as tile:
        if classes:
            _tag_classes(tile, classes)
        tile.write(labels, 1)


def write_scene(scene: Scene, path: Path, progress: Progress) -> None:
    """Write a scene as a COG, whose nodata value is NaN or the minimum of its integer type."""
    is_float = scene.dtype.kind == "f"
    nodata = np.nan if is_float else np.iinfo(scene.dtype).min
    threads = min(available_cores(), _MAX_COPY_THREADS)

    def read(window: Window) -> NDArray[Any]:
        pixels, valid = scene.read(window)
        if not is_float:
            # To GDAL, a black pixel in any one band would be nodata in that band.
            np.maximum(pixels, nodata + 1, out=pixels)
        if not valid.all():
            np.copyto(pixels, nodata, where=~valid)
        return pixels

    windows = list(scene.grid.window.blocks(COPY_WINDOW_SIZE))
    _log.info("%s: copying %d windows on %d threads", scene.path, len(windows), threads)
    with cog_writer(
        path,
        scene.grid,
        scene.bands,
        dtype=scene.dtype,
        nodata=nodata,
        threads=threads,
        scaling=scene.scaling,
    ) as write:
        for done, pixels in enumerate(map_ahead(read, windows, threads)):
            progress(f"writing {path.name}", done / len(windows))
            write(windows[done], pixels)


@contextmanager
def cog_writer(
    path: Path,
    grid: Grid,
    bands: Sequence[str | None],
    dtype: Any,
    nodata: float | None,
    classes: Sequence[LabelClass] = (),
    threads: int = 1,
    scaling: Scaling | None = None,
    tags: Mapping[str, str] | None = None,
    *,
    is_sparse: bool = False,
) -> Iterator[WriteWindow]:
    """Yield a function that writes windows of a COG, in any order.

    GDAL's COG driver can only copy a finished raster, so the windows go to a tiled scratch file
    first, or for a single block to memory. The COG is made from that when the context ends.

    Args:
        path: The COG.
        grid: Its size and georeferencing.
        bands: The description of each band.
        dtype: The type of its pixels.
        nodata: The value of the pixels that are never written.
        classes: For a raster of class indices, the classes that give its colour map.
        threads: The number of threads for overviews and compression.
        scaling: The scale and offset of each band.
        tags: Metadata of the whole file.
        is_sparse: Whether to leave out the blocks that are all nodata, which not every reader
            allows.
    """

    def start(raster: DatasetWriter) -> WriteWindow:
        raster.descriptions = tuple(bands)
        _tag_scaling(raster, scaling)
        raster.update_tags(**(tags or {}))
        if set(RGB) <= set(bands):
            colors = [name if name in RGB else "undefined" for name in bands]
            raster.colorinterp = [ColorInterp[color] for color in colors]
        if classes:
            _tag_classes(raster, classes)

        def write(window: Window, pixels: NDArray[Any]) -> None:
            raster.write(pixels.reshape(-1, *window.shape), window=window.for_rasterio())

        return write

    def copy(source: DatasetWriter | Path) -> None:
        # The overviews are sidecars, and GDAL would build them again if it did not find them.
        with gdal.checked_write(path, is_sparse=is_sparse), gdal.find_sidecars():
            rasterio.shutil.copy(
                source,
                raster_name(path),
                driver="COG",
                compress="deflate",
                blocksize=BLOCK_SIZE,
                bigtiff="if_safer",
                num_threads=threads,
                sparse_ok=is_sparse,
                **(_CLASS_COG_OPTIONS if classes else _IMAGERY_COG_OPTIONS),
            )

    path.parent.mkdir(parents=True, exist_ok=True)
    profile = {"count": len(bands), "dtype": dtype, "nodata": nodata}
    if max(grid.window.shape) <= BLOCK_SIZE:
        with _open_new("", grid, driver="MEM", **profile) as raster:
            raster.write(np.full((len(bands), *grid.window.shape), nodata or 0, dtype))
            yield start(raster)
            copy(raster)
        return
    with scratch_folder(path) as scratch:
        tiled = scratch / "tiled.tif"
        options = _CLASS_SCRATCH_OPTIONS if classes else _SCRATCH_OPTIONS
        with _create(tiled, grid, **profile, **options) as raster:
            yield start(raster)
        _log.debug("%s: building overviews and compressing", path.name)
        _write_overviews(tiled, threads, has_classes=bool(classes))
        copy(tiled.absolute())


def _write_overviews(path: Path, threads: int, *, has_classes: bool) -> None:
    """Halve a raster into `.ovr`, that into `.ovr.ovr` and so on, where GDAL will find them.

    With GDAL's own averaging, a COG takes nearly twice as long (`benchmarks/plumbing.py`).
    """
    overview_path = path.with_name(f"{path.name}.ovr")
    with open_raster(path) as source:
        if max(source.shape) <= BLOCK_SIZE:
            return
        grid = Grid((source.width + 1) // 2, (source.height + 1) // 2)
        is_stored = gdal.stored_blocks(source)
        windows = [
            window
            for window in grid_of(source).window.blocks(2 * BLOCK_SIZE)
            if is_stored[window.top // BLOCK_SIZE :, window.left // BLOCK_SIZE :][:2, :2].any()
        ]
        blocks = (source.read(window=window.for_rasterio()) for window in windows)
        if has_classes:
            halved: Iterator[NDArray[Any]] = (pixels[:, ::2, ::2] for pixels in blocks)
        else:
            halved = map_ahead(partial(_halve, nodata=source.nodata), blocks, threads)
        with _create(
            overview_path,
            grid,
            count=source.count,
            dtype=source.dtypes[0],
            nodata=source.nodata,
            **(_CLASS_SCRATCH_OPTIONS if has_classes else _SCRATCH_OPTIONS),
        ) as overview:
            for window, pixels in zip(windows, halved, strict=True):
                target = Window(window.left // 2, window.top // 2, *pixels.shape[:0:-1])
                overview.write(pixels, window=target.for_rasterio())
    _write_overviews(overview_path, threads, has_classes=has_classes)


def _halve(pixels: NDArray[Any], nodata: float | None) -> NDArray[Any]:
    """Average the valid pixels in each 2 x 2 square of (bands, height, width)."""
    _, height, width = pixels.shape
    if height % 2 or width % 2:
        pixels = np.pad(pixels, ((0, 0), (0, height % 2), (0, width % 2)), mode="edge")
    is_nodata = np.isnan(pixels) if nodata is None or np.isnan(nodata) else pixels == nodata
    if is_nodata.all():
        return pixels[:, ::2, ::2]
    if is_nodata.any():
        count = _sum_2x2(~is_nodata)
        mean = _sum_2x2(np.where(is_nodata, 0, pixels)) / np.maximum(count, 1)
        mean = np.where(count > 0, mean, pixels[:, ::2, ::2])
    else:
        mean = _sum_2x2(pixels) / 4
    if pixels.dtype.kind != "f":
        np.rint(mean, out=mean)
    return mean.astype(pixels.dtype)


def _sum_2x2(values: NDArray[Any]) -> NDArray[Any]:
    row_pairs = np.add(values[:, ::2], values[:, 1::2], dtype=np.result_type(values, np.float32))
    return row_pairs[..., ::2] + row_pairs[..., 1::2]


@contextmanager
def _create(path: Path, grid: Grid, **profile: Any) -> Iterator[DatasetWriter]:
    """Open a new GeoTIFF, and check that it is complete once it is closed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        gdal.checked_write(path, is_sparse="sparse_ok" in profile),
        _open_new(raster_name(path), grid, driver="GTiff", **profile) as raster,
    ):
        yield raster


def _open_new(name: str | Path, grid: Grid, **profile: Any) -> DatasetWriter:
    if not grid.transform.is_identity:
        profile |= {"crs": grid.crs, "transform": grid.transform}
    with gdal.allow_no_georeferencing():
        return rasterio.open(name, "w", width=grid.width, height=grid.height, **profile)


def _tag_scaling(raster: DatasetWriter, scaling: Scaling | None) -> None:
    if scaling:
        raster.scales, raster.offsets = zip(*scaling, strict=True)


def _tag_classes(raster: DatasetWriter, classes: Sequence[LabelClass]) -> None:
    raster.nodata = IGNORE_INDEX
    raster.write_colormap(1, {index: (*label.rgb, 255) for index, label in enumerate(classes)})
    for index, label in enumerate(classes):
        raster.update_tags(**{f"CLASS_{index}": label.name})
        if label.value is not None:
            raster.update_tags(**{f"LABEL_VALUE_{index}": label.value})
