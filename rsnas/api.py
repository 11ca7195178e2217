"""The commands as functions, for scripts and notebooks. docs/python.md is the manual.

Each is a workflow that also takes text for its paths, checks its arguments, and runs to its end.
"""

import os
from collections.abc import Callable, Iterable
from functools import partial, wraps
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ConfigDict, validate_call

from rsnas.batch import Batching, Record, Shard
from rsnas.datasets.classes import LabelOptions
from rsnas.errors import RsnasError, UsageError
from rsnas.footprints.style import FootprintStyle
from rsnas.imagery.options import SceneOptions
from rsnas.nets.named import Ablation
from rsnas.progress import Progress, silent
from rsnas.search.methods import Plan
from rsnas.training.recipe import Adjustments
from rsnas.urls import as_input
from rsnas.workflows.classify import ClassifyOptions
from rsnas.workflows.classify import classify as _classify
from rsnas.workflows.classify_grid import Cells
from rsnas.workflows.classify_grid import classify_grid as _classify_grid
from rsnas.workflows.evaluate import Scoring
from rsnas.workflows.evaluate import evaluate as _evaluate
from rsnas.workflows.export import ExportOptions
from rsnas.workflows.export import export as _export
from rsnas.workflows.info import info as _info
from rsnas.workflows.learning import Learning, Student
from rsnas.workflows.prepare import Preparation
from rsnas.workflows.prepare import write_whole as _write_whole
from rsnas.workflows.segment import SegmentOptions
from rsnas.workflows.segment import segment as _segment
from rsnas.workflows.tile import Tiling
from rsnas.workflows.tile import tile as _tile

__all__ = [
    "Ablation", "Adjustments", "Batching", "Cells", "ClassifyOptions", "ExportOptions",
    "FootprintStyle", "LabelOptions", "Learning", "Plan", "Preparation", "Record", "RsnasError",
    "SceneOptions", "Scoring", "SegmentOptions", "Shard", "Student", "Tiling", "UsageError",
    "classify", "classify_grid", "evaluate", "export", "info", "search", "segment", "tile", "train",
    "write_whole",
]  # fmt: skip

Result = TypeVar("Result")
Name = str | Path


def _checked(workflow: Callable[..., Result]) -> Callable[..., Result]:
    return validate_call(config=ConfigDict(revalidate_instances="always"))(workflow)


def _batch(workflow: Callable[..., Iterable[Record]]) -> Callable[..., list[Record]]:
    @wraps(workflow)
    def run(inputs: Name | Iterable[Name], *arguments: Any, **keywords: Any) -> list[Record]:
        names = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
        paths = (name if isinstance(name, Path) else as_input(os.fspath(name)) for name in names)
        # Bound before the check, which would make a plain path of a URL.
        return list(_checked(partial(workflow, paths))(*arguments, **keywords))

    return run


tile, write_whole, segment = _batch(_tile), _batch(_write_whole), _batch(_segment)
classify, classify_grid = _batch(_classify), _batch(_classify_grid)
evaluate, info, export = _batch(_evaluate), _batch(_info), _checked(_export)


def search(
    dataset: Name,
    output: Name,
    plan: Plan = Plan(),
    learning: Learning = Learning(),
    overwrite: bool = False,
    progress: Progress = silent,
) -> Record | None:
    from rsnas.workflows.search import search  # imports torch

    return _checked(search)(dataset, output, plan, learning, overwrite, progress)


def train(
    dataset: Name,
    output: Name,
    student: Student = Student(),
    learning: Learning = Learning(),
    overwrite: bool = False,
    progress: Progress = silent,
) -> Record | None:
    from rsnas.workflows.train import train  # imports torch

    return _checked(train)(dataset, output, student, learning, overwrite, progress)
