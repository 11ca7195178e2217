"""`rsnas tile`: its outputs, its preprocessing, and its spatial split."""

from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import shapely
from affine import Affine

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


@pytest.fixture
def houses(tmp_path):
    return write_polygons(tmp_path / "houses.gpkg", [ground_box(*box) for box in HOUSES])


def split_area(split):
    """Return the union of the bounds of a split's tiles."""

    def outline(path):
        with rasterio.open(path) as tile:
            return shapely.box(*tile.bounds)

    return shapely.union_all([outline(p) for p in Path("tiles", split, "images").iterdir()])


def test_nodata_is_unlabelled_and_excluded_from_the_value_range(rsnas, houses, tmp_path):
    pixels = draw_houses(256, 256, HOUSES)
    pixels[:, :, 100:140] = 0
    scene = write_raster(tmp_path / "striped.tif", pixels, nodata=0)
    assert rsnas("tile", scene, "--labels", houses, "-o", "tiles").record
    assert ((mosaic_tiles("labels") == 255) == (pixels[0] == 0)).all()
    assert rsnas("info", "tiles").record["imagery"]["values"]["low"] == [20, 20, 20]


def test_a_crs_without_a_way_to_wgs_84_is_split_in_its_own_units(rsnas):
    scene = write_raster(Path("a.tif"), draw_houses(256, 256, HOUSES), crs="EPSG:22700")
    mask = write_raster(Path("b.tif"), np.uint8(read_band(scene) > 128), crs="EPSG:22700")
    assert rsnas("tile", scene, "--labels", mask, "-o", "tiles").record
    assert split_area("val").area > split_area("val").intersection(split_area("train")).area == 0


def test_one_dark_scene_does_not_set_the_value_range_of_a_dataset(rsnas, tmp_path):
    for name, level in (("a", 300), ("b", 3000), ("c", 3200)):
        write_raster(tmp_path / f"in/{name}.tif", np.full((3, 64, 64), level, np.uint16))
    assert rsnas("tile", "in", "-o", "tiles").code == 0
    values = rsnas("info", "tiles").record["imagery"]["values"]
    assert (values["bits"], values["high"]) == (12, [3000] * 3)


def test_resolution_is_in_meters_for_a_geographic_crs_too(rsnas, tmp_path):
    # At 60 degrees north a degree is 55,800 m wide and 111,412 m high.
    transform = Affine(1e-5, 0, 10, 0, -1e-5, 60)
    scene = write_raster(tmp_path / "a.tif", draw_houses(200, 200, []), "EPSG:4326", transform)
    record = rsnas("tile", scene, "--resolution", 2, "--whole", "-o", "out").record
    assert (record["width"], record["height"]) == (56, 111)
    assert (read_band("out/a.tif") == 20).all()


def test_tile_whole_keeps_black_pixels_apart_from_nodata(rsnas, tmp_path):
    valid = np.tri(64, dtype=bool)
    scene = write_raster(tmp_path / "black.tif", np.zeros((3, 64, 64), np.uint8), mask=valid)
    assert rsnas("tile", scene, "--whole", "-o", "out").record
    with rasterio.open("out/black.tif") as whole:
        assert ((whole.dataset_mask() > 0) == valid).all()


def test_band_numbers_override_default_tags_and_unknown_band_names_are_refused(rsnas, tmp_path):
    scene = write_raster(tmp_path / "bgr.tif", draw_houses(256, 256, HOUSES)[::-1])
    assert rsnas("tile", scene, "--bands", "3,2,1", "--whole", "-o", "out").record
    with rasterio.open("out/bgr.tif") as whole:
        assert whole.descriptions == tuple(band.name for band in whole.colorinterp)
        assert whole.read(whole.descriptions.index("red") + 1).max() == 220
    assert rsnas("tile", scene, "--bands", "B2,B3,B4", "-o", "tiles").code == 2


def test_one_bad_scene_does_not_stop_the_others_from_being_tiled(rsnas, scene, houses):
    Path("broken.tif").write_bytes(scene.read_bytes()[:100_000])
    outcome = rsnas("tile", "broken.tif", scene, "--labels", houses, "-o", "tiles")
    assert "broken.tif" in outcome.error
    assert outcome.records[1]["status"] == "ok"
    assert not list(Path("tiles").rglob("broken*"))


def test_two_scenes_with_one_stem_do_not_share_tiles(rsnas):
    pixels = draw_houses(128, 128, street_plan(128, 128))
    write_raster(Path("in/2020/a.tif"), pixels)
    write_raster(Path("in/2021/A.TIF"), pixels // 2)
    assert rsnas("tile", "in", "-o", "tiles").code == 0
    brightest = {tile.name: read_band(tile).max() for tile in Path("tiles/images").iterdir()}
    assert brightest == {"2020_a_000000_000000.tif": 220, "2021_A_000000_000000.tif": 110}


def test_replacing_a_dataset_needs_overwrite_and_spares_other_files(rsnas, scene, houses):
    assert rsnas("tile", scene, "--labels", houses, "-o", "tiles").record
    Path("tiles/notes.txt").write_text("mine")
    assert "--overwrite" in rsnas("tile", scene, "-o", "tiles").error
    assert rsnas("tile", "missing.tif", "-o", "tiles", "--overwrite").error
    assert Path("tiles/train").exists()
    assert rsnas("tile", scene, "-o", "tiles", "--overwrite").record["tiles"] == 1
    names = {path.name for path in Path("tiles").iterdir()} - {".dataset.json.rsnas"}
    assert names == {"notes.txt", "images", "dataset.json", "contact-sheet.png"}


def test_a_folder_that_tile_did_not_write_is_never_replaced(rsnas, scene):
    Path("mine/images").mkdir(parents=True)
    Path("mine/images/precious.txt").write_text("mine")
    assert "not written by" in rsnas("tile", scene, "-o", "mine", "--overwrite").error
    assert Path("mine/images/precious.txt").exists()


def test_overlapping_scenes_do_not_leak_into_validation(rsnas, scene, houses, tmp_path):
    pixels = draw_houses(256, 256, HOUSES)[:, 16:, 16:]
    other = write_raster(tmp_path / "b.tif", pixels, transform=north_up(0.5, LEFT + 8, TOP - 8))
    records = rsnas("tile", scene, other, "--labels", houses, "-o", "tiles").records
    assert split_area("train").intersection(split_area("val")).area == 0
    assert sum(record["tiles_dropped_for_overlap"] for record in records) > 0


@pytest.mark.parametrize("crs", [UTM, None])
def test_all_dates_of_one_place_hold_out_the_same_area(rsnas, tmp_path, crs):
    pixels = draw_houses(256, 256, HOUSES)
    for date in range(6):
        path = write_raster(tmp_path / f"dates/{date}.tif", pixels, None)
        with rasterio.open(path, "r+") as raster:
            raster.transform, raster.crs = north_up(), crs or rasterio.CRS()
    labels = write_polygons(tmp_path / "a.gpkg", [ground_box(*box) for box in HOUSES])
    records = rsnas("tile", "dates", "--labels", labels, "--size", 64, "-o", "tiles").records
    assert {(r["train"]["tiles"], r["val"]["tiles"]) for r in records} == {(13, 3)}
    assert split_area("train").intersection(split_area("val")).area == 0
    assert "too small" in rsnas("tile", "dates", "--labels", labels, "--size", 256, "-o", "x").error


def test_labels_in_one_corner_reach_both_splits(rsnas):
    corner = [ground_box(*box) for box in HOUSES if box[2] < 128 and box[3] < 64]
    labels = write_polygons(Path("a.gpkg"), corner)
    area = write_polygons(Path("area.gpkg"), [ground_box(0, 0, 256, 256)])
    scene = write_raster(Path("a.tif"), draw_houses(256, 256, HOUSES))
    record = rsnas("tile", scene, "--labels", labels, "--labelled-area", area, "-o", "t").record
    assert record["train"]["buildings"] == record["val"]["buildings"] == 4


def test_the_banepa_split_has_enough_validation_buildings_and_no_overlap(rsnas, data):
    site = data / "buildings/banepa"
    labels = ("--labels", site / "footprints.geojson")
    record = rsnas("tile", site / "train.tif", *labels, "--resolution", 0.25, "-o", "tiles").record
    assert record["val"]["buildings"] > 150
    assert split_area("train").intersection(split_area("val")).area < 1e-6 * split_area("val").area


@pytest.mark.parametrize("flag", ["--overwrite", "--skip-existing"])
def test_a_failed_scene_keeps_the_earlier_dataset(rsnas, scene, flag):
    other = write_raster(Path("b.tif"), draw_houses(64, 64, []))
    assert rsnas("tile", scene, other, "-o", "tiles").code == 0
    before = {path: path.read_bytes() for path in Path("tiles").rglob("*.*")}
    other.write_text("junk")
    outcome = rsnas("tile", scene, other, "-o", "tiles", flag)
    assert [record["status"] for record in outcome.records] == ["failed", "failed"]
    assert "the dataset in tiles is kept" in outcome.stderr
    assert {path: path.read_bytes() for path in Path("tiles").rglob("*.*")} == before
