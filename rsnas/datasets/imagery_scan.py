"""Estimate the bands, value range and pixel size (GSD) of a dataset from a sample of its images."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rsnas.card import ImagerySpec
from rsnas.errors import RsnasError
from rsnas.imagery.band_order import infer_band_order
from rsnas.imagery.bands import BandChoice, choose_bands
from rsnas.imagery.chips import Bands, match_colors, open_image
from rsnas.imagery.open import open_scene
from rsnas.imagery.raster import DefaultTags
from rsnas.imagery.scene import Scene, measure_values

_BAND_ORDER_PIXELS_PER_IMAGE = 2**14

_log = logging.getLogger(__name__)


class ImageryScan(NamedTuple):
    """What the sampled images have in common.

    Attributes:
        imagery: Their bands, value range and range of pixel sizes.
        median_side: The median, in pixels, of the square root of each image's area.
    """

    imagery: ImagerySpec
    median_side: int


def subsample(images: Sequence[Path], limit: int) -> Sequence[Path]:
    """Return at most `limit` of the images, evenly spaced."""
    return images[:: 1 + len(images) // limit]


def scan_imagery(
    images: Sequence[Path],
    bands: Bands,
    *,
    opener: Callable[[Path], Scene],
    band_matcher: Callable[[Scene, Bands], Scene],
    pixels_per_image: int,
    commonest_type_only: bool,
) -> ImageryScan:
    """Measure the value range and the pixel sizes of some images.

    Args:
        images: The images, all of which are read.
        bands: The dataset's band names.
        opener: Opens an image.
        band_matcher: Returns a view of an image that has `bands`.
        pixels_per_image: The most pixels to take from each image.
        commonest_type_only: Take the value range only from images of the commonest type: 8-bit,
            other integers, or floats. This is for datasets that may mix them, since values of
            different types cannot be pooled.
    """
    samples_by_type: dict[str, list[NDArray[Any]]] = defaultdict(list)
    sides = []
    pixel_sizes: list[float] = []
    for image in images:
        with opener(image) as scene:
            sample = band_matcher(scene, bands).sample()
            grid = scene.grid
        value_type = _value_type(sample.dtype) if commonest_type_only else "any"
        stride = 1 + sample.shape[1] // pixels_per_image
        # A copy lets the whole sample be freed.
        samples_by_type[value_type].append(sample[:, ::stride].copy())
        sides.append(np.sqrt(grid.width * grid.height))
        if grid.pixel_size:
            pixel_sizes.extend(grid.pixel_size)
    samples = max(samples_by_type.values(), key=len)
    imagery = ImagerySpec(
        bands=bands,
        values=measure_values(np.concatenate(samples, axis=1)),
        pixel_size=(min(pixel_sizes), max(pixel_sizes)) if pixel_sizes else None,
    )
    _log.info("imagery, from %d sampled images: %s", len(images), imagery)
    return ImageryScan(imagery, round(float(np.median(sides))))


def common_bands(images: Sequence[Path]) -> Bands:
    """Return the bands that the most images can supply. Of several such, take the commonest."""
    counts: Counter[Bands] = Counter()
    examples: dict[Bands, Path] = {}
    for image in images:
        with open_image(image) as scene:
            counts[scene.bands] += 1
            examples[scene.bands] = image
    suppliers: Counter[Bands] = Counter()
    for own_bands, example in examples.items():
        with open_image(example) as scene:
            for wanted in counts:
                with suppress(RsnasError):
                    match_colors(scene, wanted)
                    suppliers[wanted] += counts[own_bands]
    return max(counts, key=lambda bands: (suppliers[bands], counts[bands], len(bands)))


def common_band_order(images: Sequence[Path]) -> BandChoice | None:
    """Name four bands that have `DefaultTags` by the pixels of all the images together.

    One small image often shows too little, and all must be read alike.

    Returns:
        The names as `--bands` takes them, each "-" if the pixels do not settle them. None if the
        first image has other tags.
    """
    samples = []
    for image in images:
        with open_scene(image) as scene:
            if isinstance(scene.bands, DefaultTags):
                sample = scene.sample()
                samples.append(
                    sample[:, :: 1 + sample.shape[1] // _BAND_ORDER_PIXELS_PER_IMAGE].copy()
                )
        if not samples:
            return None
    return infer_band_order(np.concatenate(samples, axis=1)) or ("-",) * len(samples[0])


def open_with_band_order(image: Path, band_order: BandChoice | None) -> Scene:
    """Open an image, with the names of `common_band_order` in place of `DefaultTags`."""
    scene = open_scene(image)
    has_default_tags = isinstance(scene.bands, DefaultTags)
    return choose_bands(scene, band_order) if band_order and has_default_tags else scene


def with_resolution(imagery: ImagerySpec, resolution: float | None, dataset: Path) -> ImagerySpec:
    """Give a dataset without georeferencing the pixel size of `--resolution`, in metres.

    Raises:
        RsnasError: If `resolution` is given for a dataset that has a pixel size of its own.
    """
    if not resolution:
        return imagery
    if imagery.pixel_size:
        raise RsnasError(
            f"{dataset}: its pixel size is known ({np.mean(imagery.pixel_size):.3g} m), so "
            "--resolution does not apply; drop it"
        )
    return imagery.model_copy(update={"pixel_size": (resolution, resolution)})


def _value_type(dtype: np.dtype[Any]) -> str:
    if dtype == np.uint8:
        return "8-bit"
    return "integer" if dtype.kind in "iu" else "float"
