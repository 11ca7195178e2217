"""`rsnas search`: find the net that suits a dataset, within limits on its size and latency."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from rsnas.card import ModelCard
from rsnas.commands.train import (
    StartingPoint,
    digest,
    find_model,
    initial_net,
    load_task,
    run_card,
    starting_point,
)
from rsnas.config.commands.search import SearchConfig
from rsnas.config.commands.train import TrainConfig
from rsnas.config.groups import RunOptions
from rsnas.datasets.classes import LabelSpec
from rsnas.datasets.image_folder import is_image_folder
from rsnas.datasets.mixture import open_mixture
from rsnas.errors import RsnasError, UsageError
from rsnas.nets.registry import (
    BEST_GENOTYPE_NAME,
    DEFAULT_CLASSIFIER,
    NAS_HRIS,
    STARTER,
    is_named,
)
from rsnas.records import Notes, Progress
from rsnas.results.search import SearchResult
from rsnas.search.candidates import Candidate, Search, pareto_front
from rsnas.search.paper.survivors import LongestSurvivor
from rsnas.search.progressive import ProgressivePruning
from rsnas.search.report import RESULT_NAMES, find_parent, summarize, write_results
from rsnas.training import distributed
from rsnas.training.checkpoint import Checkpoint, inherited_weights
from rsnas.training.recipes import for_fine_tuning, search_recipe, with_overrides
from rsnas.training.resume import ResumeState, open_run, stored_settings
from rsnas.training.tasks import Segmentation, Task
from rsnas.utils.atomic import atomic_folder

_DEFAULT_PARENT = "buildings"


def search(dataset: Path, config: SearchConfig, progress: Progress) -> SearchResult | None:
    """Search for a net, and write it, the other candidates and a report to `config.output`.

    Returns:
        The record of the best candidate. Under torchrun, None on every rank but 0.
    """
    best_file = config.output / BEST_GENOTYPE_NAME
    with open_run(config, RESULT_NAMES) as run, ExitStack() as stack:
        progress("reading labels", 0)
        # Up to release 0.4.0 the fast space had a supernet too, whose finished search is skipped.
        stored = stored_settings(config.output) if config.resume else {}
        is_earlier = stored.get("space") == "fast" and "init" not in stored
        start = init_path = None
        if config.space == "paper" or is_earlier:
            task: Task = _load_supernet_task(dataset, config, progress)
        else:
            start, init_path, task = _load_parent(dataset, config, progress)

        sources = {"init": digest(init_path), "pretrained": start and start.is_pretrained}
        architecture = start.architecture if start else NAS_HRIS
        settings = _resume_settings(config) | sources | {"parent": architecture.to_json()}
        resume = run.start(task, **settings)
        if resume.is_finished(best_file):
            return resume.skipped_result(SearchResult, dataset=dataset, output=best_file)
        if is_earlier:
            raise RsnasError(
                f"{config.output}: holds a stopped search of an earlier release, whose method is "
                "gone; pass --overwrite in place of --resume"
            )
        if distributed.is_rank0():
            # This is made first, so that a folder that cannot be written fails before the search.
            inputs = [init_path] if init_path else _architecture_files(config.init)
            staging = stack.enter_context(
                atomic_folder(
                    config.output, RESULT_NAMES, overwrite=run.is_replacing, inputs=inputs
                )
            )
        card = run_card(task, [dataset], architecture, seed=config.seed, sources=sources)
        method = _make_search(start, task, card, config=config, device=run.device)
        ranked = _run(method, resume, progress)
        if not distributed.is_rank0():
            return None
        if config.max_latency and ranked[0].precision == "int8":
            # The limit holds only in int8, so `export` must not fall back on fp32.
            provenance = card.provenance | {"precision": "int8"}
            card = card.model_copy(update={"provenance": provenance})
        write_results(staging, method, ranked, card)
        processes = distributed.get_world_size()

    result = SearchResult(
        input=str(dataset),
        output=str(best_file),
        space=config.space,
        method=config.method,
        **_describe_winner(ranked, method, card),
        candidates=len(ranked),
        pareto_set=len(pareto_front(ranked)),
        supernet_steps=method.trainer.steps,
        processes=processes,
        seconds=round(resume.budget.elapsed(), 1),
        resumed=True if resume.state else None,
    )
    resume.finish(result)
    return result


def _load_supernet_task(dataset: Path, config: SearchConfig, progress: Progress) -> Segmentation:
    labels = LabelSpec.parse(config.kind, config.classes)
    if is_image_folder(dataset):
        raise RsnasError(
            f"{dataset}: has a folder per class, but the paper's nets segment; drop --space "
            "paper, or give a folder with images/ and labels/"
        )
    layout = NAS_HRIS if config.space == "paper" else STARTER
    recipe = with_overrides(search_recipe(layout, config.recipe), config)
    resolutions = [config.resolution] if config.resolution else []
    opened = open_mixture([dataset], labels, resolutions=resolutions)
    return Segmentation(opened, recipe, config.output, progress=progress)


def _load_parent(
    dataset: Path, config: SearchConfig, progress: Progress
) -> tuple[StartingPoint, Path | None, Task]:
    """Open the parent as `rsnas train` would. Return it, the file of its weights, and the task."""
    name = config.init or (DEFAULT_CLASSIFIER if is_image_folder(dataset) else _DEFAULT_PARENT)
    is_document = Path(name).suffix.lower() == ".json" or Path(name, BEST_GENOTYPE_NAME).exists()
    is_architecture = is_named(name) or (is_document and not inherited_weights(name))
    init_path = None if is_architecture else find_model(Path(name), config.output)
    shared = {field: getattr(config, field) for field in RunOptions.model_fields}
    training = TrainConfig(
        **shared,
        arch=name if is_architecture else None,
        pretrained=config.pretrained,
        resolution=config.resolution,
    )
    start = starting_point(dataset, training, init_path)
    if not config.pretrained:
        start = replace(start, checkpoint=None)
    task = load_task([dataset], training, start, progress=progress)
    if start.checkpoint:
        task.recipe = with_overrides(for_fine_tuning(task.recipe, has_much_to_learn=True), config)
    return start, init_path, task


def _architecture_files(name: str | Path | None) -> list[Path]:
    """Return the files that may hold a parent without weights, which must not be replaced."""
    return [] if name is None or is_named(name) else [Path(name), Path(name, BEST_GENOTYPE_NAME)]


def _resume_settings(config: SearchConfig) -> dict[str, Any]:
    """Return the options that a resumed search must repeat, under their keys in resume.pt."""
    return {
        "space": config.space,
        "method": config.method,
        "max_parameters": config.max_params,
        "max_latency": config.max_latency,
        "precision": config.precision,
        "gamma": config.gamma,
    }


def _make_search(
    start: StartingPoint | None,
    task: Task,
    card: ModelCard,
    *,
    config: SearchConfig,
    device: torch.device,
) -> Search:
    if start is None:
        assert isinstance(task, Segmentation)
        return LongestSurvivor(task, config, device)
    net = initial_net(start, task, is_resuming=False)
    if net.pruning_end or net.is_windowed:
        raise UsageError(
            f"--init {config.init}: a DenseASPP has grouped convolutions, which search cannot "
            "prune; choose another parent"
        )
    is_trained = start.checkpoint is not None and start.checkpoint.card.outputs == card.outputs
    parent = Checkpoint(net, start.architecture, card)
    return ProgressivePruning(parent, task, config, device=device, is_trained=is_trained)


def _run(method: Search, resume: ResumeState, progress: Progress) -> list[Candidate]:
    """Run or resume a search, and return its candidates with the winner first."""
    if resume.state:
        method.restore(resume.state)
    for activity, fraction in method.run(resume.budget if resume.state else resume.begin()):
        resume.keep(method.state)
        progress(activity, fraction)
    progress("writing the candidates", 1)
    return method.ranked()


def _describe_winner(ranked: list[Candidate], method: Search, card: ModelCard) -> dict[str, Any]:
    best = ranked[0]
    parent = find_parent(ranked)
    fields = summarize(best, parent, card) | {"winner": "supernet"}
    if parent:
        fields["winner"] = "parent" if best is parent else "pruned"
        fields["parent_parameters"] = parent.parameters
        fields["parent_validation"] = parent.validation
    if not method.constraints.are_met_by(best):
        warning = f"even the smallest net was timed above {method.constraints}; raise --max-latency"
        fields["notes"] = Notes(warnings=[warning])
    return fields
