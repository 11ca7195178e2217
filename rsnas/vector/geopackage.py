"""Write a GeoPackage 1.2 of one polygon layer with an R-tree index and a style, using SQLite alone.

The other formats use pyogrio, which imports pandas and a second GDAL. With it, segmenting a small
tile takes 1.35 s and not 0.9 s, and a scene of 6,144 pixels a side peaks at 700 MB and not 575 MB.
"""

import sqlite3
import struct
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray
from rasterio.crs import CRS

from rsnas.errors import RsnasError, first_line
from rsnas.utils.threads import in_batches
from rsnas.vector.features import Attributes, FeatureSink, Schema

_UNDEFINED_CARTESIAN_SRS = -1
_UNDEFINED_GEOGRAPHIC_SRS = 0
_WGS84_SRS = 4326
# GDAL turns the standard's two undefined systems into a CRS, but reads this one as none.
_GDAL_UNDEFINED_SRS = 99_999
_CUSTOM_SRS = 100_000
# SQLite, the standard and QGIS reserve these for tables of their own.
_RESERVED_PREFIXES = ("gpkg", "sqlite_", "layer_styles")
# The magic, version 1, and the flags for little-endian without an envelope. The SRS ID follows.
_GEOMETRY_HEADER = b"GP\x00\x01"
# Every version of SQLite takes this many values in one statement.
_MAX_VARIABLES = 999
_COLUMN_TYPES = {
    "integer": "INTEGER",
    "real": "REAL",
    "boolean": "BOOLEAN",
    "text": "TEXT",
    "date": "DATE",
}

_SCHEMA = """
PRAGMA application_id = 0x47504B47;
PRAGMA user_version = 10200;
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
BEGIN;
CREATE TABLE gpkg_spatial_ref_sys (
    srs_name TEXT NOT NULL, srs_id INTEGER NOT NULL PRIMARY KEY, organization TEXT NOT NULL,
    organization_coordsys_id INTEGER NOT NULL, definition TEXT NOT NULL, description TEXT);
CREATE TABLE gpkg_contents (
    table_name TEXT NOT NULL PRIMARY KEY, data_type TEXT NOT NULL, identifier TEXT UNIQUE,
    description TEXT DEFAULT '',
    last_change DATETIME NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ','now')),
    min_x DOUBLE, min_y DOUBLE, max_x DOUBLE, max_y DOUBLE,
    srs_id INTEGER REFERENCES gpkg_spatial_ref_sys(srs_id));
CREATE TABLE gpkg_geometry_columns (
    table_name TEXT NOT NULL UNIQUE REFERENCES gpkg_contents(table_name),
    column_name TEXT NOT NULL, geometry_type_name TEXT NOT NULL,
    srs_id INTEGER NOT NULL REFERENCES gpkg_spatial_ref_sys(srs_id),
    z TINYINT NOT NULL, m TINYINT NOT NULL, PRIMARY KEY (table_name, column_name));
CREATE TABLE gpkg_extensions (
    table_name TEXT, column_name TEXT, extension_name TEXT NOT NULL, definition TEXT NOT NULL,
    scope TEXT NOT NULL, UNIQUE (table_name, column_name, extension_name));
CREATE TABLE {layer} (fid INTEGER PRIMARY KEY AUTOINCREMENT NOT NULL, {columns});
CREATE VIRTUAL TABLE {index} USING rtree(id, minx, maxx, miny, maxy);
"""
# QGIS looks for a layer's default style in a table of this name and form.
_STYLE_TABLE = """
CREATE TABLE layer_styles (
    id INTEGER PRIMARY KEY AUTOINCREMENT NOT NULL, f_table_catalog TEXT(256) DEFAULT '',
    f_table_schema TEXT(256) DEFAULT '', f_table_name TEXT(256), f_geometry_column TEXT(256),
    styleName TEXT(30), styleQML TEXT, styleSLD TEXT, useAsDefault BOOLEAN, description TEXT,
    owner TEXT(30), ui TEXT(30),
    update_time DATETIME DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ','now')))
"""

# The standard's triggers, which keep the R-tree up to date when a GIS edits the layer.
_HAS_GEOMETRY = "(NEW.geom NOT NULL AND NOT ST_IsEmpty(NEW.geom))"
_HAS_NO_GEOMETRY = "(NEW.geom IS NULL OR ST_IsEmpty(NEW.geom))"
_INSERT = """INSERT OR REPLACE INTO {index} VALUES
    (NEW.fid, ST_MinX(NEW.geom), ST_MaxX(NEW.geom), ST_MinY(NEW.geom), ST_MaxY(NEW.geom));"""
_DELETE = "DELETE FROM {index} WHERE id = OLD.fid;"
# By the suffix of each trigger's name: its event, condition and action.
_TRIGGERS = {
    "insert": ("INSERT", _HAS_GEOMETRY, _INSERT),
    "update1": ("UPDATE OF geom", f"OLD.fid = NEW.fid AND {_HAS_GEOMETRY}", _INSERT),
    "update2": ("UPDATE OF geom", f"OLD.fid = NEW.fid AND {_HAS_NO_GEOMETRY}", _DELETE),
    "update3": ("UPDATE", f"OLD.fid != NEW.fid AND {_HAS_GEOMETRY}", _DELETE + _INSERT),
    "update4": (
        "UPDATE",
        f"OLD.fid != NEW.fid AND {_HAS_NO_GEOMETRY}",
        "DELETE FROM {index} WHERE id IN (OLD.fid, NEW.fid);",
    ),
    "delete": ("DELETE", "OLD.geom NOT NULL", _DELETE),
}


@contextmanager
def geopackage_sink(path: Path, schema: Schema) -> Iterator[FeatureSink]:
    """Yield a function that appends features to a new GeoPackage.

    The layer is named after the file.
    """
    try:
        with closing(sqlite3.connect(path, check_same_thread=False)) as database:
            layer = _Layer(database, path.stem, schema)
            yield layer.insert
            layer.finish()
    except sqlite3.Error as error:
        raise RsnasError(
            f"{path.name}: cannot be written ({first_line(error)}); check the disk"
        ) from error


class _Layer:
    """The feature table of a new GeoPackage, with its index and metadata."""

    def __init__(self, database: sqlite3.Connection, name: str, schema: Schema) -> None:
        self._database = database
        self._schema = schema
        self._count = 0
        self._name = f"layer_{name}" if name.lower().startswith(_RESERVED_PREFIXES) else name
        self._table = _quote(self._name)
        self._index = _quote(f"rtree_{self._name}_geom")
        self._extent = np.full(4, np.nan)  # min x, min y, max x, max y
        fields = (f"{_quote(name)} {_COLUMN_TYPES[kind]}" for name, kind in schema.fields.items())
        columns = ", ".join([f"geom {schema.geometry_type.upper()}", *fields])
        database.executescript(
            _SCHEMA.format(layer=self._table, index=self._index, columns=columns)
        )
        self._srs_id = self._register_srs(schema.crs)

    def insert(self, geometry: NDArray[np.object_], attributes: Attributes) -> None:
        """Add features to the table and to the index."""
        header = _GEOMETRY_HEADER + struct.pack("<i", self._srs_id)
        ids = range(self._count + 1, self._count + len(geometry) + 1)
        self._count += len(geometry)
        blobs = [header + wkb for wkb in shapely.to_wkb(geometry)]
        columns = [attributes[name].tolist() for name in self._schema.fields]
        self._insert_rows(self._table, ids, blobs, *columns)
        bounds = shapely.bounds(geometry)
        min_x, min_y, max_x, max_y = bounds.T.tolist()
        self._insert_rows(self._index, ids, min_x, max_x, min_y, max_y)
        self._extent[:2] = np.fmin(self._extent[:2], bounds[:, :2].min(axis=0))
        self._extent[2:] = np.fmax(self._extent[2:], bounds[:, 2:].max(axis=0))

    def finish(self) -> None:
        """Write the metadata and the triggers, and commit.

        The triggers come last, because they call spatial functions that plain SQLite lacks.
        """
        execute = self._database.execute
        execute(
            "INSERT INTO gpkg_contents"
            " (table_name, data_type, identifier, min_x, min_y, max_x, max_y, srs_id)"
            " VALUES (?, 'features', ?, ?, ?, ?, ?, ?)",
            (self._name, self._name, *self._extent.tolist(), self._srs_id),
        )
        execute(
            "INSERT INTO gpkg_geometry_columns VALUES (?, 'geom', ?, ?, 0, 0)",
            (self._name, self._schema.geometry_type.upper(), self._srs_id),
        )
        execute(
            "INSERT INTO gpkg_extensions VALUES (?, 'geom', 'gpkg_rtree_index', ?, 'write-only')",
            (self._name, "http://www.geopackage.org/spec120/#extension_rtree"),
        )
        for suffix, (event, condition, action) in _TRIGGERS.items():
            trigger = _quote(f"rtree_{self._name}_geom_{suffix}")
            execute(
                f"CREATE TRIGGER {trigger} AFTER {event} ON {self._table} WHEN {condition}"
                f" BEGIN {action.format(index=self._index)} END"
            )
        if self._schema.style:
            self._add_style(self._schema.style)
        self._database.commit()

    def _insert_rows(self, table: str, *columns: Sequence[object]) -> None:
        """Insert many rows with each statement. `executemany` would wait for the GIL after each."""
        marks = f"({', '.join('?' * len(columns))})"
        for rows in in_batches(zip(*columns, strict=True), max(_MAX_VARIABLES // len(columns), 1)):
            statement = f"INSERT INTO {table} VALUES {', '.join([marks] * len(rows))}"
            self._database.execute(statement, list(chain.from_iterable(rows)))

    def _add_style(self, qml: str) -> None:
        """Store the default style. Its table is listed last, so readers still take the polygons."""
        execute = self._database.execute
        execute(_STYLE_TABLE)
        execute(
            "INSERT INTO layer_styles"
            " (f_table_name, f_geometry_column, styleName, styleQML, useAsDefault)"
            " VALUES (?, 'geom', 'rsnas', ?, 1)",
            (self._name, qml),
        )
        execute(
            "INSERT INTO gpkg_contents (table_name, data_type, identifier)"
            " VALUES ('layer_styles', 'attributes', 'layer_styles')"
        )

    def _register_srs(self, crs: CRS | None) -> int:
        """List the three systems that every GeoPackage holds and the layer's, and return its ID."""
        systems = {
            _UNDEFINED_CARTESIAN_SRS: ("Undefined Cartesian SRS", "NONE", "undefined"),
            _UNDEFINED_GEOGRAPHIC_SRS: ("Undefined geographic SRS", "NONE", "undefined"),
            _WGS84_SRS: ("WGS 84", "EPSG", CRS.from_epsg(_WGS84_SRS).to_wkt()),
        }
        if crs is None:
            layer_srs_id = _GDAL_UNDEFINED_SRS
            systems[layer_srs_id] = ("Undefined SRS", "GDAL", 'LOCAL_CS["Undefined SRS"]')
        else:
            epsg = crs.to_epsg(confidence_threshold=100)
            wkt = crs.to_wkt()
            crs_name = wkt.split('"')[1]
            layer_srs_id = epsg or _CUSTOM_SRS
            systems[layer_srs_id] = (crs_name, "EPSG" if epsg else "NONE", wkt)
        self._database.executemany(
            "INSERT INTO gpkg_spatial_ref_sys VALUES (?, ?, ?, ?, ?, NULL)",
            [
                (name, srs_id, organization, srs_id, definition)
                for srs_id, (name, organization, definition) in systems.items()
            ],
        )
        return layer_srs_id


def _quote(identifier: str) -> str:
    return '"' + identifier.replace('"', '""') + '"'
