"""A net with the normalisation before it and the activation after it."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rsnas.card import Kind, ModelCard
from rsnas.imagery.scene import Patch
from rsnas.inference.ensembles import Run
from rsnas.inference.model import fill_and_pad, quantise, run_in_windows


def probabilities(logits: Tensor, kind: Kind) -> Tensor:
    if kind == "buildings":
        return logits.sigmoid()
    # Written out, because ONNX Runtime's Softmax over channels takes longer than the whole net.
    odds = (logits - logits.amax(dim=1, keepdim=True)).exp()
    return odds / odds.sum(dim=1, keepdim=True)


def predict_patch(run: Run, card: ModelCard, patch: Patch) -> NDArray[np.uint8]:
    """As `segment` would, in the same windows."""
    images, (height, width) = fill_and_pad([patch], card), patch.valid.shape
    return quantise(run_in_windows(run, card, images))[0, :, :height, :width]


class Predictor(nn.Module):
    """Raw band values to probabilities."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, net: nn.Module, card: ModelCard) -> None:
        super().__init__()
        self.net, self._kind = net, card.kind
        self.register_buffer("mean", torch.tensor(card.mean).view(1, -1, 1, 1))
        self.register_buffer("deviation", torch.tensor(card.deviation).view(1, -1, 1, 1))
        self.to(next(net.parameters()).device).eval()

    def forward(self, image: Tensor) -> Tensor:
        return probabilities(self.net((image - self.mean) / self.deviation), self._kind)

    @torch.inference_mode()
    def run(self, images: NDArray[np.float32]) -> NDArray[np.float32]:
        chances = self(torch.from_numpy(images).to(self.mean.device))
        return chances.float().contiguous().cpu().numpy()
