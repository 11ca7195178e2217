"""Narrow the layers of a net, and rebuild a pruned net from the widths that were stored of it."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch_pruning import ops
from torch_pruning.pruner.function import PrunerBox

from rsnas.errors import RsnasError, first_line
from rsnas.nets.base import probe_image, weighted_layers
from rsnas.nets.spec import Architecture, ArchSpec, BuildOptions

# The layers whose channels can be removed.
Layer = nn.Conv2d | nn.Linear | nn.BatchNorm2d


class RemovedBlock(nn.Identity):
    """Stands where a residual block was, so that the blocks after it keep their names."""


def is_channelwise(layer: nn.Module) -> bool:
    """Return whether each output channel of a layer depends only on the same input channel."""
    return ops.module2type(layer) in (ops.OPTYPE.BN, ops.OPTYPE.DEPTHWISE_CONV)


def channel_axis(layer: nn.Module) -> int:
    """Return the axis that holds the channels of a layer's input and output."""
    return -1 if isinstance(layer, nn.Linear) else 1


def count_channels(layer: nn.Module) -> tuple[int, int]:
    """Return the numbers of a layer's input and output channels."""
    pruner = PrunerBox[ops.module2type(layer)]
    return pruner.get_in_channels(layer), pruner.get_out_channels(layer)


def remove_channels(
    layer: nn.Module, *, inputs: Sequence[int] = (), outputs: Sequence[int] = ()
) -> None:
    """Remove channels from a layer. For a channelwise layer, give only one of the two sides."""
    pruner = PrunerBox[ops.module2type(layer)]
    if inputs:
        pruner.prune_in_channels(layer, inputs)
    if outputs:
        pruner.prune_out_channels(layer, outputs)


def layer_widths(net: nn.Module) -> dict[str, int]:
    """Return the output channels of each layer that has a width of its own, except the last."""
    layers = {name: net.get_submodule(name) for name in weighted_layers(net)[:-1]}
    return {
        name: count_channels(layer)[1]
        for name, layer in layers.items()
        if not is_channelwise(layer)
    }


def remove_blocks(net: nn.Module, names: Iterable[str]) -> None:
    """Replace residual blocks with the identity.

    Raises:
        AttributeError: The net has no such block.
    """
    for name in names:
        net.set_submodule(name, RemovedBlock(), strict=True)


def prune_as_stored(net: nn.Module, architecture: Architecture, options: BuildOptions) -> None:
    """Give a net, as its family builds it, the blocks and the widths of a pruned architecture."""
    try:
        if isinstance(architecture, ArchSpec):
            remove_blocks(net, architecture.removed)
        _narrow(net, architecture.widths, probe_image(net, options.bands, options.input_size))
    except (AttributeError, ValueError, RuntimeError) as error:
        raise RsnasError(
            f"{architecture.origin or 'the architecture'}: its layers do not fit together "
            f"({first_line(error)}); restore its widths, or search again"
        ) from error


@torch.no_grad()
def _narrow(net: nn.Module, widths: Mapping[str, int], image: Tensor) -> None:
    """Cut layers to their `widths`, and each layer's inputs to what a forward pass then gives it.

    Args:
        net: The net at its full widths.
        widths: The output channels of layers, by name.
        image: An input of the net.

    Raises:
        ValueError: The net has no such layer, or only a narrower one.
        RuntimeError: The widths do not fit together.
    """
    full_widths = layer_widths(net)
    for name, width in widths.items():
        if width > full_widths.get(name, 0):
            raise ValueError(f"the net has no layer {name} of {width} channels or more")
        remove_channels(net.get_submodule(name), outputs=range(width, full_widths[name]))

    def fit_inputs(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        given = inputs[0].shape[channel_axis(layer)]
        remove_channels(layer, inputs=range(given, count_channels(layer)[0]))

    layers = [layer for layer in net.modules() if isinstance(layer, Layer)]
    hooks = [layer.register_forward_pre_hook(fit_inputs) for layer in layers]
    was_training = net.training
    net.eval()(image)
    net.train(was_training)
    for hook in hooks:
        hook.remove()
