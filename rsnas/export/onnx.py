"""A net as an ONNX graph, and the checks that it is the same net.

A run to an ONNX graph with its card, checked and measured.
"""

import io
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import nn

from rsnas.card import MAX_DIFFERENCE, ONNX_CARD_KEY, ONNX_GENOTYPE_KEY, ModelCard
from rsnas.config.commands import ExportConfig
from rsnas.errors import RsnasError
from rsnas.evaluation.evaluator import SegmentationMetrics
from rsnas.inference.model import Forward, fill_and_pad, quantize
from rsnas.inference.precision import pack_kernels, to_fp16, to_int8
from rsnas.inference.session import INPUT_NAME, OUTPUT_NAME, Session
from rsnas.nets.base import Net
from rsnas.nets.genotype import Genotype
from rsnas.nets.spec import Architecture
from rsnas.records import Notes
from rsnas.training.checkpoint import load_check_tiles, load_checkpoint
from rsnas.training.data import UNLABELLED
from rsnas.training.validation import Predictor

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


def largest_difference(
    one: Forward, other: Forward, images: NDArray[np.float32], card: ModelCard
) -> float:
    """On the tiles as one batch, and on an oblong piece that the exporter has not seen either."""
    height, width = (card.input_size or count * card.size_multiple for count in (3, 2))
    batches = (images, np.ascontiguousarray(images[:1, :, :height, :width]))
    return float(np.max([abs(one(batch) - other(batch)).max() for batch in batches]))


def measure_halo(run: Forward, tiles: Sequence[NDArray[np.float32]], multiple: int) -> int | None:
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


_NOTABLE_LOSS = 0.02


def convert(
    run: Path, config: ExportConfig, notes: Notes
) -> tuple[bytes, ModelCard, dict[str, Any]]:
    """Fails unless ONNX Runtime agrees with torch on the run's real tiles."""
    precision, is_compact, description = config.precision, config.compact, config.description
    net, architecture, card = load_checkpoint(run)
    patches, targets = zip(*load_check_tiles(run), strict=True)
    if len(patches[0].pixels) != len(card.mean):
        raise RsnasError(f"{run}: its check tiles are of another run; copy the whole run folder")
    images, bands = fill_and_pad(patches, card), len(card.imagery.bands)
    graph = to_onnx(Predictor(net.for_inference(), card), bands, card.input_size)
    exact = Session(graph.SerializeToString())
    difference = largest_difference(Predictor(net, card).run, exact.run, images, card)
    if not difference <= MAX_DIFFERENCE:
        raise RsnasError(
            f"{run}: ONNX Runtime differs from torch by {difference:.2g} in probability, so "
            "nothing was written; train again, and report this if it recurs"
        )
    speed = "latency_ms_per_image" if card.input_size else "latency_ms_per_mpx"
    record: dict[str, Any] = {"largest_difference": difference, speed: _latency(exact, card)}
    if is_compact or precision != "fp32":
        if is_compact:
            graph = pack_kernels(graph)
        else:
            graph = to_fp16(graph) if precision == "fp16" else to_int8(graph, images)
        narrow = Session(graph.SerializeToString())
        before, after = (_scores(session, images, targets, card) for session in (exact, narrow))
        latency = _latency(narrow, card)
        record["cpu_speed_against_fp32"], record[speed] = record[speed] / latency, latency
        record["score_change"] = {name: after[name] - before[name] for name in before}
        change = abs(narrow.run(images) - exact.run(images)).mean()
        record["mean_probability_change"] = float(change)
        if min(record["score_change"].values()) < -_NOTABLE_LOSS:
            notes.warn("this form scores worse; evaluate it beside a plain export")
    reach = {} if card.input_size else _reach(net, exact, images, card)
    card = card.model_copy(update=reach | {"precision": precision, "description": description})
    return with_card(graph, card, architecture), card, record


def _reach(
    net: Net, session: Session, images: NDArray[np.float32], card: ModelCard
) -> dict[str, int]:
    """The halo that the net needs or, where none is enough, the window that it was trained on."""
    halo = None if net.is_windowed else measure_halo(session.run, list(images), card.size_multiple)
    if halo:
        return {"halo": halo}
    window = card.provenance["recipe"]["crop_size"]
    return {"halo": window // 2, "window": window}


def _latency(session: Session, card: ModelCard) -> float:
    bands = len(card.imagery.bands)
    if side := card.input_size:
        return session.latency(bands, side) * side**2 / 1e6
    return session.latency(bands)


def _scores(
    session: Session,
    images: NDArray[np.float32],
    targets: tuple[NDArray[np.uint16], ...],
    card: ModelCard,
) -> dict[str, float]:
    if card.task == "classification":
        right = session.run(images).argmax(axis=1) == [target.min() for target in targets]
        return {"accuracy": float(right.mean())}
    metrics = SegmentationMetrics(card)
    for target, probs in zip(targets, quantize(session.run(images)), strict=True):
        metrics.add(target, target < UNLABELLED, probs)
    return metrics.summary()
