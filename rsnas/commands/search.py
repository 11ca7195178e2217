"""A dataset to the architecture that suits it."""

import json
import math
import time
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from rsnas.card import ModelCard
from rsnas.config.commands import SearchConfig
from rsnas.datasets.classes import LabelSpec
from rsnas.datasets.image_folder import is_image_folder
from rsnas.datasets.segmentation import open_dataset
from rsnas.errors import RsnasError
from rsnas.nets.registry import BEST_NAME, STARTER
from rsnas.records import Progress
from rsnas.results import SearchResult
from rsnas.search import plots
from rsnas.search.candidates import (
    DEFAULT_SLOWDOWN,
    Candidate,
    Limits,
    designs_from,
    entrants,
    measure,
    pareto_front,
)
from rsnas.search.one_shot import Proposing, start_proposing
from rsnas.search.selection import STABLE_ROUNDS, Contest, can_fit, ranked_survivors
from rsnas.search.spaces import Plan
from rsnas.training import distributed
from rsnas.training.device import choose_device, retain_freed_memory
from rsnas.training.recipes import search_recipe, with_overrides
from rsnas.training.resume import ResumeState, may_replace, start_run
from rsnas.training.tasks import Segmentation
from rsnas.training.trainer import State
from rsnas.utils.atomic import atomic_folder

_REPORT, _ROUNDS, _CANDIDATES = "report.json", "rounds.json", "candidates"
_CELLS, _PRUNING, _FRONT = "cells.png", "pruning.png", "front.png"
_RESULTS = (BEST_NAME, _REPORT, _ROUNDS, _CANDIDATES, _CELLS, _PRUNING, _FRONT)
# The rest goes to the contest, or in the paper's space to timing the survivors.
_SUPERNET_SHARE, _TIMING_SECONDS = 0.25, 20


def search(dataset: Path, config: SearchConfig, progress: Progress) -> SearchResult | None:
    """Under torchrun, only the first process returns a record."""
    started = time.monotonic()
    output = config.output
    plan = Plan(config.space, config.method, config.max_params, config.max_latency, config.gamma)
    labels = LabelSpec.parse(config.kind, config.classes)
    is_replacing = may_replace(output, _RESULTS, config.overwrite, config.resume)
    if is_image_folder(dataset):
        raise RsnasError(
            f"{dataset}: has a folder per class, but search finds nets that segment; train a "
            "classifier on it, or give a folder with images/ and labels/"
        )
    device = choose_device(config.device)
    with retain_freed_memory(), distributed.process_group(device), ExitStack() as writing:
        progress("reading labels", 0)
        recipe = with_overrides(search_recipe(plan.layout, config.recipe), config)
        opened = open_dataset(dataset, labels, resolution=config.resolution)
        task = Segmentation(opened, recipe, output, progress)
        run = start_run(config, task, output, started, **asdict(plan))
        if record := run.finished(dataset, output / BEST_NAME):
            return (
                SearchResult.from_state(record | {"output": str(output / BEST_NAME)})
                if distributed.is_rank0()
                else None
            )
        if distributed.is_rank0():
            draft = writing.enter_context(atomic_folder(output, _RESULTS, is_replacing))
        proposing = start_proposing(plan, task, device, config.seed)
        ranked = _run(proposing, run, progress)
        if not distributed.is_rank0():
            return None
        _write_results(draft, ranked, proposing)
        processes = distributed.get_world_size()
    origin = {"space": plan.space, "method": plan.method}
    fields = {"output": str(output / BEST_NAME), "winner": ranked[0].genotype.origin.split(",")[0]}
    counts = {
        "candidates": len(ranked),
        "pareto_set": len(pareto_front(ranked)),
        "supernet_steps": proposing.trainer.steps,
        "processes": processes,
        "seconds": round(run.budget.elapsed(), 1),
    }
    resumed = {"resumed": True} if run.state else {}
    result = SearchResult.from_state(
        {"input": str(dataset), **fields, **origin, **_describe(ranked[0]), **counts, **resumed}
    )
    run.finish(result)
    return result


def _run(proposing: Proposing, run: ResumeState, progress: Progress) -> list[Candidate]:
    """The candidates, best first."""
    trainer, plan = proposing.trainer, proposing.plan
    if run.state:
        limits = Limits(**run.state["limits"])
    else:
        limits = distributed.broadcast_from_rank0(partial(_limits, trainer.task.card, plan))
    contest = Contest(trainer.task, limits, trainer.device, trainer.seed)
    if run.state:
        proposing.restore(run.state["supernet"])
        contest.restore(run.state["contest"])
    elif plan.space == "fast":
        trainer.begin(run.begin().share_of_rest(_SUPERNET_SHARE))
    else:
        trainer.begin(run.begin().less(_TIMING_SECONDS).share_of_rest(1))

    def state() -> State:
        return {"limits": asdict(limits), "supernet": proposing.state(), "contest": contest.state()}

    for _ in proposing.run():
        run.keep(state)
        progress("training the supernet", trainer.schedule.progress)
    progress("timing the candidates", 0)
    if plan.space == "paper":
        return distributed.broadcast_from_rank0(partial(ranked_survivors, proposing, limits))
    designs = designs_from([proposal.genotype for proposal in proposing.proposals])
    for _ in contest.run(designs, run.budget, _SUPERNET_SHARE):
        run.keep(state)
        progress(f"contest of {len(contest.field)} candidates", contest.progress)
    return contest.ranked()


def _limits(card: ModelCard, plan: Plan) -> Limits:
    if plan.space == "paper":
        limits = Limits(plan.parameters, plan.max_latency or math.inf)
        is_possible = can_fit(card, limits)
    else:
        latency = plan.max_latency or DEFAULT_SLOWDOWN * measure(STARTER, card).latency
        limits = Limits(plan.parameters, latency)
        is_possible = any(entrants([STARTER], card, limits))
    if not is_possible:
        raise limits.nothing_fits()
    return limits


def _describe(candidate: Candidate) -> dict[str, Any]:
    record = {
        "origin": candidate.genotype.origin,
        "parameters": candidate.parameters,
        "macs_per_pixel": round(candidate.macs_per_pixel),
        "latency_ms_per_mpx": round(candidate.latency, 1),
        "scores": [round(score, 4) for score in candidate.scores],
    }
    if candidate.losses:
        return record | {"losses": [round(loss, 4) for loss in candidate.losses]}
    if candidate.survived is None:
        return record
    return record | {"survived": candidate.survived, "stable": candidate.survived >= STABLE_ROUNDS}


def _write_results(folder: Path, ranked: list[Candidate], proposing: Proposing) -> None:
    report, front = [], pareto_front(ranked)
    for rank, candidate in enumerate(ranked, start=1):
        name = f"{_CANDIDATES}/{rank}.json"
        candidate.genotype.save(folder / name)
        report.append({"genotype": name} | _describe(candidate) | {"pareto": candidate in front})
    for name, entries in ((_REPORT, report), (_ROUNDS, list(map(asdict, proposing.rounds)))):
        (folder / name).write_text(json.dumps(entries, indent=2) + "\n")
    ranked[0].genotype.save(folder / BEST_NAME)
    plots.draw_cells(folder / _CELLS, ranked[0].genotype)
    plots.draw_rounds(folder / _PRUNING, proposing.rounds)
    stage = "of the supernet" if proposing.plan.space == "paper" else "after the first round"
    plots.draw_front(folder / _FRONT, ranked, f"validation score {stage}")
