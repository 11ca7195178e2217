"""`--zones` of `rsnas segment` and `rsnas polygonize`."""

import json
from pathlib import Path

import geopandas
import numpy as np
import pytest
import shapely

from rsnas.config.values import VECTOR_FORMAT_SUFFIXES
from rsnas.datasets.classes import classes_from_names
from tests.helpers.builders import (
    UTM,
    draw_houses,
    ground_box,
    north_up,
    street_plan,
    stub_model,
    write_polygons,
    write_raster,
)

# Houses of 50 m²: in the west, 70% in the east, in the east, and mostly south of both.
HOUSES = [(10, 10, 30, 20), (44, 30, 64, 40), (70, 10, 90, 20), (10, 78, 30, 88)]
PIXELS = draw_houses(100, 100, HOUSES)
# Half of the east lies beyond the scene, and the third zone is elsewhere.
WARDS = [ground_box(0, 0, 50, 80), ground_box(50, 0, 150, 80), ground_box(900, 0, 950, 80)]
NAMES = ["西区", "east'); --", "far"]


@pytest.fixture
def wards():
    fields = {"kind": ["ward"] * 3, "label": NAMES, "Buildings": [7, 8, 9]}
    return write_polygons(Path("wards.geojson"), WARDS, to_crs=4326, **fields)


@pytest.fixture
def segment(rsnas, stub):
    def run(*options, pixels=PIXELS, model=stub, **profile):
        scene = write_raster(Path("a.tif"), pixels, **profile)
        return rsnas("segment", scene, "-m", model, "-o", "out", "--overwrite", *options)

    return run


def read(path):
    if path.endswith(".parquet"):
        return geopandas.read_parquet(path)
    return geopandas.read_file(path, layer=0)


@pytest.mark.parametrize("command", ["segment", "polygonize"])
def test_each_building_counts_once_in_the_zone_that_holds_most_of_it(
    rsnas, segment, wards, command
):
    if command == "segment":
        record = segment("--zones", wards).record
    else:
        mask = write_raster(Path("a.tif"), np.uint8(PIXELS[0] > 120))
        record = rsnas("polygonize", mask, "--zones", wards, "-o", "out").record
    assert (record["zones"], record["outside_zones"]) == (str(Path("out/a.zones.gpkg")), 1)
    buildings = read("out/a.gpkg")
    zone_of = [buildings[buildings.intersects(ground_box(*house))].zone for house in HOUSES]
    assert [zone.fillna("").item() for zone in zone_of] == [NAMES[0], NAMES[1], NAMES[1], ""]

    zones = read("out/a.zones.gpkg")
    assert zones.zone.tolist() == zones.label.tolist() == NAMES[:2]
    assert zones.source_Buildings.tolist() == [7, 8]
    assert zones.buildings.tolist() == [1, 2]
    assert zones.buildings_m2.tolist() == pytest.approx([50, 100])
    assert zones.covered_m2.tolist() == pytest.approx([1000, 1000])
    assert zones.covered_share.tolist() == [1, 0.5]
    assert zones.built_up_share.tolist() == [(50 + 15 + 10) / 1000, (35 + 50) / 1000]
    assert zones.geom_equals(read(str(wards))[:2]).all()


@pytest.mark.parametrize("format", VECTOR_FORMAT_SUFFIXES)
def test_zones_take_the_format_and_any_naming_field(segment, wards, format):
    assert segment("--zones", wards, "--zone-field", "Buildings", "-f", format).record
    assert sorted(read(f"out/a.{format}").zone.dropna()) == [7, 8, 8]
    zones = read(f"out/a.zones.{format}").sort_values("zone")
    assert zones[["label", "buildings"]].to_numpy().tolist() == [[NAMES[0], 1], [NAMES[1], 2]]


def test_nodata_is_no_part_of_the_ground_of_a_zone(segment, wards):
    valid = np.broadcast_to(np.arange(100) < 40, (100, 100))
    assert segment("--zones", wards, mask=valid).record
    zones = read("out/a.zones.gpkg")
    assert zones.covered_share.tolist() == [0.8, 0]
    assert zones.built_up_share.isna().tolist() == [False, True]


@pytest.mark.parametrize("seed", range(3))
def test_the_zones_of_a_partition_add_up_to_the_layer(segment, seed):
    extent = ground_box(0, 0, 1100, 100)
    sites = np.random.default_rng(seed).uniform(extent.bounds[:2], extent.bounds[2:], (30, 2))
    cells = shapely.get_parts(
        shapely.voronoi_polygons(shapely.multipoints(sites), extend_to=extent)
    )
    zone_file = write_polygons(Path("cells.gpkg"), cells)
    pixels = draw_houses(100, 1100, street_plan(100, 1100))
    assert segment("--zones", zone_file, pixels=pixels).record["outside_zones"] == 0
    buildings, zones = read("out/a.gpkg"), read("out/a.zones.gpkg").set_index("zone")
    overlaps = shapely.area(shapely.intersection(buildings.geometry.to_numpy()[:, None], cells))
    assert buildings.zone.tolist() == (overlaps.argmax(axis=1) + 1).tolist()
    assert zones.buildings.sum() == len(buildings)
    assert zones.covered_m2.sum() == pytest.approx(extent.area, abs=0.2)
    built_up = zones.built_up_share * zones.covered_m2
    assert built_up.tolist() == pytest.approx(overlaps.sum(axis=0), abs=0.3)


def test_zones_keep_the_ids_of_geojson_features_but_not_the_boxes_of_geoparquet(segment):
    frame = geopandas.GeoDataFrame(geometry=WARDS, crs=UTM).to_crs(4326)
    frame.to_parquet("wards.parquet", write_covering_bbox=True)
    assert "bbox" not in read(segment("--zones", "wards.parquet").record["zones"])
    features = frame.to_geo_dict()
    for number, feature in enumerate(features["features"]):
        feature["id"] = 700 + number
    Path("wards.geojson").write_text(json.dumps(features))
    assert read(segment("--zones", "wards.geojson").record["zones"]).zone.tolist() == [700, 701]


def test_a_border_along_a_parallel_stays_on_it(segment):
    latitude = (
        geopandas.GeoSeries([ground_box(0, 0, 100, 50)], crs=UTM).to_crs(4326).total_bounds[1]
    )
    halves = [shapely.box(14, latitude, 16, 46), shapely.box(14, 44, 16, latitude)]
    record = segment("--zones", write_polygons("grid.gpkg", halves, crs=4326)).record
    assert read(record["zones"]).buildings.tolist() == [3, 1]


def test_of_nested_zones_a_building_counts_in_the_smallest(segment):
    zone_file = write_polygons(Path("z.gpkg"), [ground_box(0, 0, 100, 100), WARDS[0]])
    assert "zones overlap" in segment("--zones", zone_file).record["warning"]
    assert read("out/a.zones.gpkg").buildings.tolist() == [3, 1]


def test_land_cover_gives_the_area_of_each_class(segment, wards):
    classes = classes_from_names(["rock", "wood", "covered"])
    model = stub_model(Path("cover.onnx"), kind="cover", classes=classes)
    pixels = np.full((3, 100, 100), 20, np.uint8)
    pixels[0, :, :30] = pixels[1, :, 30:] = 220
    assert "vectors" not in segment("--zones", wards, pixels=pixels, model=model).record
    zones = read("out/a.zones.gpkg")
    columns = ["rock_m2", "wood_m2", "class_covered_m2", "covered_m2"]
    assert zones[columns].to_numpy().tolist() == [[600, 400, 0, 1000], [0, 1000, 0, 1000]]


def test_zones_that_cannot_be_used_are_refused(rsnas, stub, segment, wards):
    assert "its fields are: kind, label" in segment("--zones", wards, "--zone-field", "x").error
    assert segment("--zone-field", "label").code == 2
    assert segment("--zones", wards, "--no-polygons").code == 2
    elsewhere = north_up(left=600_000)
    assert "no polygon" in segment("--zones", wards, transform=elsewhere).error
    # The outer sheets of a batch may lie beyond the last zone.
    sheets = ["a.tif", write_raster(Path("b.tif"), PIXELS)]
    outer, _ = rsnas("segment", *sheets, "-m", stub, "--zones", wards, "-o", "out").records
    assert (outer["outside_zones"], len(read("out/a.zones.gpkg"))) == (4, 0)
    replacing = rsnas("segment", "b.tif", "--zones", "out/b.zones.gpkg", "-o", "out", "--overwrite")
    assert "would replace the input" in replacing.error
