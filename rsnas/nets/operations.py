"""The operations on a cell's edges, and the layers that all nets are made of.

In the fast space none ends in an activation: a node sums its edges and then applies one ReLU, a
pattern that ONNX Runtime fuses into the last convolution. In the paper's, each starts with one.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsnas.nets.genotype import Space


def conv_norm(
    inputs: int, outputs: int, size: int = 3, stride: int = 1, dilation: int = 1
) -> nn.Sequential:
    padding = dilation * ((size - 1) // 2)
    layer = nn.Conv2d(inputs, outputs, size, stride, padding, dilation, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


def conv_norm_relu(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Sequential:
    return conv_norm(inputs, outputs, size, stride).append(nn.ReLU(inplace=True))


def shuffled_order(channels: int, groups: int) -> Tensor:
    """ShuffleNet's order: the first channel of each group, then the second of each, and so on."""
    return torch.arange(channels).view(groups, -1).T.flatten()


class Depthwise(nn.Conv2d):
    def __init__(self, width: int, stride: int, dilation: int = 1, size: int = 3) -> None:
        padding = dilation * (size // 2)
        super().__init__(width, width, size, stride, padding, dilation, groups=width, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        if input.is_cuda or not torch.is_autocast_enabled("cpu"):
            return super().forward(input)
        # On the CPU, bf16 gives wrong weight gradients for dilated depthwise convolutions.
        with torch.autocast("cpu", enabled=False):
            return super().forward(input.float())


class FactorisedReduce(nn.Module):
    """Halves the resolution by two 1x1 convolutions, one of them a pixel further on."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.even = nn.Conv2d(inputs, outputs // 2, 1, bias=False)
        self.odd = nn.Conv2d(inputs, outputs - outputs // 2, 1, bias=False)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        even, odd = F.relu(x[..., ::2, ::2]), F.relu(x[..., 1::2, 1::2])
        return self.norm(torch.cat([self.even(even), self.odd(odd)], dim=1))


def _skip(width: int, stride: int) -> nn.Module:
    return nn.Identity() if stride == 1 else conv_norm(width, width, size=stride, stride=stride)


def _separable(width: int, stride: int) -> nn.Module:
    return nn.Sequential(
        Depthwise(width, stride),
        conv_norm_relu(width, width, size=1),
        Depthwise(width, 1),
        conv_norm(width, width, size=1),
    )


def _dilated(width: int, stride: int) -> nn.Module:
    return nn.Sequential(Depthwise(width, stride, dilation=2), conv_norm(width, width, size=1))


def _paper_unit(width: int, stride: int, size: int, dilation: int = 1) -> nn.Module:
    depthwise = Depthwise(width, stride, dilation, size)
    return nn.Sequential(nn.ReLU(), depthwise, *conv_norm(width, width, size=1))


def _paper_separable(width: int, stride: int, size: int) -> nn.Module:
    return nn.Sequential(_paper_unit(width, stride, size), _paper_unit(width, 1, size))


def _paper_skip(width: int, stride: int) -> nn.Module:
    return nn.Identity() if stride == 1 else FactorisedReduce(width, width)


def _paper_entry(inputs: int, width: int, stride: int) -> nn.Module:
    if stride == 2:
        return FactorisedReduce(inputs, width)
    return nn.Sequential(nn.ReLU(), *conv_norm(inputs, width, size=1))


# Each takes the width and the stride.
BUILDERS: dict[Space, dict[str, Callable[[int, int], nn.Module]]] = {
    "fast": {
        "skip_connect": _skip,
        "conv_3x3": lambda width, stride: conv_norm(width, width, 3, stride),
        "atrous_conv_3x3": lambda width, stride: conv_norm(width, width, 3, stride, dilation=2),
        "sep_conv_3x3": _separable,
        "dil_conv_3x3": _dilated,
    },
    "paper": {
        "max_pool_3x3": lambda _, stride: nn.MaxPool2d(3, stride, 1),
        "avg_pool_3x3": lambda _, stride: nn.AvgPool2d(3, stride, 1, count_include_pad=False),
        "skip_connect": _paper_skip,
        "sep_conv_3x3": partial(_paper_separable, size=3),
        "sep_conv_5x5": partial(_paper_separable, size=5),
        "dil_conv_3x3": partial(_paper_unit, size=3, dilation=2),
        "dil_conv_5x5": partial(_paper_unit, size=5, dilation=2),
    },
}
# What brings a cell's input to its width. Each takes the channels, the width and the stride.
ENTRIES: dict[Space, Callable[[int, int, int], nn.Module]] = {
    "fast": lambda inputs, width, stride: conv_norm_relu(inputs, width, stride, stride),
    "paper": _paper_entry,
}


def pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    if not torch.onnx.is_in_onnx_export():
        return torch.pixel_shuffle(x, factor)
    # ONNX Runtime does these two transposes several times faster than its DepthToSpace.
    batch, _, height, width = x.shape
    x = x.reshape(-1, factor, height * width).transpose(1, 2)
    x = x.reshape(-1, factor, height, width * factor).transpose(1, 2)
    return x.reshape(batch, -1, height * factor, width * factor)
