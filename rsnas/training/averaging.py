"""A running average of a net's weights, which generalises better than any single step's."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

_EVERY = 8
# The average reaches back over about this share of the steps so far, so it suits any budget.
_SHARE = 0.1


class WeightAverage:
    def __init__(self, net: nn.Module) -> None:
        self._source, self._net = net, copy.deepcopy(net)

    @torch.no_grad()
    def update(self, step: int) -> None:
        if step % _EVERY and step > _EVERY / _SHARE:
            return
        weight = min(_EVERY / (_SHARE * step), 1)
        for mean, now in zip(self._net.parameters(), self._source.parameters(), strict=True):
            mean.lerp_(now, weight)

    def net(self, images: Iterable[Tensor]) -> nn.Module:
        """The averaged net. Its batch statistics are measured afresh: those of the steps misfit."""
        update_bn(images, self._net)
        return self._net
