"""The same ground at another pixel size."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rsnas.card import ValueRange
from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.scene import Patch, Scene, SceneView

# Source pixels read at once, per side, however much a window is reduced.
_MAX_SOURCE_SIDE = 2048


class Rescaling:
    """Carries windows of pixels from one grid to another that covers the same ground."""

    def __init__(self, source: Grid, target: Grid) -> None:
        self.source = source
        self.x, self.y = source.width / target.width, source.height / target.height

    def source_window(self, window: Window) -> Window:
        """The source pixels that contribute to a target window."""
        left, top, right, bottom = self._edges(window)
        touched = Window.between(int(left), int(top), math.ceil(right), math.ceil(bottom))
        return touched.grown(math.ceil(max(self.x, self.y))).clipped(self.source.window)

    def apply(self, plane: NDArray[Any], covered: Window, window: Window) -> NDArray[Any]:
        """Resample a uint8 or float32 plane from the source's `covered` to a target `window`."""
        left, top, right, bottom = self._edges(window)
        box = (
            left - covered.left,
            top - covered.top,
            min(right - covered.left, covered.width),
            min(bottom - covered.top, covered.height),
        )
        # Pillow takes a fractional box and averages when it reduces, so windows meet without seams.
        size = (window.width, window.height)
        return np.asarray(Image.fromarray(plane).resize(size, Image.Resampling.BILINEAR, box))

    def _edges(self, window: Window) -> tuple[float, float, float, float]:
        x, y = self.x, self.y
        return window.left * x, window.top * y, window.right * x, window.bottom * y


class ResampledScene(SceneView):
    """A scene in pixels of a given ground width and height. Nodata does not bleed into imagery."""

    def __init__(self, source: Scene, grid: Grid) -> None:
        super().__init__(source)
        self.grid = grid
        self._rescaling = Rescaling(source.grid, grid)

    def values(self) -> ValueRange:
        return self.source.values()

    def read(self, window: Window) -> Patch:
        patch = self.blank(window)
        step = max(1, int(_MAX_SOURCE_SIDE / max(self._rescaling.x, self._rescaling.y)))
        for part in window.blocks(step):
            rows, columns = part.within(window)
            patch.pixels[:, rows, columns], patch.valid[rows, columns] = self._resample(part)
        return patch

    def _resample(self, window: Window) -> Patch:
        covered = self._rescaling.source_window(window)
        pixels, valid = self.source.read(covered)

        if not valid.any():
            return self.blank(window)

        def resampled(planes: NDArray[Any]) -> NDArray[Any]:
            return np.stack([self._rescaling.apply(plane, covered, window) for plane in planes])

        if self.dtype == np.uint8 and valid.all():
            return Patch(resampled(pixels), np.ones(window.shape, bool))
        share = resampled(valid[None].astype(np.float32))[0]
        means = resampled((pixels * valid).astype(np.float32)) / np.maximum(share, 1e-6)
        return Patch(means if self.dtype.kind == "f" else np.rint(means), share > 0.5)


def with_pixel_size(scene: Scene, now: tuple[float, float], wanted: tuple[float, float]) -> Scene:
    """Resample a scene whose pixels measure `now` on the ground, unless nothing would change."""
    width = max(1, round(scene.grid.width * now[0] / wanted[0]))
    height = max(1, round(scene.grid.height * now[1] / wanted[1]))
    if (width, height) == (scene.grid.width, scene.grid.height):
        return scene
    return ResampledScene(scene, scene.grid.resized(width, height))
