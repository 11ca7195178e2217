"""Labels that are polygons on a map, or the polygons that `rsnas segment` wrote.

Vector labels seldom cover a whole scene. Unless the user gives the labelled area, it is taken to be
the buffered convex hull of each cluster of polygons, and pixels outside it are ignored.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from rsnas.card import BUILDING_CLASSES, IGNORE_INDEX, Kind, LabelClass
from rsnas.datasets.classes import (
    LabelSpec,
    background_index,
    class_key,
    classes_from_names,
    distinct_names,
    find_class,
)
from rsnas.datasets.label_raster import LabelRaster
from rsnas.datasets.labels import AlignedLabels, FeatureRows, Labels, LabelSource, labelled_area_on
from rsnas.datasets.pairing import LabelFolder, NoLabelsError
from rsnas.errors import RsnasError, UsageError
from rsnas.imagery.grid import Grid, Window, transform_geometries
from rsnas.imagery.views import rasterize_polygons
from rsnas.records import Notes
from rsnas.utils.paths import Source
from rsnas.vector.reader import Polygons, read_polygons

_HULL_BUFFER_METERS = 15
# Polygons with no chain of occupied, neighbouring cells between them were labelled separately.
_CLUSTER_CELL_METERS = 150
# What a point or an open line marks has no known outline, so this much around it is ignored.
_TRACE_BUFFER_METERS = 10
_MAX_VALUES_IN_MESSAGE = 12

_log = logging.getLogger(__name__)


class AlignedPolygons(AlignedLabels):
    """The polygons of a file, which are rasterized a window at a time.

    Args:
        file: The polygons.
        grid: The grid to read them on.
        index_of: The class index of each of the file's values. Without values, it is 1.
        outside: The class index of pixels outside every polygon.
        kind: For buildings, each polygon is also an instance.

    Attributes:
        polygons: Those with a class other than `outside`, in the grid's pixels.
        notes: What was repaired or skipped in the file.
    """

    polygons: NDArray[Any]

    def __init__(
        self, file: Polygons, grid: Grid, *, index_of: dict[str, int], outside: int, kind: Kind
    ) -> None:
        # The labelled area of a small chip depends on the polygons well beyond it.
        margin = 2 * _CLUSTER_CELL_METERS / abs(grid.metric_transform.determinant) ** 0.5
        polygons, in_file = file.on_grid(grid, round(margin))
        indices = np.ones(len(polygons), np.uint8)
        if file.values is not None:
            indices[:] = [index_of[value] for value in file.values[in_file]]
        # Large polygons are rasterized first, so that one inside another stays visible.
        order = np.argsort(-shapely.area(polygons), kind="stable")
        unknown = _around_traces(file.traces_on(grid), polygons, grid)
        kept = order[~np.isin(indices[order], (outside, IGNORE_INDEX))]
        self.polygons = polygons[kept]
        self.features = FeatureRows(file.path, file.rows[in_file[kept]])
        self.skipped = file.skipped
        self.notes = Notes({"labels_repaired": file.repaired, "labels_skipped": file.skipped})
        self._kind = kind
        self._shapes = np.r_[unknown, polygons[order]]
        class_by_id = np.r_[outside, np.full(len(unknown), IGNORE_INDEX), indices[order]]
        self._class_by_id = class_by_id.astype(np.uint8)
        self._instance_by_id = np.r_[np.zeros(1 + len(unknown)), in_file[order] + 1].astype(
            np.int32
        )
        self._tree = shapely.STRtree(self._shapes)

    def _read_unmasked(self, window: Window) -> Labels:
        nearby = np.sort(self._tree.query(window.box()))
        ids = rasterize_polygons(self._shapes[nearby], nearby + 1, window)
        instances = self._instance_by_id[ids] if self._kind == "buildings" else None
        return Labels(self._class_by_id[ids], instances)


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
            self._index_of = {}
            self._outside = 0
            is_unclear = spec.are_classes_assumed and background_index(self.classes) != 0
            if len(self.classes) > 2 or is_unclear:
                raise UsageError(
                    f"name the field of {path} that holds the class with --label-field or, for "
                    "polygons of one class, pass --classes OUTSIDE,INSIDE"
                )
        else:
            values = [text for file in all_files if file.values is not None for text in file.values]
            self.kind = "cover"
            self.classes = spec.classes or classes_from_names(distinct_names(values))
            self._index_of = class_indices(values, self.classes, path)
            self._outside = IGNORE_INDEX
        _log.info("%s: vector labels of %s, in %d classes", path, self.kind, len(self.classes))

    @contextmanager
    def align(
        self, image: Source, native: Grid, grid: Grid, area: Polygons | None = None
    ) -> Iterator[AlignedLabels]:
        """Project an image's polygons onto `grid`, and find the labelled area."""
        file = self._polygons_of(image)
        aligned = AlignedPolygons(
            file, grid, index_of=self._index_of, outside=self._outside, kind=self.kind
        )
        self.notes = aligned.notes
        # A scene's own file without any feature says that the scene has no buildings.
        is_empty = not len(file.geometry) and not file.skipped
        if area:
            aligned.area = labelled_area_on(area, grid, image)
        elif not is_empty:
            aligned.area = _estimate_labelled_area(aligned.polygons, grid)
            if not aligned.area.intersects(grid.window.box()):
                error = file.no_overlap_error(grid, image)
                # A file that is named after the scene is meant to lie on it.
                raise NoLabelsError(str(error)) if file.path == self.path else error
        yield aligned


class SegmentLabels(LabelSource):
    """An output folder of `rsnas segment`, whose polygons the user may have corrected.

    The polygons are the labels. Each scene's mask gives their classes and the labelled area, and
    is itself the labels of a scene without a layer.
    """

    def __init__(self, masks: LabelSource, mask_files: LabelFolder, layers: LabelFolder) -> None:
        self.path = masks.path
        self.kind = masks.kind
        self.classes = masks.classes
        self.notes = Notes()
        self._masks = masks
        self._mask_files = mask_files
        self._layers = layers

    @contextmanager
    def align(
        self, image: Source, native: Grid, grid: Grid, area: Polygons | None = None
    ) -> Iterator[AlignedLabels]:
        """Project an image's polygons onto `grid`, within the valid pixels of its mask."""
        self.notes = Notes()
        layer = self._layers.find(image)
        with self._masks.align(image, native, grid, area) as mask:
            if layer is None:
                yield mask
                return
            with LabelRaster(self._mask_files.require(image)) as raster:
                if not raster.is_intact_cog():
                    raise RsnasError(
                        f"{raster.path}: was saved again after rsnas segment wrote it, so it or "
                        f"{layer.name} may be corrected; name that one, or remove the other"
                    )
            aligned = align_segment_layer(layer, grid, kind=self.kind, classes=self.classes)
            aligned.mask = mask
            aligned.area = mask.area
            self.notes = aligned.notes
            yield aligned


def align_segment_layer(
    path: Path, grid: Grid, *, kind: Kind, classes: tuple[LabelClass, ...]
) -> AlignedPolygons:
    """Open a layer that `rsnas segment` wrote, with the classes of its mask, on a grid."""
    file = read_polygons(path, "class" if kind == "cover" else None, may_be_empty=True)
    index_of = {} if file.values is None else class_indices(file.values, classes, path)
    outside = background_index(classes)
    return AlignedPolygons(file, grid, index_of=index_of, outside=outside, kind=kind)


def class_indices(
    texts: Iterable[str], classes: tuple[LabelClass, ...], path: Path
) -> dict[str, int]:
    """Return the class index of each text of the labels `path`; `IGNORE_INDEX` for an empty one."""
    names = ", ".join(label.name for label in classes[:_MAX_VALUES_IN_MESSAGE])
    if not 2 <= len(classes) < IGNORE_INDEX:
        raise RsnasError(
            f"{path}: holds {len(classes)} classes ({names}), not 2 to 254; check --label-field"
        )
    index_of = {}
    for text in sorted(set(texts)):
        index = find_class(text, classes)
        if index is None and class_key(text):
            raise RsnasError(
                f"{path}: its class '{text}' is not among {names}; rename it, or list it in "
                "--classes"
            )
        index_of[text] = IGNORE_INDEX if index is None else index
    return index_of


def _around_traces(traces: NDArray[Any], polygons: NDArray[Any], grid: Grid) -> NDArray[Any]:
    """Return the ground around the points and lines that mark no polygon. All are in pixels."""
    # A point on a polygon is its entrance or its address, and not one more building.
    on_polygon, _ = shapely.STRtree(polygons).query(shapely.centroid(traces), "dwithin", 1)
    to_meters = grid.metric_transform
    in_meters = transform_geometries(np.delete(traces, on_polygon), to_meters)
    return transform_geometries(shapely.buffer(in_meters, _TRACE_BUFFER_METERS), ~to_meters)


def _estimate_labelled_area(polygons: NDArray[Any], grid: Grid) -> shapely.Geometry:
    """Return the buffered convex hulls of the clusters of polygons. Both are in pixels."""
    if not len(polygons):
        return shapely.Polygon()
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
