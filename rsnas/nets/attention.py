"""The channel and spatial attention of Attention DenseASPP."""

from functools import reduce

import torch
from torch import Tensor, nn

from rsnas.nets.blueprint import Attention
from rsnas.nets.operations import conv_norm

_CHANNEL_REDUCTION = 16


class ChannelWeights(nn.Sequential):
    def __init__(self, channels: int) -> None:
        hidden = max(channels // _CHANNEL_REDUCTION, 1)
        super().__init__(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(channels, hidden, 1, bias=False),
            nn.ReLU(),
            nn.Conv2d(hidden, channels, 1, bias=False),
            nn.Sigmoid(),
        )


class SpatialWeights(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.smooth = conv_norm(1, 1, size=7)

    def forward(self, x: Tensor) -> Tensor:
        if torch.onnx.is_in_onnx_export():
            # ONNX Runtime's maximum over many channels would take a third of the head's time.
            x = reduce(torch.maximum, x.split(16, dim=1))
        return self.smooth(x.amax(dim=1, keepdim=True)).sigmoid()


class Attend(nn.Module):
    """Multiplies its input by each map in turn. In parallel, both are made from the input."""

    def __init__(self, channels: int, order: Attention) -> None:
        super().__init__()
        self._is_parallel = order == "parallel"
        names = {"parallel": "channel-spatial", "none": ""}.get(order, order)
        self.maps = nn.ModuleList(
            ChannelWeights(channels) if name == "channel" else SpatialWeights()
            for name in filter(None, names.split("-"))
        )

    def forward(self, x: Tensor) -> Tensor:
        attended = x
        for weights in self.maps:
            attended = attended * weights(x if self._is_parallel else attended)
        return attended
