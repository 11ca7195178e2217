"""A 1x1 convolution whose groups learn which inputs to keep, as in CondenseNet."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Each group ends with one in this many inputs.
FACTOR = 8
DONE_AT = 0.5  # of the training


class LearnedGroups(nn.Conv2d):
    """Trains as a full convolution under a mask, which saves no time. `condensed` does."""

    live: Tensor

    def __init__(self, inputs: int, outputs: int, groups: int) -> None:
        super().__init__(inputs, outputs, 1, bias=False)
        self.register_buffer("live", torch.ones(groups, inputs, dtype=torch.bool))

    def forward(self, input: Tensor) -> Tensor:
        mask = self.live.repeat_interleave(self.out_channels // len(self.live), dim=0)
        return F.conv2d(input, self.weight * mask[..., None, None])

    @torch.no_grad()
    def prune(self, spent: float) -> None:
        """In even stages each group loses the inputs of least weight. Missed stages catch up."""
        stages = min(int(spent / DONE_AT * (FACTOR - 1) + 1e-9), FACTOR - 1)
        kept = self.in_channels - stages * (self.in_channels // FACTOR)
        if kept < self.live[0].sum():
            scores = self._by_group().abs().sum(dim=1).masked_fill(~self.live, -1)
            self.live.zero_().scatter_(1, scores.topk(kept, dim=1).indices, True)

    @torch.no_grad()
    def condensed(self) -> tuple[Tensor, nn.Conv2d]:
        """The inputs to gather, group after group, and the grouped convolution that reads them."""
        groups = len(self.live)
        kept = self.live.nonzero()[:, 1].view(groups, -1)
        layer = nn.Conv2d(kept.numel(), self.out_channels, 1, groups=groups, bias=False)
        weights = self._by_group().take_along_dim(kept[:, None], dim=2)
        layer.weight.copy_(weights.reshape(layer.weight.shape))
        return kept.flatten(), layer

    def _by_group(self) -> Tensor:
        return self.weight.reshape(len(self.live), -1, self.in_channels)
