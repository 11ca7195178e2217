"""Training recipes: the optimizer, schedule and augmentation that suit each kind of net.

A recipe is stored in a model card's provenance, and among the settings that a stopped run must
repeat to resume. A run that was stopped before a field existed resumes with the field's new value.
"""

from enum import StrEnum
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from rsnas.card import ModelCard
from rsnas.config.groups import RunOptions
from rsnas.config.values import RecipeName
from rsnas.errors import UsageError
from rsnas.nets.genotype import Genotype
from rsnas.nets.registry import family_of
from rsnas.nets.spec import Architecture

# Every net takes crops whose side is a multiple of this.
CROP_MULTIPLE = 32

# Fields whose stored key, which cannot change, differs from their name in Python.
STORED_KEYS = {
    "gsd_jitter_prob": "coarse_share",
    "max_gsd_factor": "coarsening",
    "haze_prob": "hazy_share",
    "max_haze_fraction": "haze",
    "desaturation_prob": "faded_share",
    "max_zoom": "zoom",
    "rotation_prob": "turned_share",
    "overhang_fraction": "overhang",
    "color_jitter": "colour",
    "blur_prob": "blurred_share",
    "domain_augmentation": "conditions",
    "max_weight_decay": "worn_weight_decay",
    "optimizer": "optimiser",
    "final_lr_fraction": "final_rate",
    "backbone_lr_scale": "backbone_rate",
}

_RAMP_START_EPOCH = 20
_RAMP_END_EPOCH = 200
_SMALL_DATASET_PIXELS = 50e6
# A net is trusted with this part, on a log scale, of the zoom that it was trained with.
_SUPPORTED_ZOOM_EXPONENT = 0.4
_PRETRAINED_BACKBONE_LR_SCALE = 0.2
# An export has BatchNorm folded into its kernels. That makes them small, so a step turns them far.
_FINE_TUNING_LR_SCALE = 0.15
# New classes and pruning take more learning, and a pretrained backbone's rate is low already.
_TRANSFER_LR_SCALE = 0.4
_ROBUST_BUILDING_OVERSAMPLING = 3
# Published weights were learned on large images, so small ones are enlarged for them.
_PRETRAINED_SIZE_RANGE = (96, 160)


class Schedule(StrEnum):
    """A learning-rate schedule. The values are the stored names."""

    WARMUP_STABLE_DECAY = "linear"
    COSINE = "cosine"
    STEP_DECAY = "stairs"


class _Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=lambda name: STORED_KEYS.get(name, name),
        validate_by_name=True,
        serialize_by_alias=True,
    )

    def replace(self, **changes: Any) -> Self:
        """Return a copy with these fields changed. Unlike `model_copy`, it checks their names."""
        return type(self)(**dict(self) | changes)


class DomainAugmentation(_Settings):
    """Augmentation that imitates other sensors and other weather than the dataset's.

    Attributes:
        gsd_jitter_prob: The probability of giving a crop a coarser ground sample distance.
        max_gsd_factor: Its pixels are then up to this many times as wide.
        reflection_prob: The probability that a crop is filled by reflection beyond its image. A
            coarse crop would otherwise be mostly empty.
        haze_prob: The probability of adding haze.
        max_haze_fraction: The largest fraction of the light that haze replaces.
        desaturation_prob: The probability of blending the colours towards grey.
        shadow_prob: The probability of cast shadows, or of dark tones crushed to black.
        gamma_prob: The probability of a gamma curve.
        hue_prob: The probability of another hue, saturation and white balance.
        misregistration_prob: The probability of one band that is shifted against the others.
        pansharpening_prob: The probability of colours that are blurrier than the brightness.
        gray_prob: The probability of one panchromatic band in place of red, green and blue.
        resolution_loss_prob: The probability of a coarser sensor, upsampled to the crop's pixels.
        sharpening_prob: The probability of an unsharp mask.
        noise_prob: The probability of sensor noise.
        cloud_prob: The probability of a cloud, under which there are no buildings.
        fill_prob: The probability of a flat fill, as beyond the edge of a scene or in a gap.
        open_ground_prob: The probability of synthetic fields and water, which are no buildings.
        repainting_prob: The probability of the same textures on roofs, which stay buildings.
    """

    gsd_jitter_prob: float = 0.45
    max_gsd_factor: float = 2.0
    reflection_prob: float = 0.85
    haze_prob: float = 0.2
    max_haze_fraction: float = 0.5
    desaturation_prob: float = 0.2
    shadow_prob: float = 0.12
    gamma_prob: float = 0.3
    hue_prob: float = 0.2
    misregistration_prob: float = 0.08
    pansharpening_prob: float = 0.1
    gray_prob: float = 0.1
    resolution_loss_prob: float = 0.25
    sharpening_prob: float = 0.08
    noise_prob: float = 0.2
    cloud_prob: float = 0.04
    fill_prob: float = 0.02
    open_ground_prob: float = 0.05
    repainting_prob: float = 0.035


class Augmentation(_Settings):
    """The random changes to each crop. Flips are always on.

    Attributes:
        max_zoom: Crops are enlarged or reduced by up to this factor.
        rotation_prob: The probability of a rotation by any angle. Other crops are rotated by a
            multiple of 90 degrees.
        only_flips: Whether those other crops are only flipped.
        overhang_fraction: How much of a crop's side may lie outside its image. Without it, the
            edges of an image would seldom be seen.
        contrast: The largest change in the natural logarithm of the gain.
        brightness: The largest shift, in standard deviations of each band.
        color_jitter: The largest further change of both, for each band on its own.
        blur_prob: The probability of a Gaussian blur.
        distortion: The largest stretch and shear. It follows the regularization ramp.
        band_mixing: The largest weight of one band in another. It follows the ramp too.
        domain_augmentation: The imitation of other sensors, light and weather, if any.
    """

    max_zoom: float = 1.3
    rotation_prob: float = 0.7
    only_flips: bool = False
    overhang_fraction: float = 0.25
    contrast: float = 0.25
    brightness: float = 0.3
    color_jitter: float = 0.1
    blur_prob: float = 0.15
    distortion: float = 0.2
    band_mixing: float = 0.5
    domain_augmentation: DomainAugmentation | None = None

    def supported_pixel_sizes(self, finest: float, coarsest: float) -> tuple[float, float]:
        """Return the range of pixel sizes that a net may be given, for a dataset with this range.

        It lies well inside the range that zooming showed the net.
        """
        zoom = self.max_zoom**_SUPPORTED_ZOOM_EXPONENT
        domain = self.domain_augmentation
        jittered = finest * domain.max_gsd_factor if domain else 0
        return finest / zoom, max(coarsest * zoom, jittered)


class Recipe(_Settings):
    """The settings of a training.

    Attributes:
        batch_size: The number of crops or images in a step, for each process.
        crop_size: The side of a crop in pixels, or the side to which a classifier resizes images.
        learning_rate: The peak learning rate.
        weight_decay: The weight decay before the regularization ramp.
        max_weight_decay: The weight decay at the top of the ramp; None keeps it constant.
        augmentation: The random changes to each crop.
        optimizer: `muon` is Muon for the hidden layers, with AdamW for the rest.
        schedule: The learning-rate schedule.
        final_lr_fraction: The learning rate at the end, as a fraction of its peak.
        backbone_lr_scale: The factor on the learning rate of a timm backbone.
        max_gradient_norm: The norm to which gradients are clipped, if any.
        drop_path: The drop-path probability of a net of cells.
        label_smoothing: The label smoothing of a classifier.
        building_oversampling: How many times more often an image with many buildings is drawn
            than one with none.
        epochs: The budget, unless the user gives one; None for the default time.
    """

    batch_size: int
    crop_size: int
    learning_rate: float
    weight_decay: float = 0.015
    max_weight_decay: float | None = 0.1
    augmentation: Augmentation = Augmentation()
    optimizer: Literal["muon", "sgd", "rmsprop"] = "muon"
    schedule: Schedule = Schedule.WARMUP_STABLE_DECAY
    final_lr_fraction: float = 0.01
    backbone_lr_scale: float = 1.0
    max_gradient_norm: float | None = None
    drop_path: float = 0.0
    label_smoothing: float = 0.0
    building_oversampling: float = 1.0
    epochs: int | None = None

    def weight_decay_at(self, reg_strength: float) -> float:
        """Return the weight decay at a regularization strength in [0, 1]."""
        if self.max_weight_decay is None:
            return self.weight_decay
        return self.weight_decay + reg_strength * (self.max_weight_decay - self.weight_decay)

    def to_state(self) -> dict[str, Any]:
        """Return JSON values under the stored keys."""
        return self.model_dump(mode="json")


FLIPS = Augmentation(
    max_zoom=1,
    rotation_prob=0,
    only_flips=True,
    overhang_fraction=0,
    contrast=0,
    brightness=0,
    color_jitter=0,
    blur_prob=0,
    distortion=0,
    band_mixing=0,
)
# As published for Dense MobileNetV2: rotation, flips, brightness and contrast.
_CLASSIFIER_AUGMENTATION = FLIPS.replace(
    rotation_prob=0.3, only_flips=False, contrast=0.15, brightness=0.15
)
_PAPER_SEGMENTATION = Recipe(
    batch_size=2,
    crop_size=512,
    learning_rate=0.025,
    weight_decay=3e-4,
    max_weight_decay=None,
    augmentation=FLIPS,
    optimizer="sgd",
    schedule=Schedule.COSINE,
    final_lr_fraction=0,
    max_gradient_norm=5,
    drop_path=0.2,
    epochs=100,
)
_PAPER_SEARCH = _PAPER_SEGMENTATION.replace(
    batch_size=3, learning_rate=0.01, final_lr_fraction=0.1, drop_path=0, epochs=60
)
_PAPER_CLASSIFICATION = Recipe(
    batch_size=32,
    crop_size=224,
    learning_rate=0.045,
    weight_decay=4e-5,
    max_weight_decay=None,
    augmentation=_CLASSIFIER_AUGMENTATION,
    optimizer="rmsprop",
    schedule=Schedule.STEP_DECAY,
)


def segmentation_recipe(
    architecture: Architecture, name: RecipeName, *, pretrained: bool = False
) -> Recipe:
    """Return the named recipe for a segmenter, which may start from a pretrained backbone."""
    if name == "paper":
        return _PAPER_SEGMENTATION
    defaults = family_of(architecture).tasks["segmentation"]
    domain_augmentation = DomainAugmentation() if name == "robust" else None
    return Recipe(
        batch_size=defaults.batch_size,
        crop_size=defaults.crop_size,
        learning_rate=defaults.learning_rate,
        augmentation=Augmentation(domain_augmentation=domain_augmentation),
        building_oversampling=_ROBUST_BUILDING_OVERSAMPLING if name == "robust" else 1,
        backbone_lr_scale=_PRETRAINED_BACKBONE_LR_SCALE if pretrained else 1,
    )


def classification_recipe(
    architecture: Architecture, name: RecipeName, image_size: int, *, pretrained: bool = False
) -> Recipe:
    """Return the named recipe for a classifier of images that are `image_size` pixels a side."""
    if name == "paper":
        return _PAPER_CLASSIFICATION
    if name == "robust":
        raise UsageError("--recipe robust is for segmenters; choose quick or paper")
    defaults = family_of(architecture).tasks["classification"]
    least, most = _PRETRAINED_SIZE_RANGE if pretrained else (CROP_MULTIPLE, defaults.crop_size)
    rounded_up = image_size + -image_size % CROP_MULTIPLE
    return Recipe(
        batch_size=defaults.batch_size,
        crop_size=min(max(rounded_up, least), most),
        learning_rate=defaults.learning_rate,
        augmentation=_CLASSIFIER_AUGMENTATION,
        backbone_lr_scale=_PRETRAINED_BACKBONE_LR_SCALE if pretrained else 1,
        label_smoothing=0.1,
    )


def search_recipe(layout: Genotype, name: RecipeName) -> Recipe:
    """Return the named recipe for a search whose nets have the stem and stages of `layout`."""
    return _PAPER_SEARCH if name == "paper" else segmentation_recipe(layout, name)


def for_fine_tuning(recipe: Recipe, *, has_much_to_learn: bool) -> Recipe:
    """Return the recipe with a lower learning rate, for a net that is trained already.

    A net has much to learn if it gets new classes, or is being pruned.
    """
    is_transfer = has_much_to_learn or recipe.backbone_lr_scale < 1
    lr_scale = _TRANSFER_LR_SCALE if is_transfer else _FINE_TUNING_LR_SCALE
    return recipe.replace(learning_rate=recipe.learning_rate * lr_scale)


def at_rate_of(recipe: Recipe, source: ModelCard) -> Recipe:
    """Return the recipe with the learning rate that trained a net, if the optimizer is the same."""
    earlier = Recipe.model_validate(source.provenance["recipe"])
    if earlier.optimizer != recipe.optimizer:
        return recipe
    return recipe.replace(learning_rate=earlier.learning_rate)


def with_overrides(recipe: Recipe, config: RunOptions) -> Recipe:
    """Return the recipe with the batch size, crop size and learning rate that the user set."""
    names = {"batch_size", "crop_size", "learning_rate"}
    return recipe.replace(**config.model_dump(include=names, exclude_none=True))


def with_stored_augmentation(recipe: Recipe, stored: dict[str, Any] | None) -> Recipe:
    """Return a robust recipe with the domain augmentation that a stopped run began with.

    No option sets it, so a run could not otherwise resume in a release with other defaults.
    """
    if not (stored and recipe.augmentation.domain_augmentation):
        return recipe
    domain = Recipe.model_validate(stored).augmentation.domain_augmentation
    if domain is None:
        return recipe
    return recipe.replace(augmentation=recipe.augmentation.replace(domain_augmentation=domain))


def trained_crop_size(card: ModelCard) -> int:
    """Return the side of the crops that a run was trained on, from the recipe in its card."""
    return card.provenance["recipe"]["crop_size"]


def regularization_ramp(epochs: float, labelled_pixels: float = _SMALL_DATASET_PIXELS) -> float:
    """Return the regularization strength in [0, 1], ramped linearly from epoch 20 to 200.

    Until a net can overfit, regularization only slows its learning. A dataset of more than 50
    million labelled pixels takes more epochs to overfit, so its ramp is later in proportion.
    """
    epochs *= min(_SMALL_DATASET_PIXELS / labelled_pixels, 1)
    strength = (epochs - _RAMP_START_EPOCH) / (_RAMP_END_EPOCH - _RAMP_START_EPOCH)
    return min(max(strength, 0), 1)
