"""Knowledge distillation: a trained model's probabilities as soft targets for a student."""

import logging
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from rsnas.card import ImagerySpec, ModelCard
from rsnas.errors import RsnasError
from rsnas.imagery.preprocess import is_same_type
from rsnas.imagery.scene import Patch
from rsnas.inference.model import Forward, open_model
from rsnas.training.checkpoint import Checkpoint, load_checkpoint
from rsnas.training.device import autocast, autocast_dtype
from rsnas.training.losses import TEACHER_WEIGHT
from rsnas.training.recipes import trained_crop_size
from rsnas.training.validation import Predictor, predict_patch

# The largest factor by which the teacher's and the student's ranges of pixel size may lie apart.
_MAX_PIXEL_SIZE_GAP = 2
_MAX_LISTED_CHARACTERS = 80

_log = logging.getLogger(__name__)


class Teacher:
    """A trained model that predicts the student's outputs from some or all of its bands.

    Args:
        path: A checkpoint, which runs on the student's device, or an ONNX file, which runs on
            the CPU.
        student: The card of the student's data.
        device: The student's device.
        checkpoint: The teacher, if it is in memory. `path` then only names it in messages.

    Raises:
        RsnasError: If the teacher does not suit the student's data.
    """

    def __init__(
        self,
        path: Path,
        student: ModelCard,
        device: torch.device,
        *,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self._path = path
        self._card, self._forward = _load_teacher(path, device, checkpoint)
        _check_compatible(path, self._card, student)
        self._bands = _band_indices(path, self._card.imagery, student.imagery)
        self._student_mean = torch.tensor(student.mean, device=device).view(1, -1, 1, 1)
        self._student_std = torch.tensor(student.std, device=device).view(1, -1, 1, 1)
        _log.info("%s: a teacher of %d parameters", path, self._card.parameters)

    def segment(self, patch: Patch) -> NDArray[np.uint8]:
        """Return a segmenter's probabilities, scaled to 0-255, as (outputs, height, width)."""
        own_bands = Patch(patch.pixels[self._bands], patch.valid)
        try:
            return predict_patch(self._forward, self._card, own_bands)
        except torch.OutOfMemoryError as error:
            raise RsnasError(
                f"{self._path}: the GPU's memory is too small for this teacher; export it, and "
                "pass the model, which runs on the CPU"
            ) from error

    def classification_loss(self, images: Tensor, logits: Tensor) -> Tensor:
        """Return the weighted cross-entropy of a student's logits with a classifier's predictions.

        Args:
            images: The student's normalised input, of shape (batch, bands, size, size).
            logits: The student's output, of shape (batch, classes).
        """
        raw = (images * self._student_std + self._student_mean)[:, self._bands]
        if self._card.input_size != raw.shape[-1]:
            raw = F.interpolate(raw, self._card.input_size, mode="bilinear", antialias=True)
        probs = torch.from_numpy(self._forward(raw.contiguous().cpu().numpy()))
        return TEACHER_WEIGHT * F.cross_entropy(logits, probs.to(logits.device))


def _load_teacher(
    path: Path, device: torch.device, checkpoint: Checkpoint | None
) -> tuple[ModelCard, Forward]:
    if not checkpoint and path.suffix.lower() == ".onnx":
        _, card, session = open_model(path)
        return card, session.run
    net, _, card = checkpoint or load_checkpoint(path)
    if net.is_windowed:
        card = card.model_copy(update={"window": trained_crop_size(card)})
    net.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    in_mixed_precision = autocast(device, autocast_dtype(device, net))
    return card, in_mixed_precision(Predictor(net, card).run)


def _check_compatible(path: Path, teacher: ModelCard, student: ModelCard) -> None:
    """Refuse a teacher of another task, other classes, another bit depth or another scale."""
    if (teacher.task, teacher.outputs) != (student.task, student.outputs):
        outputs = ", ".join(teacher.outputs)[:_MAX_LISTED_CHARACTERS]
        raise _unsuitable(path, f"predicts {outputs} by {teacher.task}, unlike this dataset")
    if not is_same_type(teacher.imagery.values, student.imagery.values):
        raise _unsuitable(path, "takes values of another bit depth than this dataset's")
    if teacher.imagery.pixel_size and student.imagery.pixel_size:
        finest, coarsest = teacher.imagery.pixel_size
        student_finest, student_coarsest = student.imagery.pixel_size
        if max(finest / student_coarsest, student_finest / coarsest) > _MAX_PIXEL_SIZE_GAP:
            cause = f"takes pixels of {finest:.2g} to {coarsest:.2g} m, far from this dataset's"
            raise _unsuitable(path, cause)


def _band_indices(path: Path, teacher: ImagerySpec, student: ImagerySpec) -> list[int]:
    """Return the index of each of the teacher's bands among the student's."""
    if teacher.bands == student.bands:
        return list(range(len(student.bands)))
    if all(name and name in student.bands for name in teacher.bands):
        return [student.bands.index(name) for name in teacher.bands]
    raise _unsuitable(path, "takes bands that this dataset lacks")


def _unsuitable(path: Path, cause: str) -> RsnasError:
    return RsnasError(f"{path}: {cause}; train the teacher on the same dataset")
