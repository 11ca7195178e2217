"""The one window loop: a whole scene through a model, on several threads, in bounded memory."""

from collections.abc import Generator, Sequence
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from rsnas.card import IGNORED
from rsnas.imagery.grid import Window
from rsnas.imagery.resampling import Rescaling
from rsnas.imagery.scene import Patch, Scene
from rsnas.inference.model import Model, choose_classes
from rsnas.inference.region import Piece, Prediction, Region
from rsnas.parallel import in_batches, map_ahead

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

    def finish(piece: Piece, seen: Patch, chances: NDArray[np.uint8] | None) -> Prediction:
        rows, columns = piece.core.within(piece.context)
        patch = Patch(seen.pixels[:, rows, columns], seen.valid[rows, columns])
        if chances is None:
            mask = np.full(piece.native.shape, IGNORED, np.uint8)
            return Prediction(
                piece.native, mask, nothing(piece.native), piece.core, patch, nothing(piece.core)
            )
        native_chances, valid = chances[:, rows, columns], patch.valid
        if native.grid != fitted.grid:
            planes = [to_native.apply(plane, piece.context, piece.native) for plane in chances]
            native_chances, valid = np.stack(planes), native.read(piece.native).valid
        mask = choose_classes(model.card, native_chances)
        if not valid.all():
            mask[~valid] = IGNORED
        return Prediction(
            piece.native, mask, native_chances, piece.core, patch, chances[:, rows, columns]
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
