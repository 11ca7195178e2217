"""Scenes seen through a change: other bands, stretched values, a part of the ground."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import shapely
from affine import Affine
from numpy.typing import NDArray
from rasterio.features import rasterize

from rsnas.card import ValueRange
from rsnas.imagery.grid import Window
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
        self._bounds = window_around(area).clipped(source.grid.window)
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
    return burn(np.array([shapely.clip_by_rect(area, *window.box().bounds)]), [1], window) > 0


def burn(polygons: NDArray[Any], values: Any, window: Window) -> NDArray[np.int32]:
    """Draw polygons given in pixels onto a window of zeros; later ones cover earlier ones."""
    shapes = [pair for pair in zip(polygons, values, strict=True) if not pair[0].is_empty]
    if not shapes:
        return np.zeros(window.shape, np.int32)
    transform = Affine.translation(window.left, window.top)
    return rasterize(shapes, window.shape, transform=transform, dtype="int32")
