"""The ground to predict, divided into windows.

The one window loop: a whole scene through a model, on several threads, in bounded memory.
"""

from collections.abc import Generator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
import shapely
from affine import Affine
from numpy.typing import NDArray

from rsnas.card import IGNORE_INDEX, ModelCard
from rsnas.imagery.geotiff import BLOCK_SIZE
from rsnas.imagery.grid import Grid, Window, transform_geometries
from rsnas.imagery.scene import Patch, Scene
from rsnas.imagery.views import Rescaling, area_mask, window_around
from rsnas.inference.model import Model, predict_classes
from rsnas.utils.threads import in_batches, map_ahead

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
    native_probs: NDArray[np.uint8]  # times 255, on the input's grid
    core: Window
    patch: Patch  # the core as the model saw it
    probs: NDArray[np.uint8]  # times 255, over the core


class Region:
    """The ground to predict, on the input's grid and on the model's.

    `area`, in the input's pixels, limits it. The model still sees the context around an area, so
    the answer within is that of the whole scene.
    """

    def __init__(self, native: Grid, fitted: Grid, area: shapely.Geometry | None = None) -> None:
        self._whole_fitted = fitted
        self._scale = Affine.scale(fitted.width / native.width, fitted.height / native.height)
        self._area = area
        self._native = (
            native.window if area is None else window_around(area).intersection(native.window)
        )
        self._fitted = self._to_fitted(self._native)
        self.native, self.fitted = native.cropped(self._native), fitted.cropped(self._fitted)

    def native_size(self) -> int:
        """A side on the input's grid, in whole file blocks, of about WINDOW_SIZE for the model."""
        wanted = min(WINDOW_SIZE / self._scale.a, _MAX_NATIVE_SIZE)
        unit = BLOCK_SIZE if wanted >= BLOCK_SIZE else BLOCK_SIZE // 8
        return max(round(wanted / unit), 1) * unit

    def pieces(self, card: ModelCard, native_size: int) -> list[Piece]:
        # Resampling the answer back takes a few pixels from beyond the core.
        halo, step = card.halo if self._scale.is_identity else max(card.halo, 8), card.stride
        pieces = []
        for window in self._native.blocks(native_size):
            core = self._to_fitted(window)
            seen = core.pad(halo)
            aligned = Window.between(
                seen.left - seen.left % step,
                seen.top - seen.top % step,
                seen.right + -seen.right % step,
                seen.bottom + -seen.bottom % step,
            )
            is_wanted = self._area is None or self._area.intersects(window.box())
            pieces.append(
                Piece(window, core, aligned.intersection(self._whole_fitted.window), is_wanted)
            )
        return pieces

    def limit(self, prediction: Prediction) -> Prediction:
        """Blank what lies outside the area, and count the windows from the region's corner."""
        if self._area is None:
            return prediction
        native, core = prediction.native, prediction.core
        prediction.mask[~area_mask(self._area, native)] = IGNORE_INDEX
        if core.width and core.height:
            near = shapely.clip_by_rect(self._area, *native.pad(_MAX_NATIVE_SIZE).box().bounds)
            prediction.patch.valid[~area_mask(transform_geometries(near, self._scale), core)] = (
                False
            )
        return prediction._replace(
            native=native.relative_to(self._native), core=core.relative_to(self._fitted)
        )

    def _to_fitted(self, window: Window) -> Window:
        corners = (
            self._scale @ (window.left, window.top),
            self._scale @ (window.right, window.bottom),
        )
        return Window.between(*(round(value) for corner in corners for value in corner))


_BATCH_SIZES = {"cpu": 1, "cuda": 4}


def predict_windows(
    model: Model,
    native: Scene,
    fitted: Scene,
    region: Region,
    pieces: Sequence[Piece],
    threads: int,
) -> Generator[Prediction, None, None]:
    """Yields in the order of `pieces`, while the threads read and run the next few."""
    to_native = Rescaling(fitted.grid, native.grid)

    def nothing(window: Window) -> NDArray[np.uint8]:
        return np.zeros((len(model.card.outputs), *window.shape), np.uint8)

    def finish(piece: Piece, seen: Patch, probs: NDArray[np.uint8] | None) -> Prediction:
        rows, columns = piece.core.slices_in(piece.context)
        patch = Patch(seen.pixels[:, rows, columns], seen.valid[rows, columns])
        if probs is None:
            mask = np.full(piece.native.shape, IGNORE_INDEX, np.uint8)
            return Prediction(
                piece.native, mask, nothing(piece.native), piece.core, patch, nothing(piece.core)
            )
        native_probs, valid = probs[:, rows, columns], patch.valid
        if native.grid != fitted.grid:
            planes = [to_native.apply(plane, piece.context, piece.native) for plane in probs]
            native_probs, valid = np.stack(planes), native.read(piece.native).valid
        mask = predict_classes(model.card, native_probs)
        if not valid.all():
            mask[~valid] = IGNORE_INDEX
        return Prediction(
            piece.native, mask, native_probs, piece.core, patch, probs[:, rows, columns]
        )

    def work(batch: Sequence[Piece]) -> list[Prediction]:
        patches = [
            (fitted.read if piece.is_wanted else fitted.blank)(piece.context) for piece in batch
        ]
        answers = iter(model.predict([patch for patch in patches if patch.valid.any()]))
        return [
            finish(piece, patch, next(answers) if patch.valid.any() else None)
            for piece, patch in zip(batch, patches, strict=True)
        ]

    batches = in_batches(pieces, _BATCH_SIZES[model.device])
    with closing(map_ahead(work, batches, threads)) as done:
        for predictions in done:
            yield from map(region.limit, predictions)
