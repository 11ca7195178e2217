"""Open vector or raster labels, and align them with a scene's grid.

`open_labels` returns a `LabelSource` for any number of scenes. Its `align` gives the
`AlignedLabels` of one scene, which are rasterized or resampled a window at a time.

Vector labels seldom cover a whole scene. Unless the user gives the labelled area, it is taken to be
the buffered convex hull of each cluster of polygons, and pixels outside it are ignored.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from rsnas.card import BUILDING_CLASSES, IGNORE_INDEX, Kind, LabelClass
from rsnas.datasets.classes import LabelSpec, classes_from_names
from rsnas.datasets.label_encoding import LabelEncoding, scan_labels
from rsnas.datasets.label_raster import LabelRaster
from rsnas.datasets.pairing import LabelFolder
from rsnas.errors import RsnasError, UsageError
from rsnas.imagery.grid import Grid, Window, transform_geometries
from rsnas.imagery.views import area_mask, rasterize_polygons
from rsnas.records import Notes
from rsnas.utils.paths import Source, require_file
from rsnas.vector.reader import Polygons, is_vector, read_polygons, vectors_in

_HULL_BUFFER_METERS = 15
# Polygons with no chain of occupied, neighbouring cells between them were labelled separately.
_CLUSTER_CELL_METERS = 150
_MAX_VALUES_IN_MESSAGE = 12

_log = logging.getLogger(__name__)


class Labels(NamedTuple):
    """The labels of a window, as arrays of shape (height, width).

    Attributes:
        classes: Class indices; `IGNORE_INDEX` where there is no label.
        instances: An ID for each building, and 0 elsewhere; None if the labels have no instances.
    """

    classes: NDArray[np.uint8]
    instances: NDArray[Any] | None


class AlignedLabels(ABC):
    """Labels on one grid.

    Attributes:
        area: The labelled area, in the grid's pixels; None for the whole grid.
        polygons: The label polygons, in the grid's pixels; None for raster labels.
        skipped: The number of features in the label file that have no polygon or no class.
    """

    area: shapely.Geometry | None = None
    polygons: NDArray[Any] | None = None
    skipped = 0

    def read(self, window: Window) -> Labels:
        """Return the labels of a window, with `IGNORE_INDEX` outside the labelled area."""
        labels = self._read_unmasked(window)
        if self.area is not None:
            labels.classes[~area_mask(self.area, window)] = IGNORE_INDEX
        return labels

    @abstractmethod
    def _read_unmasked(self, window: Window) -> Labels: ...


class LabelSource(ABC):
    """The labels of any number of scenes.

    Attributes:
        path: The label file or folder.
        kind: Whether the labels show buildings or land cover.
        classes: The classes, in the order of their indices.
        notes: What was repaired or ignored in the labels that were aligned last.
    """

    path: Path
    kind: Kind
    classes: tuple[LabelClass, ...]
    notes: Notes

    @abstractmethod
    def align(
        self, image: Source, native: Grid, grid: Grid, area: Polygons | None = None
    ) -> AbstractContextManager[AlignedLabels]:
        """Open the labels of one image.

        Args:
            image: The image, whose name selects its label file in a folder.
            native: The image's own grid.
            grid: The grid to read the labels on: `native`, perhaps resampled or cropped.
            area: The labelled area, if the user gave it.
        """


def open_labels(path: Path, spec: LabelSpec, images: Sequence[Source] = ()) -> LabelSource:
    """Open a vector file, a label image, or a folder of either.

    Args:
        path: The file or folder.
        spec: What the user says about the labels.
        images: The images that the files of a folder are named after.
    """
    require_file(path)
    if is_vector(path):
        polygons = read_polygons(path, spec.field)
        return VectorLabels(path, spec, polygons_of=lambda image: polygons, all_files=[polygons])

    raster_folder = None
    rasters = [path]
    if path.is_dir():
        raster_folder = LabelFolder(path)
        vector_folder = LabelFolder(path, vectors_in(path))
        rasters = [label for image in images for label in raster_folder.candidates(image)]
        has_vectors = any(vector_folder.candidates(image) for image in images)
        # Rasters that are named after the images may be the imagery itself, beside its polygons.
        if has_vectors and (spec.field or not rasters or _looks_like_imagery(rasters[0])):
            return _open_vector_folder(vector_folder, spec, images)
    if spec.field:
        raise UsageError(
            f"--label-field is for vector labels, and {path} has none for these scenes"
        )
    # A broken file in a folder fails only its own scene, when that is aligned.
    encoding = scan_labels(rasters, spec, path, skip_broken=path.is_dir())
    return RasterLabels(path, encoding, raster_folder)


class VectorLabels(LabelSource):
    """Polygon labels, in one file or in a file for each scene.

    Without `spec.field`, every polygon is class 1, on a background of class 0. With it, the field
    holds each polygon's class, and pixels outside the polygons are ignored.

    Args:
        path: The label file or folder.
        spec: What the user says about the labels.
        polygons_of: Returns the polygons for an image.
        all_files: The polygons of every file. They are read only to find a field's classes.
    """

    def __init__(
        self,
        path: Path,
        spec: LabelSpec,
        *,
        polygons_of: Callable[[Source], Polygons],
        all_files: Iterable[Polygons],
    ) -> None:
        self.path = path
        self.notes = Notes()
        self._polygons_of = polygons_of
        if spec.field is None:
            self.kind = spec.kind or "buildings"
            self.classes = spec.classes or BUILDING_CLASSES
            self._outside = 0
            if len(self.classes) > 2:
                raise UsageError(f"name the field of {path} that holds the class: --label-field")
        else:
            self.kind = "cover"
            self.classes, self._index_of = _field_classes(path, spec, all_files)
            self._outside = IGNORE_INDEX
        _log.info("%s: vector labels of %s, in %d classes", path, self.kind, len(self.classes))

    @contextmanager
    def align(
        self, image: Source, native: Grid, grid: Grid, area: Polygons | None = None
    ) -> Iterator[AlignedLabels]:
        """Project an image's polygons onto `grid`, and find the labelled area."""
        file = self._polygons_of(image)
        self.notes = Notes({"labels_repaired": file.repaired, "labels_skipped": file.skipped})
        polygons, feature_indices = file.on_grid(grid)
        # A scene's own file without any feature says that the scene has no buildings.
        is_empty = not len(file.geometry) and not file.skipped
        if not (area or is_empty or shapely.intersects(polygons, grid.window.box()).any()):
            raise file.no_overlap_error(grid, image)

        indices = np.ones(len(feature_indices), np.uint8)
        if file.values is not None:
            indices[:] = [self._index_of[value] for value in file.values[feature_indices]]
        aligned = AlignedPolygons(polygons, indices, outside=self._outside, kind=self.kind)
        aligned.skipped = file.skipped
        if area:
            aligned.area = area.area_on(grid, image)
        elif not is_empty:
            aligned.area = _estimate_labelled_area(polygons, grid)
        yield aligned


class AlignedPolygons(AlignedLabels):
    """Polygons that are rasterized a window at a time.

    Args:
        polygons: The polygons, in the grid's pixels.
        indices: The class index of each.
        outside: The class index of pixels outside every polygon.
        kind: For buildings, each polygon is also an instance.
    """

    polygons: NDArray[Any]

    def __init__(
        self, polygons: NDArray[Any], indices: NDArray[np.uint8], outside: int, kind: Kind
    ) -> None:
        # Large polygons are rasterized first, so that one inside another stays visible.
        order = np.argsort(-shapely.area(polygons), kind="stable")
        self.polygons = polygons[order]
        self._kind = kind
        self._class_by_id = np.r_[outside, indices[order]].astype(np.uint8)
        self._tree = shapely.STRtree(self.polygons)

    def _read_unmasked(self, window: Window) -> Labels:
        nearby = np.sort(self._tree.query(window.box()))
        ids = rasterize_polygons(self.polygons[nearby], nearby + 1, window)
        return Labels(self._class_by_id[ids], ids if self._kind == "buildings" else None)


class RasterLabels(LabelSource):
    """Label images with one encoding: the file `path`, or a file of `folder` for each scene."""

    def __init__(
        self, path: Path, encoding: LabelEncoding, folder: LabelFolder | None = None
    ) -> None:
        self.path = path
        self.kind = encoding.kind
        self.classes = encoding.classes
        self.notes = Notes()
        if encoding.stray_pixels:
            self.notes.add(stray_label_pixels=encoding.stray_pixels)
        self._encoding = encoding
        self._folder = folder

    @contextmanager
    def align(
        self, image: Source, native: Grid, grid: Grid, area: Polygons | None = None
    ) -> Iterator[AlignedLabels]:
        """Open an image's label raster, to be resampled onto `grid`."""
        path = self._folder.require(image) if self._folder else self.path
        with LabelRaster(path, self._encoding.expected_classes) as raster:
            label_grid = raster.effective_grid(native, image)
            aligned = _AlignedRaster(raster, self._encoding, source=label_grid, target=grid)
            if area:
                aligned.area = area.area_on(grid, image)
            yield aligned


class _AlignedRaster(AlignedLabels):
    """A label raster on the grid `source`, which is resampled to `target` a window at a time."""

    def __init__(
        self, raster: LabelRaster, encoding: LabelEncoding, *, source: Grid, target: Grid
    ) -> None:
        self._raster = raster
        self._encoding = encoding
        self._source = source
        self._target = target

    def _read_unmasked(self, window: Window) -> Labels:
        codes = self._raster.read(self._source, self._target.cropped(window))
        classes = self._encoding.decode(codes)
        instances = np.where(classes == 1, codes, 0) if self._encoding.has_instances else None
        return Labels(classes, instances)


def _looks_like_imagery(path: Path) -> bool:
    with LabelRaster(path) as raster:
        return raster.looks_like_imagery()


def _open_vector_folder(
    folder: LabelFolder, spec: LabelSpec, images: Sequence[Source]
) -> VectorLabels:
    def polygons_of(image: Source) -> Polygons:
        return read_polygons(folder.require(image), spec.field, may_be_empty=True)

    def readable_files() -> Iterator[Polygons]:
        errors = []
        for image in images:
            try:
                yield polygons_of(image)
            except RsnasError as error:
                # It fails only its own scene, when that is aligned.
                errors.append(error)
        if len(errors) == len(images):
            raise errors[0]

    return VectorLabels(folder.path, spec, polygons_of=polygons_of, all_files=readable_files())


def _field_classes(
    path: Path, spec: LabelSpec, files: Iterable[Polygons]
) -> tuple[tuple[LabelClass, ...], dict[str, int]]:
    """Return the classes of `spec.field`, and the class index for each text that it may hold."""
    distinct = {value for file in files if file.values is not None for value in file.values}
    values = sorted(distinct, key=_names_then_numbers)
    classes = spec.classes or classes_from_names(values)
    # The field may hold the classes' values or their names.
    index_of = {
        str(label.value): index for index, label in enumerate(classes) if label.value is not None
    }
    index_of |= {label.name: index for index, label in enumerate(classes)}
    if not distinct <= index_of.keys() or not 2 <= len(classes) < IGNORE_INDEX:
        shown = ", ".join(values[:_MAX_VALUES_IN_MESSAGE])
        raise RsnasError(
            f"{path}: the field '{spec.field}' holds {shown}; it must hold 2 to 254 classes, all "
            "of them among --classes if that is given"
        )
    return classes, index_of


def _names_then_numbers(text: str) -> tuple[int, str]:
    """Return a sort key that puts "2" before "10"."""
    return len(text) if text.isdigit() else 0, text


def _estimate_labelled_area(polygons: NDArray[Any], grid: Grid) -> shapely.Geometry:
    """Return the buffered convex hulls of the clusters of polygons. Both are in pixels."""
    to_meters = grid.metric_transform
    in_meters = transform_geometries(polygons, to_meters)
    cluster_ids = _cluster(shapely.get_coordinates(shapely.centroid(in_meters)))
    order = np.argsort(cluster_ids, kind="stable")
    clusters = shapely.geometrycollections(in_meters[order], indices=cluster_ids[order])
    area = shapely.union_all(shapely.buffer(shapely.convex_hull(clusters), _HULL_BUFFER_METERS))
    return transform_geometries(area, ~to_meters)


def _cluster(points: NDArray[np.float64]) -> NDArray[np.int32]:
    """Cluster points of shape (n, 2), in metres, by the 8-connected cells that they occupy."""
    cells, cell_ids = np.unique(points // _CLUSTER_CELL_METERS, axis=0, return_inverse=True)
    neighbors = KDTree(cells).query_pairs(1, p=np.inf, output_type="ndarray")
    graph = coo_array((np.ones(len(neighbors)), tuple(neighbors.T)), shape=(len(cells), len(cells)))
    _, cluster_of_cell = connected_components(graph, directed=False)
    return cluster_of_cell[cell_ids]
