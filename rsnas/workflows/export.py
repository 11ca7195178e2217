"""A run to one self-contained ONNX file."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rsnas.batch import Record, succeeded
from rsnas.card import ModelCard, Precision
from rsnas.errors import RsnasError
from rsnas.files import OutputGuard, atomic_file
from rsnas.inference.model import fill_and_pad, quantise
from rsnas.inference.precision import to_fp16, to_int8
from rsnas.inference.session import Session
from rsnas.inference.tally import Tally
from rsnas.training.checkpoint import (
    CHECK_TILES_NAME,
    CHECKPOINT_NAME,
    load_check_tiles,
    load_checkpoint,
)
from rsnas.training.export import (
    MAX_DIFFERENCE,
    Predictor,
    largest_difference,
    measure_halo,
    to_onnx,
    with_card,
)
from rsnas.training.store import UNLABELLED


def export(
    run: Path,
    output: Path,
    precision: Precision = "fp32",
    description: str = "",
    overwrite: bool = False,
) -> Record:
    """Writes nothing unless ONNX Runtime agrees with torch on the run's real tiles."""
    OutputGuard(overwrite, [run, run / CHECKPOINT_NAME, run / CHECK_TILES_NAME]).check(output)
    net, _, card = load_checkpoint(run)
    patches, targets = zip(*load_check_tiles(run), strict=True)
    images, bands = fill_and_pad(patches, card), len(card.imagery.bands)
    predictor = Predictor(net, card)
    graph = to_onnx(predictor, bands)
    exact = Session(graph.SerializeToString())
    difference = largest_difference(predictor.run, exact.run, images, card.size_multiple)
    if not difference <= MAX_DIFFERENCE:
        raise RsnasError(
            f"{run}: ONNX Runtime differs from torch by {difference:.2g} in probability, so "
            "nothing was written; train again, and report this if it recurs"
        )
    halo = measure_halo(exact.run, list(images), card.size_multiple)
    window = card.provenance["recipe"]["crop_size"] if halo is None else None
    reach = {"halo": halo or card.provenance["recipe"]["crop_size"] // 2, "window": window}
    record: Record = {"largest_difference": difference, "latency_ms_per_mpx": exact.latency(bands)}
    if precision != "fp32":
        graph = to_fp16(graph) if precision == "fp16" else to_int8(graph, images)
        narrow = Session(graph.SerializeToString())
        before, after = (_scores(session, images, targets, card) for session in (exact, narrow))
        latency = narrow.latency(bands)
        record["cpu_speed_against_fp32"] = record["latency_ms_per_mpx"] / latency
        record["latency_ms_per_mpx"] = latency
        record["score_change"] = {name: after[name] - before[name] for name in before}
    card = card.model_copy(update=reach | {"precision": precision, "description": description})
    with atomic_file(output) as draft:
        size = draft.write_bytes(with_card(graph, card))
    described = card.model_dump(include={"parameters", "precision", "size_multiple", "halo"})
    return succeeded(run, {"output": str(output), "bytes": size} | described | record)


def _scores(
    session: Session,
    images: NDArray[np.float32],
    targets: tuple[NDArray[np.uint16], ...],
    card: ModelCard,
) -> dict[str, float]:
    tally = Tally(card)
    for target, chances in zip(targets, quantise(session.run(images)), strict=True):
        tally.add(target, target < UNLABELLED, chances)
    return tally.headline()
