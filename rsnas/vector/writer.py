"""Writing footprints to a vector file, batch by batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import shapely

from rsnas.config.values import VECTOR_FORMAT_SUFFIXES
from rsnas.errors import RsnasError
from rsnas.imagery.grid import Grid
from rsnas.utils.atomic import staged_files
from rsnas.vector.features import Features, Footprints
from rsnas.vector.geopackage import geopackage_sink

# Files that describe an earlier layer of the same name, and would be believed of the new one.
_STALE_SUFFIXES = {
    ".shp": (".prj", ".qpj", ".qix", ".sbn", ".sbx"),
    ".gpkg": (".gpkg-wal", ".gpkg-shm", ".gpkg-journal"),
}


def layer_files(path: Path) -> list[Path]:
    """Every file that writing this layer may replace or remove."""
    suffix = path.suffix.lower()
    parts = (".shx", ".dbf", ".cpg") if suffix == ".shp" else ()
    return [path, *map(path.with_suffix, (*parts, *_STALE_SUFFIXES.get(suffix, ())))]


class LayerWriter:
    def __init__(self, sink: Callable[[Features], None], class_names: Sequence[str]) -> None:
        self.count = 0
        self._sink = sink
        self._class_names = np.array(class_names, object)

    def write(self, footprints: Footprints) -> None:
        if not len(footprints):
            return
        self._sink(
            Features(
                np.arange(len(footprints)) + self.count + 1,
                self._class_names[footprints.class_index],
                footprints.area.round(2),
                footprints.confidence.round(3),
                footprints.cut,
                shapely.orient_polygons(footprints.geometry),
            )
        )
        self.count += len(footprints)


@contextmanager
def layer_writer(path: Path, grid: Grid, class_names: Sequence[str]) -> Iterator[LayerWriter]:
    """Write a layer in the format that the suffix names. It appears only when complete."""
    suffix = path.suffix.lower()
    if suffix not in VECTOR_FORMAT_SUFFIXES.values():
        raise RsnasError(
            f"{path}: not a vector format; use one of {', '.join(VECTOR_FORMAT_SUFFIXES.values())}"
        )
    if suffix == ".gpkg":
        open_sink = geopackage_sink
    else:
        # These bring in pandas and a second GDAL, which the default format need not wait for.
        from rsnas.vector.arrow import gdal_sink, parquet_sink

        open_sink = parquet_sink if suffix == ".parquet" else gdal_sink
    names = [file.name for file in layer_files(path)]
    with staged_files(path.parent, names) as folder, open_sink(folder / path.name, grid) as sink:
        yield LayerWriter(sink, class_names)
