"""An ONNX model with its card, and the steps from patches of imagery to probabilities.

Those steps are padding, test-time augmentation, window blending and quantization. Training and
export use the same functions, so their metrics are those that `rsnas segment` gets.
"""

import logging
import threading
from collections.abc import Callable, Sequence
from itertools import groupby, product
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import DTypeLike, NDArray

from rsnas.card import Kind, LabelClass, ModelCard, Thresholds
from rsnas.errors import RsnasError, first_line
from rsnas.imagery.scene import Patch
from rsnas.inference.checks import as_model_error, read_graph, smoke_test, validate_model
from rsnas.inference.session import Session, has_nvidia_gpu
from rsnas.models import BUILDINGS, BUNDLED
from rsnas.polygonize.instances import apply_threshold
from rsnas.records import Notes
from rsnas.utils.extras import install_command

# A batch of shape (N, channels, H, W).
Images = NDArray[Any]
# A forward pass, from raw pixel values to probabilities.
Forward = Callable[[Images], Images]

BUNDLED_MODEL = BUILDINGS.path  # the default
BUNDLED_MODELS = tuple(model.path for model in BUNDLED)

# Each is a number of 90-degree rotations, and a step along the columns, of which -1 is a flip.
_TTA_TRANSFORMS = tuple(product(range(4), (1, -1)))
_MAX_CAUSE_LENGTH = 200
# Rewriting a graph for bytes takes about 40 ms, which a small image would not win back.
_MIN_BYTE_GRAPH_PIXELS = 2_000_000

_log = logging.getLogger(__name__)


class OutputSpec(NamedTuple):
    """What the predictions of a model, or the pixels of a mask, stand for.

    Attributes:
        kind: Whether they show buildings or land cover.
        classes: The classes, in the order of their indices.
        thresholds: How probabilities become buildings.
        has_probabilities: False for a mask that does not say how sure it is.
        has_ids: Whether each building comes with an instance ID.
    """

    kind: Kind
    classes: tuple[LabelClass, ...]
    thresholds: Thresholds
    has_probabilities: bool = True
    has_ids: bool = False


class Model:
    """An ONNX model that has passed validation, on the CPU or a GPU.

    Args:
        path: The model's file.
        device: `cpu`, `cuda`, or `auto` for a GPU if one works.
        tta: Whether `predict` uses test-time augmentation.
        graph: The serialized model, if it was made in memory. `path` then only names it.

    Attributes:
        path: The model's file.
        card: What the model expects and predicts.
        device: Where it runs: `cpu` or `cuda`.
        notes: The device and, if a GPU was found but not used, the reason.
    """

    def __init__(
        self, path: Path, device: str = "cpu", *, tta: bool = False, graph: bytes | None = None
    ) -> None:
        graph, card, session = open_model(path, graph)
        if card.precision == "fp16":
            graph = _in_fp16(graph, card)
            session = Session(graph)
        self.path = path
        self.card = card
        self.device = "cpu"
        self.notes = Notes()
        self._session = session
        self._tta = tta
        self._byte_session = None
        self.notes.add(device=self.device)
        if device == "cuda" or (device == "auto" and has_nvidia_gpu()):
            self._move_to_cuda(graph, is_required=device == "cuda")
        # Averaging and blending need floats.
        if card.precision == "int8" and self.device == "cpu" and not (tta or card.window):
            self._byte_session = _LazyByteSession(graph)
        _log.info(
            "%s: loaded a %s model of %d parameters, on the device %s",
            path,
            card.task,
            card.parameters,
            self.device,
        )

    def predict(self, patches: Sequence[Patch], batch_size: int = 1) -> list[NDArray[np.uint8]]:
        """Segment patches of any size. Consecutive ones that pad to one shape run as one batch.

        A batch of fewer than `batch_size` is filled up, so that a GPU sees only one size.

        Returns:
            For each patch, the probabilities times 255, of shape (outputs, H, W).
        """
        predictions: list[NDArray[np.uint8]] = []
        for _, group in groupby(patches, lambda patch: _padded_shape(patch, self.card)):
            batch = list(group)
            probs = self._predict_batch(batch + batch[-1:] * (batch_size - len(batch)))
            for patch, padded in zip(batch, probs, strict=False):
                height, width = patch.valid.shape
                predictions.append(padded[:, :height, :width])
        return predictions

    def _predict_batch(self, batch: Sequence[Patch]) -> NDArray[np.uint8]:
        session = self._byte_session.session_for(batch) if self._byte_session else None
        if session is None:
            images = fill_and_pad(batch, self.card)
            return quantize(run_with_tta(self.run, images) if self._tta else self.run(images))
        pixels, valid = batch[0]
        if len(batch) == 1 and valid.shape == _padded_shape(batch[0], self.card) and valid.all():
            images = np.ascontiguousarray(pixels[None])  # most windows need no copy
        else:
            images = fill_and_pad(batch, self.card, np.uint8)
        probs = self._run(session, images)
        return probs if probs.dtype == np.uint8 else quantize(probs)

    def run(self, images: Images) -> NDArray[np.float32]:
        """Return the probabilities for a batch that `fill_and_pad` made."""
        return self._run(self._session, images)

    def _run(self, session: Session, images: Images) -> Images:
        try:
            probs = run_in_windows(session.run, self.card, images)
        except Exception as error:  # such as that of a graph that is fixed to one size
            if self.device == "cuda":
                cause = first_line(error)[-_MAX_CAUSE_LENGTH:]
                raise RsnasError(
                    f"{self.path}: failed on the GPU ({cause}); lower --threads, or use "
                    "--device cpu"
                ) from error
            raise as_model_error(error, self.path) from error
        may_overflow = self.device == "cuda" or self.card.precision == "fp16"
        if may_overflow and np.isnan(probs).any():
            raise RsnasError(
                f"{self.path}: overflows in fp16 on this imagery; run an fp32 or int8 export with "
                "--device cpu"
            )
        return probs

    def _move_to_cuda(self, graph: bytes, *, is_required: bool) -> None:
        remedy = "install the driver"
        try:
            if not has_nvidia_gpu():
                raise RuntimeError("no NVIDIA GPU or driver was found")
            remedy = f"install the CUDA libraries with {install_command('gpu')}"
            session = Session(_in_fp16(graph, self.card), "cuda")
            # Some CUDA libraries load only at the first run.
            smoke_test(self.path, session, self.card)
        except Exception as error:
            if is_required:
                raise RsnasError(
                    f"--device cuda: {first_line(error)}; use --device cpu, or {remedy}"
                ) from error
            _log.info("%s: cannot use the GPU (%s)", self.path, first_line(error))
            self.notes.add(cuda_not_used=f"{first_line(error)}; {remedy}")
        else:
            self._session = session
            self.device = "cuda"
            self.notes.add(device=self.device)


class _LazyByteSession:
    """The session of `to_byte_graph`, which is made once a model has enough to do."""

    def __init__(self, graph: bytes) -> None:
        self._graph: bytes | None = graph
        self._session: Session | None = None
        self._pixels = 0
        self._lock = threading.Lock()

    def session_for(self, batch: Sequence[Patch]) -> Session | None:
        """Return the session, if the graph and the batch suit it."""
        if any(patch.pixels.dtype != np.uint8 for patch in batch):
            return None
        with self._lock:
            self._pixels += sum(patch.valid.size for patch in batch)
            if self._graph and self._pixels >= _MIN_BYTE_GRAPH_PIXELS:
                from rsnas.inference.byte_graph import to_byte_graph  # this imports protobuf

                rewritten = to_byte_graph(self._graph)
                self._graph = None
                self._session = Session(rewritten) if rewritten else None
            return self._session


def resolve_model(path: Path) -> Path:
    """Return a bundled model's file for its name, unless that is also the name of a run folder."""
    for model in BUNDLED_MODELS:
        if path == Path(model.stem) and not any(path.glob("*.safetensors")):
            return model
    return path


def open_model(path: Path, graph: bytes | None = None) -> tuple[bytes, ModelCard, Session]:
    """Read and validate a model's file, or validate the `graph` that stands for it.

    Returns:
        The serialized graph, its card, and a CPU session that has passed the smoke test.
    """
    if graph is None:
        graph = read_graph(path)
    try:
        card = validate_model(path, graph)
        session = Session(graph)
        smoke_test(path, session, card)
    except RsnasError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise as_model_error(error, path) from error
    return graph, card, session


def fill_and_pad(
    patches: Sequence[Patch], card: ModelCard, dtype: DTypeLike = np.float32
) -> Images:
    """Stack patches that pad to one shape into a batch of a size that the model takes.

    Nodata, and the padding at the bottom and right, are filled with the band means. The model's
    normalization turns those into zero.
    """
    mean = np.array(card.mean, np.float32)[:, None, None]
    if dtype == np.uint8:
        mean = np.rint(mean).clip(0, 255).astype(np.uint8)
    images = np.empty((len(patches), len(mean), *_padded_shape(patches[0], card)), dtype)
    for image, (pixels, valid) in zip(images, patches, strict=True):
        height, width = valid.shape
        image[:, height:] = mean
        image[:, :, width:] = mean
        image[:, :height, :width] = pixels
        if not valid.all():
            np.copyto(image[:, :height, :width], mean, where=~valid)
    return images


def run_with_tta(run: Forward, images: Images) -> Images:
    """Return the mean prediction over the 4 rotations of the images, each with and without a flip.

    This is test-time augmentation with the dihedral group D4.
    """

    def predict(rotations: int, step: int) -> Images:
        augmented = np.rot90(images[..., ::step], rotations, axes=(2, 3))
        probs = run(np.ascontiguousarray(augmented))
        return np.rot90(probs, -rotations, axes=(2, 3))[..., ::step]

    total = predict(*_TTA_TRANSFORMS[0])
    for transform in _TTA_TRANSFORMS[1:]:
        total = total + predict(*transform)
    return total / np.float32(len(_TTA_TRANSFORMS))


def run_in_windows(run: Forward, card: ModelCard, images: Images) -> NDArray[np.float32]:
    """Run a net in blended windows of `card.window` pixels or, if that is None, in one pass."""
    if card.window:
        return _blend_windows(run, images, size=card.window, channels=len(card.outputs))
    return run(images)


def quantize(probs: NDArray[np.float32]) -> NDArray[np.uint8]:
    """Return probabilities times 255, rounded to bytes, in the same shape."""
    rows = probs.reshape(-1, probs.shape[-1])
    return cv2.convertScaleAbs(rows, alpha=255).astype(np.uint8, copy=False).reshape(probs.shape)


def predict_classes(card: ModelCard | OutputSpec, probs: NDArray[Any]) -> NDArray[np.uint8]:
    """Return each pixel's class index: by a threshold for buildings, and else by the argmax.

    Args:
        card: The model's card.
        probs: The probabilities times 255, of shape (outputs, H, W).
    """
    if card.kind == "buildings":
        return apply_threshold(probs[0], card.thresholds.building).view(np.uint8)
    return probs.argmax(axis=0).astype(np.uint8)


def _in_fp16(graph: bytes, card: ModelCard) -> bytes:
    """Return the graph in fp16. A GPU gains nothing from the int8 graph of a CPU."""
    import onnx  # slow to import, and needed only here

    from rsnas.inference.precision import to_fp16, without_fp16_round_trips

    # The fp16 exports of releases up to 0.4.0 still hold the round trips.
    convert = without_fp16_round_trips if card.precision == "fp16" else to_fp16
    return convert(onnx.load_from_string(graph)).SerializeToString()


def _padded_shape(patch: Patch, card: ModelCard) -> tuple[int, ...]:
    return tuple(max(side + -side % card.stride, card.window or 0) for side in patch.valid.shape)


def _blend_windows(run: Forward, images: Images, *, size: int, channels: int) -> Images:
    """Average the predictions of half-overlapping windows, weighted by a Hann window.

    The height and width of `images` are multiples of half of `size`.
    """
    height, width = images.shape[2:]
    stride = size // 2
    hann = np.sin(np.pi * (np.arange(size, dtype=np.float32) + 0.5) / size) ** 2
    weights = np.outer(hann, hann)
    weight_sums = np.zeros((height, width), np.float32)
    blended = np.zeros((len(images), channels, height, width), np.float32)
    for top in range(0, height - size + 1, stride):
        for left in range(0, width - size + 1, stride):
            rows, columns = slice(top, top + size), slice(left, left + size)
            probs = run(np.ascontiguousarray(images[..., rows, columns]))
            blended[..., rows, columns] += probs * weights
            weight_sums[rows, columns] += weights
    blended /= weight_sums
    return blended
