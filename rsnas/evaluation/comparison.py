"""Open a mask or a polygon file that is to be scored, with the ground that it covers.

The labels that results are scored against.

Compare a mask or polygons with labels, on the ground that both cover.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import shapely
from affine import Affine
from numpy.typing import NDArray
from rasterio.crs import CRS
from rasterio.features import shapes

from rsnas.card import BUILDING_CLASSES, IGNORE_INDEX, Kind, LabelClass, Thresholds
from rsnas.config.groups import PolygonOptions
from rsnas.datasets.classes import LabelSpec
from rsnas.datasets.label_raster import LabelRaster
from rsnas.datasets.labels import AlignedLabels, AlignedPolygons, Labels, open_labels
from rsnas.errors import RsnasError
from rsnas.evaluation.metrics import (
    BoundaryOverlap,
    Confusion,
    ObjectCounts,
    corner_counts,
    match_polygons,
    polis,
    ratio,
)
from rsnas.evaluation.plots import write_match_map
from rsnas.imagery.grid import Grid, Window, transform_geometries
from rsnas.imagery.open import MASK_ENDING
from rsnas.polygonize.buildings import BuildingPolygonizer
from rsnas.records import Notes, Progress
from rsnas.results import FootprintScores, SegmentationScores
from rsnas.vector.reader import Polygons, is_vector, read_polygons

# For polygons that come without a mask, and so without a grid.
_DRAWN_PIXEL_METERS = 0.25
_MAX_DRAWN_SIDE = 40_000


@dataclass(frozen=True)
class Predicted:
    grid: Grid
    kind: Kind
    classes: tuple[LabelClass, ...]
    labels: AlignedLabels
    mask: AlignedLabels | None  # shows where there was imagery
    extent: str  # where the grid came from


@contextmanager
def open_predicted(path: Path, truth: Path, options: LabelSpec) -> Iterator[Predicted]:
    """Polygons cover the ground of the mask beside them or, without one, their bounding box."""
    mask_path = path.with_name(path.stem + MASK_ENDING) if is_vector(path) else path
    if not mask_path.exists():
        yield _without_mask(path, truth, options)
        return
    with LabelRaster(mask_path) as raster:
        grid = raster.grid
        options = LabelSpec() if raster.classes else replace(options, field=None)
    source = open_labels(mask_path, options)
    with source.align(mask_path, grid, grid) as mask:
        labels = _draw(path, grid, source.kind, source.classes) if is_vector(path) else mask
        yield Predicted(grid, source.kind, source.classes, labels, mask, mask_path.name)


def _without_mask(path: Path, truth: Path, options: LabelSpec) -> Predicted:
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


def _draw(path: Path, grid: Grid, kind: Kind, classes: tuple[LabelClass, ...]) -> AlignedPolygons:
    polygons = read_polygons(path, "class" if kind == "cover" else None, may_be_empty=True)
    shapes, places = polygons.on_grid(grid)
    indices = np.ones(len(shapes), np.uint8)
    if polygons.values is not None:
        names = [label.name for label in classes]
        if unknown := set(polygons.values) - set(names):
            raise RsnasError(f"{path}: its class '{min(unknown)}' is not in its mask; rename it")
        indices[:] = [names.index(value) for value in polygons.values[places]]
    return AlignedPolygons(
        shapes, indices, 0 if classes[0].name == "background" else IGNORE_INDEX, kind
    )


def _grid_around(polygons: Polygons) -> Grid:
    left, bottom, right, top = shapely.total_bounds(polygons.geometry)
    crs = polygons.crs and CRS.from_user_input(polygons.crs)
    whole = Grid(1, 1, Affine(right - left, 0, left, 0, bottom - top, top), crs)
    meters = whole.pixel_size
    sides = np.divide(meters, _DRAWN_PIXEL_METERS) if meters else [right - left, top - bottom]
    return whole.resized(*np.clip(np.round(sides), 1, _MAX_DRAWN_SIDE).astype(int).tolist())


class GroundTruth:
    """Labels that are read once, however many results they score."""

    def __init__(
        self, path: Path, options: LabelSpec, area: Path | None, results: Sequence[Path]
    ) -> None:
        self.path, self.options = path, options
        self._area = read_polygons(area) if area else None
        self._open = cache(partial(open_labels, path, images=list(map(_scene_of, results))))

    def align(self, result: Path, predicted: Predicted) -> AbstractContextManager[AlignedLabels]:
        options = self.options
        if predicted.kind == "cover":
            options = replace(options, kind="cover", classes=options.classes or predicted.classes)
        source = self._open(options)
        check_same_classes(self.path, source, result, predicted)
        name = _scene_of(result) if self.path.is_dir() else result
        return source.align(name, predicted.grid, predicted.grid, self._area)


def _scene_of(result: Path) -> Path:
    """A result under the stem of its scene, by which it pairs with a label image."""
    return result.parent / (result.stem.removesuffix(".mask") + result.suffix)


class _Classified(Protocol):
    @property
    def kind(self) -> Kind: ...

    @property
    def classes(self) -> tuple[LabelClass, ...]: ...


def check_same_classes(truth: Path, true: _Classified, result: Path, found: _Classified) -> None:
    if (true.kind, len(true.classes)) != (found.kind, len(found.classes)):
        own, other = (", ".join(label.name for label in side.classes[:6]) for side in (true, found))
        raise RsnasError(
            f"{truth}: holds {own}, but {result} has {other}; check the paths, or pass "
            "--kind buildings if each value is one building"
        )


_BLOCK = 1024
_BOUNDARY_METERS = 1.0
_MAX_BOUNDARY_PIXELS = 32


def compare_with_truth(
    path: Path, truth: GroundTruth, map_path: Path | None, progress: Progress
) -> SegmentationScores:
    with open_predicted(path, truth.path, truth.options) as predicted:
        grid, is_buildings = predicted.grid, predicted.kind == "buildings"
        if map_path and not is_buildings:
            raise RsnasError(f"{path}: holds land cover, and --map shows buildings; drop --map")
        with truth.align(path, predicted) as labels:
            survey = _Survey(predicted, labels)
            windows = list(grid.window.blocks(_BLOCK))
            for done, window in enumerate(windows):
                progress(f"scoring {path.name}", done / len(windows))
                survey.add(window)
    scored = survey.confusion.matrix.sum()
    if not scored:
        raise RsnasError(
            f"{truth.path}: labels none of the ground of {path}; check that both show the same "
            "place and that each has the right CRS"
        )
    record: dict[str, Any] = {
        "input": str(path),
        "extent": predicted.extent,
        "unlabelled_share": 1 - scored / survey.predicted_pixels,
    }
    record["notes"] = Notes({"labels_skipped": labels.skipped} if labels.skipped else {})
    record |= survey.confusion.scores([label.name for label in predicted.classes])
    if not is_buildings:
        return SegmentationScores(**record)
    record |= {"boundary_iou": survey.boundary.iou} | _score_objects(survey, grid, map_path)
    return FootprintScores(**record)


def describe_objects(counts: ObjectCounts) -> dict[str, Any]:
    names = ("precision", "recall", "f1", "hits", "predicted", "truth")
    return {name: getattr(counts, name) for name in names}


class _Objects:
    """The buildings of one side, in pixels: as they were given, or traced from a raster."""

    def __init__(self, labels: AlignedLabels, grid: Grid) -> None:
        self._parts = [] if labels.polygons is None else [labels.polygons]
        style = PolygonOptions(shape="raw", min_area=0)
        pixels = Grid(grid.width, grid.height)
        self._polygonizer = (
            None if self._parts else BuildingPolygonizer(pixels, Thresholds(), style)
        )

    def add(self, window: Window, labels: Labels, core: tuple[slice, slice]) -> None:
        if not self._polygonizer:
            return
        building, outline = (labels.classes == 1)[core] * np.uint8(255), None
        if (numbers := labels.instances) is not None:
            differs = (
                numbers != np.roll(numbers, shift, axis) for shift in (1, -1) for axis in (0, 1)
            )
            outline = np.logical_or.reduce(list(differs))[core] * np.uint8(255)
        found = self._polygonizer.add(window, building, outline, np.ones(window.shape, bool))
        self._parts.append(found.geometry)

    def polygons(self) -> NDArray[Any]:
        return np.concatenate(
            self._parts + ([self._polygonizer.finish().geometry] if self._polygonizer else [])
        )


class _Survey:
    """One pass over both sides, window by window."""

    def __init__(self, predicted: Predicted, truth: AlignedLabels) -> None:
        self._predicted, self._truth, grid = predicted, truth, predicted.grid
        pixel = abs(grid.metric_transform.determinant) ** 0.5
        self._band = int(np.clip(round(_BOUNDARY_METERS / pixel), 1, _MAX_BOUNDARY_PIXELS))
        self.confusion = Confusion(len(predicted.classes))
        self.boundary = BoundaryOverlap(self._band)
        self.predicted_pixels = 0
        self.found, self.true = _Objects(predicted.labels, grid), _Objects(truth, grid)
        self.unscored: list[shapely.Geometry] = []

    def add(self, window: Window) -> None:
        predicted = self._predicted
        around = window.pad(self._band + 1).intersection(predicted.grid.window)
        core = window.slices_in(around)
        found, true = predicted.labels.read(around), self._truth.read(around)
        if predicted.mask and predicted.mask is not predicted.labels:
            found.classes[predicted.mask.read(around).classes == IGNORE_INDEX] = IGNORE_INDEX
        self.predicted_pixels += int(np.count_nonzero(found.classes[core] != IGNORE_INDEX))
        self.confusion.add(true.classes[core], found.classes[core])
        if predicted.kind != "buildings":
            return
        is_scored = (found.classes != IGNORE_INDEX) & (true.classes != IGNORE_INDEX)
        self.boundary.add(true.classes == 1, found.classes == 1, is_scored, core)
        self.found.add(window, found, core)
        self.true.add(window, true, core)
        if (left_out := ~is_scored[core]).any():
            place = Affine.translation(window.left, window.top)
            traced = shapes(left_out.view(np.uint8), left_out, transform=place)
            self.unscored += [shapely.geometry.shape(shape) for shape, _ in traced]


def _score_objects(survey: _Survey, grid: Grid, map_path: Path | None) -> dict[str, Any]:
    to_meters, unscored = grid.metric_transform, shapely.STRtree(survey.unscored)

    def on_scored_ground(polygons: NDArray[Any]) -> NDArray[Any]:
        is_cut = ~shapely.within(polygons, grid.window.box())
        polygons[is_cut] = shapely.intersection(polygons[is_cut], grid.window.box())
        for own, other in unscored.query(polygons, "intersects").T:
            polygons[own] = polygons[own].difference(survey.unscored[other])
        ground = transform_geometries(polygons, to_meters)
        return ground[shapely.area(ground) >= PolygonOptions().min_area]

    true, found = (
        on_scored_ground(survey.true.polygons()),
        on_scored_ground(survey.found.polygons()),
    )
    matches = match_polygons(true, found)
    true_hits, found_hits = true[matches.truth], found[matches.predicted]
    record: dict[str, Any] = {"objects": describe_objects(matches.counts), "polis_m": None}
    distances = polis(true_hits, found_hits) if len(true_hits) else np.zeros(0)
    unit, scale = ("m", 1) if grid.to_meters else ("px", to_meters.a)
    record[f"polis_{unit}"] = ratio(distances.sum() / scale, len(distances))
    corners = [corner_counts(side).sum() if len(side) else 0 for side in (found_hits, true_hits)]
    record["corner_ratio"] = ratio(*corners)
    if map_path:
        groups = (found_hits, true[matches.missed], found[matches.false_finds])
        write_match_map(map_path, grid, [transform_geometries(g, ~to_meters) for g in groups])
    return record
