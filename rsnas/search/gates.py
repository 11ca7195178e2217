"""Gates on the channels and branches of a trained net, and the choice of those to close.

A gate multiplies a feature map, and is 1 until it is closed for good. The loss that closing it
would add is estimated by its Fisher information: the square of its gradient for each example,
summed over the steps of a round (Theis et al., 2018; Liu et al., Group Fisher Pruning, 2021). The
search minimises the task loss plus zeta times the cost, so the gates that lose least for what they
save go first. Zeta is the ratio at which a round has saved enough.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rsnas.nets.base import Net
from rsnas.nets.narrowing import channel_axis
from rsnas.search.branches import find_branches
from rsnas.search.channels import ChannelGraph, next_width

# The estimates hold only for small changes, so a round leaves a layer about this much of its width.
_MIN_KEPT_FRACTION = 0.75

# Maps what `ChannelGraph.costs` returns to the resources that are limited, of shape (..., limits).
Resources = Callable[[NDArray[Any]], NDArray[Any]]


class Cut(NamedTuple):
    """The gates that a round closes.

    Attributes:
        channels: The channels to remove from each group, by the group's index.
        branch: The index of the branch to remove, if any.
        coefficient: Zeta: the estimated loss for each share of the cost that the last gate saved.
    """

    channels: dict[int, list[int]]
    branch: int | None
    coefficient: float

    @property
    def is_empty(self) -> bool:
        """Whether it removes nothing."""
        return not self.channels and self.branch is None


class Gates:
    """Watches the gates of a net for one round of training, and then prunes it.

    Args:
        net: The net.
        image: An input, for whose size costs are counted.

    Attributes:
        graph: The net's coupled channels.
        branches: The parts that it can lose whole.
        fisher: The Fisher information of each channel of each group, and then of each branch.
    """

    def __init__(self, net: Net, image: Tensor) -> None:
        self.graph = ChannelGraph(net, image)
        self.branches = find_branches(net, image)
        self._starts = np.concatenate([[0], np.cumsum(self.graph.widths)])
        self._first_branch = int(self._starts[-1])
        self.fisher = image.new_zeros(self._first_branch + len(self.branches))
        # The gradient of each group's gates in this step, of shape (examples, channels).
        self._gradients: dict[int, Tensor] = {}

        # The gates of a group are at the layers that read it, so that a sum is gated as a whole.
        readers: dict[nn.Module, list[tuple[int, int]]] = {}
        for index, group in enumerate(self.graph.groups):
            for layer, is_output, offset in group.slots:
                if not is_output:
                    readers.setdefault(layer, []).append((index, offset))
        self._hooks = [
            layer.register_forward_pre_hook(partial(self._watch_input, places))
            for layer, places in readers.items()
        ]
        self._hooks += [
            branch.gated.register_forward_hook(partial(self._watch_branch, index))
            for index, branch in enumerate(self.branches)
        ]

    def end_step(self) -> None:
        """Add the gradients of the last backward pass to the Fisher information."""
        for index, gradient in self._gradients.items():
            self.fisher[self._starts[index] : self._starts[index + 1]] += _square(gradient)
        self._gradients.clear()

    def choose(self, resources: Resources, limits: NDArray[Any]) -> Cut:
        """Choose gates until the net would be within the limits, or a round may close no more.

        A round removes one branch at most, because two of them may each rely on the other.
        """
        graph = self.graph
        *by_group, by_branch = np.split(self.fisher.double().cpu().numpy(), self._starts[1:])
        weakest_first = [np.argsort(fisher, kind="stable") for fisher in by_group]
        totals = [np.concatenate([[0], np.cumsum(np.sort(fisher))]) for fisher in by_group]
        parts = [{m for part in branch.parts for m in part.modules()} for branch in self.branches]
        widths = graph.widths.copy()
        branch = None
        without: set[nn.Module] = set()
        coefficient = 0.0
        # A large saving counts only as far as it is needed, or it would justify a large loss.
        needed = 1 - limits / resources(graph.costs(widths))
        while (is_over := (now := resources(graph.costs(widths, without))) > limits).any():
            narrower = np.where(
                widths > _MIN_KEPT_FRACTION * graph.widths, next_width(widths), widths
            )
            spans = zip(totals, graph.widths - widths, graph.widths - narrower, strict=True)
            losses = [total[stop] - total[start] for total, start, stop in spans]
            costs = list(graph.costs(widths + np.diag(narrower - widths), without))
            if branch is None:
                losses += list(by_branch)
                costs += [graph.costs(widths, modules) for modules in parts]
            shares = 1 - resources(np.reshape(costs, (-1, 3))) / now
            savings = np.minimum(shares, needed)[:, is_over].sum(axis=1)
            useful = np.flatnonzero(savings > 1e-9)  # the others are rounding errors
            if not len(useful):
                break
            ratios = np.array(losses)[useful] / savings[useful]
            coefficient = float(ratios.min())
            best = int(useful[ratios.argmin()])
            if best < len(widths):
                widths[best] = narrower[best]
            else:
                branch = best - len(widths)
                without = parts[branch]
        counts = enumerate(graph.widths - widths)
        channels = {index: weakest_first[index][:n].tolist() for index, n in counts if n}
        return Cut(channels, branch, coefficient)

    def close(self, cut: Cut) -> None:
        """Stop watching, and remove from the net whatever the cut's gates control."""
        for hook in self._hooks:
            hook.remove()
        self.graph.remove(cut.channels)
        if cut.branch is not None:
            self.branches[cut.branch].remove()

    def _watch_input(
        self, places: list[tuple[int, int]], layer: nn.Module, inputs: tuple[Tensor]
    ) -> Tensor:
        # A view gets only the gradient that comes back through this layer.
        x = inputs[0].view_as(inputs[0])
        values = x.detach()

        def note(gradient: Tensor) -> None:
            by_channel = _gate_gradient(values, gradient, channel_axis(layer))
            for index, offset in places:
                own = by_channel[:, offset : offset + self.graph.groups[index].width]
                self._gradients[index] = self._gradients.get(index, 0) + own

        if x.requires_grad:
            x.register_hook(note)
        return x

    def _watch_branch(
        self, index: int, module: nn.Module, inputs: tuple[Tensor], output: Tensor
    ) -> None:
        values = output.detach()
        if self.branches[index].is_residual:
            values = values - inputs[0].detach()

        def note(gradient: Tensor) -> None:
            # A sum over channels, as for a group, so that the two can be compared.
            axis = 1 if values.ndim == 4 else -1
            fisher = _square(_gate_gradient(values, gradient, axis)).sum()
            self.fisher[self._first_branch + index] += fisher

        if output.requires_grad:
            output.register_hook(note)


def _gate_gradient(values: Tensor, gradient: Tensor, axis: int) -> Tensor:
    """Return the gradient of a gate on each channel of `values`, as (examples, channels).

    The gate leaves a channel's mean alone, because the next BatchNorm or bias makes up for that.
    """
    values, gradient = (
        x.movedim(axis, -1).reshape(len(x), -1, x.shape[axis]) for x in (values, gradient)
    )
    return ((values - values.mean(dim=(0, 1))) * gradient).sum(dim=1).float()


def _square(gradient: Tensor) -> Tensor:
    """Sum the squares over the examples. In fp16 a step may overflow, and then counts as zero."""
    return torch.nan_to_num(gradient.square().sum(dim=0), nan=0, posinf=0)
