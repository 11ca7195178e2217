"""Nets with a backbone from timm: a classifier, a U-Net, an FPN, and their shared encoder."""

import logging
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsnas.errors import RsnasError, first_line
from rsnas.nets.base import Net
from rsnas.nets.operations import conv_bn, conv_bn_relu, pixel_shuffle
from rsnas.nets.spec import ArchSpec, BuildOptions

# The widths of the U-Net's decoder, from the coarsest level. Any further levels repeat the last.
_DECODER_WIDTHS = (256, 128, 64, 32)
# An encoder has a feature map at this stride, with a finer and a coarser one beside it.
_REQUIRED_STRIDE = 8
# A stage at stride 32 would double a ConvNeXt's parameters, for context that buildings do not need.
_FPN_STRIDES = (4, 8, 16)
_FPN_WIDTH = 64


def build(spec: ArchSpec, options: BuildOptions) -> Net:
    """Build a classifier if `options` has an input size, or else a U-Net."""
    net_class = TimmClassifier if options.input_size else UNet
    return net_class(str(spec.backbone), options)


class TimmClassifier(Net):
    """A timm net with a new linear head."""

    def __init__(self, name: str, options: BuildOptions) -> None:
        super().__init__()
        # Only nets that are built for one size of image, as transformers are, accept img_size.
        size_option = {"img_size": options.input_size} if _has_fixed_input_size(name) else {}
        self.backbone = _create_model(
            name,
            pretrained=options.pretrained,
            in_chans=options.bands,
            num_classes=0,
            **size_option,
        )
        self.head = nn.Linear(self.backbone.head_hidden_size, options.outputs)

    def forward(self, image: Tensor) -> Tensor:
        """Map (N, bands, H, W) to logits (N, outputs)."""
        return self.head(self.backbone(image))


class UNet(Net):
    """A U-Net with a timm encoder. A pixel shuffle restores the resolution of the input."""

    def __init__(self, name: str, options: BuildOptions) -> None:
        super().__init__()
        self.encoder = Encoder(name, options.bands, pretrained=options.pretrained)
        self.size_multiple = self.encoder.strides[-1]
        self._finest_stride = self.encoder.strides[0]
        *skip_channels, channels = self.encoder.channels
        self.decoder = nn.ModuleList()
        for level, skip in enumerate(reversed(skip_channels)):
            width = _DECODER_WIDTHS[min(level, len(_DECODER_WIDTHS) - 1)]
            self.decoder.append(conv_bn_relu(channels + skip, width) + conv_bn_relu(width, width))
            channels = width
        self.head = nn.Conv2d(channels, self._finest_stride**2 * options.outputs, 3, padding=1)

    def forward(self, image: Tensor) -> Tensor:
        """Map (N, bands, H, W) to logits (N, outputs, H, W)."""
        *skips, x = self.encoder(image)
        for block in self.decoder:
            x = block(torch.cat([F.interpolate(x, scale_factor=2.0), skips.pop()], dim=1))
        return pixel_shuffle(self.head(x), self._finest_stride)


class FeaturePyramidNet(Net):
    """A timm encoder that ends at stride 16, with a light FPN decoder and a pixel shuffle."""

    size_multiple = _FPN_STRIDES[-1]

    def __init__(self, spec: ArchSpec, options: BuildOptions) -> None:
        super().__init__()
        self.encoder = Encoder(
            str(spec.backbone), options.bands, pretrained=options.pretrained, strides=_FPN_STRIDES
        )
        self.laterals = nn.ModuleList(
            conv_bn(channels, _FPN_WIDTH, size=1) for channels in self.encoder.channels
        )
        self.decoder = nn.ModuleList(conv_bn_relu(_FPN_WIDTH, _FPN_WIDTH) for _ in _FPN_STRIDES)
        self.head = nn.Conv2d(_FPN_WIDTH, _FPN_STRIDES[0] ** 2 * options.outputs, 3, padding=1)

    def forward(self, image: Tensor) -> Tensor:
        """Map (N, bands, H, W) to logits (N, outputs, H, W)."""
        features = self.encoder(image)
        skips = [lateral(x) for lateral, x in zip(self.laterals, features, strict=True)]
        coarsest, *finer = self.decoder
        x = coarsest(skips.pop())
        for block in finer:
            x = block(skips.pop() + F.interpolate(x, scale_factor=2.0))
        return pixel_shuffle(self.head(x), _FPN_STRIDES[0])


class Encoder(nn.Module):
    """A timm net that returns a feature pyramid: all of its levels, or those at `strides`.

    Attributes:
        channels: The channels of each feature map, from the finest.
        strides: The stride of each. The first is 2 or 4, and each doubles the one before.
    """

    def __init__(
        self, name: str, bands: int, *, pretrained: bool, strides: tuple[int, ...] | None = None
    ) -> None:
        super().__init__()
        levels = {"out_indices": _levels_at(name, strides)} if strides else {}
        self.backbone = _create_model(
            name, features_only=True, in_chans=bands, pretrained=pretrained, **levels
        )
        self.channels: list[int] = self.backbone.feature_info.channels()
        self.strides: list[int] = self.backbone.feature_info.reduction()
        doubling = [self.strides[0] * 2**level for level in range(len(self.strides))]
        is_pyramid = self.strides == doubling and _REQUIRED_STRIDE in self.strides[1:-1]
        # Transformers that put channels last are also built for one size of image.
        is_convolutional = getattr(self.backbone, "output_fmt", "NCHW") == "NCHW"
        if not (is_pyramid and is_convolutional):
            raise RsnasError(
                f"timm:{name}: gives no pyramid of feature maps for images of any size; choose a "
                "convolutional net, such as resnet18"
            )

    def forward(self, image: Tensor) -> list[Tensor]:
        """Map (N, bands, H, W) to a feature map (N, C, H / stride, W / stride) for each stride."""
        return self.backbone(image)


def _create_model(name: str, **options: Any) -> Any:
    import timm  # slow to import

    # timm would warn about the weights of the head, which an encoder drops.
    logging.getLogger("timm").setLevel(logging.ERROR)
    try:
        return timm.create_model(name, **options)
    except Exception as error:  # the hub's and the HTTP client's errors share no base class
        raise RsnasError(
            f"timm:{name}: cannot be built ({first_line(error)}); check the name, and that "
            "huggingface.co can be reached, or pass --no-pretrained"
        ) from error


def _levels_at(name: str, strides: tuple[int, ...]) -> list[int]:
    with torch.device("meta"):
        available = _create_model(name, features_only=True).feature_info.reduction()
    if not set(strides) <= set(available):
        raise RsnasError(
            f"timm:{name}: has no feature maps at the strides {strides}; choose a convolutional "
            "net, such as resnet18"
        )
    return [available.index(stride) for stride in strides]


def _has_fixed_input_size(name: str) -> bool:
    with torch.device("meta"):
        return bool(_create_model(name).pretrained_cfg.get("fixed_input_size"))
