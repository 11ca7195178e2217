"""What training and export need to know of any net."""

import copy

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

_WIDE_KERNEL = 7


def weighted_layers(net: nn.Module) -> list[str]:
    """The names of its convolutions and linear layers, from the first to the last."""
    return [name for name, layer in net.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear)]


def _depthwise_layers(net: nn.Module) -> list[nn.Conv2d]:
    layers = (layer for layer in net.modules() if isinstance(layer, nn.Conv2d))
    return [layer for layer in layers if layer.groups == layer.in_channels > 1]


def wide_depthwise_layers(net: nn.Module) -> list[nn.Conv2d]:
    return [layer for layer in _depthwise_layers(net) if layer.kernel_size[0] >= _WIDE_KERNEL]


class Net(nn.Module):
    """Normalised bands to logits: for each pixel, or for the whole image."""

    size_multiple = 1  # of the input's sides
    # Whether its answers hold only for windows of the size that it was trained on.
    is_windowed = False
    # The share of training from which its structure is final.
    pruning_end = 0.0

    @property
    def is_mostly_separable(self) -> bool:
        """Whether it is built as the mobile nets are, which ConvNeXt is not."""
        return len(_depthwise_layers(self)) > len(wide_depthwise_layers(self))

    def set_progress(self, spent: float) -> None:
        """Called before each step with the share of training that is done."""

    def for_inference(self) -> nn.Module:
        """A net with the same answers that runs faster, where there is one."""
        return self


PROBE_SIZE = 64


def count_parameters(net: nn.Module) -> int:
    return sum(parameter.numel() for parameter in net.parameters())


def count_macs(net: nn.Module, bands: int, side: int = PROBE_SIZE) -> float:
    """Multiply-adds per pixel."""
    probe = copy.deepcopy(net).cpu().eval()
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        probe(torch.zeros(1, bands, side, side))
    return counter.get_total_flops() / 2 / side**2
