"""The reference net: a small hand-designed U-Net, the fixed baseline for accuracy and speed.

Its layers must not change, or figures that are relative to it could no longer be compared.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsnas.export.onnx import to_onnx
from rsnas.nets.base import Net
from rsnas.nets.spec import ArchSpec, BuildOptions


class PlainNet(Net):
    """A U-Net of plain convolutions, with additive skip connections and a pixel-shuffle head."""

    size_multiple = 16

    def __init__(self, bands: int = 3, outputs: int = 2) -> None:
        super().__init__()
        self.stem = _conv_bn_relu(bands, 16, stride=2)
        self.stages = nn.ModuleList(
            [_Stage(16, 32), _Stage(32, 48), _Stage(48, 64, dilations=(1, 2))]
        )
        self.decoder = nn.ModuleList(
            [_conv_bn_relu(64, 48, size=1), _conv_bn_relu(48, 32), _conv_bn_relu(32, 16)]
        )
        self.head = nn.Conv2d(16, 4 * outputs, 3, padding=1)

    def forward(self, image: Tensor) -> Tensor:
        """Map images of shape (N, bands, H, W) to logits of shape (N, outputs, H, W)."""
        x = self.stem(image)
        skips = []
        for stage in self.stages:
            skips.append(x)
            x = stage(x)
        for layer in self.decoder:
            x = skips.pop() + F.interpolate(layer(x), scale_factor=2.0)
        return torch.pixel_shuffle(self.head(x), 2)


def build(spec: ArchSpec, options: BuildOptions) -> Net:
    """Build the net for the registry."""
    return PlainNet(options.bands, options.outputs)


def plain_net_graph() -> bytes:
    """Return the net as a serialized ONNX graph for RGB images, with random weights."""
    graph: bytes = to_onnx(PlainNet().eval(), bands=3).SerializeToString()
    return graph


class _Stage(nn.Module):
    """Halves the resolution, and then applies one residual convolution for each dilation."""

    def __init__(self, inputs: int, outputs: int, dilations: tuple[int, ...] = (1,)) -> None:
        super().__init__()
        self.down = _conv_bn_relu(inputs, outputs, stride=2)
        self.blocks = nn.ModuleList(
            _conv_bn_relu(outputs, outputs, dilation=dilation) for dilation in dilations
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        for block in self.blocks:
            x = x + block(x)
        return x


def _conv_bn_relu(
    inputs: int, outputs: int, *, size: int = 3, stride: int = 1, dilation: int = 1
) -> nn.Module:
    padding = dilation * (size // 2)
    convolution = nn.Conv2d(
        inputs, outputs, size, stride=stride, padding=padding, dilation=dilation, bias=False
    )
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))
