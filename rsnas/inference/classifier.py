"""An ONNX model that gives a whole image one class."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import count, islice, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt

from rsnas.card import Device
from rsnas.errors import RsnasError, UsageError
from rsnas.imagery.chips import opening_many, read_image
from rsnas.imagery.open import is_scene
from rsnas.imagery.preprocess import BandChoice
from rsnas.imagery.scene import Patch
from rsnas.inference.model import Model, fill_and_pad
from rsnas.records import Record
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


@dataclass(frozen=True)
class ClassifyOptions:
    bands: BandChoice | None = None
    device: Device = "auto"
    threads: PositiveInt | None = None


class Answer(NamedTuple):
    path: Path
    probs: NDArray[np.float32] | RsnasError | OSError
    notes: Record


def predict_images(
    model: Classifier, paths: Iterable[Path], options: ClassifyOptions
) -> Iterator[Answer]:
    """In order. Each thread reads some images and runs them, so no core waits for another."""

    def answer(batch: list[Path]) -> list[Answer]:
        with opening_many():
            read = [_read(model, path, options.bands) for path in batch]
        probs = iter(model.classify([patch for patch, _ in read if isinstance(patch, Patch)]))
        return [
            Answer(path, _checked(path, next(probs)) if isinstance(patch, Patch) else patch, notes)
            for path, (patch, notes) in zip(batch, read, strict=True)
        ]

    threads = options.threads or available_cores()
    with closing(map_ahead(answer, _shares(paths, model, threads), threads)) as batches:
        for batch in batches:
            yield from batch


def _shares(paths: Iterable[Path], model: Classifier, threads: int) -> Iterator[list[Path]]:
    """Small at first, so that a few images reach every core. Long ones contend less for the GIL."""
    remaining, most = iter(paths), _MAX_SHARE_PIXELS // model.input_size**2 // model.batch_size
    sizes = (model.batch_size * max(min(turn // threads + 1, most), 1) for turn in count())
    return takewhile(bool, (list(islice(remaining, size)) for size in sizes))


def _read(
    model: Classifier, path: Path, bands: BandChoice | None
) -> tuple[Patch | RsnasError | OSError, Record]:
    try:
        patch, notes = read_image(path, model.card.imagery, model.input_size, bands)
        if not (imagery := int(np.count_nonzero(patch.valid))):
            raise RsnasError(f"{path}: is all nodata; check the file and its nodata value")
    except UsageError:
        raise
    except (RsnasError, OSError) as error:
        if isinstance(error, RsnasError) and path.is_dir() and not is_scene(path):
            return RsnasError(f"{path}: the folder holds no images; check the path"), {}
        return error, {}
    if imagery < patch.valid.size:
        notes["nodata_share"] = 1 - imagery / patch.valid.size
    if min(notes.pop("shape")) > _MAX_REDUCTION * model.image_size:
        notes["warning"] = "far larger than the training images; --grid classifies it cell by cell"
    elif "stretched" in notes:
        notes["warning"] = (
            "not of the model's type, so its brightness is guessed; convert the images"
        )
    return patch, notes


def _checked(path: Path, probs: NDArray[np.float32]) -> NDArray[np.float32] | RsnasError:
    if np.isfinite(probs).all():
        return probs
    return RsnasError(f"{path}: its values overflow the model; check its nodata value")
