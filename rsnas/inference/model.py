"""Answers put together from several runs of a net.

Check a model file before any of it is run, and then against its card.

An ONNX model with its card.
"""

from collections.abc import Callable, Sequence
from itertools import groupby, product
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from rsnas.card import ONNX_CARD_KEY, ModelCard
from rsnas.errors import MAX_DOCUMENT_BYTES, MAX_MODEL_BYTES, RsnasError, first_line, require_size
from rsnas.imagery.scene import Patch
from rsnas.inference.session import INPUT_NAME, OUTPUT_NAME, Session, has_nvidia_gpu
from rsnas.polygonize.instances import apply_threshold
from rsnas.records import Notes
from rsnas.utils.paths import require_file

Images = NDArray[np.float32]  # batch, channels, rows, columns
Forward = Callable[[Images], Images]


def average_turns(run: Forward, images: Images) -> Images:
    """The mean over the four quarter turns, each also mirrored."""

    def answer(turns: int, step: int) -> Images:
        turned = np.ascontiguousarray(np.rot90(images[..., ::step], turns, axes=(2, 3)))
        return np.rot90(run(turned), -turns, axes=(2, 3))[..., ::step]

    first, *others = product(range(4), (1, -1))
    return sum((answer(*view) for view in others), answer(*first)) / np.float32(8)


def blend_windows(run: Forward, images: Images, outputs: int, size: int) -> Images:
    """Fade half-overlapping windows into each other. Sides are multiples of size/2."""
    fade = np.sin(np.pi * (np.arange(size, dtype=np.float32) + 0.5) / size) ** 2
    weight, totals = np.outer(fade, fade), np.zeros(images.shape[2:], np.float32)
    blended = np.zeros((len(images), outputs, *images.shape[2:]), np.float32)
    starts = [range(0, side - size + 1, size // 2) for side in images.shape[2:]]
    for top, left in product(*starts):
        rows, columns = slice(top, top + size), slice(left, left + size)
        probs = run(np.ascontiguousarray(images[..., rows, columns]))
        blended[..., rows, columns] += probs * weight
        totals[rows, columns] += weight
    blended /= totals
    return blended


_REMEDY = "make the model with rsnas export"
_ROUNDING = 0.01


def open_model(path: Path) -> tuple[bytes, ModelCard, Session]:
    """The file's graph, its card, and a session on the CPU that has answered as the card says."""
    require_file(path)
    if path.is_dir():
        raise RsnasError(f"{path}: is a folder; make a model of a run with rsnas export")
    require_size(path, MAX_MODEL_BYTES, _REMEDY)
    graph = path.read_bytes()
    try:
        card = _read_card(path, Session(graph, is_optimised=False))
        session = Session(graph)
        try_out(path, session, card)
    except RsnasError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise cannot_run(path, error) from error
    return graph, card, session


def cannot_run(path: Path, error: Exception) -> RsnasError:
    cause = first_line(error).split(" : ")[-1][:200]
    if "external" in str(error).lower() or "no-outside-files" in str(error):
        cause = "it takes weights from other files, which are never read"
    return RsnasError(f"{path}: not an ONNX model that can run ({cause}); {_REMEDY}")


def _read_card(path: Path, session: Session) -> ModelCard:
    text = session.metadata.get(ONNX_CARD_KEY)
    if text is None or len(text) > MAX_DOCUMENT_BYTES:
        raise RsnasError(f"{path}: has no rsnas model card; {_REMEDY}")
    card = ModelCard.from_json(text, path)
    if list(session.inputs) != [INPUT_NAME] or OUTPUT_NAME not in session.outputs:
        raise _mismatch(path, f"it does not turn '{INPUT_NAME}' into '{OUTPUT_NAME}'")
    channels = session.inputs[INPUT_NAME][1:2]
    if channels and isinstance(channels[0], int) and channels[0] != len(card.mean):
        raise _mismatch(path, f"it takes {channels[0]} bands, not {len(card.mean)}")
    return card


def try_out(path: Path, session: Session, card: ModelCard) -> None:
    """One small blank image shows a wrong shape, and weights that damage has made NaN."""
    side = card.input_size or card.window or card.size_multiple
    blank = np.empty((1, len(card.mean), side, side), np.float32)
    blank[:] = np.reshape(card.mean, (-1, 1, 1))
    probs = session.run(blank)
    wanted = (1, len(card.outputs), *([side, side] if card.task == "segmentation" else []))
    if probs.shape != wanted:
        raise _mismatch(path, f"it answers in the shape {probs.shape}, not {wanted}")
    if not ((probs >= -_ROUNDING) & (probs <= 1 + _ROUNDING)).all():
        raise _mismatch(path, "its answers are not probabilities")


def _mismatch(path: Path, cause: str) -> RsnasError:
    return RsnasError(f"{path}: its graph does not match its card ({cause}); export it again")


BUNDLED_MODEL = Path(__file__).parent.parent / "models" / "buildings.onnx"


def resolve_model(path: Path) -> Path:
    """The name "buildings" stands for the bundled model, unless it is a run's folder."""
    is_bundled = path == Path(BUNDLED_MODEL.stem) and not any(path.glob("*.safetensors"))
    return BUNDLED_MODEL if is_bundled else path


class Model:
    """`device` is auto, cpu or cuda. `tta` averages the eight flips and turns of each window."""

    def __init__(self, path: Path, device: str = "cpu", *, tta: bool = False) -> None:
        self.path, self._tta = path, tta
        graph, self.card, self._session = open_model(path)
        self.device, self.notes = "cpu", Notes({"device": "cpu"})
        if device == "cuda" or (device == "auto" and has_nvidia_gpu()):
            self._move_to_cuda(graph, is_required=device == "cuda")

    def predict(self, patches: Sequence[Patch]) -> list[NDArray[np.uint8]]:
        """Probabilities times 255, as outputs by rows by columns. Like shapes run as one batch."""
        answers = []
        for (height, width), alike in groupby(patches, lambda patch: patch.valid.shape):
            images = fill_and_pad(list(alike), self.card)
            probs = average_turns(self.run, images) if self._tta else self.run(images)
            answers += list(quantize(probs)[..., :height, :width])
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
            self.device = self.notes.facts["device"] = "cuda"
        except Exception as error:
            if is_required:
                raise RsnasError(
                    f"--device cuda: {first_line(error)}; install the driver, CUDA 13 and cuDNN 9, "
                    "or use --device cpu"
                ) from error
            self.notes.facts["cuda_not_used"] = first_line(error)

    def _halved(self, graph: bytes) -> bytes:
        if self.card.precision != "fp32":
            return graph
        import onnx  # slow to import, and needed only here

        from rsnas.inference.precision import to_fp16

        return to_fp16(onnx.load_from_string(graph)).SerializeToString()


def run_in_windows(
    run: Forward, card: ModelCard, images: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Those of the card, or whole if it names none."""
    if card.window:
        return blend_windows(run, images, len(card.outputs), card.window)
    return run(images)


def fill_and_pad(patches: Sequence[Patch], card: ModelCard) -> NDArray[np.float32]:
    """Patches of one shape as a batch, with the band means wherever there is no imagery."""
    height, width = patches[0].valid.shape
    mean = np.array(card.mean, np.float32)[:, None, None]
    shape = (max(side + -side % card.stride, card.window or 0) for side in (height, width))
    images = np.empty((len(patches), len(mean), *shape), np.float32)
    images[..., height:, :], images[..., width:] = mean, mean
    for image, (pixels, valid) in zip(images[..., :height, :width], patches, strict=True):
        image[:] = pixels
        if not valid.all():
            np.copyto(image, mean, where=~valid)
    return images


def quantize(probs: NDArray[np.float32]) -> NDArray[np.uint8]:
    rows = probs.reshape(-1, probs.shape[-1])
    return cv2.convertScaleAbs(rows, alpha=255).astype(np.uint8, copy=False).reshape(probs.shape)


def predict_classes(card: ModelCard, probs: NDArray[Any]) -> NDArray[np.uint8]:
    if card.kind == "buildings":
        return apply_threshold(probs[0], card.thresholds.building).view(np.uint8)
    return probs.argmax(axis=0).astype(np.uint8)
