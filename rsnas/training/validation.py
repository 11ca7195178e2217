"""Predict with a torch net as its ONNX export would, validate it, and tune its thresholds."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rsnas.card import Kind, ModelCard, Thresholds
from rsnas.evaluation.evaluator import SegmentationMetrics
from rsnas.imagery.scene import Patch
from rsnas.inference.model import Forward, Model, fill_and_pad, quantize, run_in_windows
from rsnas.nets.base import Net
from rsnas.training.data.cache import UNLABELLED, CachedExample

# More pixels than this add time to each validation, but no certainty.
_MAX_VALIDATION_PIXELS = 24_000_000
# Each threshold, the metric that it is chosen by, and the values to try. The
# confidence threshold stays at 0: in an unseen place a net is less sure, and would lose buildings.
_THRESHOLD_GRID = (
    ("building", "building_iou", (0.3, 0.4, 0.5, 0.6, 0.7)),
    ("outline", "object_f1", (0.3, 0.4, 0.5, 0.6, 0.7)),
)
# A smaller gain is noise, and the default threshold is the safer one in an unseen place.
_MIN_THRESHOLD_GAIN = 0.003
# Training has improved on a trained net only if it gains this much. Less is noise.
MIN_GAIN = 0.005
_MIN_F1_GAIN = 0.1


class Predictor(nn.Module):
    """A net with its normalisation and activation: raw band values in, probabilities out.

    This is the module that is exported to ONNX. Making one puts the net in evaluation mode.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, net: nn.Module, card: ModelCard) -> None:
        super().__init__()
        self.net = net
        self._kind = card.kind
        self.register_buffer("mean", torch.tensor(card.mean).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(card.std).view(1, -1, 1, 1))
        self.to(next(net.parameters()).device).eval()

    def forward(self, image: Tensor) -> Tensor:
        """Return the probabilities for images of shape (batch, bands, height, width)."""
        return probabilities(self.net((image - self.mean) / self.std), self._kind)

    @torch.inference_mode()
    def run(self, images: NDArray[np.float32]) -> NDArray[np.float32]:
        """Predict from and to numpy arrays, as an ONNX Runtime session does."""
        probs = self(torch.from_numpy(images).to(self.mean.device))
        return probs.float().contiguous().cpu().numpy()


def probabilities(logits: Tensor, kind: Kind) -> Tensor:
    """Apply the sigmoid for buildings, or else the softmax over axis 1."""
    if kind == "buildings":
        return logits.sigmoid()
    # Written out, because ONNX Runtime's Softmax over channels takes longer than the whole net.
    exponentials = (logits - logits.amax(dim=1, keepdim=True)).exp()
    return exponentials / exponentials.sum(dim=1, keepdim=True)


def iou_of(scores: dict[str, float]) -> float:
    """Return the building IoU or the mean IoU among a segmenter's validation metrics."""
    return next(iter(scores.values()))


def is_better(after: dict[str, float], before: dict[str, float]) -> bool:
    """Return whether a segmenter's validation metrics show a gain.

    The IoU decides. With few buildings the object F1 moves in large steps, so it counts only if it
    rises by much while the IoU holds, as it does when merged buildings come apart.
    """
    iou_gain = iou_of(after) - iou_of(before)
    f1_gain = after.get("object_f1", 0) - before.get("object_f1", 0)
    return iou_gain >= MIN_GAIN or (iou_gain > -MIN_GAIN and f1_gain >= _MIN_F1_GAIN)


def predict_patch(forward: Forward, card: ModelCard, patch: Patch) -> NDArray[np.uint8]:
    """Segment a patch in the same windows as `rsnas segment` would.

    Returns:
        Probabilities scaled to 0-255, of shape (outputs, height, width).
    """
    height, width = patch.valid.shape
    probs = run_in_windows(forward, card, fill_and_pad([patch], card))
    return quantize(probs)[0, :, :height, :width]


class Validator:
    """Computes a segmenter's metrics on the validation examples, or on a sample if they are many.

    Args:
        examples: The validation split.
        card: The card of the data, with the default thresholds.
        crop_size: The side of the training crops, which is the window of a windowed net.
    """

    def __init__(self, examples: Sequence[CachedExample], card: ModelCard, crop_size: int) -> None:
        pixels = sum(example.target.size for example in examples)
        stride = 1 + pixels // _MAX_VALIDATION_PIXELS
        self._examples = examples[::stride]
        self._card = card
        self._crop_size = crop_size

    def scores(self, net: Net) -> dict[str, float]:
        """Return the metrics at the default thresholds, and their mean as `score`."""
        return self._score(self.predict(net), self._card.thresholds)

    def score_model(self, model: Model) -> dict[str, float]:
        """Return the same metrics for an exported model, at its own thresholds."""
        predictions = (model.predict([example.patch()])[0] for example in self._examples)
        return self._score(predictions, model.card.thresholds)

    def score_teacher(self) -> dict[str, float]:
        """Return the same metrics for the teacher's probabilities, which the examples must have."""
        predictions = (e.teacher_probs for e in self._examples if e.teacher_probs is not None)
        return self._score(predictions, self._card.thresholds)

    def best_thresholds(self, net: Net) -> tuple[Thresholds, dict[str, float]]:
        """Tune a building model's thresholds one at a time, and return them with their metrics."""
        predictions = list(self.predict(net))
        best = self._card.thresholds
        best_scores = self._score(predictions, best)
        if self._card.kind != "buildings":
            return best, best_scores
        for name, metric, values in _THRESHOLD_GRID:
            for value in sorted(set(values) - {getattr(best, name)}):
                thresholds = best.model_copy(update={name: value})
                scores = self._score(predictions, thresholds)
                if scores[metric] > best_scores[metric] + _MIN_THRESHOLD_GAIN:
                    best = thresholds
                    best_scores = scores
        return best, best_scores

    def predict(self, net: Net) -> Iterator[NDArray[np.uint8]]:
        """Yield a net's probabilities times 255 for each example that is scored."""
        window = self._crop_size if net.is_windowed else None
        card = self._card.model_copy(update={"size_multiple": net.size_multiple, "window": window})
        forward = Predictor(net, card).run
        return (predict_patch(forward, card, example.patch()) for example in self._examples)

    def _score(
        self, predictions: Iterable[NDArray[np.uint8]], thresholds: Thresholds
    ) -> dict[str, float]:
        metrics = SegmentationMetrics(self._card.model_copy(update={"thresholds": thresholds}))
        for example, probs in zip(self._examples, predictions, strict=True):
            metrics.add(example.target, example.target < UNLABELLED, probs)
        scores = metrics.summary()
        return scores | {"score": float(np.mean(list(scores.values())))}
