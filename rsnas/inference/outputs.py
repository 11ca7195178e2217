"""A picture of a result over its image, built up window by window.

Turn a stream of predicted windows into a mask, polygons, probabilities and a preview.
"""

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
from rsnas.imagery.render import draw_labels, draw_polygons, save_image, true_color
from rsnas.imagery.scene import Patch
from rsnas.inference.model import predict_classes
from rsnas.inference.sliding_window import Prediction, Region
from rsnas.polygonize.buildings import BuildingPolygonizer
from rsnas.polygonize.landcover import LandCoverPolygonizer
from rsnas.records import Notes
from rsnas.vector.features import Footprints
from rsnas.vector.writer import layer_writer

_MAX_SIDE = 4096
_OUTLINE = (255, 255, 0)


class Preview:
    """`grid` is the one that the model sees."""

    def __init__(self, grid: Grid, card: ModelCard) -> None:
        self._card = card
        self._step = step = math.ceil(max(grid.width, grid.height) / _MAX_SIDE)
        self._grid = grid
        self._picture = np.zeros((-(-grid.height // step), -(-grid.width // step), 3), np.uint8)
        self._outlines = np.zeros_like(self._picture)

    def add(self, prediction: Prediction) -> None:
        core, step = prediction.core, self._step
        picked = (slice(-core.top % step, None, step), slice(-core.left % step, None, step))
        patch = Patch(prediction.patch.pixels[:, *picked], prediction.patch.valid[picked])
        imagery = self._card.imagery
        picture = true_color(patch, imagery.bands, imagery.values)
        classes = predict_classes(self._card, prediction.probs[:, *picked])
        tinted = draw_labels(picture, classes, self._card.classes)
        place = Window(-(-core.left // step), -(-core.top // step), *patch.valid.shape[::-1])
        rows, columns = place.slices_in(self._grid.window)
        self._picture[rows, columns] = np.where(patch.valid[..., None], tinted, picture)

    def outline(self, polygons: NDArray[Any]) -> None:
        draw_polygons(self._outlines, self._grid.to_pixels(polygons), 1 / self._step, _OUTLINE)

    def save(self, path: Path) -> None:
        is_outline = self._outlines.any(axis=2, keepdims=True)
        save_image(Image.fromarray(np.where(is_outline, self._outlines, self._picture)), path)


class Outputs:
    """Rasters lie on the input's grid. Polygons are traced on the model's, which has the detail."""

    def __init__(
        self,
        files: ExitStack,
        targets: Mapping[str, Path],
        region: Region,
        card: ModelCard,
        style: PolygonOptions,
        threads: int,
    ) -> None:
        native, fitted = region.native, region.fitted
        self._card, self._grid = card, native
        self._pixels = np.zeros(256, np.int64)
        self._write_mask = files.enter_context(
            cog_writer(
                targets["mask"], native, [None], np.uint8, IGNORE_INDEX, card.classes, threads
            )
        )
        self._write_probs = self._layer = None
        if path := targets.get("probabilities"):
            writer = cog_writer(path, native, card.outputs, np.float32, np.nan, threads=threads)
            self._write_probs = files.enter_context(writer)
        if path := targets.get("vectors"):
            names = [label.name for label in card.classes]
            self._layer = files.enter_context(layer_writer(path, fitted, names))
            self._polygonizer = _polygonizer(fitted, card, style)
        self.preview = Preview(fitted, card) if "preview" in targets else None

    def add(self, prediction: Prediction) -> None:
        mask = prediction.mask
        self._write_mask(prediction.native, mask)
        self._pixels += cv2.calcHist([mask], [0], None, [256], [0, 256]).ravel().astype(np.int64)
        if self._write_probs:
            probs = prediction.native_probs / np.float32(255)
            self._write_probs(
                prediction.native, np.where(mask == IGNORE_INDEX, np.float32("nan"), probs)
            )
        if self.preview:
            self.preview.add(prediction)
        if self._layer and prediction.core.width and prediction.core.height:
            self._keep(self._trace(prediction))

    def finish(self) -> None:
        if self._layer:
            self._keep(self._polygonizer.finish())

    @property
    def polygon_count(self) -> int | None:
        """The number of polygons written; None if there is no layer."""
        return self._layer.count if self._layer else None

    def class_areas(self) -> dict[str, float]:
        """Return each class's area in the mask: square metres, or pixels without georeferencing."""
        return {
            label.name: round(int(count) * (self._grid.pixel_area or 1), 1)
            for label, count in zip(self._card.classes, self._pixels, strict=False)
        }

    def nodata_fraction(self) -> float:
        """Return the fraction of the mask that is nodata."""
        return float(self._pixels[IGNORE_INDEX] / self._pixels.sum())

    def _trace(self, prediction: Prediction) -> Footprints:
        core, probs, valid = prediction.core, prediction.probs, prediction.patch.valid
        if isinstance(self._polygonizer, BuildingPolygonizer):
            return self._polygonizer.add(core, probs[0], probs[1], valid)
        classes = np.where(valid, predict_classes(self._card, probs), np.uint8(IGNORE_INDEX))
        return self._polygonizer.add(core, classes, probs.max(axis=0))

    def _keep(self, footprints: Footprints) -> None:
        if self._layer:
            self._layer.write(footprints)
        if self.preview:
            self.preview.outline(footprints.geometry)


@contextmanager
def write_outputs(
    targets: Mapping[str, Path],
    region: Region,
    card: ModelCard,
    style: PolygonOptions,
    threads: int,
) -> Iterator[Outputs]:
    """`targets` holds "mask", and any of "vectors", "probabilities" and "preview"."""
    with ExitStack() as files:
        outputs = Outputs(files, targets, region, card, style, threads)
        yield outputs
        outputs.finish()
        if outputs.preview:
            outputs.preview.save(targets["preview"])


def crs_notes(grid: Grid) -> Notes:
    units = "pixels" if grid.transform.is_identity else "its world file's units"
    warning = f"the image has no CRS, so coordinates are in {units}"
    return Notes(warnings=[warning] if grid.crs is None else [])


def _polygonizer(
    grid: Grid, card: ModelCard, style: PolygonOptions
) -> BuildingPolygonizer | LandCoverPolygonizer:
    if card.kind == "buildings":
        return BuildingPolygonizer(grid, card.thresholds, style)

    has_background = card.classes[0].name == "background"
    return LandCoverPolygonizer(grid, style, background=0 if has_background else None)
