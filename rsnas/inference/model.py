"""An ONNX model with its card."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from rsnas.card import ONNX_CARD_KEY, ModelCard
from rsnas.errors import RsnasError, first_line
from rsnas.files import require_file
from rsnas.footprints.instances import reaches
from rsnas.imagery.scene import Patch
from rsnas.inference.ensembles import average_turns, blend_windows
from rsnas.inference.session import Session, has_nvidia_gpu

BUNDLED_MODEL = Path(__file__).parent.parent / "models" / "buildings.onnx"


class Model:
    """`device` is auto, cpu or cuda. `turns` averages the eight flips and turns of each window."""

    def __init__(self, path: Path, device: str = "cpu", turns: bool = False) -> None:
        self.path, self._turns = path, turns
        require_file(path)
        if path.is_dir():
            raise RsnasError(f"{path}: is a folder; make a model of a run with rsnas export")
        graph = path.read_bytes()
        try:
            self._session = Session(graph)
        except Exception as error:  # ONNX Runtime's errors share no base class
            cause = first_line(error).split(" : ")[-1]
            raise RsnasError(
                f"{path}: not an ONNX model that can run ({cause}); make one with rsnas export"
            ) from error
        if ONNX_CARD_KEY not in self._session.metadata:
            raise RsnasError(f"{path}: has no rsnas model card; make the model with rsnas export")
        self.card = ModelCard.from_json(self._session.metadata[ONNX_CARD_KEY], path)
        self.device, self.notes = "cpu", {"device": "cpu"}
        if device == "cuda" or (device == "auto" and has_nvidia_gpu()):
            self._move_to_cuda(graph, is_required=device == "cuda")

    def predict(self, patches: Sequence[Patch]) -> list[NDArray[np.uint8]]:
        """Probabilities times 255, as outputs by rows by columns. Like shapes run as one batch."""
        answers = []
        for (height, width), alike in groupby(patches, lambda patch: patch.valid.shape):
            images = fill_and_pad(list(alike), self.card)
            chances = average_turns(self._run, images) if self._turns else self._run(images)
            answers += list(quantise(chances)[..., :height, :width])
        return answers

    def _run(self, images: NDArray[np.float32]) -> NDArray[np.float32]:
        if self.card.window:
            return blend_windows(
                self._session.run, images, len(self.card.outputs), self.card.window
            )
        return self._session.run(images)

    def _move_to_cuda(self, graph: bytes, is_required: bool) -> None:
        try:
            if not has_nvidia_gpu():
                raise RuntimeError("no NVIDIA GPU or driver was found")
            self._session = Session(self._halved(graph), "cuda")
            self.device = self.notes["device"] = "cuda"
        except Exception as error:
            if is_required:
                raise RsnasError(
                    f"--device cuda: {first_line(error)}; install the driver, CUDA 13 and cuDNN 9, "
                    "or use --device cpu"
                ) from error
            self.notes["cuda_not_used"] = first_line(error)

    def _halved(self, graph: bytes) -> bytes:
        if self.card.precision != "fp32":
            return graph
        import onnx  # slow to import, and needed only here

        from rsnas.inference.precision import to_fp16

        return to_fp16(onnx.load_from_string(graph)).SerializeToString()


def fill_and_pad(patches: Sequence[Patch], card: ModelCard) -> NDArray[np.float32]:
    """Patches of one shape as a batch, with the band means wherever there is no imagery."""
    height, width = patches[0].valid.shape
    mean = np.array(card.mean, np.float32)[:, None, None]
    shape = (max(side + -side % card.step, card.window or 0) for side in (height, width))
    images = np.empty((len(patches), len(mean), *shape), np.float32)
    images[..., height:, :], images[..., width:] = mean, mean
    for image, (pixels, valid) in zip(images[..., :height, :width], patches, strict=True):
        image[:] = pixels
        if not valid.all():
            np.copyto(image, mean, where=~valid)
    return images


def quantise(chances: NDArray[np.float32]) -> NDArray[np.uint8]:
    rows = chances.reshape(-1, chances.shape[-1])
    return cv2.convertScaleAbs(rows, alpha=255).astype(np.uint8, copy=False).reshape(chances.shape)


def choose_classes(card: ModelCard, chances: NDArray[Any]) -> NDArray[np.uint8]:
    if card.kind == "buildings":
        return reaches(chances[0], card.thresholds.building).view(np.uint8)
    return chances.argmax(axis=0).astype(np.uint8)
