"""A GF-1B package whose two pairs of cameras see adjacent ground."""

from pathlib import Path

import numpy as np
import pytest

from rsnas.imagery.open import open_scene
from tests.helpers import gaofen_standins as standins

NAME = "GF1B_PMS_E120.0_N39.9_20200510_L1A0000000001"
# The border of UTM zones 50 and 51 runs between the two.
LONGITUDES = {1: 119.9985, 2: 120.0015}
HEIGHT = 50


@pytest.fixture(scope="module")
def delivery(tmp_path_factory):
    """The package's folder, and the longitudes and latitudes of each pair's markers."""
    folder = tmp_path_factory.mktemp("delivery") / NAME
    markers = {}
    for number, lon in LONGITUDES.items():
        cameras = standins.Cameras.synthetic(384, lon=lon)
        markers[number] = standins.marker_package(folder, cameras, standins.flat(HEIGHT), count=2)
        for file in list(folder.glob(f"{standins.NAME}-*")):
            camera = "MUX" if "-MSS" in file.name else "PAN"
            file.rename(folder / f"{NAME}-{camera}{number}{file.suffix}")
    return folder, markers


def worst_error(record, markers):
    with open_scene(Path(record["output"])) as scene:
        return standins.marker_errors(scene, *markers).max()


@pytest.mark.parametrize("options", [[], ["--crs", "EPSG:4326"]])
def test_an_archive_gives_the_ground_of_both(rsnas, delivery, options):
    folder, markers = delivery
    archive = standins.pack(folder, Path(f"{NAME}.tar.gz"))
    record = rsnas("tile", archive, "--height", HEIGHT, *options, "--whole", "-o", "out").record
    assert (record["package"], record["sheets"]) == (NAME, 2)
    assert worst_error(record, np.hstack(list(markers.values()))) < 0.5
    assert not list(Path().rglob(".rsnas-*"))


@pytest.mark.parametrize(("member", "number"), [("MUX1.xml", 1), ("PAN2.rpb", 2)])
def test_a_sidecar_gives_its_own_pair(rsnas, delivery, member, number):
    folder, markers = delivery
    command = ("tile", folder / f"{NAME}-{member}", "--height", HEIGHT, "--whole", "-o", "out")
    record = rsnas(*command).record
    assert record["pansharpened"] and "sheets" not in record
    assert worst_error(record, markers[number]) < 0.5


def test_a_folder_gives_the_ground_of_both(rsnas, delivery):
    assert rsnas("info", delivery[0].parent, "--height", HEIGHT).record["sheets"] == 2
