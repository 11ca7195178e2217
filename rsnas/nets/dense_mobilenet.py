"""Dense MobileNetV2 (Yang, Li, Zhu and Xu): bottlenecks joined by concatenation, not by sums."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from rsnas.nets.base import Net
from rsnas.nets.operations import conv_norm
from rsnas.nets.spec import ArchSpec, BuildOptions

_STEM, _LAST = 32, 1280


class Row(NamedTuple):
    expansion: int
    stride: int
    outputs: int
    reads: int  # how many of the latest bottlenecks' outputs, concatenated


# A reconstruction that meets the paper's totals; its own table is lost.
TABLE = tuple(
    Row(*row)
    for stage in (
        [(1, 1, 16, 1)],
        [(6, 2, 24, 1), (6, 1, 24, 1), (1, 1, 32, 2)],
        [(1, 2, 24, 1), (6, 1, 24, 1), (6, 1, 24, 2), (1, 1, 72, 3)],
        [(1, 2, 32, 1), (6, 1, 32, 1), (6, 1, 32, 2), (6, 1, 32, 3), (3, 1, 32, 4), (2, 1, 32, 5)],
        [(1, 2, 112, 6), (6, 1, 112, 1), (5, 1, 112, 2), (1, 1, 320, 3)],
    )
    for row in stage
)


def _bottleneck(inputs: int, row: Row) -> nn.Sequential:
    wide = row.expansion * inputs
    return nn.Sequential(
        *conv_norm(inputs, wide, size=1),
        nn.ReLU6(inplace=True),
        nn.Conv2d(wide, wide, 3, row.stride, padding=1, groups=wide, bias=False),
        nn.BatchNorm2d(wide),
        nn.ReLU6(inplace=True),
        *conv_norm(wide, row.outputs, size=1),
    )


class DenseMobileNet(Net):
    def __init__(self, bands: int, outputs: int) -> None:
        super().__init__()
        self.stem = conv_norm(bands, _STEM, stride=2).append(nn.ReLU6(inplace=True))
        widths = [_STEM, *(row.outputs for row in TABLE)]
        self.bottlenecks = nn.ModuleList(
            _bottleneck(sum(widths[: index + 1][-row.reads :]), row)
            for index, row in enumerate(TABLE)
        )
        self.last = conv_norm(widths[-1], _LAST, size=1).append(nn.ReLU6(inplace=True))
        self.dropout = nn.Dropout(0.2)
        self.head = nn.Linear(_LAST, outputs)

    def forward(self, image: Tensor) -> Tensor:
        features = [self.stem(image)]
        for bottleneck, row in zip(self.bottlenecks, TABLE, strict=True):
            x = torch.cat(features[-row.reads :], dim=1) if row.reads > 1 else features[-1]
            features.append(bottleneck(x))
        return self.head(self.dropout(self.last(features[-1]).mean((2, 3))))


def build(spec: ArchSpec, options: BuildOptions) -> Net:
    return DenseMobileNet(options.bands, options.outputs)
