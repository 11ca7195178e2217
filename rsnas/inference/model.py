"""An ONNX model with its card."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from rsnas.card import ModelCard
from rsnas.errors import RsnasError, first_line
from rsnas.footprints.instances import reaches
from rsnas.imagery.scene import Patch
from rsnas.inference.ensembles import Run, average_turns, blend_windows
from rsnas.inference.session import Session, has_nvidia_gpu
from rsnas.inference.vetting import cannot_run, open_model, try_out

BUNDLED_MODEL = Path(__file__).parent.parent / "models" / "buildings.onnx"


def named_model(path: Path) -> Path:
    """The name "buildings" stands for the bundled model, unless it is a run's folder."""
    is_bundled = path == Path(BUNDLED_MODEL.stem) and not any(path.glob("*.safetensors"))
    return BUNDLED_MODEL if is_bundled else path


class Model:
    """`device` is auto, cpu or cuda. `turns` averages the eight flips and turns of each window."""

    def __init__(self, path: Path, device: str = "cpu", turns: bool = False) -> None:
        self.path, self._turns = path, turns
        graph, self.card, self._session = open_model(path)
        self.device, self.notes = "cpu", {"device": "cpu"}
        if device == "cuda" or (device == "auto" and has_nvidia_gpu()):
            self._move_to_cuda(graph, is_required=device == "cuda")

    def predict(self, patches: Sequence[Patch]) -> list[NDArray[np.uint8]]:
        """Probabilities times 255, as outputs by rows by columns. Like shapes run as one batch."""
        answers = []
        for (height, width), alike in groupby(patches, lambda patch: patch.valid.shape):
            images = fill_and_pad(list(alike), self.card)
            chances = average_turns(self.run, images) if self._turns else self.run(images)
            answers += list(quantise(chances)[..., :height, :width])
        return answers

    def run(self, images: NDArray[np.float32]) -> NDArray[np.float32]:
        try:
            return run_in_windows(self._session.run, self.card, images)
        except Exception as error:  # as when the graph is fixed to one size
            if self.device == "cuda":
                raise RsnasError(
                    f"{self.path}: failed on the GPU ({first_line(error)[-200:]}); lower "
                    "--threads, or use --device cpu"
                ) from error
            raise cannot_run(self.path, error) from error

    def _move_to_cuda(self, graph: bytes, is_required: bool) -> None:
        try:
            if not has_nvidia_gpu():
                raise RuntimeError("no NVIDIA GPU or driver was found")
            session = Session(self._halved(graph), "cuda")
            try_out(self.path, session, self.card)  # some libraries load only at the first run
            self._session = session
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


def run_in_windows(run: Run, card: ModelCard, images: NDArray[np.float32]) -> NDArray[np.float32]:
    """Those of the card, or whole if it names none."""
    if card.window:
        return blend_windows(run, images, len(card.outputs), card.window)
    return run(images)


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
