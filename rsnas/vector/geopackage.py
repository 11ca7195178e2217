"""A GeoPackage 1.2 of one polygon layer with a spatial index, written with SQLite alone.

Importing pyogrio, and pandas with it, takes longer than segmenting a small tile.
"""

import sqlite3
import struct
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import shapely
from rasterio.crs import CRS

from rsnas.errors import RsnasError, first_line
from rsnas.imagery.grid import Grid
from rsnas.vector.features import Features

_UNDEFINED_CARTESIAN = -1
_CUSTOM_SRS = 100_000

_SCHEMA = """
PRAGMA application_id = 0x47504B47;
PRAGMA user_version = 10200;
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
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
CREATE TABLE {layer} (
    fid INTEGER PRIMARY KEY AUTOINCREMENT NOT NULL, geom POLYGON,
    id INTEGER, class TEXT, area_m2 REAL, confidence REAL, cut BOOLEAN);
CREATE VIRTUAL TABLE {index} USING rtree(id, minx, maxx, miny, maxy);
"""

# The standard's triggers, which keep the index true when a GIS edits the layer.
_IS_SET = "(NEW.geom NOT NULL AND NOT ST_IsEmpty(NEW.geom))"
_IS_UNSET = "(NEW.geom IS NULL OR ST_IsEmpty(NEW.geom))"
_ENTER = """INSERT OR REPLACE INTO {index} VALUES
    (NEW.fid, ST_MinX(NEW.geom), ST_MaxX(NEW.geom), ST_MinY(NEW.geom), ST_MaxY(NEW.geom));"""
_REMOVE = "DELETE FROM {index} WHERE id = OLD.fid;"
_TRIGGERS = {
    "insert": ("INSERT", _IS_SET, _ENTER),
    "update1": ("UPDATE OF geom", f"OLD.fid = NEW.fid AND {_IS_SET}", _ENTER),
    "update2": ("UPDATE OF geom", f"OLD.fid = NEW.fid AND {_IS_UNSET}", _REMOVE),
    "update3": ("UPDATE", f"OLD.fid != NEW.fid AND {_IS_SET}", _REMOVE + _ENTER),
    "update4": (
        "UPDATE",
        f"OLD.fid != NEW.fid AND {_IS_UNSET}",
        "DELETE FROM {index} WHERE id IN (OLD.fid, NEW.fid);",
    ),
    "delete": ("DELETE", "OLD.geom NOT NULL", _REMOVE),
}


@contextmanager
def geopackage_sink(path: Path, grid: Grid) -> Iterator[Callable[[Features], None]]:
    try:
        with closing(sqlite3.connect(path, check_same_thread=False)) as database:
            layer = _Layer(database, path.stem, grid.crs)
            yield layer.insert
            layer.complete()
    except sqlite3.Error as error:
        raise RsnasError(
            f"{path.name}: cannot be written ({first_line(error)}); check the disk"
        ) from error


class _Layer:
    def __init__(self, database: sqlite3.Connection, name: str, crs: CRS | None) -> None:
        self._database = database
        # SQLite and the standard keep these beginnings for tables of their own.
        self._name = f"layer_{name}" if name.lower().startswith(("gpkg", "sqlite_")) else name
        self._table, self._index = _quoted(self._name), _quoted(f"rtree_{self._name}_geom")
        self._extent = np.full(4, np.nan)
        database.executescript(_SCHEMA.format(layer=self._table, index=self._index))
        self._srs = self._register(crs)

    def insert(self, features: Features) -> None:
        header = struct.pack("<2sBBi", b"GP", 0, 1, self._srs)  # little-endian, no envelope
        ids = features.id.tolist()
        blobs = [header + wkb for wkb in shapely.to_wkb(features.geometry)]
        values = (features.class_name, features.area, features.confidence, features.cut)
        self._database.executemany(
            f"INSERT INTO {self._table} VALUES (?, ?, ?, ?, ?, ?, ?)",
            zip(ids, blobs, ids, *(column.tolist() for column in values), strict=True),
        )
        bounds = shapely.bounds(features.geometry)
        self._database.executemany(
            f"INSERT INTO {self._index} VALUES (?, ?, ?, ?, ?)",
            zip(ids, *bounds.T[[0, 2, 1, 3]].tolist(), strict=True),
        )
        self._extent[:2] = np.fmin(self._extent[:2], bounds[:, :2].min(axis=0))
        self._extent[2:] = np.fmax(self._extent[2:], bounds[:, 2:].max(axis=0))

    def complete(self) -> None:
        execute = self._database.execute
        execute(
            "INSERT INTO gpkg_contents"
            " (table_name, data_type, identifier, min_x, min_y, max_x, max_y, srs_id)"
            " VALUES (?, 'features', ?, ?, ?, ?, ?, ?)",
            (self._name, self._name, *self._extent.tolist(), self._srs),
        )
        execute(
            "INSERT INTO gpkg_geometry_columns VALUES (?, 'geom', 'POLYGON', ?, 0, 0)",
            (self._name, self._srs),
        )
        execute(
            "INSERT INTO gpkg_extensions VALUES (?, 'geom', 'gpkg_rtree_index', ?, 'write-only')",
            (self._name, "http://www.geopackage.org/spec120/#extension_rtree"),
        )
        for ending, (event, condition, action) in _TRIGGERS.items():
            execute(
                f"CREATE TRIGGER {_quoted(f'rtree_{self._name}_geom_{ending}')}"
                f" AFTER {event} ON {self._table} WHEN {condition}"
                f" BEGIN {action.format(index=self._index)} END"
            )
        self._database.commit()

    def _register(self, crs: CRS | None) -> int:
        """List the three systems that every GeoPackage holds, and the layer's own."""
        systems = {
            _UNDEFINED_CARTESIAN: ("Undefined Cartesian SRS", "NONE", "undefined"),
            0: ("Undefined geographic SRS", "NONE", "undefined"),
            4326: ("WGS 84", "EPSG", CRS.from_epsg(4326).to_wkt()),
        }
        if crs is None:
            # GDAL turns the standard's undefined systems into a CRS, and reads this one as none.
            srs = 99_999
            systems[srs] = ("Undefined SRS", "GDAL", 'LOCAL_CS["Undefined SRS"]')
        else:
            code = crs.to_epsg(confidence_threshold=100)
            srs, wkt = code or _CUSTOM_SRS, crs.to_wkt()
            systems[srs] = (wkt.split('"')[1], "EPSG" if code else "NONE", wkt)
        self._database.executemany(
            "INSERT INTO gpkg_spatial_ref_sys VALUES (?, ?, ?, ?, ?, NULL)",
            [(name, id_, body, id_, wkt) for id_, (name, body, wkt) in systems.items()],
        )
        return srs


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
