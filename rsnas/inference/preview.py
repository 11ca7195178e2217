"""A picture of a result over its image, built up window by window."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rsnas.card import ModelCard
from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.pictures import draw_labels, draw_polygons, save_picture, true_colour
from rsnas.imagery.scene import Patch
from rsnas.inference.model import choose_classes
from rsnas.inference.region import Prediction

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
        picture = true_colour(patch, imagery.bands, imagery.values)
        classes = choose_classes(self._card, prediction.chances[:, *picked])
        tinted = draw_labels(picture, classes, self._card.classes)
        place = Window(-(-core.left // step), -(-core.top // step), *patch.valid.shape[::-1])
        rows, columns = place.within(self._grid.window)
        self._picture[rows, columns] = np.where(patch.valid[..., None], tinted, picture)

    def outline(self, polygons: NDArray[Any]) -> None:
        draw_polygons(self._outlines, self._grid.to_pixels(polygons), 1 / self._step, _OUTLINE)

    def save(self, path: Path) -> None:
        is_outline = self._outlines.any(axis=2, keepdims=True)
        save_picture(Image.fromarray(np.where(is_outline, self._outlines, self._picture)), path)
