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
from rasterio.errors import NotGeoreferencedWarning
from rasterio.io import DatasetWriter

from rsnas.card import IGNORED, LabelClass, ValueRange
from rsnas.files import atomic_file, scratch_folder
from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.raster import RGB, VALUES_TAG
from rsnas.imagery.scene import Patch

# Windows aligned to this are compressed once.
BLOCK_SIZE = 512

WriteWindow = Callable[[Window, NDArray[Any]], None]


def write_image_tile(
    path: Path, grid: Grid, patch: Patch, bands: Sequence[str | None], values: ValueRange
) -> None:
    photometric = "rgb" if tuple(bands) == RGB and patch.pixels.dtype == np.uint8 else "minisblack"
    options = {"compress": "deflate", "photometric": photometric}
    with _create(path, grid, len(bands), patch.pixels.dtype, **options) as tile:
        tile.write(patch.pixels * patch.valid)
        if not patch.valid.all():
            tile.write_mask(patch.valid)
        tile.descriptions = tuple(bands)
        tile.update_tags(**{VALUES_TAG: values.model_dump_json()})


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
) -> Iterator[WriteWindow]:
    """Yield a function that writes a window; what is never written is nodata."""
    with scratch_folder(path) as scratch:
        # The COG driver can only copy, so the windows go to a plain tiled file first.
        plain = scratch / "plain.tif"
        with _create(
            plain,
            grid,
            len(bands),
            dtype,
            nodata=nodata,
            tiled=True,
            blockxsize=BLOCK_SIZE,
            blockysize=BLOCK_SIZE,
            compress="zstd",
            zstd_level=1,
            sparse_ok=True,
            bigtiff="if_safer",
            photometric="minisblack",
        ) as raster:
            raster.descriptions = tuple(bands)
            if classes:
                _describe_classes(raster, classes)

            def write(window: Window, pixels: NDArray[Any]) -> None:
                raster.write(pixels.reshape(-1, *window.shape), window=window.for_rasterio())

            yield write
        with atomic_file(path) as draft:
            rasterio.shutil.copy(
                plain,
                draft,
                driver="COG",
                compress="deflate",
                predictor="no" if classes else "yes",
                overview_resampling="nearest" if classes else "average",
                blocksize=BLOCK_SIZE,
                bigtiff="if_safer",
                num_threads=threads,
            )


def _create(path: Path, grid: Grid, count: int, dtype: Any, **options: Any) -> DatasetWriter:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not grid.transform.is_identity:
        options |= {"crs": grid.crs, "transform": grid.transform}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", NotGeoreferencedWarning)
        return rasterio.open(
            path.absolute(), "w", "GTiff", grid.width, grid.height, count, dtype=dtype, **options
        )


def _describe_classes(raster: DatasetWriter, classes: Sequence[LabelClass]) -> None:
    raster.nodata = IGNORED
    raster.write_colormap(1, {index: (*label.rgb, 255) for index, label in enumerate(classes)})
    raster.update_tags(**{f"CLASS_{index}": label.name for index, label in enumerate(classes)})
