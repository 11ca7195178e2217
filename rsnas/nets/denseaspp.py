"""DenseASPP, and Attention DenseASPP (Zhang, Zhang, Zhao, Zhang and Li) with its ablations."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsnas.nets import condensing
from rsnas.nets.attention import Attend
from rsnas.nets.backbones import Encoder
from rsnas.nets.base import Net
from rsnas.nets.blueprint import Head
from rsnas.nets.condensing import LearnedGroups
from rsnas.nets.operations import shuffled_order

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
        self.settles_at = condensing.DONE_AT if design.grouping == "pruned" else 0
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

    def advance(self, spent: float) -> None:
        self.head.prune(spent)  # type: ignore[operator]

    def for_inference(self) -> nn.Module:
        net = copy.deepcopy(self)
        net.head = net.head.condensed()  # type: ignore[operator]
        return net
