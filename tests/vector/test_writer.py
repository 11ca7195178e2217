"""Writing footprints in each vector format."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing

import geopandas
import numpy as np
import pyogrio
import pytest
import shapely
from affine import Affine
from rasterio.crs import CRS

from rsnas.config.values import VECTOR_FORMAT_SUFFIXES
from rsnas.errors import RsnasError
from rsnas.imagery.grid import Grid
from rsnas.vector.features import Footprints
from rsnas.vector.writer import layer_writer
from tests.helpers.towns import UTM, utm_grid

NAMES = ["background", "forêt"]
# Zone 45's central meridian, 87° east, has an easting of 500 km.
YARD = shapely.box(500_000, 0, 500_010, 10) - shapely.box(500_004, 4, 500_006, 6)
SHED = shapely.box(500_020, 0, 500_023, 2)
FOOTPRINTS = Footprints(
    np.array([YARD, SHED]),
    np.array([1, 0], np.uint8),
    np.array([96.0, np.nan]),
    np.array([0.87654, 0.5]),
    np.array([True, False]),
)
every_format = pytest.mark.parametrize("suffix", VECTOR_FORMAT_SUFFIXES.values())


def write(path, grid=None, batches=(FOOTPRINTS[:1], Footprints.empty(), FOOTPRINTS[1:])):
    with layer_writer(path, grid or utm_grid(), NAMES) as layer:
        for batch in batches:
            layer.write(batch)
    assert layer.count == sum(map(len, batches))
    return (geopandas.read_parquet if path.suffix == ".parquet" else geopandas.read_file)(path)


@every_format
def test_a_layer_round_trips_its_fields_and_geometry(tmp_path, suffix):
    frame = write(tmp_path / f"town.v2{suffix}").sort_values("id")
    assert list(frame.columns) == ["id", "class", "area_m2", "confidence", "cut", "geometry"]
    assert frame["id"].tolist() == [1, 2]
    assert frame["class"].tolist() == ["forêt", "background"]
    np.testing.assert_array_equal(frame["area_m2"], [96, np.nan])
    assert frame["confidence"].tolist() == [0.877, 0.5]
    assert frame["cut"].tolist() == [True, False]
    assert frame.crs.to_epsg() == (4326 if suffix == ".geojson" else 32645)
    polygons = frame.to_crs(UTM).geometry.to_numpy()
    assert shapely.hausdorff_distance(polygons, FOOTPRINTS.geometry).max() < 1e-4
    assert all(path.name.startswith("town.v2.") for path in tmp_path.iterdir())


@every_format
def test_no_footprints_give_an_empty_layer(tmp_path, suffix):
    assert len(write(tmp_path / f"empty{suffix}", batches=[])) == 0


@pytest.mark.parametrize("suffix", [".gpkg", ".fgb", ".shp", ".parquet"])
def test_a_layer_without_a_crs_is_read_back_without_one(tmp_path, suffix):
    assert write(tmp_path / f"photo{suffix}", Grid(9, 9)).crs is None


def test_geojson_follows_rfc_7946(tmp_path):
    write(tmp_path / "town.geojson")
    document = json.loads((tmp_path / "town.geojson").read_text(encoding="utf-8"))
    yard = shapely.geometry.shape(document["features"][0]["geometry"])
    assert "crs" not in document
    assert yard.bounds[:2] == pytest.approx((87, 0), abs=1e-9)
    assert yard.exterior.is_ccw
    assert not yard.interiors[0].is_ccw


def test_geojson_of_an_unreferenced_image_keeps_its_coordinates(tmp_path):
    assert write(tmp_path / "photo.geojson", Grid(9, 9)).geometry[1].equals(SHED)
    assert "crs" not in json.loads((tmp_path / "photo.geojson").read_text(encoding="utf-8"))


def test_geojson_refuses_a_local_crs(tmp_path):
    grid = Grid(9, 9, Affine.identity(), CRS.from_wkt('LOCAL_CS["site",UNIT["metre",1]]'))
    with pytest.raises(RsnasError, match="CRS cannot be converted"):
        write(tmp_path / "site.geojson", grid)


@pytest.mark.parametrize("crs", ["EPSG:4326", "+proj=laea +lat_0=12 +lon_0=34 +ellps=GRS80"])
def test_a_geopackage_keeps_any_crs(tmp_path, crs):
    grid = Grid(9, 9, Affine.identity(), CRS.from_user_input(crs))
    assert write(tmp_path / "town.gpkg", grid).crs.equals(crs)


@pytest.mark.parametrize("name", ["town", 'o\'hare {1} "b"', "gpkg_contents", "sqlite_1"])
def test_a_geopackage_has_an_index_that_follows_edits(tmp_path, name):
    path = tmp_path / f"{name}.gpkg"
    frame = write(path)
    info = pyogrio.read_info(path)
    assert info["capabilities"]["fast_spatial_filter"]
    assert info["total_bounds"] == (500_000, 0, 500_023, 10)
    pyogrio.write_dataframe(frame[1:], path, layer=info["layer_name"], append=True)
    assert geopandas.read_file(path, bbox=SHED.bounds)["id"].tolist() == [2, 2]
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA foreign_key_check").fetchall() == []


def test_an_unknown_vector_suffix_is_refused(tmp_path):
    with pytest.raises(RsnasError, match=r"use one of \.gpkg"):
        write(tmp_path / "town.kml")


@pytest.mark.parametrize(
    ("modules", "heavy"),
    [
        ("rsnas.config", "numpy"),
        ("rsnas.polygonize.buildings, rsnas.vector.writer", "pandas pyogrio scipy skimage"),
    ],
)
def test_config_and_the_geopackage_writer_import_nothing_slow(modules, heavy):
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not set(loaded) & set(heavy.split())
