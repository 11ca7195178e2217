"""The registry of net families and named architectures.

A new net is a module with a builder function, and one `register` call here. Builders are imported
only when they are called, so the command line can read this module without importing torch.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

from rsnas.card import ModelCard
from rsnas.config.commands.train import DENSEASPP_OPTIONS, TrainConfig
from rsnas.errors import RsnasError, UsageError
from rsnas.nets.genotype import Genotype, Stage
from rsnas.nets.spec import TIMM_NAME, Architecture, ArchSpec, BuildOptions, Head, TaskName
from rsnas.utils.paths import require_file

if TYPE_CHECKING:
    from rsnas.nets.base import Net

TIMM_PREFIX = "timm:"
DEFAULT_SEGMENTER = "rbpc"
DEFAULT_CLASSIFIER = "timm:mobilenetv2_100"
DEFAULT_BACKBONE = "mobilenetv3_small_100"
BEST_GENOTYPE_NAME = "best.json"  # the winning genotype, in a search folder
_HEADER_BYTES = 100  # a document names its format within these

# From an hour's search of a supernet, from scratch, on buildings.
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
# The net of the bundled `buildings`. It is laid out by measured int8 latency: plain convolutions
# of 48 channels or more run five times faster in int8 than in fp32, and narrow ones gain less.
_CHAIN = ("2 = conv_3x3(1)", "3 = conv_3x3(2)", "4 = conv_3x3(3)", "5 = conv_3x3(4)")
WIDE = Genotype(
    origin="wide",
    stem=(32,),
    stages=(Stage(width=48, cells=1), Stage(width=80, cells=1), Stage(width=128, cells=1)),
    normal=_CHAIN,
    reduction=_CHAIN,
)
# As published for WHU Building. Every net of the paper space has this stem and these stages.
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


class TrainingDefaults(NamedTuple):
    """The settings of the `quick` recipe that depend on the net.

    Attributes:
        crop_size: The side of a training crop in pixels. For a classifier, the largest side to
            which images are resized, unless it starts from pretrained weights.
        batch_size: Crops or images in a batch.
        learning_rate: The peak learning rate.
    """

    crop_size: int
    batch_size: int
    learning_rate: float


@dataclass(frozen=True, kw_only=True)
class Family:
    """The nets that one function builds.

    Attributes:
        name: The `family` of its architectures. Checkpoints store it.
        builder: "module:function". The function takes the architecture and `BuildOptions`, and
            returns a `Net`.
        tasks: The tasks that its nets can do, each with its training defaults.
        named: The architectures that `--arch` accepts, by name. Each is a genotype, or else the
            optional fields of an `ArchSpec`.
    """

    name: str
    builder: str
    tasks: Mapping[TaskName, TrainingDefaults]
    named: Mapping[str, Genotype | Mapping[str, Any]] = field(default_factory=dict)


FAMILIES: dict[str, Family] = {}
NAMED: dict[str, Architecture] = {}


def register(family: Family) -> None:
    """Add a family to `FAMILIES`, and its architectures to `NAMED`."""
    FAMILIES[family.name] = family
    for name, definition in family.named.items():
        if isinstance(definition, Genotype):
            NAMED[name] = definition
        else:
            NAMED[name] = ArchSpec(family=family.name, origin=name, **definition)


_CLASSIFIER_DEFAULTS = TrainingDefaults(crop_size=128, batch_size=32, learning_rate=0.005)

register(
    Family(
        name="fast",
        builder="rsnas.nets.cell_nets:build",
        tasks={"segmentation": TrainingDefaults(crop_size=128, batch_size=16, learning_rate=0.008)},
        named={"rbpc": RBPC, "starter": STARTER, "wide": WIDE},
    )
)
register(
    Family(
        name="paper",
        builder="rsnas.nets.cell_nets:build",
        # Cells at full resolution cost so much that smaller crops, and so more steps, learn more.
        tasks={"segmentation": TrainingDefaults(crop_size=64, batch_size=8, learning_rate=0.008)},
        named={"nas-hris": NAS_HRIS},
    )
)
register(
    Family(
        name="denseaspp",
        builder="rsnas.nets.denseaspp:build",
        # The widest dilation spans 192 pixels.
        tasks={"segmentation": TrainingDefaults(crop_size=224, batch_size=8, learning_rate=0.004)},
        named={
            "attention-denseaspp": {"backbone": DEFAULT_BACKBONE, "head": Head()},
            "denseaspp": {
                "backbone": DEFAULT_BACKBONE,
                "head": Head(attention="none", grouping="none", dilations=(3, 6, 12, 18, 24)),
            },
        },
    )
)
register(
    Family(
        name="fpn",
        builder="rsnas.nets.timm_nets:FeaturePyramidNet",
        tasks={"segmentation": TrainingDefaults(crop_size=192, batch_size=8, learning_rate=0.0012)},
        named={"fpn": {"backbone": "convnext_tiny.fb_in22k_ft_in1k"}},
    )
)
register(
    Family(
        name="dense-mobilenet",
        builder="rsnas.nets.dense_mobilenet:build",
        tasks={"classification": _CLASSIFIER_DEFAULTS},
        named={"dense-mobilenet": {}},
    )
)
register(
    Family(
        name="timm",
        builder="rsnas.nets.timm_nets:build",
        tasks={
            "segmentation": TrainingDefaults(crop_size=128, batch_size=8, learning_rate=0.004),
            "classification": _CLASSIFIER_DEFAULTS,
        },
    )
)


def family_of(architecture: Architecture) -> Family:
    """Return the registry's entry for an architecture, with the tasks that this one can do."""
    family = FAMILIES[architecture.family]
    task = architecture.task if isinstance(architecture, ArchSpec) else None
    if task and task in family.tasks:
        return replace(family, tasks={task: family.tasks[task]})
    return family


def is_named(name: str | Path) -> bool:
    """Return whether `name` is a registered name or `timm:NAME`, rather than a path."""
    return str(name) in NAMED or str(name).startswith(TIMM_PREFIX)


def find_architecture(name: str | Path) -> Architecture:
    """Return an architecture by name, from its JSON file, or from a search folder."""
    if isinstance(name, str) and name in NAMED:
        return NAMED[name]
    if isinstance(name, str) and name.startswith(TIMM_PREFIX):
        return ArchSpec(family="timm", origin=name, backbone=_timm_name(name))
    path = Path(name)
    if not path.exists():
        raise RsnasError(
            f"{name}: no such architecture or file; give {', '.join(NAMED)}, timm:NAME or a "
            "genotype file"
        )
    if path.is_dir():
        path /= BEST_GENOTYPE_NAME
    require_file(path)
    with path.open("rb") as file:
        is_blueprint = ArchSpec.FORMAT.encode() in file.read(_HEADER_BYTES)
    return ArchSpec.load(path) if is_blueprint else Genotype.load(path)


def with_options(architecture: Architecture, config: TrainConfig) -> Architecture:
    """Apply `--backbone` and the DenseASPP options. A net without such a part refuses them."""
    name = architecture.origin or "this net"
    changes: dict[str, Any] = {}
    if isinstance(architecture, ArchSpec) and architecture.head:
        head_options = config.model_dump(include=set(DENSEASPP_OPTIONS), exclude_defaults=True)
        changes["head"] = architecture.head.model_copy(update=head_options)
    else:
        config.refuse(DENSEASPP_OPTIONS, f"to {name}, only to a DenseASPP")
    has_backbone = isinstance(architecture, ArchSpec) and architecture.backbone
    if not has_backbone or architecture.family == "timm":
        config.refuse(["backbone"], f"to {name}, only to fpn or a DenseASPP")
    elif config.backbone:
        changes["backbone"] = _timm_name(config.backbone)
    return architecture.model_copy(update=changes)


def check_supports_task(architecture: Architecture, *, classifies: bool) -> None:
    """Refuse a segmenter for a classification dataset, and a classifier for any other."""
    family = family_of(architecture)
    if classifies and "classification" not in family.tasks:
        classifiers = [
            name for name, named in NAMED.items() if "classification" in family_of(named).tasks
        ]
        raise UsageError(
            "this architecture segments, but the dataset has a folder per class; use "
            f"{', '.join(classifiers)} or timm:NAME, or give a folder with images/ and labels/"
        )
    if not classifies and "segmentation" not in family.tasks:
        raise UsageError(f"{family.name} classifies whole images; give it a folder per class")


def build_net(
    architecture: Architecture,
    bands: int,
    outputs: int,
    input_size: int | None = None,
    *,
    pretrained: bool = False,
) -> "Net":
    """Build an architecture's net. This imports torch. `BuildOptions` describes the arguments."""
    check_supports_task(architecture, classifies=input_size is not None)
    build = resolve_name(family_of(architecture).builder)
    options = BuildOptions(bands, outputs, input_size=input_size, pretrained=pretrained)
    net = build(architecture, options)
    if architecture.is_pruned:
        resolve_name("rsnas.nets.narrowing:prune_as_stored")(net, architecture, options)
    return net


def build_for(architecture: Architecture, card: ModelCard) -> "Net":
    """Build a net with random weights for the bands, outputs and input size of a model card."""
    bands = len(card.imagery.bands)
    return build_net(architecture, bands, len(card.outputs), input_size=card.input_size)


def _timm_name(name: str) -> str:
    bare_name = name.removeprefix(TIMM_PREFIX)
    if not re.fullmatch(TIMM_NAME, bare_name):
        raise UsageError(f"{name}: give the plain name of a timm net, as in timm:resnet18")
    return bare_name
