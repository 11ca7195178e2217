"""What calibration needs from an image's XML, and where the sun stood."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path
from xml.etree import ElementTree

from rsnas.errors import RsnasError, first_line
from rsnas.limits import MAX_GAOFEN_XML_BYTES, require_size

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
