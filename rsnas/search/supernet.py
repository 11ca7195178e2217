"""The gated supernet, and the cells that its training proposes."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from rsnas.nets.cells import Cell, CellShape
from rsnas.nets.fast import FastNet
from rsnas.nets.genotype import CELL_KINDS, Genotype, write_cell
from rsnas.nets.named import STARTER
from rsnas.search.gates import CANDIDATES, Gates
from rsnas.search.pruning import FEWEST, prune_to, scheduled_count
from rsnas.training.budget import Budget
from rsnas.training.loop import Trainer
from rsnas.training.task import Segmentation

# Until then the gates are frozen: an untrained operation says nothing of its worth.
_WARM_UP = 0.15
_TEMPERATURES = (10.0, 0.1)
_GATE_RATE = 0.01
# A denser net is proposed too, from the moment when this many candidates are left.
_DENSER = FEWEST + 4


class GatedCell(Cell):
    """Holds every candidate, but runs only one on each edge, drawn afresh for each pass."""

    def __init__(self, shape: CellShape, draw: Callable[[str], dict[int, Tensor]]) -> None:
        super().__init__(shape, CANDIDATES)
        self._draw = draw
        self._drawn: dict[int, Tensor] = {}
        # A learned scale after the operation would take over the gate's job.
        for layer in self.operations.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.requires_grad_(False)

    def forward(self, *inputs: Tensor) -> Tensor:
        self._drawn = self._draw(self.kind)
        return super().forward(*inputs)

    def terms(self, node: int, nodes: dict[int, Tensor]) -> list[Tensor]:
        return [
            multiplier * self.operations[index](nodes[CANDIDATES[index].source])
            for index, multiplier in self._drawn.items()
            if CANDIDATES[index].node == node
        ]


def build_supernet(gates: Gates, bands: int, outputs: int) -> FastNet:
    return FastNet(STARTER, bands, outputs, lambda shape: GatedCell(shape, gates.sample))


def propose_cells(
    task: Segmentation,
    budget: Budget,
    device: torch.device,
    seed: int,
    report: Callable[[float], None],
) -> tuple[list[Genotype], int]:
    """Train weights and gates together while pruning. Gives the proposals and the steps taken."""
    gates = Gates().to(device)
    net = build_supernet(gates, len(task.card.imagery.bands), len(task.card.outputs))
    trainer = Trainer(net, task, device, seed)
    trainer.fixed_rate.append(torch.optim.Adam(gates.parameters(), _GATE_RATE))
    gates.requires_grad_(False)
    denser = None
    for spent, _ in trainer.run(budget, rate=lambda spent: 1 - 0.8 * spent):
        report(spent)
        gates.temperature = _TEMPERATURES[0] + spent * (_TEMPERATURES[1] - _TEMPERATURES[0])
        if spent < _WARM_UP:
            continue
        gates.requires_grad_(True)
        count = scheduled_count((spent - _WARM_UP) / (1 - _WARM_UP))
        if denser is None and count <= _DENSER:
            prune_to(gates, _DENSER)
            denser = _live_cells(gates, f"supernet, at {_DENSER} operations")
        prune_to(gates, count)
    return [_live_cells(gates, "supernet"), *filter(None, [denser])], trainer.steps


def _live_cells(gates: Gates, origin: str) -> Genotype:
    cells = {kind: write_cell(list(gates.strengths(kind))) for kind in CELL_KINDS}
    return STARTER.model_copy(update=cells | {"origin": origin})
