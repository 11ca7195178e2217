"""Convert ONNX graphs to fp16 weights, to fp16, or to int8. Inputs and outputs stay float32."""

import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

from rsnas.inference.session import INPUT_NAME

_OPS_WITH_KERNELS = ("Conv", "Gemm", "MatMul")
# Sub and Div normalize the input, whose raw 16-bit values would overflow fp16.
_OPS_KEPT_IN_FP32 = ("Sub", "Div", "Resize")
_OPS_IN_INT8 = ("Conv", "Add", "Relu", "Concat", "Resize")
_PACKED_SUFFIX = ".packed"


def pack_kernels(model: onnx.ModelProto) -> onnx.ModelProto:
    """Store a model's kernels in fp16, in place, which about halves its file.

    A runtime casts them back as it loads the model, and computes in fp32.
    """
    graph = model.graph
    kernels = {node.input[1] for node in graph.node if node.op_type in _OPS_WITH_KERNELS}
    for tensor in graph.initializer:
        name = tensor.name
        values = numpy_helper.to_array(tensor)
        if name in kernels and abs(values).max() <= np.finfo(np.float16).max:
            packed_name = name + _PACKED_SUFFIX
            tensor.CopyFrom(numpy_helper.from_array(values.astype(np.float16), packed_name))
            cast = helper.make_node("Cast", [packed_name], [name], to=onnx.TensorProto.FLOAT)
            graph.node.insert(0, cast)
    return model


def unpack_kernels(model: onnx.ModelProto) -> onnx.ModelProto:
    """Store the kernels that `pack_kernels` packed in fp32 again, in place."""
    graph = model.graph
    casts = [node for node in graph.node if any(map(_is_packed, node.input))]
    for cast in casts:
        graph.node.remove(cast)
    for tensor in graph.initializer:
        if _is_packed(tensor.name):
            name = tensor.name.removesuffix(_PACKED_SUFFIX)
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, name))
    return model


def to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a model that computes in fp16, except for normalizing and resizing."""
    with warnings.catch_warnings():
        # The converter warns of each weight that rounds to zero.
        warnings.simplefilter("ignore")
        return convert_float_to_float16(
            unpack_kernels(model), keep_io_types=True, op_block_list=list(_OPS_KEPT_IN_FP32)
        )


def to_int8(model: onnx.ModelProto, images: NDArray[np.float32]) -> onnx.ModelProto:
    """Return a model in int8, by static post-training quantization with per-channel weights.

    Args:
        model: The model in fp32.
        images: Real images of shape (N, bands, H, W), which calibrate the activations' ranges.
    """
    with _quiet_root_logger(), tempfile.TemporaryDirectory() as folder:
        fp32_path = Path(folder, "fp32.onnx")
        int8_path = Path(folder, "int8.onnx")
        onnx.save(model, fp32_path)
        quantization.quantize_static(
            fp32_path,
            int8_path,
            _CalibrationImages(images),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            op_types_to_quantize=list(_OPS_IN_INT8),
        )
        return onnx.load(int8_path)


class _CalibrationImages(quantization.CalibrationDataReader):  # type: ignore[misc]
    """Feeds images to the quantizer, one at a time."""

    def __init__(self, images: NDArray[np.float32]) -> None:
        self._batches = ({INPUT_NAME: image[None]} for image in images)

    def get_next(self) -> dict[str, NDArray[np.float32]] | None:
        return next(self._batches, None)


@contextmanager
def _quiet_root_logger() -> Iterator[None]:
    """Hide the advice that the quantizer gives through the root logger."""
    earlier_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(earlier_level)


def _is_packed(name: str) -> bool:
    return name.endswith(_PACKED_SUFFIX)
