"""The layers that the nets share, and the candidate operations on a cell's edges.

The operations of the paper space are those of DARTS, and each convolution starts with a ReLU. In
the fast space no operation starts or ends with one: a node sums its edges and then applies one
ReLU, a pattern that ONNX Runtime fuses into the last convolution.

All feature maps have the shape (N, C, H, W).
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsnas.nets.genotype import Space


def conv_bn(
    inputs: int, outputs: int, *, size: int = 3, stride: int = 1, dilation: int = 1
) -> nn.Sequential:
    """Return a convolution without bias, and BatchNorm. An odd kernel gets "same" padding."""
    padding = dilation * ((size - 1) // 2)
    convolution = nn.Conv2d(
        inputs, outputs, size, stride=stride, padding=padding, dilation=dilation, bias=False
    )
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


def conv_bn_relu(inputs: int, outputs: int, *, size: int = 3, stride: int = 1) -> nn.Sequential:
    """Return `conv_bn` with a ReLU after it."""
    return conv_bn(inputs, outputs, size=size, stride=stride).append(nn.ReLU(inplace=True))


def pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    """Rearrange (N, C * factor**2, H, W) to (N, C, H * factor, W * factor)."""
    if not torch.onnx.is_in_onnx_export():
        return torch.pixel_shuffle(x, factor)
    # ONNX Runtime does these two transposes several times faster than its DepthToSpace.
    batch, _, height, width = x.shape
    x = x.reshape(-1, factor, height * width).transpose(1, 2)
    x = x.reshape(-1, factor, height, width * factor).transpose(1, 2)
    return x.reshape(batch, -1, height * factor, width * factor)


class DepthwiseConv(nn.Conv2d):
    """A depthwise convolution that stays in float32 under CPU autocast.

    On the CPU, bfloat16 gives wrong weight gradients for dilated depthwise convolutions.
    """

    def __init__(self, width: int, *, size: int = 3, stride: int = 1, dilation: int = 1) -> None:
        super().__init__(
            width,
            width,
            size,
            stride=stride,
            padding=dilation * (size // 2),
            dilation=dilation,
            groups=width,
            bias=False,
        )

    def forward(self, input: Tensor) -> Tensor:
        """Convolve each channel with its own kernel."""
        if input.is_cuda or not torch.is_autocast_enabled("cpu"):
            return super().forward(input)
        with torch.autocast("cpu", enabled=False):
            return super().forward(input.float())


class FactorizedReduce(nn.Module):
    """The factorised reduce of DARTS: two 1x1 convolutions of stride 2, offset by one pixel."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.even = nn.Conv2d(inputs, outputs // 2, 1, bias=False)
        self.odd = nn.Conv2d(inputs, outputs - outputs // 2, 1, bias=False)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        """Map (N, inputs, H, W) to (N, outputs, H / 2, W / 2)."""
        even = F.relu(x[..., ::2, ::2])
        odd = F.relu(x[..., 1::2, 1::2])
        return self.norm(torch.cat([self.even(even), self.odd(odd)], dim=1))


def _fast_skip(width: int, stride: int) -> nn.Module:
    return nn.Identity() if stride == 1 else conv_bn(width, width, size=stride, stride=stride)


def _fast_conv(width: int, stride: int, *, dilation: int = 1) -> nn.Module:
    return conv_bn(width, width, stride=stride, dilation=dilation)


def _fast_sep_conv(width: int, stride: int) -> nn.Module:
    return nn.Sequential(
        DepthwiseConv(width, stride=stride),
        conv_bn_relu(width, width, size=1),
        DepthwiseConv(width),
        conv_bn(width, width, size=1),
    )


def _fast_dil_conv(width: int, stride: int) -> nn.Module:
    return nn.Sequential(
        DepthwiseConv(width, stride=stride, dilation=2), conv_bn(width, width, size=1)
    )


def _fast_preprocess(inputs: int, width: int, stride: int) -> nn.Module:
    return conv_bn_relu(inputs, width, size=stride, stride=stride)


def _max_pool(width: int, stride: int) -> nn.Module:
    return nn.MaxPool2d(3, stride, padding=1)


def _avg_pool(width: int, stride: int) -> nn.Module:
    return nn.AvgPool2d(3, stride, padding=1, count_include_pad=False)


def _paper_skip(width: int, stride: int) -> nn.Module:
    return nn.Identity() if stride == 1 else FactorizedReduce(width, width)


def _paper_dil_conv(width: int, stride: int, *, size: int, dilation: int = 2) -> nn.Module:
    depthwise = DepthwiseConv(width, size=size, stride=stride, dilation=dilation)
    return nn.Sequential(nn.ReLU(), depthwise, *conv_bn(width, width, size=1))


def _paper_sep_conv(width: int, stride: int, *, size: int) -> nn.Module:
    return nn.Sequential(
        _paper_dil_conv(width, stride, size=size, dilation=1),
        _paper_dil_conv(width, stride=1, size=size, dilation=1),
    )


def _paper_preprocess(inputs: int, width: int, stride: int) -> nn.Module:
    if stride == 2:
        return FactorizedReduce(inputs, width)
    return nn.Sequential(nn.ReLU(), *conv_bn(inputs, width, size=1))


# Each builds an operation from its width and its stride.
OPERATION_BUILDERS: dict[Space, dict[str, Callable[[int, int], nn.Module]]] = {
    "fast": {
        "skip_connect": _fast_skip,
        "conv_3x3": _fast_conv,
        "atrous_conv_3x3": partial(_fast_conv, dilation=2),
        "sep_conv_3x3": _fast_sep_conv,
        "dil_conv_3x3": _fast_dil_conv,
    },
    "paper": {
        "max_pool_3x3": _max_pool,
        "avg_pool_3x3": _avg_pool,
        "skip_connect": _paper_skip,
        "sep_conv_3x3": partial(_paper_sep_conv, size=3),
        "sep_conv_5x5": partial(_paper_sep_conv, size=5),
        "dil_conv_3x3": partial(_paper_dil_conv, size=3),
        "dil_conv_5x5": partial(_paper_dil_conv, size=5),
    },
}
# Each builds the layer that brings an input of a cell to the cell's width, from the input's
# channels, the width and the stride.
PREPROCESS_BUILDERS: dict[Space, Callable[[int, int, int], nn.Module]] = {
    "fast": _fast_preprocess,
    "paper": _paper_preprocess,
}
