"""Post-training static quantization of an ONNX graph to int8, in the QDQ format.

Activations are uint8, with ranges calibrated on real images. Weights have a scale for each output
channel and use 7 of their 8 bits: x86 CPUs without VNNI add pairs of products in 16 bits, which
full-range weights would saturate, so the result would depend on the CPU.
"""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper
from onnxruntime import quantization

from rsnas.card import ModelCard
from rsnas.inference.session import INPUT_NAME

_CONV_NET_OPERATORS = ["Conv", "Add", "Relu", "Concat", "Resize", "Reshape", "Transpose", "Sigmoid"]
# The channels of a MobileNet's first block differ most in range, and it has little arithmetic.
_FIRST_BLOCK_CONVS = 3
# Beyond this a probability is within 1/255 of 0 or 1, so the 256 levels are better spent inside.
_MAX_BUILDING_LOGIT = 8
_WEIGHT_LEVELS = 64  # on each side of 0
_PATCH_STRIDE = 7
# The check tiles show one place. Calibrating on darker and brighter copies too leaves headroom.
_CALIBRATION_GAINS = (1, 0.6, 1.5)


def can_quantize(model: onnx.ModelProto) -> bool:
    """Return whether `to_int8` would quantize any layer.

    In a net with LayerNorm it takes only the linear layers, and the small ConvNeXts have none.
    """
    return _has_operator(model, "MatMul") or not _has_operator(model, "LayerNormalization")


def to_int8(
    model: onnx.ModelProto, card: ModelCard, images: NDArray[np.float32]
) -> onnx.ModelProto:
    """Quantize a float32 graph. Its input and output stay float32.

    Args:
        model: The graph, which is left unchanged.
        card: Its model card.
        images: Raw images to calibrate on, of shape (images, bands, height, width).
    """
    model = onnx.load_from_string(model.SerializeToString())
    overrides = {}
    excluded = []
    rounded = []
    # Other raw values would overflow the first convolution, once a GPU runs it in fp16.
    if card.imagery.values.bits == 8:
        if stem := _fold_normalization(model.graph, images):
            rounded = [stem.name]
        overrides[INPUT_NAME] = _fixed_range(0, 255)
    if _has_operator(model, "LayerNormalization"):
        # In a ConvNeXt or a transformer, the residual stream has outliers that 8 bits cannot
        # hold, and nearly all of the arithmetic is in the linear layers.
        operators = ["MatMul"]
        extra_options: dict[str, Any] = {"OpTypesToExcludeOutputQuantization": operators}
    else:
        if card.kind == "buildings":
            *_, head = (node for node in model.graph.node if node.op_type == "Conv")
            overrides[head.output[0]] = _fixed_range(-_MAX_BUILDING_LOGIT, _MAX_BUILDING_LOGIT)
        operators = _CONV_NET_OPERATORS
        extra_options = {"TensorQuantOverrides": overrides}
        if _has_operator(model, "Clip"):
            # A MobileNet's ReLU6 narrows the range to quantize. It is kept for `to_fp32`.
            operators = [*operators, "Clip"]
            extra_options["QDQKeepRemovableActivations"] = True
            convs = np.cumsum([node.op_type == "Conv" for node in model.graph.node])
            first_block = model.graph.node[: np.count_nonzero(convs <= _FIRST_BLOCK_CONVS)]
            excluded = [node.name for node in first_block]
        _round_kernels(model.graph, [*excluded, *rounded])

    with tempfile.TemporaryDirectory() as folder, _root_logger_silenced():
        source = Path(folder, "fp32.onnx")
        target = Path(folder, "int8.onnx")
        onnx.save(model, source)
        quantization.quantize_static(
            source,
            target,
            _CalibrationImages(images, card),
            op_types_to_quantize=operators,
            nodes_to_exclude=excluded,
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,
            extra_options=extra_options,
        )
        quantized = onnx.load(target)
    _read_shapes_from_quantized(quantized.graph)
    return quantized


class _CalibrationImages(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, images: NDArray[np.float32], card: ModelCard) -> None:
        brightest = 255 if card.imagery.values.bits == 8 else np.inf
        self._inputs = (
            {INPUT_NAME: np.minimum(gain * image[None], np.float32(brightest))}
            for gain in _CALIBRATION_GAINS
            for image in images
        )

    def get_next(self) -> dict[str, NDArray[np.float32]] | None:
        return next(self._inputs, None)


def _fixed_range(low: float, high: float) -> list[dict[str, Any]]:
    return [{"rmin": np.array(low, np.float32), "rmax": np.array(high, np.float32)}]


def _fold_normalization(
    graph: onnx.GraphProto, images: NDArray[np.float32]
) -> onnx.NodeProto | None:
    """Make the first convolution take raw values, if it pads nothing.

    Normalizing in float32 would take a tenth of a small int8 net's time. With padding the fold is
    not exact, because a padded zero stands for the band's mean.

    Returns:
        That convolution, whose kernel is now rounded to int8 levels; None if nothing was folded.
    """
    subtract = _only_reader(graph, INPUT_NAME)
    divide = _only_reader(graph, subtract.output[0]) if subtract else None
    conv = _only_reader(graph, divide.output[0]) if divide else None
    if not (subtract and divide and conv and conv.op_type == "Conv"):
        return None
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    operands = [subtract.input[1], divide.input[1], *conv.input[1:]]
    is_padded = any(entry.name == "pads" and any(entry.ints) for entry in conv.attribute)
    if is_padded or len(operands) != 4 or not tensors.keys() >= set(operands):
        return None

    mean, std, kernel, bias = (numpy_helper.to_array(tensors[name]) for name in operands)
    kernel = _round_with_compensation(kernel / std, images)
    bias = bias - (kernel * mean).sum(axis=(1, 2, 3))
    for name, values in zip(conv.input[1:], (kernel, bias), strict=True):
        tensors[name].CopyFrom(numpy_helper.from_array(values, name))
    conv.input[0] = INPUT_NAME
    for node in (subtract, divide):
        graph.initializer.remove(tensors[node.input[1]])
        graph.node.remove(node)
    return conv


def _round_kernels(graph: onnx.GraphProto, excluded: list[str]) -> None:
    """Round the kernels to int8 levels and keep their sums, as SQuant does (Guo et al., 2022).

    Features are smooth and positive, so it is the sum of the rounding errors that shifts a result.
    The weights that lie nearest to the next level are rounded up, as many as keep that sum.
    """
    convs = (node for node in graph.node if node.op_type == "Conv" and node.name not in excluded)
    names = {conv.input[1] for conv in convs}
    for tensor in graph.initializer:
        if tensor.name not in names:
            continue
        kernel = numpy_helper.to_array(tensor)
        steps = _steps(kernel)[:, None, None]
        # A 1 x 1 kernel is summed over its channels, and any other within each channel.
        summed = kernel[0, 0].size if kernel[0, 0].size > 1 else kernel.shape[1]
        levels, fractions = np.divmod(kernel.reshape(len(kernel), -1, summed) / steps, 1)
        ranks = (-fractions).argsort().argsort()
        levels += ranks < fractions.sum(axis=-1, keepdims=True).round()
        rounded = (levels * steps).reshape(kernel.shape)
        tensor.CopyFrom(numpy_helper.from_array(rounded, tensor.name))


def _steps(kernel: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the distance between the int8 levels of each filter, as the quantizer will find it."""
    largest = abs(kernel).reshape(len(kernel), -1).max(axis=1)
    return (largest / _WEIGHT_LEVELS).clip(min=np.finfo(np.float32).tiny)


def _round_with_compensation(
    kernel: NDArray[np.float32], images: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Round a kernel that reads images to its int8 levels, by GPTQ (Frantar et al., 2022).

    A filter for colour or texture has large weights that cancel. Rounded one by one, they would
    let the far stronger brightness through. So the later weights make up for each one's error.

    Args:
        kernel: Of shape (filters, bands, height, width).
        images: Of shape (images, bands, height, width).
    """
    windows = np.lib.stride_tricks.sliding_window_view(images, kernel.shape[1:], axis=(1, 2, 3))
    patches = windows[:, 0, ::_PATCH_STRIDE, ::_PATCH_STRIDE].reshape(-1, kernel[0].size)
    # The added variance of one grey level keeps the matrix invertible.
    covariance = np.cov(patches, rowvar=False) + np.eye(kernel[0].size)
    factor = np.linalg.cholesky(np.linalg.inv(covariance)).T

    original = kernel.reshape(len(kernel), -1)
    steps = _steps(kernel)
    largest = abs(original).argmax(axis=1)
    weights = original.astype(np.float64)
    for index, row in enumerate(factor):
        levels = np.round(weights[:, index] / steps).clip(-_WEIGHT_LEVELS, _WEIGHT_LEVELS)
        # The quantizer finds a filter's step from its largest weight, so that one must stay.
        rounded = np.where(largest == index, original[:, index], levels * steps)
        weights -= np.outer(weights[:, index] - rounded, row / row[index])
    return weights.reshape(kernel.shape).astype(np.float32)


def _read_shapes_from_quantized(graph: onnx.GraphProto) -> None:
    """Spare the runtime from dequantizing a whole tensor only to learn its shape."""
    sources = {n.output[0]: n.input[0] for n in graph.node if n.op_type == "DequantizeLinear"}
    for node in graph.node:
        if node.op_type == "Shape":
            node.input[0] = sources.get(node.input[0], node.input[0])


def _has_operator(model: onnx.ModelProto, operator: str) -> bool:
    return any(node.op_type == operator for node in model.graph.node)


def _only_reader(graph: onnx.GraphProto, tensor: str) -> onnx.NodeProto | None:
    readers = [node for node in graph.node if tensor in node.input]
    return readers[0] if len(readers) == 1 else None


@contextmanager
def _root_logger_silenced() -> Iterator[None]:
    """ONNX Runtime's quantizer gives its advice through the root logger."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
