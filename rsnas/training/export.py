"""A net as an ONNX graph, and the checks that it is the same net."""

import io
import warnings
from collections.abc import Sequence

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import nn

from rsnas.card import ONNX_CARD_KEY, ModelCard
from rsnas.inference.ensembles import Run
from rsnas.inference.session import INPUT_NAME, OUTPUT_NAME
from rsnas.nets.blueprint import Architecture
from rsnas.nets.genotype import Genotype

ONNX_GENOTYPE_KEY = "rsnas genotype"
MAX_DIFFERENCE = 1e-3
_OPSET = 17
_HALOS = (16, 32, 48, 64, 96, 128, 192)
# Probability that may change per pixel of seam: with windows of 1024 px, 1 pixel in 2,500.
# The aim is 1 in 1,000, and a few tiles tell the change only roughly.
_SEAM_CHANGE = 0.2


def to_onnx(net: nn.Module, bands: int, side: int | None = None) -> onnx.ModelProto:
    """The batch size stays free, and so do height and width unless `side` fixes them."""
    buffer, free = io.BytesIO(), {0: "batch"} | ({} if side else {2: "height", 3: "width"})
    with warnings.catch_warnings():
        # The tracing exporter is deprecated, but a search exports every candidate to time it, and
        # the newer one takes several seconds a net. pyproject.toml caps torch accordingly.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            net,
            (torch.zeros(1, bands, side or 64, side or 64),),
            buffer,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=_OPSET,
            input_names=[INPUT_NAME],
            output_names=[OUTPUT_NAME],
            dynamic_axes={INPUT_NAME: free, OUTPUT_NAME: free},
        )
    return onnx.load_from_string(buffer.getvalue())


def with_card(graph: onnx.ModelProto, card: ModelCard, architecture: Architecture) -> bytes:
    documents = {ONNX_CARD_KEY: card.to_json()}
    if isinstance(architecture, Genotype):
        documents[ONNX_GENOTYPE_KEY] = architecture.to_json()
    onnx.helper.set_model_props(graph, documents)
    graph.graph.output[0].type.tensor_type.shape.dim[1].dim_value = len(card.outputs)
    return graph.SerializeToString()


def largest_difference(one: Run, other: Run, images: NDArray[np.float32], card: ModelCard) -> float:
    """On the tiles as one batch, and on an oblong piece that the exporter has not seen either."""
    height, width = (card.input_size or count * card.size_multiple for count in (3, 2))
    batches = (images, np.ascontiguousarray(images[:1, :, :height, :width]))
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
