"""A cell: four inner nodes that draw on the two preceding cells and on each other."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rsnas.nets.genotype import INNER_NODES, Link
from rsnas.nets.operations import BUILDERS, conv_norm_relu


class CellShape(NamedTuple):
    kind: str  # "normal" or "reduction"
    inputs: tuple[int, int]  # channels of the two preceding cells
    width: int
    follows_reduction: bool  # input 0 then has twice the resolution of input 1

    def stride(self, source: int) -> int:
        return 2 if self.kind == "reduction" and source < INNER_NODES[0] else 1


class Cell(nn.Module):
    def __init__(self, shape: CellShape, links: Sequence[Link]) -> None:
        super().__init__()
        self.kind, self.links = shape.kind, list(links)
        strides = (2 if shape.follows_reduction else 1, 1)
        self.entries = nn.ModuleDict(
            {
                str(source): conv_norm_relu(shape.inputs[source], shape.width, stride, stride)
                for source, stride in enumerate(strides)
                if any(link.source == source for link in links)
            }
        )
        self.operations = nn.ModuleList(
            BUILDERS[link.operation](shape.width, shape.stride(link.source)) for link in links
        )

    def forward(self, *inputs: Tensor) -> Tensor:
        nodes = {int(source): entry(inputs[int(source)]) for source, entry in self.entries.items()}
        for node in INNER_NODES:
            first, *others = self.terms(node, nodes)
            nodes[node] = torch.relu(sum(others, first))
        return torch.cat([nodes[node] for node in INNER_NODES], dim=1)

    def terms(self, node: int, nodes: dict[int, Tensor]) -> list[Tensor]:
        """What a node sums."""
        return [
            operation(nodes[link.source])
            for link, operation in zip(self.links, self.operations, strict=True)
            if link.node == node
        ]
