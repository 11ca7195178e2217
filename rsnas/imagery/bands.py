"""Select, name and order a scene's bands, and match them to those of a model or a dataset."""

import logging
from collections.abc import Sequence

import numpy as np

from rsnas.card import ImagerySpec
from rsnas.errors import RsnasError, UsageError
from rsnas.imagery.band_names import BAND_NAMES, band_name
from rsnas.imagery.band_order import BGRN, RGBN, infer_band_order
from rsnas.imagery.raster import RGB, DefaultTags
from rsnas.imagery.scene import Scene
from rsnas.imagery.views import BandView

# The value of --bands: numbers from 1 select and order the bands, and names declare all of them.
BandChoice = Sequence[int] | Sequence[str]

_FOUR_UNTAGGED = (None,) * 4
_WORLDVIEW = ("coastal", "blue", "green", "yellow", "red", "rededge", "nir", "nir2")

_log = logging.getLogger(__name__)


def choose_bands(scene: Scene, choice: BandChoice | None) -> Scene:
    """Apply `--bands`: select and order the bands by number, or name all of them.

    Without it, `DefaultTags` give way to the names that the pixels show, or else to none.
    """
    if not choice:
        return _infer_names(scene) if isinstance(scene.bands, DefaultTags) else scene
    if isinstance(choice[0], str):
        return _name_bands(scene, [str(name) for name in choice])
    return _select_bands(scene, [int(number) - 1 for number in choice])


def match_model_bands(scene: Scene, spec: ImagerySpec, choice: BandChoice | None = None) -> Scene:
    """Do `match_bands`, but give a grey scene as it is to a model that was trained on grey too."""
    chosen = choose_bands(scene, choice) if choice else scene
    if spec.accepts_gray and (gray := gray_as_rgb(chosen)):
        return gray
    return match_bands(scene, spec.bands, choice)


def gray_as_rgb(scene: Scene) -> Scene | None:
    """Return one untagged or panchromatic band as red, green and blue; None for other scenes."""
    if scene.bands not in ((None,), ("pan",)):
        return None
    view = BandView(scene, [0, 0, 0], RGB)
    view.notes.add(bands_used="the one grey band as red, green and blue")
    return view


def match_bands(
    scene: Scene, wanted: tuple[str | None, ...], choice: BandChoice | None = None
) -> Scene:
    """Return a scene with the `wanted` bands, matched by name or else by position.

    Raises:
        RsnasError: If neither is possible, after `choice` has been applied.
    """
    if scene.bands == wanted and not choice:
        # This includes a net that was trained on default tags, which takes the bands in order.
        return scene
    has_default_tags = isinstance(scene.bands, DefaultTags) and not choice
    scene = choose_bands(scene, choice)
    available = scene.bands
    if has_default_tags and available == _FOUR_UNTAGGED and any(wanted):
        raise RsnasError(
            f"{scene.path}: its four bands have GDAL's default tags, and their pixels do not show "
            "their order; name them for segment, classify or tile, as --bands red,green,blue,nir "
            "or blue,green,red,nir"
        )
    if available == wanted:
        return scene

    is_ordered_by_user = bool(choice and isinstance(choice[0], int))
    if not is_ordered_by_user and all(name and name in available for name in wanted):
        indexes = [available.index(name) for name in wanted]
        view = BandView(scene, indexes, wanted)
        view.notes.add(bands_used=[index + 1 for index in indexes])
        return view

    is_compatible = is_ordered_by_user or all(map(_may_be_same_band, available, wanted))
    if len(available) == len(wanted) and is_compatible:
        return BandView(scene, range(len(available)), wanted)

    raise RsnasError(
        f"{scene.path}: has {_describe_bands(available)}, but {_describe_bands(wanted)} are "
        "needed; give segment, classify or tile their numbers in that order, as --bands "
        f"{_suggest_numbers(scene, wanted)}, or a name for each of its bands"
    )


def _infer_names(scene: Scene) -> Scene:
    names = _inferred_order(scene) or _FOUR_UNTAGGED
    _log.info("%s: by its pixels, it has %s", scene.path, _describe_bands(names))
    return BandView(scene, range(len(names)), names)


def _inferred_order(scene: Scene) -> tuple[str, ...] | None:
    pixel_size = scene.grid.pixel_size
    return infer_band_order(scene.sample(), min(pixel_size) if pixel_size else None)


def _suggest_numbers(scene: Scene, wanted: tuple[str | None, ...]) -> str:
    """Return a likely value of `--bands`, with any order that it assumes."""
    if scene.bands == _FOUR_UNTAGGED and set(wanted) <= set(RGBN):
        # Satellites deliver their bands by wavelength, and 8-bit products are made for display.
        usual = RGBN if scene.dtype == np.uint8 else BGRN
        order = _inferred_order(scene) or usual
        numbers = ",".join(str(order.index(name) + 1) for name in wanted)
        return f"{numbers} if they are {', '.join(order)}"
    if scene.bands == (None,) * len(_WORLDVIEW) and set(wanted) <= set(RGBN):
        numbers = ",".join(str(_WORLDVIEW.index(name) + 1) for name in wanted)
        return f"{numbers} if they are WorldView's"
    return ",".join(str(min(index + 1, len(scene.bands))) for index in range(len(wanted)))


def _name_bands(scene: Scene, given: Sequence[str]) -> Scene:
    count = len(scene.bands)
    if len(given) != count:
        raise RsnasError(
            f"{scene.path}: has {count} bands, but --bands names {len(given)}; name each one"
        )
    for text in given:
        if text != "-" and not band_name(text):
            raise UsageError(f"--bands {text}: use {', '.join(BAND_NAMES)}, or - for any other")
    return BandView(scene, range(count), [band_name(text) for text in given])


def _select_bands(scene: Scene, indexes: Sequence[int]) -> Scene:
    count = len(scene.bands)
    if not all(0 <= index < count for index in indexes):
        raise RsnasError(f"{scene.path}: has {count} bands; --bands counts them from 1 to {count}")
    # GDAL tags the first three bands of many files as RGB by default. The user's order overrides
    # such tags.
    first, rest = scene.bands[:3], scene.bands[3:]
    has_default_tags = (first == RGB or not any(first)) and not any(rest)
    if not has_default_tags:
        return BandView(scene, indexes, [scene.bands[index] for index in indexes])
    return BandView(scene, indexes, RGB if len(indexes) == len(RGB) else [None] * len(indexes))


def _may_be_same_band(one: str | None, other: str | None) -> bool:
    return one is None or other is None or one == other


def _describe_bands(bands: tuple[str | None, ...]) -> str:
    names = ", ".join(name or "untagged" for name in bands) if any(bands) else "untagged"
    noun = "band" if len(bands) == 1 else "bands"
    return f"{len(bands)} {noun} ({names})"
