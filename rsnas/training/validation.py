"""Score a net on held-out examples, and choose its thresholds there."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn import functional as F

from rsnas.card import ModelCard, Thresholds
from rsnas.inference.tally import Tally
from rsnas.training.store import NO_IMAGERY, UNLABELLED, Stored

_SIZE_MULTIPLE = 64  # suits every net
# More than this adds time to each check but no certainty.
_MAX_PIXELS = 16_000_000
# Each threshold, the score that it is chosen by, and the values to try beside its default.
_CANDIDATES = (
    ("building", "building_iou", (0.4, 0.6, 0.7)),
    ("outline", "object_f1", (0.3, 0.4, 0.6, 0.7)),
    ("confidence", "object_f1", (0.65, 0.7, 0.75)),
)


class Validator:
    def __init__(self, examples: list[Stored], card: ModelCard) -> None:
        pixels = sum(example.target.size for example in examples)
        self._examples, self._card = examples[:: 1 + pixels // _MAX_PIXELS], card

    def scores(self, net: nn.Module) -> dict[str, float]:
        return self._score(self._predict(net), self._card.thresholds)

    def best_thresholds(self, net: nn.Module) -> tuple[Thresholds, dict[str, float]]:
        """Try each threshold in turn. Gives the best, with their scores."""
        predictions = list(self._predict(net))
        best = self._card.thresholds
        scores = self._score(predictions, best)
        for name, judge, values in _CANDIDATES if self._card.kind == "buildings" else ():
            for value in values:
                tried = best.model_copy(update={name: value})
                if (found := self._score(predictions, tried))[judge] > scores[judge]:
                    best, scores = tried, found
        return best, scores

    def _predict(self, net: nn.Module) -> Iterator[NDArray[np.uint8]]:
        device = next(net.parameters()).device
        mean, deviation = np.float32(self._card.mean), np.float32(self._card.deviation)  # type: ignore[arg-type]
        net.eval()
        for pixels, target, _ in self._examples:
            height, width = target.shape
            normalised = (pixels - mean) / deviation
            normalised[target == NO_IMAGERY] = 0
            image = torch.from_numpy(normalised).permute(2, 0, 1)[None].to(device)
            padding = (0, -width % _SIZE_MULTIPLE, 0, -height % _SIZE_MULTIPLE)
            with torch.inference_mode():
                logits = net(F.pad(image, padding))[0, :, :height, :width].float()
                chances = logits.sigmoid() if self._card.kind == "buildings" else logits.softmax(0)
                quantised = (chances * 255).round().byte().contiguous().cpu().numpy()
            yield quantised

    def _score(
        self, predictions: Iterable[NDArray[np.uint8]], thresholds: Thresholds
    ) -> dict[str, float]:
        tally = Tally(self._card.model_copy(update={"thresholds": thresholds}))
        for example, chances in zip(self._examples, predictions, strict=True):
            tally.add(example.target, example.target < UNLABELLED, chances)
        scores = tally.headline()
        return scores | {"score": float(np.mean(list(scores.values())))}
