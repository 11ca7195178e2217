"""Stream the predictions for a scene into a mask, probabilities, polygons and a preview."""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rsnas.card import IGNORE_INDEX, ModelCard
from rsnas.config.groups import PolygonOptions
from rsnas.imagery.geotiff import cog_writer
from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.render import draw_labels, draw_polygons, true_color
from rsnas.imagery.scene import Patch
from rsnas.inference.model import predict_classes
from rsnas.inference.sliding_window import Region, WindowPrediction
from rsnas.polygonize.buildings import BuildingPolygonizer
from rsnas.polygonize.landcover import LandCoverPolygonizer
from rsnas.records import Notes
from rsnas.vector.features import Footprints
from rsnas.vector.writer import LayerWriter, layer_writer

_MAX_PREVIEW_SIDE = 4096
_OUTLINE_COLOR = (255, 255, 0)
_BYTE_VALUES = 256

_log = logging.getLogger(__name__)


@contextmanager
def write_outputs(
    paths: Mapping[str, Path],
    region: Region,
    card: ModelCard,
    *,
    options: PolygonOptions,
    threads: int,
) -> Iterator["OutputWriter"]:
    """Yield a writer for a scene's predictions. Its files are complete when the context ends.

    Args:
        paths: The file for "mask", and for any of "probabilities", "vectors" and "preview".
        region: The part of the scene that is predicted.
        card: The model's card.
        options: How the mask is polygonized.
        threads: The number of threads that compress the rasters.
    """
    with ExitStack() as open_files:
        writer = OutputWriter(
            paths, region, card, options=options, threads=threads, open_files=open_files
        )
        yield writer
        writer.finish()


def crs_notes(grid: Grid) -> Notes:
    """Return a warning about the outputs' coordinates if a grid has no CRS, and else no notes."""
    notes = Notes()
    if grid.crs is None:
        units = "pixels" if grid.transform.is_identity else "its world file's units"
        notes.warn(f"the image has no CRS, so coordinates are in {units}")
    return notes


class OutputWriter:
    """Writes each window's prediction to every output. `write_outputs` makes one.

    Rasters lie on the native grid. Polygons are made on the model grid, where the detail is.
    """

    def __init__(
        self,
        paths: Mapping[str, Path],
        region: Region,
        card: ModelCard,
        *,
        options: PolygonOptions,
        threads: int,
        open_files: ExitStack,
    ) -> None:
        self._paths = paths
        self._card = card
        self._grid = region.native_grid
        self._histogram = np.zeros(_BYTE_VALUES, np.int64)
        mask_writer = cog_writer(
            paths["mask"],
            self._grid,
            [None],
            dtype=np.uint8,
            nodata=IGNORE_INDEX,
            classes=card.classes,
            threads=threads,
        )
        self._write_mask = open_files.enter_context(mask_writer)

        self._write_probs = None
        if "probabilities" in paths:
            probs_writer = cog_writer(
                paths["probabilities"],
                self._grid,
                card.outputs,
                dtype=np.float32,
                nodata=np.nan,
                threads=threads,
            )
            self._write_probs = open_files.enter_context(probs_writer)

        self._preview = _Preview(region.model_grid, card) if "preview" in paths else None
        self._polygons = None
        if "vectors" in paths:
            names = [label.name for label in card.classes]
            layer = open_files.enter_context(
                layer_writer(paths["vectors"], region.model_grid, names)
            )
            self._polygons = _PolygonOutput(
                layer, region.model_grid, card, options=options, preview=self._preview
            )

    @property
    def polygon_count(self) -> int | None:
        """The number of polygons written; None if there is no layer."""
        return self._polygons.layer.count if self._polygons else None

    def add(self, prediction: WindowPrediction) -> None:
        """Write one window. The windows must come row by row."""
        mask = prediction.mask
        self._write_mask(prediction.native, mask)
        counts = cv2.calcHist(
            [mask], channels=[0], mask=None, histSize=[_BYTE_VALUES], ranges=[0, _BYTE_VALUES]
        )
        self._histogram += counts.ravel().astype(np.int64)
        if self._write_probs:
            probs = prediction.native_probs / np.float32(255)
            probs = np.where(mask == IGNORE_INDEX, np.float32("nan"), probs)
            self._write_probs(prediction.native, probs)
        if self._preview:
            self._preview.add(prediction)
        if self._polygons:
            self._polygons.add(prediction)

    def finish(self) -> None:
        """Write the polygons that remain after the last window, and the preview."""
        if self._polygons:
            self._polygons.finish()
            _log.info("%s: %d polygons", self._paths["vectors"].name, self.polygon_count)
        if self._preview:
            self._preview.save(self._paths["preview"])

    def class_areas(self) -> dict[str, float]:
        """Return each class's area in the mask: square metres, or pixels without georeferencing."""
        pixel_area = self._grid.pixel_area or 1
        return {
            label.name: round(int(count) * pixel_area, 1)
            for label, count in zip(self._card.classes, self._histogram, strict=False)
        }

    def nodata_fraction(self) -> float:
        """Return the fraction of the mask that is nodata."""
        return float(self._histogram[IGNORE_INDEX] / self._histogram.sum())


class _PolygonOutput:
    """Polygonizes windows on the model grid, into a layer and onto any preview."""

    def __init__(
        self,
        layer: LayerWriter,
        grid: Grid,
        card: ModelCard,
        *,
        options: PolygonOptions,
        preview: "_Preview | None",
    ) -> None:
        self.layer = layer
        self._card = card
        self._preview = preview
        self._polygonizer: BuildingPolygonizer | LandCoverPolygonizer
        if card.kind == "buildings":
            self._polygonizer = BuildingPolygonizer(grid, card.thresholds, options)
        else:
            background = 0 if card.classes[0].name == "background" else None
            self._polygonizer = LandCoverPolygonizer(grid, options, background=background)

    def add(self, prediction: WindowPrediction) -> None:
        core = prediction.core
        # At the edge of a downsampled scene, a window can be narrower than one model pixel.
        if not core.width or not core.height:
            return
        probs = prediction.probs
        valid = prediction.patch.valid
        if isinstance(self._polygonizer, BuildingPolygonizer):
            building, outline = probs
            self._write(self._polygonizer.add(core, building, outline, valid=valid))
        else:
            classes = np.where(valid, predict_classes(self._card, probs), np.uint8(IGNORE_INDEX))
            self._write(self._polygonizer.add(core, classes, probs.max(axis=0)))

    def finish(self) -> None:
        self._write(self._polygonizer.finish())

    def _write(self, footprints: Footprints) -> None:
        self.layer.write(footprints)
        if self._preview:
            self._preview.add_outlines(footprints.geometry)


class _Preview:
    """An RGB image of the result over the imagery, built up window by window on the model grid.

    A large scene is decimated: only every `step`-th row and column is drawn.
    """

    def __init__(self, grid: Grid, card: ModelCard) -> None:
        self._grid = grid
        self._card = card
        self._step = math.ceil(max(grid.width, grid.height) / _MAX_PREVIEW_SIDE)
        shape = (math.ceil(grid.height / self._step), math.ceil(grid.width / self._step), 3)
        self._image = np.zeros(shape, np.uint8)
        self._outlines = np.zeros(shape, np.uint8)

    def add(self, prediction: WindowPrediction) -> None:
        """Draw a window's imagery, tinted by class."""
        core = prediction.core
        step = self._step
        rows = slice(-core.top % step, None, step)
        columns = slice(-core.left % step, None, step)
        valid = prediction.patch.valid[rows, columns]
        patch = Patch(prediction.patch.pixels[:, rows, columns], valid)
        classes = predict_classes(self._card, prediction.probs[:, rows, columns])

        rgb = true_color(patch, self._card.imagery.bands, self._card.imagery.values)
        tinted = draw_labels(rgb, classes, self._card.classes)
        height, width = valid.shape
        target = Window(math.ceil(core.left / step), math.ceil(core.top / step), width, height)
        self._image[target.slices_in(self._grid.window)] = np.where(valid[..., None], tinted, rgb)

    def add_outlines(self, polygons: NDArray[Any]) -> None:
        """Draw polygons that are in map coordinates."""
        in_pixels = self._grid.to_pixels(polygons)
        draw_polygons(self._outlines, in_pixels, 1 / self._step, color=_OUTLINE_COLOR)

    def save(self, path: Path) -> None:
        is_outline = self._outlines.any(axis=2, keepdims=True)
        Image.fromarray(np.where(is_outline, self._outlines, self._image)).save(path)
