"""Compare a mask or polygons with labels, on the ground that both cover."""

from pathlib import Path
from typing import Any

import numpy as np
import shapely
from affine import Affine
from numpy.typing import NDArray
from rasterio.features import shapes

from rsnas.batch import Record
from rsnas.card import IGNORED, Thresholds
from rsnas.datasets.labels import Labels, PlacedLabels
from rsnas.errors import RsnasError
from rsnas.footprints.stream import BuildingTracer
from rsnas.footprints.style import FootprintStyle
from rsnas.imagery.grid import Grid, Window, transform_geometries
from rsnas.progress import Progress
from rsnas.scoring.objects import ObjectCounts, match_polygons
from rsnas.scoring.pixels import BoundaryOverlap, Confusion, ratio
from rsnas.scoring.shapes import corner_counts, polis
from rsnas.workflows.match_map import write_match_map
from rsnas.workflows.predicted import Predicted, open_predicted
from rsnas.workflows.truth import Truth

_BLOCK = 1024
_BOUNDARY_METRES = 1.0
_MAX_BOUNDARY_PIXELS = 32


def compare_with_truth(
    path: Path, truth: Truth, map_path: Path | None, progress: Progress
) -> Record:
    with open_predicted(path, truth.path, truth.options) as predicted:
        grid, is_buildings = predicted.grid, predicted.kind == "buildings"
        if map_path and not is_buildings:
            raise RsnasError(f"{path}: holds land cover, and --map shows buildings; drop --map")
        with truth.place(path, predicted) as labels:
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
    record = {"extent": predicted.extent, "unlabelled_share": 1 - scored / survey.predicted_pixels}
    record |= {"labels_skipped": labels.skipped} if labels.skipped else {}
    record |= survey.confusion.scores([label.name for label in predicted.classes])
    if not is_buildings:
        return record
    return record | {"boundary_iou": survey.boundary.iou} | _score_objects(survey, grid, map_path)


def describe_objects(counts: ObjectCounts) -> Record:
    names = ("precision", "recall", "f1", "hits", "predicted", "truth")
    return {name: getattr(counts, name) for name in names}


class _Objects:
    """The buildings of one side, in pixels: as they were given, or traced from a raster."""

    def __init__(self, labels: PlacedLabels, grid: Grid) -> None:
        self._parts = [] if labels.polygons is None else [labels.polygons]
        style = FootprintStyle(shape="raw", min_area=0)
        pixels = Grid(grid.width, grid.height)
        self._tracer = None if self._parts else BuildingTracer(pixels, Thresholds(), style)

    def add(self, window: Window, labels: Labels, core: tuple[slice, slice]) -> None:
        if not self._tracer:
            return
        building, outline = (labels.classes == 1)[core] * np.uint8(255), None
        if (numbers := labels.instances) is not None:
            differs = (
                numbers != np.roll(numbers, shift, axis) for shift in (1, -1) for axis in (0, 1)
            )
            outline = np.logical_or.reduce(list(differs))[core] * np.uint8(255)
        found = self._tracer.add(window, building, outline, np.ones(window.shape, bool))
        self._parts.append(found.geometry)

    def polygons(self) -> NDArray[Any]:
        return np.concatenate(
            self._parts + ([self._tracer.finish().geometry] if self._tracer else [])
        )


class _Survey:
    """One pass over both sides, window by window."""

    def __init__(self, predicted: Predicted, truth: PlacedLabels) -> None:
        self._predicted, self._truth, grid = predicted, truth, predicted.grid
        pixel = abs(grid.ground_steps.determinant) ** 0.5
        self._band = int(np.clip(round(_BOUNDARY_METRES / pixel), 1, _MAX_BOUNDARY_PIXELS))
        self.confusion = Confusion(len(predicted.classes))
        self.boundary = BoundaryOverlap(self._band)
        self.predicted_pixels = 0
        self.found, self.true = _Objects(predicted.labels, grid), _Objects(truth, grid)
        self.unscored: list[shapely.Geometry] = []

    def add(self, window: Window) -> None:
        predicted = self._predicted
        around = window.grown(self._band + 1).clipped(predicted.grid.window)
        core = window.within(around)
        found, true = predicted.labels.read(around), self._truth.read(around)
        if predicted.mask and predicted.mask is not predicted.labels:
            found.classes[predicted.mask.read(around).classes == IGNORED] = IGNORED
        self.predicted_pixels += int(np.count_nonzero(found.classes[core] != IGNORED))
        self.confusion.add(true.classes[core], found.classes[core])
        if predicted.kind != "buildings":
            return
        is_scored = (found.classes != IGNORED) & (true.classes != IGNORED)
        self.boundary.add(true.classes == 1, found.classes == 1, is_scored, core)
        self.found.add(window, found, core)
        self.true.add(window, true, core)
        if (left_out := ~is_scored[core]).any():
            place = Affine.translation(window.left, window.top)
            traced = shapes(left_out.view(np.uint8), left_out, transform=place)
            self.unscored += [shapely.geometry.shape(shape) for shape, _ in traced]


def _score_objects(survey: _Survey, grid: Grid, map_path: Path | None) -> Record:
    to_metres, unscored = grid.ground_steps, shapely.STRtree(survey.unscored)

    def on_scored_ground(polygons: NDArray[Any]) -> NDArray[Any]:
        is_cut = ~shapely.within(polygons, grid.window.box())
        polygons[is_cut] = shapely.intersection(polygons[is_cut], grid.window.box())
        for own, other in unscored.query(polygons, "intersects").T:
            polygons[own] = polygons[own].difference(survey.unscored[other])
        ground = transform_geometries(polygons, to_metres)
        return ground[shapely.area(ground) >= FootprintStyle().min_area]

    true, found = (
        on_scored_ground(survey.true.polygons()),
        on_scored_ground(survey.found.polygons()),
    )
    matches = match_polygons(true, found)
    true_hits, found_hits = true[matches.truth], found[matches.predicted]
    record: Record = {"objects": describe_objects(matches.counts)}
    distances = polis(true_hits, found_hits) if len(true_hits) else np.zeros(0)
    unit, scale = ("m", 1) if grid.to_metres else ("px", to_metres.a)
    record[f"polis_{unit}"] = ratio(distances.sum() / scale, len(distances))
    corners = [corner_counts(side).sum() if len(side) else 0 for side in (found_hits, true_hits)]
    record["corner_ratio"] = ratio(*corners)
    if map_path:
        groups = (found_hits, true[matches.missed], found[matches.false_finds])
        write_match_map(map_path, grid, [transform_geometries(g, ~to_metres) for g in groups])
        record["map"] = str(map_path)
    return record
