"""Stream the predictions for a scene into a mask, probabilities, polygons and a preview."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping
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
from rsnas.inference.mask import MaskEditor, MaskWindow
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

    Rasters lie on the native grid. Polygons are made on the model grid, where the detail is. What
    they drop or fill is dropped or filled in the mask too, and so in the areas and the preview.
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
        self._model_grid = region.model_grid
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
                layer, region, card, options=options, preview=self._preview
            )

    @property
    def polygon_count(self) -> int | None:
        """The number of polygons written; None if there is no layer."""
        return self._polygons.layer.count if self._polygons else None

    @property
    def dropped_buildings(self) -> dict[str, int] | None:
        """The number of buildings that each option dropped; None without a layer of buildings."""
        if self._polygons and isinstance(self._polygons.polygonizer, BuildingPolygonizer):
            return dict(self._polygons.polygonizer.dropped)
        return None

    def add(self, prediction: WindowPrediction) -> None:
        """Write one window. The windows must come row by row."""
        if self._write_probs:
            probs = prediction.native_probs / np.float32(255)
            probs = np.where(prediction.mask == IGNORE_INDEX, np.float32("nan"), probs)
            self._write_probs(prediction.native, probs)
        if self._preview:
            self._preview.add_imagery(prediction)
        classes = prediction.mask
        if self._model_grid != self._grid and (self._polygons or self._preview):
            classes = predict_classes(self._card, prediction.probs)
            classes[~prediction.patch.valid] = IGNORE_INDEX
        window = MaskWindow(prediction.native, prediction.mask, prediction.core, classes)
        self._add_to_mask(self._polygons.add(prediction, window) if self._polygons else [window])

    def finish(self) -> None:
        """Write what remains after the last window, and the preview."""
        if self._polygons:
            self._add_to_mask(self._polygons.finish())
            _log.info("%s: %d polygons", self._paths["vectors"].name, self.polygon_count)
        if self._preview:
            self._preview.save(self._paths["preview"])

    def class_areas(self) -> dict[str, float]:
        """Return each class's area in the mask: square metres, or pixels without georeferencing."""
        return {
            label.name: self.area_of(int(count))
            for label, count in zip(self._card.classes, self._histogram, strict=False)
        }

    def dropped_areas(self) -> dict[str, float]:
        """Return the area that each option of the polygons dropped, in the same unit."""
        if not self._polygons:
            return {}
        scale = abs(self._model_grid.transform.determinant / self._grid.transform.determinant)
        dropped = self._polygons.polygonizer.dropped_pixels
        return {option: self.area_of(pixels * scale) for option, pixels in dropped.items()}

    def area_of(self, pixels: float) -> float:
        """Convert a number of the mask's pixels to the unit of the areas."""
        return round(pixels * (self._grid.pixel_area or 1), 1)

    def nodata_fraction(self) -> float:
        """Return the fraction of the mask that is nodata."""
        return float(self._histogram[IGNORE_INDEX] / self._histogram.sum())

    def _add_to_mask(self, windows: Iterable[MaskWindow]) -> None:
        for native, mask, core, classes in windows:
            self._write_mask(native, mask)
            counts = cv2.calcHist(
                [mask], channels=[0], mask=None, histSize=[_BYTE_VALUES], ranges=[0, _BYTE_VALUES]
            )
            self._histogram += counts.ravel().astype(np.int64)
            if self._preview:
                self._preview.add_classes(core, classes)


class _PolygonOutput:
    """Polygonizes windows on the model grid, into a layer and onto any preview.

    `add` and `finish` return the windows of the mask that are now final.
    """

    def __init__(
        self,
        layer: LayerWriter,
        region: Region,
        card: ModelCard,
        *,
        options: PolygonOptions,
        preview: "_Preview | None",
    ) -> None:
        self.layer = layer
        self._preview = preview
        self._editor = MaskEditor(region)
        grid = region.model_grid
        on_edits = self._editor.edit
        self.polygonizer: BuildingPolygonizer | LandCoverPolygonizer
        if card.kind == "buildings":
            self.polygonizer = BuildingPolygonizer(
                grid, card.thresholds, options, on_edits=on_edits
            )
        else:
            background = 0 if card.classes[0].name == "background" else None
            self.polygonizer = LandCoverPolygonizer(grid, options, background, on_edits=on_edits)

    def add(self, prediction: WindowPrediction, window: MaskWindow) -> Iterable[MaskWindow]:
        core = prediction.core
        # At the edge of a downsampled scene, a window can be narrower than one model pixel.
        if not core.width or not core.height:
            return [window]
        self._editor.hold(window)
        probs = prediction.probs
        if isinstance(self.polygonizer, BuildingPolygonizer):
            building, outline = probs
            self._write(self.polygonizer.add(core, building, outline, valid=prediction.patch.valid))
        else:
            self._write(self.polygonizer.add(core, window.classes, probs.max(axis=0)))
        return self._editor.release(self.polygonizer.settled_rows)

    def finish(self) -> Iterable[MaskWindow]:
        self._write(self.polygonizer.finish())
        return self._editor.release(self.polygonizer.settled_rows)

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

    def add_imagery(self, prediction: WindowPrediction) -> None:
        """Draw a window's imagery."""
        drawn, target = self._decimate(prediction.core)
        patch = Patch(prediction.patch.pixels[:, *drawn], prediction.patch.valid[drawn])
        target[:] = true_color(patch, self._card.imagery.bands, self._card.imagery.values)

    def add_classes(self, core: Window, classes: NDArray[np.uint8]) -> None:
        """Tint a window whose imagery has been drawn."""
        drawn, target = self._decimate(core)
        tinted = draw_labels(target, classes[drawn], self._card.classes)
        np.copyto(target, tinted, where=classes[drawn][..., None] != IGNORE_INDEX)

    def add_outlines(self, polygons: NDArray[Any]) -> None:
        """Draw polygons that are in map coordinates."""
        in_pixels = self._grid.to_pixels(polygons)
        draw_polygons(self._outlines, in_pixels, 1 / self._step, color=_OUTLINE_COLOR)

    def save(self, path: Path) -> None:
        is_outline = self._outlines.any(axis=2, keepdims=True)
        Image.fromarray(np.where(is_outline, self._outlines, self._image)).save(path)

    def _decimate(self, core: Window) -> tuple[tuple[slice, slice], NDArray[np.uint8]]:
        """Return the rows and columns of a window that are drawn, and their part of the image."""
        step = self._step
        drawn = slice(-core.top % step, None, step), slice(-core.left % step, None, step)
        edges = (core.left, core.top, core.right, core.bottom)
        target = Window.between(*(math.ceil(edge / step) for edge in edges))
        return drawn, self._image[target.slices_in(self._grid.window)]
