"""Label images: binary masks, instance IDs, class values and class colours."""

from pathlib import Path

import numpy as np
import pytest
from affine import Affine
from PIL import Image

from tests.helpers.builders import (
    LEFT,
    TOP,
    draw_houses,
    north_up,
    read_band,
    street_plan,
    write_raster,
)
from tests.helpers.tiles import mosaic_tiles

HOUSES = street_plan(256, 256)
SMALL_HOUSES = street_plan(192, 192)
SMALL_PIXELS = draw_houses(192, 192, SMALL_HOUSES)


def tile_small_scene(rsnas, labels, *options):
    write_raster(Path("town.tif"), SMALL_PIXELS)
    return rsnas("tile", "town.tif", "--labels", labels, "--size", 64, *options, "-o", "tiles")


def building_pixels(rsnas):
    splits = rsnas("info", "tiles").record["splits"]
    return sum(split["pixels"]["building"] for split in splits.values())


def _one_bit_white_first(path, mask):
    # TIFF's MinIsWhite: a stored 0 shows as white.
    return write_raster(path, (~mask).astype(np.uint8), nbits=1, photometric="miniswhite")


def _saved_by_pillow(suffix, mode):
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
        _saved_by_pillow(".png", "RGBA"),
        _saved_by_pillow(".png", "1"),
        _saved_by_pillow(".png", "P"),
        _saved_by_pillow(".jpg", "L"),
    ],
    ids=[
        "0-1",
        "255 as nodata",
        "0 as nodata",
        "nan",
        "finer",
        "transposed",
        "miniswhite",
        "rgba png",
        "1-bit png",
        "palette png",
        "jpeg",
    ],
)
def test_every_usual_encoding_of_a_binary_mask_gives_the_same_labels(rsnas, scene, tmp_path, save):
    mask = read_band(scene) > 120
    record = rsnas("tile", scene, "--labels", save(tmp_path / "m.tif", mask), "-o", "tiles").record
    assert record["kind"] == "buildings"
    assert (mosaic_tiles("labels") == mask).all()


def test_a_mask_with_a_palette_from_an_image_editor_keeps_its_buildings(rsnas):
    mask = Image.fromarray((SMALL_PIXELS[0] > 120).astype(np.uint8))
    mask.putpalette([0, 0, 0, 0xE6, 0x55, 0x0D] + [9] * 762)
    mask.save("edited.png")
    assert tile_small_scene(rsnas, "edited.png").record
    assert building_pixels(rsnas) == 20 * 16 * len(SMALL_HOUSES)


def test_255_instance_ids_are_not_taken_for_a_jpeg_mask(rsnas):
    ids = np.zeros((192, 192), np.uint8)
    ids[::12, ::12] = np.arange(256).reshape(16, 16)
    write_raster(Path("ids.tif"), ids)
    assert tile_small_scene(rsnas, "ids.tif", "--kind", "buildings").record
    assert building_pixels(rsnas) == 255


def test_tiles_of_many_classes_cannot_be_trained_as_buildings(rsnas):
    write_raster(Path("cover.tif"), (np.indices((192, 192))[0] // 8 % 3).astype(np.uint8))
    assert tile_small_scene(rsnas, "cover.tif").record
    assert "drop --kind" in rsnas("train", "tiles", "--kind", "buildings", "-o", "run").error


def test_color_labels_need_classes_and_are_decoded_by_their_colors(rsnas, scene, tmp_path):
    colors = np.zeros((3, 256, 256), np.uint8)
    colors[0, :100], colors[2, 100:200], colors[1, 200:250] = 255, 255, 255
    colors[:, 0, :5] = [[1], [2], [3]]
    labels = write_raster(tmp_path / "colours.tif", colors)
    assert "#0000ff" in rsnas("tile", scene, "--labels", labels, "-o", "tiles").error
    record = rsnas("tile", scene, "--labels", labels, "--classes", "gid5", "-o", "tiles").record
    assert mosaic_tiles("labels")[[0, 50, 150, 220, 253], 0].tolist() == [255, 0, 4, 1, 255]
    assert (record["kind"], record["stray_label_pixels"]) == ("cover", 5)


def test_class_values_that_count_from_one_must_be_given(rsnas, scene, tmp_path):
    values = np.repeat(np.uint8([0, 1, 3, 3]), 64)[:, None].repeat(256, axis=1)
    labels = ("--labels", write_raster(tmp_path / "cover.tif", values))
    assert "water=1" in rsnas("tile", scene, *labels, "--classes", "a,b,c", "-o", "tiles").error
    assert rsnas("tile", scene, *labels, "--classes", "a=1,b=2,c=3", "-o", "tiles").record
    assert mosaic_tiles("labels")[[0, 64, 128], 0].tolist() == [-1, 0, 2]
