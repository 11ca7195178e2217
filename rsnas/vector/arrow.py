"""Write layers from Arrow batches: GeoParquet with pyarrow, and the other formats with pyogrio."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.parquet
import pyogrio.raw
import pyproj
import shapely
from numpy.typing import NDArray
from pyogrio.errors import DataLayerError, DataSourceError

from rsnas.errors import RsnasError, WriteError, first_line
from rsnas.imagery.grid import lon_lat_transformer
from rsnas.utils.paths import new_vector_name, vector_name
from rsnas.vector.features import Attributes, FeatureSink, Schema

_ARROW_TYPES = {
    "integer": pa.int64(),
    "real": pa.float64(),
    "boolean": pa.bool_(),
    "text": pa.string(),
    "date": pa.date32(),
}
_DRIVERS = {".geojson": "GeoJSON", ".fgb": "FlatGeobuf", ".shp": "ESRI Shapefile"}
_ROW_GROUP_BYTES = 8 * 2**20
_READ_BATCH_ROWS = 4096
# A hundredth of a millimetre. The usual seven decimals would bend the walls of a small house.
_DEGREE_DECIMALS = "10"


@contextmanager
def parquet_sink(path: Path, schema: Schema) -> Iterator[FeatureSink]:
    """Yield a function that appends features to a new GeoParquet 1.1 file."""
    # An explicit null says that the CRS is unknown; leaving it out would claim WGS 84.
    crs = pyproj.CRS(schema.crs.to_wkt()).to_json_dict() if schema.crs else None
    column = {"encoding": "WKB", "geometry_types": [schema.geometry_type], "crs": crs}
    geo = {"version": "1.1.0", "primary_column": "geometry", "columns": {"geometry": column}}
    columns = _arrow_schema(schema).with_metadata({"geo": json.dumps(geo)})
    row_group: list[pa.RecordBatch] = []

    with pyarrow.parquet.ParquetWriter(path, columns, compression="zstd") as writer:

        def flush() -> None:
            writer.write_table(pa.Table.from_batches(row_group, columns))
            row_group.clear()

        def write(geometry: NDArray[np.object_], attributes: Attributes) -> None:
            row_group.append(_to_batch(geometry, attributes, columns))
            if sum(batch.nbytes for batch in row_group) >= _ROW_GROUP_BYTES:
                flush()

        yield write
        if row_group:
            flush()


@contextmanager
def gdal_sink(path: Path, schema: Schema) -> Iterator[FeatureSink]:
    """Yield a function that appends features to a new GeoJSON, FlatGeobuf or Shapefile.

    GDAL pulls its batches from a stream, and these formats append badly. So the batches are
    spooled to a file, which is converted when the context ends.

    Raises:
        WriteError: If the layer is incomplete. GDAL reports no error when a full disk truncates
            one, so it is read back.
    """
    options = _layer_options(path, schema)
    spool = path.with_name(f"{path.name}.arrows")
    columns = _arrow_schema(schema)
    value_count = 0

    with pa.OSFile(str(spool), "wb") as file, pa.ipc.new_stream(file, columns) as writer:

        def write(geometry: NDArray[np.object_], attributes: Attributes) -> None:
            nonlocal value_count
            batch = _to_batch(geometry, attributes, columns)
            writer.write_batch(batch)
            value_count += _count_values(batch)

        yield write
    _convert_spool(spool, path, schema, options=options)
    spool.unlink()
    if not _is_complete(path, value_count, has_crs=schema.crs is not None):
        raise WriteError(path, "it came out incomplete")


def _arrow_schema(schema: Schema) -> pa.Schema:
    types = {name: _ARROW_TYPES[field_type] for name, field_type in schema.fields.items()}
    return pa.schema(types | {"geometry": pa.binary()})


def _to_batch(
    geometry: NDArray[np.object_], attributes: Attributes, columns: pa.Schema
) -> pa.RecordBatch:
    values = {**attributes, "geometry": shapely.to_wkb(geometry)}
    # With from_pandas, NaN becomes null.
    arrays = [pa.array(values[field.name], from_pandas=True).cast(field.type) for field in columns]
    return pa.record_batch(arrays, schema=columns)


def _layer_options(path: Path, schema: Schema) -> dict[str, str]:
    if path.suffix.lower() != ".geojson" or not schema.crs:
        return {}
    if lon_lat_transformer(schema.crs.to_wkt()) is None:
        raise RsnasError(
            f"{path.name}: GeoJSON is in WGS 84, to which the scene's CRS cannot be converted; "
            "choose another --format"
        )
    return {"RFC7946": "YES", "COORDINATE_PRECISION": _DEGREE_DECIMALS}


def _convert_spool(spool: Path, path: Path, schema: Schema, *, options: dict[str, str]) -> None:
    with pa.OSFile(str(spool)) as file, new_vector_name(path) as name, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'crs' was not provided")
        # A shapefile cuts the names of its fields to 10 bytes, and text to 254.
        warnings.filterwarnings("ignore", "Normalized/laundered field name|(?s:Value .* truncated)")
        try:
            pyogrio.raw.write_arrow(
                pa.ipc.open_stream(file),
                name,
                driver=_DRIVERS[path.suffix.lower()],
                geometry_name="geometry",
                geometry_type=schema.geometry_type,
                crs=schema.crs.to_wkt() if schema.crs else None,
                layer_options=options,
            )
        except (DataSourceError, DataLayerError) as error:
            raise RsnasError(
                f"{path.name}: cannot be written ({first_line(error)}); "
                "check the disk, or choose another --format"
            ) from error


def _is_complete(path: Path, value_count: int, *, has_crs: bool) -> bool:
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            pyogrio.raw.open_arrow(
                vector_name(path), batch_size=_READ_BATCH_ROWS, use_pyarrow=True
            ) as (meta, batches),
        ):
            has_all_values = sum(map(_count_values, batches)) >= value_count
            return has_all_values and (bool(meta["crs"]) or not has_crs)
    except (DataSourceError, DataLayerError, OSError, ValueError):
        return False


def _count_values(batch: pa.RecordBatch) -> int:
    """Count the values that are not null. In a shapefile, blank text is null too."""
    count = 0
    for column in batch.columns:
        count += len(column) - column.null_count
        if pa.types.is_string(column.type):
            count -= pyarrow.compute.match_substring_regex(column, "^ *$").true_count
    return count
