"""The operations on a cell's edges.

None ends in an activation: a node sums its edges and then applies one ReLU, a pattern that ONNX
Runtime fuses into the last convolution.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn


def conv_norm(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Sequential:
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=(size - 1) // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


def conv_norm_relu(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Sequential:
    return conv_norm(inputs, outputs, size, stride).append(nn.ReLU(inplace=True))


class Depthwise(nn.Conv2d):
    def __init__(self, width: int, stride: int, dilation: int = 1) -> None:
        super().__init__(width, width, 3, stride, dilation, dilation, groups=width, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        if input.is_cuda or not torch.is_autocast_enabled("cpu"):
            return super().forward(input)
        # On the CPU, bf16 gives wrong weight gradients for dilated depthwise convolutions.
        with torch.autocast("cpu", enabled=False):
            return super().forward(input.float())


def _skip(width: int, stride: int) -> nn.Module:
    return nn.Identity() if stride == 1 else conv_norm(width, width, size=stride, stride=stride)


def _plain(width: int, stride: int) -> nn.Module:
    return conv_norm(width, width, stride=stride)


def _separable(width: int, stride: int) -> nn.Module:
    return nn.Sequential(
        Depthwise(width, stride),
        conv_norm_relu(width, width, size=1),
        Depthwise(width, 1),
        conv_norm(width, width, size=1),
    )


def _dilated(width: int, stride: int) -> nn.Module:
    return nn.Sequential(Depthwise(width, stride, dilation=2), conv_norm(width, width, size=1))


BUILDERS: dict[str, Callable[[int, int], nn.Module]] = {
    "skip_connect": _skip,
    "conv_3x3": _plain,
    "sep_conv_3x3": _separable,
    "dil_conv_3x3": _dilated,
}
