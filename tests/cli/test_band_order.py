"""Four bands with GDAL's default tags, or with none: their order comes from their pixels."""

from pathlib import Path

import numpy as np
import pytest
import rasterio
from PIL import Image

from rsnas.datasets.image_folder import open_image_folder
from rsnas.errors import RsnasError
from tests.helpers.builders import north_up, read_band, write_raster

ORDERS = ["red,green,blue,nir", "blue,green,red,nir", "nir,red,green,blue"]


@pytest.fixture(scope="module")
def bands(data):
    """Real colours, and a near infrared band that is bright where they are green."""
    with rasterio.open(data / "buildings/banepa/train.tif") as source:
        visible = source.read([1, 2, 3], window=((1000, 2024), (500, 1524)))[:, ::2, ::2]
    red, green, blue = visible.astype(float)
    nir = 40 + 0.3 * (red + green) + 4 * (green - np.maximum(red, blue)).clip(0)
    pixels = [*visible, nir.clip(0, 255).astype(np.uint8)]
    return dict(zip(ORDERS[0].split(","), pixels, strict=True))


def stack(bands, order):
    return np.stack([bands[name] for name in order.split(",")])


@pytest.mark.parametrize("order", ORDERS)
def test_default_tags_give_way_to_the_pixels(rsnas, stub, bands, order):
    scene = write_raster(Path("a.tif"), stack(bands, order))
    record = rsnas("segment", scene, "-m", stub, "--no-polygons", "-o", "out").record
    assert (read_band(record["mask"]) == (bands["red"] > 120))[bands["red"] != 120].all()
    assert "warning" not in record
    assert rsnas("info", scene).record["bands"] == order.split(",")
    assert rsnas("tile", scene, "-o", "tiles").code == 0
    with rasterio.open(next(Path("tiles").rglob("*.tif"))) as tile:
        assert ",".join(tile.descriptions) == order


@pytest.mark.parametrize("order", ORDERS)
def test_cloud_does_not_change_the_order(rsnas, bands, order):
    cloud = np.random.default_rng(0).integers(240, 256, (4, 512, 512), np.uint8)
    pixels = np.concatenate([stack(bands, order), cloud], axis=1)
    assert rsnas("info", write_raster(Path("a.tif"), pixels)).record["bands"] == order.split(",")


def test_bands_that_were_each_stretched_still_show_nir_but_not_red(rsnas, bands):
    for name, order in (("a.tif", ORDERS[2]), ("b.tif", ORDERS[1])):
        pixels = stack(bands, order)
        low, high = np.percentile(pixels, (2, 98), axis=(1, 2), keepdims=True)
        stretched = (255 * (pixels - low) / (high - low)).clip(0, 255)
        write_raster(Path(name), stretched.astype(np.uint8))
    found = [record["bands"] for record in rsnas("info", "a.tif", "b.tif").records]
    assert found == [ORDERS[2].split(","), [None] * 4]


def test_a_plain_dataset_gets_one_order_from_all_its_images(rsnas, stub, bands):
    mask = (bands["red"] > 120).astype(np.uint8)
    # The last image is so small that its own pixels show no order.
    parts = {"a": np.s_[:250, :], "b": np.s_[250:500, :], "c": np.s_[500:508, :8]}
    for folder, order in (("set", ORDERS[1]), ("rgb", "red,green,blue")):
        for name, part in parts.items():
            write_raster(Path(f"{folder}/images/{name}.tif"), stack(bands, order)[:, *part], None)
            write_raster(Path(f"{folder}/labels/{name}.tif"), mask[part], None)
    assert rsnas("info", "set").record["imagery"]["bands"] == ORDERS[1].split(",")
    expected = rsnas("evaluate", stub, "--truth", "rgb").record
    assert rsnas("evaluate", stub, "--truth", "set").record == expected


@pytest.mark.parametrize("order", ORDERS[:2])
def test_bluish_sand_is_refused_unless_it_is_named_as_a_sheet_of_naip(rsnas, stub, data, order):
    (image, *_) = sorted((data / "buildings/desert/images").iterdir())[60:]
    red, green, blue = np.moveaxis(np.asarray(Image.open(image)), -1, 0)
    sand = {"red": red, "green": green, "blue": blue, "nir": red // 2 + green // 3}
    scene = write_raster(Path("a.tif"), stack(sand, order), transform=north_up(1))
    assert "--bands" in rsnas("segment", scene, "-m", stub, "-o", "out").error
    sheet = scene.rename("m_3511423_sw_11_060_20220614.tif")
    assert rsnas("info", sheet).record["bands"] == ORDERS[0].split(",")


@pytest.mark.parametrize(
    ("descriptions", "names"),
    [
        (("Band 1 (Blue)", "green_560nm", "RED band"), "blue,green,red"),
        (("Red Edge", "Near-IR1", "Near Infra-Red 2", "Coastal Blue"), "rededge,nir,nir,coastal"),
        (("B2", "B3", "B4"), "blue,green,red"),
        (("B08", "B04", "B03", "B02"), "nir,red,green,blue"),
        (("B1", "B2", "B3", "B4"), "-,-,-,-"),
        (("red_river.tif",) * 3, "red,green,blue"),
    ],
)
def test_descriptions_name_the_bands_as_other_tools_write_them(rsnas, descriptions, names):
    pixels = np.full((len(descriptions), 8, 8), 500, np.uint16)
    found = rsnas("info", write_raster(Path("a.tif"), pixels, names=descriptions)).record["bands"]
    assert ",".join(name or "-" for name in found) == names


def test_four_bands_that_are_tagged_as_cmyk_are_not_converted_but_inks_are(rsnas, stub, bands):
    pixels = np.dstack(stack(bands, ORDERS[2]))
    Image.frombytes("CMYK", (512, 512), pixels.tobytes()).save("bands.tif")
    Image.fromarray(pixels[..., 1:]).convert("CMYK").save("inks.tif")
    command = ("-m", stub, "--no-polygons", "-o", "out")
    assert "--bands 2,3,4 " in rsnas("segment", "bands.tif", *command).error
    for arguments in (["bands.tif", "--bands", "2,3,4"], ["inks.tif"]):
        mask = read_band(rsnas("segment", *arguments, *command).record["mask"])
        assert (mask == (bands["red"] > 120))[bands["red"] != 120].all()


@pytest.mark.parametrize(("dtype", "bits"), [("uint8", 8), ("uint16", 11)])
def test_a_tiff_whose_zero_is_white_is_read_as_it_is_shown(rsnas, dtype, bits):
    shown = np.arange(20, 84, dtype=dtype).reshape(8, 8)
    scene = write_raster(Path("a.tif"), 2**bits - 1 - shown, photometric="miniswhite", nbits=bits)
    assert (read_band(rsnas("tile", scene, "--whole", "-o", "out").record["output"]) == shown).all()


def test_declared_names_are_trusted(rsnas, bands):
    scene = write_raster(Path("a.tif"), stack(bands, ORDERS[1]))
    command = ("tile", scene, "--bands", "red,green,blue,-", "--rgb8", "--whole", "-o", "out")
    assert rsnas(*command).record["bands_used"] == [1, 2, 3]


@pytest.mark.parametrize(("order", "numbers"), [(ORDERS[0], "1,2,3"), (ORDERS[1], "3,2,1")])
def test_the_hint_for_untagged_bands_fits_their_pixels(rsnas, stub, bands, order, numbers):
    scene = write_raster(Path("a.tif"), stack(bands, order) * np.uint16(4))
    assert f"--bands {numbers} " in rsnas("segment", scene, "-m", stub, "-o", "out").error


def test_pixels_that_show_no_order_are_refused_and_get_no_names(rsnas, stub):
    noise = np.random.default_rng(0).integers(0, 256, (4, 64, 64), np.uint8)
    command = ("segment", write_raster(Path("a.tif"), noise), "-m", stub, "-o", "out")
    assert "--bands red,green,blue,nir" in rsnas(*command).error
    assert rsnas(*command, "--bands", "nir,red,green,blue").record["bands_used"] == [2, 3, 4]
    with rasterio.open(rsnas("tile", "a.tif", "--whole", "-o", "whole").record["output"]) as whole:
        assert whole.descriptions == (None,) * 4


def test_a_classifier_names_the_bands_of_its_folders_and_reads_them_alike(bands):
    pixels = stack(bands, ORDERS[1])
    # The last image is so small that its own pixels show no order.
    parts = {"a/1": np.s_[:250, :], "b/1": np.s_[250:500, :], "b/2": np.s_[500:508, :8]}
    for name, part in parts.items():
        write_raster(Path(f"set/train/{name}.tif"), pixels[:, *part], None)
    folder = open_image_folder(Path("set"), ["train"])
    assert folder.imagery.bands == ("blue", "green", "red", None)
    assert (folder.read(Path("set/train/b/2.tif"), 8).pixels == pixels[:, *parts["b/2"]]).all()
    named = write_raster(Path("a.tif"), stack(bands, ORDERS[0]), names=ORDERS[0].split(","))
    with pytest.raises(RsnasError, match="--bands"):
        folder.read(named, 8)
