"""Rewrite an int8 graph, as it is loaded, into one that gives the same values sooner.

A stored model takes and gives float32 in plain operators, because other tools rely on that. The
rewritten one takes and gives bytes. It also spells out two operators that ONNX Runtime's int8
kernels do a byte at a time. Whatever does not match a pattern here stays as it is.
"""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from rsnas.inference.session import INPUT_NAME, OUTPUT_NAME


def _import_schema() -> ModuleType:
    """Import ONNX's protobuf classes alone, in 20 ms. The whole package takes 430 ms."""
    package = importlib.util.find_spec("onnx")
    assert package and package.origin
    path = Path(package.origin).with_name("onnx_ml_pb2.py")
    spec = importlib.util.spec_from_file_location("onnx.onnx_ml_pb2", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    import onnx
else:
    onnx = _import_schema()

_DTYPES = {onnx.TensorProto.FLOAT: "<f4", onnx.TensorProto.UINT8: "u1"}

# An operator, with its permutation or else its constant second input. In the shape of a `Reshape`,
# 0 keeps the length of that axis, so no step depends on the size of the image.
_Step = tuple[str, Sequence[int]]

_TO_CHANNELS_LAST: _Step = ("Transpose", (0, 2, 3, 1))
# ONNX Runtime's int8 convolutions are channels-last, so it cancels this against its own transpose.
_TO_CHANNELS_FIRST: _Step = ("Transpose", (0, 3, 1, 2))
_DOUBLING: tuple[_Step, ...] = (
    _TO_CHANNELS_LAST,
    ("Unsqueeze", (2, 4)),
    ("Expand", (1, 1, 2, 1, 2, 1)),
    ("Reshape", (0, 0, 0, -1, 1, 0)),
    ("Reshape", (0, -1, 1, 0, 0, 0)),
    ("Squeeze", (2, 4)),
    _TO_CHANNELS_FIRST,
)


def to_byte_graph(graph: bytes) -> bytes | None:
    """Return a segmenter that takes uint8; None unless it rounds its input to bytes anyway.

    It gives the probabilities times 255 as uint8 or, if it computes them in other steps, float32.
    """
    model = onnx.ModelProto.FromString(graph)
    editor = _Editor(model.graph)
    if not editor.take_bytes():
        return None
    editor.fold_stem()
    editor.expand_resizes()
    editor.give_bytes()
    return model.SerializeToString()


class _Editor:
    """Edits a graph in the QDQ format in place. ONNX Runtime sorts the nodes as it loads them."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        self._producers = {name: node for node in graph.node for name in node.output}
        for name, node in self._producers.items():
            if node.op_type == "Constant":
                self._constants[name] = node.attribute[0].t

    def take_bytes(self) -> bool:
        """Drop the quantization of the input, and return whether it was one to bytes."""
        quantize = self._only_reader(INPUT_NAME, "QuantizeLinear")
        if quantize is None or self._quantization(quantize) != (1, 0):
            return False
        self._replace(quantize, INPUT_NAME, [])
        self._graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.UINT8
        return True

    def give_bytes(self) -> None:
        """Drop the dequantization of the output, if rounding it to bytes would only undo that."""
        last = self._producers[OUTPUT_NAME]
        if last.op_type != "DequantizeLinear" or not (quantization := self._quantization(last)):
            return
        scale, zero_point = quantization
        if zero_point == 0 and round(255 * 255 * scale) == 255:
            self._replace(last, last.input[0], [])
            self._graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.UINT8

    def fold_stem(self) -> None:
        """Turn a convolution of patches into a space-to-depth and a 1 x 1 convolution."""
        identity = self._only_reader(INPUT_NAME, "Identity")
        assert identity
        dequantize = self._only_reader(identity.output[0], "DequantizeLinear")
        conv = self._only_reader(dequantize.output[0], "Conv") if dequantize else None
        if conv is None or conv.input[1] not in self._producers:
            return
        kernel = self._constants.get(self._producers[conv.input[1]].input[0])
        if kernel is None:
            return
        filters, bands, height, width = kernel.dims
        patch = [height, width]
        plain = {"dilations": [1, 1], "group": 1, "pads": [0] * 4}
        if _attributes(conv) != plain | {"kernel_shape": patch, "strides": patch}:
            return
        # Each transpose moves one axis, and the pixels of a patch's row stay together.
        space_to_depth: list[_Step] = [
            ("Reshape", (0, 0, 0, 1, -1, width)),
            ("Reshape", (0, 0, -1, height, 0, 0)),
            ("Transpose", (0, 2, 1, 3, 4, 5)),
            ("Reshape", (0, 0, 1, bands * height, 0, 0)),
            ("Transpose", (0, 1, 4, 2, 3, 5)),
            ("Reshape", (0, 0, 0, bands * height * width)),
            _TO_CHANNELS_FIRST,
        ]
        self._replace(identity, INPUT_NAME, space_to_depth)
        kernel.dims[:] = (filters, bands * height * width, 1, 1)
        del conv.attribute[:]
        del self._graph.value_info[:]

    def expand_resizes(self) -> None:
        """Turn each doubling by nearest neighbour into a copy of whole pixels and rows."""
        for resize in [node for node in self._graph.node if self._is_doubling(node)]:
            before = self._producers.get(resize.input[0])
            after = self._only_reader(resize.output[0], "QuantizeLinear")
            if not (before and after and before.op_type == "DequantizeLinear"):
                continue
            quantization = self._quantization(before)
            if quantization and quantization == self._quantization(after):
                self._graph.node.remove(resize)
                self._replace(after, before.input[0], _DOUBLING)
                if not self._readers(before.output[0]):
                    self._graph.node.remove(before)

    def _is_doubling(self, node: onnx.NodeProto) -> bool:
        if node.op_type != "Resize" or len(node.input) != 3:
            return False
        nearest = {
            "mode": b"nearest",
            "coordinate_transformation_mode": b"asymmetric",
            "nearest_mode": b"floor",
        }
        is_nearest = nearest.items() <= _attributes(node).items()
        return is_nearest and self._values(node.input[2]) == [1, 1, 2, 2]

    def _replace(self, node: onnx.NodeProto, source: str, steps: Sequence[_Step]) -> None:
        """Compute a node's output from `source` by a chain of steps."""
        target = node.output[0]
        self._graph.node.remove(node)
        for index, (operator, values) in enumerate(steps):
            output = f"{target}.{index}"
            step = self._graph.node.add(op_type=operator, input=[source], output=[output])
            if operator == "Transpose":
                step.attribute.add(name="perm", type=onnx.AttributeProto.INTS, ints=values)
            else:
                step.input.append(f"{output}.values")
                self._graph.initializer.add(
                    name=step.input[1],
                    data_type=onnx.TensorProto.INT64,
                    dims=[len(values)],
                    int64_data=values,
                )
            source = output
        self._graph.node.add(op_type="Identity", input=[source], output=[target])

    def _readers(self, tensor: str) -> list[onnx.NodeProto]:
        return [node for node in self._graph.node if tensor in node.input]

    def _only_reader(self, tensor: str, operator: str) -> onnx.NodeProto | None:
        readers = self._readers(tensor)
        return readers[0] if [node.op_type for node in readers] == [operator] else None

    def _quantization(self, node: onnx.NodeProto) -> tuple[float, ...] | None:
        """Return the scale and zero point of a whole tensor of uint8; None for any other."""
        values = tuple(value for name in node.input[1:] for value in self._values(name))
        return values if len(values) == len(node.input) - 1 == 2 else None

    def _values(self, name: str) -> list[float]:
        """Return the values of a constant of float32 or uint8, and none for any other tensor."""
        tensor = self._constants.get(name)
        if tensor is None or tensor.data_type not in _DTYPES:
            return []
        packed = np.frombuffer(tensor.raw_data, _DTYPES[tensor.data_type])
        return [*packed.tolist(), *tensor.float_data, *tensor.int32_data]


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    """Return a node's attributes that are integers, lists of them, or text."""
    return {entry.name: list(entry.ints) or entry.s or entry.i for entry in node.attribute}
