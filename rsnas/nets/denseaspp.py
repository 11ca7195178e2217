"""DenseASPP, and Attention DenseASPP (Zhang, Zhang, Zhao, Zhang and Li) with its ablations.

DenseASPP puts densely connected blocks of dilated convolutions after a backbone. Attention
DenseASPP applies channel and spatial attention before the blocks, groups their convolutions, and
prunes each 1x1 convolution during training. The available text of the paper lacks the pruning
formula, so this follows the learned group convolution of CondenseNet, which fits its description.

All feature maps have the shape (N, C, H, W).
"""

import copy
from functools import reduce

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsnas.config.values import Attention
from rsnas.nets.base import Net
from rsnas.nets.operations import conv_bn
from rsnas.nets.spec import ArchSpec, BuildOptions, Head
from rsnas.nets.timm_nets import Encoder

_OUTPUT_STRIDE = 8
_BOTTLENECK_CHANNELS = 128  # d0, after a block's 1x1 convolution
_GROWTH_RATE = 64  # d1, the channels that each block adds
_GROUPS = 4  # G
_DROPOUT = 0.1
_CHANNEL_REDUCTION = 16  # of the hidden layer of channel attention
_SPATIAL_KERNEL = 7
_ONNX_MAX_CHUNK = 16  # channels
_CONDENSATION_FACTOR = 8  # K: each group ends with one in this many of the inputs
_PRUNING_END = 0.5  # the fraction of training after which the groups are final
_EPSILON = 1e-9  # so that rounding cannot delay a stage of pruning


def build(spec: ArchSpec, options: BuildOptions) -> Net:
    """Build a DenseASPP with the backbone and the head that `spec` names."""
    return DenseAspp(str(spec.backbone), spec.head or Head(), options)


class DenseAspp(Net):
    """A timm encoder whose feature maps are merged at stride 8, and a `DenseHead`."""

    # The widest dilations reach past a training crop, and channel attention pools all of it.
    is_windowed = True

    def __init__(self, backbone: str, design: Head, options: BuildOptions) -> None:
        super().__init__()
        self.encoder = Encoder(backbone, options.bands, pretrained=options.pretrained)
        self.size_multiple = self.encoder.strides[-1]
        self.pruning_end = _PRUNING_END if design.grouping == "pruned" else 0
        # Coarser maps are upsampled to stride 8. Dilating the backbone instead would multiply its
        # cost, and few of timm's nets allow it.
        first_level = self.encoder.strides.index(_OUTPUT_STRIDE)
        self.laterals = nn.ModuleList(
            nn.Conv2d(channels, design.inputs, 1, bias=False)
            for channels in self.encoder.channels[first_level:]
        )
        self.norm = nn.BatchNorm2d(design.inputs)
        self.head = DenseHead(design, options.outputs)

    def forward(self, image: Tensor) -> Tensor:
        """Map (N, bands, H, W) to logits (N, outputs, H, W)."""
        pyramid = self.encoder(image)[-len(self.laterals) :]
        *finer, x = (lateral(level) for lateral, level in zip(self.laterals, pyramid, strict=True))
        for features in reversed(finer):
            x = features + F.interpolate(x, scale_factor=2.0)
        logits = self.head(self.norm(x))
        return F.interpolate(logits, scale_factor=_OUTPUT_STRIDE, mode="bilinear")

    def set_progress(self, progress: float) -> None:
        """Prune the head as far as its schedule asks."""
        self.head.prune(progress)

    def for_inference(self) -> nn.Module:
        """Return a copy whose head is condensed."""
        net = copy.deepcopy(self)
        net.head = net.head.condensed()
        return net


class DenseHead(nn.Module):
    """Attention, densely connected dilated blocks, and a 1x1 classifier on all their outputs."""

    def __init__(self, design: Head, outputs: int) -> None:
        super().__init__()
        attention = "none" if design.attention_in_blocks else design.attention
        self.attend = AttentionBlock(design.inputs, attention)
        self.blocks = nn.ModuleList(
            DilatedBlock(design.inputs + index * _GROWTH_RATE, dilation, design)
            for index, dilation in enumerate(design.dilations)
        )
        self.dropout = nn.Dropout2d(_DROPOUT)
        self.classify = nn.Conv2d(design.inputs + len(self.blocks) * _GROWTH_RATE, outputs, 1)

    def forward(self, features: Tensor) -> Tensor:
        """Map features to logits at the same resolution."""
        x = self.attend(features)
        for block in self.blocks:
            x = torch.cat([x, block(x)], dim=1)
        return self.classify(self.dropout(x))

    def prune(self, progress: float) -> None:
        """Prune each learned group convolution, for the fraction of training that is done."""
        for layer in self.modules():
            if isinstance(layer, LearnedGroupConv):
                layer.prune(progress)

    def condensed(self) -> "DenseHead":
        """Return a copy for inference, with grouped convolutions in place of the masked ones."""
        head = copy.deepcopy(self)
        for block in head.blocks:
            block.condense()  # type: ignore[operator]
        return head.eval()


class DilatedBlock(nn.Sequential):
    """A 1x1 convolution to d0 channels, a permutation, and a dilated 3x3 convolution to d1.

    The layers run in the order in which they are assigned.
    """

    def __init__(self, inputs: int, dilation: int, design: Head) -> None:
        super().__init__()
        groups_1x1 = _GROUPS if design.grouping in ("all", "pruned") else 1
        groups_3x3 = _GROUPS if design.grouping != "none" else 1
        if design.attention_in_blocks:
            self.attend = AttentionBlock(inputs, design.attention)
        self.norm: nn.Module = nn.BatchNorm2d(inputs)
        self.relu = nn.ReLU(inplace=True)
        self.narrow: nn.Conv2d
        if design.grouping == "pruned":
            self.narrow = LearnedGroupConv(inputs, _BOTTLENECK_CHANNELS, groups_1x1)
        else:
            self.narrow = nn.Conv2d(inputs, _BOTTLENECK_CHANNELS, 1, groups=groups_1x1, bias=False)
        # BatchNorm comes before the permutation, where export can fold it into the convolution.
        self.narrow_norm = nn.Sequential(
            nn.BatchNorm2d(_BOTTLENECK_CHANNELS), nn.ReLU(inplace=True)
        )
        if groups_1x1 > 1 and design.permutation == "random":
            self.permute = GatherChannels(torch.randperm(_BOTTLENECK_CHANNELS))
        elif groups_1x1 > 1 and design.permutation == "shuffle":
            self.permute = GatherChannels(_shuffle_order(_BOTTLENECK_CHANNELS, _GROUPS))
        self.dilated = nn.Conv2d(
            _BOTTLENECK_CHANNELS,
            _GROWTH_RATE,
            3,
            padding=dilation,
            dilation=dilation,
            groups=groups_3x3,
            bias=False,
        )
        self.dropout = nn.Dropout2d(_DROPOUT)

    def condense(self) -> None:
        """Replace a masked 1x1 convolution with a grouped one, in place.

        The inputs that remain are gathered before BatchNorm, so that only those are normalised.
        """
        if not isinstance(self.narrow, LearnedGroupConv):
            return
        kept, self.narrow = self.narrow.condensed()
        state = self.norm.state_dict()
        norm = nn.BatchNorm2d(len(kept))
        norm.load_state_dict(
            {name: tensor[kept] if tensor.ndim else tensor for name, tensor in state.items()}
        )
        self.norm = nn.Sequential(GatherChannels(kept), norm)


class LearnedGroupConv(nn.Conv2d):
    """CondenseNet's learned group convolution: a 1x1 whose groups learn which inputs to keep.

    It trains as a full convolution under a mask, which saves no time. `condensed` does.

    Attributes:
        live: Bool (groups, inputs). Which inputs each group still reads.
    """

    live: Tensor

    def __init__(self, inputs: int, outputs: int, groups: int) -> None:
        super().__init__(inputs, outputs, 1, bias=False)
        self.register_buffer("live", torch.ones(groups, inputs, dtype=torch.bool))

    def forward(self, input: Tensor) -> Tensor:
        """Convolve with the masked weights."""
        outputs_per_group = self.out_channels // len(self.live)
        mask = self.live.repeat_interleave(outputs_per_group, dim=0)
        return F.conv2d(input, self.weight * mask[..., None, None])

    @torch.no_grad()
    def prune(self, progress: float) -> None:
        """Mask the inputs with the least L1 norm in each group, in K - 1 evenly spaced stages.

        Each stage removes one in K of the inputs for good. Stages that were missed are caught up.

        Args:
            progress: The fraction of training that is done.
        """
        stages = _CONDENSATION_FACTOR - 1
        stages_due = min(int(progress / _PRUNING_END * stages + _EPSILON), stages)
        kept = self.in_channels - stages_due * (self.in_channels // _CONDENSATION_FACTOR)
        if kept < self.live[0].sum():
            scores = self._weights_by_group().abs().sum(dim=1).masked_fill(~self.live, -1)
            self.live.zero_().scatter_(1, scores.topk(kept, dim=1).indices, value=True)

    @torch.no_grad()
    def condensed(self) -> tuple[Tensor, nn.Conv2d]:
        """Return the indices of the inputs to gather, and the grouped convolution that reads them.

        The indices run group after group. An input may appear in several groups, or in none.
        """
        groups = len(self.live)
        kept = self.live.nonzero()[:, 1].view(groups, -1)
        layer = nn.Conv2d(kept.numel(), self.out_channels, 1, groups=groups, bias=False)
        weights = self._weights_by_group().take_along_dim(kept[:, None], dim=2)
        layer.weight.copy_(weights.reshape(layer.weight.shape))
        return kept.flatten(), layer

    def _weights_by_group(self) -> Tensor:
        """Return the weights as (groups, outputs of a group, inputs)."""
        return self.weight.reshape(len(self.live), -1, self.in_channels)


class GatherChannels(nn.Module):
    """Selects channels by the fixed indices in `order`."""

    order: Tensor

    def __init__(self, order: Tensor) -> None:
        super().__init__()
        self.register_buffer("order", order)

    def forward(self, x: Tensor) -> Tensor:
        """Return `x[:, order]`."""
        if torch.onnx.is_in_onnx_export():
            return x.index_select(1, self.order)
        # Indexing the last axis keeps the channels-last memory format of training.
        return x.permute(0, 2, 3, 1)[..., self.order].permute(0, 3, 1, 2)


class AttentionBlock(nn.Module):
    """Multiplies its input by a channel and a spatial attention map, in the given order.

    Each map is computed from the result of the one before. With "parallel", both are computed from
    the input.
    """

    def __init__(self, channels: int, order: Attention) -> None:
        super().__init__()
        self._is_parallel = order == "parallel"
        kinds = ["channel", "spatial"] if self._is_parallel else order.split("-")
        self.maps = nn.ModuleList()
        for kind in kinds:
            if kind == "channel":
                self.maps.append(ChannelAttention(channels))
            elif kind == "spatial":
                self.maps.append(SpatialAttention())

    def forward(self, x: Tensor) -> Tensor:
        """Return the weighted features, in the shape of `x`."""
        attended = x
        for attention in self.maps:
            attended = attended * attention(x if self._is_parallel else attended)
        return attended


class ChannelAttention(nn.Sequential):
    """Squeeze-and-excitation weights (N, C, 1, 1): sigmoid(W2 ReLU(W1 z)), z the spatial mean."""

    def __init__(self, channels: int) -> None:
        hidden = max(channels // _CHANNEL_REDUCTION, 1)
        super().__init__(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(channels, hidden, 1, bias=False),
            nn.ReLU(),
            nn.Conv2d(hidden, channels, 1, bias=False),
            nn.Sigmoid(),
        )


class SpatialAttention(nn.Module):
    """CBAM's spatial attention, with only its branch for the maximum over channels."""

    def __init__(self) -> None:
        super().__init__()
        self.smooth = conv_bn(1, 1, size=_SPATIAL_KERNEL)

    def forward(self, x: Tensor) -> Tensor:
        """Return weights (N, 1, H, W) in [0, 1]."""
        if torch.onnx.is_in_onnx_export():
            # ONNX Runtime's maximum over many channels would take a third of the head's time.
            x = reduce(torch.maximum, x.split(_ONNX_MAX_CHUNK, dim=1))
        return self.smooth(x.amax(dim=1, keepdim=True)).sigmoid()


def _shuffle_order(channels: int, groups: int) -> Tensor:
    """Return ShuffleNet's order: the first channel of each group, then the second, and so on."""
    return torch.arange(channels).view(groups, -1).T.flatten()
