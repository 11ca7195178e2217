"""The channel and spatial attention of Attention DenseASPP.

A 1x1 convolution whose groups learn which inputs to keep, as in CondenseNet.

DenseASPP, and Attention DenseASPP (Zhang, Zhang, Zhao, Zhang and Li) with its ablations.
"""

import copy
from functools import reduce

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsnas.config.values import Attention
from rsnas.nets.base import Net
from rsnas.nets.operations import conv_norm, shuffled_order
from rsnas.nets.spec import ArchSpec, BuildOptions, Head
from rsnas.nets.timm_nets import Encoder

_CHANNEL_REDUCTION = 16


class ChannelWeights(nn.Sequential):
    def __init__(self, channels: int) -> None:
        hidden = max(channels // _CHANNEL_REDUCTION, 1)
        super().__init__(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(channels, hidden, 1, bias=False),
            nn.ReLU(),
            nn.Conv2d(hidden, channels, 1, bias=False),
            nn.Sigmoid(),
        )


class SpatialWeights(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.smooth = conv_norm(1, 1, size=7)

    def forward(self, x: Tensor) -> Tensor:
        if torch.onnx.is_in_onnx_export():
            # ONNX Runtime's maximum over many channels would take a third of the head's time.
            x = reduce(torch.maximum, x.split(16, dim=1))
        return self.smooth(x.amax(dim=1, keepdim=True)).sigmoid()


class Attend(nn.Module):
    """Multiplies its input by each map in turn. In parallel, both are made from the input."""

    def __init__(self, channels: int, order: Attention) -> None:
        super().__init__()
        self._is_parallel = order == "parallel"
        names = {"parallel": "channel-spatial", "none": ""}.get(order, order)
        self.maps = nn.ModuleList(
            ChannelWeights(channels) if name == "channel" else SpatialWeights()
            for name in filter(None, names.split("-"))
        )

    def forward(self, x: Tensor) -> Tensor:
        attended = x
        for weights in self.maps:
            attended = attended * weights(x if self._is_parallel else attended)
        return attended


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


_STRIDE, _GROUPS = 8, 4
_NARROWED, _GROWTH = 128, 64
_DROPOUT = 0.1


class Gather(nn.Module):
    order: Tensor

    def __init__(self, order: Tensor) -> None:
        super().__init__()
        self.register_buffer("order", order)

    def forward(self, x: Tensor) -> Tensor:
        if torch.onnx.is_in_onnx_export():
            return x.index_select(1, self.order)
        # Along the last axis, so that training keeps its channels-last layout.
        return x.permute(0, 2, 3, 1)[..., self.order].permute(0, 3, 1, 2)


class Block(nn.Sequential):
    def __init__(self, inputs: int, dilation: int, design: Head) -> None:
        super().__init__()
        if design.attention_in_blocks:
            self.attend = Attend(inputs, design.attention)
        self.norm: nn.Module = nn.BatchNorm2d(inputs)
        self.relu = nn.ReLU(inplace=True)
        self.narrow: nn.Conv2d = (
            LearnedGroups(inputs, _NARROWED, _GROUPS)
            if design.grouping == "pruned"
            else nn.Conv2d(inputs, _NARROWED, 1, groups=_groups(design, "all"), bias=False)
        )
        # Before the permutation, where export folds it into the convolution.
        self.narrow_norm = nn.Sequential(nn.BatchNorm2d(_NARROWED), nn.ReLU(inplace=True))
        if design.grouping in ("all", "pruned") and design.permutation != "none":
            is_random = design.permutation == "random"
            self.permute = Gather(
                torch.randperm(_NARROWED) if is_random else shuffled_order(_NARROWED, _GROUPS)
            )
        groups = _groups(design, "3x3", "all", "pruned")
        self.dilated = nn.Conv2d(_NARROWED, _GROWTH, 3, 1, dilation, dilation, groups, bias=False)
        self.dropout = nn.Dropout2d(_DROPOUT)

    def condense(self) -> None:
        """Gather the surviving inputs first, so that only those are normalised."""
        if not isinstance(self.narrow, LearnedGroups):
            return
        kept, self.narrow = self.narrow.condensed()
        norm = nn.BatchNorm2d(len(kept))
        norm.load_state_dict(
            {name: t[kept] if t.ndim else t for name, t in self.norm.state_dict().items()}
        )
        self.norm = nn.Sequential(Gather(kept), norm)


def _groups(design: Head, *grouped: str) -> int:
    return _GROUPS if design.grouping in grouped else 1


class DenseHead(nn.Module):
    """Features to logits at the same resolution."""

    def __init__(self, design: Head, outputs: int) -> None:
        super().__init__()
        self.attend = Attend(
            design.inputs, "none" if design.attention_in_blocks else design.attention
        )
        self.blocks = nn.ModuleList(
            Block(design.inputs + index * _GROWTH, dilation, design)
            for index, dilation in enumerate(design.dilations)
        )
        self.dropout = nn.Dropout2d(_DROPOUT)
        self.classify = nn.Conv2d(design.inputs + len(self.blocks) * _GROWTH, outputs, 1)

    def forward(self, features: Tensor) -> Tensor:
        x = self.attend(features)
        for block in self.blocks:
            x = torch.cat([x, block(x)], dim=1)
        return self.classify(self.dropout(x))

    def prune(self, spent: float) -> None:
        for layer in self.modules():
            if isinstance(layer, LearnedGroups):
                layer.prune(spent)

    def condensed(self) -> nn.Module:
        head = copy.deepcopy(self)
        for block in head.blocks:
            block.condense()  # type: ignore[operator]
        return head.eval()


class DenseAspp(Net):
    # The widest dilations reach past a training crop, and attention pools all of it.
    is_windowed = True

    def __init__(
        self, backbone: str, design: Head, bands: int, outputs: int, pretrained: bool
    ) -> None:
        super().__init__()
        self.encoder = Encoder(backbone, bands, pretrained)
        self.size_multiple = self.encoder.strides[-1]
        self.pruning_end = DONE_AT if design.grouping == "pruned" else 0
        # Coarser maps are enlarged to stride 8. Dilating the backbone instead would multiply its
        # cost, and few of timm's nets allow it.
        self.laterals = nn.ModuleList(
            nn.Conv2d(channels, design.inputs, 1, bias=False)
            for channels in self.encoder.channels[self.encoder.strides.index(_STRIDE) :]
        )
        self.norm = nn.BatchNorm2d(design.inputs)
        self.head: nn.Module = DenseHead(design, outputs)

    def forward(self, image: Tensor) -> Tensor:
        maps = self.encoder(image)[-len(self.laterals) :]
        *finer, x = (lateral(x) for lateral, x in zip(self.laterals, maps, strict=True))
        for features in reversed(finer):
            x = features + F.interpolate(x, scale_factor=2.0)
        return F.interpolate(self.head(self.norm(x)), scale_factor=_STRIDE, mode="bilinear")

    def set_progress(self, spent: float) -> None:
        self.head.prune(spent)  # type: ignore[operator]

    def for_inference(self) -> nn.Module:
        net = copy.deepcopy(self)
        net.head = net.head.condensed()  # type: ignore[operator]
        return net


def build(spec: ArchSpec, options: BuildOptions) -> Net:
    bands, outputs, _, pretrained = options
    return DenseAspp(str(spec.backbone), spec.head or Head(), bands, outputs, pretrained)
