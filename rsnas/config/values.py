"""The types of option values. Each accepts a Python value, or the text that a user types."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat

Shape = Literal["raw", "simple", "square"]
VectorFormat = Literal["gpkg", "geojson", "fgb", "shp", "parquet"]
Split = Literal["train", "val", "test"]
RecipeName = Literal["quick", "robust", "paper"]
SpaceName = Literal["fast", "paper"]
MethodName = Literal["rbpc", "pruning-only", "partial-only", "nas-hris"]
Attention = Literal["channel-spatial", "spatial-channel", "parallel", "channel", "spatial", "none"]
# Each includes the one before: grouped 3x3 convolutions, grouped 1x1 too, and those pruned.
Grouping = Literal["none", "3x3", "all", "pruned"]
Permutation = Literal["shuffle", "random", "none"]

VECTOR_FORMAT_SUFFIXES = {name: f".{name}" for name in get_args(VectorFormat)}

# Heights run from below the Dead Sea to above Everest, in metres.
HEIGHT_RANGE = (-600, 9000)
# The geoid lies within this many metres of the ellipsoid.
MAX_GEOID_OFFSET = 110

_NUMBER = r"\d+(?:\.\d+)?"
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600}
_COUNT_SUFFIXES = {"": 1, "k": 1000, "m": 1_000_000}
_SHARD_REMEDY = "give I/N with I from 1 to N, such as 1/8"


class Shard(NamedTuple):
    """Part `number` of a batch that is divided into `total` parts, counted from 1."""

    number: int
    total: int


def _from_text(parse: Callable[[str], Any]) -> BeforeValidator:
    return BeforeValidator(lambda value: parse(value) if isinstance(value, str) else value)


def _as_several(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value


def _parse_duration(text: str) -> float:
    if not re.fullmatch(f"({_NUMBER}[smh])+", text):
        raise ValueError("give a time with its unit, such as 90s, 10m or 1h30m")
    parts = re.findall(f"({_NUMBER})([smh])", text)
    return sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in parts)


def _parse_count(text: str) -> int:
    match = re.fullmatch(f"({_NUMBER})([km]?)", text.lower())
    if not match:
        raise ValueError("give a number such as 250000, 250k or 1.5M")
    return round(float(match[1]) * _COUNT_SUFFIXES[match[2]])


def _parse_bands(text: str) -> list[int] | list[str]:
    entries = [entry.strip() for entry in text.split(",")]
    if all(entry.isdecimal() for entry in entries):
        return [int(entry) for entry in entries]
    if any(entry.isdecimal() for entry in entries):
        raise ValueError("give numbers, as 3,2,1, or names, as blue,green,red,nir")
    return entries


def _parse_shard(text: str) -> Shard:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text, re.ASCII)
    if not match:
        raise ValueError(_SHARD_REMEDY)
    return Shard(int(match[1]), int(match[2]))


def _check_shard(shard: Shard) -> Shard:
    if not 1 <= shard.number <= shard.total:
        raise ValueError(_SHARD_REMEDY)
    return shard


def _parse_geoid(text: str) -> str | float | Path:
    if text.lower() == "egm96":
        return "egm96"
    try:
        return float(text)
    except ValueError:
        return Path(text)


Duration = Annotated[PositiveFloat, _from_text(_parse_duration)]
Count = Annotated[int, Field(gt=0), _from_text(_parse_count)]
# Numbers, from 1, pick and order bands. Names declare what each band of the file is.
Bands = Annotated[tuple[int, ...] | tuple[str, ...], _from_text(_parse_bands)]
PositiveNumbers = Annotated[tuple[PositiveFloat, ...], _from_text(lambda text: text.split(","))]
# The values of a flag that may be repeated. From Python, one path needs no list.
Paths = Annotated[tuple[Path, ...], BeforeValidator(_as_several)]
ShardOption = Annotated[Shard, _from_text(_parse_shard), AfterValidator(_check_shard)]
Geoid = Annotated[
    Annotated[float, Field(ge=-MAX_GEOID_OFFSET, le=MAX_GEOID_OFFSET)] | Literal["egm96"] | Path,
    _from_text(_parse_geoid),
]
