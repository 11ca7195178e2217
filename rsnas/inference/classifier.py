"""An ONNX model that gives a whole image one class."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import count, islice, takewhile
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rsnas.errors import RsnasError
from rsnas.imagery.chips import opening_many, read_image
from rsnas.imagery.preprocess import BandChoice
from rsnas.imagery.scene import Patch
from rsnas.inference.model import Model, fill_and_pad
from rsnas.records import Failure, Notes, attempt
from rsnas.utils.paths import Source
from rsnas.utils.threads import available_cores, in_batches, map_ahead

# Batches of about this many pixels stay in a core's cache. A GPU wants them far larger.
_BATCH_PIXELS = {"cpu": 2**16, "cuda": 2**21}
_MAX_BATCH = 256


class Classifier:
    def __init__(self, model: Model) -> None:
        self._model, self.path, self.card, card = model, model.path, model.card, model.card
        if card.task != "classification" or not card.input_size or not card.image_size:
            raise RsnasError(
                f"{self.path}: is a segmentation model, not a classifier; run rsnas segment"
            )
        self.notes = model.notes
        self.input_size, self.image_size = card.input_size, card.image_size
        self.batch_size = min(max(_BATCH_PIXELS[model.device] // self.input_size**2, 1), _MAX_BATCH)

    def classify(self, squares: Sequence[Patch]) -> NDArray[np.float32]:
        """Probabilities, as images by classes, of patches that are `input_size` a side."""
        if not squares:
            return np.empty((0, len(self.card.classes)), np.float32)
        batches = in_batches(squares, self.batch_size)
        return np.concatenate([self._model.run(fill_and_pad(each, self.card)) for each in batches])


_MAX_SHARE_PIXELS = 3 * 2**19  # that a thread reads before it runs them
_MAX_REDUCTION = 8  # beyond this, an image is likelier a scene than a picture of one class


class ImagePrediction(NamedTuple):
    """A classifier's output for one image."""

    source: Source
    probs: NDArray[np.float32]  # one for each class
    nodata_fraction: float
    notes: Notes


def predict_images(
    model: Classifier,
    sources: Iterable[Source],
    bands: BandChoice | None = None,
    threads: int | None = None,
) -> Iterator[ImagePrediction | Failure]:
    """Classify images, and yield the predictions in order.

    Each thread both reads and runs its share of the images, so no core waits for another.
    """

    def predict(share: list[Source]) -> list[ImagePrediction | Failure]:
        with opening_many():
            images = [attempt(partial(_read, model, bands), source) for source in share]
        readable = [image for image in images if not isinstance(image, Failure)]
        probs = iter(model.classify([image.patch for image in readable]))
        return [
            image if isinstance(image, Failure) else _prediction(image, next(probs))
            for image in images
        ]

    threads = threads or available_cores()
    with closing(map_ahead(predict, _shares(sources, model, threads), threads)) as shares:
        for share in shares:
            yield from share


def _shares(paths: Iterable[Source], model: Classifier, threads: int) -> Iterator[list[Source]]:
    """Small at first, so that a few images reach every core. Long ones contend less for the GIL."""
    remaining, most = iter(paths), _MAX_SHARE_PIXELS // model.input_size**2 // model.batch_size
    sizes = (model.batch_size * max(min(turn // threads + 1, most), 1) for turn in count())
    return takewhile(bool, (list(islice(remaining, size)) for size in sizes))


class _Image(NamedTuple):
    source: Source
    patch: Patch
    nodata_fraction: float
    notes: Notes


def _read(model: Classifier, bands: BandChoice | None, source: Source) -> _Image:
    patch, shape, notes = read_image(source, model.card.imagery, model.input_size, bands)
    valid_pixels = int(np.count_nonzero(patch.valid))
    if not valid_pixels:
        raise RsnasError(f"{source}: is all nodata; check the file and its nodata value")
    if min(shape) > _MAX_REDUCTION * model.image_size:
        notes.warn("far larger than the training images; --grid classifies it cell by cell")
    if "stretched" in notes.facts:
        notes.warn("not of the model's type, so its brightness is guessed; convert the images")
    return _Image(source, patch, 1 - valid_pixels / patch.valid.size, notes)


def _prediction(image: _Image, probs: NDArray[np.float32]) -> ImagePrediction | Failure:
    if not np.isfinite(probs).all():
        error = f"{image.source}: its values overflow the model; check its nodata value"
        return Failure(input=str(image.source), error=error)
    return ImagePrediction(image.source, probs, image.nodata_fraction, image.notes)
