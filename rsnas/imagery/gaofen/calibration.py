"""Radiometric calibration: digital numbers (DN) to top-of-atmosphere reflectance.

    reflectance = pi * (gain * DN + offset) * sun_distance**2 / (irradiance * cos(solar_zenith))

The figures in the tables are those of public processing tools. They have not been checked against
CRESDA's own tables.
"""

import logging
import math
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray
from pyproj import Transformer

from rsnas.errors import MAX_GAOFEN_XML_BYTES, RsnasError, first_line, require_size
from rsnas.imagery.grid import Window
from rsnas.imagery.ortho.sensors import WGS84
from rsnas.imagery.scene import Patch, Scene, SceneView

# The order of the figures in every row of the tables.
_BANDS = ("pan", "blue", "green", "red", "nir")

# In W / (m2 sr um) per DN. NaN is a gain that none of the tools has.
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
# Products up to this year still state the table's last gains. Before that they changed by up to 30%
# from one year to the next.
_LAST_YEAR_OF_GAINS = 2025
# In W / (m2 sr um). The offsets of all other years are zero.
_OFFSETS = {
    ("GF2", "PMS1", 2014): (-0.6077, -0.8765, -0.9742, -0.7652, -0.7233),
    ("GF2", "PMS2", 2014): (0.1654, -0.5930, -0.2717, -0.2879, -0.2773),
}
# In W / (m2 um).
_SOLAR_IRRADIANCE = {
    ("GF1", "PMS1"): (1371.53, 1944.98, 1854.42, 1542.63, 1080.81),
    ("GF1", "PMS2"): (1376.10, 1945.34, 1854.15, 1543.62, 1081.93),
    ("GF2", "PMS1"): (1364.26, 1941.76, 1853.73, 1541.79, 1086.47),
    ("GF2", "PMS2"): (1362.16, 1941.22, 1853.61, 1541.70, 1086.53),
}

# Imaging times are Beijing time, wherever the scene is.
_BEIJING = timezone(timedelta(hours=8))
_J2000 = datetime(2000, 1, 1, 12, tzinfo=UTC)
# A stated zenith angle within this many degrees of the computed elevation may be an elevation.
_ANGLE_TOLERANCE = 1.0

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Metadata:
    """What calibration needs from the XML file of an image.

    Attributes:
        satellite: Such as "GF2".
        sensor: Such as "PMS1".
        time: When the centre of the image was taken, in UTC.
        solar_zenith: In degrees, as stated; None if it is not.
        gains: The gain of each band. Products from before about 2024 state none.
    """

    satellite: str
    sensor: str
    time: datetime
    solar_zenith: float | None
    gains: tuple[float, ...]

    @property
    def instrument(self) -> tuple[str, str]:
        """The satellite and the sensor, which is the key of the calibration tables."""
        return self.satellite, self.sensor


class _Coefficients(NamedTuple):
    """The gain and offset of each band of a scene, and where they came from."""

    gains: NDArray[np.float64]
    offsets: NDArray[np.float64]
    origin: str


class ReflectanceView(SceneView):
    """A package's digital numbers as float32 reflectance, nominally from 0 to 1.

    Args:
        source: The orthorectified digital numbers.
        xml: The metadata of the image that its bands come from.
        gains: The user's gain for each band. They outrank the XML's, which outrank the table's.
    """

    def __init__(self, source: Scene, xml: Path, gains: tuple[float, ...] | None) -> None:
        super().__init__(source)
        self.dtype = np.dtype(np.float32)
        self._xml = xml
        self._table_columns = [_BANDS.index(str(band)) for band in source.bands]
        metadata = read_metadata(xml)
        if metadata.instrument not in _SOLAR_IRRADIANCE:
            raise RsnasError(
                f"{xml}: the solar irradiance of {' '.join(metadata.instrument)} is not known; "
                "drop --reflectance to keep the digital numbers"
            )
        coefficients = self._choose_coefficients(metadata, gains)
        zenith, distance = self._find_sun(metadata)

        irradiance = np.take(_SOLAR_IRRADIANCE[metadata.instrument], self._table_columns)
        per_radiance = math.pi * distance**2 / (irradiance * math.cos(math.radians(zenith)))
        self._scale = (coefficients.gains * per_radiance).astype(np.float32)[:, None, None]
        self._offset = (coefficients.offsets * per_radiance).astype(np.float32)[:, None, None]

        _log.info("%s: gains from %s, solar zenith %.1f degrees", xml, coefficients.origin, zenith)
        self.notes.add(
            reflectance={
                "gains": coefficients.gains.tolist(),
                "offsets": coefficients.offsets.tolist(),
                "gains_source": coefficients.origin,
                "solar_zenith": round(zenith, 3),
                "sun_distance_au": round(distance, 5),
            }
        )

    def read(self, window: Window) -> Patch:
        """Read a window as reflectance."""
        digital_numbers, valid = self.source.read(window)
        reflectance = digital_numbers * self._scale + self._offset
        return Patch(reflectance.astype(self.dtype, copy=False), valid)

    def _choose_coefficients(
        self, metadata: Metadata, user_gains: tuple[float, ...] | None
    ) -> _Coefficients:
        for gains, origin in ((user_gains, "--gains"), (metadata.gains, "AbsCeof in the XML")):
            if not gains:
                continue
            if len(gains) != len(self.bands) or not all(0 < gain < math.inf for gain in gains):
                raise self._gains_error(f"{origin} gives {list(gains)}")
            return _Coefficients(np.array(gains), np.zeros(len(gains)), origin)
        return self._look_up_coefficients(metadata)

    def _look_up_coefficients(self, metadata: Metadata) -> _Coefficients:
        """Return the table's coefficients for the image's year."""
        year = metadata.time.year
        gains_by_year = _GAINS.get(metadata.instrument, {})
        last = max(gains_by_year, default=year)
        row = last if last < year <= _LAST_YEAR_OF_GAINS else year
        gains = np.take(gains_by_year.get(row, [math.nan] * len(_BANDS)), self._table_columns)
        if np.isnan(gains).any():
            instrument = " ".join(metadata.instrument)
            raise self._gains_error(f"no gain is known for {instrument} in {year}")
        offsets = _OFFSETS.get((*metadata.instrument, row), [0.0] * len(_BANDS))
        return _Coefficients(gains, np.take(offsets, self._table_columns), f"table for {row}")

    def _gains_error(self, cause: str) -> RsnasError:
        bands = ", ".join(map(str, self.bands))
        return RsnasError(f"{self._xml}: {cause}; pass --gains with one for each of {bands}")

    def _find_sun(self, metadata: Metadata) -> tuple[float, float]:
        """Return the solar zenith angle in degrees, and the sun's distance in AU."""
        center = self.grid.transform @ (self.grid.width / 2, self.grid.height / 2)
        lon, lat = Transformer.from_crs(self.grid.crs, WGS84, always_xy=True).transform(*center)
        computed, distance = sun_at(metadata.time, lon, lat)
        zenith = metadata.solar_zenith
        if zenith is None or _is_elevation(zenith, computed):
            zenith = computed
        if not 0 <= zenith < 90:
            raise RsnasError(f"{self._xml}: the sun is not above the horizon; drop --reflectance")
        return zenith, distance


def read_metadata(path: Path) -> Metadata:
    """Read the XML file of an image."""
    if not path.is_file():
        raise RsnasError(
            f"{path}: is missing, and reflectance needs it; restore it, or drop --reflectance"
        )
    require_size(path, MAX_GAOFEN_XML_BYTES, "get it again, or drop --reflectance")
    try:
        # Only ASCII fields are used, whatever the declared encoding.
        text = path.read_bytes().decode("ascii", errors="ignore")
        fields = {field.tag: (field.text or "").strip() for field in ElementTree.fromstring(text)}
        time = datetime.fromisoformat(fields["CenterTime"])
        if time.tzinfo is None:
            time = time.replace(tzinfo=_BEIJING)
        zenith = fields.get("SolarZenith")
        gains = fields.get("AbsCeof", "").replace(",", " ").split()  # the format's own spelling
        return Metadata(
            satellite=fields["SatelliteID"].upper(),
            sensor=fields["SensorID"].upper(),
            time=time.astimezone(UTC),
            solar_zenith=float(zenith) if zenith else None,
            gains=tuple(map(float, gains)),
        )
    except (ElementTree.ParseError, KeyError, ValueError) as error:
        cause = f"no {error.args[0]}" if isinstance(error, KeyError) else first_line(error)
        raise RsnasError(
            f"{path}: is not usable Gaofen metadata ({cause}); get it again, or drop --reflectance"
        ) from error


def sun_at(time: datetime, longitude: float, latitude: float) -> tuple[float, float]:
    """Return the solar zenith angle in degrees, and the sun's distance in astronomical units.

    These are the usual low-precision series, good to about 0.01 degrees until 2050. They spare a
    dependency on an ephemeris.
    """
    days = (time - _J2000) / timedelta(days=1)
    anomaly = math.radians(357.529 + 0.98560028 * days)
    mean_longitude = 280.459 + 0.98564736 * days
    ecliptic_longitude = math.radians(
        mean_longitude + 1.915 * math.sin(anomaly) + 0.020 * math.sin(2 * anomaly)
    )
    obliquity = math.radians(23.439 - 3.6e-7 * days)
    declination = math.asin(math.sin(obliquity) * math.sin(ecliptic_longitude))
    right_ascension = math.atan2(
        math.cos(obliquity) * math.sin(ecliptic_longitude), math.cos(ecliptic_longitude)
    )
    sidereal_time = math.radians(280.46061837 + 360.98564736629 * days + longitude)
    hour_angle = sidereal_time - right_ascension

    lat_radians = math.radians(latitude)
    cos_zenith = math.sin(lat_radians) * math.sin(declination)
    cos_zenith += math.cos(lat_radians) * math.cos(declination) * math.cos(hour_angle)
    distance = 1.00014 - 0.01671 * math.cos(anomaly) - 0.00014 * math.cos(2 * anomaly)
    return math.degrees(math.acos(cos_zenith)), distance


def _is_elevation(stated: float, computed_zenith: float) -> bool:
    """Whether the XML's SolarZenith fits better as an elevation.

    Some readers take that field for an elevation, and early products may hold one.
    """
    error_as_elevation = abs(90 - stated - computed_zenith)
    error_as_zenith = abs(stated - computed_zenith)
    return error_as_elevation < min(_ANGLE_TOLERANCE, error_as_zenith)
