"""A running average of a net's weights, which generalises better than any single step's."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.swa_utils import update_bn

from rsnas.nets.base import Net

_EVERY = 8
# The average reaches back over about this share of the steps so far, so it suits any budget.
_SHARE = 0.1


class WeightAverage:
    def __init__(self, net: Net) -> None:
        self._source, self.net = net, copy.deepcopy(net)

    @torch.no_grad()
    def update(self, step: int) -> None:
        if step % _EVERY and step > _EVERY / _SHARE:
            return
        weight = min(_EVERY / (_SHARE * step), 1)
        for mean, now in zip(self.net.parameters(), self._source.parameters(), strict=True):
            mean.lerp_(now, weight)

    def ready(self, images: Iterable[Tensor]) -> Net:
        """The averaged net. Its batch statistics are measured afresh: those of the steps misfit."""
        for own, source in zip(self.net.buffers(), self._source.buffers(), strict=True):
            own.copy_(source)  # pruning masks are among them
        update_bn(images, self.net)
        return self.net
