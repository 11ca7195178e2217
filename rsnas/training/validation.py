"""A net with the normalisation before it and the activation after it.

Score a net on held-out examples, and choose its thresholds there.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rsnas.card import Kind, ModelCard, Thresholds
from rsnas.evaluation.evaluator import SegmentationMetrics
from rsnas.imagery.scene import Patch
from rsnas.inference.model import Forward, fill_and_pad, quantize, run_in_windows
from rsnas.nets.base import Net
from rsnas.training.data import UNLABELLED, CachedExample


def probabilities(logits: Tensor, kind: Kind) -> Tensor:
    if kind == "buildings":
        return logits.sigmoid()
    # Written out, because ONNX Runtime's Softmax over channels takes longer than the whole net.
    odds = (logits - logits.amax(dim=1, keepdim=True)).exp()
    return odds / odds.sum(dim=1, keepdim=True)


def predict_patch(run: Forward, card: ModelCard, patch: Patch) -> NDArray[np.uint8]:
    """As `segment` would, in the same windows."""
    images, (height, width) = fill_and_pad([patch], card), patch.valid.shape
    return quantize(run_in_windows(run, card, images))[0, :, :height, :width]


class Predictor(nn.Module):
    """Raw band values to probabilities."""

    mean: Tensor
    std: Tensor

    def __init__(self, net: nn.Module, card: ModelCard) -> None:
        super().__init__()
        self.net, self._kind = net, card.kind
        self.register_buffer("mean", torch.tensor(card.mean).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(card.std).view(1, -1, 1, 1))
        self.to(next(net.parameters()).device).eval()

    def forward(self, image: Tensor) -> Tensor:
        return probabilities(self.net((image - self.mean) / self.std), self._kind)

    @torch.inference_mode()
    def run(self, images: NDArray[np.float32]) -> NDArray[np.float32]:
        probs = self(torch.from_numpy(images).to(self.mean.device))
        return probs.float().contiguous().cpu().numpy()


# More than this adds time to each check but no certainty.
_MAX_PIXELS = 24_000_000
# Each threshold, the score that it is chosen by, and the values to try beside its default.
_CANDIDATES = (
    ("building", "building_iou", (0.3, 0.4, 0.6, 0.7)),
    ("outline", "object_f1", (0.3, 0.4, 0.6, 0.7)),
    ("confidence", "object_f1", (0.7, 0.75, 0.8)),
)


class Validator:
    def __init__(self, examples: list[CachedExample], card: ModelCard, crop_size: int) -> None:
        self._crop_size = crop_size
        pixels = sum(example.target.size for example in examples)
        self._examples, self._card = examples[:: 1 + pixels // _MAX_PIXELS], card

    def scores(self, net: Net) -> dict[str, float]:
        return self._score(self._predict(net), self._card.thresholds)

    def best_thresholds(self, net: Net) -> tuple[Thresholds, dict[str, float]]:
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

    def _predict(self, net: Net) -> Iterator[NDArray[np.uint8]]:
        window = self._crop_size if net.is_windowed else None
        card = self._card.model_copy(update={"size_multiple": net.size_multiple, "window": window})
        run = Predictor(net, card).run
        return (predict_patch(run, card, example.patch()) for example in self._examples)

    def _score(
        self, predictions: Iterable[NDArray[np.uint8]], thresholds: Thresholds
    ) -> dict[str, float]:
        metrics = SegmentationMetrics(self._card.model_copy(update={"thresholds": thresholds}))
        for example, probs in zip(self._examples, predictions, strict=True):
            metrics.add(example.target, example.target < UNLABELLED, probs)
        scores = metrics.summary()
        return scores | {"score": float(np.mean(list(scores.values())))}
