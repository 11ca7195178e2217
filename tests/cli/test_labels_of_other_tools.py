"""Labels as other tools save them give the clean file's result, or are refused with the cause."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import geopandas
import numpy as np
import pytest
import shapely
from PIL import Image, ImageDraw, ImageFilter

from tests.helpers.builders import (
    TOP,
    UTM,
    draw_houses,
    ground_box,
    north_up,
    street_plan,
    write_polygons,
    write_raster,
)
from tests.helpers.tiles import mosaic_tiles

HOUSES = street_plan(256, 256)
PIXELS = draw_houses(256, 256, HOUSES)
MASK = PIXELS[0] > 120
STRIPS = [ground_box(left, 0, left + 64, 256) for left in range(0, 256, 64)]


@pytest.fixture
def tile(rsnas):
    write_raster(Path("a.tif"), PIXELS)
    return lambda *labelling: rsnas("tile", "a.tif", "--labels", *labelling, "-o", "tiles")


def class_names(rsnas):
    return [label["name"] for label in rsnas("info", "tiles").record["classes"]]


def draw_fine(mode, *fills):
    """Draw slanted boxes at four times the scene's size, with the fills in turn."""
    image = Image.new(mode, (1024, 1024))
    for index, (x, y) in enumerate(np.mgrid[30:900:141, 30:900:141].reshape(2, -1).T.tolist()):
        corners = [(x, y + 20), (x + 90, y), (x + 110, y + 80), (x + 20, y + 100)]
        ImageDraw.Draw(image).polygon(corners, fill=fills[index % len(fills)])
    return image


@pytest.mark.parametrize(
    "smooth",
    [
        lambda image: image.reduce(4),
        lambda image: image.resize((512, 512), Image.NEAREST).reduce(2),
        lambda image: image.resize((256, 256), Image.LANCZOS),
        lambda image: image.reduce(4).filter(ImageFilter.GaussianBlur(1)),
        lambda image: Image.fromarray(np.array(image.reduce(4)) * np.uint16(257)),
        lambda image: Image.fromarray(np.array(image.reduce(4))[..., None] * np.uint8([1, 0, 0])),
    ],
    ids=["box", "five greys", "lanczos", "blurred", "16-bit", "red"],
)
def test_a_smoothed_mask_is_a_building_mask(tile, smooth):
    fine = draw_fine("L", 255)
    smooth(fine).save("mask.png")
    assert tile("mask.png").record["kind"] == "buildings"
    assert (mosaic_tiles("labels") == (np.array(fine.reduce(4)) > 127)).mean() > 0.98


def test_blends_between_classes_are_ignored(rsnas, tile):
    draw_fine("L", 100, 200).reduce(4).save("greys.png")
    assert tile("greys.png").record
    assert class_names(rsnas) == ["class 0", "class 100", "class 200"]
    draw_fine("RGB", "red", "blue").reduce(4).save("colours.png")
    assert tile("colours.png", "--classes", "a=#ff0000,b=#0000ff", "--overwrite").record
    assert mosaic_tiles("labels")[[22, 57], 21].tolist() == [0, 1]


def test_thin_classes_are_not_taken_for_blends(rsnas, tile):
    values = MASK * np.uint8(200)
    values[2], values[3, ::2] = 100, 50
    assert tile(write_raster(Path("cover.tif"), values)).record
    assert class_names(rsnas) == ["class 0", "class 50", "class 100", "class 200"]


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(
    "ignore", [np.int8(-1), np.int16(-100), np.uint8(250), np.uint16(65535), np.float32(-9999)]
)
def test_the_ignore_values_of_training_libraries_are_no_class(rsnas, tile, ignore, class_count):
    expected = np.indices((256, 256))[1] // 16 % class_count
    expected[:9] = 255
    values = np.where(expected == 255, ignore, expected).astype(ignore.dtype)
    assert tile(write_raster(Path("labels.tif"), values)).record
    assert len(class_names(rsnas)) == class_count
    assert (mosaic_tiles("labels") == expected).all()


@pytest.mark.parametrize("name", ["cover.shp", "cover.zip", "cover.geojson"])
def test_text_that_does_not_decode_needs_encoding(rsnas, tile, name):
    frame = geopandas.GeoDataFrame({"用途": ["建筑", "水体"] * 2}, geometry=STRIPS, crs=UTM)
    Path("in").mkdir()
    frame.to_file("in/cover.shp", encoding="gbk")
    assert tile("in/cover.shp", "--label-field", "用途").record
    assert class_names(rsnas) == ["建筑", "水体"]
    Path("in/cover.cpg").unlink()
    shutil.move(shutil.make_archive("cover", "zip", "in"), "in")
    Path("in/cover.geojson").write_bytes(frame.to_json(ensure_ascii=False).encode("gbk"))
    labelling = (f"in/{name}", "--label-field", "用途", "--overwrite")
    assert "--encoding" in tile(*labelling).error
    assert tile(*labelling, "--encoding", "gbk").record
    assert class_names(rsnas) == ["建筑", "水体"]
    assert tile(f"in/{name}", "--overwrite").record["kind"] == "buildings"


def test_a_shapefile_in_utf8_needs_no_cpg(rsnas, tile):
    labels = write_polygons(Path("a.shp"), STRIPS, use=["forêt", "水"] * 2)
    Path("a.cpg").unlink()
    assert tile(labels, "--label-field", "use", "--encoding", "nonsense").code == 2
    assert tile(labels, "--encoding", "gbk").code == 2
    assert tile(labels, "--label-field", "use").record
    assert class_names(rsnas) == ["forêt", "水"]


def test_spellings_are_one_class_and_an_empty_value_is_none(rsnas, tile):
    polygons = [*STRIPS, ground_box(200, 0, 210, 99), ground_box(220, 0, 230, 99)]
    names = ["water", "Water ", "water", "Forest", " ", None]
    record = tile(
        write_polygons(Path("a.gpkg"), polygons, use=names), "--label-field", "use"
    ).record
    assert (class_names(rsnas), record["labels_skipped"]) == (["Forest", "water"], 2)
    assert mosaic_tiles("labels")[9, [9, 99, 195, 205, 225]].tolist() == [1, 1, 0, 255, 255]


@pytest.mark.parametrize("side", [64, 256])
def test_pixel_polygons_may_count_rows_down_from_zero(rsnas, stub, side):
    boxes = street_plan(side, side)
    pixels = draw_houses(side, side, boxes)
    scene = write_raster(Path("a.png"), pixels, None)
    flipped = [shapely.box(left, -bottom, right, -top) for left, top, right, bottom in boxes]
    labels = write_polygons(Path("a.geojson"), flipped, crs=4326)
    assert rsnas("tile", scene, "--labels", labels, "--size", 32, "-o", "tiles").record
    splits = rsnas("info", "tiles").record["splits"].values()
    assert sum(split["pixels"]["building"] for split in splits) == (pixels[0] > 120).sum()
    assert rsnas("segment", scene, "-m", stub, "--shape", "raw", "-o", "out").record
    assert rsnas("evaluate", "out", "--truth", labels).record["iou"]["building"] == 1
    Path("out/a.mask.tif").unlink()
    assert rsnas("evaluate", "out/a.gpkg", "--truth", labels).record["iou"]["building"] == 1


def test_a_closed_line_is_an_outline_and_the_ground_of_a_point_is_ignored(tile):
    shapes = [ground_box(*box) for box in HOUSES]
    entrance = shapely.Point(shapes[30].exterior.coords[0])
    shapes[0] = shapely.LineString(shapes[0].exterior)
    shapes[63] = shapes[63].centroid
    assert tile(write_polygons(Path("a.gpkg"), [*shapes, entrance])).record
    labels = mosaic_tiles("labels")
    assert (labels[:200] == MASK[:200]).all()
    assert (labels[230:246, 230:250] == 255).all()


def _truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def _corrupt_a_blob(path):
    with closing(sqlite3.connect(path)) as database, database:
        for (name,) in database.execute(
            "SELECT name FROM sqlite_master WHERE type = 'trigger'"
        ).fetchall():
            database.execute(f'DROP TRIGGER "{name}"')
        database.execute("UPDATE a SET geom = substr(geom, 1, 60) WHERE fid = 3")


def _drop_a_bracket(path):
    document = json.loads(path.read_text())
    geometry = document["features"][2]["geometry"]
    geometry["coordinates"] = geometry["coordinates"][0]
    path.write_text(json.dumps(document))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("a.shp", _truncate),
        ("a.geojsonl", _truncate),
        ("a.gpkg", _corrupt_a_blob),
        ("a.geojson", _drop_a_bracket),
    ],
)
def test_an_unreadable_geometry_is_refused_but_a_null_one_is_not(tile, name, damage):
    labels = write_polygons(Path(name), [None, *(ground_box(*box) for box in HOUSES)])
    assert tile(labels).record["labels_skipped"] == 1
    damage(labels)
    assert "1 of its features cannot be read" in tile(labels, "--overwrite").error


@pytest.mark.parametrize(
    ("mode", "color", "opacity"),
    [("RGBA", "white", 255), ("RGBA", "red", 100), ("RGBA", "black", 255), ("LA", "white", 255)],
)
def test_a_mask_that_is_smoothed_only_in_alpha_is_thresholded(tile, mode, color, opacity):
    alpha = draw_fine("L", opacity).reduce(4)
    drawing = Image.new(mode, alpha.size, color)
    drawing.putalpha(alpha)
    drawing.save("mask.png")
    assert tile("mask.png").record["kind"] == "buildings"
    assert (mosaic_tiles("labels") == (np.array(alpha) > opacity / 2)).all()


def test_alpha_is_thresholded_in_a_palette_and_in_another_crs_too(tile):
    alpha = np.array(draw_fine("L", 255).reduce(4))
    paletted = Image.fromarray(alpha)
    paletted.putpalette([255, 0, 0] * 256)
    paletted.save("mask.png", transparency=bytes(range(256)))
    # The southern zone has the same eastings, and northings that are greater by 10,000 km.
    pixels = np.stack([np.full_like(alpha, 255)] * 3 + [alpha])
    write_raster(Path("mask.tif"), pixels, "EPSG:32733", north_up(top=TOP + 10**7))
    for name in ("mask.png", "mask.tif"):
        assert tile(name, "--overwrite").record["kind"] == "buildings"
        assert (mosaic_tiles("labels") == (alpha > 127)).all()


def _misspell_a_ring(path):
    path.write_text(path.read_text().replace("LinearRing>", "Ring>", 2))


def _misspell_a_polygon(path):
    path.write_text(path.read_text().replace("gml:Polygon", "gml:Poly", 2))


def _overstate_a_point_count(path):
    table = max(path.glob("*.gdbtable"))
    # A shape starts with its type, and its numbers of points and of rings.
    table.write_bytes(table.read_bytes().replace(b"\x05\x05\x01", b"\x05\x7f\x01", 1))


@pytest.mark.parametrize(
    ("name", "driver", "damage"),
    [
        ("a.kml", "KML", _misspell_a_ring),
        ("a.gml", "GML", _misspell_a_polygon),
        ("a.gdb", "OpenFileGDB", _overstate_a_point_count),
    ],
)
def test_an_unreadable_geometry_of_kml_gml_or_gdb_is_refused(tile, name, driver, damage):
    shapes = [None, *(ground_box(*box) for box in HOUSES)]
    geopandas.GeoDataFrame(geometry=shapes, crs=UTM).to_file(name, driver=driver)
    assert tile(name).record["labels_skipped"] == 1
    damage(Path(name))
    assert "cannot be read" in tile(name, "--overwrite").error
