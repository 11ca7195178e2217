"""The one window loop: a whole scene through a model, on several threads, in bounded memory."""

from collections.abc import Generator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rsnas.card import IGNORED, ModelCard
from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.resampling import Rescaling
from rsnas.imagery.scene import Patch, Scene
from rsnas.imagery.writers import BLOCK_SIZE
from rsnas.inference.model import Model, choose_classes
from rsnas.parallel import map_ahead

WINDOW_SIZE = 1024
_MAX_NATIVE_SIZE = 4096
_BATCH_SIZES = {"cpu": 1, "cuda": 4}


class Plan(NamedTuple):
    """One piece of ground. The native windows partition one grid, and the cores the other."""

    native: Window  # on the input's grid
    core: Window  # on the grid that the model sees
    context: Window  # the core with its halo


class Prediction(NamedTuple):
    plan: Plan
    mask: NDArray[np.uint8]  # classes on the input's grid
    native_chances: NDArray[np.uint8]  # times 255, on the input's grid
    patch: Patch  # the core as the model saw it
    chances: NDArray[np.uint8]  # times 255, over the core


def native_size(native: Grid, fitted: Grid, size: int = WINDOW_SIZE) -> int:
    """A side on the input's grid that comes to about `size` for the model, in whole file blocks."""
    wanted = min(size * native.width / fitted.width, _MAX_NATIVE_SIZE)
    unit = BLOCK_SIZE if wanted >= BLOCK_SIZE else BLOCK_SIZE // 8
    return max(round(wanted / unit), 1) * unit


def plan_windows(native: Grid, fitted: Grid, card: ModelCard, size: int) -> list[Plan]:
    x, y, step = fitted.width / native.width, fitted.height / native.height, card.step
    plans = []
    for window in native.window.blocks(size):
        left, top = round(window.left * x), round(window.top * y)
        core = Window.between(left, top, round(window.right * x), round(window.bottom * y))
        # Resampling the answer back takes a few pixels from beyond the core.
        seen = core.grown(card.halo if native == fitted else max(card.halo, 8))
        aligned = Window.between(
            seen.left - seen.left % step,
            seen.top - seen.top % step,
            seen.right + -seen.right % step,
            seen.bottom + -seen.bottom % step,
        )
        plans.append(Plan(window, core, aligned.clipped(fitted.window)))
    return plans


def predict_windows(
    model: Model, native: Scene, fitted: Scene, plans: Sequence[Plan], threads: int
) -> Generator[Prediction, None, None]:
    """Yields in the order of `plans`, while the threads read and run the next few."""
    to_native = Rescaling(fitted.grid, native.grid)

    def finish(plan: Plan, seen: Patch, chances: NDArray[np.uint8]) -> Prediction:
        rows, columns = plan.core.within(plan.context)
        patch = Patch(seen.pixels[:, rows, columns], seen.valid[rows, columns])
        native_chances, valid = chances[:, rows, columns], patch.valid
        if native.grid != fitted.grid:
            planes = [to_native.apply(plane, plan.context, plan.native) for plane in chances]
            native_chances, valid = np.stack(planes), native.read(plan.native).valid
        mask = choose_classes(model.card, native_chances)
        if not valid.all():
            mask[~valid] = IGNORED
        return Prediction(plan, mask, native_chances, patch, chances[:, rows, columns])

    def nothing(window: Window) -> NDArray[np.uint8]:
        return np.zeros((len(model.card.outputs), *window.shape), np.uint8)

    def work(batch: Sequence[Plan]) -> list[Prediction]:
        patches = [fitted.read(plan.context) for plan in batch]
        answers = iter(model.predict([patch for patch in patches if patch.valid.any()]))
        return [
            finish(plan, patch, next(answers) if patch.valid.any() else nothing(plan.context))
            for plan, patch in zip(batch, patches, strict=True)
        ]

    count = _BATCH_SIZES[model.device]
    batches = (plans[start : start + count] for start in range(0, len(plans), count))
    with closing(map_ahead(work, batches, threads)) as done:
        for predictions in done:
            yield from predictions
