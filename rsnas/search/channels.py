"""Which channels of a net must be removed together, and what the net costs at other widths.

Channels are coupled where feature maps are added, multiplied or normalised. torch-pruning finds
that from a forward pass, so it works for any net.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch_pruning
from numpy.typing import NDArray
from torch import Tensor, nn
from torch_pruning.ops import OPTYPE

from rsnas.nets.base import count_parameters, weighted_layers
from rsnas.nets.cell_nets import Cell
from rsnas.nets.narrowing import (
    Layer,
    channel_axis,
    count_channels,
    is_channelwise,
    remove_channels,
)

# ONNX Runtime computes in blocks of this many channels, so other widths save size but no time.
CHANNEL_STEP = 16

# Channels that pass through anything else keep their number: attention heads and LayerNorm do.
_PRUNABLE_OPERATIONS = {
    OPTYPE.CONV,
    OPTYPE.DEPTHWISE_CONV,
    OPTYPE.LINEAR,
    OPTYPE.BN,
    OPTYPE.ELEMENTWISE,
    OPTYPE.CONCAT,
    OPTYPE.RESHAPE,
}
_FIRST_SPATIAL_AXIS = 2


class Slot(NamedTuple):
    """The place of a group in a layer: its channels start at `offset` on one side of it."""

    layer: nn.Module
    is_output: bool
    offset: int


class Group(NamedTuple):
    """Coupled channels: the i-th of `width` must be removed from all of the slots at once."""

    width: int
    slots: list[Slot]


class ChannelGraph:
    """The coupled channels of a net as it is now. It is out of date once the net is pruned.

    Args:
        net: The net.
        image: An input, for whose size the MACs and activations are counted.

    Attributes:
        groups: The groups that can be narrowed.
        widths: Their widths.
        pixels: The number of pixels of the input.
    """

    def __init__(self, net: nn.Module, image: Tensor) -> None:
        # For each layer, the pixels of its input and of its output.
        self._areas: dict[nn.Module, tuple[float, float]] = {}
        self.groups = list(_find_groups(net, self._trace(net, image)))
        self.widths = np.array([group.width for group in self.groups], int)
        self.pixels = image[0, 0].numel()
        self._layers = list(self._areas)
        self._parameters = count_parameters(net)
        self._channels = np.array([count_channels(layer) for layer in self._layers]).T
        # (sides, groups, layers): how often a group occurs among a layer's inputs and outputs.
        self._occurrences = np.zeros((2, len(self.groups), len(self._layers)))
        for index, group in enumerate(self.groups):
            for layer, is_output, _ in group.slots:
                sides = slice(None) if is_channelwise(layer) else int(is_output)
                self._occurrences[sides, index, self._layers.index(layer)] += 1
        self._weights = np.array([count_parameters(layer) for layer in self._layers])
        self._kernels = np.array([_count_kernel_weights(layer) for layer in self._layers])
        self._is_dense = ~np.array([is_channelwise(layer) for layer in self._layers])

    def costs(self, widths: NDArray[Any], without: Collection[nn.Module] = ()) -> NDArray[Any]:
        """Return the parameters, MACs and activations that the net would have, as (..., 3).

        The activations are the values that its convolutions and linear layers read and write.

        Args:
            widths: The width of each group, of shape (..., groups).
            without: Layers to leave out.
        """
        inputs, outputs = (
            channels + (widths - self.widths) @ occurrences
            for channels, occurrences in zip(self._channels, self._occurrences, strict=True)
        )
        is_kept = np.array([layer not in without for layer in self._layers])
        output_share = is_kept * outputs / self._channels[1]
        input_share = np.where(self._is_dense, inputs / self._channels[0], 1)
        kernels = self._kernels * input_share * output_share
        weights = kernels + (self._weights - self._kernels) * output_share
        input_areas, output_areas = np.array(list(self._areas.values())).T
        activations = (inputs * input_areas + outputs * output_areas) * (kernels > 0)
        parameters = self._parameters + (weights - self._weights).sum(-1)
        return np.stack([parameters, kernels @ output_areas, activations.sum(-1)], axis=-1)

    def remove(self, channels: Mapping[int, Sequence[int]]) -> None:
        """Remove from the net these channels of each group, which is given by its index."""
        for layer, indices in self.in_layers(channels, is_output=True).items():
            remove_channels(layer, outputs=indices)
        for layer, indices in self.in_layers(channels, is_output=False).items():
            remove_channels(layer, inputs=indices)

    def in_layers(
        self, channels: Mapping[int, Sequence[int]], *, is_output: bool
    ) -> dict[nn.Module, list[int]]:
        """Return where these channels of each group lie among the layers' outputs or inputs."""
        places: dict[nn.Module, list[int]] = defaultdict(list)
        for index, own in channels.items():
            for slot in self.groups[index].slots:
                if slot.is_output == is_output:
                    places[slot.layer] += [slot.offset + channel for channel in own]
        return places

    def _trace(self, net: nn.Module, image: Tensor) -> Any:
        """Return torch-pruning's dependency graph, and note each layer's areas on the way."""
        # A genotype may leave a cell unread, which would then be missing from the graph.
        cell_outputs = []

        def note(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
            if isinstance(module, Cell):
                cell_outputs.append(output)
            else:
                axis = channel_axis(module)
                before, after = (x.numel() / x.shape[axis] for x in (inputs[0], output))
                self._areas[module] = before, after

        def forward(net: nn.Module, image: Tensor) -> list[Tensor]:
            logits = net(image)
            return [logits, *(output.relu() for output in cell_outputs)]

        watched = [module for module in net.modules() if isinstance(module, Layer | Cell)]
        hooks = [module.register_forward_hook(note) for module in watched]
        was_training = net.training
        graph = torch_pruning.DependencyGraph()
        with torch.enable_grad():
            graph.build_dependency(net, image, forward_fn=forward, verbose=False)
        net.train(was_training)
        for hook in hooks:
            hook.remove()
        return graph


def next_width(width: Any) -> Any:
    """Return the next narrower multiple of `CHANNEL_STEP`, or `width` itself if there is none."""
    narrower = (width - 1) // CHANNEL_STEP * CHANNEL_STEP
    return np.where(narrower > 0, narrower, width)


def _find_groups(net: nn.Module, graph: Any) -> Iterator[Group]:
    *hidden, head = map(net.get_submodule, weighted_layers(net))
    seen: set[nn.Module] = set()
    for root in hidden:
        width = count_channels(root)[1]
        if root in seen or root not in graph.module2node or is_channelwise(root):
            continue
        # Following only the first and the last channel is many times faster than following all.
        prune = graph.get_pruner_of_module(root).prune_out_channels
        slots = []
        is_prunable = True
        for dependency, indices in graph.get_pruning_group(root, prune, [0, width - 1]):
            layer = dependency.target.module
            is_prunable &= _allows_pruning(dependency.target)
            if isinstance(layer, Layer):
                is_output = graph.is_out_channel_pruning_fn(dependency.handler)
                firsts, lasts = sorted(indices)[::2], sorted(indices)[1::2]
                is_prunable &= lasts == [first + width - 1 for first in firsts]
                slots += [Slot(layer, is_output, first) for first in firsts]
        writers = {slot.layer for slot in slots if slot.is_output}
        seen |= writers
        if is_prunable and head not in writers:
            yield Group(width, slots)


def _allows_pruning(node: Any) -> bool:
    if node.type == OPTYPE.SLICE:
        return bool(node.module.dim >= _FIRST_SPATIAL_AXIS)
    if node.type == OPTYPE.OUTPUT:  # only the head writes to the true output
        return True
    is_grouped = node.type == OPTYPE.CONV and node.module.groups > 1
    return node.type in _PRUNABLE_OPERATIONS and not is_grouped


def _count_kernel_weights(layer: nn.Module) -> int:
    return layer.weight.numel() if isinstance(layer, nn.Conv2d | nn.Linear) else 0
