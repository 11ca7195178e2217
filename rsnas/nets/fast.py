"""The net of the fast space: a stride-4 stem, stages of cells, and a light decoder."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsnas.nets.cells import Cell, CellShape
from rsnas.nets.genotype import INNER_NODES, Genotype
from rsnas.nets.operations import conv_norm_relu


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
        self.size_multiple = 2 ** (len(genotype.stem) + len(genotype.stages))
        fine, coarse = genotype.stem
        self.stem = nn.ModuleList(
            conv_norm_relu(*widths, stride=2) for widths in pairwise((bands, fine, coarse))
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
        # One refinement after each merge, from the second-coarsest stage down to the stem.
        widths = [coarse] * (len(genotype.stages) - 1) + [fine]
        self.decoder = nn.ModuleList(conv_norm_relu(coarse, width) for width in widths)
        self.head = nn.Conv2d(fine, 4 * outputs, 3, padding=1)

    def forward(self, image: Tensor) -> Tensor:
        skips = [self.stem[0](image)]
        skips.append(self.stem[1](skips[0]))
        inputs = (skips[1], skips[1])
        for index, cell in enumerate(self.cells):
            inputs = (inputs[1], cell(*inputs))
            if index in self._stage_ends:
                skips.append(self.laterals[self._stage_ends.index(index)](inputs[1]))
        x = skips.pop()
        for layer in (*self.decoder, self.head):
            x = layer(skips.pop() + F.interpolate(x, scale_factor=2.0))
        return torch.pixel_shuffle(x, 2)
