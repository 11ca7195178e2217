"""The settings of a training, and the ones that suit each kind of net. Needs no torch."""

from dataclasses import dataclass, field, replace
from typing import Literal

from rsnas.config.groups import RunOptions
from rsnas.config.values import RecipeName
from rsnas.errors import UsageError
from rsnas.nets.genotype import Genotype
from rsnas.nets.spec import Architecture

_WEARING_EPOCHS = (20, 200)
_SMALL_DATASET = 50e6  # labelled pixels
_TRUSTED_ZOOM = 0.4


def wear(epochs: float, pixels: float = _SMALL_DATASET) -> float:
    """From 0 to 1 as a dataset is seen again and again. Before, restraint only slows learning.

    A large dataset takes more epochs to learn by heart.
    """
    first, last = _WEARING_EPOCHS
    epochs *= min(_SMALL_DATASET / pixels, 1)
    return min(max((epochs - first) / (last - first), 0), 1)


@dataclass(frozen=True)
class Conditions:
    """Other sensors and other weather than the dataset's."""

    coarse_share: float = 0.3
    coarsening: float = 3  # the pixels of those crops are up to this many times as wide
    hazy_share: float = 0.2
    haze: float = 0.5  # the share of the light that it may replace
    faded_share: float = 0.2  # towards grey


@dataclass(frozen=True)
class Augmentation:
    zoom: float = 1.3  # crops are enlarged or reduced by up to this factor
    turned_share: float = 0.7  # turned by any angle; the rest by quarter turns
    only_flips: bool = False  # no quarter turns either
    overhang: float = 0.25  # of a crop, or an image's edges would seldom be seen
    contrast: float = 0.25  # this and the next two are in band deviations, or their logarithm
    brightness: float = 0.3
    colour: float = 0.1
    blurred_share: float = 0.15
    # These grow to their full strength as a small dataset is seen again and again.
    distortion: float = 0.2  # stretch and shear
    band_mixing: float = 0.5
    conditions: Conditions | None = None

    def trusted_sizes(self, finest: float, coarsest: float) -> tuple[float, float]:
        """The pixel sizes that a net may be given, well inside those that it was shown."""
        zoom = self.zoom**_TRUSTED_ZOOM
        return finest / zoom, coarsest * (self.conditions.coarsening if self.conditions else zoom)


@dataclass(frozen=True)
class Recipe:
    batch_size: int = 16
    crop_size: int = 128  # of a classifier, the side to which images are resized
    learning_rate: float = 0.008
    weight_decay: float = 0.015
    worn_weight_decay: float | None = 0.1  # what it grows to, as the augmentation does
    augmentation: Augmentation = field(default_factory=Augmentation)
    optimiser: Literal["muon", "sgd", "rmsprop"] = "muon"
    schedule: Literal["linear", "cosine", "stairs"] = "linear"
    final_rate: float = 0.01  # these two are shares of the learning rate
    backbone_rate: float = 1
    max_gradient_norm: float | None = None
    drop_path: float = 0
    label_smoothing: float = 0
    epochs: int | None = None  # the budget, unless the user gives one

    def decay_at(self, worn: float) -> float:
        last = self.worn_weight_decay or self.weight_decay
        return self.weight_decay + worn * (last - self.weight_decay)


FLIPS = Augmentation(
    zoom=1,
    turned_share=0,
    only_flips=True,
    overhang=0,
    contrast=0,
    brightness=0,
    colour=0,
    blurred_share=0,
    distortion=0,
    band_mixing=0,
)
# Dense MobileNetV2's: rotation, mirroring, brightness and contrast.
_TURNS_AND_LIGHT = replace(
    FLIPS, turned_share=0.3, only_flips=False, contrast=0.15, brightness=0.15
)
_PAPER_SEGMENTATION = Recipe(
    batch_size=2,
    crop_size=512,
    learning_rate=0.025,
    weight_decay=3e-4,
    worn_weight_decay=None,
    augmentation=FLIPS,
    optimiser="sgd",
    schedule="cosine",
    final_rate=0,
    max_gradient_norm=5,
    drop_path=0.2,
    epochs=100,
)
_PAPER_SEARCH = replace(
    _PAPER_SEGMENTATION, batch_size=3, learning_rate=0.01, final_rate=0.1, drop_path=0, epochs=60
)
_PAPER_CLASSIFICATION = Recipe(
    batch_size=32,
    crop_size=224,
    learning_rate=0.045,
    weight_decay=4e-5,
    worn_weight_decay=None,
    augmentation=_TURNS_AND_LIGHT,
    optimiser="rmsprop",
    schedule="stairs",
)
_CLASSIFICATION = Recipe(
    batch_size=32, learning_rate=0.005, augmentation=_TURNS_AND_LIGHT, label_smoothing=0.1
)
# Cells at full resolution cost so much that smaller crops, and so more steps, learn more.
_PAPER_SPACE = Recipe(batch_size=8, crop_size=64)
_PRETRAINED_SHARE, _FINE_TUNING_SHARE = 0.2, 0.4
# Published weights were learned on large images, so small ones are enlarged for them.
_PRETRAINED_SIDES = (96, 160)


def training_recipe(
    architecture: Architecture, preset: RecipeName, image_size: int | None, is_pretrained: bool
) -> Recipe:
    """`image_size` is that of a classifier's images."""
    if preset == "paper":
        return _PAPER_CLASSIFICATION if image_size else _PAPER_SEGMENTATION
    recipe = _quick_recipe(architecture, image_size, is_pretrained)
    if preset == "robust":
        if image_size:
            raise UsageError("--recipe robust is for segmenters; choose quick or paper")
        recipe = replace(recipe, augmentation=Augmentation(conditions=Conditions()))
    return replace(recipe, backbone_rate=_PRETRAINED_SHARE) if is_pretrained else recipe


def _quick_recipe(
    architecture: Architecture, image_size: int | None, is_pretrained: bool
) -> Recipe:
    if isinstance(architecture, Genotype):
        return _PAPER_SPACE if architecture.space == "paper" else Recipe()
    if image_size:
        least, most = _PRETRAINED_SIDES if is_pretrained else (32, _CLASSIFICATION.crop_size)
        size = min(max(image_size + -image_size % 32, least), most)
        return replace(_CLASSIFICATION, crop_size=size)
    # The widest dilation of DenseASPP spans 192 pixels.
    size = 224 if architecture.family == "denseaspp" else Recipe.crop_size
    return Recipe(batch_size=8, crop_size=size, learning_rate=0.004)


def search_recipe(layout: Genotype, preset: RecipeName) -> Recipe:
    return _PAPER_SEARCH if preset == "paper" else training_recipe(layout, preset, None, False)


def for_fine_tuning(recipe: Recipe) -> Recipe:
    return replace(recipe, learning_rate=recipe.learning_rate * _FINE_TUNING_SHARE)


def with_overrides(recipe: Recipe, config: RunOptions) -> Recipe:
    """Return the recipe with the batch size, crop size and learning rate that the user set."""
    names = {"batch_size", "crop_size", "learning_rate"}
    return replace(recipe, **config.model_dump(include=names, exclude_none=True))
