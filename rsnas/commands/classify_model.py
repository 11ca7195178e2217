"""The model of `rsnas classify`, and the checks that imagery suits the bundled one.

A classifier answers with confidence whatever it is shown. Users know what their own models learned
from, but need not know that of the default. `benchmarks.scenes_shift` measures what each
mismatch costs.
"""

import math
from typing import TypeVar

from rsnas.config.commands.classify import ClassifierOptions
from rsnas.errors import RsnasError
from rsnas.imagery.scene import Scene
from rsnas.imagery.views import StretchedScene
from rsnas.inference.classifier import Classifier, ImagePrediction
from rsnas.inference.model import Model, resolve_model
from rsnas.models import SCENES
from rsnas.records import Notes, PixelSize
from rsnas.utils.paths import Source

Options = TypeVar("Options", bound=ClassifierOptions)

_SUITED = f"{SCENES.name} is for {SCENES.imagery}"
_PIXEL_METERS = 10
# The pixel sizes that suit the model, and the sides of the ground that gets one class, in metres.
_PIXEL_RANGE = (5, 12.5)
_SIDE_RANGE = (576, 960)
_BLUE = 2
# EuroSAT is not corrected for the atmosphere, whose haze keeps its blue band above this.
_MIN_HAZY_BLUE = 40


def with_model_file(config: Options) -> Options:
    """Replace a bundled model's name by its file. Without `--model`, the model stays None."""
    if config.model is None:
        return config
    return config.model_copy(update={"model": resolve_model(config.model)})


def open_classifier(config: ClassifierOptions, device: str) -> Classifier:
    """Load the classifier of a config from `with_model_file`."""
    return Classifier(Model(config.model or SCENES.path, device))


def is_bundled(config: ClassifierOptions) -> bool:
    """Return whether the classifier of a config from `with_model_file` is the bundled one."""
    return config.model in (None, SCENES.path)


def check_image(image: ImagePrediction, config: ClassifierOptions) -> None:
    """Note what the bundled classifier is for, and refuse or warn of an image that is not that."""
    if not is_bundled(config):
        return
    size = (image.grid.width, image.grid.height)
    _check(image.source, image.notes, config, size=size, pixel_size=image.grid.pixel_size)
    pixels, valid = image.chip
    if pixels[_BLUE][valid].min() < _MIN_HAZY_BLUE:
        image.notes.warn(
            f"it lacks the blue haze of Sentinel-2 Level-1C, which {SCENES.name} learned from, so "
            "its class is doubtful"
        )


def match_scene(
    scene: Scene,
    classifier: Classifier,
    config: ClassifierOptions,
    *,
    cell_size: tuple[float, float],
    pixel_size: PixelSize | None,
) -> Scene:
    """Do `check_image` for the cells of a preprocessed scene, which is stretched if it lacks haze.

    Unlike one image, a scene shows enough kinds of ground to be matched by its percentiles.
    """
    if not is_bundled(config):
        return scene
    _check(scene.path, scene.notes, config, size=cell_size, pixel_size=pixel_size)
    if pixel_size is None:
        scene.notes.warn(f"its pixel size is unknown, and {_SUITED}; give --resolution")
    if config.white_level:
        return scene
    if scene.values().low[_BLUE] < _MIN_HAZY_BLUE:
        scene = StretchedScene(scene, classifier.card.imagery.values)
        scene.notes.add(stretched="8-bit values without haze to the model's")
    if "stretched" in scene.notes.facts:
        scene.notes.warn(
            "its colours were stretched to the model's, which suits only a scene of varied ground"
        )
    return scene


def _check(
    source: Source,
    notes: Notes,
    config: ClassifierOptions,
    *,
    size: tuple[float, float],
    pixel_size: PixelSize | None,
) -> None:
    """Refuse imagery that is known not to suit the model, unless the user named the model.

    `size` is the width and height, in the imagery's pixels, of what gets one class.
    """
    notes.add(model=f"{SCENES.name}, for {SCENES.imagery}")
    pixel = math.sqrt(math.prod(pixel_size)) if pixel_size else _PIXEL_METERS
    side = math.sqrt(math.prod(size)) * pixel
    remedy = "train a classifier on imagery like it"
    if isinstance(notes.facts.get("bands_used"), str):  # which describes a conversion from grey
        cause = f"it is grey, but {_SUITED}"
    elif not _PIXEL_RANGE[0] <= pixel <= _PIXEL_RANGE[1]:
        cause = f"its pixels are {pixel:.3g} m wide, but {_SUITED}"
    elif _SIDE_RANGE[0] <= side <= _SIDE_RANGE[1]:
        return
    elif pixel_size:
        cause = f"{side:.4g} m would get one class, but {_SUITED} in squares of 640 m"
        remedy = "use --grid without --cell"
    else:
        notes.warn(f"its class may mean nothing: {_SUITED} in squares of 64 pixels")
        return
    if config.model is None:
        raise RsnasError(f"{source}: {cause}; {remedy}, or pass -m {SCENES.name} to try anyway")
    notes.warn(cause)
