"""Match a scene's bands, value range and pixel size to what a model or a dataset expects."""

import logging
from collections.abc import Sequence

import numpy as np
import shapely

from rsnas.card import ImagerySpec, ValueRange
from rsnas.config.commands.tile import PrepareConfig
from rsnas.errors import RsnasError
from rsnas.imagery.bands import BandChoice, choose_bands, match_bands, match_model_bands
from rsnas.imagery.exposure import match_exposure
from rsnas.imagery.raster import RGB
from rsnas.imagery.scene import Scene
from rsnas.imagery.views import AreaView, StretchedScene, with_pixel_size

# Upsampling adds no detail: beyond this factor, the objects that a model knows are not resolved.
_MAX_UPSAMPLING = 2.5
_MAX_REQUESTED_UPSAMPLING = 16
# Imagery of high bit depth is not stretched while its 98th percentile is within these factors of
# the model's. The lower bound is the wider, because a scene of water or forest is simply dark.
_MIN_BRIGHTNESS = 1 / 6
_MAX_BRIGHTNESS = 3
_FULL_8_BIT_RANGE = ValueRange(bits=8, low=(0, 0, 0), high=(255, 255, 255))

_log = logging.getLogger(__name__)


def preprocess_scene(
    scene: Scene,
    spec: ImagerySpec,
    bands: BandChoice | None = None,
    resolution: float | None = None,
    *,
    correct_exposure: bool = True,
) -> Scene:
    """Return a scene as the input of a model. Its notes say what was done.

    Args:
        scene: The opened scene.
        spec: The imagery that the model was trained on.
        bands: The value of `--bands`.
        resolution: The pixel size in metres, for a scene that has none of its own.
        correct_exposure: Whether to stretch 8-bit imagery that is dark or hazy. That would mislead
            a model to which the brightness of the ground tells its class.
    """
    scene = match_model_bands(scene, spec, bands)
    scene = match_value_range(scene, spec.values)
    if correct_exposure and spec.values.bits == 8 and "stretched" not in scene.notes.facts:
        scene = match_exposure(scene, spec.values)
    scene = match_pixel_size(scene, spec, resolution)
    _log.info("%s: the model's input is %s", scene.path, scene)
    for step in ("bands_used", "stretched", "resampled", "not_resampled"):
        if detail := scene.notes.facts.get(step):
            _log.info("%s: %s: %s", scene.path, step.replace("_", " "), detail)
    return scene


def prepare_scene(scene: Scene, config: PrepareConfig, area: shapely.Geometry | None) -> Scene:
    """Return a scene with the bands, values, extent and pixel size that `rsnas tile` is asked for.

    `area` is the area of interest, in the scene's pixel coordinates.
    """
    prepared = choose_bands(scene, config.bands)
    if config.rgb8:
        prepared = StretchedScene(match_bands(prepared, RGB), _FULL_8_BIT_RANGE, floor=1)
    if area is not None:
        prepared = AreaView(prepared, area)
    current = prepared.grid.pixel_size
    if config.resolution and current:
        if min(current) > _MAX_REQUESTED_UPSAMPLING * config.resolution:
            raise RsnasError(
                f"{scene.path}: its pixels of {min(current):.3g} m would be enlarged over "
                f"{_MAX_REQUESTED_UPSAMPLING} times; --resolution is in metres, whatever the CRS"
            )
        prepared = with_pixel_size(prepared, current, (config.resolution, config.resolution))
    if prepared is not scene:
        _log.info("%s: prepared as %s", scene.path, prepared)
    return prepared


def match_value_range(scene: Scene, wanted: ValueRange) -> Scene:
    """Stretch a scene linearly to the `wanted` range, if it `needs_stretch`."""
    if scene.dtype == np.uint8 and wanted.bits == 8:
        return scene
    current = scene.values()
    if not needs_stretch(current, wanted):
        # Over ground of 8 bits, cloud in a deeper file may be far brighter than white.
        return StretchedScene(scene, current) if wanted.bits == 8 else scene
    view = StretchedScene(scene, wanted)
    view.notes.add(stretched=f"{_describe_type(current)} to the model's {_describe_type(wanted)}")
    return view


def needs_stretch(current: ValueRange, wanted: ValueRange) -> bool:
    """Return whether values are of another type than those `wanted`, or far out of their range."""
    brightness = np.mean(current.high) / (np.mean(wanted.high) or 1)
    is_in_range = current.bits == 8 or _MIN_BRIGHTNESS <= brightness <= _MAX_BRIGHTNESS
    return not (is_same_type(current, wanted) and is_in_range)


def is_same_type(one: ValueRange, other: ValueRange) -> bool:
    """Return whether both are 8-bit, both integers of a higher bit depth, or both floats."""
    if not one.bits or not other.bits:
        return not one.bits and not other.bits
    return one.bits == other.bits or min(one.bits, other.bits) > 8


def match_pixel_size(scene: Scene, spec: ImagerySpec, declared: float | None = None) -> Scene:
    """Resample a scene whose pixel size is outside a model's range to the nearest end of it.

    Args:
        scene: The scene, which is left as it is if either pixel size is unknown.
        spec: The model's imagery. Its `upsample_to`, if set, is the coarse end of the range.
        declared: The pixel size in metres, for a scene that has none of its own.
    """
    current = _own_or_declared_pixel_size(scene, declared)
    if not current or spec.pixel_size is None:
        unknown = "model" if current else "image"
        scene.notes.add(not_resampled=f"the {unknown}'s pixel size is unknown")
        return scene
    require_fine_enough(scene, current, spec.pixel_size)
    finest, coarsest = spec.pixel_size
    width, height = np.clip(current, finest, spec.upsample_to or coarsest).tolist()
    resampled = with_pixel_size(scene, current, (width, height))
    if resampled is not scene:
        resampled.notes.add(resampled=f"{np.mean(current):.3g} m to {(width + height) / 2:.3g} m")
    return resampled


def require_fine_enough(
    scene: Scene, current: tuple[float, float], wanted: tuple[float, float]
) -> None:
    """Refuse a pixel width and height far above the `wanted` range of sizes, all in metres."""
    finest, coarsest = wanted
    if min(current) > _MAX_UPSAMPLING * coarsest:
        raise RsnasError(
            f"{scene.path}: its pixels of {min(current):.3g} m are far too coarse for a model of "
            f"{finest:.3g} to {coarsest:.3g} m; use finer imagery, or train on imagery like it"
        )


def declared_pixel_size(scene: Scene, resolution: float | None) -> tuple[float, float] | None:
    """Return a scene's pixel width and height in metres: its own, or else `--resolution`.

    Raises:
        RsnasError: If `resolution` is given for a scene that has a pixel size of its own.
    """
    if resolution and (own := scene.grid.pixel_size):
        raise RsnasError(
            f"{scene.path}: is georeferenced, with pixels of {np.mean(own):.3g} m, so --resolution "
            "does not apply; drop it, or resample with rsnas tile --whole --resolution"
        )
    return _own_or_declared_pixel_size(scene, resolution)


def merge_imagery_specs(specs: Sequence[ImagerySpec]) -> ImagerySpec:
    """Pool the specs of scenes with the same bands.

    The value range is the median over the scenes whose type of value is that of the first. The
    range of pixel sizes spans all scenes.
    """
    ranges = [spec.values for spec in specs if is_same_type(spec.values, specs[0].values)]
    low, high = np.median([(values.low, values.high) for values in ranges], axis=0).tolist()
    bits = max((values.bits for values in ranges if values.bits), default=None)
    sizes = [size for spec in specs for size in spec.pixel_size or ()]
    return ImagerySpec(
        bands=specs[0].bands,
        values=ValueRange(bits=bits, low=low, high=high),
        pixel_size=(min(sizes), max(sizes)) if sizes else None,
    )


def _own_or_declared_pixel_size(scene: Scene, declared: float | None) -> tuple[float, float] | None:
    if scene.grid.pixel_size is None and declared:
        return declared, declared
    return scene.grid.pixel_size


def _describe_type(values: ValueRange) -> str:
    return f"{values.bits}-bit values" if values.bits else "float values"
