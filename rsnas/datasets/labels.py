"""Labels that are aligned with a scene's grid, and those that come from label images.

A `LabelSource` holds the labels of any number of scenes. Its `align` gives the `AlignedLabels` of
one scene, which are rasterized or resampled a window at a time.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from rsnas.card import IGNORE_INDEX, Kind, LabelClass
from rsnas.datasets.label_encoding import LabelEncoding
from rsnas.datasets.label_raster import LabelRaster
from rsnas.datasets.pairing import LabelFolder, NoLabelsError
from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.views import area_mask
from rsnas.records import Notes
from rsnas.utils.paths import Source
from rsnas.vector.reader import NoOverlapError, Polygons


class Labels(NamedTuple):
    """The labels of a window, as arrays of shape (height, width).

    Attributes:
        classes: Class indices; `IGNORE_INDEX` where there is no label.
        instances: An ID for each building, and 0 elsewhere; None if the labels have no instances.
            A building of one label file has the same ID on any grid.
    """

    classes: NDArray[np.uint8]
    instances: NDArray[Any] | None


class FeatureRows(NamedTuple):
    """Some features of a vector file, by their rows from 0."""

    path: Path
    rows: NDArray[np.intp]


class AlignedLabels(ABC):
    """Labels on one grid.

    Attributes:
        area: The labelled area, in the grid's pixels; None for the whole grid.
        polygons: The label polygons, in the grid's pixels; None for raster labels.
        features: Which feature of which file each of `polygons` is a part of.
        skipped: The number of features in the label file that have no polygon or no class.
        mask: For the polygons of `rsnas segment`, their mask, which shows where imagery was.
    """

    area: shapely.Geometry | None = None
    polygons: NDArray[Any] | None = None
    features: FeatureRows | None = None
    skipped = 0
    mask: "AlignedLabels | None" = None

    def read(self, window: Window) -> Labels:
        """Return the labels of a window, with `IGNORE_INDEX` outside the labelled area."""
        labels = self._read_unmasked(window)
        if self.area is not None:
            labels.classes[~area_mask(self.area, window)] = IGNORE_INDEX
        if self.mask is not None:
            labels.classes[self.mask.read(window).classes == IGNORE_INDEX] = IGNORE_INDEX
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

        Raises:
            NoLabelsError: If the labels or the area leave this image out.
        """


def labelled_area_on(area: Polygons, grid: Grid, image: Source) -> shapely.Geometry:
    """Return the part of an image's grid that `--labelled-area` covers, in pixels."""
    try:
        return area.area_on(grid, image)
    except NoOverlapError as error:
        raise NoLabelsError(str(error)) from None


class RasterLabels(LabelSource):
    """Label images with one encoding: the file `path`, or a file of `folder` for each scene.

    `instances` is a raster on the grid of `path`, with an ID for each building.
    """

    def __init__(
        self,
        path: Path,
        encoding: LabelEncoding,
        folder: LabelFolder | None = None,
        *,
        instances: Path | None = None,
    ) -> None:
        self.path = path
        self.kind = encoding.kind
        self.classes = encoding.classes
        self.notes = Notes()
        if encoding.stray_pixels:
            self.notes.add(stray_label_pixels=encoding.stray_pixels)
        self._encoding = encoding
        self._folder = folder
        self._instances = instances

    @contextmanager
    def align(
        self, image: Source, native: Grid, grid: Grid, area: Polygons | None = None
    ) -> Iterator[AlignedLabels]:
        """Open an image's label raster, to be resampled onto `grid`."""
        path = self._folder.require(image) if self._folder else self.path
        with (
            LabelRaster(path, self._encoding.expected_classes) as raster,
            LabelRaster(self._instances) if self._instances else nullcontext() as instances,
        ):
            label_grid = raster.effective_grid(native, image)
            aligned = _AlignedRaster(
                raster, instances, self._encoding, source=label_grid, target=grid
            )
            if area:
                aligned.area = labelled_area_on(area, grid, image)
            yield aligned


class _AlignedRaster(AlignedLabels):
    """A label raster on the grid `source`, which is resampled to `target` a window at a time."""

    def __init__(
        self,
        raster: LabelRaster,
        instances: LabelRaster | None,
        encoding: LabelEncoding,
        *,
        source: Grid,
        target: Grid,
    ) -> None:
        self._raster = raster
        self._instances = instances
        self._encoding = encoding
        self._source = source
        self._target = target

    def _read_unmasked(self, window: Window) -> Labels:
        target = self._target.cropped(window)
        codes = self._raster.read(self._source, target)
        classes = self._encoding.decode(codes)
        if self._instances:
            return Labels(classes, self._instances.read(self._source, target))
        instances = np.where(classes == 1, codes, 0) if self._encoding.has_instances else None
        return Labels(classes, instances)
