"""Convert ONNX graphs to fp16 weights, to fp16, or back to fp32. Their interface stays float32."""

import warnings
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from onnxruntime.transformers.float16 import convert_float_to_float16

_OPS_WITH_KERNELS = ("Conv", "Gemm", "MatMul")
# Sub and Div normalize the input, whose raw 16-bit values would overflow fp16.
_OPS_KEPT_IN_FP32 = ("Sub", "Div", "Resize")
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


def _unpack_kernels(model: onnx.ModelProto) -> onnx.ModelProto:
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
        converted = convert_float_to_float16(
            to_fp32(model), keep_io_types=True, op_block_list=list(_OPS_KEPT_IN_FP32)
        )
    return without_fp16_round_trips(converted)


def without_fp16_round_trips(model: onnx.ModelProto) -> onnx.ModelProto:
    """Bypass each cast to fp16 that the next node undoes, in place.

    The converter puts such a pair before every fp32 operator. Before the normalization, it would
    turn a raw value of 65,535 into infinity.
    """
    graph = model.graph
    casts = [node for node in graph.node if node.op_type == "Cast"]
    narrowed = {n.output[0]: n.input[0] for n in casts if _target(n) == onnx.TensorProto.FLOAT16}
    for node in casts:
        if _target(node) == onnx.TensorProto.FLOAT:
            node.input[0] = narrowed.get(node.input[0], node.input[0])
    return model


def to_fp32(model: onnx.ModelProto) -> onnx.ModelProto:
    """Make a compact or an int8 model compute from fp32 weights again, in place.

    An int8 model keeps its rounded weights, but no longer rounds its activations. This is for
    GPUs, which gain nothing from the CPU's int8 graph, for other tools, and for fine-tuning.
    """
    graph = _unpack_kernels(model).graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    nodes = []
    for node in graph.node:
        if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
            nodes.append(node)
        elif node.input[0] in constants:
            values = _dequantize(node, constants)
            graph.initializer.append(numpy_helper.from_array(values, node.output[0]))
        else:
            # The quantizer drops a ReLU where a zero point of 0 clips the same values.
            clips = node.op_type == "QuantizeLinear" and not constants[node.input[2]].any()
            operator = "Relu" if clips else "Identity"
            nodes.append(helper.make_node(operator, node.input[:1], node.output))
    used = {name for node in nodes for name in node.input}
    initializers = [tensor for tensor in graph.initializer if tensor.name in used]
    plain = helper.make_graph(nodes, graph.name, graph.input, graph.output, initializers)
    graph.CopyFrom(plain)
    return model


def _dequantize(node: onnx.NodeProto, constants: dict[str, NDArray[Any]]) -> NDArray[np.float32]:
    """Return the output of a `DequantizeLinear` of weights, which have a zero point of 0."""
    levels = constants[node.input[0]]
    scale = constants[node.input[1]]
    axis = next((entry.i for entry in node.attribute if entry.name == "axis"), 1)
    shape = [-1 if each == axis else 1 for each in range(levels.ndim)]
    return (levels * scale.reshape(shape)).astype(np.float32)


def _target(cast: onnx.NodeProto) -> int:
    return helper.get_node_attr_value(cast, "to")


def _is_packed(name: str) -> bool:
    return name.endswith(_PACKED_SUFFIX)
