"""An ONNX model that gives a whole image one class."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rsnas.errors import RsnasError
from rsnas.imagery.scene import Patch
from rsnas.inference.model import Model, fill_and_pad
from rsnas.parallel import in_batches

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
