"""`rsnas train`: a dataset to a trained net, in a run folder."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from rsnas import __version__
from rsnas.card import ModelCard
from rsnas.commands.train_fit import fit_run, guard_few_labels
from rsnas.config.commands.train import DENSEASPP_OPTIONS, TrainConfig
from rsnas.datasets.classes import LabelSpec
from rsnas.datasets.image_folder import is_image_folder, open_image_folder
from rsnas.datasets.mixture import open_mixture
from rsnas.errors import UsageError, first_line
from rsnas.nets.base import Net, count_parameters
from rsnas.nets.cell_nets import CellNet
from rsnas.nets.registry import (
    DEFAULT_CLASSIFIER,
    DEFAULT_SEGMENTER,
    build_for,
    check_supports_task,
    find_architecture,
    with_options,
)
from rsnas.nets.spec import Architecture, ArchSpec
from rsnas.records import Notes, Progress
from rsnas.results.train import TrainResult
from rsnas.training import distributed
from rsnas.training.checkpoint import (
    CHECKPOINT_NAME,
    Checkpoint,
    checkpoint_path,
    inherited_weights,
    load_checkpoint,
)
from rsnas.training.classification import Classification
from rsnas.training.distillation import Teacher
from rsnas.training.finetune import (
    for_few_labels,
    load_trained,
    net_from_checkpoint,
    net_from_pretrained,
    recalibrate_for,
)
from rsnas.training.recipes import (
    at_rate_of,
    classification_recipe,
    for_fine_tuning,
    segmentation_recipe,
    with_overrides,
    with_stored_augmentation,
)
from rsnas.training.resume import RESUME_NAME, open_run, stored_settings
from rsnas.training.run_folder import RUN_FILES, RunFolder
from rsnas.training.tasks import Segmentation, Task
from rsnas.training.trainer import Trainer
from rsnas.training.validation import MIN_GAIN

# With few labels, the learning rate is this fraction of that of training from scratch.
_FEW_LABELS_LR_SCALE = 0.04

_log = logging.getLogger(__name__)


def train(datasets: Sequence[Path], config: TrainConfig, progress: Progress) -> TrainResult | None:
    """Train a net on one or more datasets, and keep its best checkpoint in `config.output`.

    Returns:
        The run's record. Under torchrun, every rank but 0 returns None.
    """
    if not datasets:
        raise UsageError("give a dataset to train on")
    output = config.output
    dataset = datasets[0]
    if config.resume and not config.overwrite and (stored := _run_without_state(dataset, output)):
        return stored if distributed.get_local_rank() == 0 else None
    with open_run(config, RUN_FILES) as run:
        inherited = inherited_weights(config.arch) if config.arch and config.pretrained else None
        if inherited:
            config.refuse(["backbone", *DENSEASPP_OPTIONS], "to a searched net")
        init_path = find_model(config.init or inherited, output)
        teacher_path = find_model(config.teacher, output)
        start = starting_point(dataset, config, init_path)
        progress("reading labels", 0)
        task = load_task(datasets, config, start, progress=progress)
        is_trained = bool(start.checkpoint and start.checkpoint.card.outputs == task.card.outputs)
        has_few_labels = isinstance(task, Segmentation) and task.has_few_labels
        is_cautious = (
            bool(config.init) and is_trained and has_few_labels and config.recipe != "paper"
        )
        recipe = task.recipe
        if is_cautious:
            recipe = for_few_labels(recipe, _FEW_LABELS_LR_SCALE)
        elif start.checkpoint:
            recipe = for_fine_tuning(recipe, has_much_to_learn=not is_trained)
            if inherited and is_trained:
                recipe = at_rate_of(recipe, start.checkpoint.card)
        task.recipe = with_overrides(recipe, config)

        sources = {
            "init": digest(init_path),
            "teacher": digest(teacher_path),
            "pretrained": start.is_pretrained,
            "weights": config.weights,
            "refine_labels": config.refine_labels,
            # A search for a latency may have chosen the precision of the export.
            "precision": start.checkpoint and start.checkpoint.card.provenance.get("precision"),
        }
        resume = run.start(task, architecture=start.architecture.to_json(), **sources)
        if resume.is_finished(output / CHECKPOINT_NAME):
            return resume.skipped_result(TrainResult, dataset=dataset, output=output)

        if task.card.kind != "buildings":
            config.refuse(["refine_labels"], "to land cover or a classifier")
        net = initial_net(start, task, is_resuming=bool(resume.state))
        trainer = Trainer(net, task, run.device, seed=config.seed)
        notes = guard_few_labels(trainer) if is_cautious else Notes()
        _log.info(
            "training %s, of %d parameters, on %s in %s",
            start.architecture.origin,
            count_parameters(net),
            trainer.device,
            trainer.dtype,
        )
        if teacher_path:
            teacher = Teacher(teacher_path, task.card, run.device)
            if isinstance(task, Segmentation):
                task.distill_from(teacher, output, progress, refine=config.refine_labels)
            else:
                trainer.extra_losses.append(teacher.classification_loss)

        card = run_card(task, datasets, start.architecture, seed=config.seed, sources=sources)
        folder = RunFolder(output, start.architecture, card, val_examples=task.val_examples)
        # A model may serve other places too, so noise must not replace it. A search's does not.
        min_gain = (MIN_GAIN if config.init else 0) if is_trained else None
        result = fit_run(
            trainer, folder, resume, dataset=dataset, progress=progress, min_gain=min_gain
        )
    if result and not result.best_step:
        notes.warn("training gave no gain on the validation split, so the first weights were kept")
    return replace(result, notes=notes) if result else None


@dataclass(frozen=True, kw_only=True)
class StartingPoint:
    """The net to train, and where its first weights come from.

    Attributes:
        architecture: Its architecture.
        classifies: Whether it is a classifier.
        is_pretrained: Whether it has a timm backbone, and that is to be treated as pretrained.
        checkpoint: The trained net to fine-tune, if any.
    """

    architecture: Architecture
    classifies: bool
    is_pretrained: bool
    checkpoint: Checkpoint | None


def _run_without_state(dataset: Path, output: Path) -> TrainResult | None:
    """Return the record of a run of release 0.1.0, which kept no state and so counts as ended."""
    if (output / RESUME_NAME).exists() or not (output / CHECKPOINT_NAME).exists():
        return None
    _, architecture, card = load_checkpoint(output)
    if card.provenance.get("rsnas") != "0.1.0":
        return None
    return TrainResult(
        input=str(dataset),
        status="skipped",
        output=str(output),
        task=card.task,
        kind=card.kind,
        architecture=architecture.origin,
        parameters=card.parameters,
        device=None,
        processes=None,
        steps=None,
        best_step=card.provenance["steps"],
        validation=card.scores,
        seconds=None,
    )


def find_model(model: Path | None, output: Path) -> Path | None:
    """Return the file of a model to learn from, which this run must not replace."""
    if model is None:
        return None
    path = checkpoint_path(model)
    if path.resolve() == (output / CHECKPOINT_NAME).resolve():
        raise UsageError(f"-o {output}: this would replace the run to learn from; change -o")
    return path


def digest(path: Path | None) -> str | None:
    """Return the hash of a model's file, for a card's provenance."""
    if path is None:
        return None
    with path.open("rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


def starting_point(dataset: Path, config: TrainConfig, init_path: Path | None) -> StartingPoint:
    """Find the architecture, and load the model to fine-tune if there is one."""
    checkpoint = load_trained(init_path) if init_path else None
    classifies = is_image_folder(dataset)
    if checkpoint:
        trained_for = checkpoint.card.task
        if (trained_for == "classification") != classifies:
            raise UsageError(f"--init {init_path}: is for {trained_for}, but this dataset is not")
        architecture = checkpoint.architecture
    else:
        default = DEFAULT_CLASSIFIER if classifies else DEFAULT_SEGMENTER
        architecture = with_options(find_architecture(config.arch or default), config)
    check_supports_task(architecture, classifies=classifies)
    has_backbone = isinstance(architecture, ArchSpec) and architecture.backbone is not None
    return StartingPoint(
        architecture=architecture,
        classifies=classifies,
        is_pretrained=has_backbone and config.pretrained,
        checkpoint=checkpoint,
    )


def load_task(
    datasets: Sequence[Path], config: TrainConfig, start: StartingPoint, *, progress: Progress
) -> Task:
    """Read the dataset. The task's recipe has the learning rate of training from scratch."""
    card = start.checkpoint.card if start.checkpoint else None
    labels = LabelSpec.parse(config.kind, config.classes)
    if not start.classifies:
        recipe = segmentation_recipe(
            start.architecture, config.recipe, pretrained=start.is_pretrained
        )
        if config.resume:
            recipe = with_stored_augmentation(recipe, stored_settings(config.output).get("recipe"))
        mixture = open_mixture(
            datasets,
            labels,
            resolutions=config.resolutions,
            weights=config.weights,
            validation=config.val,
        )
        recipe = with_overrides(recipe, config)
        return Segmentation(mixture, recipe, config.output, progress=progress, start=card)
    dataset = datasets[0]
    if len(datasets) > 1 or len(config.resolutions) > 1:
        raise UsageError(f"{dataset}: a classifier trains on one dataset; merge their folders")
    config.refuse(["weights", "val"], "to a classifier")
    if labels != LabelSpec():
        raise UsageError(f"{dataset}: its folders name the classes; drop --kind and --classes")
    images = open_image_folder(dataset, resolution=next(iter(config.resolutions), None))
    recipe = classification_recipe(
        start.architecture, config.recipe, images.image_size, pretrained=start.is_pretrained
    )
    if card and card.input_size:
        recipe = recipe.replace(crop_size=card.input_size)
    recipe = with_overrides(recipe, config)
    return Classification(images, recipe, config.output, progress=progress, start=card)


def initial_net(start: StartingPoint, task: Task, *, is_resuming: bool) -> Net:
    """Build the net with its first weights, and check that it takes the recipe's crops."""
    if start.checkpoint:
        net = net_from_checkpoint(start.checkpoint, task.card)
    elif start.is_pretrained and not is_resuming:  # a resumed run needs no download
        net = net_from_pretrained(start.architecture, task.card)
    else:
        net = build_for(start.architecture, task.card)

    images, _ = task.batch(seed=0, number=0)
    try:
        with torch.no_grad():
            net.eval()(images[:1])
    except RuntimeError as error:
        raise UsageError(
            f"{start.architecture.origin} cannot take images of {task.recipe.crop_size} pixels "
            f"({first_line(error)}); raise --crop-size, or choose another net"
        ) from error
    if start.checkpoint:
        recalibrate_for(net, task)
    if isinstance(net, CellNet):
        net.drop_path = task.recipe.drop_path
    return net


def run_card(
    task: Task,
    datasets: Sequence[Path],
    architecture: Architecture,
    *,
    seed: int,
    sources: Mapping[str, Any],
) -> ModelCard:
    """Return the task's card with a run's provenance, which lists the `sources` that are set."""
    provenance = {
        "rsnas": __version__,
        "dataset": ", ".join(path.resolve().name for path in datasets),
        "architecture": architecture.origin,
        "seed": seed,
        "recipe": task.recipe.to_state(),
        **{key: value for key, value in sources.items() if value},
    }
    imagery = task.card.imagery
    if isinstance(task, Segmentation) and task.trains_on_gray:
        imagery = imagery.model_copy(update={"accepts_gray": True})
    return task.card.model_copy(update={"provenance": provenance, "imagery": imagery})
