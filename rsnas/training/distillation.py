"""Distillation: a larger model's answers, as a second target."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from rsnas.card import ModelCard
from rsnas.errors import RsnasError
from rsnas.imagery.preprocess import is_same_type
from rsnas.imagery.scene import Patch
from rsnas.inference.model import Forward, open_model
from rsnas.training.checkpoint import load_checkpoint
from rsnas.training.device import fast_precision
from rsnas.training.losses import TEACHER_WEIGHT
from rsnas.training.validation import Predictor, predict_patch

_SCALE = 2  # the factor by which the two ranges of pixel size may lie apart


class Teacher:
    """From a run folder, which runs where the student does, or from an ONNX file."""

    def __init__(self, path: Path, student: ModelCard, device: torch.device) -> None:
        self._path, is_onnx = path, path.suffix.lower() == ".onnx"
        self._card, self._run = _from_onnx(path) if is_onnx else _from_run(path, device)
        self._bands = _shared_bands(path, self._card, student)
        self._mean, self._std = (
            torch.tensor(values, device=device).view(1, -1, 1, 1)
            for values in (student.mean, student.std)
        )

    def answer(self, patch: Patch) -> NDArray[np.uint8]:
        """A segmenter's probabilities for a whole example."""
        own = Patch(patch.pixels[self._bands], patch.valid)
        try:
            return predict_patch(self._run, self._card, own)
        except torch.OutOfMemoryError as error:
            raise RsnasError(
                f"{self._path}: the GPU's memory is too small for this teacher; export it, and "
                "pass the model, which runs on the CPU"
            ) from error

    def loss(self, images: Tensor, logits: Tensor) -> Tensor:
        """Cross-entropy with a classifier's probabilities."""
        raw = (images * self._std + self._mean)[:, self._bands]
        if self._card.input_size != raw.shape[-1]:
            raw = F.interpolate(raw, self._card.input_size, mode="bilinear", antialias=True)
        probs = torch.from_numpy(self._run(raw.contiguous().cpu().numpy()))
        return TEACHER_WEIGHT * F.cross_entropy(logits, probs.to(logits.device))


def _from_onnx(path: Path) -> tuple[ModelCard, Forward]:
    _, card, session = open_model(path)
    return card, session.run


def _from_run(path: Path, device: torch.device) -> tuple[ModelCard, Forward]:
    net, _, card = load_checkpoint(path)
    if net.is_windowed:
        card = card.model_copy(update={"window": card.provenance["recipe"]["crop_size"]})
    predictor = Predictor(net.to(device, memory_format=torch.channels_last), card)  # type: ignore[call-overload]
    precision = fast_precision(device, net)
    mixed = torch.autocast(device.type, precision, enabled=precision != torch.float32)
    return card, mixed(predictor.run)


def _shared_bands(path: Path, teacher: ModelCard, student: ModelCard) -> list[int]:
    """Where the teacher's bands are among the student's. Refuses a teacher of another job."""
    wanted, own = teacher.imagery.bands, student.imagery.bands
    sizes, own_sizes = teacher.imagery.pixel_size, student.imagery.pixel_size
    if (teacher.task, teacher.outputs) != (student.task, student.outputs):
        cause = f"predicts {', '.join(teacher.outputs)[:80]} by {teacher.task}, unlike this dataset"
    elif not is_same_type(teacher.imagery.values, student.imagery.values):
        cause = "takes values of another bit depth than this dataset's"
    elif sizes and own_sizes and max(sizes[0] / own_sizes[1], own_sizes[0] / sizes[1]) > _SCALE:
        cause = f"knows pixels of {sizes[0]:.2g} to {sizes[1]:.2g} m, far from this dataset's"
    elif wanted == own:
        return list(range(len(own)))
    elif all(name and name in own for name in wanted):
        return [own.index(name) for name in wanted]
    else:
        cause = "takes bands that this dataset lacks"
    raise RsnasError(f"{path}: {cause}; train the teacher on the same dataset")
