"""Export a run to one ONNX file, which takes raw band values and carries its model card.

The fp32 graph is always compared with torch. A graph in lower precision is then compared with
the fp32 one, so that the user sees what it costs and gains.
"""

import io
import logging
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import nn

from rsnas.card import MAX_ONNX_DIFFERENCE, ONNX_CARD_KEY, ONNX_GENOTYPE_KEY, ModelCard
from rsnas.config.commands import ExportConfig
from rsnas.errors import RsnasError
from rsnas.export.checks import (
    Measurements,
    largest_difference,
    measure_halo,
    measure_latency,
    score_tiles,
)
from rsnas.inference.model import fill_and_pad
from rsnas.inference.precision import pack_kernels, to_fp16, to_int8
from rsnas.inference.session import INPUT_NAME, OUTPUT_NAME, Session
from rsnas.nets.base import Net
from rsnas.nets.genotype import Genotype
from rsnas.nets.spec import Architecture
from rsnas.records import Notes
from rsnas.training.checkpoint import load_check_tiles, load_checkpoint
from rsnas.training.data.cache import CachedExample
from rsnas.training.recipes import trained_crop_size
from rsnas.training.validation import Predictor

_OPSET = 17
# The side of the image with which a net of free size is traced.
_TRACE_SIZE = 64
# Lower precision gets a warning if it lowers a validation metric by more than this.
_MAX_SILENT_DROP = 0.02

_log = logging.getLogger(__name__)


class ExportedModel(NamedTuple):
    """A serialized ONNX model, the card that it carries, and what was measured of it."""

    graph: bytes
    card: ModelCard
    measurements: Measurements


def export_run(run: Path, config: ExportConfig, notes: Notes) -> ExportedModel:
    """Convert a run's checkpoint to ONNX, in the precision that `config` asks for.

    Args:
        run: A run folder, or its checkpoint.
        config: The command's options.
        notes: Gets a warning if the precision lowers a metric.

    Raises:
        RsnasError: If ONNX Runtime does not agree with torch on the run's check tiles.
    """
    net, architecture, card = load_checkpoint(run)
    tiles = load_check_tiles(run, card)
    images = fill_and_pad([tile.patch() for tile in tiles], card)
    graph = to_onnx(Predictor(net.for_inference(), card), len(card.imagery.bands), card.input_size)
    fp32_session = Session(graph.SerializeToString())

    difference = largest_difference(Predictor(net, card).run, fp32_session.run, images, card=card)
    if not difference <= MAX_ONNX_DIFFERENCE:  # which also refuses NaN
        raise RsnasError(
            f"{run}: ONNX Runtime differs from torch by {difference:.2g} in probability, so "
            "nothing was written; train again, and report this if it recurs"
        )
    _log.info("%s: ONNX Runtime is within %.2g of torch on %d tiles", run, difference, len(tiles))

    measurements = Measurements()
    latency = measure_latency(fp32_session, card)
    if config.compact or config.precision != "fp32":
        graph = _lower_precision(graph, config, images)
        session = Session(graph.SerializeToString())
        fp32_latency = latency
        latency = measure_latency(session, card)
        score_change, mean_change = _compare(
            fp32_session.run(images), session.run(images), tiles=tiles, card=card
        )
        _warn_of_drop(score_change, config, notes)
        measurements = Measurements(
            cpu_speed_against_fp32=fp32_latency / latency,
            score_change=score_change,
            mean_probability_change=mean_change,
        )
    is_segmenter = card.task == "segmentation"
    measurements = replace(
        measurements,
        largest_difference=difference,
        latency_ms_per_mpx=latency if is_segmenter else None,
        latency_ms_per_image=None if is_segmenter else latency,
    )

    if is_segmenter:
        card = _with_halo(card, net, fp32_session, images=images)
    card = card.model_copy(update=config.model_dump(include={"precision", "description"}))
    return ExportedModel(_serialize(graph, card, architecture), card, measurements)


def to_onnx(net: nn.Module, bands: int, side: int | None = None) -> onnx.ModelProto:
    """Trace a net. The batch size stays free, and so do height and width unless `side` is given."""
    dynamic_axes = {0: "batch"} if side else {0: "batch", 2: "height", 3: "width"}
    size = side or _TRACE_SIZE
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        # The tracing exporter is deprecated, but a search exports every candidate to time it, and
        # the newer one takes several seconds a net. pyproject.toml caps torch accordingly.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            net,
            (torch.zeros(1, bands, size, size),),
            buffer,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=_OPSET,
            input_names=[INPUT_NAME],
            output_names=[OUTPUT_NAME],
            dynamic_axes={INPUT_NAME: dynamic_axes, OUTPUT_NAME: dynamic_axes},
        )
    return onnx.load_from_string(buffer.getvalue())


def _lower_precision(
    graph: onnx.ModelProto, config: ExportConfig, calibration_images: NDArray[np.float32]
) -> onnx.ModelProto:
    if config.compact:
        return pack_kernels(graph)
    if config.precision == "fp16":
        return to_fp16(graph)
    return to_int8(graph, calibration_images)


def _compare(
    fp32_probs: NDArray[np.float32],
    probs: NDArray[np.float32],
    *,
    tiles: Sequence[CachedExample],
    card: ModelCard,
) -> tuple[dict[str, float], float]:
    """Return the change from fp32 in each metric, and the mean absolute change in probability."""
    before = score_tiles(fp32_probs, tiles, card)
    after = score_tiles(probs, tiles, card)
    score_change = {name: after[name] - before[name] for name in before}
    return score_change, float(abs(probs - fp32_probs).mean())


def _warn_of_drop(score_change: dict[str, float], config: ExportConfig, notes: Notes) -> None:
    """Warn about the metric that fell most, if it fell notably."""
    metric = min(score_change, key=lambda name: score_change[name])
    drop = -score_change[metric]
    if drop > _MAX_SILENT_DROP:
        cause = "--compact" if config.compact else config.precision
        notes.warn(f"{cause} lowers {metric} by {drop:.2f}; evaluate it beside a plain export")


def _with_halo(
    card: ModelCard, net: Net, session: Session, *, images: NDArray[np.float32]
) -> ModelCard:
    """Add the halo that a segmenter needs or, if none is enough, the window it was trained on."""
    halo = None if net.is_windowed else measure_halo(session.run, list(images), card.size_multiple)
    if halo:
        _log.info("the net needs a halo of %d px", halo)
        return card.model_copy(update={"halo": halo})
    window = trained_crop_size(card)
    _log.info("no halo is enough, so the net will run in blended windows of %d px", window)
    return card.model_copy(update={"halo": window // 2, "window": window})


def _serialize(graph: onnx.ModelProto, card: ModelCard, architecture: Architecture) -> bytes:
    """Return the model's bytes, with its card, and any genotype, in its metadata."""
    metadata = {ONNX_CARD_KEY: card.to_json()}
    if isinstance(architecture, Genotype):
        metadata[ONNX_GENOTYPE_KEY] = architecture.to_json()
    onnx.helper.set_model_props(graph, metadata)
    channel_axis = graph.graph.output[0].type.tensor_type.shape.dim[1]
    channel_axis.dim_value = len(card.outputs)
    return graph.SerializeToString()
