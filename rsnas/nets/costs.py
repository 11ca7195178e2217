"""What a net costs, counted from the net itself."""

import copy

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from rsnas.nets.blueprint import Architecture, Blueprint
from rsnas.nets.factory import build_net

_SIDE, _CLASSIFIED_SIDE = 64, 224


def count_parameters(net: nn.Module) -> int:
    return sum(parameter.numel() for parameter in net.parameters())


def count_macs(net: nn.Module, bands: int, side: int = _SIDE) -> float:
    """Multiply-adds per pixel."""
    probe = copy.deepcopy(net).cpu().eval()
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        probe(torch.zeros(1, bands, side, side))
    return counter.get_total_flops() / 2 / side**2


def describe_costs(architecture: Architecture, bands: int, outputs: int) -> dict[str, int]:
    """After any pruning. A net from timm counts as a classifier, of images 224 pixels a side."""
    classifies = isinstance(architecture, Blueprint) and architecture.family != "denseaspp"
    net = build_net(architecture, bands, outputs, _CLASSIFIED_SIDE if classifies else None)
    net.advance(1)
    final = net.for_inference()
    macs = round(count_macs(final, bands, _CLASSIFIED_SIDE if classifies else _SIDE))
    return {"parameters": count_parameters(final), "macs_per_pixel": macs}
