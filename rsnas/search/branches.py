"""The parts that a net can lose whole, and the architecture that is left without them.

In a net of cells they are operations, stem blocks and the last stage. In any other net they are
residual blocks.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.func import functional_call

from rsnas.nets.base import Net, weighted_layers
from rsnas.nets.cell_nets import Cell, CellNet, FastNet
from rsnas.nets.genotype import INNER_NODES, EdgeOp, Genotype, format_cell
from rsnas.nets.narrowing import RemovedBlock, layer_widths, remove_blocks, remove_channels
from rsnas.nets.spec import Architecture, TaskName


class Branch(NamedTuple):
    """A part of a net whose removal is the same as setting one feature map to zero.

    Attributes:
        gated: The module whose output that is.
        parts: The modules that go with it.
        remove: Takes it out of the net.
        is_residual: Whether `gated` adds its input to that feature map.
    """

    gated: nn.Module
    parts: list[nn.Module]
    remove: Callable[[], None]
    is_residual: bool = False


def find_branches(net: Net, image: Tensor) -> list[Branch]:
    """Return the parts that a net can lose next. Removing one puts the others out of date."""
    if not isinstance(net, FastNet):
        return _residual_blocks(net, image)
    stem_blocks = [
        Branch(block, [block], partial(net.blocks.__delitem__, index))
        for index, block in enumerate(net.blocks)
    ]
    operations = [branch for cell in _cells(net) for branch in _operations(net, cell)]
    return [*stem_blocks, *operations, *_last_stage(net)]


def pruned_architecture(net: Net, parent: Architecture, task: TaskName) -> Architecture:
    """Return the architecture of a net that was pruned from one of the architecture `parent`."""
    changes: dict[str, object] = {
        "origin": f"{parent.origin.removesuffix(', pruned')}, pruned",
        "widths": layer_widths(net),
    }
    if not isinstance(parent, Genotype):
        removed = [name for name, block in net.named_modules() if isinstance(block, RemovedBlock)]
        changes |= {"task": task, "removed": tuple(removed)}
    elif isinstance(net, FastNet):
        changes |= {
            "stem_blocks": len(net.blocks),
            "stages": parent.stages[: len(net.laterals)],
            "normal": (),
            "reduction": (),
            "cells": tuple(format_cell(cell.edge_ops) for cell in _cells(net)),
            "decoder_blocks": len(net.decoder) - len(net.laterals),
        }
    return parent.model_copy(update=changes)


def _cells(net: CellNet) -> list[Cell]:
    return cast(list[Cell], list(net.cells))


def _operations(net: FastNet, cell: Cell) -> Iterator[Branch]:
    """Yield the operations without which every node that is read still has an input."""
    for op, module in zip(cell.edge_ops, cell.operations, strict=True):
        others = [other for other in cell.edge_ops if other != op]
        sources = {other.source for other in others}
        strands_node = op.node in sources and all(other.node != op.node for other in others)
        strands_cell = op.source == 1 and 1 not in sources
        if not others or strands_node or strands_cell or isinstance(module, nn.Identity):
            continue
        unused_entries = [cell.entries["0"]] if op.source == 0 and 0 not in sources else []
        yield Branch(module, [module, *unused_entries], partial(_remove_operation, net, cell, op))


@torch.no_grad()
def _remove_operation(net: FastNet, cell: Cell, op: EdgeOp) -> None:
    """Remove an operation, its node if that has no other, and any node that is left a mere copy."""
    nodes = cell.inner_nodes
    spans = _node_channels(cell)
    _drop(cell, op)
    for node in reversed(nodes):
        incoming = [other for other in cell.edge_ops if other.node == node]
        is_read = any(other.source == node for other in cell.edge_ops)
        is_copy = len(incoming) == 1 and incoming[0].operation == "skip_connect"
        if is_copy and not is_read and incoming[0].source in INNER_NODES:
            for reader in _readers(net, cell):
                reader.weight[:, spans[incoming[0].source]] += reader.weight[:, spans[node]]
            _drop(cell, incoming[0])
    gone = [channel for node in nodes if node not in cell.inner_nodes for channel in spans[node]]
    for reader in _readers(net, cell):
        remove_channels(reader, inputs=gone)
    for source in list(cell.entries):
        if all(other.source != int(source) for other in cell.edge_ops):
            del cell.entries[source]


def _drop(cell: Cell, op: EdgeOp) -> None:
    del cell.operations[cell.edge_ops.index(op)]
    cell.edge_ops.remove(op)


def _node_channels(cell: Cell) -> dict[int, list[int]]:
    """Return the channels of a cell's output that each inner node fills."""

    def last_width(module: nn.Module) -> int:
        return cast(nn.Conv2d, module.get_submodule(weighted_layers(module)[-1])).out_channels

    widths = {int(source): last_width(entry) for source, entry in cell.entries.items()}
    for op, module in zip(cell.edge_ops, cell.operations, strict=True):
        is_identity = isinstance(module, nn.Identity)
        widths[op.node] = widths[op.source] if is_identity else last_width(module)
    spans = {}
    start = 0
    for node in cell.inner_nodes:
        spans[node] = list(range(start, start + widths[node]))
        start += widths[node]
    return spans


def _readers(net: FastNet, cell: Cell) -> list[nn.Conv2d]:
    """Return the convolutions that read a cell's output."""
    cells = _cells(net)
    count = cells.index(cell) + 1
    followers = zip(cells[count:], ("1", "0"), strict=False)
    readers = [after.entries[source] for after, source in followers if source in after.entries]
    if count in net.stage_ends:
        readers.append(net.laterals[net.stage_ends.index(count)])
    return [cast(nn.Conv2d, next(reader.children())) for reader in readers]


def _last_stage(net: FastNet) -> Iterator[Branch]:
    if len(net.laterals) == 1:
        return
    first_cell = net.stage_ends[-2]
    blocks = len(net.decoder) - len(net.laterals)

    def remove() -> None:
        del net.cells[first_cell:], net.laterals[-1], net.decoder[:blocks], net.stage_ends[-1]
        net.size_multiple //= 2

    parts = [*_cells(net)[first_cell:], net.laterals[-1], *list(net.decoder)[:blocks]]
    yield Branch(parts[-1], parts, remove)


@torch.no_grad()
def _residual_blocks(net: Net, image: Tensor) -> list[Branch]:
    """Return the members of a sequence that pass their input on when all their weights are zero."""
    names = {
        block: f"{sequence_name}.{name}"
        for sequence_name, sequence in net.named_modules()
        if isinstance(sequence, nn.Sequential)
        for name, block in sequence.named_children()
        if len(weighted_layers(block)) > 1 and not isinstance(block, nn.Sequential)
    }
    inputs = {}

    def note(block: nn.Module, given: tuple[Tensor, ...]) -> None:
        if len(given) == 1 and isinstance(given[0], Tensor):  # an HRNet's blocks take lists
            inputs[block] = torch.ones_like(given[0])

    hooks = [block.register_forward_pre_hook(note) for block in names]
    was_training = net.training
    net.eval()(image)
    for hook in hooks:
        hook.remove()
    branches = []
    for block, x in inputs.items():
        zeros = {name: torch.zeros_like(weight) for name, weight in block.named_parameters()}
        if torch.equal(functional_call(block, zeros, x), x):
            remove = partial(remove_blocks, net, [names[block]])
            branches.append(Branch(block, [block], remove, is_residual=True))
    net.train(was_training)
    return branches
