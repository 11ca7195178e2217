"""`rsnas search`: find the architecture that suits a dataset."""

import json
import logging
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from rsnas.config.commands.search import SearchConfig
from rsnas.datasets.classes import LabelSpec
from rsnas.datasets.image_folder import is_image_folder
from rsnas.datasets.mixture import open_mixture
from rsnas.errors import RsnasError
from rsnas.nets.registry import BEST_GENOTYPE_NAME
from rsnas.records import Progress
from rsnas.results.search import SearchResult
from rsnas.search import plots
from rsnas.search.candidates import Candidate, Constraints, pareto_front
from rsnas.search.one_shot import OneShotSearch, Round
from rsnas.search.spaces import SPACES, SearchSpace
from rsnas.training import distributed
from rsnas.training.recipes import search_recipe, with_overrides
from rsnas.training.resume import ResumeState, open_run
from rsnas.training.tasks import Segmentation
from rsnas.training.trainer import State
from rsnas.utils.atomic import atomic_folder

_REPORT_NAME = "report.json"
_ROUNDS_NAME = "rounds.json"
_CANDIDATES_FOLDER = "candidates"
_CELLS_PLOT = "cells.png"
_PRUNING_PLOT = "pruning.png"
_FRONT_PLOT = "front.png"
_RESULT_NAMES = (
    BEST_GENOTYPE_NAME,
    _REPORT_NAME,
    _ROUNDS_NAME,
    _CANDIDATES_FOLDER,
    _CELLS_PLOT,
    _PRUNING_PLOT,
    _FRONT_PLOT,
)

_log = logging.getLogger(__name__)


class _CandidateSummary(TypedDict):
    """The fields that `SearchResult` shares with an entry of report.json."""

    origin: str
    parameters: int
    macs_per_pixel: int
    latency_ms_per_mpx: float
    scores: list[float]
    losses: NotRequired[list[float]]
    survived: NotRequired[int]
    stable: NotRequired[bool | None]


def search(dataset: Path, config: SearchConfig, progress: Progress) -> SearchResult | None:
    """Search for a segmenter, and write its genotype, a report and plots to `config.output`.

    Returns:
        The record of the best candidate. Under torchrun, None on every rank but 0.
    """
    space = SPACES[config.space](config)
    best_file = config.output / BEST_GENOTYPE_NAME
    with open_run(config, _RESULT_NAMES) as run, ExitStack() as stack:
        task = _load_task(dataset, space, progress)
        resume = run.start(task, **_resume_settings(config))
        if resume.is_finished(best_file):
            return resume.skipped_result(SearchResult, dataset=dataset, output=best_file)
        if distributed.is_rank0():
            # This is made first, so that a folder that cannot be written fails before the search.
            results = atomic_folder(config.output, _RESULT_NAMES, overwrite=run.is_replacing)
            staging = stack.enter_context(results)
        one_shot = space.one_shot_search(task, run.device)
        ranked = _run_stages(space, one_shot, resume, progress=progress)
        if not distributed.is_rank0():
            return None
        _write_results(staging, ranked, one_shot.rounds, score_label=space.SCORE_LABEL)
        processes = distributed.get_world_size()

    result = SearchResult(
        input=str(dataset),
        output=str(best_file),
        winner=ranked[0].source,
        space=config.space,
        method=config.method,
        **_summarize(ranked[0]),
        candidates=len(ranked),
        pareto_set=len(pareto_front(ranked)),
        supernet_steps=one_shot.trainer.steps,
        processes=processes,
        seconds=round(resume.budget.elapsed(), 1),
        resumed=True if resume.state else None,
    )
    resume.finish(result)
    return result


def _load_task(dataset: Path, space: SearchSpace, progress: Progress) -> Segmentation:
    config = space.config
    labels = LabelSpec.parse(config.kind, config.classes)
    if is_image_folder(dataset):
        raise RsnasError(
            f"{dataset}: has a folder per class, but search finds nets that segment; train a "
            "classifier on it, or give a folder with images/ and labels/"
        )
    progress("reading labels", 0)
    recipe = with_overrides(search_recipe(space.LAYOUT, config.recipe), config)
    resolutions = [config.resolution] if config.resolution else []
    opened = open_mixture([dataset], labels, resolutions=resolutions)
    return Segmentation(opened, recipe, config.output, progress=progress)


def _resume_settings(config: SearchConfig) -> dict[str, Any]:
    """Return the options that a resumed search must repeat, under their keys in resume.pt."""
    return {
        "space": config.space,
        "method": config.method,
        "max_parameters": config.max_params,
        "max_latency": config.max_latency,
        "gamma": config.gamma,
    }


def _run_stages(
    space: SearchSpace, one_shot: OneShotSearch, resume: ResumeState, *, progress: Progress
) -> list[Candidate]:
    """Run or resume the one-shot search and the selection. Return the candidates, best first."""
    trainer = one_shot.trainer
    if resume.state:
        # The default limit on latency is a measurement, which would differ if it were repeated.
        constraints = Constraints(**resume.state["limits"])
    else:
        constraints = distributed.broadcast_from_rank0(
            partial(space.constraints, trainer.task.card)
        )
    _log.info("searching the %s space for a net within %s", space.config.space, constraints)
    selection = space.selection(one_shot, constraints)
    if resume.state:
        one_shot.restore(resume.state["supernet"])
        selection.restore(resume.state["contest"])
        _log.info("resuming after %d steps of the supernet", trainer.steps)
    else:
        trainer.begin(space.supernet_budget(resume.begin()))

    def state() -> State:
        return {
            "limits": asdict(constraints),
            "supernet": one_shot.state(),
            "contest": selection.state(),
        }

    for _ in one_shot.run():
        resume.keep(state)
        progress("training the supernet", trainer.schedule.progress)
    _log.info("the supernet proposed %d genotypes", len(one_shot.proposals))
    progress("timing the candidates", 0)
    for fraction in selection.run(resume.budget):
        resume.keep(state)
        progress(selection.activity, fraction)
    return selection.ranked()


def _summarize(candidate: Candidate) -> _CandidateSummary:
    summary = _CandidateSummary(
        origin=candidate.genotype.origin,
        parameters=candidate.parameters,
        macs_per_pixel=round(candidate.macs_per_pixel),
        latency_ms_per_mpx=round(candidate.latency, 1),
        scores=[round(score, 4) for score in candidate.scores],
    )
    if candidate.losses:
        summary["losses"] = [round(loss, 4) for loss in candidate.losses]
    if candidate.survived is not None:
        summary["survived"] = candidate.survived
        summary["stable"] = candidate.is_stable
    return summary


def _write_results(
    folder: Path, ranked: list[Candidate], rounds: list[Round], *, score_label: str
) -> None:
    front = pareto_front(ranked)
    report = []
    for rank, candidate in enumerate(ranked, start=1):
        name = f"{_CANDIDATES_FOLDER}/{rank}.json"
        candidate.genotype.save(folder / name)
        report.append({"genotype": name, **_summarize(candidate), "pareto": candidate in front})
    _write_json(folder / _REPORT_NAME, report)
    _write_json(folder / _ROUNDS_NAME, list(map(asdict, rounds)))

    best = ranked[0].genotype
    best.save(folder / BEST_GENOTYPE_NAME)
    plots.plot_cells(folder / _CELLS_PLOT, best)
    plots.plot_pruning(folder / _PRUNING_PLOT, rounds)
    plots.plot_pareto_front(folder / _FRONT_PLOT, ranked, score_label)


def _write_json(path: Path, entries: list[dict[str, Any]]) -> None:
    path.write_text(json.dumps(entries, indent=2) + "\n")
