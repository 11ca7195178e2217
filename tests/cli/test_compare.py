"""`rsnas compare` on drawn towns, in which what became of each building is known."""

import sqlite3
from contextlib import closing
from pathlib import Path

import cv2
import geopandas
import numpy as np
import pytest
import rasterio
import shapely
from PIL import Image
from rasterio.vrt import WarpedVRT

from rsnas import api
from rsnas.datasets.classes import classes_from_names
from tests.helpers import gaofen_standins as standins
from tests.helpers.builders import (
    LEFT,
    TOP,
    draw_houses,
    ground_box,
    north_up,
    stub_model,
    write_polygons,
    write_raster,
)

SIDE = 480
NEW = (410, 410, 436, 434)
REMOVED = (50, 410, 76, 432)
# Before and after, in pixels of 0.5 m.
EXTENDED = ([(110, 410, 134, 432)], [(110, 410, 134, 452)])
REDUCED = ([(160, 410, 184, 452)], [(160, 410, 184, 430)])
SPLIT = ([(210, 410, 276, 432)], [(210, 410, 232, 432), (254, 410, 276, 432)])
MERGED = ([(300, 410, 324, 432), (346, 410, 368, 432)], [(300, 410, 368, 432)])


def scattered(height=400, width=SIDE, seed=0):
    """Return boxes of many sizes, one in each cell of 50 pixels, in no repeating pattern."""
    rng = np.random.default_rng(seed)
    boxes = []
    for top in range(0, height - 49, 50):
        for left in range(0, width - 49, 50):
            x, y = rng.integers(6, 18, 2) + np.array([left, top])
            boxes.append((x, y, x + rng.integers(16, 28), y + rng.integers(16, 28)))
    return boxes


KEPT = scattered()
BEFORE = [*KEPT, REMOVED, *EXTENDED[0], *REDUCED[0], *SPLIT[0], *MERGED[0]]
AFTER = [*KEPT, NEW, *EXTENDED[1], *REDUCED[1], *SPLIT[1], *MERGED[1]]
COUNTS = {"new": 1, "removed": 1, "changed": 5, "unchanged": len(KEPT)}
NO_CHANGE = {"new": 0, "removed": 0, "changed": 0, "unchanged": len(KEPT)}


def picture(boxes, height=SIDE, width=SIDE, seed=0):
    noise = np.random.default_rng(seed).integers(0, 12, (3, height, width), np.uint8)
    return draw_houses(height, width, boxes) + noise


def image(name, boxes, east=0.0, north=0.0, **profile):
    transform = north_up(left=LEFT + east, top=TOP + north)
    return write_raster(Path(name), picture(boxes, seed=len(name)), transform=transform, **profile)


def layer(file, boxes, **options):
    return write_polygons(Path(file), [ground_box(*box) for box in boxes], **options)


def counts(record):
    return {change: record[change] for change in COUNTS}


def read(name="changes.gpkg"):
    return geopandas.read_file(name, layer=Path(name).stem)


@pytest.fixture
def compare(rsnas, stub):
    def run(before, after, *options, output="changes.gpkg"):
        has_imagery = any(Path(name).suffix in (".tif", ".png", "") for name in (before, after))
        model = ["-m", stub] if has_imagery else []
        return rsnas("compare", before, after, "-o", output, *model, *options)

    return run


@pytest.mark.parametrize("after", ["after.tif", "after.gpkg"])
@pytest.mark.parametrize("before", ["before.tif", "before.gpkg"])
def test_every_kind_of_change_is_found_between_imagery_and_layers(compare, before, after):
    for name, boxes in ((before, BEFORE), (after, AFTER)):
        (image if name.endswith(".tif") else layer)(name, boxes)
    record = compare(before, after, "--preview").record
    assert counts(record) == COUNTS
    assert record["changed_how"] == {"extended": 1, "reduced": 1, "split": 2, "merged": 1}
    assert record["shift_m"] == pytest.approx([0, 0], abs=0.3)
    assert record["growth_m2"] == pytest.approx(
        {"new": 156, "removed": -143, "changed": -12}, abs=3
    )
    changes = read()
    (new,) = changes[changes.change == "new"].itertuples()
    assert new.geometry.hausdorff_distance(ground_box(*NEW)) < 0.4
    assert (new.before_m2, new.after_m2, new.iou) == pytest.approx((0, 156, 0), abs=1)
    (longer,) = changes[changes.how == "extended"].itertuples()
    expected = (132, 252, 132 / 252)
    assert (longer.before_m2, longer.after_m2, longer.iou) == pytest.approx(expected, rel=0.04)
    assert changes[changes.change == "unchanged"].iou.min() > 0.95
    width, height = Image.open(record["preview"]).size
    assert width > 2.5 * height
    with closing(sqlite3.connect("changes.gpkg")) as database:
        assert (
            'attr="change"' in database.execute("SELECT styleQML FROM layer_styles").fetchone()[0]
        )


@pytest.mark.parametrize("shift", [(2.2, -1.3), (-47, 33)])
@pytest.mark.parametrize("reference", [image, layer])
def test_a_shift_is_reported_and_removed(compare, reference, shift):
    before = reference("before.tif" if reference is image else "before.gpkg", BEFORE)
    record = compare(before, image("after.tif", AFTER, *shift)).record
    assert record["shift_m"] == pytest.approx(shift, abs=0.35)
    assert counts(record) == COUNTS
    (new,) = read().query("change == 'new'").geometry
    assert new.centroid.distance(ground_box(*NEW).centroid) < 0.6


def test_a_shifted_layer_is_moved_onto_the_reference(compare):
    moved = [(left + 9, top, right + 9, bottom) for left, top, right, bottom in AFTER]
    record = compare(layer("old.gpkg", BEFORE), layer("new.gpkg", moved, to_crs=4326)).record
    assert record["shift_m"] == pytest.approx([4.5, 0], abs=0.3)
    assert counts(record) == COUNTS


def test_a_roof_that_the_net_misses_on_one_date_is_no_change(compare):
    pixels = picture(KEPT)
    for left, top, right, bottom in KEPT[::7]:
        pixels[:, top:bottom, left:right] = np.reshape([90, 60, 120], (3, 1, 1))
    dull = write_raster(Path("dull.tif"), pixels)
    red = image("red.tif", KEPT)
    assert counts(compare(dull, red).record) == NO_CHANGE
    assert read().before_m2.isna().sum() == len(KEPT[::7])
    assert counts(compare(red, dull, "--overwrite").record) == NO_CHANGE
    assert counts(compare(layer("map.gpkg", KEPT), dull, "--overwrite").record) == NO_CHANGE


def test_a_wall_that_the_net_draws_does_not_split_a_building(compare):
    halves = [(200, 410, 230, 440), (230, 410, 260, 440)]
    pixels = picture(KEPT) - 20 + draw_houses(SIDE, SIDE, halves, outlines=True)
    after = write_raster(Path("after.tif"), pixels)
    record = compare(layer("same.gpkg", [*KEPT, (200, 410, 260, 440)]), after).record
    assert record["changed"] == 0
    longer = layer("longer.gpkg", [*KEPT, (200, 410, 290, 440)])
    assert compare(longer, after, "--overwrite").record["changed_how"] == {"reduced": 1}
    drawn = layer("drawn.gpkg", [*KEPT, *halves])
    assert compare("same.gpkg", drawn, "--overwrite").record["changed_how"] == {"split": 2}
    assert compare(drawn, "same.gpkg", "--overwrite").record["changed_how"] == {"merged": 1}


def test_dates_may_differ_in_crs_pixel_size_and_extent(compare):
    fine = cv2.resize(picture(AFTER).transpose(1, 2, 0), None, fx=2, fy=2).transpose(2, 0, 1)
    write_raster(Path("fine.tif"), fine[:, 200:], transform=north_up(0.25, top=TOP - 50), nodata=0)
    with rasterio.open("fine.tif") as source, WarpedVRT(source, crs="EPSG:32634") as warped:
        write_raster(Path("after.tif"), warped.read(), warped.crs, warped.transform, nodata=0)
    record = compare(image("before.tif", BEFORE), "after.tif").record
    assert counts(record) == COUNTS | {"unchanged": sum(box[1] > 100 for box in KEPT)}
    assert record["compared_m2"] == pytest.approx(240 * 190, rel=0.02)
    assert read().crs == "EPSG:32633"


@pytest.mark.parametrize("cover", [0, 240], ids=["nodata", "cloud"])
def test_ground_under_nodata_or_cloud_is_not_judged(rsnas, cover):
    pixels = picture(KEPT)
    # The stub takes red for a building, so this cloud has little of it.
    pixels[:, :200, :200] = np.reshape([min(cover, 110), cover, cover], (3, 1, 1))
    write_raster(Path("after.tif"), pixels, nodata=0)
    hidden = sum(right < 200 and bottom < 200 for _, _, right, bottom in KEPT)
    options = ("-m", stub_model(Path("stub.onnx")), "-o", "changes.gpkg", "--overwrite")
    for before in (image("before.tif", KEPT), layer("before.gpkg", KEPT)):
        record = rsnas("compare", before, "after.tif", *options).record
        assert counts(record) == NO_CHANGE | {"unchanged": len(KEPT) - hidden}
    assert record["not_compared"] == read().change.isna().sum() == hidden


def test_a_map_keeps_its_geometry_fields_and_crs(compare):
    shapes = [ground_box(*box) for box in BEFORE]
    left, bottom, right, top = shapes[2].bounds
    shapes[2] = shapely.Polygon([*shapes[2].exterior.coords, (right + 1, bottom - 1)])
    shapes[0] = shapely.MultiPolygon([shapes[0], shapes.pop(1)])
    shapes += [ground_box(90_000, 0, 90_020, 20), shapely.Point(left, top)]
    ids = [2**40 + index for index in range(len(shapes))]
    names = {"Change": "x", "confidence": 7, "name": "Rue de l'Église"}
    fields = {name: [value] * len(shapes) for name, value in names.items()}
    write_polygons("osm.gpkg", shapes, to_crs=4326, osm_id=ids, **fields)
    record = compare("osm.gpkg", image("after.tif", AFTER)).record
    assert counts(record) == COUNTS
    assert record["not_compared"] == 1
    assert "1 features" in record["warning"]
    changes = read()
    stored = geopandas.read_file("osm.gpkg").set_index("osm_id")
    assert changes.crs == stored.crs
    assert changes.is_valid.all()
    old = changes[changes.change != "new"]
    assert {*old.ref_Change, *old.ref_confidence, *old.name} == set(names.values())
    assert changes[changes.change == "new"].osm_id.isna().all()
    assert (old.osm_id == ids[0]).sum() == 2
    for row in old[(old.change != "changed") & (old.osm_id > ids[1])].itertuples():
        assert row.geometry.normalize() == stored.geometry[row.osm_id].normalize()


@pytest.mark.parametrize("suffix", ["gpkg", "shp", "geojson", "parquet"])
def test_a_result_is_the_reference_of_the_next_comparison(compare, suffix):
    reference = layer("osm.gpkg", BEFORE, osm_id=range(len(BEFORE)))
    assert compare(reference, image("after.tif", AFTER), output=f"first.{suffix}").record
    record = compare(f"first.{suffix}", "after.tif").record
    assert counts(record) == NO_CHANGE | {"unchanged": len(AFTER)}
    assert [name for name in read() if name.startswith(("ref_", "osm"))] == ["osm_id"]


@pytest.mark.parametrize("mapped", [0, 18])
def test_buildings_beyond_the_reference_are_new(compare, mapped):
    record = compare(layer("osm.gpkg", KEPT[:mapped]), image("after.tif", KEPT)).record
    assert counts(record) == NO_CHANGE | {"new": len(KEPT) - mapped, "unchanged": mapped}


def test_a_later_layer_of_one_district_does_not_remove_the_rest(compare):
    town = scattered(400, 1500)
    west = [box for box in town if box[2] < 400]
    record = compare(layer("town.gpkg", town), layer("west.gpkg", west)).record
    assert (record["removed"], record["not_compared"]) == (0, len(town) - len(west))
    assert "--aoi" in record["warning"]
    area = layer("area.gpkg", [(0, 0, 500, 400)])
    record = compare("town.gpkg", "west.gpkg", "--aoi", area, "--overwrite").record
    assert record["removed"] == 16


def test_two_layers_are_judged_on_all_of_the_aoi_and_nowhere_else(compare):
    hamlet = [(left + 20_000, top, right + 20_000, bottom) for left, top, right, bottom in KEPT]
    old = layer("old.gpkg", BEFORE + hamlet)
    new = layer("new.gpkg", AFTER)
    assert "covers only a part" in compare(old, new).record["warning"]
    north = layer("north.gpkg", [(0, 0, 30_000, 403)], to_crs=4326)
    record = compare(old, new, "--aoi", north, "--overwrite").record
    assert counts(record) == NO_CHANGE | {"removed": len(hamlet)}
    assert record["not_compared"] == len(BEFORE) - len(KEPT)


def test_a_folder_of_sheets_is_one_date(compare):
    for left in (0, 240):
        sheet = picture(AFTER)[:, :, left : left + 240]
        write_raster(Path(f"sheets/{left}.tif"), sheet, transform=north_up(left=LEFT + left / 2))
    assert counts(compare(layer("osm.gpkg", BEFORE), "sheets").record) == COUNTS


def test_each_comparison_replaces_the_zone_of_the_last_but_not_the_users(compare):
    zones = layer("wards.gpkg", [(0, 0, SIDE, SIDE)], uuid=["f81d"], ward_name=["all"])
    osm = layer("osm.gpkg", KEPT, zone=["R1"] * len(KEPT))
    assert compare(osm, osm, output="first.gpkg").record
    assert compare("first.gpkg", osm, "--zones", zones, output="second.gpkg").record
    assert compare("second.gpkg", osm, "--zones", zones).record
    assert read().filter(like="zone").iloc[0].to_dict() == {"zone": "all", "ref_zone": "R1"}


def test_zones_count_each_change(compare):
    zones = layer("wards.gpkg", [(0, 0, 200, SIDE), (200, 0, SIDE, SIDE)], name=["west", "east"])
    for after in (image("after.tif", AFTER), layer("after.gpkg", AFTER)):
        options = ("--zones", zones, "--overwrite")
        wards = read(compare(layer("osm.gpkg", BEFORE), after, *options).record["zones"])
        columns = ["new", "removed", "changed", "unchanged", "buildings"]
        assert wards[columns].to_numpy().tolist() == [[0, 1, 2, 32, 34], [1, 0, 3, 40, 44]]
        assert read().query("change == 'new'").zone.tolist() == ["east"]


def test_a_building_that_the_imagery_cuts_still_has_its_zone(compare):
    mapped = layer("osm.gpkg", [*KEPT, (460, 410, 510, 430)])
    after = image("after.tif", [*KEPT, (460, 410, SIDE, 430)])
    record = compare(mapped, after, "--zones", layer("wards.gpkg", [(0, 0, 600, SIDE)])).record
    assert (record["outside_zones"], record["unchanged"]) == (0, len(KEPT) + 1)
    (ward,) = read(record["zones"]).itertuples()
    built_up = sum(shapely.box(*box).area for box in KEPT) + 20 * 20
    assert ward.built_up_share == pytest.approx(built_up / SIDE**2, abs=1e-4)
    assert (ward.buildings, ward.covered_share) == (len(KEPT) + 1, 0.8)


def test_plain_images_are_compared_in_pixels(compare):
    write_raster(Path("before.png"), picture(BEFORE), None)
    write_raster(Path("after.png"), np.roll(picture(AFTER), 4, axis=2), None)
    record = compare("before.png", "after.png").record
    assert record["shift_px"] == pytest.approx([4, 0], abs=0.5)
    assert (record["new"], record["removed"]) == (1, 1)
    assert read().query("change == 'new'").total_bounds == pytest.approx(NEW, abs=0.6)

    # QGIS counts the rows of such an image down from 0.
    boxes = [shapely.box(left, -bottom, right, -top) for left, top, right, bottom in BEFORE]
    write_polygons("drawn.gpkg", boxes, crs=None)
    record = compare("drawn.gpkg", "after.png", "--resolution", 0.5, "--overwrite").record
    assert counts(record) == COUNTS
    expected = (NEW[0], -NEW[3], NEW[2], -NEW[1])
    assert read().query("change == 'new'").total_bounds == pytest.approx(expected, abs=0.6)


@pytest.mark.parametrize("reference", [image, layer])
def test_buildings_across_windows_are_compared_whole(compare, reference, monkeypatch):
    monkeypatch.setattr("rsnas.change.detector.WINDOW_SIZE", 96)
    monkeypatch.setattr("rsnas.polygonize.buildings._MAX_WAIT_PIXELS", 1)
    before = reference("before.tif" if reference is image else "before.gpkg", BEFORE)
    assert counts(compare(before, image("after.tif", AFTER)).record) == COUNTS


@pytest.mark.parametrize("seed", range(4))
def test_every_building_of_two_random_layers_is_accounted_for(seed):
    rng = np.random.default_rng(seed)
    totals = []
    for name in ("old.gpkg", "new.gpkg"):
        corners = rng.uniform(0, 200, (60, 2)) + np.array([LEFT, TOP])
        boxes = shapely.box(*corners.T, *(corners + rng.uniform(2, 25, (60, 2))).T)
        write_polygons(name, boxes)
        totals.append(shapely.area(boxes).sum())
    api.compare("old.gpkg", "new.gpkg", "changes.gpkg", coregister=False)
    changes = read()
    assert changes.is_valid.all()
    assert changes.iou.between(0, 1).all()
    assert [changes.before_m2.sum(), changes.after_m2.sum()] == pytest.approx(totals, rel=0.002)


def test_options_for_raw_imagery_go_to_the_raw_date(compare, rsnas):
    cameras = standins.Cameras.synthetic(384)
    package = Path(standins.NAME)
    standins.marker_package(package, cameras, standins.hills, count=2)
    ortho = rsnas("tile", package, "--whole", "--height", 100, "-o", "ortho").record["output"]
    record = compare(ortho, package, "--height", 100).record
    assert (record["new"], record["removed"], record["height_m"]) == (0, 0, 100)


def test_dates_that_do_not_line_up_are_refused(compare):
    other = [
        (left + 25, top + 25, right + 22, bottom + 22)
        for left, top, right, bottom in scattered(seed=5)
    ]
    write_raster(Path("other.tif"), picture(other))
    assert "do not line up" in compare(image("before.tif", KEPT), "other.tif").error
    assert not Path("changes.gpkg").exists()
    assert compare("before.tif", "other.tif", "--no-coregister").record["shift_m"] is None


def test_an_empty_date_has_no_tie_points_and_is_compared_as_it_lies(compare):
    record = compare(image("field.tif", []), image("town.tif", KEPT)).record
    assert (record["new"], record["shift_m"]) == (len(KEPT), None)
    assert "no tie points" in record["warning"]


def test_inputs_that_cannot_be_compared_are_refused(compare, rsnas):
    here = image("here.tif", KEPT)
    mapped = layer("map.gpkg", KEPT)
    far = image("far.tif", KEPT, east=50_000)
    plain = write_raster(Path("plain.png"), picture(KEPT), None)
    small = write_raster(Path("small.png"), picture([], 100, 100), None)
    blank = write_raster(Path("blank.tif"), picture([]) * 0, nodata=0)
    elsewhere = layer("elsewhere.gpkg", [(90_000, 0, 90_020, 20)])
    write_polygons("points.gpkg", [shapely.Point(LEFT, TOP)])
    degrees = write_polygons("degrees.gpkg", [shapely.box(15, 45, 15.0002, 45.0001)], crs=None)
    for before, after, cause in [
        (degrees, degrees, "assign it its CRS"),
        (here, far, "does not overlap"),
        (mapped, far, "no polygon"),
        (mapped, elsewhere, "no polygon"),
        (here, plain, "no georeferencing"),
        (plain, small, "same size"),
        (here, blank, "nodata"),
        ("points.gpkg", here, "holds no polygons"),
        (here, "missing.tif", "no such file"),
    ]:
        assert cause in compare(before, after).error
    assert "does not apply" in compare(here, here, "--height", 5).error
    assert "replace the input" in compare(mapped, here, "--overwrite", output=mapped).error
    assert "already exists" in compare(mapped, here, output=elsewhere).error
    cover = stub_model(Path("cover.onnx"), kind="cover", classes=classes_from_names(["a", "b"]))
    assert "building model" in rsnas("compare", here, here, "-m", cover, "-o", "c.gpkg").error
    assert compare(mapped, mapped, "--min-area", 9).code == 2
    assert compare(here, here, output="out").code == 2
    assert not list(Path().glob("*changes*"))
