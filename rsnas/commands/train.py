"""A dataset to a trained net."""

import hashlib
import time
from dataclasses import asdict, replace
from pathlib import Path

import torch

from rsnas import __version__
from rsnas.config.commands import TrainConfig
from rsnas.datasets.classes import LabelSpec
from rsnas.datasets.image_folder import is_image_folder, open_image_folder
from rsnas.datasets.segmentation import open_dataset
from rsnas.errors import UsageError, first_line
from rsnas.inference.model import resolve_model
from rsnas.nets.base import Net
from rsnas.nets.cell_nets import CellNet
from rsnas.nets.factory import build_for, check_suits
from rsnas.nets.registry import (
    DEFAULT_CLASSIFIER,
    DEFAULT_SEGMENTER,
    find_architecture,
    with_ablations,
)
from rsnas.nets.spec import Architecture, ArchSpec
from rsnas.records import Progress
from rsnas.results import TrainResult
from rsnas.training import distributed
from rsnas.training.checkpoint import CHECKPOINT_NAME, Checkpoint, checkpoint_of
from rsnas.training.device import choose_device, retain_freed_memory
from rsnas.training.distillation import Teacher
from rsnas.training.finetune import continued_net, load_trained, pretrained_net, refit_norms
from rsnas.training.recipes import for_fine_tuning, training_recipe, with_overrides
from rsnas.training.resume import may_replace, start_run
from rsnas.training.run_folder import RUN_FILES, fit_into
from rsnas.training.tasks import Classification, Segmentation, Task
from rsnas.training.trainer import Trainer

_REFITTED_BATCHES = 4


def train(dataset: Path, config: TrainConfig, progress: Progress) -> TrainResult | None:
    """The run folder holds the best checkpoint so far, so a run that is stopped still exports.

    Under torchrun, only the first process returns a record.
    """
    started = time.monotonic()
    output = config.output
    may_replace(output, RUN_FILES, config.overwrite, config.resume)
    init, teacher = _model_file(config.init), _model_file(config.teacher)
    if (output / CHECKPOINT_NAME).resolve() in [path.resolve() for path in (init, teacher) if path]:
        raise UsageError(f"-o {output}: this would replace the run to learn from; change -o")
    source, classifies = load_trained(init) if init else None, is_image_folder(dataset)
    name = config.arch or (DEFAULT_CLASSIFIER if classifies else DEFAULT_SEGMENTER)
    architecture = (
        source.architecture if source else with_ablations(find_architecture(name), config)
    )
    if source and (source.card.task == "classification") != classifies:
        raise UsageError(f"--init {init}: is for {source.card.task}, but this dataset is not")
    check_suits(architecture, classifies)
    has_backbone = isinstance(architecture, ArchSpec) and architecture.backbone is not None
    is_pretrained = has_backbone and config.pretrained
    device = choose_device(config.device)
    with retain_freed_memory(), distributed.process_group(device):
        progress("reading labels", 0)
        task = _task(
            dataset, classifies, output, architecture, is_pretrained, source, config, progress
        )
        models = {"init": _digest(init), "teacher": _digest(teacher), "pretrained": is_pretrained}
        run = start_run(
            config, task, output, started, architecture=architecture.to_json(), **models
        )
        if record := run.finished(dataset, output / CHECKPOINT_NAME):
            return (
                TrainResult.from_state(record | {"output": str(output)})
                if distributed.is_rank0()
                else None
            )
        net = _first_net(task, architecture, is_pretrained and not run.state, source)
        trainer = Trainer(net, task, device, config.seed)
        if teacher and isinstance(task, Segmentation):
            task.learn_from(Teacher(teacher, task.card, device), output, progress)
        elif teacher:
            trainer.extra_losses.append(Teacher(teacher, task.card, device).loss)
        provenance = {
            "rsnas": __version__,
            "dataset": dataset.resolve().name,
            "architecture": architecture.origin,
            "seed": config.seed,
            "recipe": asdict(task.recipe),
        } | {key: value for key, value in models.items() if value}
        card = task.card.model_copy(update={"provenance": provenance})
        fields = fit_into(trainer, Checkpoint(net, architecture, card), run, output, progress)
        if fields is None:
            return None
        result = TrainResult(input=str(dataset), **fields)
        run.finish(result)
        return result


def _model_file(model: Path | None) -> Path | None:
    return model and checkpoint_of(resolve_model(model))


def _digest(path: Path | None) -> str | None:
    if path is None:
        return None
    with path.open("rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


def _task(
    dataset: Path,
    classifies: bool,
    output: Path,
    architecture: Architecture,
    is_pretrained: bool,
    source: Checkpoint | None,
    config: TrainConfig,
    progress: Progress,
) -> Task:
    folders = None
    labels = LabelSpec.parse(config.kind, config.classes)
    if classifies:
        if labels != LabelSpec():
            raise UsageError(f"{dataset}: its folders name the classes; drop --kind and --classes")
        folders = open_image_folder(dataset, resolution=config.resolution)
    image_size = folders.image_size if folders else None
    recipe = training_recipe(architecture, config.recipe, image_size, is_pretrained)
    if source:
        size = source.card.input_size or recipe.crop_size
        recipe = replace(for_fine_tuning(recipe), crop_size=size)
    recipe = with_overrides(recipe, config)
    if folders:
        return Classification(folders, recipe, output, progress)
    opened = open_dataset(dataset, labels, resolution=config.resolution)
    return Segmentation(opened, recipe, output, progress)


def _first_net(
    task: Task, architecture: Architecture, is_pretrained: bool, source: Checkpoint | None
) -> Net:
    if source:
        net = continued_net(source, task.card)
    else:
        net = (pretrained_net if is_pretrained else build_for)(architecture, task.card)
    try:
        with torch.no_grad():
            net.eval()(task.batch(0, 0)[0][:1])
    except RuntimeError as error:
        raise UsageError(
            f"{architecture.origin} cannot take images of {task.recipe.crop_size} pixels "
            f"({first_line(error)}); raise --crop-size, or choose another net"
        ) from error
    if source:
        refit_norms(net, torch.cat([task.batch(0, n)[0] for n in range(_REFITTED_BATCHES)]))
    if isinstance(net, CellNet):
        net.drop_path = task.recipe.drop_path
    return net
