"""Checks and measurements of an exported model: its agreement with torch, halo, speed and accuracy.

They run on a run's check tiles, which are real validation images.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rsnas.card import ModelCard
from rsnas.evaluation.evaluator import SegmentationMetrics
from rsnas.inference.model import Forward, quantize
from rsnas.inference.session import Session
from rsnas.training.data.cache import UNLABELLED, CachedExample

_CANDIDATE_HALOS = (16, 32, 48, 64, 96, 128, 192)
# The total change in probability that is allowed across a seam, for each pixel of its length. With
# windows of 1,024 px that changes 1 pixel in 2,500. The aim is 1 in 1,000, and the margin is there
# because a few tiles tell the change only roughly.
_MAX_SEAM_CHANGE = 0.2


@dataclass(frozen=True, kw_only=True)
class Measurements:
    """What an export measured. `ExportResult` describes the fields; None means not measured."""

    largest_difference: float | None = None
    latency_ms_per_mpx: float | None = None
    latency_ms_per_image: float | None = None
    cpu_speed_against_fp32: float | None = None
    score_change: dict[str, float] | None = None
    mean_probability_change: float | None = None


def largest_difference(
    one: Forward, other: Forward, images: NDArray[np.float32], card: ModelCard
) -> float:
    """Return the largest difference in probability between two forms of a model.

    They are compared on the images as one batch, and for a segmenter also on an oblong part of
    one. The exporter traced neither shape, so a size that it fixed by mistake shows here.
    """
    height = card.input_size or 3 * card.size_multiple
    width = card.input_size or 2 * card.size_multiple
    part = np.ascontiguousarray(images[:1, :, :height, :width])
    # Unlike the built-in max, np.max passes a NaN on.
    return float(np.max([abs(one(batch) - other(batch)).max() for batch in (images, part)]))


def measure_halo(
    forward: Forward, tiles: Sequence[NDArray[np.float32]], size_multiple: int
) -> int | None:
    """Return the smallest halo with which cutting an image in two hardly changes the prediction.

    The theoretical receptive field is hundreds of pixels, but a trained net uses far less.

    Args:
        forward: The model.
        tiles: Raw images of shape (bands, size, size).
        size_multiple: The halo is rounded up to a multiple of this.

    Returns:
        The halo in pixels, or None if even the largest is not enough.
    """
    strips = np.stack([np.concatenate([tile, tile[..., ::-1]], axis=2) for tile in tiles])
    # The roll moves the mirror line away from the cut, where it would be a seam of its own.
    strips = np.roll(strips, tiles[0].shape[2] // 2, axis=3)
    cut = strips.shape[3] // 2
    whole = forward(strips)
    for halo in sorted({size + -size % size_multiple for size in _CANDIDATE_HALOS}):
        left = forward(np.ascontiguousarray(strips[..., : cut + halo]))[..., :cut]
        right = forward(np.ascontiguousarray(strips[..., cut - halo :]))[..., halo:]
        change = abs(np.concatenate([left, right], axis=3) - whole).max(axis=1)
        if change.sum(axis=2).mean() <= _MAX_SEAM_CHANGE:
            return halo
    return None


def measure_latency(session: Session, card: ModelCard) -> float:
    """Return the milliseconds of one core per megapixel, or for a classifier per image."""
    bands = len(card.imagery.bands)
    if card.input_size is None:
        return session.latency(bands)
    return session.latency(bands, card.input_size) * card.input_size**2 / 1e6


def compare_with_fp32(
    session: Session,
    fp32: Session,
    images: NDArray[np.float32],
    *,
    tiles: Sequence[CachedExample],
    card: ModelCard,
) -> Measurements:
    """Measure how a model in a lower precision differs from fp32, in speed and on the tiles."""
    before = np.concatenate([fp32.run(image[None]) for image in images])
    after = np.concatenate([session.run(image[None]) for image in images])
    scores_before = _score_tiles(before, tiles, card)
    scores_after = _score_tiles(after, tiles, card)
    return Measurements(
        cpu_speed_against_fp32=measure_latency(fp32, card) / measure_latency(session, card),
        score_change={name: scores_after[name] - score for name, score in scores_before.items()},
        mean_probability_change=float(abs(after - before).mean()),
    )


def _score_tiles(
    probs: NDArray[np.float32], tiles: Sequence[CachedExample], card: ModelCard
) -> dict[str, float]:
    """Return the validation metrics of a model's predictions for the check tiles."""
    if card.task == "classification":
        is_correct = probs.argmax(axis=1) == [tile.label for tile in tiles]
        return {"accuracy": float(is_correct.mean())}
    metrics = SegmentationMetrics(card)
    for tile, tile_probs in zip(tiles, quantize(probs), strict=True):
        metrics.add(tile.target, tile.target < UNLABELLED, tile_probs)
    return metrics.summary()
