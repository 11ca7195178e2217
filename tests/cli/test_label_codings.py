"""Labels that could be read in more than one way."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.helpers.builders import (
    draw_houses,
    ground_box,
    street_plan,
    write_house_set,
    write_polygons,
    write_raster,
)

BOXES = street_plan(192, 192)
PIXELS = draw_houses(192, 192, BOXES)


def tiled(rsnas, labels, *options, pixels=PIXELS):
    write_raster(Path("town.tif"), pixels)
    return rsnas("tile", "town.tif", "--labels", labels, "--size", 64, *options, "-o", "tiles")


def building_pixels(rsnas):
    splits = rsnas("info", "tiles").record["splits"]
    return sum(split["pixels"]["building"] for split in splits.values())


def test_a_mask_that_an_image_editor_saved_keeps_its_buildings(rsnas):
    mask = Image.fromarray((PIXELS[0] > 120).astype(np.uint8))
    mask.putpalette([0, 0, 0, 0xE6, 0x55, 0x0D] + [9] * 762)
    mask.save("edited.png")
    assert tiled(rsnas, "edited.png").record
    assert building_pixels(rsnas) == 20 * 16 * len(BOXES)


def test_255_numbered_buildings_are_not_taken_for_a_jpeg_mask(rsnas):
    numbers = np.zeros((192, 192), np.uint8)
    numbers[::12, ::12] = np.arange(256).reshape(16, 16)
    write_raster(Path("numbers.tif"), numbers)
    assert tiled(rsnas, "numbers.tif", "--kind", "buildings").record
    assert building_pixels(rsnas) == 255


def test_a_second_column_of_text_in_a_class_file_is_passed_over(rsnas):
    Path("classes.csv").write_text("name,category\nfield,natural\nroof,built\n")
    write_raster(Path("cover.tif"), (PIXELS[0] > 120).astype(np.uint8))
    record = tiled(rsnas, "cover.tif", "--classes", "classes.csv").record
    assert record["kind"] == "cover"


def test_tiles_of_many_classes_cannot_be_trained_as_buildings(rsnas):
    write_raster(Path("cover.tif"), (np.indices((192, 192))[0] // 8 % 3).astype(np.uint8))
    assert tiled(rsnas, "cover.tif").record
    assert "drop --kind" in rsnas("train", "tiles", "--kind", "buildings", "-o", "run").error


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_labels_on_a_local_site_grid_are_refused_by_name(rsnas):
    site = 'LOCAL_CS["site",UNIT["metre",1],AXIS["E",EAST],AXIS["N",NORTH]]'
    write_polygons("site.gpkg", [ground_box(*BOXES[0])], crs=site)
    assert tiled(rsnas, "site.gpkg").error.startswith("site.gpkg: its CRS")


def test_an_undivided_dataset_may_have_a_test_folder(rsnas):
    write_house_set(Path("set"), count=3, side=64)
    write_house_set(Path("set/test"), count=1, side=64)
    assert rsnas("info", "set").record["splits"] == {"train": {"tiles": 3}, "test": {"tiles": 1}}
