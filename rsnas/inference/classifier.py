"""Image classification: one class for each whole image, in batches and on several threads."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import count, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rsnas.errors import RsnasError
from rsnas.imagery.bands import BandChoice
from rsnas.imagery.chips import read_image, shared_gdal_env
from rsnas.imagery.grid import Grid
from rsnas.imagery.scene import Patch
from rsnas.inference.model import Model, fill_and_pad
from rsnas.records import Failure, Notes, attempt
from rsnas.utils.paths import Source
from rsnas.utils.threads import available_cores, in_batches, map_ahead

# Batches of about this many pixels stay in a core's cache. A GPU wants them far larger.
_BATCH_PIXELS = {"cpu": 2**16, "cuda": 2**21}
_MAX_BATCH_SIZE = 256
# The most pixels that a thread reads before it runs the model on them.
_MAX_CHUNK_PIXELS = 3 * 2**19
# An image that is this many times wider than the training images is probably a whole scene.
_MAX_DOWNSCALING = 8
# Beyond this factor from the training images' side on the ground, an image shows other things.
_MAX_EXTENT_FACTOR = 5

_log = logging.getLogger(__name__)


class Classifier:
    """A model that gives a whole image one class.

    Attributes:
        path: The model's file.
        card: What the model expects and predicts.
        notes: The device that it runs on.
        input_size: The side of its input, in pixels.
        image_size: The usual side of its training images, before they were resized.
        batch_size: The number of images in one forward pass.

    Raises:
        RsnasError: If `model` is a segmentation model.
    """

    def __init__(self, model: Model) -> None:
        card = model.card
        if card.task != "classification" or not card.input_size or not card.image_size:
            raise RsnasError(
                f"{model.path}: is a segmentation model, not a classifier; run rsnas segment"
            )
        self._model = model
        self.path = model.path
        self.card = card
        self.notes = model.notes
        self.input_size = card.input_size
        self.image_size = card.image_size
        images_in_cache = _BATCH_PIXELS[model.device] // self.input_size**2
        self.batch_size = min(max(images_in_cache, 1), _MAX_BATCH_SIZE)
        _log.debug("%s: batches of %d images of %d px", self.path, self.batch_size, self.input_size)

    def require_extent(self, source: Source, meters: float, remedy: str) -> None:
        """Refuse an image or a cell whose side on the ground is far from the training images'."""
        if self.card.imagery.pixel_size is None:
            return
        least, most = (self.image_size * side for side in self.card.imagery.pixel_size)
        if not least / _MAX_EXTENT_FACTOR <= meters <= most * _MAX_EXTENT_FACTOR:
            raise RsnasError(
                f"{source}: the model learned from images {np.clip(meters, least, most):.4g} m "
                f"wide, and cannot classify {meters:.4g} m as one; {remedy}"
            )

    def classify(self, chips: Sequence[Patch]) -> NDArray[np.float32]:
        """Return the probabilities, of shape (N, classes), for chips of `input_size` a side."""
        if not chips:
            return np.empty((0, len(self.card.classes)), np.float32)
        batches = in_batches(chips, self.batch_size)
        probs = [self._model.run(fill_and_pad(batch, self.card)) for batch in batches]
        return np.concatenate(probs)


class ImagePrediction(NamedTuple):
    """A classifier's output for one image.

    Attributes:
        source: The image.
        grid: Its own grid.
        chip: What the model saw.
        probs: The probability of each class.
        nodata_fraction: The fraction of the image that is nodata.
        notes: How the image was preprocessed, and any warnings.
    """

    source: Source
    grid: Grid
    chip: Patch
    probs: NDArray[np.float32]
    nodata_fraction: float
    notes: Notes


def predict_images(
    classifier: Classifier,
    sources: Iterable[Source],
    *,
    bands: BandChoice | None = None,
    white_level: float | None = None,
    threads: int | None = None,
) -> Iterator[ImagePrediction | Failure]:
    """Classify images, and yield the predictions in order.

    Each thread both reads and runs its chunk of the images, so no core waits for another.
    """
    threads = threads or available_cores()
    read = partial(_read, classifier, bands, white_level)
    predict = partial(_predict_chunk, classifier, read)
    chunks = _growing_chunks(sources, classifier, threads)
    with closing(map_ahead(predict, chunks, threads)) as predicted_chunks:
        for predictions in predicted_chunks:
            yield from predictions


class _Image(NamedTuple):
    """An image that has been read and resized for the classifier."""

    source: Source
    grid: Grid
    chip: Patch
    nodata_fraction: float
    notes: Notes


def _growing_chunks(
    sources: Iterable[Source], classifier: Classifier, threads: int
) -> Iterator[list[Source]]:
    """Yield chunks that grow by one batch each time that every thread has had one.

    Small chunks spread a few images over every core. Large ones contend less for the GIL.
    """
    remaining = iter(sources)
    max_batches = _MAX_CHUNK_PIXELS // classifier.input_size**2 // classifier.batch_size
    for index in count():
        batches = max(min(index // threads + 1, max_batches), 1)
        chunk = list(islice(remaining, batches * classifier.batch_size))
        if not chunk:
            return
        yield chunk


def _predict_chunk(
    classifier: Classifier, read: Callable[[Source], _Image], chunk: list[Source]
) -> list[ImagePrediction | Failure]:
    with shared_gdal_env():
        images = [attempt(read, source) for source in chunk]
    chips = [image.chip for image in images if not isinstance(image, Failure)]
    probs = iter(classifier.classify(chips))
    return [
        image if isinstance(image, Failure) else _prediction(image, next(probs)) for image in images
    ]


def _read(
    classifier: Classifier, bands: BandChoice | None, white_level: float | None, source: Source
) -> _Image:
    chip, grid, notes = read_image(
        source, classifier.card.imagery, classifier.input_size, bands=bands, white_level=white_level
    )
    valid_pixels = int(np.count_nonzero(chip.valid))
    if not valid_pixels:
        raise RsnasError(f"{source}: is all nodata; check the file and its nodata value")
    if classifier.card.imagery.pixel_size and grid.pixel_size:
        meters = math.sqrt(grid.width * grid.height * math.prod(grid.pixel_size))
        remedy = "use --grid for a larger scene, or train on images like it"
        classifier.require_extent(source, meters, remedy=remedy)
    elif min(grid.window.shape) > _MAX_DOWNSCALING * classifier.image_size:
        notes.warn("far larger than the training images; --grid classifies it cell by cell")
    nodata_fraction = 1 - valid_pixels / chip.valid.size
    return _Image(source, grid, chip, nodata_fraction=nodata_fraction, notes=notes)


def _prediction(image: _Image, probs: NDArray[np.float32]) -> ImagePrediction | Failure:
    if not np.isfinite(probs).all():
        error = f"{image.source}: its values overflow the model; check its nodata value"
        return Failure(input=str(image.source), error=error)
    source, grid, chip, nodata_fraction, notes = image
    return ImagePrediction(
        source, grid, chip, probs=probs, nodata_fraction=nodata_fraction, notes=notes
    )
