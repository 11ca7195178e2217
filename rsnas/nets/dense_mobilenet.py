"""Dense MobileNetV2 (Yang, Li, Zhu and Xu), a scene classifier.

It has MobileNetV2's inverted bottlenecks, joined by concatenation as in DenseNet rather than by
residual sums.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from rsnas.nets.base import Net
from rsnas.nets.operations import conv_bn
from rsnas.nets.spec import ArchSpec, BuildOptions

_STEM_CHANNELS = 32
_LAST_CHANNELS = 1280
_DROPOUT = 0.2


class BottleneckSpec(NamedTuple):
    """One row of the layer table.

    Attributes:
        expansion: The expansion factor t.
        stride: The stride s of the depthwise convolution.
        outputs: The output channels.
        fan_in: How many of the latest feature maps are concatenated to form its input.
    """

    expansion: int
    stride: int
    outputs: int
    fan_in: int


# The available text of the paper lacks its layer table. This reconstruction meets its totals of
# 2,852,496 weights and 262 M MACs, but other tables do too.
BOTTLENECKS = (
    BottleneckSpec(expansion=1, stride=1, outputs=16, fan_in=1),
    BottleneckSpec(expansion=6, stride=2, outputs=24, fan_in=1),
    BottleneckSpec(expansion=6, stride=1, outputs=24, fan_in=1),
    BottleneckSpec(expansion=1, stride=1, outputs=32, fan_in=2),
    BottleneckSpec(expansion=1, stride=2, outputs=24, fan_in=1),
    BottleneckSpec(expansion=6, stride=1, outputs=24, fan_in=1),
    BottleneckSpec(expansion=6, stride=1, outputs=24, fan_in=2),
    BottleneckSpec(expansion=1, stride=1, outputs=72, fan_in=3),
    BottleneckSpec(expansion=1, stride=2, outputs=32, fan_in=1),
    BottleneckSpec(expansion=6, stride=1, outputs=32, fan_in=1),
    BottleneckSpec(expansion=6, stride=1, outputs=32, fan_in=2),
    BottleneckSpec(expansion=6, stride=1, outputs=32, fan_in=3),
    BottleneckSpec(expansion=3, stride=1, outputs=32, fan_in=4),
    BottleneckSpec(expansion=2, stride=1, outputs=32, fan_in=5),
    BottleneckSpec(expansion=1, stride=2, outputs=112, fan_in=6),
    BottleneckSpec(expansion=6, stride=1, outputs=112, fan_in=1),
    BottleneckSpec(expansion=5, stride=1, outputs=112, fan_in=2),
    BottleneckSpec(expansion=1, stride=1, outputs=320, fan_in=3),
)


def build(spec: ArchSpec, options: BuildOptions) -> Net:
    """Build the net, which takes images of any size and has no pretrained weights."""
    return DenseMobileNet(options.bands, options.outputs)


class DenseMobileNet(Net):
    """A stem, 18 densely connected bottlenecks, a 1x1 convolution and a linear head."""

    def __init__(self, bands: int, outputs: int) -> None:
        super().__init__()
        self.stem = conv_bn(bands, _STEM_CHANNELS, stride=2).append(nn.ReLU6(inplace=True))
        self.bottlenecks = nn.ModuleList()
        widths = [_STEM_CHANNELS]
        for spec in BOTTLENECKS:
            self.bottlenecks.append(_bottleneck(sum(widths[-spec.fan_in :]), spec))
            widths.append(spec.outputs)
        self.last = conv_bn(widths[-1], _LAST_CHANNELS, size=1).append(nn.ReLU6(inplace=True))
        self.dropout = nn.Dropout(_DROPOUT)
        self.head = nn.Linear(_LAST_CHANNELS, outputs)

    def forward(self, image: Tensor) -> Tensor:
        """Map (N, bands, H, W) to logits (N, outputs)."""
        features = [self.stem(image)]
        for bottleneck, spec in zip(self.bottlenecks, BOTTLENECKS, strict=True):
            x = torch.cat(features[-spec.fan_in :], dim=1) if spec.fan_in > 1 else features[-1]
            features.append(bottleneck(x))
        pooled = self.last(features[-1]).mean((2, 3))
        return self.head(self.dropout(pooled))


def _bottleneck(inputs: int, spec: BottleneckSpec) -> nn.Sequential:
    """Return an inverted bottleneck. Unlike MobileNetV2's, it keeps the first 1x1 when t is 1."""
    hidden = spec.expansion * inputs
    return nn.Sequential(
        *conv_bn(inputs, hidden, size=1),
        nn.ReLU6(inplace=True),
        nn.Conv2d(hidden, hidden, 3, stride=spec.stride, padding=1, groups=hidden, bias=False),
        nn.BatchNorm2d(hidden),
        nn.ReLU6(inplace=True),
        *conv_bn(hidden, spec.outputs, size=1),
    )
