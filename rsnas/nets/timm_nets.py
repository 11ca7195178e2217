"""Nets from timm: as classifiers, as encoders, and inside a U-Net."""

import logging
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsnas.errors import RsnasError, first_line
from rsnas.nets.base import Net
from rsnas.nets.operations import conv_norm_relu, pixel_shuffle
from rsnas.nets.spec import ArchSpec, BuildOptions

_DECODER_WIDTHS = (128, 64, 32, 16)


def _create(name: str, **options: Any) -> Any:
    import timm  # slow to import

    logging.getLogger("timm").setLevel(logging.ERROR)  # it warns of the head that an encoder drops
    try:
        return timm.create_model(name, **options)
    except Exception as error:  # the hub's and the HTTP client's errors share no base class
        raise RsnasError(
            f"timm:{name}: cannot be built ({first_line(error)}); check the name, and that "
            "huggingface.co can be reached, or pass --no-pretrained"
        ) from error


class Encoder(nn.Module):
    """Feature maps at strides of 2 or 4, doubling from each to the next."""

    def __init__(self, name: str, bands: int, pretrained: bool) -> None:
        super().__init__()
        self.backbone = _create(name, features_only=True, in_chans=bands, pretrained=pretrained)
        self.channels: list[int] = self.backbone.feature_info.channels()
        self.strides: list[int] = self.backbone.feature_info.reduction()
        is_pyramid = self.strides == [self.strides[0] * 2**n for n in range(len(self.strides))]
        # Transformers that put channels last are also built for one size of image.
        is_convolutional = getattr(self.backbone, "output_fmt", "NCHW") == "NCHW"
        if not (is_pyramid and is_convolutional and 8 in self.strides[1:-1]):
            raise RsnasError(
                f"timm:{name}: gives no pyramid of feature maps for images of any size; choose a "
                "convolutional net, such as resnet18"
            )

    def forward(self, image: Tensor) -> list[Tensor]:
        return self.backbone(image)


class UNet(Net):
    def __init__(self, name: str, bands: int, outputs: int, pretrained: bool) -> None:
        super().__init__()
        self.encoder = Encoder(name, bands, pretrained)
        self._finest, self.size_multiple = self.encoder.strides[0], self.encoder.strides[-1]
        *skips, below = self.encoder.channels
        self.decoder = nn.ModuleList()
        for level, skip in enumerate(reversed(skips)):
            width = 2 * _DECODER_WIDTHS[min(level, len(_DECODER_WIDTHS) - 1)]
            self.decoder.append(conv_norm_relu(below + skip, width) + conv_norm_relu(width, width))
            below = width
        self.head = nn.Conv2d(below, self._finest**2 * outputs, 3, padding=1)

    def forward(self, image: Tensor) -> Tensor:
        *skips, x = self.encoder(image)
        for block in self.decoder:
            x = block(torch.cat([F.interpolate(x, scale_factor=2.0), skips.pop()], dim=1))
        return pixel_shuffle(self.head(x), self._finest)


class TimmClassifier(Net):
    def __init__(self, name: str, bands: int, outputs: int, size: int, pretrained: bool) -> None:
        super().__init__()
        options = {"in_chans": bands, "num_classes": 0}
        self.backbone = _create(name, pretrained=pretrained, **options, **_sized(name, size))
        self.head = nn.Linear(self.backbone.head_hidden_size, outputs)

    def forward(self, image: Tensor) -> Tensor:
        return self.head(self.backbone(image))


def _sized(name: str, size: int) -> dict[str, int]:
    """Only nets that are built for one size of image, as transformers are, accept the option."""
    with torch.device("meta"):
        is_fixed = _create(name).pretrained_cfg.get("fixed_input_size")
    return {"img_size": size} if is_fixed else {}


def build(spec: ArchSpec, options: BuildOptions) -> Net:
    bands, outputs, size, pretrained = options
    if size:
        return TimmClassifier(str(spec.backbone), bands, outputs, size, pretrained)
    return UNet(str(spec.backbone), bands, outputs, pretrained)
