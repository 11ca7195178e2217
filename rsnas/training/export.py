"""A net as an ONNX graph, and the checks that it is the same net."""

import io
import warnings
from collections.abc import Sequence

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rsnas.card import ONNX_CARD_KEY, ModelCard
from rsnas.inference.ensembles import Run
from rsnas.inference.session import INPUT_NAME, OUTPUT_NAME

MAX_DIFFERENCE = 1e-3
_OPSET = 17
_HALOS = (16, 32, 48, 64, 96, 128, 192)
# Probability that may change per pixel of seam: with windows of 1024 px, 1 pixel in 2,000.
_SEAM_CHANGE = 0.25


class Predictor(nn.Module):
    """Raw band values to probabilities."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, net: nn.Module, card: ModelCard) -> None:
        super().__init__()
        self.net, self._is_buildings = net, card.kind == "buildings"
        self.register_buffer("mean", torch.tensor(card.mean).view(1, -1, 1, 1))
        self.register_buffer("deviation", torch.tensor(card.deviation).view(1, -1, 1, 1))
        self.eval()

    def forward(self, image: Tensor) -> Tensor:
        logits = self.net((image - self.mean) / self.deviation)
        if self._is_buildings:
            return logits.sigmoid()
        # Written out, because ONNX Runtime's Softmax over channels takes longer than the whole net.
        odds = (logits - logits.amax(dim=1, keepdim=True)).exp()
        return odds / odds.sum(dim=1, keepdim=True)

    @torch.inference_mode()
    def run(self, images: NDArray[np.float32]) -> NDArray[np.float32]:
        return self(torch.from_numpy(images)).numpy()


def to_onnx(net: nn.Module, bands: int) -> onnx.ModelProto:
    """Batch size, height and width stay free."""
    buffer, free = io.BytesIO(), {0: "batch", 2: "height", 3: "width"}
    with warnings.catch_warnings():
        # The tracing exporter is deprecated, but a search exports every candidate to time it, and
        # the newer one takes several seconds a net. pyproject.toml caps torch accordingly.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            net,
            (torch.zeros(1, bands, 64, 64),),
            buffer,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=_OPSET,
            input_names=[INPUT_NAME],
            output_names=[OUTPUT_NAME],
            dynamic_axes={INPUT_NAME: free, OUTPUT_NAME: free},
        )
    return onnx.load_from_string(buffer.getvalue())


def with_card(graph: onnx.ModelProto, card: ModelCard) -> bytes:
    onnx.helper.set_model_props(graph, {ONNX_CARD_KEY: card.to_json()})
    graph.graph.output[0].type.tensor_type.shape.dim[1].dim_value = len(card.outputs)
    return graph.SerializeToString()


def largest_difference(one: Run, other: Run, images: NDArray[np.float32], multiple: int) -> float:
    """On the tiles as one batch, and on an oblong piece that the exporter has not seen either."""
    batches = (images, np.ascontiguousarray(images[:1, :, : 3 * multiple, : 2 * multiple]))
    return float(np.max([abs(one(batch) - other(batch)).max() for batch in batches]))


def measure_halo(run: Run, tiles: Sequence[NDArray[np.float32]], multiple: int) -> int | None:
    """The context with which cutting an image no longer changes the answer; None if none is.

    The theoretical reach is hundreds of pixels, but a trained net uses far less.
    """
    strips = np.stack([np.concatenate([tile, tile[..., ::-1]], axis=2) for tile in tiles])
    # Mirroring must not put a seam of its own where the cut is.
    strips = np.roll(strips, tiles[0].shape[2] // 2, axis=3)
    middle, whole = strips.shape[3] // 2, run(strips)
    for reach in sorted({halo + -halo % multiple for halo in _HALOS}):
        left = run(np.ascontiguousarray(strips[..., : middle + reach]))[..., :middle]
        right = run(np.ascontiguousarray(strips[..., middle - reach :]))[..., reach:]
        change = abs(np.concatenate([left, right], axis=3) - whole).max(axis=1)
        if change.sum(axis=2).mean() <= _SEAM_CHANGE:
            return reach
    return None
