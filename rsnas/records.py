"""What a command reports about each input: a record, with notes and warnings."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, Literal, Self, TypedDict, TypeVar, Unpack

from rsnas.errors import DISK_FULL_ERRNOS, RsnasError, UsageError
from rsnas.utils.paths import Source, Url

# Called with the name of the current activity, and the fraction of it that is finished.
Progress = Callable[[str, float], None]
PixelSize = tuple[float, float]
BandNames = tuple[str | None, ...]

Input = TypeVar("Input", bound=Source)
Output = TypeVar("Output")

_log = logging.getLogger(__name__)


def silent(activity: str, fraction: float) -> None:
    """Ignore a report of progress."""


class Facts(TypedDict, total=False):
    """What was done to an input. A record has only those that apply.

    Attributes:
        bands_used: The bands that the model got, counted from 1, or how grey and colour were
            converted.
        stretched: The value range that the imagery was stretched from and to, or the gain that
            corrected dark or hazy imagery.
        resampled: The pixel size that the imagery was resampled from and to.
        not_resampled: Why the pixel size could not be checked against the model's.
        sheets: The number of files in a mosaic.
        model: The bundled classifier that ran, and the imagery that it is for.
        device: Where the model ran: `cpu` or `cuda`.
        cuda_not_used: Why a GPU that was found could not be used.
        int8_not_used: Why `export` kept a model in fp32.
        labels_repaired: The number of invalid label polygons that were repaired.
        labels_skipped: The number of label features without a polygon or a class.
        stray_label_pixels: The number of label pixels that match no class, and are ignored.
        package: The name of a Gaofen package.
        placed_by: What raw imagery was georeferenced with: RPCs or control points.
        control_error_px: The RMS residual of the control points, in pixels.
        height_source: Where the terrain heights came from.
        height_m: The one terrain height that was used, in metres.
        dem: The elevation model that was used.
        height_range_m: The lowest and highest DEM height under the scene, in metres.
        dem_filled_share: The fraction of the scene over which DEM voids were filled.
        geoid: The geoid that was added to the heights.
        geoid_m: Its mean height above the ellipsoid, in metres.
        matched_patches: The number of patches that co-registered MSS with PAN.
        shift_pan_px: The median shift between them, in PAN pixels; null if none was measured.
        largest_shift_pan_px: The largest such shift.
        pansharpened: Whether the package was pansharpened.
        weights: The weight of each multispectral band in the panchromatic one.
        blur_mss_px: The fitted blur of the multispectral image, in its pixels.
        reflectance: The gains, offsets and sun position that gave the reflectance.
        fallbacks: Each step of a package's processing that fell back to a default.
    """

    bands_used: list[int] | str
    stretched: str
    resampled: str
    not_resampled: str
    sheets: int
    model: str
    device: str
    cuda_not_used: str
    int8_not_used: str
    labels_repaired: int
    labels_skipped: int
    stray_label_pixels: int
    package: str
    placed_by: str
    control_error_px: float
    height_source: str
    height_m: float
    dem: str
    height_range_m: list[int]
    dem_filled_share: float
    geoid: str
    geoid_m: float
    matched_patches: int
    shift_pan_px: list[float] | None
    largest_shift_pan_px: float
    pansharpened: bool
    weights: list[float]
    blur_mss_px: float
    reflectance: dict[str, Any]
    fallbacks: list[str]


@dataclass
class Notes:
    """The facts and warnings that gather while an input is processed."""

    facts: Facts = field(default_factory=lambda: Facts())
    warnings: list[str] = field(default_factory=list)

    def add(self, **facts: Unpack[Facts]) -> None:
        """Record what was done."""
        self.facts.update(facts)

    def warn(self, text: str) -> None:
        """Add a warning, unless it is already there."""
        if text not in self.warnings:
            self.warnings.append(text)

    def fall_back(self, reason: str) -> None:
        """Warn that a step used a default, and list it where a script can count it."""
        self.add(fallbacks=[*self.facts.get("fallbacks", []), reason])
        self.warn(reason)

    def merge(self, *others: "Notes") -> "Notes":
        """Return new notes with the facts and the warnings of these and of `others`."""
        merged = Notes()
        for notes in (self, *others):
            fallbacks = [*merged.facts.get("fallbacks", []), *notes.facts.get("fallbacks", [])]
            merged.facts.update(notes.facts)
            if fallbacks:
                merged.add(fallbacks=list(dict.fromkeys(fallbacks)))
            for text in notes.warnings:
                merged.warn(text)
        return merged


@dataclass(frozen=True, kw_only=True)
class Record(dict[str, Any]):
    """The outcome for one input.

    Fields are typed attributes. A record is also a `dict`: the JSON object that the command line
    prints.

    Attributes:
        input: The input as it was given. A URL is shown without its query and password.
        status: `ok`, `skipped` or `failed`.
        notes: What was done to the input, and the warnings. In JSON the facts are keys of the
            record itself, and the warnings are joined by "; " under `warning`.
    """

    input: str
    status: Literal["ok", "skipped", "failed"] = "ok"
    notes: Notes = field(default_factory=Notes)

    def __post_init__(self) -> None:
        self.update(self._json())

    @property
    def warnings(self) -> list[str]:
        """Each reason to doubt the result."""
        return self.notes.warnings

    def _json(self) -> dict[str, Any]:
        """Return the JSON object. Fields that default to None are left out while they are None."""
        result = {}
        for name, is_optional in _json_fields(type(self)):
            value = getattr(self, name)
            if value is not None or not is_optional:
                result[name] = value
        result.update(self.notes.facts)
        if self.warnings:
            result["warning"] = "; ".join(self.warnings)
        return result

    def to_state(self) -> dict[str, Any]:
        """Return plain data from which `from_state` rebuilds the record."""
        return vars(self) | {"notes": vars(self.notes)}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Rebuild a stored record."""
        notes = Notes(**state.get("notes", {}))
        return cls(**{**state, "notes": notes})


@cache
def _json_fields(record_type: type[Record]) -> list[tuple[str, bool]]:
    return [(f.name, f.default is None) for f in fields(record_type) if f.name != "notes"]


@dataclass(frozen=True, kw_only=True)
class Failure(Record):
    """The record of an input that could not be used.

    Attributes:
        error: One line with the file, the cause and the remedy.
    """

    status: Literal["failed"] = "failed"
    error: str

    @classmethod
    def of(cls, source: Source | str, error: RsnasError | OSError) -> Self:
        """Describe the error that `source` raised."""
        message = str(error)
        if isinstance(error, OSError) and error.errno in DISK_FULL_ERRNOS:
            # A failed write names no file, or a staged one, and the input is not at fault.
            message = (
                f"the output or a temporary file cannot be written ({error.strerror}); "
                "free some space, or change -o"
            )
        elif isinstance(error, OSError):
            cause = error.strerror or message
            remedy = "check the path, permissions and free space"
            message = f"{error.filename or source}: {cause}; {remedy}"
        return cls(input=str(source), error=message)


def attempt(
    work: Callable[[Input], Output],
    source: Input,
    fatal: tuple[type[Exception], ...] = (UsageError,),
) -> Output | Failure:
    """Call `work(source)`, and return a `Failure` if that input cannot be used.

    This is how one bad input fails alone. Errors of the `fatal` types are not the input's fault,
    and end the whole command.
    """
    try:
        return work(source)
    except fatal:
        raise
    except (RsnasError, OSError) as error:
        # The cause of a URL's error may quote its query.
        _log.debug("%s: failed", source, exc_info=not isinstance(source, Url))
        return Failure.of(source, error)
