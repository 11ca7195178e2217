"""Polygon labels: their CRS, their classes, and the labelled area."""

from pathlib import Path

import numpy as np
import pytest
import shapely
from PIL import Image

from tests.helpers.builders import (
    LEFT,
    TOP,
    UTM,
    draw_houses,
    ground_box,
    north_up,
    read_band,
    street_plan,
    write_polygons,
    write_raster,
)
from tests.helpers.tiles import mosaic_tiles

HOUSES = street_plan(256, 256)


@pytest.mark.parametrize(("name", "crs"), [("a.gpkg", UTM), ("a.geojson", 4326), ("a.shp", 3857)])
def test_vector_labels_in_any_crs_are_rasterized_on_their_pixels(rsnas, scene, tmp_path, name, crs):
    labels = write_polygons(tmp_path / name, [ground_box(*box) for box in HOUSES], to_crs=crs)
    record = rsnas("tile", scene, "--labels", labels, "-o", "tiles").record
    assert (mosaic_tiles("images") == read_band(scene)).all()
    assert (mosaic_tiles("labels") == (read_band(scene) > 120)).all()
    assert record["kind"] == "buildings"
    assert record["train"]["buildings"] + record["val"]["buildings"] == len(HOUSES)
    assert record["val"]["buildings"] == 12
    assert Image.open("tiles/contact-sheet.png").width > 256


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_vector_labels_in_a_local_engineering_crs_are_refused(rsnas, scene):
    site = 'LOCAL_CS["site",UNIT["metre",1],AXIS["E",EAST],AXIS["N",NORTH]]'
    write_polygons("site.gpkg", [ground_box(*HOUSES[0])], crs=site)
    outcome = rsnas("tile", scene, "--labels", "site.gpkg", "--size", 64, "-o", "tiles")
    assert outcome.error.startswith("site.gpkg: its CRS")


def test_vector_labels_that_miss_the_image_are_an_error(rsnas, scene, tmp_path):
    labels = write_polygons(tmp_path / "far.gpkg", [ground_box(9000, 0, 9020, 20)])
    error = rsnas("tile", scene, "--labels", labels, "-o", "tiles").error
    assert "far.gpkg" in error
    assert "town.tif" in error
    assert not Path("tiles").exists()


def test_touching_footprints_get_distinct_instance_ids(rsnas, scene, tmp_path):
    terrace = [ground_box(left, 20, left + 10, 40) for left in (10, 20, 30)]
    labels = write_polygons(tmp_path / "a.gpkg", [*terrace, ground_box(200, 200, 230, 230)])
    assert rsnas("tile", scene, "--labels", labels, "-o", "tiles").record
    assert len(set(mosaic_tiles("instances")[30, [15, 25, 35]]) - {0}) == 3


def test_invalid_features_are_repaired_or_skipped_and_counted(rsnas, scene, tmp_path):
    corners = [(10, 10), (50, 50), (50, 10), (10, 50)]
    bow_tie = shapely.Polygon([north_up() @ corner for corner in corners])
    shapes = [bow_tie, None, shapely.Point(LEFT, TOP), ground_box(200, 200, 240, 240)]
    labels = write_polygons(tmp_path / "osm.geojson", shapes)
    record = rsnas("tile", scene, "--labels", labels, "-o", "tiles").record
    assert (record["labels_repaired"], record["labels_skipped"]) == (1, 2)
    assert (mosaic_tiles("labels")[:60, :60] == 1).sum() == pytest.approx(800, abs=45)


def test_evaluate_counts_ground_truth_features_without_a_polygon(rsnas, stub, scene):
    truth = write_polygons(Path("a.geojson"), [None, *(ground_box(*box) for box in HOUSES)])
    assert rsnas("segment", scene, "-m", stub, "-o", "out").record
    assert rsnas("evaluate", "out", "--truth", truth).record["labels_skipped"] == 1


def test_a_label_field_gives_land_cover_classes(rsnas, scene, tmp_path):
    halves = [ground_box(0, 0, 100, 256), ground_box(110, 0, 256, 256)]
    labels = write_polygons(tmp_path / "cover.gpkg", halves, use=["water", "forest"])
    assert "use" in rsnas("tile", scene, "--labels", labels, "--label-field", "x", "-o", "t").error
    assert rsnas("tile", scene, "--labels", labels, "--label-field", "use", "-o", "tiles").record
    assert mosaic_tiles("labels")[9, [50, 105, 200]].tolist() == [1, 255, 0]


def test_pixels_beyond_the_hull_of_the_labels_are_ignored(rsnas, scene, tmp_path):
    west = write_polygons(tmp_path / "a.gpkg", [ground_box(*b) for b in HOUSES if b[2] < 100])
    record = rsnas("tile", scene, "--labels", west, "-o", "tiles").record
    # The last house ends at column 90, and the margin of 15 m is 30 pixels.
    assert set(mosaic_tiles("labels")[:, 121:].ravel()) == {255, -1}
    assert set(mosaic_tiles("labels")[20:230, :119].ravel()) == {0, 1}
    assert record["unlabelled_share"] == pytest.approx(1 - 120 / 256, abs=0.01)


def test_the_area_between_distant_clusters_of_labels_is_not_tiled(rsnas, tmp_path):
    scene = write_raster(tmp_path / "wide.tif", draw_houses(128, 2048, []))
    boxes = [ground_box(left, 40, left + 30, 90) for left in (10, 60, 1900, 1990)]
    labels = write_polygons(tmp_path / "a.gpkg", boxes)
    assert rsnas("tile", scene, "--labels", labels, "-o", "tiles").record
    assert (mosaic_tiles("labels", shape=(128, 2048))[:, 200:1800] == -1).all()


def test_labelled_area_overrides_the_hull_of_the_labels(rsnas, scene, tmp_path):
    labels = write_polygons(tmp_path / "a.gpkg", [ground_box(*HOUSES[0])])
    area = write_polygons(tmp_path / "area.geojson", [ground_box(0, 0, 256, 100)], to_crs=4326)
    outcome = rsnas("tile", scene, "--labels", labels, "--labelled-area", area, "-o", "tiles")
    assert np.isin(mosaic_tiles("labels"), [0, 1]).sum() == 256 * 100
    assert "no building in val" in outcome.record["warning"]


def test_a_labelled_area_without_buildings_is_background(rsnas, scene, tmp_path):
    labels = write_polygons(tmp_path / "far.gpkg", [ground_box(9000, 0, 9020, 20)])
    area = write_polygons(tmp_path / "area.gpkg", [ground_box(0, 0, 9999, 256)])
    assert rsnas("tile", scene, "--labels", labels, "--labelled-area", area, "-o", "tiles").record
    assert (mosaic_tiles("labels") == 0).all()
