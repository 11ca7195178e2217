"""The size and the latency that a net would have after pruning, predicted without exporting it."""

import copy
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import nnls

from rsnas.card import ModelCard, Precision
from rsnas.errors import UsageError, first_line
from rsnas.nets.base import Net, probe_image
from rsnas.nets.spec import Architecture
from rsnas.search.branches import find_branches
from rsnas.search.candidates import Candidate, measure
from rsnas.search.channels import CHANNEL_STEP, ChannelGraph


@dataclass
class ResourceModel:
    """Times nets, and predicts the latency of others from their MACs and activations.

    The prediction is a non-negative least-squares fit to the nets that were timed on this machine.
    It is scaled to agree with the latest of them, which is the nearest to the net being pruned.

    Attributes:
        card: The card of the data.
        precision: The precision in which nets are timed.
        timings: The MACs, the activations and the latency of each net that was timed.
    """

    card: ModelCard
    precision: Precision
    timings: list[list[float]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._fit()

    def __call__(self, costs: NDArray[Any]) -> NDArray[Any]:
        """Map what `ChannelGraph.costs` returns to parameters and latency, of shape (..., 2)."""
        latency = costs[..., 1:] @ self._weights[:-1] + self._weights[-1]
        return np.stack([costs[..., 0], latency], axis=-1)

    def measure(self, net: Net, architecture: Architecture) -> Candidate:
        """Time a net that is on the CPU, and learn from it."""
        candidate = measure(net, architecture, self.card, self.precision)
        graph = _graph(net, self.card)
        _, macs, activations = graph.costs(graph.widths).tolist()
        self.timings.append([macs, activations, candidate.latency])
        self._fit()
        return candidate

    def survey(self, net: Net, architecture: Architecture) -> None:
        """Time a net with its early, its late and all of its layers at their narrowest."""
        for start, stop in ((0, 0.5), (0.5, 1), (0, 1)):
            self.measure(_narrowest(net, self.card, start=start, stop=stop), architecture)

    def _fit(self) -> None:
        self._weights = np.array([0, 0, 1.0])
        if self.timings:
            *features, latencies = np.array(self.timings).T
            # Dividing by the latencies makes the errors relative ones.
            terms = np.stack([*features, np.ones_like(latencies)], axis=1) / latencies[:, None]
            scales = terms.max(axis=0)
            weights = nnls(terms / scales, np.ones_like(latencies))[0] / scales
            self._weights = weights / (terms[-1] @ weights)


def require_prunable(net: Net, architecture: Architecture, card: ModelCard) -> None:
    """Refuse a net that no longer runs once it is narrowed.

    torch-pruning misses the channels of custom layers, such as an NFNet's gains or a blur filter.
    """
    narrowest = _narrowest(net, card).eval()
    try:
        with torch.no_grad():
            narrowest(probe_image(narrowest, len(card.mean), card.input_size))
    except RuntimeError as error:
        raise UsageError(
            f"{architecture.origin}: has layers that search cannot narrow ({first_line(error)}); "
            "choose another parent with --init"
        ) from error


def smallest_net(net: Net, card: ModelCard) -> Net:
    """Return a copy of a net with all removed that pruning could remove."""
    net = copy.deepcopy(net).cpu()
    image = probe_image(net, len(card.mean), card.input_size)
    while branches := find_branches(net, image):
        branches[-1].remove()
    return _narrowest(net, card)


def _narrowest(net: Net, card: ModelCard, *, start: float = 0, stop: float = 1) -> Net:
    """Return a copy in which the groups between two fractions of the depth are cut to the least."""
    net = copy.deepcopy(net).cpu()
    graph = _graph(net, card)
    count = len(graph.groups)
    indices = range(math.floor(start * count), math.floor(stop * count))
    graph.remove({index: range(CHANNEL_STEP, graph.widths[index]) for index in indices})
    return net


def _graph(net: Net, card: ModelCard) -> ChannelGraph:
    return ChannelGraph(net, probe_image(net, len(card.mean), card.input_size))
