"""Passing a user's fields on to a new layer, and the style that a GeoPackage carries."""

import datetime
import sqlite3
from contextlib import closing
from xml.etree import ElementTree

import geopandas
import numpy as np
import pandas as pd
import pyogrio
import pytest
import shapely
from rasterio.crs import CRS

from rsnas.config.values import VECTOR_FORMAT_SUFFIXES
from rsnas.errors import RsnasError
from rsnas.vector.features import Schema
from rsnas.vector.fields import read_fields
from rsnas.vector.reader import read_polygons
from rsnas.vector.style import categorized_style
from rsnas.vector.writer import feature_writer

NAME = "北区 <a> & 'b'); --"
POLYGONS = np.array([shapely.box(0, 0, 1, 1), shapely.box(2, 0, 3, 1) | shapely.box(4, 0, 5, 1)])


@pytest.mark.parametrize("suffix", VECTOR_FORMAT_SUFFIXES.values())
def test_fields_keep_their_types_and_nulls_in_every_format(tmp_path, suffix):
    columns = {
        "osm_id": pd.array([2**53 + 1, None], "Int64"),
        "name": [NAME, " "],
        "ID": [0.5, np.nan],
        "surveyed": [datetime.date(2024, 2, 29), None],
        "a_very_long_name": [True, False],
    }
    geopandas.GeoDataFrame(columns, geometry=POLYGONS, crs=4326).to_parquet(tmp_path / "in.parquet")
    fields = read_fields(tmp_path / "in.parquet").avoiding(["id"], "old_")
    path = tmp_path / f"out{suffix}"
    schema = Schema(CRS.from_epsg(4326), {"id": "integer"} | fields.types, "MultiPolygon")
    with feature_writer(path, schema) as write:
        write(POLYGONS, {"id": np.array([1, 2])} | fields.take(np.array([0, 1])))
        write(POLYGONS[:1], {"id": np.array([3])} | fields.take(np.array([-1])))

    written = read_fields(path)
    rows = sorted(zip(*written.values.values(), strict=True))
    date = "2024-02-29T00:00:00" if suffix == ".fgb" else "2024-02-29"  # FlatGeobuf has only times
    assert rows[0] == (1, 2**53 + 1, NAME, 0.5, date, True)
    assert rows[2] == (3, None, None, None, None, None)
    assert "old_ID" in written.types
    assert len(read_polygons(path).geometry) == 4


def test_a_named_primary_key_is_a_field(tmp_path):
    frame = geopandas.GeoDataFrame({"osm_id": [70, 90]}, geometry=POLYGONS, crs=4326)
    frame.to_file(tmp_path / "osm.gpkg", layer_options={"FID": "osm_id"})
    assert read_fields(tmp_path / "osm.gpkg").values["osm_id"].tolist() == [70, 90]


@pytest.mark.parametrize("encoding", ["UTF-8", "GBK"])
def test_a_shapefile_is_read_in_its_declared_encoding_or_else_as_utf8(tmp_path, encoding):
    path = tmp_path / "wards.shp"
    frame = geopandas.GeoDataFrame({"名称": ["北区", "南区"]}, geometry=POLYGONS, crs=4326)
    frame.to_file(path, encoding=encoding)
    assert read_fields(path).values["名称"].tolist() == ["北区", "南区"]
    path.with_suffix(".cpg").unlink()
    if encoding == "UTF-8":
        assert read_fields(path).values["名称"].tolist() == ["北区", "南区"]
    else:
        with pytest.raises(RsnasError, match=r"\.cpg"):
            read_fields(path)


@pytest.mark.parametrize("name", ["town", "zebra", "layer_styles"])
def test_a_styled_geopackage_still_opens_at_its_polygons(tmp_path, name):
    path = tmp_path / f"{name}.gpkg"
    style = categorized_style("class", {NAME: (1, 2, 3)})
    with feature_writer(path, Schema(None, {"class": "text"}, style=style)) as write:
        write(POLYGONS[:1], {"class": np.array([NAME], object)})

    assert geopandas.read_file(path)["class"].tolist() == [NAME]
    assert read_polygons(path, "class").values.tolist() == [NAME]
    with closing(sqlite3.connect(path)) as database:
        query = "SELECT f_table_name, styleQML FROM layer_styles WHERE useAsDefault"
        ((table, qml),) = database.execute(query)
    assert table == pyogrio.list_layers(path)[0][0]
    assert ElementTree.fromstring(qml).find(".//category").get("value") == NAME
