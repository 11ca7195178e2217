"""What each candidate operation costs, and the two losses that RBPC-NAS puts on the gates.

The loss of a search is: task loss + zeta * `resource_loss` + lambda * `zero_one_loss`.
"""

from functools import cache

import torch
from torch import Tensor

from rsnas.card import ModelCard
from rsnas.nets.base import count_macs, count_parameters
from rsnas.nets.cell_nets import cell_shapes
from rsnas.nets.genotype import CELL_KINDS, EDGES, OPERATIONS, Genotype
from rsnas.nets.operations import OPERATION_BUILDERS
from rsnas.nets.registry import build_for
from rsnas.search.paper.arch_params import SigmoidGates


def resource_loss(gates: SigmoidGates, relative_macs: Tensor, gamma: float) -> Tensor:
    """Return F' + gamma F, the resource loss of GOLD-NAS.

    F' = sum(ln(1 + n q)) charges all operations alike. F = sum(c ln(1 + n q)) charges each by its
    computation c.

    Args:
        gates: The gates, whose strengths are n q.
        relative_macs: The c of each operation, in the shape of the logits: its MACs over the mean.
        gamma: The weight of F.
    """
    return ((1 + gamma * relative_macs) * torch.log1p(gates.strengths())).sum()


def zero_one_loss(gates: SigmoidGates) -> Tensor:
    """Return L01 = -mean((g - 0.5)^2) of FairDARTS, which pushes the live gates g to 0 or 1."""
    return -(gates.logits.sigmoid()[gates.live] - 0.5).square().mean()


class CostTable:
    """The cost of each operation at full width, summed over the cells that share it.

    With it, a genotype with the layout's stem and stages is costed without building its net. The
    totals may be a little high, since they count the preprocessing of every input that the
    layout's own cells use, whether or not the genotype does.

    Attributes:
        macs: Float32 (cell kinds, edges, operations): MACs per pixel of the net's input.
        parameters: The numbers of parameters, in the same shape.
    """

    def __init__(self, layout: Genotype, card: ModelCard) -> None:
        self._operations = OPERATIONS[layout.space]
        self.macs, self.parameters = _tabulate(layout)
        # What the net costs outside its edges: the stem, the preprocessing and the decoder.
        net = build_for(layout, card)
        self._fixed_macs = count_macs(net, len(card.mean)) - self._sum(self.macs, layout)
        self._fixed_parameters = count_parameters(net) - self._sum(self.parameters, layout)

    def total_macs(self, genotype: Genotype) -> float:
        """Return the MACs per pixel of a genotype's net."""
        return self._fixed_macs + self._sum(self.macs, genotype)

    def total_parameters(self, genotype: Genotype) -> float:
        """Return the number of parameters of a genotype's net."""
        return self._fixed_parameters + self._sum(self.parameters, genotype)

    def _sum(self, table: Tensor, genotype: Genotype) -> float:
        """Return the sum of a table's entries for the operations of a genotype."""
        return sum(
            costs[EDGES.index((op.node, op.source))][self._operations.index(op.operation)]
            for kind, costs in zip(CELL_KINDS, table.tolist(), strict=True)
            for op in genotype.edge_ops(kind)
        )


def _tabulate(layout: Genotype) -> tuple[Tensor, Tensor]:
    """Return the `macs` and the `parameters` of a `CostTable`."""
    names = OPERATIONS[layout.space]

    @cache
    def operation_costs(width: int, stride: int) -> tuple[Tensor, Tensor]:
        modules = [OPERATION_BUILDERS[layout.space][name](width, stride) for name in names]
        return (
            torch.tensor([count_macs(module, width) for module in modules]),
            torch.tensor([count_parameters(module) for module in modules]),
        )

    macs = torch.zeros(len(CELL_KINDS), len(EDGES), len(names))
    parameters = torch.zeros_like(macs)
    # The pixels of a cell's output, for each pixel of the net's input.
    area = 1.0
    for shape in cell_shapes(layout):
        area /= shape.stride(0) ** 2
        kind_index = CELL_KINDS.index(shape.kind)
        for edge, (_, source) in enumerate(EDGES):
            stride = shape.stride(source)
            edge_macs, edge_parameters = operation_costs(shape.width, stride)
            macs[kind_index, edge] += area * stride**2 * edge_macs
            parameters[kind_index, edge] += edge_parameters
    return macs, parameters
