"""Open the two sides of an evaluation, a prediction and its ground truth, on one grid."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Protocol

import numpy as np
import shapely
from affine import Affine
from rasterio.crs import CRS

from rsnas.card import BUILDING_CLASSES, IGNORE_INDEX, Kind, LabelClass
from rsnas.datasets.classes import LabelSpec
from rsnas.datasets.label_raster import LabelRaster
from rsnas.datasets.labels import AlignedLabels, AlignedPolygons, open_labels
from rsnas.errors import RsnasError
from rsnas.imagery.grid import Grid
from rsnas.imagery.open import MASK_ENDING
from rsnas.vector.reader import Polygons, is_vector, read_polygons

# Polygons that come without a mask have no grid. They are rasterized at this pixel size.
_RASTERIZED_PIXEL_METERS = 0.25
_MAX_RASTERIZED_SIDE = 40_000
_MAX_LISTED_CLASSES = 6


class HasClasses(Protocol):
    """Anything that says what its classes are: labels, a prediction or a model card."""

    @property
    def kind(self) -> Kind:
        """Whether the classes are separate buildings or land cover."""

    @property
    def classes(self) -> tuple[LabelClass, ...]:
        """The classes, in the order of their indices."""


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """A mask or polygon file that is to be evaluated.

    Attributes:
        path: The file.
        grid: The grid on which it is compared with the ground truth.
        kind: `buildings` or `cover`.
        classes: Its classes.
        labels: Its content, on `grid`.
        nodata_mask: For polygons, the mask beside them, which shows where there was no imagery.
        extent: What defined the area that is evaluated, in words.
    """

    path: Path
    grid: Grid
    kind: Kind
    classes: tuple[LabelClass, ...]
    labels: AlignedLabels
    nodata_mask: AlignedLabels | None
    extent: str


class GroundTruth:
    """Labels that are read once, however many predictions are compared with them.

    Args:
        path: A vector file, a label image, or a folder of either.
        spec: What the user says about the labels.
        labelled_area: A vector file of the area that is fully labelled.
        predictions: All the files to evaluate. A folder's labels are paired with them by name.

    Attributes:
        path: As given.
        spec: As given.
    """

    def __init__(
        self,
        path: Path,
        spec: LabelSpec,
        *,
        labelled_area: Path | None,
        predictions: Sequence[Path],
    ) -> None:
        self.path = path
        self.spec = spec
        self._labelled_area = read_polygons(labelled_area) if labelled_area else None
        scenes = [_scene_name(prediction) for prediction in predictions]
        self._open = cache(partial(open_labels, path, images=scenes))

    def spec_for(self, path: Path, predicted: HasClasses) -> LabelSpec:
        """Return how to read the labels for the prediction or model at `path`.

        Land cover is read with the predicted classes, unless the user named others.
        """
        if predicted.kind != "cover":
            return self.spec
        if self.spec.kind == "buildings":
            raise RsnasError(
                f"{path}: is of land cover, so --kind buildings does not apply; drop it"
            )
        return replace(self.spec, kind="cover", classes=self.spec.classes or predicted.classes)

    def check_classes(self, labels: HasClasses, path: Path, predicted: HasClasses) -> None:
        """Refuse labels of another kind or number of classes than the prediction at `path`."""
        if labels.kind == predicted.kind and len(labels.classes) == len(predicted.classes):
            return
        remedy = "check the paths and --classes"
        if predicted.kind == "buildings":
            remedy = "check the paths, or pass --kind buildings if each value is one building"
        raise RsnasError(
            f"{self.path}: holds {_list_classes(labels)}, but {path} has "
            f"{_list_classes(predicted)}; {remedy}"
        )

    def align(self, prediction: Prediction) -> AbstractContextManager[AlignedLabels]:
        """Open the labels of a prediction's scene, on the prediction's grid."""
        labels = self._open(self.spec_for(prediction.path, prediction))
        self.check_classes(labels, prediction.path, prediction)
        name = _scene_name(prediction.path) if self.path.is_dir() else prediction.path
        return labels.align(name, prediction.grid, prediction.grid, area=self._labelled_area)


@contextmanager
def open_prediction(path: Path, truth: GroundTruth) -> Iterator[Prediction]:
    """Open a mask or a polygon file.

    Polygons cover the extent of the mask beside them or, without one, their bounding box.
    """
    has_polygons = is_vector(path)
    mask_path = path.with_name(path.stem + MASK_ENDING) if has_polygons else path
    if not mask_path.exists():
        yield _polygons_without_mask(path, truth)
        return
    with LabelRaster(mask_path) as raster:
        grid = raster.grid
        # A mask that rsnas wrote names its own classes. Any other is read as the labels are.
        spec = LabelSpec() if raster.classes else replace(truth.spec, field=None)
    source = open_labels(mask_path, spec)
    with source.align(mask_path, grid, grid) as mask:
        labels = mask
        if has_polygons:
            labels = _align_polygons(path, grid, kind=source.kind, classes=source.classes)
        yield Prediction(
            path=path,
            grid=grid,
            kind=source.kind,
            classes=source.classes,
            labels=labels,
            nodata_mask=mask if has_polygons else None,
            extent=mask_path.name,
        )


def _polygons_without_mask(path: Path, truth: GroundTruth) -> Prediction:
    """Take polygons for buildings, on the grid of a ground-truth raster or else on a new one."""
    polygons = read_polygons(path, may_be_empty=True)
    if truth.spec.classes or truth.spec.field or not len(polygons.geometry):
        raise RsnasError(
            f"{path}: without {path.stem}{MASK_ENDING} beside it, its extent and classes are "
            "unknown; put back the mask that rsnas segment wrote"
        )
    grid = _grid_around(polygons)
    if not is_vector(truth.path) and not truth.path.is_dir():
        with LabelRaster(truth.path) as raster:
            grid = raster.grid
    labels = _align_polygons(path, grid, kind="buildings", classes=BUILDING_CLASSES)
    if len(labels.polygons):
        labels.area = shapely.box(*shapely.total_bounds(labels.polygons))
    else:
        labels.area = shapely.Polygon()
    return Prediction(
        path=path,
        grid=grid,
        kind="buildings",
        classes=BUILDING_CLASSES,
        labels=labels,
        nodata_mask=None,
        extent="the polygons' bounding box",
    )


def _align_polygons(
    path: Path, grid: Grid, *, kind: Kind, classes: tuple[LabelClass, ...]
) -> AlignedPolygons:
    class_field = "class" if kind == "cover" else None
    features = read_polygons(path, class_field, may_be_empty=True)
    polygons, feature_indices = features.on_grid(grid)
    class_indices = np.ones(len(polygons), np.uint8)
    if features.values is not None:
        names = [label.name for label in classes]
        if unknown := set(features.values) - set(names):
            raise RsnasError(f"{path}: its class '{min(unknown)}' is not in its mask; rename it")
        class_indices[:] = [names.index(name) for name in features.values[feature_indices]]
    outside = 0 if classes[0].name == "background" else IGNORE_INDEX
    return AlignedPolygons(polygons, class_indices, outside, kind=kind)


def _grid_around(polygons: Polygons) -> Grid:
    """Return a north-up grid over the polygons' bounding box. Without a CRS, a unit is a pixel."""
    left, bottom, right, top = shapely.total_bounds(polygons.geometry)
    crs = CRS.from_user_input(polygons.crs) if polygons.crs else None
    transform = Affine(right - left, 0, left, 0, bottom - top, top)
    one_pixel = Grid(1, 1, transform, crs=crs)
    if one_pixel.pixel_size:
        size = np.divide(one_pixel.pixel_size, _RASTERIZED_PIXEL_METERS)
    else:
        size = np.array([right - left, top - bottom])
    width, height = np.clip(np.round(size), 1, _MAX_RASTERIZED_SIDE).astype(int).tolist()
    return one_pixel.resized(width, height)


def _scene_name(prediction: Path) -> Path:
    """Return a prediction's path with the stem of its scene, by which it pairs with its labels."""
    return prediction.parent / (prediction.stem.removesuffix(".mask") + prediction.suffix)


def _list_classes(source: HasClasses) -> str:
    return ", ".join(label.name for label in source.classes[:_MAX_LISTED_CLASSES])
