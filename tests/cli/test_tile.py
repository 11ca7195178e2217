from pathlib import Path

import numpy as np
import pytest
import rasterio
import shapely
from affine import Affine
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

HOUSES = street_plan(256, 256)


@pytest.fixture
def scene(tmp_path):
    return write_raster(tmp_path / "town.tif", draw_houses(256, 256, HOUSES))


@pytest.fixture
def houses(tmp_path):
    return write_polygons(tmp_path / "houses.gpkg", [ground_box(*box) for box in HOUSES])


def mosaic(part, folder="tiles", shape=(256, 256)):
    """Put tiles back together by their georeferencing. -1 where there is none."""
    whole = np.full((shape[0] + 512, shape[1] + 512), -1)
    for path in Path(folder).glob(f"*/{part}/*.tif"):
        with rasterio.open(path) as tile:
            left, top = map(round, ~north_up() @ (tile.bounds.left, tile.bounds.top))
            place = whole[top : top + tile.height, left : left + tile.width]
            assert (place == -1).all(), "tiles share pixels"
            place[:] = tile.read(1)
    return whole[: shape[0], : shape[1]]


def outlines(split):
    def outline(path):
        with rasterio.open(path) as tile:
            return shapely.box(*tile.bounds)

    return shapely.union_all([outline(p) for p in Path("tiles", split, "images").iterdir()])


@pytest.mark.parametrize(("name", "crs"), [("a.gpkg", UTM), ("a.geojson", 4326), ("a.shp", 3857)])
def test_labels_in_any_crs_land_on_their_pixels(rsnas, scene, tmp_path, name, crs):
    labels = write_polygons(tmp_path / name, [ground_box(*box) for box in HOUSES], to_crs=crs)
    record = rsnas("tile", scene, "--labels", labels, "-o", "tiles").record
    assert (mosaic("images") == read_band(scene)).all()
    assert (mosaic("labels") == (read_band(scene) > 120)).all()
    assert record["kind"] == "buildings"
    assert record["train"]["buildings"] + record["val"]["buildings"] == len(HOUSES)
    assert record["val"]["buildings"] == 12
    assert Image.open("tiles/contact-sheet.png").width > 256


def test_touching_footprints_keep_their_identity(rsnas, scene, tmp_path):
    terrace = [ground_box(left, 20, left + 10, 40) for left in (10, 20, 30)]
    labels = write_polygons(tmp_path / "a.gpkg", [*terrace, ground_box(200, 200, 230, 230)])
    assert rsnas("tile", scene, "--labels", labels, "-o", "tiles").record
    assert len(set(mosaic("instances")[30, [15, 25, 35]]) - {0}) == 3


def test_ground_beyond_the_labels_is_not_background(rsnas, scene, tmp_path):
    west = write_polygons(tmp_path / "a.gpkg", [ground_box(*b) for b in HOUSES if b[2] < 100])
    record = rsnas("tile", scene, "--labels", west, "-o", "tiles").record
    # The last house ends at column 90, and the margin of 15 m is 30 pixels.
    assert set(mosaic("labels")[:, 121:].ravel()) == {255, -1}
    assert set(mosaic("labels")[20:230, :119].ravel()) == {0, 1}
    assert record["unlabelled_share"] == pytest.approx(1 - 120 / 256, abs=0.01)


def test_ground_between_distant_patches_of_labels_is_not_background(rsnas, tmp_path):
    scene = write_raster(tmp_path / "wide.tif", draw_houses(128, 2048, []))
    boxes = [ground_box(left, 40, left + 30, 90) for left in (10, 60, 1900, 1990)]
    labels = write_polygons(tmp_path / "a.gpkg", boxes)
    assert rsnas("tile", scene, "--labels", labels, "-o", "tiles").record
    assert (mosaic("labels", shape=(128, 2048))[:, 200:1800] == -1).all()


def test_labelled_area_overrules_the_hull(rsnas, scene, tmp_path):
    labels = write_polygons(tmp_path / "a.gpkg", [ground_box(*HOUSES[0])])
    area = write_polygons(tmp_path / "area.geojson", [ground_box(0, 0, 256, 100)], to_crs=4326)
    outcome = rsnas("tile", scene, "--labels", labels, "--labelled-area", area, "-o", "tiles")
    assert np.isin(mosaic("labels"), [0, 1]).sum() == 256 * 100
    assert "no building in val" in outcome.record["warning"]


def test_nodata_is_unlabelled_and_stays_out_of_statistics(rsnas, houses, tmp_path):
    pixels = draw_houses(256, 256, HOUSES)
    pixels[:, :, 100:140] = 0
    scene = write_raster(tmp_path / "striped.tif", pixels, nodata=0)
    assert rsnas("tile", scene, "--labels", houses, "-o", "tiles").record
    assert ((mosaic("labels") == 255) == (pixels[0] == 0)).all()
    assert rsnas("info", "tiles").record["imagery"]["values"]["low"] == [20, 20, 20]


def test_overlapping_scenes_do_not_leak_into_validation(rsnas, scene, houses, tmp_path):
    pixels = draw_houses(256, 256, HOUSES)[:, 16:, 16:]
    other = write_raster(tmp_path / "b.tif", pixels, transform=north_up(0.5, LEFT + 8, TOP - 8))
    records = rsnas("tile", scene, other, "--labels", houses, "-o", "tiles").records
    assert outlines("train").intersection(outlines("val")).area == 0
    assert sum(record["tiles_dropped_for_overlap"] for record in records) > 0


def test_labels_that_miss_the_image_are_an_error(rsnas, scene, tmp_path):
    labels = write_polygons(tmp_path / "far.gpkg", [ground_box(9000, 0, 9020, 20)])
    error = rsnas("tile", scene, "--labels", labels, "-o", "tiles").error
    assert "far.gpkg" in error
    assert "town.tif" in error
    assert not Path("tiles").exists()


def test_broken_features_are_repaired_or_skipped_and_counted(rsnas, scene, tmp_path):
    corners = [(10, 10), (50, 50), (50, 10), (10, 50)]
    bow_tie = shapely.Polygon([north_up() @ corner for corner in corners])
    shapes = [bow_tie, None, shapely.Point(LEFT, TOP), ground_box(200, 200, 240, 240)]
    labels = write_polygons(tmp_path / "osm.geojson", shapes)
    record = rsnas("tile", scene, "--labels", labels, "-o", "tiles").record
    assert (record["labels_repaired"], record["labels_skipped"]) == (1, 2)
    assert (mosaic("labels")[:60, :60] == 1).sum() == pytest.approx(800, abs=45)


def _one_bit_white_first(path, mask):
    # TIFF's MinIsWhite: a stored 0 shows as white.
    return write_raster(path, (~mask).astype(np.uint8), nbits=1, photometric="miniswhite")


def _saved(suffix, mode):
    def save(path, mask):
        Image.fromarray(mask).convert(mode).save(path.with_suffix(suffix), quality=90)
        return path.with_suffix(suffix)

    return save


@pytest.mark.parametrize(
    "save",
    [
        lambda path, mask: write_raster(path, mask.astype(np.uint8)),
        lambda path, mask: write_raster(path, mask * np.uint8(255), nodata=255),
        lambda path, mask: write_raster(path, mask * np.uint8(255), nodata=0),
        lambda path, mask: write_raster(path, np.where(mask, 1.0, np.nan), nodata=np.nan),
        lambda path, mask: write_raster(
            path, np.kron(mask, np.ones((2, 2), np.uint8)), transform=north_up(0.25)
        ),
        lambda path, mask: write_raster(
            path, mask.T.astype(np.uint8), transform=Affine(0, 0.5, LEFT, -0.5, 0, TOP)
        ),
        _one_bit_white_first,
        _saved(".png", "RGBA"),
        _saved(".png", "1"),
        _saved(".png", "P"),
        _saved(".jpg", "L"),
    ],
)
def test_masks_as_people_save_them_give_the_same_labels(rsnas, scene, tmp_path, save):
    mask = read_band(scene) > 120
    record = rsnas("tile", scene, "--labels", save(tmp_path / "m.tif", mask), "-o", "tiles").record
    assert record["kind"] == "buildings"
    assert (mosaic("labels") == mask).all()


def test_color_labels_need_classes_and_then_follow_them(rsnas, scene, tmp_path):
    colors = np.zeros((3, 256, 256), np.uint8)
    colors[0, :100], colors[2, 100:200], colors[1, 200:250] = 255, 255, 255
    colors[:, 0, :5] = [[1], [2], [3]]
    labels = write_raster(tmp_path / "colours.tif", colors)
    assert "#0000ff" in rsnas("tile", scene, "--labels", labels, "-o", "tiles").error
    record = rsnas("tile", scene, "--labels", labels, "--classes", "gid5", "-o", "tiles").record
    assert mosaic("labels")[[0, 50, 150, 220, 253], 0].tolist() == [255, 0, 4, 1, 255]
    assert (record["kind"], record["stray_label_pixels"]) == ("cover", 5)


def test_a_vector_field_gives_land_cover(rsnas, scene, tmp_path):
    halves = [ground_box(0, 0, 100, 256), ground_box(110, 0, 256, 256)]
    labels = write_polygons(tmp_path / "cover.gpkg", halves, use=["water", "forest"])
    assert "use" in rsnas("tile", scene, "--labels", labels, "--label-field", "x", "-o", "t").error
    assert rsnas("tile", scene, "--labels", labels, "--label-field", "use", "-o", "tiles").record
    assert mosaic("labels")[9, [50, 105, 200]].tolist() == [1, 255, 0]


def test_resolution_is_in_meters_even_in_degrees(rsnas, tmp_path):
    # At 60 degrees north a degree is 55,800 m wide and 111,412 m high.
    transform = Affine(1e-5, 0, 10, 0, -1e-5, 60)
    scene = write_raster(tmp_path / "a.tif", draw_houses(200, 200, []), "EPSG:4326", transform)
    record = rsnas("tile", scene, "--resolution", 2, "--whole", "-o", "out").record
    assert (record["width"], record["height"]) == (56, 111)
    assert (read_band("out/a.tif") == 20).all()


def test_whole_keeps_black_pixels_apart_from_nodata(rsnas, tmp_path):
    valid = np.tri(64, dtype=bool)
    scene = write_raster(tmp_path / "black.tif", np.zeros((3, 64, 64), np.uint8), mask=valid)
    assert rsnas("tile", scene, "--whole", "-o", "out").record
    with rasterio.open("out/black.tif") as whole:
        assert ((whole.dataset_mask() > 0) == valid).all()


def test_one_bad_scene_does_not_stop_the_others(rsnas, scene, houses):
    Path("broken.tif").write_bytes(scene.read_bytes()[:100_000])
    outcome = rsnas("tile", "broken.tif", scene, "--labels", houses, "-o", "tiles")
    assert "broken.tif" in outcome.error
    assert outcome.records[1]["status"] == "ok"
    assert not list(Path("tiles").rglob("broken*"))


def test_overwriting_needs_the_flag_and_spares_other_files(rsnas, scene, houses):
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


def test_banepa_validates_on_enough_buildings(rsnas, data):
    site = data / "buildings/banepa"
    labels = ("--labels", site / "footprints.geojson")
    record = rsnas("tile", site / "train.tif", *labels, "--resolution", 0.25, "-o", "tiles").record
    assert record["val"]["buildings"] > 150
    assert outlines("train").intersection(outlines("val")).area < 1e-6 * outlines("val").area


@pytest.mark.parametrize("crs", [UTM, None])
def test_dates_of_one_place_hold_out_the_same_ground(rsnas, tmp_path, crs):
    pixels = draw_houses(256, 256, HOUSES)
    for date in range(6):
        path = write_raster(tmp_path / f"dates/{date}.tif", pixels, None)
        with rasterio.open(path, "r+") as raster:
            raster.transform, raster.crs = north_up(), crs or rasterio.CRS()
    labels = write_polygons(tmp_path / "a.gpkg", [ground_box(*box) for box in HOUSES])
    records = rsnas("tile", "dates", "--labels", labels, "--size", 64, "-o", "tiles").records
    assert {(r["train"]["tiles"], r["val"]["tiles"]) for r in records} == {(13, 3)}
    assert outlines("train").intersection(outlines("val")).area == 0
    assert "too small" in rsnas("tile", "dates", "--labels", labels, "--size", 256, "-o", "x").error


def test_labelled_ground_without_buildings_is_background(rsnas, scene, tmp_path):
    labels = write_polygons(tmp_path / "far.gpkg", [ground_box(9000, 0, 9020, 20)])
    area = write_polygons(tmp_path / "area.gpkg", [ground_box(0, 0, 9999, 256)])
    assert rsnas("tile", scene, "--labels", labels, "--labelled-area", area, "-o", "tiles").record
    assert (mosaic("labels") == 0).all()


def test_classes_that_count_from_one_are_not_guessed(rsnas, scene, tmp_path):
    values = np.repeat(np.uint8([0, 1, 3, 3]), 64)[:, None].repeat(256, axis=1)
    labels = ("--labels", write_raster(tmp_path / "cover.tif", values))
    assert "water=1" in rsnas("tile", scene, *labels, "--classes", "a,b,c", "-o", "tiles").error
    assert rsnas("tile", scene, *labels, "--classes", "a=1,b=2,c=3", "-o", "tiles").record
    assert mosaic("labels")[[0, 64, 128], 0].tolist() == [-1, 0, 2]


def test_band_numbers_outrank_default_tags_and_unknown_names_are_refused(rsnas, tmp_path):
    scene = write_raster(tmp_path / "bgr.tif", draw_houses(256, 256, HOUSES)[::-1])
    assert rsnas("tile", scene, "--bands", "3,2,1", "--whole", "-o", "out").record
    with rasterio.open("out/bgr.tif") as whole:
        assert whole.descriptions == tuple(band.name for band in whole.colorinterp)
        assert whole.read(whole.descriptions.index("red") + 1).max() == 220
    assert rsnas("tile", scene, "--bands", "B2,B3,B4", "-o", "tiles").code == 2


def test_labels_may_lie_beside_their_scenes(rsnas, tmp_path):
    pixels = draw_houses(256, 256, HOUSES)
    write_raster(tmp_path / "set/a.tif", pixels)
    write_raster(tmp_path / "set/a_label.tif", (pixels[0] > 120).astype(np.uint8))
    assert rsnas("tile", "set", "--labels", "set", "-o", "tiles").record["tiles"] == 16


def test_one_dark_scene_does_not_set_the_range_of_a_dataset(rsnas, tmp_path):
    for name, level in (("a", 300), ("b", 3000), ("c", 3200)):
        write_raster(tmp_path / f"in/{name}.tif", np.full((3, 64, 64), level, np.uint16))
    assert rsnas("tile", "in", "-o", "tiles").code == 0
    values = rsnas("info", "tiles").record["imagery"]["values"]
    assert (values["bits"], values["high"]) == (12, [3000] * 3)
