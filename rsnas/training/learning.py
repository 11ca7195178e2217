"""The options of `train` and `search`. Needs no torch."""

from dataclasses import dataclass, field
from pathlib import Path

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from rsnas.card import Device
from rsnas.datasets.classes import LabelSpec
from rsnas.errors import UsageError
from rsnas.nets.registry import Ablation
from rsnas.training.recipes import Adjustments, Preset


@dataclass(frozen=True)
class Learning:
    seconds: PositiveFloat | None = None  # wall-clock; 10 minutes if neither is given
    epochs: PositiveInt | None = None
    seed: NonNegativeInt = 0
    device: Device = "auto"
    labels: LabelSpec = field(default_factory=LabelSpec)
    resolution: PositiveFloat | None = None  # of images without georeferencing
    recipe: Preset = "quick"
    adjustments: Adjustments = field(default_factory=Adjustments)
    resume: bool = False

    def __post_init__(self) -> None:
        if self.seconds is not None and self.epochs is not None:
            raise UsageError("give --time or --epochs, not both")


@dataclass(frozen=True)
class Student:
    """The net to train, and what it learns from besides the labels."""

    architecture: str | Path | None = None  # None: the default for the kind of dataset
    ablation: Ablation = field(default_factory=Ablation)
    pretrained: bool = True  # of a net from timm
    init: Path | None = None  # a run or a model to fine-tune; "buildings" is the bundled one
    teacher: Path | None = None

    def __post_init__(self) -> None:
        if self.init and (self.architecture or self.ablation != Ablation()):
            raise UsageError("--init brings its own architecture; drop --arch and its options")
