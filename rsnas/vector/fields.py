"""Read all the fields of a user's layer, to pass them on to a layer that is written."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from rsnas.errors import RsnasError
from rsnas.vector.features import FieldType
from rsnas.vector.layer import read_table

if TYPE_CHECKING:
    import pyarrow as pa

# The formats use these names for columns of their own.
_RESERVED_NAMES = ("fid", "geom", "geometry")
_MAX_INTEGER = 2**63 - 1


@dataclass(frozen=True)
class Fields:
    """The attributes of the features of a layer.

    Attributes:
        types: The type of each field.
        values: Each field's Python value for each feature; None for null.
    """

    types: dict[str, FieldType]
    values: dict[str, NDArray[np.object_]]

    def take(self, rows: NDArray[np.intp]) -> dict[str, NDArray[Any]]:
        """Return the values of some features. A row of -1 gives nulls."""
        is_present = rows >= 0
        taken = {name: np.full(len(rows), None) for name in self.values}
        for name, column in self.values.items():
            taken[name][is_present] = column[rows[is_present]]
        return taken

    def avoiding(self, names: Iterable[str], prefix: str) -> "Fields":
        """Return the fields, with `prefix` before each name that is in `names` or is reserved.

        Case is ignored, as it is in a GeoPackage and in a shapefile.
        """
        taken = {name.casefold() for name in (*names, *_RESERVED_NAMES)}
        own = {name.casefold() for name in self.types}
        renamed = Fields({}, {})
        for name, field_type in self.types.items():
            new_name = name
            while new_name.casefold() in (taken if new_name == name else taken | own):
                new_name = prefix + new_name
            taken.add(new_name.casefold())
            renamed.types[new_name] = field_type
            renamed.values[new_name] = self.values[name]
        return renamed


def read_fields(path: Path) -> Fields:
    """Read the fields of a vector file that `read_layer` has read, with the same rows.

    Values of a type that not every format has become text: a time as ISO 8601, bytes in
    hexadecimal, and a list or a mapping as JSON.
    """
    fields = Fields({}, {})
    try:
        table = read_table(path)
        for name, column in zip(table.column_names, table.columns, strict=True):
            values = column.to_pylist()
            field_type = _field_type(column.type, values)
            fields.types[name] = field_type
            fields.values[name] = np.array([_convert(v, field_type) for v in values], object)
    except UnicodeError as error:
        raise RsnasError(
            f"{path}: its text is not in UTF-8 or in an encoding that it declares; save it as a "
            "GeoPackage, or name a shapefile's encoding, such as GBK, in a .cpg file beside it"
        ) from error
    return fields


def _field_type(arrow_type: "pa.DataType", values: list[Any]) -> FieldType:
    from pyarrow import types

    if types.is_boolean(arrow_type):
        return "boolean"
    if types.is_integer(arrow_type):
        return "integer" if all((value or 0) <= _MAX_INTEGER for value in values) else "text"
    if types.is_floating(arrow_type) or types.is_decimal(arrow_type):
        return "real"
    return "date" if types.is_date(arrow_type) else "text"


def _convert(value: Any, field_type: FieldType) -> Any:
    if value is None or isinstance(value, str) or field_type in ("boolean", "integer"):
        return value
    if field_type == "real":
        return float(value) if math.isfinite(value) else None
    if isinstance(value, bytes):
        return value.hex()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    return json.dumps(value, ensure_ascii=False, default=str)
