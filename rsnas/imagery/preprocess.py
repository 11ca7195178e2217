"""Fit a scene's bands, values and pixel size to what a model or a dataset expects."""

from collections.abc import Sequence

import numpy as np
import shapely

from rsnas.card import ImagerySpec, ValueRange
from rsnas.config.commands import PrepareConfig
from rsnas.errors import RsnasError, UsageError
from rsnas.imagery.raster import BAND_NAMES, RGB, band_name
from rsnas.imagery.scene import Scene
from rsnas.imagery.views import AreaView, BandView, StretchedScene, with_pixel_size

# What the user says of the bands: numbers from 1 pick and order them, names declare all of them.
BandChoice = Sequence[int] | Sequence[str]

# Deep imagery counts as of the model's range while its bright end is within these factors of the
# model's. The lower bound is the wider, because a scene of water or forest is simply dark.
_OWN_RANGE = (1 / 6, 3)
# Enlarging invents no detail: beyond this the objects that the model knows are not in the image.
MAX_ENLARGEMENT = 4
_MAX_REQUESTED_ENLARGEMENT = 16
_FULL_BYTE = ValueRange(bits=8, low=(0, 0, 0), high=(255, 255, 255))


def preprocess_scene(
    scene: Scene,
    spec: ImagerySpec,
    bands: BandChoice | None = None,
    resolution: float | None = None,
) -> Scene:
    """The scene as the model wants it. Its notes say what was done."""
    scene = match_value_range(match_bands(scene, spec.bands, bands), spec.values)
    return match_pixel_size(scene, spec.pixel_size, resolution)


def prepare_scene(scene: Scene, config: PrepareConfig, area: shapely.Geometry | None) -> Scene:
    """Return a scene with the bands, values, extent and pixel size that `rsnas tile` is asked for.

    `area` is the area of interest, in the scene's pixels.
    """
    scene = choose_bands(scene, config.bands)
    if config.rgb8:
        scene = StretchedScene(match_bands(scene, RGB), _FULL_BYTE, floor=1)
    if area is not None:
        scene = AreaView(scene, area)
    own = scene.grid.pixel_size
    if not config.resolution or not own:
        return scene
    if min(own) > _MAX_REQUESTED_ENLARGEMENT * config.resolution:
        raise RsnasError(
            f"{scene.path}: its pixels of {min(own):.3g} m would be enlarged over "
            f"{_MAX_REQUESTED_ENLARGEMENT} times; --resolution is in metres, whatever the CRS"
        )
    return with_pixel_size(scene, own, (config.resolution, config.resolution))


def declared_pixel_size(scene: Scene, resolution: float | None) -> tuple[float, float] | None:
    """Return a scene's pixel width and height in metres: its own, or else `--resolution`.

    Raises:
        RsnasError: If `resolution` is given for a scene that has a pixel size of its own.
    """
    own = scene.grid.pixel_size
    if own and resolution:
        raise RsnasError(
            f"{scene.path}: is georeferenced, with pixels of {np.mean(own):.3g} m, so --resolution "
            "does not apply; drop it, or resample with rsnas tile --whole --resolution"
        )
    return (resolution, resolution) if resolution else own


def choose_bands(scene: Scene, choice: BandChoice | None) -> Scene:
    if not choice:
        return scene
    count = len(scene.bands)
    if isinstance(choice[0], str):
        if len(choice) != count:
            raise RsnasError(
                f"{scene.path}: has {count} bands, but --bands names {len(choice)}; name each one"
            )
        names = [band_name(str(name)) for name in choice]
        if unknown := [c for c, name in zip(choice, names, strict=True) if not name and c != "-"]:
            raise UsageError(
                f"--bands {unknown[0]}: use {', '.join(BAND_NAMES)}, or - for any other"
            )
        return BandView(scene, range(count), names)
    picked = [int(number) - 1 for number in choice]
    if not all(0 <= band < count for band in picked):
        raise RsnasError(f"{scene.path}: has {count} bands; --bands counts them from 1 to {count}")
    # GDAL tags the first three bands of many files as RGB unasked; the user's order outranks that.
    if scene.bands[:3] in (RGB, (None,) * min(count, 3)) and not any(scene.bands[3:]):
        return BandView(scene, picked, RGB if len(picked) == 3 else [None] * len(picked))
    return BandView(scene, picked, [scene.bands[band] for band in picked])


def match_bands(
    scene: Scene, wanted: tuple[str | None, ...], choice: BandChoice | None = None
) -> Scene:
    scene = choose_bands(scene, choice)
    own = scene.bands
    is_ordered_by_user = bool(choice and isinstance(choice[0], int))
    if own == wanted:
        return scene
    if not is_ordered_by_user and all(name and name in own for name in wanted):
        fitted = BandView(scene, [own.index(name) for name in wanted], wanted)
        fitted.notes.facts["bands_used"] = [own.index(name) + 1 for name in wanted]
        if own == (*RGB, None) and not choice:
            # GDAL gives these tags to any four bytes unasked, and GID's are NIR first.
            fitted.notes.warn("its four bands are taken as RGB and one other; if not, pass --bands")
        return fitted
    if len(own) == len(wanted) and (is_ordered_by_user or all(map(_may_be_same, own, wanted))):
        return BandView(scene, range(len(own)), wanted)
    example = ",".join(str(min(band + 1, len(own))) for band in range(len(wanted)))
    raise RsnasError(
        f"{scene.path}: has {_describe(own)}, but {_describe(wanted)} are needed; give segment, "
        f"classify or tile their numbers in that order, as --bands {example}, or a name for "
        "each of its bands"
    )


def match_value_range(scene: Scene, wanted: ValueRange) -> Scene:
    if scene.dtype == np.uint8 and wanted.bits == 8:
        return scene
    own = scene.values()
    if not needs_stretch(own, wanted):
        return scene
    fitted = StretchedScene(scene, wanted)
    fitted.notes.facts["stretched"] = (
        f"{_describe_type(own)} to the model's {_describe_type(wanted)}"
    )
    return fitted


def needs_stretch(own: ValueRange, wanted: ValueRange) -> bool:
    brightness = np.mean(own.high) / (np.mean(wanted.high) or 1)
    is_in_range = own.bits == 8 or _OWN_RANGE[0] <= brightness <= _OWN_RANGE[1]
    return not (is_same_type(own, wanted) and is_in_range)


def is_same_type(one: ValueRange, other: ValueRange) -> bool:
    """Whether both are 8-bit, both deeper whole numbers, or both floats."""
    return min(one.bits or 0, 9) == min(other.bits or 0, 9)


def merge_imagery_specs(specs: Sequence[ImagerySpec]) -> ImagerySpec:
    """What scenes with the same bands have in common. The first one's type of value decides."""
    alike = [spec.values for spec in specs if is_same_type(spec.values, specs[0].values)]
    low, high = np.median([(values.low, values.high) for values in alike], axis=0).tolist()
    bits = max(values.bits or 0 for values in alike) or None
    sizes = [size for spec in specs for size in spec.pixel_size or ()]
    return ImagerySpec(
        bands=specs[0].bands,
        values=ValueRange(bits=bits, low=low, high=high),
        pixel_size=(min(sizes), max(sizes)) if sizes else None,
    )


def match_pixel_size(
    scene: Scene, wanted: tuple[float, float] | None, declared: float | None = None
) -> Scene:
    """Resample only a scene outside the wanted range, and only to the nearest end of it."""
    own = scene.grid.pixel_size or ((declared, declared) if declared else None)
    if not own or wanted is None:
        unknown = "model" if own else "image"
        scene.notes.facts["not_resampled"] = f"the {unknown}'s pixel size is unknown"
        return scene
    if min(own) > MAX_ENLARGEMENT * wanted[1]:
        raise RsnasError(
            f"{scene.path}: its pixels of {min(own):.3g} m are far too coarse for a model of "
            f"{wanted[0]:.3g} to {wanted[1]:.3g} m; use finer imagery, or train on imagery like it"
        )
    width, height = np.clip(own, *wanted).tolist()
    fitted = with_pixel_size(scene, own, (width, height))
    if fitted is not scene:
        fitted.notes.facts["resampled"] = f"{np.mean(own):.3g} m to {(width + height) / 2:.3g} m"
    return fitted


def _may_be_same(one: str | None, other: str | None) -> bool:
    return one is None or other is None or one == other


def _describe(bands: tuple[str | None, ...]) -> str:
    names = ", ".join(name or "untagged" for name in bands) if any(bands) else "untagged"
    return f"{len(bands)} band{'s' * (len(bands) != 1)} ({names})"


def _describe_type(values: ValueRange) -> str:
    return f"{values.bits}-bit values" if values.bits else "float values"
