"""Export a run to one ONNX file, which takes raw band values and carries its model card.

The fp32 graph is always compared with torch. A graph in lower precision is then compared with
the fp32 one, so that the user sees what it costs and gains. By default that decides for or against
int8.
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

from rsnas.card import (
    MAX_ONNX_DIFFERENCE,
    ONNX_CARD_KEY,
    ONNX_KEY_PREFIX,
    ModelCard,
    Precision,
)
from rsnas.config.commands.export import ExportConfig
from rsnas.errors import RsnasError, UsageError
from rsnas.export.checks import (
    Measurements,
    compare_with_fp32,
    largest_difference,
    measure_halo,
    measure_latency,
)
from rsnas.export.quantize import can_quantize, to_int8
from rsnas.inference.model import fill_and_pad
from rsnas.inference.precision import pack_kernels, to_fp16
from rsnas.inference.session import INPUT_NAME, OUTPUT_NAME, Session
from rsnas.nets.base import Net
from rsnas.nets.spec import Architecture
from rsnas.records import Notes
from rsnas.training.checkpoint import Checkpoint, load_check_tiles, load_checkpoint, metadata_key
from rsnas.training.data.cache import CachedExample
from rsnas.training.recipes import trained_crop_size
from rsnas.training.validation import Predictor

_OPSET = 17
# The side of the image with which a net of free size is traced.
_TRACE_SIZE = 64
# Lower precision gets a warning if it lowers a validation metric by more than this.
_MAX_SILENT_DROP = 0.02
# `--precision auto` takes int8 only within these bounds. The speed-up leaves room for timing noise.
_MAX_INT8_DROP = 0.005
_MAX_INT8_PROBABILITY_CHANGE = 0.03
_MIN_INT8_SPEEDUP = 1.2
# So many check tiles are compared with torch and give the halo, and so many calibrate int8.
_SAMPLE_TILES = 8
_CALIBRATION_TILES = 16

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
        notes: Gets a warning if the precision lowers a metric, or the reason against int8.

    Raises:
        RsnasError: If ONNX Runtime does not agree with torch on the run's check tiles.
    """
    checkpoint = load_checkpoint(run)
    tiles = load_check_tiles(run, checkpoint.card)
    return export_checkpoint(checkpoint, tiles, config, notes=notes, source=run)


def export_in_fp32(run: Path) -> bytes:
    """Return a run's net as an fp32 model, for a command that takes a run in place of a model.

    It is checked against torch as any export is, but nothing is quantized or timed.
    """
    net, architecture, card = load_checkpoint(run)
    tiles = load_check_tiles(run, card)[:_SAMPLE_TILES]
    sample = fill_and_pad([tile.patch() for tile in tiles], card)
    graph, session, _ = _checked_graph(net, card, sample, source=run)
    if card.task == "segmentation":
        card = _with_halo(card, net, session, images=sample)
    return _serialize(graph, card, architecture)


def export_checkpoint(
    checkpoint: Checkpoint,
    tiles: Sequence[CachedExample],
    config: ExportConfig,
    *,
    notes: Notes,
    source: Path,
) -> ExportedModel:
    """Do `export_run` for a net in memory, with square `tiles` of one size to check it on."""
    net, architecture, card = checkpoint
    if card.task != "segmentation" or net.is_windowed:
        config.refuse(["halo"], "to a classifier, or to a net that runs in blended windows")
    if config.upsample_to:
        card = _with_upsampling(card, config.upsample_to)
    images = fill_and_pad([tile.patch() for tile in tiles], card)
    sample = images[:_SAMPLE_TILES]
    graph, fp32, difference = _checked_graph(net, card, sample, source=source)

    precision = _first_choice(config)
    if precision == "int8" and not can_quantize(graph):
        reason = "the net has LayerNorm, and no linear layers to quantize"
        if config.precision == "int8":
            raise UsageError(f"--precision int8: {reason}; drop it, or use --compact")
        notes.add(int8_not_used=reason)
        precision = "fp32"
    session = fp32
    measurements = Measurements()
    if precision != "fp32" or config.compact:
        lowered = _lower_precision(graph, precision, card, images=images)
        lowered_session = Session(lowered.SerializeToString())
        comparison = compare_with_fp32(lowered_session, fp32, images, tiles=tiles, card=card)
        _log.info("%s against fp32: %s", precision, comparison)
        # A net that was searched for a latency in int8 would exceed that limit in fp32.
        is_required = card.provenance.get("precision") == "int8"
        is_optional = config.precision == "auto" and not config.compact and not is_required
        if is_optional and (objection := _objection_to_int8(comparison, card)):
            notes.add(int8_not_used=objection)
            precision = "fp32"
        else:
            graph = lowered
            session = lowered_session
            measurements = comparison
            _warn_of_drop(comparison, "--compact" if config.compact else precision, notes)

    is_segmenter = card.task == "segmentation"
    latency = measure_latency(session, card)
    measurements = replace(
        measurements,
        largest_difference=difference,
        latency_ms_per_mpx=latency if is_segmenter else None,
        latency_ms_per_image=None if is_segmenter else latency,
    )
    if config.halo:
        card = card.model_copy(update={"halo": config.halo, "window": None})
    elif is_segmenter:
        card = _with_halo(card, net, fp32, images=sample)
    description = config.description or card.description
    card = card.model_copy(update={"precision": precision, "description": description})
    return ExportedModel(_serialize(graph, card, architecture), card, measurements)


def to_onnx(net: nn.Module, bands: int, side: int | None = None) -> onnx.ModelProto:
    """Trace a net. The batch size stays free, and so do height and width unless `side` is given."""
    dynamic_axes = {0: "batch"} if side else {0: "batch", 2: "height", 3: "width"}
    size = side or _TRACE_SIZE
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        # The tracing exporter is deprecated. The newer one gives no faster graph and takes seconds
        # for each net (`benchmarks.exporters`), of which a search exports one at every round.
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
    model = onnx.load_from_string(buffer.getvalue())
    _unshare_weights(model.graph)
    return model


def _unshare_weights(graph: onnx.GraphProto) -> None:
    """Give each layer its own copy of weights that the exporter shared because they are equal.

    The biases of an untrained net are. The quantizer would leave their convolutions in fp32.
    """
    weights = {tensor.name: tensor for tensor in graph.initializer}
    for node in list(graph.node):
        if node.op_type == "Identity" and node.input[0] in weights:
            copy = graph.initializer.add()
            copy.CopyFrom(weights[node.input[0]])
            copy.name = node.output[0]
            graph.node.remove(node)


def _checked_graph(
    net: Net, card: ModelCard, sample: NDArray[np.float32], *, source: Path
) -> tuple[onnx.ModelProto, Session, float]:
    """Return the fp32 graph, its session, and its largest difference from torch on `sample`."""
    graph = to_onnx(Predictor(net.for_inference(), card), len(card.imagery.bands), card.input_size)
    fp32 = Session(graph.SerializeToString())
    difference = largest_difference(Predictor(net, card).run, fp32.run, sample, card=card)
    if not difference <= MAX_ONNX_DIFFERENCE:  # which also refuses NaN
        raise RsnasError(
            f"{source}: ONNX Runtime differs from torch by {difference:.2g} in probability, so "
            "nothing was written; train again, and report this if it recurs"
        )
    _log.info("%s: ONNX Runtime is within %.2g of torch", source, difference)
    return graph, fp32, difference


def _with_upsampling(card: ModelCard, pixel_size: float) -> ModelCard:
    sizes = card.imagery.pixel_size
    if card.task != "segmentation" or sizes is None:
        raise UsageError("--upsample-to applies only to a segmenter with a pixel size; drop it")
    finest, coarsest = sizes
    if not finest <= pixel_size <= coarsest:
        raise UsageError(
            f"--upsample-to {pixel_size:g}: the net knows pixels of {finest:g} to {coarsest:g} m; "
            "give a size between them"
        )
    imagery = card.imagery.model_copy(update={"upsample_to": pixel_size})
    return card.model_copy(update={"imagery": imagery})


def _first_choice(config: ExportConfig) -> Precision:
    if config.precision != "auto":
        return config.precision
    return "fp32" if config.compact or config.for_ == "deepness" else "int8"


def _lower_precision(
    graph: onnx.ModelProto, precision: Precision, card: ModelCard, *, images: NDArray[np.float32]
) -> onnx.ModelProto:
    """Return the graph in int8 or fp16 or, for fp32, with compact weights. It may be changed."""
    if precision == "int8":
        return to_int8(graph, card, images[:_CALIBRATION_TILES])
    return to_fp16(graph) if precision == "fp16" else pack_kernels(graph)


def _objection_to_int8(comparison: Measurements, card: ModelCard) -> str | None:
    """Return why `--precision auto` keeps fp32, or None if it takes int8."""
    assert comparison.score_change and comparison.cpu_speed_against_fp32
    assert comparison.mean_probability_change is not None
    # The first metric is the IoU or the accuracy.
    metric, change = next(iter(comparison.score_change.items()))
    if not change > -_MAX_INT8_DROP:
        return f"it lowers {metric} by {-change:.3f}"
    # A few easy tiles may score the same although the model has changed.
    mean_change = comparison.mean_probability_change * len(card.outputs)
    if not mean_change < _MAX_INT8_PROBABILITY_CHANGE:
        return f"it moves {mean_change:.1%} of the probability"
    if comparison.cpu_speed_against_fp32 < _MIN_INT8_SPEEDUP:
        return f"it runs at {comparison.cpu_speed_against_fp32:.2f} times the speed of fp32"
    return None


def _warn_of_drop(comparison: Measurements, cause: str, notes: Notes) -> None:
    """Warn about the metric that fell most, if it fell notably."""
    assert comparison.score_change
    metric, change = min(comparison.score_change.items(), key=lambda item: item[1])
    if -change > _MAX_SILENT_DROP:
        notes.warn(f"{cause} lowers {metric} by {-change:.2f}; evaluate it beside --precision fp32")


def _with_halo(
    card: ModelCard, net: Net, session: Session, *, images: NDArray[np.float32]
) -> ModelCard:
    """Add the halo that a segmenter needs or, if none is enough, the window it was trained on.

    A fine-tuned net keeps the halo of its start, and so its speed.
    """
    if card.halo:
        return card
    halo = None if net.is_windowed else measure_halo(session.run, list(images), card.size_multiple)
    if halo:
        _log.info("the net needs a halo of %d px", halo)
        return card.model_copy(update={"halo": halo})
    window = trained_crop_size(card)
    _log.info("no halo is enough, so the net will run in blended windows of %d px", window)
    return card.model_copy(update={"halo": window // 2, "window": window})


def _serialize(graph: onnx.ModelProto, card: ModelCard, architecture: Architecture) -> bytes:
    """Return the model's bytes, with its card and its architecture in its metadata."""
    key = ONNX_KEY_PREFIX + metadata_key(architecture)
    metadata = {ONNX_CARD_KEY: card.to_json(), key: architecture.to_json()}
    onnx.helper.set_model_props(graph, metadata)
    channel_axis = graph.graph.output[0].type.tensor_type.shape.dim[1]
    channel_axis.dim_value = len(card.outputs)
    return graph.SerializeToString()
