"""The output folder of `segment` as labels, after its polygons were corrected."""

from pathlib import Path

import geopandas
import numpy as np
import rasterio

from rsnas.card import LabelClass
from tests.helpers.builders import (
    draw_houses,
    ground_box,
    street_plan,
    stub_model,
    write_polygons,
    write_raster,
)
from tests.helpers.tiles import mosaic_tiles

HOUSES = street_plan(256, 256)


def test_the_edited_layer_is_the_labels_wherever_the_scene_was_segmented(rsnas, stub):
    scene = write_raster(Path("a.tif"), draw_houses(256, 256, HOUSES))
    aoi = write_polygons(Path("aoi.gpkg"), [ground_box(0, 0, 256, 192)])
    assert rsnas("segment", scene, "-m", stub, "--aoi", aoi, "-o", "out").record
    Path("out/a.gpkg").unlink()
    corrected = [*HOUSES[:3], (100, 24, 120, 36)]
    write_polygons(Path("out/a.gpkg"), [ground_box(*box) for box in corrected])
    assert rsnas("tile", scene, "--labels", "out", "--size", 64, "-o", "tiles").record
    labels = mosaic_tiles("labels")
    assert (labels[:192] == (draw_houses(192, 256, corrected)[0] > 120)).all()
    assert (labels[192:] == -1).all()


def test_a_land_cover_layer_keeps_the_classes_of_its_mask(rsnas):
    classes = tuple(LabelClass(name=name, color="#00ff00") for name in ("wood", "rock", "lake"))
    model = stub_model(Path("cover.onnx"), kind="cover", classes=classes)
    pixels = np.zeros((3, 256, 256), np.uint8)
    pixels[0, :, :128] = pixels[1, :, 128:] = 255
    scene = write_raster(Path("a.tif"), pixels)
    assert rsnas("segment", scene, "-m", model, "--polygons", "-o", "out").record
    layer = geopandas.read_file("out/a.gpkg").replace({"class": {"rock": "Lake"}})
    Path("out/a.gpkg").unlink()
    layer.to_file("out/a.gpkg")
    assert rsnas("tile", scene, "--labels", "out", "-o", "tiles").record
    assert mosaic_tiles("labels")[9, [9, 200]].tolist() == [0, 2]


def test_an_edited_mask_is_not_passed_over_for_its_layer(rsnas, stub):
    scene = write_raster(Path("a.tif"), draw_houses(256, 256, HOUSES))
    assert rsnas("segment", scene, "-m", stub, "-o", "out").record
    with rasterio.open("out/a.mask.tif", "r+", IGNORE_COG_LAYOUT_BREAK="YES") as mask:
        mask.write(np.tri(256, dtype=np.uint8), 1)
    command = ("tile", scene, "--labels", "out", "-o", "tiles")
    assert "a.mask.tif: was saved again" in rsnas(*command).error
    Path("out/a.gpkg").unlink()
    assert rsnas(*command).record
    assert (mosaic_tiles("labels") == np.tri(256)).all()
