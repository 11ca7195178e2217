"""The settings of a training. Needs no torch."""

from dataclasses import dataclass, field

from rsnas.errors import UsageError


@dataclass(frozen=True)
class Augmentation:
    zoom: float = 1.3  # crops are enlarged or reduced by up to this factor
    turned_share: float = 0.7  # turned by any angle; the rest by quarter turns
    contrast: float = 0.25  # the three below are in band deviations, or their logarithm
    brightness: float = 0.3
    colour: float = 0.1
    blurred_share: float = 0.15
    # These grow to their full strength as a small dataset is seen again and again.
    distortion: float = 0.2  # stretch and shear
    band_mixing: float = 0.5


@dataclass(frozen=True)
class Recipe:
    batch_size: int = 8
    crop_size: int = 128
    learning_rate: float = 0.015
    weight_decay: float = 0.05
    augmentation: Augmentation = field(default_factory=Augmentation)

    def __post_init__(self) -> None:
        if self.crop_size % 32:
            raise UsageError(f"--crop-size {self.crop_size}: give a multiple of 32")
