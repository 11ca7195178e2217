"""Folders with a label file for each image, paired by name."""

import unicodedata
from pathlib import Path

import numpy as np

from tests.helpers.builders import (
    draw_houses,
    ground_box,
    read_band,
    street_plan,
    write_house_set,
    write_polygons,
    write_raster,
)

HOUSES = street_plan(128, 128)
PIXELS = draw_houses(128, 128, HOUSES)
MASK = PIXELS[0] > 120


def write_scene(name):
    return write_raster(Path(name), PIXELS)


def test_label_images_beside_their_scenes_are_not_tiled_as_scenes(rsnas, tmp_path):
    pixels = draw_houses(256, 256, street_plan(256, 256))
    write_raster(tmp_path / "set/a.tif", pixels)
    write_raster(tmp_path / "set/a_label.tif", (pixels[0] > 120).astype(np.uint8))
    assert rsnas("tile", "set", "--labels", "set", "-o", "tiles").record["tiles"] == 16


def test_a_dataset_pairs_names_whatever_their_case_and_accents(rsnas, stub):
    labels = {"a": "A_Label", "é": unicodedata.normalize("NFD", "é")}
    for image, label in labels.items():
        write_scene(f"set/Test/Images/{image}.TIF")
        write_raster(Path(f"set/Test/Masks/{label}.PNG"), MASK * np.uint8(255), None)
    record = rsnas("evaluate", stub, "--truth", "set").record
    assert (record["images"], record["iou"]["building"]) == (2, 1)


def test_a_broken_label_image_fails_only_its_scene(rsnas):
    write_scene("in/a.tif")
    write_scene("in/b.tif")
    write_raster(Path("labels/a.tif"), MASK.astype(np.uint8))
    Path("labels/b.tif").write_text("junk")
    outcome = rsnas("tile", "in", "--labels", "labels", "-o", "tiles")
    assert "b.tif: cannot be read" in outcome.error
    assert outcome.records[0]["tiles"] == 4


def test_tile_and_evaluate_pair_each_scene_with_its_own_vector_file(rsnas, stub):
    noisy = PIXELS + np.random.default_rng(0).integers(0, 20, PIXELS.shape, np.uint8)
    for name in "abcd":
        write_raster(Path(f"in/{name}.tif"), noisy)
    write_polygons(Path("in/a.shp"), [ground_box(*box) for box in HOUSES])
    write_polygons(Path("in/b_labels.geojson"), [ground_box(*b) for b in HOUSES[::3]], to_crs=4326)
    Path("in/c.geojson").write_text('{"type": "FeatureCollection", "features": []}')
    outcome = rsnas("tile", "in", "--labels", "in", "-o", "tiles")
    assert (outcome.code, outcome.records[3]["status"]) == (0, "skipped")
    assert "d.tif: has no label" in rsnas("tile", "in/d.tif", "--labels", "in", "-o", "x").error
    counts = [r["train"]["buildings"] + r["val"]["buildings"] for r in outcome.records[:3]]
    assert counts == [16, 6, 0]
    assert rsnas("segment", "in", "-m", stub, "-o", "out").code == 0
    scores = rsnas("evaluate", *sorted(Path("out").glob("*.gpkg")), "--truth", "in").records
    assert [record["objects"]["hits"] for record in scores[:3]] == [16, 6, 0]


def test_the_classes_of_a_field_are_pooled_over_the_files(rsnas):
    for name, use in (("a", "water"), ("b", "forest")):
        write_scene(f"in/{name}.tif")
        write_polygons(Path(f"in/{name}.gpkg"), [ground_box(0, 0, 128, 128)], use=[use])
    assert rsnas("tile", "in", "--labels", "in", "--label-field", "use", "-o", "tiles").code == 0
    found = {(p.name[0], *np.unique(read_band(p))) for p in Path("tiles").glob("*/labels/*")}
    assert found == {("a", 1), ("b", 0)}


def test_an_undivided_dataset_may_have_a_test_folder(rsnas):
    write_house_set(Path("set"), count=3, side=64)
    write_house_set(Path("set/test"), count=1, side=64)
    assert rsnas("info", "set").record["splits"] == {"train": {"tiles": 3}, "test": {"tiles": 1}}
