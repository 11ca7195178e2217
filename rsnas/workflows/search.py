"""A dataset to the architecture that suits it."""

import json
from functools import partial
from itertools import islice
from pathlib import Path

from rsnas.batch import Record, succeeded
from rsnas.card import ModelCard
from rsnas.errors import UsageError
from rsnas.files import atomic_folder
from rsnas.nets.named import BEST_NAME, STARTER
from rsnas.progress import Progress, silent
from rsnas.search.contest import field_size, run_contest
from rsnas.search.field import (
    DEFAULT_SLOWDOWN,
    Candidate,
    Limits,
    entrants,
    measure,
    with_plain_convolutions,
)
from rsnas.search.supernet import propose_cells
from rsnas.workflows.learning import Learning

REPORT_NAME, CANDIDATES_NAME = "report.json", "candidates"
_SUPERNET_SHARE = 0.3


def search(
    dataset: Path,
    output: Path,
    max_parameters: int = 250_000,
    max_latency: float | None = None,
    learning: Learning = Learning(),
    overwrite: bool = False,
    progress: Progress = silent,
) -> Record:
    """`max_latency` is in milliseconds of one core per megapixel."""
    with atomic_folder(output, (BEST_NAME, REPORT_NAME, CANDIDATES_NAME), overwrite) as draft:
        task, budget, device = learning.start(dataset, output, progress)
        limits = _limits(task.card, max_parameters, max_latency)
        proposals, steps = propose_cells(
            task,
            budget.share_of_rest(_SUPERNET_SHARE),
            device,
            learning.seed,
            partial(progress, "training the supernet"),
        )
        progress("timing the candidates", 0)
        designs = [proposals[0], STARTER, with_plain_convolutions(proposals[0]), *proposals[1:]]
        size = field_size(budget.share_of_rest(1, _SUPERNET_SHARE))
        field = list(islice(entrants(designs, task.card, limits), size))
        if not field:
            raise _nothing_fits(limits)
        winner = run_contest(
            field,
            task,
            budget.less(2).share_of_rest(1, _SUPERNET_SHARE),
            device,
            learning.seed,
            partial(progress, f"contest of {len(field)} candidates"),
        )
        _write_results(draft, field, winner)
    return succeeded(
        dataset,
        {"output": str(output / BEST_NAME), "winner": winner.genotype.origin.split(",")[0]}
        | _describe(winner)
        | {
            "candidates": len(field),
            "supernet_steps": steps,
            "seconds": round(budget.elapsed(), 1),
        },
    )


def _limits(card: ModelCard, parameters: int, latency: float | None) -> Limits:
    limits = Limits(parameters, latency or DEFAULT_SLOWDOWN * measure(STARTER, card).latency)
    if next(entrants([STARTER], card, limits), None) is None:
        raise _nothing_fits(limits)
    return limits


def _nothing_fits(limits: Limits) -> UsageError:
    return UsageError(
        f"no net of this space fits {limits.parameters:,} parameters and {limits.latency:.3g} ms "
        "per megapixel; raise --max-params or --max-latency"
    )


def _describe(candidate: Candidate) -> Record:
    return {
        "origin": candidate.genotype.origin,
        "parameters": candidate.parameters,
        "macs_per_pixel": round(candidate.macs_per_pixel),
        "latency_ms_per_mpx": round(candidate.latency, 1),
        "scores": [round(score, 4) for score in candidate.scores],
    }


def _write_results(folder: Path, field: list[Candidate], winner: Candidate) -> None:
    report = []
    for rank, candidate in enumerate(sorted(field, key=lambda c: (-len(c.scores), -c.scores[-1]))):
        name = f"{CANDIDATES_NAME}/{rank + 1}.json"
        candidate.genotype.save(folder / name)
        report.append({"genotype": name} | _describe(candidate))
    (folder / REPORT_NAME).write_text(json.dumps(report, indent=2) + "\n")
    winner.genotype.save(folder / BEST_NAME)
