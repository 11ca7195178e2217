"""The files of a search: each candidate with its weights, a report, and plots."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rsnas.card import ModelCard
from rsnas.nets.genotype import Genotype
from rsnas.nets.registry import BEST_GENOTYPE_NAME
from rsnas.search import plots
from rsnas.search.candidates import Candidate, Search, pareto_front
from rsnas.training.checkpoint import (
    CANDIDATES_FOLDER,
    CHECK_TILES_NAME,
    CHECKPOINT_NAME,
    Checkpoint,
    save_check_tiles,
    save_checkpoint,
)
from rsnas.training.run_folder import trained_card

_REPORT_NAME = "report.json"
_ROUNDS_NAME = "rounds.json"
_CELLS_PLOT = "cells.png"
_WIDTHS_PLOT = "widths.png"
_PRUNING_PLOT = "pruning.png"
_FRONT_PLOT = "front.png"
RESULT_NAMES = (
    BEST_GENOTYPE_NAME,
    CHECKPOINT_NAME,
    CHECK_TILES_NAME,
    _REPORT_NAME,
    _ROUNDS_NAME,
    CANDIDATES_FOLDER,
    _CELLS_PLOT,
    _WIDTHS_PLOT,
    _PRUNING_PLOT,
    _FRONT_PLOT,
)


def find_parent(candidates: Sequence[Candidate]) -> Candidate | None:
    """Return the candidate that the others were pruned from. The paper's search has none."""
    trained = (candidate for candidate in candidates if candidate.weights)
    return max(trained, key=lambda candidate: candidate.parameters, default=None)


def summarize(candidate: Candidate, parent: Candidate | None, card: ModelCard) -> dict[str, Any]:
    """Return the fields that `SearchResult` shares with an entry of report.json."""
    unit = "image" if card.task == "classification" else "mpx"
    summary = {
        "origin": candidate.architecture.origin,
        "parameters": candidate.parameters,
        "macs_per_pixel": round(candidate.macs_per_pixel),
        "precision": candidate.precision,
        f"latency_ms_per_{unit}": float(f"{candidate.latency:.3g}"),
        "scores": [round(candidate.score, 4)],
    }
    if parent:
        summary["validation"] = candidate.validation
        summary["speed_against_parent"] = round(parent.latency / candidate.latency, 2)
    if candidate.survived is not None:
        summary["survived"] = candidate.survived
        summary["stable"] = candidate.is_stable
    return summary


def write_results(folder: Path, search: Search, ranked: list[Candidate], card: ModelCard) -> None:
    """Write the files of `RESULT_NAMES` that apply. `card` has the search's provenance."""
    parent = find_parent(ranked)
    front = pareto_front(ranked)
    report = []
    for rank, candidate in enumerate(ranked, start=1):
        name = f"{CANDIDATES_FOLDER}/{rank}.json"
        _save(candidate, card, folder / name, (folder / name).with_suffix(".safetensors"))
        verdicts = {"fits": search.constraints.are_met_by(candidate), "pareto": candidate in front}
        report.append({"genotype": name, **summarize(candidate, parent, card), **verdicts})
    _write_json(folder / _REPORT_NAME, report)
    _write_json(folder / _ROUNDS_NAME, list(map(asdict, search.rounds)))

    best = ranked[0]
    _save(best, card, folder / BEST_GENOTYPE_NAME, folder / CHECKPOINT_NAME)
    plots.plot_pruning(folder / _PRUNING_PLOT, search.rounds)
    plots.plot_pareto_front(
        folder / _FRONT_PLOT, ranked, parent, card=card, constraints=search.constraints
    )
    if parent:
        save_check_tiles(folder / CHECK_TILES_NAME, search.trainer.task.val_examples, card)
        plots.plot_widths(folder / _WIDTHS_PLOT, best.trained_net(card), parent.trained_net(card))
    elif isinstance(best.architecture, Genotype):
        plots.plot_cells(folder / _CELLS_PLOT, best.architecture)


def _save(candidate: Candidate, card: ModelCard, document: Path, weights: Path) -> None:
    architecture = candidate.architecture
    architecture.save(document)
    if candidate.weights:
        net = candidate.trained_net(card)
        provenance = card.provenance | {"architecture": architecture.origin}
        card = card.model_copy(
            update={"provenance": provenance, "thresholds": candidate.thresholds}
        )
        card = trained_card(card, net, step=candidate.steps, scores=candidate.validation)
        save_checkpoint(weights, Checkpoint(net, architecture, card))


def _write_json(path: Path, entries: list[dict[str, Any]]) -> None:
    path.write_text(json.dumps(entries, indent=2) + "\n")
