"""Open the two sides of an evaluation, a prediction and its ground truth, on one grid."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Protocol

import numpy as np
import shapely
from affine import Affine
from numpy.typing import NDArray
from rasterio.crs import CRS

from rsnas.card import BUILDING_CLASSES, IGNORE_INDEX, Kind, LabelClass
from rsnas.datasets.classes import LabelSpec, find_class, unnamed_class
from rsnas.datasets.label_files import open_labels
from rsnas.datasets.label_raster import LabelRaster
from rsnas.datasets.labels import AlignedLabels
from rsnas.datasets.vector_labels import align_segment_layer
from rsnas.errors import RsnasError
from rsnas.imagery.grid import Grid
from rsnas.imagery.open import MASK_ENDING
from rsnas.vector.annotations import is_annotation_file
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
        extent: What defined the area that is evaluated, in words.
        resolution: The pixel size in metres that the user declared, if the grid has none.
    """

    path: Path
    grid: Grid
    kind: Kind
    classes: tuple[LabelClass, ...]
    labels: AlignedLabels
    extent: str
    resolution: float | None = None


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
        if self.spec.classes:
            return self.spec
        return replace(self.spec, kind="cover", classes=predicted.classes, are_classes_assumed=True)

    def match_classes(
        self, labels: HasClasses, path: Path, predicted: HasClasses
    ) -> NDArray[np.uint8]:
        """Pair the classes of the labels with those of the prediction at `path`, by name.

        Returns:
            A lookup table of shape (256,), from the labels' class indices to the prediction's.
        """
        if labels.kind != predicted.kind:
            remedy = "check the paths and --classes"
            if predicted.kind == "buildings":
                remedy = "check the paths, or pass --kind buildings if the labels show buildings"
            raise RsnasError(
                f"{self.path}: holds {_list_classes(labels)}, but {path} has "
                f"{_list_classes(predicted)}; {remedy}"
            )
        lookup = np.full(256, IGNORE_INDEX, np.uint8)
        for index, label in enumerate(labels.classes):
            match = find_class(label.name, predicted.classes)
            if match is None:
                # A model that was trained without --classes knows only the values.
                value = index if label.value is None else label.value
                match = find_class(unnamed_class(value), predicted.classes)
            if match is None:
                raise RsnasError(
                    f"{self.path}: has the class '{label.name}', which {path} lacks; in --classes, "
                    f"name the classes as its own: {_list_classes(predicted)}"
                )
            lookup[index] = match
        return lookup

    @contextmanager
    def align(self, prediction: Prediction) -> Iterator[tuple[AlignedLabels, NDArray[np.uint8]]]:
        """Open the labels of a prediction's scene on its grid, with their `match_classes` table."""
        labels = self._open(self.spec_for(prediction.path, prediction))
        lookup = self.match_classes(labels, prediction.path, prediction)
        is_by_name = self.path.is_dir() or is_annotation_file(self.path)
        name = _scene_name(prediction.path) if is_by_name else prediction.path
        with labels.align(name, prediction.grid, prediction.grid, self._labelled_area) as aligned:
            yield aligned, lookup


def mask_of(prediction: Path) -> Path:
    """Return a mask itself, and for polygons where `rsnas segment` writes their mask."""
    return (
        prediction.with_name(prediction.stem + MASK_ENDING) if is_vector(prediction) else prediction
    )


@contextmanager
def open_prediction(path: Path, truth: GroundTruth) -> Iterator[Prediction]:
    """Open a mask or a polygon file.

    Polygons cover the extent of the mask beside them or, without one, their bounding box.
    """
    has_polygons = is_vector(path)
    mask_path = mask_of(path)
    if not mask_path.exists():
        yield _polygons_without_mask(path, truth)
        return
    with LabelRaster(mask_path) as raster:
        grid = raster.grid
        # A mask that rsnas wrote names its own classes. Any other is read as the labels are.
        spec = LabelSpec() if raster.classes else replace(truth.spec, field=None, encoding=None)
    source = open_labels(mask_path, spec)
    with source.align(mask_path, grid, grid) as mask:
        labels = mask
        if has_polygons:
            labels = align_segment_layer(path, grid, kind=source.kind, classes=source.classes)
            labels.mask = mask
        yield Prediction(
            path=path,
            grid=grid,
            kind=source.kind,
            classes=source.classes,
            labels=labels,
            extent=mask_path.name,
        )


def _polygons_without_mask(path: Path, truth: GroundTruth) -> Prediction:
    """Take polygons for buildings, on the grid of a ground-truth raster or else on a new one."""
    polygons = read_polygons(path, may_be_empty=True)
    needs_mask = truth.spec.classes or truth.spec.field or is_annotation_file(truth.path)
    if needs_mask or not len(polygons.geometry):
        raise RsnasError(
            f"{path}: without {path.stem}{MASK_ENDING} beside it, its extent and classes are "
            "unknown; put back the mask that rsnas segment wrote"
        )
    grid = _grid_around(polygons)
    if not is_vector(truth.path) and not truth.path.is_dir():
        with LabelRaster(truth.path) as raster:
            grid = raster.grid
    labels = align_segment_layer(path, grid, kind="buildings", classes=BUILDING_CLASSES)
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
        extent="the polygons' bounding box",
    )


def _grid_around(polygons: Polygons) -> Grid:
    """Return a grid over the polygons' bounding box. Without a CRS, a unit is a pixel."""
    left, bottom, right, top = shapely.total_bounds(polygons.geometry)
    crs = CRS.from_user_input(polygons.crs) if polygons.crs else None
    transform = Affine(right - left, 0, left, 0, bottom - top, top)
    if crs is None:
        # The rows count up with y, so that pixel coordinates of either sign fall on them.
        first_row = -top if polygons.has_negative_rows and top <= 0 else bottom
        transform = Affine(right - left, 0, left, 0, top - bottom, first_row)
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
