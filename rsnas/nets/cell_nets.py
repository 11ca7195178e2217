"""A cell: four inner nodes that draw on the two preceding cells and on each other.

The net of the fast space: a stride-4 stem, stages of cells, and a light decoder.

The net of RBPC-NAS and NAS-HRIS as published: cells from full resolution, and no decoder.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsnas.nets.base import Net
from rsnas.nets.genotype import INNER_NODES, EdgeOp, Genotype, Space
from rsnas.nets.operations import BUILDERS, ENTRIES, conv_norm, conv_norm_relu, pixel_shuffle
from rsnas.nets.spec import BuildOptions


class CellShape(NamedTuple):
    space: Space
    kind: str  # "normal" or "reduction"
    inputs: tuple[int, int]  # channels of the two preceding cells
    width: int
    follows_reduction: bool  # input 0 then has twice the resolution of input 1

    @property
    def outputs(self) -> int:
        return len(INNER_NODES) * self.width

    def stride(self, source: int) -> int:
        return 2 if self.kind == "reduction" and source < INNER_NODES[0] else 1


def cell_shapes(genotype: Genotype) -> Iterator[CellShape]:
    inputs, kind = (genotype.stem[-1],) * 2, "normal"
    for number, stage in enumerate(genotype.stages):
        reduces = number > 0 or genotype.space == "fast"
        for position in range(stage.cells):
            follows_reduction = kind == "reduction"
            kind = "reduction" if reduces and not position else "normal"
            shape = CellShape(genotype.space, kind, inputs, stage.width, follows_reduction)
            yield shape
            inputs = (inputs[1], shape.outputs)


class Cell(nn.Module):
    """Operations work on one in `divisor` of the channels, which only a search makes use of."""

    def __init__(self, shape: CellShape, links: Sequence[EdgeOp], divisor: int = 1) -> None:
        super().__init__()
        self.shape, self.links = shape, list(links)
        self.drop_path = 0.0
        strides = (2 if shape.follows_reduction else 1, 1)
        self.entries = nn.ModuleDict(
            {
                str(source): ENTRIES[shape.space](shape.inputs[source], shape.width, stride)
                for source, stride in enumerate(strides)
                if any(link.source == source for link in links)
            }
        )
        self.operations = nn.ModuleList(
            BUILDERS[shape.space][link.operation](shape.width // divisor, shape.stride(link.source))
            for link in links
        )

    def forward(self, *inputs: Tensor) -> Tensor:
        nodes = {int(source): entry(inputs[int(source)]) for source, entry in self.entries.items()}
        for node in INNER_NODES:
            first, *others = self._terms(node, nodes)
            nodes[node] = self.activated(sum(others, first))
        return torch.cat([nodes[node] for node in INNER_NODES], dim=1)

    def activated(self, total: Tensor) -> Tensor:
        return torch.relu(total) if self.shape.space == "fast" else total

    def _terms(self, node: int, nodes: dict[int, Tensor]) -> Iterator[Tensor]:
        """What a node sums."""
        for link, operation in zip(self.links, self.operations, strict=True):
            if link.node != node:
                continue
            term = operation(nodes[link.source])
            if self.training and self.drop_path and not isinstance(operation, nn.Identity):
                term = term * F.dropout(term.new_ones(len(term), 1, 1, 1), self.drop_path)
            yield term


MakeCell = Callable[[CellShape], Cell]


class CellNet(Net):
    """A net around a chain of cells. `make_cell` puts a supernet's cells in their place."""

    cells: nn.ModuleList
    drop_path = 0.0  # the chance, by the end of training, that a crop misses an operation

    @staticmethod
    def chain(genotype: Genotype, make_cell: MakeCell | None) -> nn.ModuleList:
        return nn.ModuleList(
            make_cell(shape) if make_cell else Cell(shape, genotype.links(shape.kind))
            for shape in cell_shapes(genotype)
        )

    def through_cells(self, stem: Tensor) -> Iterator[Tensor]:
        inputs = (stem, stem)
        for cell in self.cells:
            inputs = (inputs[1], cell(*inputs))
            yield inputs[1]

    def set_progress(self, spent: float) -> None:
        for cell in self.cells if self.drop_path else ():
            cell.drop_path = self.drop_path * spent  # type: ignore[assignment]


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


def build_cell_net(
    genotype: Genotype, bands: int, outputs: int, make_cell: MakeCell | None = None
) -> CellNet:
    return {"fast": FastNet, "paper": PaperNet}[genotype.space](genotype, bands, outputs, make_cell)


def build(genotype: Genotype, options: BuildOptions) -> Net:
    return build_cell_net(genotype, options.bands, options.outputs)
