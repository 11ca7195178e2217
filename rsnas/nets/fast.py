"""The net of the fast space: a stride-4 stem, stages of cells, and a light decoder."""

from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsnas.nets.cells import CellNet, MakeCell
from rsnas.nets.genotype import INNER_NODES, Genotype
from rsnas.nets.operations import conv_norm, conv_norm_relu

STEM_STRIDE = 4


class FastNet(CellNet):
    is_mostly_separable = False  # whatever its cells hold, the stem and decoder are plain

    def __init__(
        self, genotype: Genotype, bands: int, outputs: int, make_cell: MakeCell | None = None
    ) -> None:
        super().__init__()
        self.size_multiple = STEM_STRIDE * 2 ** len(genotype.stages)
        fine, coarse = genotype.stem
        self.stem = nn.Sequential(
            conv_norm_relu(bands, fine, stride=2), conv_norm_relu(fine, coarse, stride=2)
        )
        self.blocks = nn.ModuleList(conv_norm(coarse, coarse) for _ in range(genotype.stem_blocks))
        self.cells = self.chain(genotype, make_cell)
        self._stage_ends = list(accumulate(stage.cells for stage in genotype.stages))
        self.laterals = nn.ModuleList(
            conv_norm_relu(len(INNER_NODES) * stage.width, coarse, size=1)
            for stage in genotype.stages
        )
        # Nothing runs finer than the stem's stride: a decoder level at half resolution takes a
        # quarter of the net's time and adds no accuracy.
        self.decoder = nn.ModuleList(conv_norm_relu(coarse, coarse) for _ in genotype.stages)
        self.head = nn.Conv2d(coarse, STEM_STRIDE**2 * outputs, 1)

    def forward(self, image: Tensor) -> Tensor:
        x = self.stem(image)
        for block in self.blocks:
            x = torch.relu(x + block(x))
        skips = [x]
        for count, features in enumerate(self.through_cells(x), start=1):
            if count in self._stage_ends:
                skips.append(self.laterals[self._stage_ends.index(count)](features))
        x = skips.pop()
        for layer in self.decoder:
            x = layer(skips.pop() + F.interpolate(x, scale_factor=2.0))
        return pixel_shuffle(self.head(x), STEM_STRIDE)


def pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    if not torch.onnx.is_in_onnx_export():
        return torch.pixel_shuffle(x, factor)
    # ONNX Runtime does these two transposes several times faster than its DepthToSpace.
    batch, _, height, width = x.shape
    x = x.reshape(-1, factor, height * width).transpose(1, 2)
    x = x.reshape(-1, factor, height, width * factor).transpose(1, 2)
    return x.reshape(batch, -1, height * factor, width * factor)
