"""The file from which a stopped training or search continues.

The start of a training or a search in its folder, or its resumption.
"""

import json
import pickle
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from rsnas.config.groups import RunOptions
from rsnas.errors import RsnasError
from rsnas.records import Record
from rsnas.training import distributed
from rsnas.training.device import choose_device, retain_freed_memory
from rsnas.training.tasks import Task
from rsnas.training.trainer import Budget, State
from rsnas.utils.atomic import OutputGuard, atomic_file, require_no_file

RESUME_NAME = "resume.pt"
_FORMAT, _VERSION = "rsnas resume state", 1
# A kill loses this share of the time so far; saving takes no more than the same share.
_SHARE = 0.01
_MIN_SECONDS_APART = 1.0

Result = TypeVar("Result", bound=Record)


class ResumeState:
    """`state` is where a stopped run was.

    Only the leader reads and writes the file, so the ranks need no shared disk.
    """

    def __init__(
        self, folder: Path, settings: dict[str, Any], budget: Budget, resume: bool
    ) -> None:
        self._path, self._settings = folder / RESUME_NAME, json.loads(json.dumps(settings))
        stored = distributed.broadcast_from_rank0(
            lambda: self._read() if resume and self._path.exists() else {}
        )
        self.state: State = stored.get("state", {})
        self._record: dict[str, Any] | None = stored.get("record")
        self.budget = budget.after(stored.get("seconds", 0))
        self._due = 0.0

    def finished(self, source: Path, result: Path) -> dict[str, Any] | None:
        """The record of a run that has ended, if its `result` is still there."""
        if not (self._record and distributed.broadcast_from_rank0(result.exists)):
            return None
        return self._record | {"input": str(source), "status": "skipped"}

    def is_finished(self, result_file: Path) -> bool:
        """Return whether the run has ended, and its main result is still there."""
        return bool(self._record) and distributed.broadcast_from_rank0(result_file.exists)

    def skipped_result(
        self, result_type: type[Result], *, dataset: Path, output: Path
    ) -> Result | None:
        """Return a finished run's record with the status "skipped", or None except on rank 0.

        The paths are given again, because the folders may have moved since the run ended.
        """
        if self._record is None or not distributed.is_rank0():
            return None
        current = {"input": str(dataset), "output": str(output), "status": "skipped"}
        return result_type.from_state(self._record | current)

    def begin(self) -> Budget:
        """Call this once all is loaded, so that slow loading cannot starve the training."""
        self.budget = self.budget.with_half_left()
        return self.budget

    def keep(self, state: Callable[[], State]) -> None:
        """Call this between steps. It saves at the first call, and then now and again."""
        started = time.monotonic()
        if started >= self._due:
            self._write({"state": state(), "seconds": self.budget.elapsed()})
            cost = time.monotonic() - started
            apart = max(_MIN_SECONDS_APART, _SHARE * self.budget.elapsed(), cost / _SHARE)
            self._due = started + apart

    def finish(self, record: Record) -> None:
        self._write({"record": dict(record)})

    def _write(self, fields: State) -> None:
        if distributed.is_rank0():
            header = {"format": _FORMAT, "version": _VERSION, "settings": self._settings}
            with atomic_file(self._path) as draft, draft.open("wb") as file:
                try:
                    torch.save(header | fields, file)
                except RuntimeError as error:  # torch's word for the file's own error
                    raise error.__context__ or error from None

    def _read(self) -> State:
        try:
            stored = torch.load(self._path, "cpu", weights_only=True)
            is_ours = (stored["format"], stored["version"]) == (_FORMAT, _VERSION)
        except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, TypeError, ValueError):
            is_ours = False
        if not is_ours:
            raise RsnasError(
                f"{self._path}: not an {_FORMAT} of this release; pass --overwrite, without "
                "--resume, to start again"
            )
        if difference := next(_differences(stored["settings"], self._settings), None):
            raise RsnasError(
                f"{self._path}: the run had {difference}; repeat its command, start a new run from "
                "its weights with --init, or pass --overwrite in place of --resume"
            )
        return stored


def _differences(then: Any, now: Any, name: str = "") -> Iterator[str]:
    if isinstance(then, dict) and isinstance(now, dict):
        for key in then | now:
            yield from _differences(then.get(key), now.get(key), key.replace("_", " "))
    elif then != now:
        is_short = len(f"{then}{now}") < 40
        yield f"{name} {then}, not {now}" if is_short else f"another {name}"


def may_replace(output: Path, names: Iterable[str], overwrite: bool, resume: bool) -> bool:
    """Refuses to start where results would be lost. A resumed run replaces its own."""
    require_no_file(output)
    holds_run = (output / RESUME_NAME).exists()
    is_replacing = overwrite or (resume and holds_run)
    if holds_run and not is_replacing:
        raise RsnasError(
            f"{output}: already holds a run; pass --resume to continue it if it was stopped, "
            "or --overwrite to replace it, or change -o"
        )
    for name in names:
        OutputGuard(is_replacing).check(output / name)
    return is_replacing


def start_run(
    config: RunOptions, task: Task, output: Path, started: float, **settings: Any
) -> ResumeState:
    """The budget runs from `started`. A run resumes only with the settings that it had."""
    epochs = config.epochs or (None if config.time else task.recipe.epochs)
    budget = Budget.since(started, config.time, epochs)
    settings |= {
        "time": budget.seconds,
        "epochs": budget.epochs,
        "seed": config.seed,
        "processes": distributed.get_world_size(),
        "recipe": asdict(task.recipe),
        "dataset": f"{task.card.to_json()} {task.checksum}",
    }
    torch.manual_seed(config.seed)
    return ResumeState(output, settings, budget, config.resume)


@dataclass(frozen=True)
class Run:
    """A training or a search that may write to its folder, and has its device.

    Attributes:
        config: The command's options.
        device: The device of this process.
        is_replacing: Whether results that are already in the folder may be replaced.
        started: When the budget began, by `time.monotonic`.
    """

    config: RunOptions
    device: torch.device
    is_replacing: bool
    started: float

    def start(self, task: Task, **settings: Any) -> ResumeState:
        """Seed torch, and return the state from which the run starts or continues.

        Args:
            task: The loaded dataset and its recipe.
            **settings: The command's other settings, as JSON values. A run resumes only with the
                settings that it had.
        """
        return start_run(self.config, task, self.config.output, self.started, **settings)


@contextmanager
def open_run(config: RunOptions, result_names: Iterable[str]) -> Iterator[Run]:
    """Guard the output folder, and set up the device, the process group and the allocator.

    Args:
        config: The command's options. Its budget runs from this call.
        result_names: The files and folders that the run will write in `config.output`.

    Example:
        >>> with open_run(config, names) as run:
        ...     resume = run.start(load_task(), space="fast")
        ...     if resume.is_finished(best):
        ...         return resume.skipped_result(SearchResult, dataset=dataset, output=best)
    """
    started = time.monotonic()
    is_replacing = may_replace(config.output, result_names, config.overwrite, config.resume)
    device = choose_device(config.device)
    with retain_freed_memory(), distributed.process_group(device):
        yield Run(config, device, is_replacing=is_replacing, started=started)
