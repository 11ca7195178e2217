"""The record of `rsnas compare`."""

from dataclasses import dataclass

from rsnas.records import Facts, Record


@dataclass(frozen=True, kw_only=True)
class CompareResult(Record):
    """What changed between the reference and `input`, which is the later date.

    Attributes:
        reference: The earlier imagery, or the layer that was updated.
        vectors: The layer of changes.
        zones: The zones, with their totals.
        preview: The preview's file.
        new: The number of buildings that only the later date has.
        removed: The number that only the reference has.
        changed: The number that were extended, reduced, split or merged.
        unchanged: The number of the others.
        changed_how: How many of the changed buildings are of each of those four kinds.
        not_compared: The number of the reference layer's buildings that the later date does not
            show. They are written with an empty `change`.
        doubtful: The number of detections that a layer lacks, and that were left out because their
            score is under `min_score`.
        outside_zones: The number of buildings that belong to no zone.
        growth_m2: The built-up area that the new, the removed and the changed buildings each added,
            in square metres.
        compared_m2: The area of the ground that was judged.
        shift_m: The median shift of the later date from the reference, east and north, in metres;
            null if none was measured. Without georeferencing, east is right and north is up.
        shift_px: The same in the images' pixels, right and up, if their size is unknown.
        tie_points: The number of patches that measured the shift.
        reference_facts: What was done to the reference. The same keys in the record itself are
            about the later date.
        seconds: The wall-clock time that the comparison took.
    """

    reference: str
    vectors: str
    zones: str | None = None
    preview: str | None = None
    new: int
    removed: int
    changed: int
    unchanged: int
    changed_how: dict[str, int] | None = None
    not_compared: int | None = None
    doubtful: int | None = None
    outside_zones: int | None = None
    growth_m2: dict[str, float] | None = None
    compared_m2: float | None = None
    shift_m: list[float] | None
    shift_px: list[float] | None = None
    tie_points: int
    reference_facts: Facts | None = None
    seconds: float
