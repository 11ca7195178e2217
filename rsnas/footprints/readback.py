"""Read a layer back, since GDAL says nothing when a full disk cuts off the end of one."""

import warnings
from pathlib import Path

import pyogrio.errors
import pyogrio.raw

from rsnas.errors import WriteError
from rsnas.imagery.names import vector_name

_BATCH_ROWS = 4096


def require_whole_layer(path: Path, features: int, has_crs: bool) -> None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            is_whole = _is_whole(path, features, has_crs)
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError, OSError, ValueError):
        is_whole = False
    if not is_whole:
        raise WriteError.of(path, "it came out incomplete")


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
