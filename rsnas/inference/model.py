"""An ONNX model with its card, and the steps from patches of imagery to probabilities.

Those steps are padding, test-time augmentation, window blending and quantization. Training and
export use the same functions, so their metrics are those that `rsnas segment` gets.
"""

import logging
from collections.abc import Callable, Sequence
from itertools import groupby, product
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from rsnas.card import Kind, LabelClass, ModelCard, Thresholds
from rsnas.errors import RsnasError, first_line
from rsnas.imagery.scene import Patch
from rsnas.inference.checks import as_model_error, read_graph, smoke_test, validate_model
from rsnas.inference.session import Session, has_nvidia_gpu
from rsnas.polygonize.instances import apply_threshold
from rsnas.records import Notes

# A batch of shape (N, channels, H, W).
Images = NDArray[np.float32]
# A forward pass, from raw pixel values to probabilities.
Forward = Callable[[Images], Images]

_BUNDLED_FOLDER = Path(__file__).parent.parent / "models"
BUNDLED_MODEL = _BUNDLED_FOLDER / "buildings.onnx"  # the default
BUNDLED_MODELS = (BUNDLED_MODEL, _BUNDLED_FOLDER / "buildings-large.onnx")

# Each is a number of 90-degree rotations, and a step along the columns, of which -1 is a flip.
_TTA_TRANSFORMS = tuple(product(range(4), (1, -1)))
_MAX_CAUSE_LENGTH = 200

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
        self.notes.add(device=self.device)
        if device == "cuda" or (device == "auto" and has_nvidia_gpu()):
            self._move_to_cuda(graph, is_required=device == "cuda")
        _log.info(
            "%s: loaded a %s model of %d parameters, on the device %s",
            path,
            card.task,
            card.parameters,
            self.device,
        )

    def predict(self, patches: Sequence[Patch]) -> list[NDArray[np.uint8]]:
        """Segment patches of any size. Consecutive patches of one shape run as one batch.

        Returns:
            For each patch, the probabilities times 255, of shape (outputs, H, W).
        """
        predictions: list[NDArray[np.uint8]] = []
        for (height, width), batch in groupby(patches, lambda patch: patch.valid.shape):
            images = fill_and_pad(list(batch), self.card)
            probs = run_with_tta(self.run, images) if self._tta else self.run(images)
            predictions.extend(quantize(probs)[..., :height, :width])
        return predictions

    def run(self, images: Images) -> NDArray[np.float32]:
        """Return the probabilities for a batch that `fill_and_pad` made."""
        try:
            probs = run_in_windows(self._session.run, self.card, images)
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
        try:
            if not has_nvidia_gpu():
                raise RuntimeError("no NVIDIA GPU or driver was found")
            session = Session(_in_fp16(graph, self.card), "cuda")
            # Some CUDA libraries load only at the first run.
            smoke_test(self.path, session, self.card)
        except Exception as error:
            if is_required:
                raise RsnasError(
                    f"--device cuda: {first_line(error)}; install the driver, CUDA 13 and cuDNN 9, "
                    "or use --device cpu"
                ) from error
            _log.info("%s: cannot use the GPU (%s)", self.path, first_line(error))
            self.notes.add(cuda_not_used=first_line(error))
        else:
            self._session = session
            self.device = "cuda"
            self.notes.add(device=self.device)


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


def fill_and_pad(patches: Sequence[Patch], card: ModelCard) -> Images:
    """Stack patches of one shape into a batch of a size that the model takes.

    Nodata, and the padding at the bottom and right, are filled with the band means. The model's
    normalization turns those into zero.
    """
    height, width = patches[0].valid.shape
    mean = np.array(card.mean, np.float32)[:, None, None]
    padded_shape = (_padded_side(height, card), _padded_side(width, card))
    images = np.empty((len(patches), len(mean), *padded_shape), np.float32)
    images[..., height:, :] = mean
    images[..., width:] = mean
    for image, (pixels, valid) in zip(images[..., :height, :width], patches, strict=True):
        image[:] = pixels
        if not valid.all():
            np.copyto(image, mean, where=~valid)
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


def _padded_side(side: int, card: ModelCard) -> int:
    rounded_up = side + -side % card.stride
    return max(rounded_up, card.window or 0)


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
