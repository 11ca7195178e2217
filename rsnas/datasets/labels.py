"""The ground that vector labels can be trusted to cover.

Pair images with their labels by name.

Vector and raster labels, laid on a scene's grid.
"""

import unicodedata
from abc import ABC, abstractmethod
from collections import defaultdict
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
from rsnas.datasets.classes import LabelSpec, colored
from rsnas.datasets.label_encoding import LabelEncoding, scan_labels
from rsnas.datasets.label_raster import LabelRaster
from rsnas.errors import RsnasError, UsageError
from rsnas.imagery.grid import Grid, Window, transform_geometries
from rsnas.imagery.open import scenes_in
from rsnas.imagery.views import area_mask, rasterize_polygons
from rsnas.records import Notes
from rsnas.utils.paths import Source, require_file, stem
from rsnas.vector.reader import Polygons, is_vector, read_polygons, vectors_in

MARGIN_METERS = 15
# Labels with no chain of neighbouring cells between them were drawn as separate patches.
CELL_METERS = 150


def labelled_hull(polygons: NDArray[Any], grid: Grid) -> shapely.Geometry:
    """The buffered convex hull of each patch of polygons. Both are in the grid's pixels."""
    to_meters = grid.metric_transform
    ground = transform_geometries(polygons, to_meters)
    patches = _patches(shapely.get_coordinates(shapely.centroid(ground)))
    order = np.argsort(patches, kind="stable")
    hulls = shapely.convex_hull(shapely.geometrycollections(ground[order], indices=patches[order]))
    area = shapely.union_all(shapely.buffer(hulls, MARGIN_METERS))
    return transform_geometries(area, ~to_meters)


def _patches(centers: NDArray[np.float64]) -> NDArray[np.int32]:
    cells, cell_of = np.unique(centers // CELL_METERS, axis=0, return_inverse=True)
    pairs = KDTree(cells).query_pairs(1, p=np.inf, output_type="ndarray")
    links = coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(len(cells), len(cells)))
    return connected_components(links, directed=False)[1][cell_of]


_LABEL_ENDINGS = ("", "_label", "_labels", "_mask", ".mask", "_gt")


class LabelFolder:
    """`labels` are the files to choose from: by default, the images in the folder."""

    def __init__(self, path: Path, labels: Iterable[Path] | None = None) -> None:
        self.path = path
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        for label in scenes_in(path) if labels is None else labels:
            self._by_stem[_folded(stem(label))].append(label)

    def candidates(self, image: Source) -> list[Path]:
        """The files that could equally be the image's label."""
        for name in (stem(image) + ending for ending in _LABEL_ENDINGS):
            named = self._by_stem.get(_folded(name), [])
            if found := [path for path in named if not _is_same_file(path, image)]:
                found = [path for path in found if stem(path) == name] or found
                # Nested folders may repeat names; the label then lies in the like-named folder.
                return [
                    path for path in found if path.parent.name == Path(str(image)).parent.name
                ] or found
        return []

    def find(self, image: Source) -> Path | None:
        found = self.candidates(image)
        if len(found) > 1:
            raise RsnasError(f"{image}: both {found[0]} and {found[1]} label it; remove one")
        return found[0] if found else None

    def require(self, image: Source) -> Path:
        label = self.find(image)
        if label is None:
            raise RsnasError(
                f"{image}: has no label in {self.path}; add one named {stem(image)} or "
                f"{stem(image)}_label there, or remove this image"
            )
        return label


def without_labels(images: list[Source]) -> list[Source]:
    """Leave out the label images that lie beside their scenes."""
    keys = [(Path(str(image)).parent, _folded(stem(image))) for image in images]
    labels = {(folder, name + ending) for folder, name in keys for ending in _LABEL_ENDINGS[1:]}
    return [image for image, key in zip(images, keys, strict=True) if key not in labels]


def _folded(name: str) -> str:
    """Windows ignores case, and macOS spells an accent as a letter of its own."""
    return unicodedata.normalize("NFC", name).casefold()


def _is_same_file(one: Path, other: Source) -> bool:
    return (
        isinstance(other, Path)
        and one.name == other.name
        and one.parent.resolve() == other.parent.resolve()
    )


class Labels(NamedTuple):
    classes: NDArray[np.uint8]  # IGNORED where nobody labelled
    instances: NDArray[Any] | None  # a number for each building, 0 elsewhere


class AlignedLabels(ABC):
    """Labels on one grid."""

    area: shapely.Geometry | None = None  # the labelled ground in pixels; None for all of it
    polygons: NDArray[Any] | None = None  # in pixels, where the labels are vectors
    skipped = 0  # features of the file that hold no polygon

    def read(self, window: Window) -> Labels:
        labels = self._draw(window)
        if self.area is not None:
            labels.classes[~area_mask(self.area, window)] = IGNORE_INDEX
        return labels

    @abstractmethod
    def _draw(self, window: Window) -> Labels: ...


class LabelSource(ABC):
    """The labels of any number of scenes."""

    path: Path
    kind: Kind
    classes: tuple[LabelClass, ...]
    notes: Notes

    @abstractmethod
    def align(
        self, image: Source, native: Grid, grid: Grid, area: Polygons | None = None
    ) -> AbstractContextManager[AlignedLabels]:
        """The labels on `grid`, a resampled or cropped form of the image's `native` grid.

        `area` is the labelled ground, if the user gave it.
        """


def open_labels(path: Path, options: LabelSpec, images: Sequence[Source] = ()) -> LabelSource:
    """Open a vector file, a label image, or a folder of either, named like `images`."""
    require_file(path)
    if is_vector(path):
        polygons = read_polygons(path, options.field)
        return VectorLabels(path, options, lambda image: polygons, [polygons])
    folder, paired = None, [path]
    if path.is_dir():
        folder, vectors = LabelFolder(path), LabelFolder(path, vectors_in(path))
        paired = [label for image in images for label in folder.candidates(image)]
        has_vectors = any(map(vectors.candidates, images))
        if has_vectors and (options.field or not paired or _is_imagery(paired[0])):
            return _vector_folder(vectors, options, images)
    if options.field:
        raise UsageError(
            f"--label-field is for vector labels, and {path} has none for these scenes"
        )
    # A broken file in a folder fails its own scene, when it is placed.
    return RasterLabels(path, scan_labels(paired, options, path, path.is_dir()), folder)


def _is_imagery(path: Path) -> bool:
    with LabelRaster(path) as raster:
        return raster.is_imagery()


def _vector_folder(
    folder: LabelFolder, options: LabelSpec, images: Sequence[Source]
) -> "VectorLabels":
    def polygons_of(image: Source) -> Polygons:
        return read_polygons(folder.require(image), options.field, may_be_empty=True)

    def readable() -> Iterator[Polygons]:
        errors = []
        for image in images:
            try:
                yield polygons_of(image)
            except RsnasError as error:
                errors.append(error)  # reported when its scene is placed
        if len(errors) == len(images):
            raise errors[0]

    return VectorLabels(folder.path, options, polygons_of, readable())


class VectorLabels(LabelSource):
    def __init__(
        self,
        path: Path,
        options: LabelSpec,
        polygons_of: Callable[[Source], Polygons],
        every_file: Iterable[Polygons],
    ) -> None:
        """`every_file` is read only to find the classes of a field."""
        self.path, self._polygons_of, self.notes = path, polygons_of, Notes()
        if options.field is None:
            self.kind = options.kind or "buildings"
            self.classes = options.classes or BUILDING_CLASSES
            if len(self.classes) > 2:
                raise UsageError(f"name the field of {path} that holds the class: --label-field")
            self._outside = 0
            return
        values = {v for file in every_file if file.values is not None for v in file.values}
        found = sorted(values, key=lambda text: (len(text) * text.isdigit(), text))
        self.kind, self.classes = "cover", options.classes or colored(found)
        names = [label.name for label in self.classes]
        # The field may hold the classes' names, or their values.
        self._index_of = {
            str(c.value): i for i, c in enumerate(self.classes) if c.value is not None
        }
        self._index_of |= {name: index for index, name in enumerate(names)}
        if not values <= self._index_of.keys() or not 2 <= len(names) < IGNORE_INDEX:
            raise RsnasError(
                f"{path}: the field '{options.field}' holds {', '.join(found[:12])}; it must hold "
                "2 to 254 classes, all of them among --classes if that is given"
            )
        self._outside = IGNORE_INDEX

    @contextmanager
    def align(
        self, image: Source, native: Grid, grid: Grid, area: Polygons | None = None
    ) -> Iterator[AlignedLabels]:
        file = self._polygons_of(image)
        self.notes = Notes({"labels_repaired": file.repaired, "labels_skipped": file.skipped})
        polygons, places = file.on_grid(grid)
        # A scene's own file with no feature in it says that the scene has no buildings.
        is_blank = not len(file.geometry) and not file.skipped
        if not (area or is_blank or shapely.intersects(polygons, grid.window.box()).any()):
            raise file.no_overlap_error(grid, image)
        indices = np.ones(len(places), np.uint8)
        if file.values is not None:
            indices[:] = [self._index_of[value] for value in file.values[places]]
        placed = AlignedPolygons(polygons, indices, self._outside, self.kind)
        placed.skipped = file.skipped
        if area or not is_blank:
            placed.area = area.area_on(grid, image) if area else labelled_hull(polygons, grid)
        yield placed


class AlignedPolygons(AlignedLabels):
    polygons: NDArray[Any]

    def __init__(
        self, polygons: NDArray[Any], indices: NDArray[np.uint8], outside: int, kind: Kind
    ) -> None:
        # Large ones first, so that a polygon drawn inside another stays visible.
        order = np.argsort(-shapely.area(polygons), kind="stable")
        self.polygons, self._kind = polygons[order], kind
        self._class_of = np.r_[outside, indices[order]].astype(np.uint8)
        self._tree = shapely.STRtree(self.polygons)

    def _draw(self, window: Window) -> Labels:
        near = np.sort(self._tree.query(window.box()))
        instances = rasterize_polygons(self.polygons[near], near + 1, window)
        return Labels(self._class_of[instances], instances if self._kind == "buildings" else None)


class RasterLabels(LabelSource):
    def __init__(
        self, path: Path, encoding: LabelEncoding, folder: LabelFolder | None = None
    ) -> None:
        self.path, self._encoding, self._folder = path, encoding, folder
        self.kind, self.classes = encoding.kind, encoding.classes
        self.notes = Notes()
        if encoding.stray_pixels:
            self.notes.add(stray_label_pixels=encoding.stray_pixels)

    @contextmanager
    def align(
        self, image: Source, native: Grid, grid: Grid, area: Polygons | None = None
    ) -> Iterator[AlignedLabels]:
        path = self._folder.require(image) if self._folder else self.path
        with LabelRaster(path, self._encoding.expected) as raster:
            placed = _PlacedRaster(raster, raster.placed_on(native, image), grid, self._encoding)
            placed.area = area.area_on(grid, image) if area else None
            yield placed


class _PlacedRaster(AlignedLabels):
    def __init__(
        self, raster: LabelRaster, place: Grid, grid: Grid, encoding: LabelEncoding
    ) -> None:
        self._raster, self._place, self._grid, self._encoding = raster, place, grid, encoding

    def _draw(self, window: Window) -> Labels:
        codes = self._raster.read(self._place, self._grid.cropped(window))
        classes = self._encoding.decode(codes)
        has_instances = self._encoding.has_instances
        return Labels(classes, np.where(classes == 1, codes, 0) if has_instances else None)
