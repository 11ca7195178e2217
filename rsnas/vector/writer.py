"""Write polygons to a vector file, batch by batch, in the format that its suffix names."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from rsnas.config.values import VECTOR_FORMAT_SUFFIXES
from rsnas.errors import RsnasError
from rsnas.imagery.grid import Grid
from rsnas.vector.features import Attributes, FeatureSink, FieldType, Footprints, Schema
from rsnas.vector.geopackage import geopackage_sink

# The sidecars that are written with a layer, and those that a GIS may have left beside an earlier
# layer of the same name, which it would wrongly apply to the new one.
_SIDECAR_SUFFIXES = {
    ".shp": (".shx", ".dbf", ".cpg", ".prj", ".qpj", ".qix", ".sbn", ".sbx"),
    ".gpkg": (".gpkg-wal", ".gpkg-shm", ".gpkg-journal"),
}
_FOOTPRINT_FIELDS: dict[str, FieldType] = {
    "id": "integer",
    "class": "text",
    "area_m2": "real",
    "confidence": "real",
    "cut": "boolean",
}
_AREA_DECIMALS = 2
_CONFIDENCE_DECIMALS = 3


class LayerWriter:
    """Appends footprints to an open layer. `layer_writer` makes one.

    Attributes:
        count: The number of features that have been written.
    """

    def __init__(self, sink: FeatureSink, class_names: Sequence[str]) -> None:
        self.count = 0
        self._sink = sink
        self._class_names = np.array(class_names, object)

    def write(self, footprints: Footprints, **more_fields: NDArray[Any]) -> None:
        """Number the footprints and write them, with the values of the layer's `more_fields`."""
        attributes = {
            "id": np.arange(len(footprints)) + self.count + 1,
            "class": self._class_names[footprints.class_index],
            "area_m2": footprints.area.round(_AREA_DECIMALS),
            "confidence": footprints.confidence.round(_CONFIDENCE_DECIMALS),
            "cut": footprints.cut,
        }
        self._sink(footprints.geometry, attributes | more_fields)
        self.count += len(footprints)


@contextmanager
def layer_writer(
    path: Path,
    grid: Grid,
    class_names: Sequence[str],
    *,
    more_fields: Mapping[str, FieldType] | None = None,
    style: str | None = None,
) -> Iterator[LayerWriter]:
    """Yield the writer of a new layer, which is complete when the context ends.

    Args:
        path: A file that does not exist yet. It is written in place, since commands stage their
            outputs.
        grid: The grid in whose map coordinates the footprints are.
        class_names: The name of each class index.
        more_fields: The type of each field that follows those of `Footprints`.
        style: A QGIS style, for a GeoPackage.
    """
    fields = {**_FOOTPRINT_FIELDS, **(more_fields or {})}
    with feature_writer(path, Schema(grid.crs, fields, style=style)) as sink:
        yield LayerWriter(sink, class_names)


@contextmanager
def feature_writer(path: Path, schema: Schema) -> Iterator[FeatureSink]:
    """Yield a function that appends polygons with any fields to a new layer.

    The polygons must not be empty. They are written with counter-clockwise exterior rings. The
    layer is complete when the context ends.

    Args:
        path: A file that does not exist yet, as for `layer_writer`.
        schema: What the layer holds.
    """
    with _open_sink(path, schema) as sink:

        def write(geometry: NDArray[np.object_], attributes: Attributes) -> None:
            if not len(geometry):
                return
            if schema.geometry_type == "MultiPolygon":
                parts, rows = shapely.get_parts(geometry, return_index=True)
                geometry = shapely.multipolygons(parts, indices=rows)
            sink(shapely.orient_polygons(geometry), attributes)

        yield write


def layer_files(path: Path) -> list[Path]:
    """Return every file that a command replaces or removes when it writes this layer."""
    suffixes = _SIDECAR_SUFFIXES.get(path.suffix.lower(), ())
    return [path, *map(path.with_suffix, suffixes)]


def _open_sink(path: Path, schema: Schema) -> AbstractContextManager[FeatureSink]:
    suffix = path.suffix.lower()
    known_suffixes = VECTOR_FORMAT_SUFFIXES.values()
    if suffix not in known_suffixes:
        raise RsnasError(f"{path}: not a vector format; use one of {', '.join(known_suffixes)}")
    if suffix == ".gpkg":
        return geopackage_sink(path, schema)
    # This imports pandas and a second GDAL, which the default format need not wait for.
    from rsnas.vector.arrow import gdal_sink, parquet_sink

    return parquet_sink(path, schema) if suffix == ".parquet" else gdal_sink(path, schema)
