"""Check that an ONNX file is an rsnas model: first without running it, then with a smoke test."""

from pathlib import Path

import numpy as np

from rsnas.card import ONNX_CARD_KEY, ModelCard
from rsnas.errors import MAX_DOCUMENT_BYTES, MAX_MODEL_BYTES, RsnasError, first_line, require_size
from rsnas.inference.session import EXTERNAL_DATA_FOLDER, INPUT_NAME, OUTPUT_NAME, Session
from rsnas.utils.paths import require_file

_REMEDY = "make the model with rsnas export"
# How far rounding in fp16 or int8 may take a probability outside [0, 1].
_PROBABILITY_TOLERANCE = 0.01
_MAX_CAUSE_LENGTH = 200


def read_graph(path: Path) -> bytes:
    """Return the content of a model's file, unless it is a folder or too large to be a model."""
    require_file(path)
    if path.is_dir():
        raise RsnasError(f"{path}: is a folder; make a model of a run with rsnas export")
    require_size(path, MAX_MODEL_BYTES, _REMEDY)
    return path.read_bytes()


def validate_model(path: Path, graph: bytes) -> ModelCard:
    """Return a model's card, after checking the graph's inputs and outputs against it.

    No part of the graph is run.

    Args:
        path: The model's file, for messages.
        graph: Its content.
    """
    session = Session(graph, optimize=False)
    text = session.metadata.get(ONNX_CARD_KEY)
    if text is None or len(text) > MAX_DOCUMENT_BYTES:
        raise RsnasError(f"{path}: has no rsnas model card; {_REMEDY}")
    card = ModelCard.from_json(text, path)
    if list(session.inputs) != [INPUT_NAME] or OUTPUT_NAME not in session.outputs:
        raise _mismatch_error(path, f"it does not turn '{INPUT_NAME}' into '{OUTPUT_NAME}'")
    input_shape = session.inputs[INPUT_NAME]
    bands = input_shape[1] if len(input_shape) > 1 else None
    if isinstance(bands, int) and bands != len(card.mean):
        raise _mismatch_error(path, f"it takes {bands} bands, not {len(card.mean)}")
    return card


def smoke_test(path: Path, session: Session, card: ModelCard) -> None:
    """Run a model on one small blank image, and check the output against its card.

    That is enough to show a wrong output shape, and weights that damage has made NaN.
    """
    side = card.input_size or card.window or card.size_multiple
    blank = np.empty((1, len(card.mean), side, side), np.float32)
    blank[:] = np.reshape(card.mean, (-1, 1, 1))
    probs = session.run(blank)
    spatial_shape = (side, side) if card.task == "segmentation" else ()
    expected = (1, len(card.outputs), *spatial_shape)
    if probs.shape != expected:
        raise _mismatch_error(path, f"its output has the shape {probs.shape}, not {expected}")
    is_in_range = (probs >= -_PROBABILITY_TOLERANCE) & (probs <= 1 + _PROBABILITY_TOLERANCE)
    if not is_in_range.all():
        raise _mismatch_error(path, "its outputs are not probabilities in [0, 1]")


def as_model_error(error: Exception, path: Path) -> RsnasError:
    """Turn an error of ONNX Runtime into one line with the file, the cause and the remedy."""
    if "external" in str(error).lower() or EXTERNAL_DATA_FOLDER.name in str(error):
        cause = "it takes weights from other files, which are never read"
    else:
        cause = first_line(error).split(" : ")[-1][:_MAX_CAUSE_LENGTH]
    return RsnasError(f"{path}: not an ONNX model that can run ({cause}); {_REMEDY}")


def _mismatch_error(path: Path, cause: str) -> RsnasError:
    return RsnasError(f"{path}: its graph does not match its card ({cause}); export it again")
