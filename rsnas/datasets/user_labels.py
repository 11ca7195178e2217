"""All that a user gives `rsnas finetune` to learn from, and its alignment with each scene."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from rsnas.card import IGNORE_INDEX, Kind
from rsnas.datasets.corrections import Corrections, shapes_on
from rsnas.datasets.labels import AlignedLabels, Labels, LabelSource
from rsnas.datasets.pairing import NoLabelsError
from rsnas.errors import RsnasError
from rsnas.imagery.grid import Grid, Window, transform_geometries
from rsnas.imagery.views import area_mask
from rsnas.records import Notes
from rsnas.utils.paths import Source
from rsnas.vector.reader import Polygons

# The estimated labelled area reaches well beyond the outermost labels, where their unlabelled
# neighbours stand. No ground this close to its edge is background.
_HULL_MARGIN_METERS = 12


class ClassLabels(NamedTuple):
    """A file or folder of `--labels`, and a table of shape (256,) from its classes to a model's."""

    source: LabelSource
    lookup: NDArray[np.uint8]


class CorrectionFile(NamedTuple):
    """One file of corrections.

    Attributes:
        given: The path that the user gave, which may be its folder.
        shapes: Its contents.
        adds: Whether they are buildings to add, and not to remove.
        scenes: The scenes that it is named after. Without any, its coordinates place it.
        is_counted: Whether the record counts its shapes.
    """

    given: Path
    shapes: Polygons
    adds: bool
    scenes: Sequence[Source]
    is_counted: bool = True


class _AlignedFile(NamedTuple):
    labels: AlignedLabels
    lookup: NDArray[np.uint8]
    hull: shapely.Geometry | None  # the labelled area without its margin, if it is estimated


@dataclass(frozen=True)
class SceneLabels:
    """The labels and corrections of one scene, on the grid that a model sees."""

    kind: Kind
    files: Sequence[_AlignedFile]
    corrections: Corrections

    def may_label(self, window: Window) -> bool:
        """Return whether `read` may find a label in a window."""
        areas = (file.labels.area for file in self.files)
        return any(area is None or area.intersects(window.box()) for area in areas)

    def is_estimated(self, window: Window) -> bool:
        """Return whether only the hull of some polygons says that a window is fully labelled."""
        areas = [file.labels.area for file in self.files if file.hull is not None]
        return any(shapely.intersects(area, window.box()) for area in areas)

    def read(self, window: Window) -> Labels:
        """Merge the files of `--labels`. The later counts, but a building outranks background."""
        classes = np.full(window.shape, IGNORE_INDEX, np.uint8)
        ids = np.zeros(window.shape, np.int64)
        has_instances = True
        for number, (labels, lookup, hull) in enumerate(self.files):
            own_classes, instances = labels.read(window)
            own_classes = lookup[own_classes]
            is_used = own_classes != IGNORE_INDEX
            if self.kind == "buildings":
                may_be_background = classes != 1
                if hull is not None:
                    may_be_background &= area_mask(hull, window)
                is_used &= (own_classes == 1) | may_be_background
            classes[is_used] = own_classes[is_used]
            if instances is not None:
                ids[is_used] = instances[is_used].astype(np.int64) * len(self.files) + number
            elif is_used.any():
                has_instances = False
        return Labels(classes, ids if has_instances else None)


@dataclass
class UserLabels:
    """The labels and corrections of all scenes. It counts those that lie on the aligned ones.

    Attributes:
        kind: What the model predicts.
        labels: The values of `--labels`.
        labelled_area: The value of `--labelled-area`.
        corrections: The files of `--add`, `--remove` and `--edited`.
        scene_count: The number of scenes.
        counts: The shapes so far, under "labelled", "added" and "removed". One that lies on
            several scenes counts on the one that holds its middle.
        notes: What was repaired or skipped in the files.
    """

    kind: Kind
    labels: Sequence[ClassLabels]
    labelled_area: Polygons | None
    corrections: Sequence[CorrectionFile]
    scene_count: int
    counts: dict[str, int] = field(default_factory=dict)
    notes: Notes = field(default_factory=Notes)
    _used: set[Path] = field(default_factory=set)
    _misses: dict[Path, RsnasError] = field(default_factory=dict)

    @contextmanager
    def align(self, scene: Source, native: Grid, grid: Grid) -> Iterator[SceneLabels]:
        """Open the labels of a scene, which may have none, on `grid`."""
        with ExitStack() as stack:
            files = []
            for source, lookup in self.labels:
                try:
                    labels = stack.enter_context(
                        source.align(scene, native, grid, self.labelled_area)
                    )
                except NoLabelsError as error:
                    self._misses.setdefault(source.path, error)
                    continue
                self._used.add(source.path)
                self.notes = self.notes.merge(source.notes)
                if labels.polygons is not None:
                    self._count("labelled", labels.polygons, grid)
                files.append(_AlignedFile(labels, lookup, self._hull(labels, grid)))
            yield SceneLabels(self.kind, files, self._align_corrections(scene, grid))

    def require_all_used(self) -> None:
        """Refuse a file or folder that lay on none of the scenes, once all have been aligned."""
        for path, error in self._misses.items():
            if path not in self._used:
                raise error

    def _hull(self, labels: AlignedLabels, grid: Grid) -> shapely.Geometry | None:
        if self.labelled_area or labels.area is None or self.kind != "buildings":
            return None
        in_meters = transform_geometries(labels.area, grid.metric_transform)
        return transform_geometries(in_meters.buffer(-_HULL_MARGIN_METERS), ~grid.metric_transform)

    def _align_corrections(self, scene: Source, grid: Grid) -> Corrections:
        files = [file for file in self.corrections if self._lies_on(file, scene, grid)]
        if self.corrections:
            counted = _corrections_on(grid, [file for file in files if file.is_counted])
            self._count("added", counted.added, grid)
            self._count("removed", counted.removed, grid)
        return _corrections_on(grid, files)

    def _lies_on(self, file: CorrectionFile, scene: Source, grid: Grid) -> bool:
        given, shapes, adds, scenes, _ = file
        is_empty = not len(shapes.geometry) + len(shapes.traces)
        if is_empty or (scenes and scene not in scenes):
            return False
        if not scenes and grid.crs is None and self.scene_count > 1:
            miss = RsnasError(
                f"{shapes.path}: the images have no CRS, so it may belong to any of them; name it "
                "after its image"
            )
        elif len(shapes_on(shapes, grid, traces=not adds)):
            self._used.add(given)
            return True
        else:
            miss = _no_overlap_error(shapes, grid, scene)
        self._misses.setdefault(given, miss)
        return False

    def _count(self, name: str, shapes: NDArray[Any], grid: Grid) -> None:
        x, y = shapely.get_coordinates(shapely.centroid(shapes)).T
        is_inside = (x >= 0) & (x < grid.width) & (y >= 0) & (y < grid.height)
        self.counts[name] = self.counts.get(name, 0) + int(is_inside.sum())


def _corrections_on(grid: Grid, files: Sequence[CorrectionFile]) -> Corrections:
    added = [file.shapes for file in files if file.adds]
    removed = [file.shapes for file in files if not file.adds]
    return Corrections(grid, added, removed)


def _no_overlap_error(file: Polygons, grid: Grid, scene: Source) -> RsnasError:
    if len(file.geometry):
        return file.no_overlap_error(grid, scene)
    return RsnasError(
        f"{file.path}: none of its points lies on {scene}; check that both show the same place "
        "and that each has the right CRS"
    )
