"""The picture of `segment --preview`: the result over the imagery."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rsnas.card import IGNORE_INDEX, ModelCard
from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.render import Outlines, draw_labels, true_color
from rsnas.imagery.scene import Patch
from rsnas.inference.sliding_window import WindowPrediction
from rsnas.polygonize.review import REVIEW_INTERVALS

_MAX_SIDE = 4096
_COVER_OUTLINE_COLOR = (255, 255, 255)


class Preview:
    """An RGB image that is built up window by window, on the model grid.

    Buildings are outlined in the colour of their `review` score, and their roofs are left as they
    are. Land cover is tinted. A large scene is decimated: only every `step`-th row and column is
    drawn.

    Args:
        grid: The model grid.
        card: The model's card.
        has_polygons: Whether polygons will be added. Otherwise buildings are outlined as the mask
            has them.
    """

    def __init__(self, grid: Grid, card: ModelCard, *, has_polygons: bool) -> None:
        self._grid = grid
        self._card = card
        self._step = math.ceil(max(grid.width, grid.height) / _MAX_SIDE)
        shape = math.ceil(grid.height / self._step), math.ceil(grid.width / self._step)
        self._image = np.zeros((*shape, 3), np.uint8)
        self._outlines = Outlines(shape, 1 / self._step)
        needs_mask = card.kind == "buildings" and not has_polygons
        self._is_building = np.zeros(shape, bool) if needs_mask else None

    def add_imagery(self, prediction: WindowPrediction) -> None:
        """Draw a window's imagery."""
        drawn, target = self._decimate(prediction.core)
        patch = Patch(prediction.patch.pixels[:, *drawn], prediction.patch.valid[drawn])
        self._image[target] = true_color(patch, self._card.imagery.bands, self._card.imagery.values)

    def add_classes(self, core: Window, classes: NDArray[np.uint8]) -> None:
        """Draw the final classes of a window whose imagery has been drawn."""
        drawn, target = self._decimate(core)
        classes = classes[drawn]
        if self._is_building is not None:
            self._is_building[target] = classes == 1
        elif self._card.kind == "cover":
            tinted = draw_labels(self._image[target], classes, self._card.classes)
            np.copyto(self._image[target], tinted, where=classes[..., None] != IGNORE_INDEX)

    def add_polygons(
        self, polygons: NDArray[np.object_], review: NDArray[np.float64] | None
    ) -> None:
        """Outline polygons that are in map coordinates. Land cover has no `review` scores."""
        polygons = self._grid.to_pixels(polygons)
        if review is None:
            self._outlines.add(polygons, _COVER_OUTLINE_COLOR)
            return
        ranks = np.searchsorted([interval.high for interval in REVIEW_INTERVALS], review)
        for rank, interval in enumerate(REVIEW_INTERVALS):
            self._outlines.add(polygons[ranks == rank], interval.color)

    def save(self, path: Path) -> None:
        """Write the image."""
        if self._is_building is not None:
            self._outlines.add_mask(self._is_building, REVIEW_INTERVALS[0].color)
        Image.fromarray(self._outlines.over(self._image)).save(path)

    def _decimate(self, core: Window) -> tuple[tuple[slice, slice], tuple[slice, slice]]:
        """Return the rows and columns of a window that are drawn, and those of the image."""
        step = self._step
        drawn = slice(-core.top % step, None, step), slice(-core.left % step, None, step)
        edges = (core.left, core.top, core.right, core.bottom)
        target = Window.between(*(math.ceil(edge / step) for edge in edges))
        return drawn, target.slices_in(self._grid.window)
