"""The graph that a net is traced into."""

from torch import nn

from rsnas.export.onnx import to_onnx


def test_equal_biases_stay_constants_that_the_quantizer_can_read():
    layers = [
        layer for _ in range(3) for layer in (nn.Conv2d(3, 3, 3, bias=False), nn.BatchNorm2d(3))
    ]
    graph = to_onnx(nn.Sequential(*layers).eval(), bands=3).graph
    constants = {tensor.name for tensor in graph.initializer}
    assert [node.input[2] in constants for node in graph.node] == [True] * 3
