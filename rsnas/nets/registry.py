"""Architectures that have a name. Needs no torch."""

import re
from pathlib import Path

from rsnas.config.commands import DENSEASPP_OPTIONS, TrainConfig
from rsnas.errors import RsnasError, UsageError
from rsnas.nets.genotype import Genotype, Stage
from rsnas.nets.spec import (
    TIMM_NAME,
    Architecture,
    ArchSpec,
    Head,
)

# From examples/find_default_net.sh: "supernet, at 8 operations, plain convolutions, chained".
RBPC = Genotype(
    origin="rbpc",
    stem_blocks=1,
    stages=(Stage(width=32, cells=1), Stage(width=48, cells=1)),
    normal=(
        "2 = atrous_conv_3x3(1)",
        "3 = conv_3x3(2)",
        "4 = atrous_conv_3x3(3)",
        "5 = atrous_conv_3x3(4)",
    ),
    reduction=(
        "2 = conv_3x3(1)",
        "3 = conv_3x3(2)",
        "4 = conv_3x3(3)",
        "5 = atrous_conv_3x3(4)",
    ),
)
STARTER = Genotype(
    origin="starter",
    stages=(Stage(width=16, cells=2), Stage(width=32, cells=2)),
    normal=(
        "2 = conv_3x3(0) + conv_3x3(1)",
        "3 = skip_connect(1) + conv_3x3(2)",
        "4 = skip_connect(2) + conv_3x3(3)",
        "5 = skip_connect(3) + conv_3x3(4)",
    ),
    reduction=(
        "2 = conv_3x3(0) + conv_3x3(1)",
        "3 = conv_3x3(1) + conv_3x3(2)",
        "4 = skip_connect(2) + conv_3x3(3)",
        "5 = skip_connect(3) + conv_3x3(4)",
    ),
)
# As published for WHU Building. Every net of the paper's space has this layout.
NAS_HRIS = Genotype(
    space="paper",
    origin="nas-hris",
    stem=(36,),
    stages=(Stage(width=12, cells=2), Stage(width=24, cells=3), Stage(width=48, cells=3)),
    normal=(
        "2 = sep_conv_3x3(1) + avg_pool_3x3(0)",
        "3 = sep_conv_3x3(0) + dil_conv_3x3(2)",
        "4 = dil_conv_3x3(0) + dil_conv_3x3(1)",
        "5 = sep_conv_3x3(4) + sep_conv_3x3(2)",
    ),
    reduction=(
        "2 = sep_conv_3x3(1) + dil_conv_3x3(0)",
        "3 = dil_conv_5x5(2) + dil_conv_3x3(1)",
        "4 = dil_conv_3x3(0) + sep_conv_3x3(3)",
        "5 = dil_conv_3x3(3) + sep_conv_5x5(2)",
    ),
)
DEFAULT_BACKBONE = "mobilenetv3_small_100"
_ORIGINAL_HEAD = Head(attention="none", grouping="none", dilations=(3, 6, 12, 18, 24))
NAMED: dict[str, Architecture] = {
    architecture.origin: architecture
    for architecture in (
        RBPC,
        STARTER,
        NAS_HRIS,
        ArchSpec(
            family="denseaspp", origin="attention-denseaspp", backbone=DEFAULT_BACKBONE, head=Head()
        ),
        ArchSpec(
            family="denseaspp", origin="denseaspp", backbone=DEFAULT_BACKBONE, head=_ORIGINAL_HEAD
        ),
        ArchSpec(family="dense-mobilenet", origin="dense-mobilenet"),
    )
}
TIMM_PREFIX = "timm:"
DEFAULT_SEGMENTER, DEFAULT_CLASSIFIER = "rbpc", "timm:mobilenetv2_100"
BEST_NAME = "best.json"  # the winner, in a search folder


def with_ablations(architecture: Architecture, config: TrainConfig) -> Architecture:
    """Return a DenseASPP with the changes that the options ask for."""
    if not (isinstance(architecture, ArchSpec) and architecture.head):
        config.refuse(
            DENSEASPP_OPTIONS, f"to {architecture.origin or 'this net'}, only to a DenseASPP"
        )
        return architecture
    changes = config.model_dump(include=set(DENSEASPP_OPTIONS), exclude_defaults=True)
    backbone = _timm_name(changes.pop("backbone", architecture.backbone))
    head = architecture.head.model_copy(update=changes)
    return architecture.model_copy(update={"backbone": backbone, "head": head})


def is_named(name: str | Path) -> bool:
    return str(name) in NAMED or str(name).startswith(TIMM_PREFIX)


def find_architecture(name: str | Path) -> Architecture:
    """An architecture by its name, or from a genotype file or the search folder that holds one."""
    if isinstance(name, str) and is_named(name):
        return NAMED.get(name) or ArchSpec(family="timm", origin=name, backbone=_timm_name(name))
    path = Path(name)
    if not path.exists():
        raise RsnasError(
            f"{name}: no such architecture or file; give {', '.join(NAMED)}, timm:NAME or a "
            "genotype file"
        )
    return Genotype.load(path / BEST_NAME if path.is_dir() else path)


def _timm_name(name: str) -> str:
    if not re.fullmatch(TIMM_NAME, bare := name.removeprefix(TIMM_PREFIX)):
        raise UsageError(f"{name}: give the plain name of a timm net, as in timm:resnet18")
    return bare
