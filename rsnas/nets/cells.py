"""A cell: four inner nodes that draw on the two preceding cells and on each other."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsnas.nets.base import Net
from rsnas.nets.genotype import INNER_NODES, Genotype, Link, Space
from rsnas.nets.operations import BUILDERS, ENTRIES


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

    def __init__(self, shape: CellShape, links: Sequence[Link], divisor: int = 1) -> None:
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

    def advance(self, spent: float) -> None:
        for cell in self.cells if self.drop_path else ():
            cell.drop_path = self.drop_path * spent  # type: ignore[assignment]
