"""Compare a mask or polygons with the ground truth, window by window, where both have data."""

import logging
from pathlib import Path

import numpy as np
import rasterio.features
import shapely
from affine import Affine
from numpy.typing import NDArray

from rsnas.card import IGNORE_INDEX, Thresholds
from rsnas.config.groups import PolygonOptions
from rsnas.datasets.labels import AlignedLabels, Labels
from rsnas.errors import RsnasError
from rsnas.evaluation.inputs import GroundTruth, Prediction, open_prediction
from rsnas.evaluation.metrics import BoundaryIoU, ConfusionMatrix, ratio
from rsnas.evaluation.objects import PolygonArray, corner_counts, match_polygons, polis
from rsnas.evaluation.plots import MatchedPolygons, write_match_map
from rsnas.imagery.grid import Grid, Window, transform_geometries
from rsnas.polygonize.buildings import BuildingPolygonizer
from rsnas.records import Notes, Progress
from rsnas.results.evaluate import FootprintScores, SegmentationScores

_WINDOW_SIZE = 1024
_BUILDING = 1
# The width of the bands of boundary IoU.
_BOUNDARY_METERS = 1.0
_MAX_BOUNDARY_PIXELS = 32

_log = logging.getLogger(__name__)


def compare_with_truth(
    path: Path, truth: GroundTruth, *, map_path: Path | None, progress: Progress
) -> SegmentationScores:
    """Return the pixel metrics of a mask or polygon file and, for buildings, its object metrics.

    Args:
        path: The mask or polygon file.
        truth: The ground truth.
        map_path: Where to write a map of the true positives, false negatives and false positives.
        progress: Called for each window.
    """
    with open_prediction(path, truth) as prediction:
        if map_path and prediction.kind != "buildings":
            raise RsnasError(f"{path}: holds land cover, and --map shows buildings; drop --map")
        with truth.align(prediction) as (labels, lookup):
            comparison = _Comparison(prediction, labels, lookup)
            windows = list(prediction.grid.window.blocks(_WINDOW_SIZE))
            _log.info("%s: comparing with %s over %s", path, truth.path, prediction.extent)
            for done, window in enumerate(windows):
                progress(f"evaluating {path.name}", done / len(windows))
                comparison.add(window)

    evaluated_pixels = int(comparison.confusion.matrix.sum())
    if not evaluated_pixels:
        raise RsnasError(
            f"{truth.path}: labels none of the area of {path}; check that both show the same "
            "place and that each has the right CRS"
        )
    notes = Notes()
    if labels.skipped:
        notes.add(labels_skipped=labels.skipped)
    pixel_scores = comparison.confusion.scores([label.name for label in prediction.classes])
    scores = SegmentationScores(
        input=str(path),
        extent=prediction.extent,
        unlabelled_share=1 - evaluated_pixels / comparison.predicted_pixels,
        pixel_accuracy=pixel_scores.pixel_accuracy,
        mean_iou=pixel_scores.mean_iou,
        iou=pixel_scores.iou,
        f1=pixel_scores.f1,
        notes=notes,
    )
    if prediction.kind == "buildings":
        return _with_object_metrics(scores, comparison, map_path)
    return scores


class _Comparison:
    """What one pass over the prediction and the ground truth accumulates.

    Args:
        prediction: The prediction.
        truth: The ground truth, on the prediction's grid.
        lookup: The prediction's class index for each of the ground truth's.

    Attributes:
        grid: The grid of both.
        confusion: The confusion matrix of the pixels that both have data for.
        boundary: For buildings, the boundary IoU.
        predicted_pixels: The number of pixels that have a prediction, labelled or not.
    """

    def __init__(
        self, prediction: Prediction, truth: AlignedLabels, lookup: NDArray[np.uint8]
    ) -> None:
        self._lookup = lookup
        self._prediction = prediction
        self._truth = truth
        self.grid = prediction.grid
        pixel_meters = abs(self.grid.metric_transform.determinant) ** 0.5
        self._band_px = min(max(round(_BOUNDARY_METERS / pixel_meters), 1), _MAX_BOUNDARY_PIXELS)
        self.confusion = ConfusionMatrix(len(prediction.classes))
        self.boundary = BoundaryIoU(self._band_px)
        self.predicted_pixels = 0
        self._predicted_buildings = _BuildingCollector(prediction.labels, self.grid)
        self._true_buildings = _BuildingCollector(truth, self.grid)
        # The areas, in pixels, where either side has no data.
        self._ignored_areas: list[shapely.Geometry] = []

    def add(self, window: Window) -> None:
        """Count one window. The windows must come row by row."""
        padded = window.pad(self._band_px + 1).intersection(self.grid.window)
        core = window.slices_in(padded)
        predicted = self._prediction.labels.read(padded)
        true = self._truth.read(padded)
        self.predicted_pixels += int(np.count_nonzero(predicted.classes[core] != IGNORE_INDEX))
        self.confusion.add(self._lookup[true.classes[core]], predicted.classes[core])
        if self._prediction.kind != "buildings":
            return
        valid = (predicted.classes != IGNORE_INDEX) & (true.classes != IGNORE_INDEX)
        self.boundary.add(
            true.classes == _BUILDING, predicted.classes == _BUILDING, valid, core=core
        )
        self._predicted_buildings.add(window, predicted, core)
        self._true_buildings.add(window, true, core)
        self._ignored_areas += _polygonize(~valid[core], window)

    def finish_buildings(self) -> tuple[PolygonArray, PolygonArray]:
        """Return the true and the predicted buildings, in metres, clipped to the evaluated area."""
        ignored = shapely.STRtree(self._ignored_areas)
        return (
            self._clip(self._true_buildings.finish(), ignored),
            self._clip(self._predicted_buildings.finish(), ignored),
        )

    def _clip(self, polygons: PolygonArray, ignored: shapely.STRtree) -> PolygonArray:
        """Clip polygons in pixels, turn them into metres, and drop those that are too small."""
        extent = self.grid.window.box()
        crosses_edge = ~shapely.within(polygons, extent)
        polygons[crosses_edge] = shapely.intersection(polygons[crosses_edge], extent)
        for index, ignored_index in ignored.query(polygons, "intersects").T:
            polygons[index] = polygons[index].difference(self._ignored_areas[ignored_index])
        in_meters = transform_geometries(polygons, self.grid.metric_transform)
        return in_meters[shapely.area(in_meters) >= PolygonOptions().min_area]


class _BuildingCollector:
    """The buildings of one side, in pixels: its own polygons, or else those of its raster."""

    def __init__(self, labels: AlignedLabels, grid: Grid) -> None:
        self._polygons: list[PolygonArray] = []
        self._polygonizer = None
        if labels.polygons is None:
            pixel_grid = Grid(grid.width, grid.height)
            options = PolygonOptions(shape="raw", min_area=0)
            self._polygonizer = BuildingPolygonizer(pixel_grid, Thresholds(), options)
        else:
            self._polygons.append(labels.polygons)

    def add(self, window: Window, labels: Labels, core: tuple[slice, slice]) -> None:
        """Polygonize `window`, which is the `core` of `labels`."""
        if self._polygonizer is None:
            return
        building = (labels.classes == _BUILDING)[core] * np.uint8(255)
        outline = None
        if labels.instances is not None:
            outline = _instance_edges(labels.instances)[core] * np.uint8(255)
        valid = np.ones(window.shape, bool)
        self._polygons.append(
            self._polygonizer.add(window, building, outline, valid=valid).geometry
        )

    def finish(self) -> PolygonArray:
        """Return all the buildings, as a new array."""
        if self._polygonizer is not None:
            self._polygons.append(self._polygonizer.finish().geometry)
        return np.concatenate(self._polygons)


def _instance_edges(instances: NDArray[np.generic]) -> NDArray[np.bool_]:
    """Return where a pixel's instance ID differs from that of any of its four neighbours."""
    is_edge = np.zeros(instances.shape, bool)
    for axis in (0, 1):
        for shift in (1, -1):
            is_edge |= instances != np.roll(instances, shift, axis)
    return is_edge


def _polygonize(mask: NDArray[np.bool_], window: Window) -> list[shapely.Geometry]:
    """Return the polygons of a binary mask that covers `window`, in the whole grid's pixels."""
    if not mask.any():
        return []
    transform = Affine.translation(window.left, window.top)
    shapes = rasterio.features.shapes(mask.view(np.uint8), mask, transform=transform)
    return [shapely.geometry.shape(shape) for shape, _ in shapes]


def _with_object_metrics(
    scores: SegmentationScores, comparison: _Comparison, map_path: Path | None
) -> FootprintScores:
    """Match the buildings, write any map of the matches, and add their metrics to `scores`."""
    grid = comparison.grid
    true, predicted = comparison.finish_buildings()
    matches = match_polygons(true, predicted)
    matched_true = true[matches.truth]
    matched_predicted = predicted[matches.predicted]
    _log.info(
        "%s: %d true positives, %d false negatives and %d false positives",
        scores.input,
        len(matched_true),
        len(matches.false_negatives),
        len(matches.false_positives),
    )
    if map_path:
        to_pixels = ~grid.metric_transform
        polygons = MatchedPolygons(
            true_positives=transform_geometries(matched_predicted, to_pixels),
            false_negatives=transform_geometries(true[matches.false_negatives], to_pixels),
            false_positives=transform_geometries(predicted[matches.false_positives], to_pixels),
        )
        write_match_map(map_path, grid, polygons)

    total_polis = polis(matched_true, matched_predicted).sum()
    polis_m = None
    polis_px = None
    if grid.to_meters is None:
        # These metres come from an assumed pixel size, so they are turned back into pixels.
        polis_px = ratio(total_polis / grid.metric_transform.a, len(matched_true))
    else:
        polis_m = ratio(total_polis, len(matched_true))
    predicted_corners = corner_counts(matched_predicted).sum()
    true_corners = corner_counts(matched_true).sum()
    return FootprintScores(
        input=scores.input,
        extent=scores.extent,
        unlabelled_share=scores.unlabelled_share,
        pixel_accuracy=scores.pixel_accuracy,
        mean_iou=scores.mean_iou,
        iou=scores.iou,
        f1=scores.f1,
        objects=matches.counts.to_record(),
        boundary_iou=comparison.boundary.iou,
        polis_m=polis_m,
        polis_px=polis_px,
        corner_ratio=ratio(predicted_corners, true_corners),
        notes=scores.notes,
    )
