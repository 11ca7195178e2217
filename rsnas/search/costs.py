"""What candidates cost, and the losses of RBPC-NAS that act on the gates alone."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

from rsnas.card import ModelCard
from rsnas.nets.base import count_macs, count_parameters
from rsnas.nets.cell_nets import STEM_STRIDE, cell_shapes
from rsnas.nets.factory import build_for
from rsnas.nets.genotype import CELL_KINDS, EDGES, OPERATIONS, Genotype
from rsnas.nets.operations import BUILDERS
from rsnas.search.arch_params import Gates


def resource_loss(gates: Gates, relative_macs: Tensor, gamma: float) -> Tensor:
    """F' + gamma F: the first charges all operations alike, the second by their computation."""
    shares, counts = gates.shares()
    return ((1 + gamma * relative_macs) * torch.log1p(counts * shares)).sum()


def zero_one_loss(gates: Gates) -> Tensor:
    return -(gates.logits.sigmoid()[gates.live] - 0.5).square().mean()


class CostTable:
    """What each candidate adds to the net, at full width, over all cells of its kind.

    Totals count both inputs of every cell, used or not, so they may be a little high.
    """

    def __init__(self, layout: Genotype, card: ModelCard) -> None:
        self._layout = layout
        self.macs = _over_cells(layout, count_macs, is_by_area=True)
        self.parameters = _over_cells(layout, lambda layer, _: count_parameters(layer), False)
        net = build_for(layout, card)
        self._other_macs = count_macs(net, len(card.mean)) - self._on_edges(self.macs, layout)
        self._other_parameters = count_parameters(net) - self._on_edges(self.parameters, layout)

    def total_macs(self, cells: Genotype) -> float:
        return self._other_macs + self._on_edges(self.macs, cells)

    def total_parameters(self, cells: Genotype) -> float:
        return self._other_parameters + self._on_edges(self.parameters, cells)

    def _on_edges(self, table: Tensor, cells: Genotype) -> float:
        names, rows = OPERATIONS[self._layout.space], table.tolist()
        return sum(
            rows[index][EDGES.index((node, source))][names.index(name)]
            for index, kind in enumerate(CELL_KINDS)
            for node, source, name in cells.links(kind)
        )


def _over_cells(
    layout: Genotype, measure: Callable[[nn.Module, int], float], is_by_area: bool
) -> Tensor:
    @cache
    def costs(width: int, stride: int) -> Tensor:
        layers = (BUILDERS[layout.space][name](width, stride) for name in OPERATIONS[layout.space])
        return torch.tensor([measure(layer, width) for layer in layers])

    totals = torch.zeros(len(CELL_KINDS), len(EDGES), len(OPERATIONS[layout.space]))
    area = 1 / STEM_STRIDE**2 if layout.space == "fast" else 1.0
    for shape in cell_shapes(layout):
        area /= shape.stride(0) ** 2
        for edge, (_, source) in enumerate(EDGES):
            stride = shape.stride(source)
            input_area = area * stride**2 if is_by_area else 1
            totals[CELL_KINDS.index(shape.kind), edge] += input_area * costs(shape.width, stride)
    return totals
