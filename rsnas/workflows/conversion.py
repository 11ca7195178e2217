"""A run to an ONNX graph with its card, checked and measured."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rsnas.batch import Record
from rsnas.card import ModelCard, Precision
from rsnas.errors import RsnasError
from rsnas.inference.model import fill_and_pad, quantise
from rsnas.inference.precision import pack_kernels, to_fp16, to_int8
from rsnas.inference.session import Session
from rsnas.inference.tally import Tally
from rsnas.nets.base import Net
from rsnas.training.checkpoint import (
    load_check_tiles,
    load_checkpoint,
)
from rsnas.training.export import (
    MAX_DIFFERENCE,
    largest_difference,
    measure_halo,
    to_onnx,
    with_card,
)
from rsnas.training.predictor import Predictor
from rsnas.training.store import UNLABELLED

_NOTABLE_LOSS = 0.02


def convert(
    run: Path, precision: Precision, is_compact: bool, description: str
) -> tuple[bytes, ModelCard, Record]:
    """Fails unless ONNX Runtime agrees with torch on the run's real tiles."""
    net, architecture, card = load_checkpoint(run)
    patches, targets = zip(*load_check_tiles(run), strict=True)
    if len(patches[0].pixels) != len(card.mean):
        raise RsnasError(f"{run}: its check tiles are of another run; copy the whole run folder")
    images, bands = fill_and_pad(patches, card), len(card.imagery.bands)
    graph = to_onnx(Predictor(net.for_inference(), card), bands, card.input_size)
    exact = Session(graph.SerializeToString())
    difference = largest_difference(Predictor(net, card).run, exact.run, images, card)
    if not difference <= MAX_DIFFERENCE:
        raise RsnasError(
            f"{run}: ONNX Runtime differs from torch by {difference:.2g} in probability, so "
            "nothing was written; train again, and report this if it recurs"
        )
    speed = "latency_ms_per_image" if card.input_size else "latency_ms_per_mpx"
    record: Record = {"largest_difference": difference, speed: _latency(exact, card)}
    if is_compact or precision != "fp32":
        if is_compact:
            graph = pack_kernels(graph)
        else:
            graph = to_fp16(graph) if precision == "fp16" else to_int8(graph, images)
        narrow = Session(graph.SerializeToString())
        before, after = (_scores(session, images, targets, card) for session in (exact, narrow))
        latency = _latency(narrow, card)
        record["cpu_speed_against_fp32"], record[speed] = record[speed] / latency, latency
        record["score_change"] = {name: after[name] - before[name] for name in before}
        change = abs(narrow.run(images) - exact.run(images)).mean()
        record["mean_probability_change"] = float(change)
        if min(record["score_change"].values()) < -_NOTABLE_LOSS:
            record["warning"] = "this form scores worse; evaluate it beside a plain export"
    reach = {} if card.input_size else _reach(net, exact, images, card)
    card = card.model_copy(update=reach | {"precision": precision, "description": description})
    return with_card(graph, card, architecture), card, record


def _reach(
    net: Net, session: Session, images: NDArray[np.float32], card: ModelCard
) -> dict[str, int]:
    """The halo that the net needs or, where none is enough, the window that it was trained on."""
    halo = None if net.is_windowed else measure_halo(session.run, list(images), card.size_multiple)
    if halo:
        return {"halo": halo}
    window = card.provenance["recipe"]["crop_size"]
    return {"halo": window // 2, "window": window}


def _latency(session: Session, card: ModelCard) -> float:
    bands = len(card.imagery.bands)
    if side := card.input_size:
        return session.latency(bands, side) * side**2 / 1e6
    return session.latency(bands)


def _scores(
    session: Session,
    images: NDArray[np.float32],
    targets: tuple[NDArray[np.uint16], ...],
    card: ModelCard,
) -> dict[str, float]:
    if card.task == "classification":
        right = session.run(images).argmax(axis=1) == [target.min() for target in targets]
        return {"accuracy": float(right.mean())}
    tally = Tally(card)
    for target, chances in zip(targets, quantise(session.run(images)), strict=True):
        tally.add(target, target < UNLABELLED, chances)
    return tally.headline()
