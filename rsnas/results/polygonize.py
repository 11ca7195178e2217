"""The record of `rsnas polygonize`, and what it shares with that of `rsnas segment`."""

from dataclasses import dataclass

from rsnas.records import PixelSize, Record


@dataclass(frozen=True, kw_only=True)
class LayerResult(Record):
    """What `rsnas segment` and `rsnas polygonize` both report about a mask and its polygons.

    Attributes:
        vectors: The polygons' file.
        zones: The file of the zones with their totals.
        polygons: The number of polygons.
        outside_zones: The number of buildings that belong to no zone.
        area_m2: The area of each class in the mask, in square metres.
        area_px: The same in pixels, if the mask has no georeferencing.
        dropped_buildings: How many buildings `min_area` and `min_confidence` each dropped.
        dropped_m2: The area that each of those took out of the mask or gave to another class, and
            that a raised `threshold` took out of `segment`'s, in square metres.
        dropped_px: The same in pixels, if the mask has no georeferencing.
        nodata_share: The fraction of the mask that is nodata.
        pixel_size: The width and height of the mask's pixels in metres; null if unknown.
        seconds: The wall-clock time that the input took.
    """

    vectors: str | None = None
    zones: str | None = None
    polygons: int | None = None
    outside_zones: int | None = None
    area_m2: dict[str, float] | None = None
    area_px: dict[str, float] | None = None
    dropped_buildings: dict[str, int] | None = None
    dropped_m2: dict[str, float] | None = None
    dropped_px: dict[str, float] | None = None
    nodata_share: float
    pixel_size: PixelSize | None
    seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class PolygonizeResult(LayerResult):
    """The layer that `rsnas polygonize` wrote for a mask. It also has the fields of `LayerResult`.

    Attributes:
        mask_type: How the pixels were read: `binary`, `probability`, `instances` or `classes`.
    """

    mask_type: str
