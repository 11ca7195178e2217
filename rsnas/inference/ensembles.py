"""Answers put together from several runs of a net."""

from collections.abc import Callable
from itertools import product

import numpy as np
from numpy.typing import NDArray

Images = NDArray[np.float32]  # batch, channels, rows, columns
Run = Callable[[Images], Images]


def average_turns(run: Run, images: Images) -> Images:
    """The mean over the four quarter turns, each also mirrored."""

    def answer(turns: int, step: int) -> Images:
        turned = np.ascontiguousarray(np.rot90(images[..., ::step], turns, axes=(2, 3)))
        return np.rot90(run(turned), -turns, axes=(2, 3))[..., ::step]

    first, *others = product(range(4), (1, -1))
    return sum((answer(*view) for view in others), answer(*first)) / np.float32(8)


def blend_windows(run: Run, images: Images, outputs: int, size: int) -> Images:
    """Fade half-overlapping windows into each other. Sides are multiples of size/2."""
    fade = np.sin(np.pi * (np.arange(size, dtype=np.float32) + 0.5) / size) ** 2
    weight, totals = np.outer(fade, fade), np.zeros(images.shape[2:], np.float32)
    blended = np.zeros((len(images), outputs, *images.shape[2:]), np.float32)
    starts = [range(0, side - size + 1, size // 2) for side in images.shape[2:]]
    for top, left in product(*starts):
        rows, columns = slice(top, top + size), slice(left, left + size)
        chances = run(np.ascontiguousarray(images[..., rows, columns]))
        blended[..., rows, columns] += chances * weight
        totals[rows, columns] += weight
    blended /= totals
    return blended
