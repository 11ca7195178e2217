"""What calibration needs from an image's XML, and where the sun stood.

Turn counts into top-of-atmosphere reflectance.
"""

import math
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from pyproj import Transformer

from rsnas.errors import MAX_GAOFEN_XML_BYTES, RsnasError, first_line, require_size
from rsnas.imagery.grid import Window
from rsnas.imagery.ortho.sensors import DEGREES
from rsnas.imagery.scene import Patch, Scene, SceneView

# Imaging times are Beijing time, wherever the scene is.
_BEIJING = timezone(timedelta(hours=8))
_J2000 = datetime(2000, 1, 1, 12, tzinfo=UTC)


@dataclass(frozen=True)
class Metadata:
    satellite: str  # GF2
    sensor: str  # PMS1
    time: datetime
    solar_zenith: float | None  # degrees, as stated
    gains: tuple[float, ...]  # empty in products before about 2024


def read_metadata(path: Path) -> Metadata:
    if not path.is_file():
        raise RsnasError(
            f"{path}: is missing, and reflectance needs it; restore it, or drop --reflectance"
        )
    require_size(path, MAX_GAOFEN_XML_BYTES, "get it again, or drop --reflectance")
    try:
        # Only ASCII fields are used, whatever the declared encoding.
        text = path.read_bytes().decode("ascii", "ignore")
        fields = {field.tag: (field.text or "").strip() for field in ElementTree.fromstring(text)}
        time = datetime.fromisoformat(fields["CenterTime"])
        zenith = fields.get("SolarZenith")
        return Metadata(
            satellite=fields["SatelliteID"].upper(),
            sensor=fields["SensorID"].upper(),
            time=time.replace(tzinfo=time.tzinfo or _BEIJING).astimezone(UTC),
            solar_zenith=float(zenith) if zenith else None,
            gains=tuple(map(float, fields.get("AbsCeof", "").replace(",", " ").split())),
        )
    except (ElementTree.ParseError, KeyError, ValueError) as error:
        cause = f"no {error.args[0]}" if isinstance(error, KeyError) else first_line(error)
        raise RsnasError(
            f"{path}: is not usable Gaofen metadata ({cause}); get it again, or drop --reflectance"
        ) from error


def sun_at(time: datetime, longitude: float, latitude: float) -> tuple[float, float]:
    """The sun's zenith angle in degrees, and its distance in astronomical units.

    These are the usual low-precision series, good to about 0.01 degrees until 2050.
    """
    days = (time - _J2000) / timedelta(days=1)
    anomaly = math.radians(357.529 + 0.98560028 * days)
    ecliptic = math.radians(
        280.459 + 0.98564736 * days + 1.915 * math.sin(anomaly) + 0.020 * math.sin(2 * anomaly)
    )
    tilt = math.radians(23.439 - 3.6e-7 * days)
    declination = math.asin(math.sin(tilt) * math.sin(ecliptic))
    ascension = math.atan2(math.cos(tilt) * math.sin(ecliptic), math.cos(ecliptic))
    hour_angle = math.radians(280.46061837 + 360.98564736629 * days + longitude) - ascension
    north = math.radians(latitude)
    overhead = math.sin(north) * math.sin(declination)
    overhead += math.cos(north) * math.cos(declination) * math.cos(hour_angle)
    distance = 1.00014 - 0.01671 * math.cos(anomaly) - 0.00014 * math.cos(2 * anomaly)
    return math.degrees(math.acos(overhead)), distance


# The order of every row below. The figures are those of public processing tools; they
# have not been checked against CRESDA's own tables. NaN is a gain that none of them knows.
_BANDS = ("pan", "blue", "green", "red", "nir")

# W / (m2 sr um) per count
_GAINS = {
    ("GF2", "PMS1"): {
        2014: (0.1630, 0.1585, 0.1883, 0.1740, 0.1897),
        2015: (0.1538, 0.1457, 0.1604, 0.1550, 0.1731),
        2016: (0.1501, 0.1322, 0.1550, 0.1477, 0.1613),
        2017: (0.1503, 0.1193, 0.1530, 0.1424, 0.1569),
        2018: (0.1725, 0.1356, 0.1736, 0.1644, 0.1788),
        2019: (0.1855, 0.1453, 0.1826, 0.1727, 0.1908),
        2020: (0.1817, 0.1378, 0.1778, 0.1700, 0.1858),
        2021: (0.1884, 0.1374, 0.1784, 0.1723, 0.1894),
        2022: (0.1884, 0.1374, 0.1784, 0.1723, 0.1894),
    },
    ("GF2", "PMS2"): {
        2014: (0.1823, 0.1748, 0.1817, 0.1741, 0.1975),
        2015: (math.nan, 0.1761, 0.1843, 0.1677, 0.1830),
        2016: (0.1863, 0.1762, 0.1856, 0.1754, 0.1980),
        2017: (0.1679, 0.1434, 0.1595, 0.1511, 0.1685),
        2018: (0.2136, 0.1859, 0.2072, 0.1934, 0.2180),
        2019: (0.1980, 0.1750, 0.1902, 0.1770, 0.1968),
        2020: (0.2025, 0.1752, 0.1919, 0.1804, 0.1968),
        2021: (0.1959, 0.1641, 0.1830, 0.1705, 0.1878),
        2022: (0.1923, 0.1743, 0.1784, 0.1668, 0.1912),
    },
}
# W / (m2 sr um); zero in all other years
_OFFSETS = {
    ("GF2", "PMS1", 2014): (-0.6077, -0.8765, -0.9742, -0.7652, -0.7233),
    ("GF2", "PMS2", 2014): (0.1654, -0.5930, -0.2717, -0.2879, -0.2773),
}
# W / (m2 um)
_SOLAR_IRRADIANCE = {
    ("GF1", "PMS1"): (1371.53, 1944.98, 1854.42, 1542.63, 1080.81),
    ("GF1", "PMS2"): (1376.10, 1945.34, 1854.15, 1543.62, 1081.93),
    ("GF2", "PMS1"): (1364.26, 1941.76, 1853.73, 1541.79, 1086.47),
    ("GF2", "PMS2"): (1362.16, 1941.22, 1853.61, 1541.70, 1086.53),
}
_SAME_ANGLE = 1.0  # degrees


class Reflectance(SceneView):
    """A package's counts as float32 reflectance, nominally 0 to 1."""

    def __init__(self, source: Scene, xml: Path, gains: tuple[float, ...] | None) -> None:
        super().__init__(source)
        self.dtype = np.dtype(np.float32)
        metadata = read_metadata(xml)
        camera = metadata.satellite, metadata.sensor
        if camera not in _SOLAR_IRRADIANCE:
            raise RsnasError(
                f"{xml}: the solar irradiance of {' '.join(camera)} is not known; "
                "drop --reflectance to keep the counts"
            )
        columns = [_BANDS.index(str(band)) for band in source.bands]
        gain, offset, origin = self._choose_gains(xml, metadata, columns, gains)
        zenith, distance = self._find_sun(xml, metadata)
        irradiance = np.take(_SOLAR_IRRADIANCE[camera], columns) * math.cos(math.radians(zenith))
        per_radiance = math.pi * distance**2 / irradiance
        self._scale = (gain * per_radiance).astype(np.float32)[:, None, None]
        self._offset = (offset * per_radiance).astype(np.float32)[:, None, None]
        self.notes.facts["reflectance"] = {
            "gains": gain.tolist(),
            "offsets": offset.tolist(),
            "gains_source": origin,
            "solar_zenith": round(zenith, 3),
            "sun_distance_au": round(distance, 5),
        }

    def read(self, window: Window) -> Patch:
        counts, valid = self.source.read(window)
        return Patch((counts * self._scale + self._offset).astype(self.dtype, copy=False), valid)

    def _choose_gains(
        self, xml: Path, metadata: Metadata, columns: list[int], given: tuple[float, ...] | None
    ) -> tuple[Any, Any, str]:
        remedy = f"pass --gains with one for each of {', '.join(map(str, self.bands))}"
        zeros = np.zeros(len(columns))
        for gains, origin in ((given, "--gains"), (metadata.gains, "AbsCeof in the XML")):
            if gains:
                if len(gains) != len(columns) or not all(0 < gain < math.inf for gain in gains):
                    raise RsnasError(f"{xml}: {origin} gives {list(gains)}; {remedy}")
                return np.array(gains), zeros, origin

        camera, year = (metadata.satellite, metadata.sensor), metadata.time.year
        table = _GAINS.get(camera, {})
        nearest = min(table, key=lambda known: abs(known - year), default=year)
        gain = np.take(table.get(nearest, [math.nan] * len(_BANDS)), columns)
        if np.isnan(gain).any():
            raise RsnasError(f"{xml}: no gain is known for {' '.join(camera)} in {year}; {remedy}")
        if nearest != year:
            self.notes.fall_back(f"no gains are known for {year}: used those of {nearest}")
        offset = np.take(_OFFSETS.get((*camera, nearest), [0.0] * len(_BANDS)), columns)
        return gain, offset, f"table for {nearest}"

    def _find_sun(self, xml: Path, metadata: Metadata) -> tuple[float, float]:
        center = self.grid.transform @ (self.grid.width / 2, self.grid.height / 2)
        place = Transformer.from_crs(self.grid.crs, DEGREES, always_xy=True).transform(*center)
        computed, distance = sun_at(metadata.time, *place)
        zenith = metadata.solar_zenith
        # Some readers take this field for an elevation, and early products may hold one.
        if zenith is None or abs(90 - zenith - computed) < min(_SAME_ANGLE, abs(zenith - computed)):
            zenith = computed
        if not 0 <= zenith < 90:
            raise RsnasError(f"{xml}: the sun is not above the horizon; drop --reflectance")
        return zenith, distance
