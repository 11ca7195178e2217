"""Read the one layer of a vector file as it is stored: its geometries, its CRS and its fields.

GDAL drops a geometry that it cannot parse without a word, and reads a shapefile that declares no
encoding as Latin-1. Both would give wrong labels, so both are checked here.
"""

import json
import mmap
import re
import warnings
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray
from pyproj import CRS

from rsnas.errors import (
    MAX_MEMBERS,
    MAX_TEXT_VECTOR_BYTES,
    MAX_UNPACKED_BYTES,
    RsnasError,
    UsageError,
    describe_bytes,
    first_line,
    require_size,
)
from rsnas.utils.paths import require_file, vector_name

if TYPE_CHECKING:
    import geopandas
    import pyarrow as pa

TEXT_SUFFIXES = (".geojson", ".geojsonl", ".json", ".kml", ".gml")
# Latin-1 maps each byte to one character, so text that is read with it can be decoded afterwards.
_RAW = "ISO-8859-1"
# A .dbf file names its code page in this byte. 0 names none, and 0x57 that of whoever opens it.
_DBF_CODE_PAGE = slice(29, 30)
_UNDECLARED_CODE_PAGES = (b"\x00", b"\x57")
# A .shx file gives the length of each shape in 16-bit words. A polygon without points has 22.
_SHX_HEADER_BYTES = 100
_EMPTY_SHAPE_WORDS = 22
# A feature is a Placemark in KML, and the child of one of these elements in GML.
_GML_MEMBERS = ("featureMember", "featureMembers", "member")
_XML_COORDINATES = ("coordinates", "posList", "pos")


class Layer(NamedTuple):
    """The features of a vector file.

    Attributes:
        geometry: The geometry of each feature, of any type; None where it has none.
        crs: The file's CRS; None if it is unknown.
        values: The value of each in the field that was asked for, as text; "" where it has none.
    """

    geometry: NDArray[Any]
    crs: CRS | None
    values: NDArray[Any] | None


def read_layer(path: Path, field: str | None, encoding: str | None) -> Layer:
    """Read a vector file with one layer.

    Args:
        path: The file.
        field: An attribute to read with the geometries.
        encoding: That of the file's text. The default is the declared one, or else UTF-8.
    """
    # These take half a second to import, and most runs of segment read no vector file.
    import geopandas
    from pyogrio.errors import DataLayerError, DataSourceError

    require_file(path)
    suffix = path.suffix.lower()
    if suffix in TEXT_SUFFIXES:
        require_size(path, MAX_TEXT_VECTOR_BYTES, "cut out your area with ogr2ogr -spat")
    if suffix == ".parquet" and encoding:
        raise UsageError(f"--encoding does not apply to {path}, which is always UTF-8; drop it")
    try:
        if suffix == ".zip":
            _check_zip_size(path)
        if suffix == ".parquet":
            frame = geopandas.read_parquet(path)
        else:
            if not (encoding or (field and _declares_encoding(path))):
                encoding = "UTF-8"
            frame = _read_with_gdal(path, has_fields=field is not None, is_raw=bool(encoding))
        values = None if field is None else _field_values(frame, field, encoding, path)
    except UnicodeError as error:
        raise encoding_error(path, encoding) from error
    except (DataSourceError, DataLayerError, ValueError, SyntaxError, zipfile.BadZipFile) as error:
        cause = first_line(error).partition(";")[0].rstrip(".")
        raise RsnasError(
            f"{path}: cannot be read as a vector file ({cause}); check that it is complete"
        ) from error
    return Layer(frame.geometry.to_numpy(), frame.crs, values)


def read_table(path: Path) -> "pa.Table":
    """Read every field of a file that `read_layer` has read, in the declared encoding or UTF-8.

    Unlike a data frame, an Arrow table keeps the integers of a field that has nulls.
    """
    import pyarrow.parquet
    import pyogrio

    if path.suffix.lower() == ".parquet":
        table = pyarrow.parquet.read_table(path)
        geometries = json.loads(table.schema.metadata[b"geo"])["columns"]
        # The boxes that index a geometry would be wrong for any other.
        boxes = [
            each["covering"]["bbox"]["xmin"][0]
            for each in geometries.values()
            if "covering" in each
        ]
        return table.drop_columns([*geometries, *boxes])
    is_undeclared = bool(_shapefile_part(path, ".dbf", 1)) and not _declares_encoding(path)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        layer = _only_layer(path)
        info = pyogrio.read_info(vector_name(path), layer=layer, encoding=_RAW)
        # GDAL takes the integer "id" of a GeoJSON feature for its key, and makes no field of it.
        may_have_ids = info["driver"].startswith("GeoJSON") and "id" not in info["fields"]
        meta, table = pyogrio.read_arrow(
            vector_name(path),
            layer=layer,
            encoding="UTF-8" if is_undeclared else None,
            # A primary key with a name of its own, such as osm_id, is a field to the user.
            return_fids=may_have_ids or info["fid_column"] not in ("", "fid", *info["fields"]),
        )
    if may_have_ids:
        ids = table.column(0)
        table = table.remove_column(0)
        if not np.array_equal(ids, np.arange(len(ids))):
            table = table.add_column(0, "id", ids)
    return table.drop_columns(meta["geometry_name"] or "wkb_geometry")


def encoding_error(path: Path, encoding: str | None) -> RsnasError:
    """Return the error for text that is not in `encoding`, or in the declared one if it is None."""
    return RsnasError(
        f"{path}: its text is not in {encoding or 'the encoding that it declares'}; name its "
        "encoding, as --encoding gbk or --encoding cp1252"
    )


def _only_layer(path: Path) -> str:
    """Return the name of the one layer with shapes. A table, such as one of styles, is no rival."""
    import pyogrio

    all_layers = pyogrio.list_layers(vector_name(path))
    layers: list[str] = [name for name, geometry_type in all_layers if geometry_type]
    if len(layers) != 1:
        raise RsnasError(
            f"{path}: has {len(layers)} layers with shapes ({', '.join(layers)}); "
            "save the one that is meant as a file of its own"
        )
    return layers[0]


def _read_with_gdal(path: Path, *, has_fields: bool, is_raw: bool) -> "geopandas.GeoDataFrame":
    import pyogrio

    # GDAL warns of each geometry that it fixes.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        layer = _only_layer(path)
        frame = pyogrio.read_dataframe(
            vector_name(path),
            layer=layer,
            encoding=_RAW if is_raw else None,
            columns=None if has_fields else [],
            on_invalid="fix",
        )
    is_lost = frame.geometry.isna()
    if path.suffix.lower() in (".kml", ".gml"):
        is_lost |= frame.geometry.is_empty
    read = len(frame) - int(is_lost.sum())
    # GDAL leaves out the feature for a broken line of GeoJSONL, and all of a GML that is cut short.
    if read < len(frame) or not read or path.suffix.lower() == ".geojsonl":
        lost = _count_stored_geometries(path, layer) - read
        if lost > 0:
            raise RsnasError(
                f"{path}: the geometry of {lost} of its features cannot be read, so their place "
                "is unknown; copy the file again, or redraw or delete them"
            )
    return frame


def _count_stored_geometries(path: Path, layer: str) -> int:
    """Count the features that are stored with a geometry; 0 for a format that does not tell."""
    import pyogrio

    suffix = path.suffix.lower()
    if suffix == ".gpkg":
        name = vector_name(path)
        column = pyogrio.read_info(name, layer=layer, encoding=_RAW)["geometry_name"]
        ids, _ = pyogrio.read_bounds(name, layer=layer, where=f'"{column}" IS NOT NULL')
        return len(ids)
    if suffix in (".kml", ".gml"):
        return _count_xml_geometries(path)
    if suffix == ".gdb":
        # Only with a filter does pyogrio raise the errors that GDAL met on the way.
        pyogrio.read_dataframe(vector_name(path), layer=layer, columns=[], where="FID >= 0")
        return 0
    if suffix in (".geojson", ".json", ".geojsonl"):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            if suffix != ".geojsonl":
                return len(re.findall(rb'"geometry"\s*:\s*\{', text))
            lines = re.findall(rb"(?m)^(?=[^\n]*\S)", text)
            return len(lines) - len(re.findall(rb'"geometry"\s*:\s*null', text))
    index = _shapefile_part(path, ".shx")[_SHX_HEADER_BYTES:]
    return int(np.count_nonzero(np.frombuffer(index, ">i4")[1::2] > _EMPTY_SHAPE_WORDS))


def _count_xml_geometries(path: Path) -> int:
    """Count the features of a KML or GML file that have coordinates."""
    count = 0
    has_coordinates = False
    parents = [""]
    for event, element in ElementTree.iterparse(path, ("start", "end")):
        name = element.tag.rpartition("}")[2]
        if event == "start":
            parents.append(name)
            continue
        parents.pop()
        if name in _XML_COORDINATES and "boundedBy" not in parents:
            has_coordinates |= bool((element.text or "").strip())
        elif name == "Placemark" or parents[-1] in _GML_MEMBERS:
            count += has_coordinates
            has_coordinates = False
        element.clear()
    return count


def _declares_encoding(path: Path) -> bool:
    """Return whether a file is a shapefile that names its encoding."""
    code_page = _shapefile_part(path, ".dbf", _DBF_CODE_PAGE.stop)[_DBF_CODE_PAGE]
    has_code_page = bool(code_page) and code_page not in _UNDECLARED_CODE_PAGES
    return has_code_page or bool(_shapefile_part(path, ".cpg").strip())


def _shapefile_part(path: Path, suffix: str, size: int = -1) -> bytes:
    """Read up to `size` bytes of one file of a shapefile, zipped or not; none if it is missing."""
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            for name in archive.namelist():
                if name.lower().endswith(suffix) and not Path(name).name.startswith("."):
                    with archive.open(name) as member:
                        return member.read(size)
    elif path.suffix.lower() == ".shp":
        for part in filter(Path.is_file, map(path.with_suffix, (suffix, suffix.upper()))):
            with part.open("rb") as file:
                return file.read(size)
    return b""


def _check_zip_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        sizes = [member.file_size for member in archive.infolist()]
    if len(sizes) > MAX_MEMBERS or sum(sizes) > MAX_UNPACKED_BYTES:
        raise RsnasError(
            f"{path}: passes the limit of {describe_bytes(MAX_UNPACKED_BYTES)} unpacked or "
            f"{MAX_MEMBERS} members; if you trust it, unpack it and name the file"
        )


def _field_values(
    frame: "geopandas.GeoDataFrame", field: str, encoding: str | None, path: Path
) -> NDArray[Any]:
    """Return a field as text. With an `encoding`, the frame's text is raw, and is decoded."""

    def decode(text: str, errors: str = "strict") -> str:
        return text.encode(_RAW).decode(encoding, errors) if encoding else text

    if frame.empty:  # an empty GeoJSON file has no fields
        return np.zeros(0, object)
    stored_names = [str(name) for name in frame.columns.drop(frame.geometry.name)]
    # A shapefile cuts long names short, perhaps within a character.
    stored_name_of = {decode(name, "replace"): name for name in stored_names}
    if field not in stored_name_of:
        fields = ", ".join(map(decode, stored_names))
        raise RsnasError(f"{path}: has no field '{field}'; its fields are: {fields or 'none'}")
    column = frame[stored_name_of[field]].convert_dtypes()
    texts = column.astype(str).where(column.notna(), "")
    return texts.map({text: decode(text).strip() for text in texts.unique()}).to_numpy(object)
