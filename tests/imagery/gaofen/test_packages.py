"""Packages are found among other files, and a broken one is refused by the member's name."""

import shutil

import numpy as np
import pytest
import rasterio

from rsnas.errors import RsnasError
from rsnas.imagery.open import is_scene, open_scene, scenes_in
from tests.helpers import gaofen_standins as standins
from tests.helpers.gaofen_standins import NAME

OTHER = NAME.replace("0001", "0002")


def refusal(path):
    """Return the one-line error that opening `path` raises."""
    with pytest.raises(RsnasError) as caught:
        open_scene(path)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def write_plain(path, dtype="uint8"):
    path.parent.mkdir(exist_ok=True)
    with rasterio.open(path, "w", "GTiff", width=8, height=8, count=3, dtype=dtype) as raster:
        raster.write(np.ones((3, 8, 8), dtype))
    return path


@pytest.mark.parametrize("member", ["MSS1.rpb", "PAN1.rpb", "MSS1.tiff", "PAN1.tiff"])
def test_a_missing_package_member_is_named(package, member):
    (package / f"{NAME}-{member}").unlink()
    assert refusal(package).startswith(f"{package / NAME}-{member}: is missing")


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[: len(text) // 2],
        lambda text: text.replace("lineScale = ", "lineScale = 0;\nwas = "),
        lambda text: text.replace("latOffset = ", "latOffset = north"),
        lambda text: text.replace("latOffset = +3", "latOffset = +33"),
    ],
)
@pytest.mark.parametrize("named", ["", f"{NAME}-PAN1.tiff"])
def test_a_damaged_rpb_is_named(package, damage, named):
    rpb = package / f"{NAME}-PAN1.rpb"
    rpb.write_text(damage(rpb.read_text()))
    assert refusal(package / named).startswith(f"{rpb}: the RPCs")


def test_an_rpb_from_another_scene_is_refused(package):
    standins.write_rpb(package / f"{NAME}-MSS1.rpb", standins.Cameras.synthetic(lon=116.45).mss)
    assert "does not overlap" in refusal(package)


def test_a_truncated_tiff_is_named(package):
    tiff = package / f"{NAME}-PAN1.tiff"
    tiff.write_bytes(tiff.read_bytes()[:100_000])
    assert refusal(package).startswith(f"{tiff}: cannot be read")


def test_a_lone_xml_names_the_missing_image(package, tmp_path):
    xml = shutil.copy(package / f"{NAME}-MSS1.xml", tmp_path)
    assert refusal(tmp_path / xml).startswith(f"{tmp_path / NAME}-MSS1.tiff: is missing")


def test_a_lone_raw_tiff_names_its_missing_rpb(package, tmp_path):
    tiff = shutil.copy(package / f"{NAME}-MSS1.tiff", tmp_path)
    assert refusal(tmp_path / tiff).startswith(f"{tmp_path / NAME}-MSS1.rpb: is missing")


def test_real_metadata_without_tiffs_is_listed_and_then_refused(data):
    found = scenes_in(data / "gf2")
    assert found == sorted((data / "gf2").glob("GF*"))
    assert all(".tiff: is missing" in refusal(folder) for folder in found)


def test_a_package_opens_with_other_suffixes_and_extra_sidecars(package, monkeypatch):
    monkeypatch.setenv("GDAL_DISABLE_READDIR_ON_OPEN", "EMPTY_DIR")
    for file in list(package.iterdir()):
        suffix = {".tiff": ".tif", ".rpb": ".RPB"}.get(file.suffix, file.suffix)
        file.rename(file.with_suffix(suffix))
    for extra in (f"{NAME}.xml", "order.xml", f"{NAME}-MSS1.rpb.aux.xml", f"{NAME}-MSS1.rpb.gcp"):
        (package / extra).write_text("<other/>")
    for path in (package, package / f"{NAME}.xml"):
        with open_scene(path) as scene:
            assert scene.notes.facts["pansharpened"]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("GF2_PMS1__L1A0000564539-MSS1.tif", "uint16"), (f"{NAME}-MSS1.tif", "uint8")],
)
def test_a_dataset_image_with_a_package_name_is_an_ordinary_raster(tmp_path, name, dtype):
    path = write_plain(tmp_path / name, dtype)
    assert scenes_in(tmp_path) == [path]
    with open_scene(path) as scene:
        assert (scene.grid.crs, scene.notes.facts) == (None, {})


def test_a_package_folder_is_one_scene_whatever_else_it_holds(package):
    write_plain(package / "dem.tif")
    write_plain(package / "tiles" / "tile.tif")
    assert is_scene(package)
    assert scenes_in(package) == scenes_in(package.parent) == [package]


def test_packages_that_share_a_folder_are_named_by_their_xml(package, tmp_path):
    folder = package.rename(tmp_path / "downloads")
    assert scenes_in(folder) == [folder]
    for file in list(folder.iterdir()):
        shutil.copy(file, folder / file.name.replace(NAME, OTHER))
    town = write_plain(folder / "town.tif")
    write_plain(folder / ".hidden.tif")
    found = scenes_in(folder)
    assert found == [folder / f"{NAME}-MSS1.xml", folder / f"{OTHER}-MSS1.xml", town]
    with open_scene(found[1]) as scene:
        assert (scene.notes.facts["package"], scene.notes.facts["pansharpened"]) == (OTHER, True)
    assert "holds 2 packages" in refusal(folder)


def test_archives_are_listed_unless_already_unpacked(package):
    for name in (NAME, OTHER, "backup"):
        (package.parent / f"{name}.tar.gz").touch()
    assert scenes_in(package.parent) == [package, package.parent / f"{OTHER}.tar.gz"]
