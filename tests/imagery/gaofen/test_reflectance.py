"""Reflectance is pi * gain * DN * d^2 / (irradiance * cos(zenith)), from known gains only."""

import math
import re

import numpy as np
import pytest

from rsnas.config.groups import OrthoOptions
from rsnas.errors import RsnasError
from rsnas.imagery.gaofen.calibration import read_metadata, sun_at
from rsnas.imagery.open import open_scene
from tests.helpers.gaofen_standins import NAME, xml_text

IRRADIANCE = np.array([1941.76, 1853.73, 1541.79, 1086.47])
SUN_DISTANCE = 1.0099  # on 10 May


def calibrate(package, xml, named="", gains=None):
    """Return the digital numbers, the radiance that the reflectance implies, and the notes."""
    for file in package.glob("*.xml"):
        file.write_text(xml)
    options = OrthoOptions(reflectance=True, gains=gains)
    with open_scene(package / named) as plain, open_scene(package / named, options) as scene:
        digital_numbers, valid = plain.read(plain.grid.window)
        reflectance = scene.read(scene.grid.window).pixels
    assert reflectance.dtype == scene.dtype == np.float32
    sunlight = IRRADIANCE[:, None] * math.cos(math.radians(24.9)) / SUN_DISTANCE**2 / math.pi
    return digital_numbers[:, valid], reflectance[:, valid] * sunlight, scene.notes.facts


@pytest.mark.parametrize(
    ("fields", "given", "gains", "source"),
    [
        ({}, None, (0.1378, 0.1778, 0.1700, 0.1858), "table for 2020"),
        ({"AbsCeof": "0.1,0.2,0.3,0.4"}, None, (0.1, 0.2, 0.3, 0.4), "AbsCeof in the XML"),
        ({"AbsCeof": "0.1,0.2,0.3,0.4"}, (4, 3, 2, 1), (4, 3, 2, 1), "--gains"),
    ],
)
def test_gains_come_from_the_option_then_the_xml_then_the_table(
    package, fields, given, gains, source
):
    digital_numbers, radiance, notes = calibrate(package, xml_text(**fields), gains=given)
    np.testing.assert_allclose(radiance, digital_numbers * np.array(gains)[:, None], rtol=5e-4)
    assert notes["reflectance"]["gains_source"] == source
    assert "fallbacks" not in notes


def test_the_calibration_offsets_of_2014_are_applied(package):
    digital_numbers, radiance, _ = calibrate(package, xml_text(CenterTime="2014-05-10 11:20:00"))
    np.testing.assert_allclose(radiance[0], 0.1585 * digital_numbers[0] - 0.8765, rtol=1e-3)


def test_the_gains_of_2022_hold_in_2024(package):
    notes = calibrate(package, xml_text(CenterTime="2024-05-10 11:20:00"))[2]
    assert notes["reflectance"]["gains_source"] == "table for 2022"


@pytest.mark.parametrize("stated", ["", "65.1"])
def test_a_missing_solar_zenith_or_an_elevation_is_replaced(package, stated):
    notes = calibrate(package, xml_text(SolarZenith=stated))[2]
    assert notes["reflectance"]["solar_zenith"] == pytest.approx(24.9, abs=0.3)


@pytest.mark.parametrize(
    ("xml", "named", "gains", "message"),
    [
        (xml_text(SensorID="PMS2", CenterTime="2015-05-10 11:20:00"), "PAN", None, "no gain is"),
        (xml_text(SatelliteID="GF1"), "MSS", None, "no gain is known for GF1 PMS1 in 2020"),
        (xml_text(CenterTime="2026-05-10 11:20:00"), "MSS", None, "in 2026; pass --gains"),
        (xml_text(SatelliteID="GF6"), "MSS", None, "solar irradiance of GF6"),
        (xml_text(), "MSS", (0.1,), "one for each of blue, green, red, nir"),
        (xml_text(AbsCeof="0,0,0,0"), "MSS", None, "AbsCeof in the XML gives"),
        (xml_text(CenterTime="noon"), "MSS", None, "not usable Gaofen metadata"),
        (xml_text(SolarZenith="95"), "MSS", None, "not above the horizon"),
        ("<ProductMetaData>", "MSS", None, "is damaged"),
    ],
    ids=range(9),
)
def test_reflectance_is_refused_when_the_calibration_is_unknown(
    package, xml, named, gains, message
):
    with pytest.raises(RsnasError, match=rf"{named}1\.xml: .*{message}"):
        calibrate(package, xml, f"{NAME}-{named}1.tiff", gains)


def test_only_reflectance_needs_the_xml(package):
    (package / f"{NAME}-MSS1.xml").unlink()
    open_scene(package).close()
    with pytest.raises(RsnasError, match=r"MSS1\.xml: is missing"):
        open_scene(package, OrthoOptions(reflectance=True))


def test_the_computed_solar_zenith_matches_real_metadata(data):
    files = list((data / "gf2").glob("*/*-MSS?.xml"))
    assert len(files) == 3
    for file in files:
        lon, lat = (
            np.mean(
                [float(n) for n in re.findall(rf"(?:Left|Right){axis}>([-\d.]+)", file.read_text())]
            )
            for axis in ("Longitude", "Latitude")
        )
        metadata = read_metadata(file)
        assert sun_at(metadata.time, lon, lat)[0] == pytest.approx(metadata.solar_zenith, abs=0.05)
