"""Write layers from Arrow batches: GeoParquet with pyarrow, and the other formats with pyogrio."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pyogrio.raw
import pyproj
import shapely
from pyogrio.errors import DataLayerError, DataSourceError

from rsnas.errors import RsnasError, WriteError, first_line
from rsnas.imagery.grid import Grid
from rsnas.utils.paths import new_vector_name, vector_name
from rsnas.vector.features import Features, FeatureSink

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
_READ_BATCH_ROWS = 4096
# A hundredth of a millimetre. The usual seven decimals would bend the walls of a small house.
_DEGREE_DECIMALS = "10"


@contextmanager
def parquet_sink(path: Path, grid: Grid) -> Iterator[FeatureSink]:
    """Yield a function that appends features to a new GeoParquet 1.1 file."""
    # An explicit null says that the CRS is unknown; leaving it out would claim WGS 84.
    crs = pyproj.CRS(grid.crs.to_wkt()).to_json_dict() if grid.crs else None
    column = {"encoding": "WKB", "geometry_types": ["Polygon"], "crs": crs}
    geo = {"version": "1.1.0", "primary_column": "geometry", "columns": {"geometry": column}}
    schema = _SCHEMA.with_metadata({"geo": json.dumps(geo)})
    row_group: list[pa.RecordBatch] = []

    with pyarrow.parquet.ParquetWriter(path, schema, compression="zstd") as writer:

        def flush() -> None:
            writer.write_table(pa.Table.from_batches(row_group, schema))
            row_group.clear()

        def write(features: Features) -> None:
            row_group.append(_to_batch(features))
            if sum(batch.nbytes for batch in row_group) >= _ROW_GROUP_BYTES:
                flush()

        yield write
        if row_group:
            flush()


@contextmanager
def gdal_sink(path: Path, grid: Grid) -> Iterator[FeatureSink]:
    """Yield a function that appends features to a new GeoJSON, FlatGeobuf or Shapefile.

    GDAL pulls its batches from a stream, and these formats append badly. So the batches are
    spooled to a file, which is converted when the context ends.

    Raises:
        WriteError: If the layer is incomplete. GDAL reports no error when a full disk truncates
            one, so it is read back.
    """
    options = _layer_options(path, grid)
    spool = path.with_name(f"{path.name}.arrows")
    count = 0

    with pa.OSFile(str(spool), "wb") as file, pa.ipc.new_stream(file, _SCHEMA) as writer:

        def write(features: Features) -> None:
            nonlocal count
            writer.write_batch(_to_batch(features))
            count += len(features)

        yield write
    _convert_spool(spool, path, grid, options=options)
    spool.unlink()
    if not _is_complete(path, count, has_crs=grid.crs is not None):
        raise WriteError(path, "it came out incomplete")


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
        pa.array(column, dtype, from_pandas=True)  # so that NaN becomes null
        for column, dtype in zip(columns, _SCHEMA.types, strict=True)
    ]
    return pa.record_batch(arrays, schema=_SCHEMA)


def _layer_options(path: Path, grid: Grid) -> dict[str, str]:
    if path.suffix.lower() != ".geojson" or not grid.crs:
        return {}
    if not (grid.crs.is_geographic or grid.crs.is_projected):
        raise RsnasError(
            f"{path.name}: GeoJSON is in WGS 84, but the scene has a local CRS; "
            "choose another --format"
        )
    return {"RFC7946": "YES", "COORDINATE_PRECISION": _DEGREE_DECIMALS}


def _convert_spool(spool: Path, path: Path, grid: Grid, *, options: dict[str, str]) -> None:
    with pa.OSFile(str(spool)) as file, new_vector_name(path) as name, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'crs' was not provided")
        try:
            pyogrio.raw.write_arrow(
                pa.ipc.open_stream(file),
                name,
                driver=_DRIVERS[path.suffix.lower()],
                geometry_name="geometry",
                geometry_type="Polygon",
                crs=grid.crs.to_wkt() if grid.crs else None,
                layer_options=options,
            )
        except (DataSourceError, DataLayerError) as error:
            raise RsnasError(
                f"{path.name}: cannot be written ({first_line(error)}); "
                "check the disk, or choose another --format"
            ) from error


def _is_complete(path: Path, expected_count: int, *, has_crs: bool) -> bool:
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            pyogrio.raw.open_arrow(
                vector_name(path), batch_size=_READ_BATCH_ROWS, use_pyarrow=True
            ) as (meta, batches),
        ):
            # What a truncated file lacks is the last field of a row, or its geometry.
            last_columns = ("cut", meta["geometry_name"] or "wkb_geometry")
            count = 0
            for batch in batches:
                if not all(_is_filled(batch, column) for column in last_columns):
                    return False
                count += len(batch)
            return count == expected_count and (bool(meta["crs"]) or not has_crs)
    except (DataSourceError, DataLayerError, OSError, ValueError):
        return False


def _is_filled(batch: pa.RecordBatch, column: str) -> bool:
    return column in batch.schema.names and not batch[column].null_count
