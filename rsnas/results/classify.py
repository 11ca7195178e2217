"""The records of `rsnas classify`."""

from dataclasses import dataclass
from typing import Any

from rsnas.records import Record


@dataclass(frozen=True, kw_only=True)
class ClassifyResult(Record):
    """The class that `rsnas classify` gave an image.

    Attributes:
        label: The most probable class.
        score: Its probability.
        top: The `label` and `score` of the `--top` most probable classes.
        nodata_share: The fraction of the image that is nodata, if any is.
    """

    label: str
    score: float
    top: list[dict[str, Any]]
    nodata_share: float | None = None


@dataclass(frozen=True, kw_only=True)
class GridResult(Record):
    """The files that `rsnas classify --grid` wrote for a scene.

    Attributes:
        raster: The file of the class raster, which has a pixel for each cell.
        vectors: The polygons' file.
        columns: The number of cells in a row.
        rows: The number of cells in a column.
        cell_px: The width and height of a cell, in the scene's pixels.
        cell_m: The side of a cell in metres, if the pixel size is known.
        polygons: The number of polygons.
        cells: The number of cells of each class.
        nodata_cells: The number of cells that are mostly nodata.
        area_m2: The area of each class, in square metres.
        area_px: The same in pixels, if the scene has no georeferencing.
        seconds: The wall-clock time that the scene took.
    """

    raster: str
    vectors: str
    columns: int
    rows: int
    cell_px: list[float]
    cell_m: float | None = None
    polygons: int
    cells: dict[str, int]
    nodata_cells: int
    area_m2: dict[str, float] | None = None
    area_px: dict[str, float] | None = None
    seconds: float = 0.0
