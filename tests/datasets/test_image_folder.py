"""Classification datasets: a folder of images for each class."""

import itertools

import numpy as np
import pytest

from rsnas.datasets.image_folder import is_image_folder, open_image_folder
from rsnas.errors import RsnasError
from tests.helpers.builders import (
    RGB,
    north_up,
    write_raster,
)
from tests.helpers.classifiers import painted, write_picture


def write_classes(folder, **counts):
    for name, count in counts.items():
        for number in range(count):
            write_picture(folder / name / f"{number}.png", name, (8, 8))


def test_a_tenth_of_each_class_is_held_out_wherever_the_dataset_lies(tmp_path):
    held = []
    for place in ("one", "two/train"):
        write_classes(tmp_path / place, red=30, blue=10, green=1)
        dataset = open_image_folder(tmp_path / place[:3])
        assert [label.name for label in dataset.classes] == ["blue", "green", "red"]
        assert sorted(index for _, index in dataset.splits["val"]) == [0, 2, 2, 2]
        assert len({*dataset.splits["train"], *dataset.splits["val"]}) == 41
        held.append([image.name for image, _ in dataset.splits["val"]])
    assert held[0] == held[1]


def test_converting_the_images_to_another_format_keeps_the_split(tmp_path):
    val_stems = []
    for suffix in ("png", "tif"):
        for name, number in itertools.product(("red", "blue"), range(30)):
            write_picture(tmp_path / suffix / name / f"{number}.{suffix}", name, (8, 8))
        val = open_image_folder(tmp_path / suffix).splits["val"]
        val_stems.append([(image.stem, index) for image, index in val])
    assert val_stems[0] == val_stems[1]


def test_a_class_whose_images_share_one_file_name_is_still_split(tmp_path):
    for name, number in itertools.product(("red", "blue"), range(10)):
        write_picture(tmp_path / name / str(number) / "image.png", name, (8, 8))
    splits = open_image_folder(tmp_path).splits
    assert (len(splits["train"]), len(splits["val"])) == (18, 2)


def test_the_test_split_is_read_only_when_asked_for(tmp_path):
    for split in ("train", "Validation", "test"):
        write_classes(tmp_path / split, red=2, blue=2)
    (tmp_path / "test/red/0.png").write_text("no image")
    assert {k: len(v) for k, v in open_image_folder(tmp_path).splits.items()} == {
        "train": 4,
        "val": 4,
    }
    with pytest.raises(RsnasError, match=r"0\.png"):
        open_image_folder(tmp_path, ["test"])
    write_classes(tmp_path / "Validation", green=1)
    with pytest.raises(RsnasError, match="green: this class has no images"):
        open_image_folder(tmp_path)


def test_only_a_folder_of_class_folders_is_an_image_folder(tmp_path):
    write_picture(tmp_path / "flat/a.png", "red")
    for part in ("images", "labels"):
        write_picture(tmp_path / "paired/train" / part / "a.png", "red")
    write_classes(tmp_path / "classes", red=1, blue=1)
    names = ("flat", "paired", "missing", "flat/a.png", "classes")
    assert [is_image_folder(tmp_path / name) for name in names] == [False] * 4 + [True]


def test_each_of_255_classes_has_its_own_color(tmp_path):
    for number in range(256):
        write_picture(tmp_path / "train" / str(number) / "a.png", "red", (2, 2))
        if number == 254:
            classes = open_image_folder(tmp_path, ["train"]).classes
    assert len({label.color for label in classes}) == 255
    with pytest.raises(RsnasError, match="2 to 255 classes"):
        open_image_folder(tmp_path)


def test_images_of_mixed_sizes_and_formats_are_read_alike(tmp_path):
    red = painted([["red"]], 40)
    write_picture(tmp_path / "red/rgb.bmp", "red", (90, 10))
    write_picture(tmp_path / "red/palette.png", "red", (7, 7), "P")
    write_picture(tmp_path / "red/alpha.PNG", "red", (64, 64), "RGBA")
    write_raster(tmp_path / "red/uint16.tif", red.astype(np.uint16))
    names = ("nir", "blue", "green", "red")
    write_raster(tmp_path / "red/nested/four.tif", red[[0, 2, 1, 0]], names=names)
    write_picture(tmp_path / "grey/grey.jpg", "grey", (40, 40), "L")
    write_picture(tmp_path / "grey/alpha.png", "grey", (50, 50), "LA")
    dataset = open_image_folder(tmp_path, ["train"])
    assert (dataset.imagery.bands, dataset.imagery.values.bits) == (RGB, 8)
    assert (dataset.image_size, len(dataset.splits["train"])) == (40, 7)
    for image, index in dataset.splits["train"]:
        pixels, valid = dataset.read(image, 16)
        assert pixels.dtype == np.uint8 and valid.all()
        assert np.array_equal(pixels, painted([[dataset.classes[index].name]], 16)), image


@pytest.mark.parametrize(("dtype", "scale"), [(np.uint16, 12), (np.float32, 1 / 256)])
def test_a_dark_image_of_a_high_bit_depth_dataset_stays_dark(tmp_path, dtype, scale):
    for name in ("dark", "white"):
        pixels = (painted([[name]])[[0, 0, 1, 1, 2]].astype(float) * scale).astype(dtype)
        write_raster(tmp_path / name / "a.tif", pixels, transform=north_up(10))
    dataset = open_image_folder(tmp_path, ["train"])
    assert (dataset.imagery.bands, dataset.imagery.pixel_size) == ((None,) * 5, (10, 10))
    means = [dataset.read(image, 8).pixels.mean() for image, _ in dataset.splits["train"]]
    assert means == pytest.approx([20 * scale, 240 * scale])


def test_downsampling_averages_by_area_and_excludes_nodata(tmp_path):
    pixels = np.random.default_rng(0).integers(1, 256, (3, 32, 32), np.uint8)
    pixels[:, :9] = 0
    image = write_raster(tmp_path / "a/a.tif", pixels, crs=None, nodata=0)
    write_picture(tmp_path / "b/b.png", "red")
    dataset = open_image_folder(tmp_path, ["train"], resolution=3)
    patch = dataset.read(image, 8)
    assert dataset.imagery.pixel_size == (3, 3)
    assert not patch.valid[:2].any() and patch.valid[2:].all()
    means = np.ma.masked_equal(pixels, 0).reshape(3, 8, 4, 8, 4).mean((2, 4))
    assert np.abs(patch.pixels - means).max() <= 0.501


def test_eurosat_has_ten_classes_and_a_tenth_is_held_out(data):
    dataset = open_image_folder(data / "scenes/eurosat")
    assert [len(images) for images in dataset.splits.values()] == [9000, 1000]
    assert (len(dataset.classes), dataset.image_size) == (10, 64)
