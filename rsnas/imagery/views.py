"""Scenes seen through a change: other bands, stretched values, a part of the ground.

The same ground at another pixel size.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import shapely
from affine import Affine
from numpy.typing import NDArray
from PIL import Image
from rasterio.features import rasterize

from rsnas.card import ValueRange
from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.scene import Patch, Scene, SceneView


class BandView(SceneView):
    """Some of a scene's bands, counted from 0, under the given names."""

    def __init__(self, source: Scene, picked: Sequence[int], names: Sequence[str | None]) -> None:
        super().__init__(source)
        self.bands, self._picked = tuple(names), list(picked)
        self.scaling = source.scaling and tuple(source.scaling[band] for band in picked)

    def read(self, window: Window) -> Patch:
        pixels, valid = self.source.read(window)
        return Patch(pixels[self._picked], valid)

    def values(self) -> ValueRange:
        values = self.source.values()
        return ValueRange(
            bits=values.bits,
            low=tuple(values.low[band] for band in self._picked),
            high=tuple(values.high[band] for band in self._picked),
        )


class StretchedScene(SceneView):
    """One linear stretch per band, which takes the scene's percentiles to those of `target`."""

    def __init__(self, source: Scene, target: ValueRange, floor: int = 0) -> None:
        super().__init__(source)
        own = source.values()
        self._values, self._floor, self.scaling = target, floor, None
        self.dtype = np.dtype(np.uint8 if target.bits == 8 else np.float32)
        spread = np.subtract(own.high, own.low)
        gain = np.subtract(target.high, target.low) / np.where(spread > 0, spread, 1)
        self._gain = gain.astype(np.float32)[:, None, None]
        self._offset = (target.low - gain * own.low).astype(np.float32)[:, None, None]

    def read(self, window: Window) -> Patch:
        pixels, valid = self.source.read(window)
        stretched = pixels * self._gain + self._offset
        if self.dtype == np.uint8:
            stretched = np.rint(stretched).clip(self._floor, 255)
        return Patch(stretched.astype(self.dtype, copy=False), valid)


class AreaView(SceneView):
    """The part of a scene within an area given in its pixels. What lies outside is never read."""

    def __init__(self, source: Scene, area: shapely.Geometry) -> None:
        super().__init__(source)
        self._bounds = window_around(area).intersection(source.grid.window)
        self.grid = source.grid.cropped(self._bounds)
        self._area = area

    def values(self) -> ValueRange:
        return self.source.values()

    def read(self, window: Window) -> Patch:
        left, top = window.left + self._bounds.left, window.top + self._bounds.top
        in_source = window._replace(left=left, top=top)
        inside = area_mask(self._area, in_source)
        if not inside.any():
            return self.blank(window)
        pixels, valid = self.source.read(in_source)
        return Patch(pixels, valid & inside)


def window_around(area: shapely.Geometry) -> Window:
    left, top, right, bottom = np.round(area.bounds, 6)
    return Window.between(
        *np.floor([left, top]).astype(int).tolist(), *np.ceil([right, bottom]).astype(int).tolist()
    )


def area_mask(area: shapely.Geometry, window: Window) -> NDArray[np.bool_]:
    """Which pixels of a window have their centres in an area given in pixels."""
    return (
        rasterize_polygons(
            np.array([shapely.clip_by_rect(area, *window.box().bounds)]), [1], window
        )
        > 0
    )


def rasterize_polygons(polygons: NDArray[Any], values: Any, window: Window) -> NDArray[np.int32]:
    """Draw polygons given in pixels onto a window of zeros; later ones cover earlier ones."""
    shapes = [pair for pair in zip(polygons, values, strict=True) if not pair[0].is_empty]
    if not shapes:
        return np.zeros(window.shape, np.int32)
    transform = Affine.translation(window.left, window.top)
    return rasterize(shapes, window.shape, transform=transform, dtype="int32")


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
        return touched.pad(math.ceil(max(self.x, self.y))).intersection(self.source.window)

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
            rows, columns = part.slices_in(window)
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
