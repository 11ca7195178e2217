"""The net of the fast space: a stride-4 stem, stages of cells, and a light decoder."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsnas.nets.cells import Cell, CellShape
from rsnas.nets.genotype import INNER_NODES, Genotype
from rsnas.nets.operations import conv_norm_relu

_STEM_STRIDE = 4


class FastNet(nn.Module):
    """Normalised bands to logits of the same size. Sides must be multiples of `size_multiple`."""

    def __init__(
        self,
        genotype: Genotype,
        bands: int,
        outputs: int,
        make_cell: Callable[[CellShape], Cell] | None = None,
    ) -> None:
        super().__init__()
        self.size_multiple = _STEM_STRIDE * 2 ** len(genotype.stages)
        fine, coarse = genotype.stem
        self.stem = nn.Sequential(
            conv_norm_relu(bands, fine, stride=2), conv_norm_relu(fine, coarse, stride=2)
        )
        self.cells, self.laterals = nn.ModuleList(), nn.ModuleList()
        self._stage_ends: list[int] = []
        inputs, kind = (coarse, coarse), "normal"
        for stage in genotype.stages:
            for position in range(stage.cells):
                follows_reduction = kind == "reduction"
                kind = "normal" if position else "reduction"
                shape = CellShape(kind, inputs, stage.width, follows_reduction)
                cell = make_cell(shape) if make_cell else Cell(shape, genotype.links(kind))
                self.cells.append(cell)
                inputs = (inputs[1], len(INNER_NODES) * stage.width)
            self._stage_ends.append(len(self.cells) - 1)
            self.laterals.append(conv_norm_relu(inputs[1], coarse, size=1))
        # Nothing runs finer than the stem's stride: a decoder level at half resolution took a
        # quarter of the net's time and added no accuracy.
        self.decoder = nn.ModuleList(conv_norm_relu(coarse, coarse) for _ in genotype.stages)
        self.head = nn.Conv2d(coarse, _STEM_STRIDE**2 * outputs, 1)

    def forward(self, image: Tensor) -> Tensor:
        skips = [self.stem(image)]
        inputs = (skips[0], skips[0])
        for index, cell in enumerate(self.cells):
            inputs = (inputs[1], cell(*inputs))
            if index in self._stage_ends:
                skips.append(self.laterals[self._stage_ends.index(index)](inputs[1]))
        x = skips.pop()
        for layer in self.decoder:
            x = layer(skips.pop() + F.interpolate(x, scale_factor=2.0))
        return pixel_shuffle(self.head(x), _STEM_STRIDE)


def pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    if not torch.onnx.is_in_onnx_export():
        return torch.pixel_shuffle(x, factor)
    # ONNX Runtime does these two transposes several times faster than its DepthToSpace.
    batch, _, height, width = x.shape
    x = x.reshape(-1, factor, height * width).transpose(1, 2)
    x = x.reshape(-1, factor, height, width * factor).transpose(1, 2)
    return x.reshape(batch, -1, height * factor, width * factor)
