"""The ground to predict, divided into windows."""

from typing import NamedTuple

import numpy as np
import shapely
from affine import Affine
from numpy.typing import NDArray

from rsnas.card import IGNORED, ModelCard
from rsnas.imagery.grid import Grid, Window, transform_geometries
from rsnas.imagery.scene import Patch
from rsnas.imagery.views import area_mask, window_around
from rsnas.imagery.writers import BLOCK_SIZE

WINDOW_SIZE = 1024
_MAX_NATIVE_SIZE = 4096


class Piece(NamedTuple):
    """One piece of ground. The native windows partition one grid, and the cores the other."""

    native: Window  # on the input's grid
    core: Window  # on the grid that the model sees
    context: Window  # the core with its halo
    is_wanted: bool  # False outside the area of interest


class Prediction(NamedTuple):
    """Its windows count from the corner of the region."""

    native: Window
    mask: NDArray[np.uint8]  # classes on the input's grid
    native_chances: NDArray[np.uint8]  # times 255, on the input's grid
    core: Window
    patch: Patch  # the core as the model saw it
    chances: NDArray[np.uint8]  # times 255, over the core


class Region:
    """The ground to predict, on the input's grid and on the model's.

    `area`, in the input's pixels, limits it. The model still sees the context around an area, so
    the answer within is that of the whole scene.
    """

    def __init__(self, native: Grid, fitted: Grid, area: shapely.Geometry | None = None) -> None:
        self._whole_fitted = fitted
        self._scale = Affine.scale(fitted.width / native.width, fitted.height / native.height)
        self._area = area
        self._native = native.window if area is None else window_around(area).clipped(native.window)
        self._fitted = self._to_fitted(self._native)
        self.native, self.fitted = native.cropped(self._native), fitted.cropped(self._fitted)

    def native_size(self) -> int:
        """A side on the input's grid, in whole file blocks, of about WINDOW_SIZE for the model."""
        wanted = min(WINDOW_SIZE / self._scale.a, _MAX_NATIVE_SIZE)
        unit = BLOCK_SIZE if wanted >= BLOCK_SIZE else BLOCK_SIZE // 8
        return max(round(wanted / unit), 1) * unit

    def pieces(self, card: ModelCard, native_size: int) -> list[Piece]:
        # Resampling the answer back takes a few pixels from beyond the core.
        halo, step = card.halo if self._scale.is_identity else max(card.halo, 8), card.step
        pieces = []
        for window in self._native.blocks(native_size):
            core = self._to_fitted(window)
            seen = core.grown(halo)
            aligned = Window.between(
                seen.left - seen.left % step,
                seen.top - seen.top % step,
                seen.right + -seen.right % step,
                seen.bottom + -seen.bottom % step,
            )
            is_wanted = self._area is None or self._area.intersects(window.box())
            pieces.append(
                Piece(window, core, aligned.clipped(self._whole_fitted.window), is_wanted)
            )
        return pieces

    def limit(self, prediction: Prediction) -> Prediction:
        """Blank what lies outside the area, and count the windows from the region's corner."""
        if self._area is None:
            return prediction
        native, core = prediction.native, prediction.core
        prediction.mask[~area_mask(self._area, native)] = IGNORED
        if core.width and core.height:
            near = shapely.clip_by_rect(self._area, *native.grown(_MAX_NATIVE_SIZE).box().bounds)
            prediction.patch.valid[~area_mask(transform_geometries(near, self._scale), core)] = (
                False
            )
        return prediction._replace(
            native=native.seen_from(self._native), core=core.seen_from(self._fitted)
        )

    def _to_fitted(self, window: Window) -> Window:
        corners = (
            self._scale @ (window.left, window.top),
            self._scale @ (window.right, window.bottom),
        )
        return Window.between(*(round(value) for corner in corners for value in corner))
