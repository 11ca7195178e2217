"""Write tiles, and Cloud Optimized GeoTIFFs of any size window by window."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import rasterio.shutil
from numpy.typing import NDArray
from rasterio.enums import ColorInterp
from rasterio.errors import NotGeoreferencedWarning
from rasterio.io import DatasetWriter

from rsnas.card import IGNORE_INDEX, LabelClass
from rsnas.imagery.gdal import checked_write
from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.raster import RGB, VALUES_TAG, grid_of, open_raster
from rsnas.imagery.scene import Patch, Scaling, Scene
from rsnas.records import Progress
from rsnas.utils.atomic import atomic_file, scratch_folder
from rsnas.utils.paths import raster_name
from rsnas.utils.threads import available_cores, map_ahead

# Windows aligned to this are compressed once.
BLOCK_SIZE = 512
IMAGERY_DEFLATE_LEVEL = 1
COPY_WINDOW_SIZE = 1024
_MAX_COPY_THREADS = 8  # each has its own working memory

_PLAIN_LAYOUT: dict[str, Any] = {
    "tiled": True,
    "blockxsize": BLOCK_SIZE,
    "blockysize": BLOCK_SIZE,
    "interleave": "band",
    "sparse_ok": True,
    "bigtiff": "if_safer",
    "photometric": "minisblack",
}

WriteWindow = Callable[[Window, NDArray[Any]], None]


def write_image_tile(path: Path, grid: Grid, patch: Patch, scene: Scene) -> None:
    bands = scene.bands
    photometric = "rgb" if tuple(bands) == RGB and patch.pixels.dtype == np.uint8 else "minisblack"
    options = {"compress": "deflate", "photometric": photometric}
    with _create(path, grid, len(bands), patch.pixels.dtype, **options) as tile:
        tile.write(patch.pixels * patch.valid)
        if not patch.valid.all():
            tile.write_mask(patch.valid)
        tile.descriptions = tuple(bands)
        _describe_scaling(tile, scene.scaling)
        tile.update_tags(**{VALUES_TAG: scene.values().model_dump_json()})


def write_label_tile(
    path: Path, grid: Grid, labels: NDArray[Any], classes: Sequence[LabelClass] = ()
) -> None:
    """Write class indices with their colours or, without `classes`, any other whole numbers."""
    with _create(path, grid, 1, labels.dtype, compress="deflate") as tile:
        if classes:
            _describe_classes(tile, classes)
        tile.write(labels, 1)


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
) -> Iterator[WriteWindow]:
    """Yield a function that writes a window; what is never written is nodata."""
    # Classes shrink a hundredfold; imagery hardly at all, and no further at higher DEFLATE levels.
    layout = _PLAIN_LAYOUT | ({"compress": "zstd", "zstd_level": 1} if classes else {})
    with scratch_folder(path) as scratch:
        # The COG driver can only copy, so the windows go to a plain tiled file first.
        plain = scratch / "plain.tif"
        with _create(plain, grid, len(bands), dtype, nodata=nodata, **layout) as raster:
            raster.descriptions = tuple(bands)
            _describe_scaling(raster, scaling)
            if set(RGB) <= set(bands):
                raster.colorinterp = [ColorInterp[b if b in RGB else "undefined"] for b in bands]
            if classes:
                _describe_classes(raster, classes)

            def write(window: Window, pixels: NDArray[Any]) -> None:
                raster.write(pixels.reshape(-1, *window.shape), window=window.for_rasterio())

            yield write
        _write_overviews(plain, layout, bool(classes), threads)
        # A common cloud setting would hide the overviews from GDAL, which would then redo them.
        with (
            atomic_file(path) as draft,
            checked_write(draft),
            rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN=False),
        ):
            rasterio.shutil.copy(
                plain,
                draft,
                driver="COG",
                compress="deflate",
                level=6 if classes else IMAGERY_DEFLATE_LEVEL,
                predictor="no" if classes else "yes",
                overview_resampling="nearest" if classes else "average",
                blocksize=BLOCK_SIZE,
                bigtiff="if_safer",
                num_threads=threads,
            )


def write_scene(scene: Scene, path: Path, progress: Progress) -> None:
    """Write a scene as a Cloud Optimized GeoTIFF, with nodata at NaN or its type's minimum."""
    is_float = scene.dtype.kind == "f"
    threads = min(available_cores(), _MAX_COPY_THREADS)
    nodata = np.nan if is_float else np.iinfo(scene.dtype).min

    def read(window: Window) -> NDArray[Any]:
        pixels, valid = scene.read(window)
        if not is_float:
            # To GDAL, a black pixel in any one band would be nodata there.
            np.maximum(pixels, nodata + 1, out=pixels)
        if not valid.all():
            np.copyto(pixels, nodata, where=~valid)
        return pixels

    windows = list(scene.grid.window.blocks(COPY_WINDOW_SIZE))
    with cog_writer(
        path, scene.grid, scene.bands, scene.dtype, nodata, threads=threads, scaling=scene.scaling
    ) as write:
        for done, pixels in enumerate(map_ahead(read, windows, threads)):
            progress(f"writing {path.name}", done / len(windows))
            write(windows[done], pixels)


def _write_overviews(path: Path, layout: dict[str, Any], is_classes: bool, threads: int) -> None:
    """Halve a raster into `.ovr`, that into `.ovr.ovr` and so on, where GDAL will find them.

    GDAL's own resampling would take as long as the compression.
    """
    with open_raster(path) as fine:
        if max(fine.shape) <= BLOCK_SIZE:
            return
        path, nodata = path.with_name(f"{path.name}.ovr"), fine.nodata
        grid = Grid((fine.width + 1) // 2, (fine.height + 1) // 2)

        def halve(pixels: NDArray[Any]) -> NDArray[Any]:
            return pixels[:, ::2, ::2] if is_classes else _halved(pixels, nodata)

        sources = grid_of(fine).window.blocks(2 * BLOCK_SIZE)
        halves = map_ahead(halve, (fine.read(window=w.for_rasterio()) for w in sources), threads)
        with _create(path, grid, fine.count, fine.dtypes[0], nodata=nodata, **layout) as coarse:
            for window, pixels in zip(grid.window.blocks(BLOCK_SIZE), halves, strict=True):
                coarse.write(pixels, window=window.for_rasterio())
    _write_overviews(path, layout, is_classes, threads)


def _halved(pixels: NDArray[Any], nodata: float | None) -> NDArray[Any]:
    """The mean of the valid pixels in each square of four."""

    def summed(values: NDArray[Any]) -> NDArray[Any]:
        pairs = np.add(values[:, ::2], values[:, 1::2], dtype=np.result_type(values, np.float32))
        return pairs[..., ::2] + pairs[..., 1::2]

    _, height, width = pixels.shape
    if height % 2 or width % 2:
        pixels = np.pad(pixels, ((0, 0), (0, height % 2), (0, width % 2)), mode="edge")
    blank = np.isnan(pixels) if nodata is None or np.isnan(nodata) else pixels == nodata
    if blank.all():
        return pixels[:, ::2, ::2]
    if blank.any():
        count = summed(~blank)
        mean = summed(np.where(blank, 0, pixels)) / np.maximum(count, 1)
        mean = np.where(count > 0, mean, pixels[:, ::2, ::2])
    else:
        mean = summed(pixels) / 4
    return (mean if pixels.dtype.kind == "f" else np.rint(mean, out=mean)).astype(pixels.dtype)


@contextmanager
def _create(
    path: Path, grid: Grid, count: int, dtype: Any, **options: Any
) -> Iterator[DatasetWriter]:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not grid.transform.is_identity:
        options |= {"crs": grid.crs, "transform": grid.transform}
    with checked_write(path, is_sparse="sparse_ok" in options):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", NotGeoreferencedWarning)
            shape = (grid.width, grid.height, count)
            raster = rasterio.open(raster_name(path), "w", "GTiff", *shape, dtype=dtype, **options)
        with raster:
            yield raster


def _describe_scaling(raster: DatasetWriter, scaling: Scaling | None) -> None:
    if scaling:
        raster.scales, raster.offsets = zip(*scaling, strict=True)


def _describe_classes(raster: DatasetWriter, classes: Sequence[LabelClass]) -> None:
    raster.nodata = IGNORE_INDEX
    raster.write_colormap(1, {index: (*label.rgb, 255) for index, label in enumerate(classes)})
    for index, label in enumerate(classes):
        raster.update_tags(**{f"CLASS_{index}": label.name})
        if label.value is not None:
            raster.update_tags(**{f"LABEL_VALUE_{index}": label.value})
