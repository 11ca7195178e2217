"""An architecture to its net.

What a net costs, counted from the net itself.
"""

from rsnas.card import ModelCard
from rsnas.errors import UsageError
from rsnas.nets.base import _SIDE, Net, count_macs, count_parameters
from rsnas.nets.cell_nets import CellNet, FastNet, MakeCell, PaperNet
from rsnas.nets.dense_mobilenet import DenseMobileNet
from rsnas.nets.denseaspp import DenseAspp
from rsnas.nets.genotype import Genotype
from rsnas.nets.spec import Architecture, ArchSpec, Head
from rsnas.nets.timm_nets import TimmClassifier, UNet

_CLASSIFIED_SIDE = 224


def check_suits(architecture: Architecture, classifies: bool) -> None:
    family = "cells" if isinstance(architecture, Genotype) else architecture.family
    if classifies and family not in ("timm", "dense-mobilenet"):
        raise UsageError(
            "this architecture segments, but the dataset has a folder per class; use "
            "dense-mobilenet or timm:NAME, or give a folder with images/ and labels/"
        )
    if family == "dense-mobilenet" and not classifies:
        raise UsageError("dense-mobilenet classifies whole images; give it a folder per class")


def build_cell_net(
    genotype: Genotype, bands: int, outputs: int, make_cell: MakeCell | None = None
) -> CellNet:
    return {"fast": FastNet, "paper": PaperNet}[genotype.space](genotype, bands, outputs, make_cell)


def build_net(
    architecture: Architecture,
    bands: int,
    outputs: int,
    input_size: int | None = None,
    pretrained: bool = False,
) -> Net:
    """A classifier has an `input_size`."""
    check_suits(architecture, classifies=input_size is not None)
    if isinstance(architecture, Genotype):
        return build_cell_net(architecture, bands, outputs)
    if architecture.family == "dense-mobilenet":
        return DenseMobileNet(bands, outputs)
    backbone = str(architecture.backbone)
    if architecture.family == "denseaspp":
        return DenseAspp(backbone, architecture.head or Head(), bands, outputs, pretrained)
    if input_size:
        return TimmClassifier(backbone, bands, outputs, input_size, pretrained)
    return UNet(backbone, bands, outputs, pretrained)


def build_for(architecture: Architecture, card: ModelCard) -> Net:
    return build_net(architecture, len(card.imagery.bands), len(card.outputs), card.input_size)


def describe_costs(architecture: Architecture, bands: int, outputs: int) -> dict[str, int]:
    """After any pruning. A net from timm counts as a classifier, of images 224 pixels a side."""
    classifies = isinstance(architecture, ArchSpec) and architecture.family != "denseaspp"
    net = build_net(architecture, bands, outputs, _CLASSIFIED_SIDE if classifies else None)
    net.set_progress(1)
    final = net.for_inference()
    macs = round(count_macs(final, bands, _CLASSIFIED_SIDE if classifies else _SIDE))
    return {"parameters": count_parameters(final), "macs_per_pixel": macs}
