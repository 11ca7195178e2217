"""`rsnas tile` on adjacent chips, and on scenes that the labels leave out."""

from pathlib import Path

import numpy as np
import pytest

from tests.helpers.builders import (
    LEFT,
    TOP,
    draw_houses,
    ground_box,
    north_up,
    street_plan,
    write_house_set,
    write_polygons,
    write_raster,
)
from tests.helpers.tiles import mosaic_tiles

HOUSES = street_plan(256, 256)
PIXELS = draw_houses(256, 256, HOUSES) + np.random.default_rng(0).integers(0, 20, (256, 256), "u1")
WEST = [box for box in HOUSES if box[2] < 128]


def write_chip(name, left, top, side, pixels=PIXELS):
    transform = north_up(0.5, LEFT + left / 2, TOP - top / 2)
    chip = pixels[:, top : top + side, left : left + side]
    return write_raster(Path(name), chip, transform=transform)


def write_labels(boxes):
    return write_polygons(Path("labels.gpkg"), [ground_box(*box) for box in boxes])


def count_buildings(splits):
    return splits["train"]["buildings"] + splits["val"]["buildings"]


@pytest.mark.parametrize("side", [80, 100], ids=["abutting", "overlapping"])
def test_adjacent_chips_give_the_dataset_of_the_whole_scene(rsnas, side):
    for left, top in np.mgrid[:170:80, :170:80].reshape(2, -1).T:
        write_chip(f"chips/{top}_{left}.tif", left, top, side if max(left, top) < 160 else 100)
    write_chip("whole.tif", 0, 0, 256)
    # With tiles of 48 pixels, most houses lie on several.
    options = ("--labels", write_labels(WEST), "--size", 48)
    record = rsnas("tile", "chips", *options, "-o", "tiles").record
    assert (record["sheets"], count_buildings(record)) == (9, len(WEST))
    assert rsnas("tile", "whole.tif", *options, "-o", "whole").record["val"] == record["val"]
    for part in ("images", "labels", "instances"):
        assert (mosaic_tiles(part) == mosaic_tiles(part, "whole")).all()
    assert len(rsnas("info", "tiles").record["scenes"]) == 9


def test_overlapping_chips_of_two_dates_stay_apart_and_share_their_buildings(rsnas):
    write_chip("chips/2023.tif", 0, 0, 200)
    write_chip("chips/2024.tif", 56, 56, 200, PIXELS // 2)
    boxes = [box for box in HOUSES if box[0] == box[1]]
    records = rsnas("tile", "chips", "--labels", write_labels(boxes), "-o", "tiles").records
    assert [record["status"] for record in records] == ["ok", "ok"]
    # A building may go with a training tile that overlaps a validation tile.
    total = count_buildings(rsnas("info", "tiles").record["splits"])
    assert len(boxes) - 1 <= total <= len(boxes)
    assert total < sum(map(count_buildings, records))


def test_scenes_without_labels_are_skipped_and_do_not_set_the_tile_size(rsnas):
    write_chip("scenes/town.tif", 0, 0, 256)
    for index in range(1, 8):
        write_raster(Path(f"scenes/{index}.tif"), PIXELS, transform=north_up(0.5, index * 9000))
    command = ("tile", "scenes", "--labels", write_labels(HOUSES), "-o", "tiles")
    for flags in ((), ("--overwrite",)):
        outcome = rsnas(*command, *flags)
        assert outcome.code == 0
        assert [record["status"] for record in outcome.records] == ["skipped"] * 7 + ["ok"]
        assert outcome.records[-1]["tile_size"] == 64
    Path("scenes/town.tif").unlink()
    outcome = rsnas(*command, "--overwrite")
    assert outcome.code == 1
    assert "the right CRS" in outcome.stderr


def test_a_plain_dataset_leaves_out_images_without_a_label(rsnas):
    write_house_set(Path("set"), count=4, side=64)
    Path("set/labels/2.png").unlink()
    outcome = rsnas("info", "set")
    assert outcome.record["splits"] == {"train": {"tiles": 3}}
    assert "1 of its 4 images have no label" in outcome.stderr
