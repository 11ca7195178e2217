"""The net of RBPC-NAS and NAS-HRIS as published: cells from full resolution, and no decoder."""

from collections import deque

from torch import Tensor, nn
from torch.nn import functional as F

from rsnas.nets.cells import CellNet, MakeCell
from rsnas.nets.genotype import INNER_NODES, Genotype
from rsnas.nets.operations import conv_norm


class PaperNet(CellNet):
    def __init__(
        self, genotype: Genotype, bands: int, outputs: int, make_cell: MakeCell | None = None
    ) -> None:
        super().__init__()
        self.size_multiple = 2 ** (len(genotype.stages) - 1)
        self.stem = conv_norm(bands, genotype.stem[0])
        self.cells = self.chain(genotype, make_cell)
        self.head = nn.Conv2d(len(INNER_NODES) * genotype.stages[-1].width, outputs, 1)

    def forward(self, image: Tensor) -> Tensor:
        (features,) = deque(self.through_cells(self.stem(image)), maxlen=1)
        return F.interpolate(self.head(features), scale_factor=self.size_multiple, mode="bilinear")
