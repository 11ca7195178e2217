"""Read a layer back, since GDAL says nothing when a full disk cuts off the end of one.

The formats that are written from Arrow batches: GeoParquet, and those that GDAL writes.
"""

import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pyogrio.errors
import pyogrio.raw
import pyproj
import shapely

from rsnas.errors import RsnasError, WriteError, first_line
from rsnas.imagery.grid import Grid
from rsnas.utils.paths import new_vector_name, vector_name
from rsnas.vector.features import Features

_BATCH_ROWS = 4096


def require_whole_layer(path: Path, features: int, has_crs: bool) -> None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            is_whole = _is_whole(path, features, has_crs)
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError, OSError, ValueError):
        is_whole = False
    if not is_whole:
        raise WriteError(path, "it came out incomplete")


def _is_whole(path: Path, features: int, has_crs: bool) -> bool:
    opened = pyogrio.raw.open_arrow(vector_name(path), batch_size=_BATCH_ROWS, use_pyarrow=True)
    with opened as (meta, batches):
        for batch in batches:
            # The last of a row's fields, and its geometry, are what a short file lacks.
            columns = ["cut", meta["geometry_name"] or "wkb_geometry"]
            if set(columns) - set(batch.schema.names) or any(batch[c].null_count for c in columns):
                return False
            features -= len(batch)
        return features == 0 and (bool(meta["crs"]) or not has_crs)


_SCHEMA = pa.schema(
    {
        "id": pa.int64(),
        "class": pa.string(),
        "area_m2": pa.float64(),
        "confidence": pa.float64(),
        "cut": pa.bool_(),
        "geometry": pa.binary(),
    }
)
_DRIVERS = {".geojson": "GeoJSON", ".fgb": "FlatGeobuf", ".shp": "ESRI Shapefile"}
_ROW_GROUP_BYTES = 8 * 2**20
# A hundredth of a millimetre. The usual seven decimals would bend the walls of a small house.
_DEGREE_DECIMALS = "10"


@contextmanager
def parquet_sink(path: Path, grid: Grid) -> Iterator[Callable[[Features], None]]:
    # An explicit null says that the CRS is unknown; leaving it out would claim WGS 84.
    crs = pyproj.CRS(grid.crs.to_wkt()).to_json_dict() if grid.crs else None
    column = {"encoding": "WKB", "geometry_types": ["Polygon"], "crs": crs}
    geo = {"version": "1.1.0", "primary_column": "geometry", "columns": {"geometry": column}}
    schema = _SCHEMA.with_metadata({"geo": json.dumps(geo)})
    waiting: list[pa.RecordBatch] = []

    def flush() -> None:
        writer.write_table(pa.Table.from_batches(waiting, schema))
        waiting.clear()

    def write(features: Features) -> None:
        waiting.append(_to_batch(features))
        if sum(batch.nbytes for batch in waiting) >= _ROW_GROUP_BYTES:
            flush()

    with pyarrow.parquet.ParquetWriter(path, schema, compression="zstd") as writer:
        yield write
        if waiting:
            flush()


@contextmanager
def gdal_sink(path: Path, grid: Grid) -> Iterator[Callable[[Features], None]]:
    """GDAL pulls its batches and these formats append badly, so batches wait in a file."""
    driver = _DRIVERS[path.suffix.lower()]
    options = {}
    if driver == "GeoJSON" and grid.crs:
        if not (grid.crs.is_geographic or grid.crs.is_projected):
            raise RsnasError(
                f"{path.name}: GeoJSON is in WGS 84, but the scene has a local CRS; "
                "choose another --format"
            )
        options = {"RFC7946": "YES", "COORDINATE_PRECISION": _DEGREE_DECIMALS}
    spool = path.with_name(path.name + ".arrows")
    counts: list[int] = []

    def write(features: Features) -> None:
        writer.write_batch(_to_batch(features))
        counts.append(len(features))

    with pa.OSFile(str(spool), "wb") as file, pa.ipc.new_stream(file, _SCHEMA) as writer:
        yield write
    with pa.OSFile(str(spool)) as file, new_vector_name(path) as name, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'crs' was not provided")
        try:
            pyogrio.raw.write_arrow(
                pa.ipc.open_stream(file),
                name,
                driver=driver,
                geometry_name="geometry",
                geometry_type="Polygon",
                crs=grid.crs.to_wkt() if grid.crs else None,
                layer_options=options,
            )
        except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
            raise RsnasError(
                f"{path.name}: cannot be written ({first_line(error)}); "
                "check the disk, or choose another --format"
            ) from error
    spool.unlink()
    require_whole_layer(path, sum(counts), has_crs=grid.crs is not None)


def _to_batch(features: Features) -> pa.RecordBatch:
    columns = (
        features.id,
        features.class_name,
        features.area,
        features.confidence,
        features.cut,
        shapely.to_wkb(features.geometry),
    )
    arrays = [
        pa.array(column, kind, from_pandas=True)  # so that NaN becomes null
        for column, kind in zip(columns, _SCHEMA.types, strict=True)
    ]
    return pa.record_batch(arrays, schema=_SCHEMA)
