"""The commands as functions, for scripts and notebooks. docs/python.md is the manual.

Each is a workflow that also takes text for its paths, checks its arguments, and runs to its end.
"""

import os
from collections.abc import Callable, Iterable
from functools import partial, wraps
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ConfigDict, validate_call

from rsnas.batch.runner import Batching, Shard
from rsnas.commands.classify import classify as _classify
from rsnas.commands.classify_grid import Cells
from rsnas.commands.classify_grid import classify_grid as _classify_grid
from rsnas.commands.evaluate import Scoring
from rsnas.commands.evaluate import evaluate as _evaluate
from rsnas.commands.export import ExportOptions
from rsnas.commands.export import export as _export
from rsnas.commands.info import info as _info
from rsnas.commands.prepare import Preparation
from rsnas.commands.prepare import write_whole as _write_whole
from rsnas.commands.segment import SegmentOptions
from rsnas.commands.segment import segment as _segment
from rsnas.commands.tile import Tiling
from rsnas.commands.tile import tile as _tile
from rsnas.errors import RsnasError, UsageError
from rsnas.inference.classifier import ClassifyOptions
from rsnas.nets.registry import Ablation
from rsnas.records import Progress, Record, silent
from rsnas.search.spaces import Plan
from rsnas.training.learning import Learning, Student
from rsnas.training.recipes import Adjustments
from rsnas.utils.paths import as_input

__all__ = [
    "Ablation", "Adjustments", "Batching", "Cells", "ClassifyOptions", "ExportOptions",
    "PolygonOptions", "LabelSpec", "Learning", "Plan", "Preparation", "Record", "RsnasError",
    "OrthoOptions", "Scoring", "SegmentOptions", "Shard", "Student", "Tiling", "UsageError",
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
    from rsnas.commands.search import search  # imports torch

    return _checked(search)(dataset, output, plan, learning, overwrite, progress)


def train(
    dataset: Name,
    output: Name,
    student: Student = Student(),
    learning: Learning = Learning(),
    overwrite: bool = False,
    progress: Progress = silent,
) -> Record | None:
    from rsnas.commands.train import train  # imports torch

    return _checked(train)(dataset, output, student, learning, overwrite, progress)
