"""The record of `rsnas segment`."""

from dataclasses import dataclass

from rsnas.records import PixelSize, Record


@dataclass(frozen=True, kw_only=True)
class SegmentResult(Record):
    """The files that `rsnas segment` wrote for a scene.

    Attributes:
        mask: The mask's file.
        vectors: The polygons' file.
        probabilities: The probabilities' file.
        preview: The preview's file.
        polygons: The number of polygons.
        area_m2: The area of each class in the mask, in square metres.
        area_px: The same in pixels, if the scene has no georeferencing.
        dropped_buildings: How many buildings `min_area` and `min_confidence` each dropped.
        dropped_m2: The area that each of those took out of the mask or gave to another class, and
            that a raised `threshold` took out, in square metres.
        dropped_px: The same in pixels, if the scene has no georeferencing.
        nodata_share: The fraction of the mask that is nodata.
        pixel_size: The width and height of the mask's pixels in metres; null if unknown.
        seconds: The wall-clock time that the scene took.
    """

    mask: str
    vectors: str | None = None
    probabilities: str | None = None
    preview: str | None = None
    polygons: int | None = None
    area_m2: dict[str, float] | None = None
    area_px: dict[str, float] | None = None
    dropped_buildings: dict[str, int] | None = None
    dropped_m2: dict[str, float] | None = None
    dropped_px: dict[str, float] | None = None
    nodata_share: float
    pixel_size: PixelSize | None
    seconds: float = 0.0
