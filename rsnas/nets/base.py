"""`Net`, the base class of every net, and functions that inspect a net and count its costs."""

import copy

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

# The side, in pixels, of the image on which MACs are counted by default.
PROBE_SIZE = 64
# A depthwise kernel of this side or more counts as wide, as ConvNeXt's does.
_WIDE_KERNEL = 7
_FLOPS_PER_MAC = 2


class Net(nn.Module):
    """A net that maps normalised images to logits.

    The input is float32 of shape (N, bands, H, W). A segmenter returns (N, outputs, H, W), and a
    classifier (N, outputs).

    Attributes:
        size_multiple: H and W must be multiples of this.
        is_windowed: Whether its predictions hold only for windows of the size that it was trained
            on, as they do for a net with global pooling.
        pruning_end: The fraction of training after which its structure is final.
    """

    size_multiple = 1
    is_windowed = False
    pruning_end = 0.0

    @property
    def is_mostly_separable(self) -> bool:
        """Whether it has narrow depthwise convolutions, as MobileNets do and ConvNeXt does not."""
        return len(_depthwise_layers(self)) > len(wide_depthwise_layers(self))

    def set_progress(self, progress: float) -> None:
        """Update whatever follows a schedule. The trainer calls this before each step.

        Args:
            progress: The fraction of training that is done, in [0, 1].
        """

    def for_inference(self) -> nn.Module:
        """Return a faster net with the same predictions, or this net if there is none."""
        return self


def weighted_layers(net: nn.Module) -> list[str]:
    """Return the names of a net's convolutions and linear layers, from first to last."""
    return [name for name, layer in net.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear)]


def wide_depthwise_layers(net: nn.Module) -> list[nn.Conv2d]:
    """Return a net's depthwise convolutions whose kernels are 7x7 or larger."""
    return [layer for layer in _depthwise_layers(net) if layer.kernel_size[0] >= _WIDE_KERNEL]


def count_parameters(net: nn.Module) -> int:
    """Return the number of a net's parameters, whether or not they are frozen."""
    return sum(parameter.numel() for parameter in net.parameters())


def count_macs(net: nn.Module, bands: int, side: int = PROBE_SIZE) -> float:
    """Return the multiply-accumulate operations (MACs) per input pixel.

    They are counted in a forward pass, on a square image with `side` pixels a side.
    """
    probe = copy.deepcopy(net).cpu().eval()
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        probe(torch.zeros(1, bands, side, side))
    return counter.get_total_flops() / _FLOPS_PER_MAC / side**2


def probe_image(net: nn.Module, bands: int, side: int | None = None) -> torch.Tensor:
    """Return a small input for a net, on its device. A classifier needs its own `side`."""
    side = side or PROBE_SIZE
    return torch.ones(1, bands, side, side, device=next(net.parameters()).device)


def _depthwise_layers(net: nn.Module) -> list[nn.Conv2d]:
    convolutions = (layer for layer in net.modules() if isinstance(layer, nn.Conv2d))
    return [layer for layer in convolutions if layer.groups == layer.in_channels > 1]
