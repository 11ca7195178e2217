"""Check a model file before any of it is run, and then against its card."""

from pathlib import Path

import numpy as np

from rsnas.card import ONNX_CARD_KEY, ModelCard
from rsnas.errors import RsnasError, first_line
from rsnas.files import require_file
from rsnas.inference.session import INPUT_NAME, OUTPUT_NAME, Session
from rsnas.limits import MAX_DOCUMENT_BYTES, MAX_MODEL_BYTES, require_size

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
    chances = session.run(blank)
    wanted = (1, len(card.outputs), *([side, side] if card.task == "segmentation" else []))
    if chances.shape != wanted:
        raise _mismatch(path, f"it answers in the shape {chances.shape}, not {wanted}")
    if not ((chances >= -_ROUNDING) & (chances <= 1 + _ROUNDING)).all():
        raise _mismatch(path, "its answers are not probabilities")


def _mismatch(path: Path, cause: str) -> RsnasError:
    return RsnasError(f"{path}: its graph does not match its card ({cause}); export it again")
