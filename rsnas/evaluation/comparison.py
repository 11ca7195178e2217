"""Compare a mask or polygons with the ground truth, window by window, where both have data."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import rasterio.features
import shapely
from affine import Affine
from numpy.typing import NDArray

from rsnas.card import IGNORE_INDEX, Thresholds
from rsnas.config.groups import PolygonOptions
from rsnas.datasets.labels import AlignedLabels, FeatureRows, Labels
from rsnas.evaluation.inputs import Prediction
from rsnas.evaluation.metrics import BoundaryIoU, ConfusionMatrix
from rsnas.evaluation.objects import Matches, PolygonArray, match_polygons
from rsnas.imagery.grid import Grid, Window, transform_geometries
from rsnas.polygonize.buildings import BuildingPolygonizer

_WINDOW_SIZE = 1024
_BUILDING = 1
# The width of the bands of boundary IoU.
_BOUNDARY_METERS = 1.0
_MAX_BOUNDARY_PIXELS = 32

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class MatchedBuildings:
    """The buildings of both sides, in metres and clipped to the evaluated area.

    Attributes:
        true: Those of the ground truth.
        true_features: Which feature of a vector file each of those is; None for a raster.
        predicted: The predicted ones.
        matches: Which of them match.
        unlabelled: The predicted buildings outside the evaluated area, which are not judged.
        ignored: The areas where either side has no data, in the grid's pixels.
    """

    true: PolygonArray
    true_features: FeatureRows | None
    predicted: PolygonArray
    matches: Matches
    unlabelled: PolygonArray
    ignored: PolygonArray


class Comparison:
    """One pass over a prediction and its ground truth, which making this object runs.

    Args:
        prediction: The prediction.
        truth: The ground truth, on the prediction's grid.
        lookup: The prediction's class index for each of the ground truth's.
        progress: Called for each window with the fraction that is finished.

    Attributes:
        grid: The grid of both.
        to_meters: From its pixels to metres, at an assumed size unless `has_pixel_size`.
        has_pixel_size: Whether the size of a pixel is known or was declared.
        confusion: The confusion matrix of the pixels that both have data for.
        boundary: For buildings, the boundary IoU.
        predicted_pixels: The number of pixels that have a prediction, labelled or not.
        buildings: The matched buildings; None for land cover.
    """

    def __init__(
        self,
        prediction: Prediction,
        truth: AlignedLabels,
        lookup: NDArray[np.uint8],
        *,
        progress: Callable[[float], None],
    ) -> None:
        self._lookup = lookup
        self._prediction = prediction
        self._truth = truth
        self.grid = prediction.grid
        resolution = prediction.resolution
        self.to_meters = Affine.scale(resolution) if resolution else self.grid.metric_transform
        self.has_pixel_size = bool(resolution or self.grid.pixel_size)
        pixel_meters = abs(self.to_meters.determinant) ** 0.5
        self._band_px = min(max(round(_BOUNDARY_METERS / pixel_meters), 1), _MAX_BOUNDARY_PIXELS)
        self.confusion = ConfusionMatrix(len(prediction.classes))
        self.boundary = BoundaryIoU(self._band_px)
        self.predicted_pixels = 0
        self._predicted_buildings = _BuildingCollector(prediction.labels, self.grid)
        self._true_buildings = _BuildingCollector(truth, self.grid)
        # The areas, in pixels, where either side has no data.
        self._ignored_areas: list[shapely.Geometry] = []

        windows = list(self.grid.window.blocks(_WINDOW_SIZE))
        for done, window in enumerate(windows):
            progress(done / len(windows))
            self._add(window)
        self.buildings = self._match_buildings() if prediction.kind == "buildings" else None

    def _add(self, window: Window) -> None:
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

    def _match_buildings(self) -> MatchedBuildings:
        ignored = shapely.STRtree(self._ignored_areas)
        true, is_true_kept = self._clip(self._true_buildings.finish(), ignored)
        whole = self._predicted_buildings.finish()
        predicted, is_kept = self._clip(whole, ignored)
        left_out, is_large = self._clip(whole[~is_kept], shapely.STRtree([]))
        features = self._truth.features
        matches = match_polygons(true[is_true_kept], predicted[is_kept])
        _log.info("%s: %s", self._prediction.path, matches.counts)
        return MatchedBuildings(
            true=true[is_true_kept],
            true_features=features._replace(rows=features.rows[is_true_kept]) if features else None,
            predicted=predicted[is_kept],
            matches=matches,
            unlabelled=left_out[is_large],
            ignored=ignored.geometries,
        )

    def _clip(
        self, polygons: PolygonArray, ignored: shapely.STRtree
    ) -> tuple[PolygonArray, NDArray[np.bool_]]:
        """Return polygons in pixels clipped and in metres, and which are still large enough."""
        extent = self.grid.window.box()
        polygons = polygons.copy()
        crosses_edge = ~shapely.within(polygons, extent)
        polygons[crosses_edge] = shapely.intersection(polygons[crosses_edge], extent)
        for index, ignored_index in ignored.query(polygons, "intersects").T:
            polygons[index] = polygons[index].difference(self._ignored_areas[ignored_index])
        in_meters = transform_geometries(polygons, self.to_meters)
        return in_meters, shapely.area(in_meters) >= PolygonOptions().min_area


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
