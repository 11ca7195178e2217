"""What a net costs, counted from the net itself."""

import copy

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

_SIDE = 64


def count_parameters(net: nn.Module) -> int:
    return sum(parameter.numel() for parameter in net.parameters())


def count_macs(net: nn.Module, bands: int) -> float:
    """Multiply-adds per pixel."""
    probe = copy.deepcopy(net).cpu().eval()
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        probe(torch.zeros(1, bands, _SIDE, _SIDE))
    return counter.get_total_flops() / 2 / _SIDE**2
