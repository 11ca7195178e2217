import numpy as np
import pytest
from affine import Affine
from PIL import Image

from rsnas.datasets.image_folder import is_image_folder, open_image_folder
from rsnas.errors import RsnasError
from rsnas.imagery.chips import DecodedScene, open_image
from rsnas.imagery.open import open_scene
from tests.helpers.builders import RGB, north_up, write_raster
from tests.helpers.classifiers import painted, write_picture


def fill(folder, **counts):
    for name, count in counts.items():
        for number in range(count):
            write_picture(folder / name / f"{number}.png", name, (8, 8))


def test_a_tenth_of_each_class_is_held_out_wherever_the_dataset_lies(tmp_path):
    held = []
    for place in ("one", "two/train"):
        fill(tmp_path / place, red=30, blue=10, green=1)
        dataset = open_image_folder(tmp_path / place[:3])
        assert [label.name for label in dataset.classes] == ["blue", "green", "red"]
        assert sorted(index for _, index in dataset.splits["val"]) == [0, 2, 2, 2]
        assert len({*dataset.splits["train"], *dataset.splits["val"]}) == 41
        held.append([image.name for image, _ in dataset.splits["val"]])
    assert held[0] == held[1]


def test_the_test_split_is_read_only_when_asked_for(tmp_path):
    for split in ("train", "Validation", "test"):
        fill(tmp_path / split, red=2, blue=2)
    (tmp_path / "test/red/0.png").write_text("no image")
    assert {k: len(v) for k, v in open_image_folder(tmp_path).splits.items()} == {
        "train": 4,
        "val": 4,
    }
    with pytest.raises(RsnasError, match=r"0\.png"):
        open_image_folder(tmp_path, ["test"])
    fill(tmp_path / "Validation", green=1)
    with pytest.raises(RsnasError, match="green: this class has no images"):
        open_image_folder(tmp_path)


def test_other_folders_are_not_taken_for_classes(tmp_path):
    write_picture(tmp_path / "flat/a.png", "red")
    for part in ("images", "labels"):
        write_picture(tmp_path / "paired/train" / part / "a.png", "red")
    fill(tmp_path / "classes", red=1, blue=1)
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


def test_mixed_sizes_and_formats_read_alike(tmp_path):
    red = painted([["red"]], 40)
    write_picture(tmp_path / "red/rgb.bmp", "red", (90, 10))
    write_picture(tmp_path / "red/palette.png", "red", (7, 7), "P")
    write_picture(tmp_path / "red/alpha.PNG", "red", (64, 64), "RGBA")
    write_raster(tmp_path / "red/words.tif", red.astype(np.uint16))
    names = ("nir", "blue", "green", "red")
    write_raster(tmp_path / "red/deep/four.tif", red[[0, 2, 1, 0]], names=names)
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
def test_a_dark_image_of_a_deep_dataset_stays_dark(tmp_path, dtype, scale):
    for name in ("dark", "white"):
        pixels = (painted([[name]])[[0, 0, 1, 1, 2]].astype(float) * scale).astype(dtype)
        write_raster(tmp_path / name / "a.tif", pixels, transform=north_up(10))
    dataset = open_image_folder(tmp_path, ["train"], resolution=3)
    assert (dataset.imagery.bands, dataset.imagery.pixel_size) == ((None,) * 5, (10, 10))
    means = [dataset.read(image, 8).pixels.mean() for image, _ in dataset.splits["train"]]
    assert means == pytest.approx([20 * scale, 240 * scale])


def test_reducing_averages_areas_and_keeps_nodata_out(tmp_path):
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


def test_the_fast_path_reads_what_the_general_one_does(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 24, 40), np.uint8)
    pixels[:, :16, :16] = 0
    image = Image.fromarray(pixels.transpose(1, 2, 0))
    for name, mode in [
        ("rgb.jpg", "RGB"),
        ("grey.jpg", "L"),
        ("ink.jpg", "CMYK"),
        ("rgb.png", "RGB"),
    ]:
        image.convert(mode).save(tmp_path / name)
    for mode in ("1", "L", "P", "RGBA"):
        image.convert(mode).save(tmp_path / f"{mode}.png")
    image.save(tmp_path / "clear.png", transparency=(0, 0, 0))
    image.save(tmp_path / "misnamed.jpg", "png")
    image.save(tmp_path / "World.jpg")
    (tmp_path / "world.JGW").write_text("2\n0\n0\n-2\n101\n199\n")
    write_raster(tmp_path / "tagged.jpg", pixels, nodata=0)
    write_raster(tmp_path / "words.png", pixels.astype(np.uint16) * 9, crs=None)
    write_raster(tmp_path / "masked.jpg", pixels, crs=None, mask=pixels[0] > 0)
    fast = set()
    for path in [*tmp_path.glob("*.jpg"), *tmp_path.glob("*.png")]:
        with open_image(path) as one, open_scene(path) as other:
            assert (one.grid, one.bands, one.dtype) == (other.grid, other.bands, other.dtype)
            patches = (scene.read(scene.grid.window) for scene in (one, other))
            assert all(map(np.array_equal, *patches)), path
            fast |= {path.name} if isinstance(one, DecodedScene) else set()
    assert fast == {"rgb.jpg", "grey.jpg", "ink.jpg", "rgb.png"}
    with open_image(tmp_path / "World.jpg") as scene:
        assert scene.grid.transform == Affine(2, 0, 100, 0, -2, 200)


def test_eurosat(data):
    dataset = open_image_folder(data / "scenes/eurosat")
    assert [len(images) for images in dataset.splits.values()] == [9000, 1000]
    assert (len(dataset.classes), dataset.image_size) == (10, 64)
