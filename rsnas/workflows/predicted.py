"""Open a mask or a polygon file that is to be scored, with the ground that it covers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import shapely
from affine import Affine
from rasterio.crs import CRS

from rsnas.card import BUILDING_CLASSES, IGNORED, Kind, LabelClass
from rsnas.datasets.classes import LabelOptions
from rsnas.datasets.labels import PlacedLabels, PlacedPolygons, open_labels
from rsnas.errors import RsnasError
from rsnas.imagery.grid import Grid
from rsnas.imagery.label_raster import LabelRaster
from rsnas.imagery.vectors import Polygons, is_vector, read_polygons
from rsnas.workflows.scenes import MASK_ENDING

# For polygons that come without a mask, and so without a grid.
_DRAWN_PIXEL_METRES = 0.25
_MAX_DRAWN_SIDE = 40_000


@dataclass(frozen=True)
class Predicted:
    grid: Grid
    kind: Kind
    classes: tuple[LabelClass, ...]
    labels: PlacedLabels
    mask: PlacedLabels | None  # shows where there was imagery
    extent: str  # where the grid came from


@contextmanager
def open_predicted(path: Path, truth: Path, options: LabelOptions) -> Iterator[Predicted]:
    """Polygons cover the ground of the mask beside them or, without one, their bounding box."""
    mask_path = path.with_name(path.stem + MASK_ENDING) if is_vector(path) else path
    if not mask_path.exists():
        yield _without_mask(path, truth, options)
        return
    with LabelRaster(mask_path) as raster:
        grid = raster.grid
        options = LabelOptions() if raster.classes else replace(options, field=None)
    source = open_labels(mask_path, options)
    with source.place(mask_path, grid, grid) as mask:
        labels = _draw(path, grid, source.kind, source.classes) if is_vector(path) else mask
        yield Predicted(grid, source.kind, source.classes, labels, mask, mask_path.name)


def _without_mask(path: Path, truth: Path, options: LabelOptions) -> Predicted:
    polygons = read_polygons(path, may_be_empty=True)
    if options.classes or options.field or not len(polygons.geometry):
        raise RsnasError(
            f"{path}: without {path.stem}{MASK_ENDING} beside it, its ground and classes are "
            "unknown; put back the mask that rsnas segment wrote"
        )
    grid = _grid_around(polygons)
    if not is_vector(truth) and not truth.is_dir():
        with LabelRaster(truth) as raster:
            grid = raster.grid
    labels = _draw(path, grid, "buildings", BUILDING_CLASSES)
    labels.area = (
        shapely.box(*shapely.total_bounds(labels.polygons))
        if len(labels.polygons)
        else shapely.Polygon()
    )
    return Predicted(
        grid, "buildings", BUILDING_CLASSES, labels, None, "the polygons' bounding box"
    )


def _draw(path: Path, grid: Grid, kind: Kind, classes: tuple[LabelClass, ...]) -> PlacedPolygons:
    polygons = read_polygons(path, "class" if kind == "cover" else None, may_be_empty=True)
    shapes, places = polygons.on_grid(grid)
    indices = np.ones(len(shapes), np.uint8)
    if polygons.values is not None:
        names = [label.name for label in classes]
        if unknown := set(polygons.values) - set(names):
            raise RsnasError(f"{path}: its class '{min(unknown)}' is not in its mask; rename it")
        indices[:] = [names.index(value) for value in polygons.values[places]]
    return PlacedPolygons(shapes, indices, 0 if classes[0].name == "background" else IGNORED, kind)


def _grid_around(polygons: Polygons) -> Grid:
    left, bottom, right, top = shapely.total_bounds(polygons.geometry)
    crs = polygons.crs and CRS.from_user_input(polygons.crs)
    whole = Grid(1, 1, Affine(right - left, 0, left, 0, bottom - top, top), crs)
    metres = whole.pixel_size
    sides = np.divide(metres, _DRAWN_PIXEL_METRES) if metres else [right - left, top - bottom]
    return whole.resized(*np.clip(np.round(sides), 1, _MAX_DRAWN_SIDE).astype(int).tolist())
