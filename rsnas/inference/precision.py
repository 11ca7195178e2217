"""ONNX graphs in narrower number types. Inputs and outputs stay float32."""

import logging
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

from rsnas.inference.session import INPUT_NAME

# Raw 16-bit values overflow fp16, so they are normalised first.
_NORMALISATION = ["Sub", "Div"]
_PACKED = ".packed"


def pack_kernels(model: onnx.ModelProto) -> onnx.ModelProto:
    """Store the kernels in 16 bits. A runtime widens them as it loads, and computes in fp32."""
    graph = model.graph
    kernels = {node.input[1] for node in graph.node if node.op_type in ("Conv", "Gemm", "MatMul")}
    for tensor in graph.initializer:
        name, values = tensor.name, numpy_helper.to_array(tensor)
        if name in kernels and abs(values).max() <= np.finfo(np.float16).max:
            tensor.CopyFrom(numpy_helper.from_array(values.astype(np.float16), name + _PACKED))
            cast = helper.make_node("Cast", [tensor.name], [name], to=onnx.TensorProto.FLOAT)
            graph.node.insert(0, cast)
    return model


def unpack_kernels(model: onnx.ModelProto) -> onnx.ModelProto:
    graph = model.graph
    for cast in [node for node in graph.node if any(n.endswith(_PACKED) for n in node.input)]:
        graph.node.remove(cast)
    for tensor in graph.initializer:
        if tensor.name.endswith(_PACKED):
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name.removesuffix(_PACKED)))
    return model


def to_fp16(graph: onnx.ModelProto) -> onnx.ModelProto:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # one for each weight that rounds to zero
        return convert_float_to_float16(
            unpack_kernels(graph), keep_io_types=True, op_block_list=[*_NORMALISATION, "Resize"]
        )


def to_int8(graph: onnx.ModelProto, images: NDArray[np.float32]) -> onnx.ModelProto:
    """Quantise statically, with ranges taken from real images."""
    batches = iter({INPUT_NAME: image[None]} for image in images)

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> dict[str, NDArray[np.float32]] | None:
            return next(batches, None)

    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)  # the quantiser advises through the root logger
    try:
        with tempfile.TemporaryDirectory() as folder:
            exact, quantized = Path(folder, "fp32.onnx"), Path(folder, "int8.onnx")
            onnx.save(graph, exact)
            quantization.quantize_static(
                exact,
                quantized,
                Reader(),
                per_channel=True,
                activation_type=quantization.QuantType.QUInt8,
                op_types_to_quantize=["Conv", "Add", "Relu", "Concat", "Resize"],
            )
            return onnx.load(quantized)
    finally:
        logging.disable(disabled)
