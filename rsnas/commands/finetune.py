"""`rsnas finetune`: a model, scenes and a few labels or corrections to a better model."""

import logging
import time
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rsnas import __version__
from rsnas.commands.finetune_inputs import FinetuneInputs
from rsnas.commands.train import digest
from rsnas.config.commands.export import ExportConfig
from rsnas.config.commands.finetune import CORRECTION_OPTIONS, FinetuneConfig
from rsnas.errors import RsnasError, UsageError
from rsnas.export.onnx import export_checkpoint, export_in_fp32
from rsnas.imagery.open import iter_scenes
from rsnas.imagery.scene import Patch
from rsnas.inference.model import BUNDLED_MODEL, BUNDLED_MODELS, Model
from rsnas.models import BUILDINGS_LARGE
from rsnas.records import Notes, Progress
from rsnas.results.finetune import FinetuneResult
from rsnas.training.budget import Budget
from rsnas.training.checkpoint import Checkpoint, checkpoint_path
from rsnas.training.data.scene_examples import (
    MIN_LABELS,
    SceneExamples,
    make_examples,
    revise_teacher,
)
from rsnas.training.data.scene_tiles import MAX_CELLS, read_scene_tiles
from rsnas.training.device import choose_device, retain_freed_memory
from rsnas.training.distillation import Teacher
from rsnas.training.finetune import load_trained, recalibrate_for
from rsnas.training.scene_task import DISTILLATION_STAGE, LABELS_STAGE, SceneTask
from rsnas.training.trainer import Trainer
from rsnas.training.validation import Predictor, iou_of, is_better, predict_patch
from rsnas.utils.atomic import OutputGuard, removed_if_unused, scratch_folder, staged_files
from rsnas.utils.paths import Source

_DEFAULT_SECONDS = 120
# On one core, the default teacher predicts so many tiles in about a seventh of the budget.
_UNLABELLED_TILES_PER_SECOND = 1
_UNLABELLED_TILES_RANGE = (8, 2000)
# The time that is reserved for exporting and judging the net.
_CLOSING_SECONDS = 5
_LABELS_STAGE_FRACTION = 0.15
# Held-out cells flatter a net that has trained on their neighbours alone. So it revises the teacher
# only if its error there is under this fraction of the teacher's.
_MAX_REVISING_ERROR = 0.6

_log = logging.getLogger(__name__)


def finetune(
    inputs: Iterable[Source], config: FinetuneConfig, progress: Progress
) -> FinetuneResult:
    """Write the tuned model if it is better on held-out labels, and else the starting model."""
    budget = Budget.since(time.monotonic(), config.time or _DEFAULT_SECONDS, config.epochs)
    sources = list(iter_scenes(inputs))
    if not sources:
        raise UsageError("give the scenes that the labels lie on")
    start = checkpoint_path(config.model or BUNDLED_MODEL)
    default_teacher = BUILDINGS_LARGE.path if start == BUNDLED_MODEL else start
    teacher = checkpoint_path(config.teacher or default_teacher)
    output = config.output
    guard = OutputGuard(overwrite=config.overwrite, inputs=[start, teacher])
    with (
        removed_if_unused(output.parent),
        staged_files(output.parent, [output.name], lambda: guard.check(output)) as staging,
        scratch_folder(output) as scratch,
    ):
        job = _Job(config, start, teacher, budget=budget, scratch=scratch, progress=progress)
        graph, result = job.run(sources)
        (staging / output.name).write_bytes(graph)
    return replace(result, seconds=round(budget.elapsed(), 1))


class _Job:
    """One fine-tuning. Making it loads and checks the files `start` and `teacher`."""

    def __init__(
        self,
        config: FinetuneConfig,
        start: Path,
        teacher: Path,
        *,
        budget: Budget,
        scratch: Path,
        progress: Progress,
    ) -> None:
        self._config = config
        self._start = start
        self._teacher_path = teacher
        self._budget = budget
        self._scratch = scratch
        self._progress = progress
        self._notes = Notes()
        self._device = choose_device(config.device)
        self._checkpoint = load_trained(start)
        card = self._checkpoint.card
        if card.task != "segmentation":
            raise RsnasError(f"{start}: is a classifier; fine-tune it with rsnas train --init")
        if card.kind == "cover":
            config.refuse(CORRECTION_OPTIONS, "to land cover, which takes only --labels")
        self._teacher = Teacher(teacher, card, self._device)
        self._is_export = start.suffix.lower() == ".onnx"
        self._graph = start.read_bytes() if self._is_export else export_in_fp32(start)
        self._model = Model(start, graph=self._graph)

    def run(self, sources: list[Source]) -> tuple[bytes, FinetuneResult]:
        """Return the model to write, and its record."""
        examples, result = self._read(sources)
        if examples is None:
            self._notes.warn(
                "the labels are too few to tell whether a model is better, so the starting model "
                f"was written unchanged; label or correct {MIN_LABELS} buildings at the very "
                "least, and spread them out"
            )
            return self._graph, result

        task, steps = self._train(examples)
        self._progress("exporting and judging the model", 1)
        graph = self._export(task, examples, steps)
        # The files are judged, and not the nets, so that the cost of int8 counts too.
        tuned = Model(self._config.output, graph=graph)
        before = task.validator.score_model(self._model)
        after = task.validator.score_model(tuned)
        teacher = self._teacher_path
        result = replace(
            result,
            before=before,
            held_out=examples.held_out,
            teacher=teacher.stem if teacher in BUNDLED_MODELS else str(teacher),
            steps=steps,
        )
        if is_better(after, before):
            precision = tuned.card.precision
            return graph, replace(result, outcome="improved", after=after, precision=precision)
        self._notes.warn(
            "the labels gave no gain on the ground that was held out, so the starting model was "
            "written unchanged; check that they fit the imagery, or label more"
        )
        return self._graph, replace(result, outcome="no_gain", after=before, rejected=after)

    def _read(self, sources: list[Source]) -> tuple[SceneExamples | None, FinetuneResult]:
        """Return the examples, and the record of a fine-tuning that has too few."""
        config = self._config
        model = self._model
        inputs = FinetuneInputs(
            sources=sources,
            config=config,
            model=model.path,
            card=model.card,
            scratch=self._scratch,
            notes=self._notes,
            progress=self._progress,
        )
        labels = inputs.open_labels()
        least, most = _UNLABELLED_TILES_RANGE
        wanted = round((config.time or _DEFAULT_SECONDS) * _UNLABELLED_TILES_PER_SECOND)
        tiles = read_scene_tiles(
            inputs.open_scenes(),
            labels,
            self._scratch,
            unlabelled_count=min(max(wanted, least), most),
            seed=config.seed,
            progress=self._progress,
        )
        self._notes.add(**labels.notes.facts)
        if tiles.is_sampled:
            self._notes.warn(
                f"only a sample of {MAX_CELLS} squares of the labelled ground was used; to learn "
                "from all of it, run rsnas tile and rsnas train --init"
            )
        examples = make_examples(
            tiles,
            model.card,
            start=self._predict_with_start,
            teacher=self._teacher.segment,
            scratch=self._scratch,
            seed=config.seed,
            notes=self._notes,
            progress=self._progress,
        )
        return examples, FinetuneResult(
            input=str(sources[0]),
            output=str(config.output),
            outcome="too_few_labels",
            labelled=labels.counts.get("labelled"),
            added=labels.counts.get("added"),
            removed=labels.counts.get("removed"),
            scenes=len(inputs.scenes),
            labelled_scenes=tiles.labelled_scenes,
            precision=model.card.precision,
            seconds=0,
            notes=self._notes,
        )

    def _train(self, examples: SceneExamples) -> tuple[SceneTask, int]:
        """Run both stages, and return the task of the second and the number of steps."""
        net, architecture, _ = self._checkpoint
        card = self._model.card
        budget = self._budget.with_half_left().less(_CLOSING_SECONDS)
        task = SceneTask(examples, card, architecture, stage=LABELS_STAGE)
        recalibrate_for(net, task)
        steps = self._run_stage(task, budget.fraction_of_remaining(_LABELS_STAGE_FRACTION))
        teacher_error = 1 - iou_of(task.validator.score_teacher())
        if 1 - iou_of(task.validate(net)) < _MAX_REVISING_ERROR * teacher_error:
            _log.info("the labels have made the net better than its teacher, which is revised")
            examples = revise_teacher(
                examples,
                start=self._predict_with_start,
                tuned=partial(predict_patch, Predictor(net, card).run, card),
                scratch=self._scratch,
                progress=self._progress,
            )
        task = SceneTask(examples, card, architecture, stage=DISTILLATION_STAGE)
        # Revising the teacher of a large net is slow, and must not take this stage's time.
        rest = budget.with_half_left().fraction_of_remaining(1, spent=_LABELS_STAGE_FRACTION)
        return task, steps + self._run_stage(task, rest)

    def _run_stage(self, task: SceneTask, budget: Budget) -> int:
        trainer = Trainer(self._checkpoint.net, task, self._device, seed=self._config.seed)
        trainer.freezes_bn = True
        trainer.begin(budget)
        with retain_freed_memory():
            for _ in trainer.run():
                self._progress(f"training on {self._device.type}", trainer.schedule.progress)
        return trainer.steps

    def _predict_with_start(self, patch: Patch) -> NDArray[np.uint8]:
        return self._model.predict([patch])[0]

    def _export(self, task: SceneTask, examples: SceneExamples, steps: int) -> bytes:
        """Export the net as its start was, so that it runs on the same windows and as fast."""
        net, architecture, _ = self._checkpoint
        start = self._model.card
        provenance = {
            "rsnas": __version__,
            "architecture": architecture.origin,
            "seed": self._config.seed,
            "recipe": task.recipe.to_state(),
            "init": digest(self._start),
            "teacher": digest(self._teacher_path),
            "steps": steps,
        }
        _, scores = task.calibrate(net)
        card = start.model_copy(update={"provenance": provenance, "scores": scores})
        checkpoint = Checkpoint(net.cpu().eval(), architecture, card)
        precision = start.precision if self._is_export else "auto"
        config = ExportConfig(output=self._config.output, precision=precision)
        # The export's doubts do not matter here, because its result is judged next.
        exported = export_checkpoint(
            checkpoint, examples.check_tiles(card), config, notes=Notes(), source=self._start
        )
        return exported.graph
