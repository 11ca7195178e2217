"""Start a training or a search in its folder, or resume it from `resume.pt`.

That file holds the settings of the run, and either its latest state or, once it has finished, its
record. It is loaded with `weights_only`, so it runs no code.
"""

import json
import logging
import pickle
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from filelock import FileLock, Timeout

from rsnas.card import check_version
from rsnas.config.groups import RunOptions
from rsnas.errors import RsnasError
from rsnas.records import Record
from rsnas.training import distributed
from rsnas.training.budget import Budget
from rsnas.training.device import choose_device, retain_freed_memory
from rsnas.training.recipes import STORED_KEYS
from rsnas.training.tasks import Task
from rsnas.training.trainer import State
from rsnas.utils.atomic import OutputGuard, atomic_file, removed_if_unused, require_no_file

RESUME_NAME = "resume.pt"

_LOCK_NAME = ".rsnas.lock"
_FORMAT = "rsnas resume state"
_VERSION = 1
# A kill loses this fraction of the time so far, and saving takes no more than the same fraction.
_SAVE_FRACTION = 0.01
_MIN_SAVE_INTERVAL_SECONDS = 1.0
# A message shows a setting's old and new value only if together they are shorter than this.
_MAX_SHOWN_CHARACTERS = 40
_FIELD_NAMES = {key: name for name, key in STORED_KEYS.items()}

Result = TypeVar("Result", bound=Record)

_log = logging.getLogger(__name__)


@contextmanager
def open_run(config: RunOptions, result_names: Iterable[str]) -> Iterator["Run"]:
    """Lock and guard the output folder, and set up the device, the process group and the allocator.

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
    device = choose_device(config.device)
    with retain_freed_memory(), distributed.process_group(device), ExitStack() as stack:

        def claim_folder() -> bool:
            stack.enter_context(_locked(config.output))
            return _guard_output(config, result_names)

        is_replacing = distributed.broadcast_from_rank0(claim_folder)
        yield Run(config, device, is_replacing=is_replacing, started=started)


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

    def start(self, task: Task, **settings: Any) -> "ResumeState":
        """Seed torch, and return the state from which the run starts or continues.

        Args:
            task: The loaded dataset and its recipe.
            **settings: The command's other settings, as JSON values. A run resumes only with the
                settings that it had.
        """
        config = self.config
        epochs = config.epochs
        if epochs is None and config.time is None:
            epochs = task.recipe.epochs
        budget = Budget.since(self.started, config.time, epochs)
        settings |= {
            "time": budget.seconds,
            "epochs": budget.epochs,
            "seed": config.seed,
            "processes": distributed.get_world_size(),
            "recipe": task.recipe.to_state(),
            "dataset": f"{task.card.to_json()} {task.checksum}",
        }
        _log.info("recipe: %s", json.dumps(task.recipe.model_dump(mode="json", by_alias=False)))
        if budget.epochs:
            _log.info("budget: %g epochs of %.1f batches", budget.epochs, task.batches_per_epoch)
        else:
            _log.info("budget: %g seconds", budget.seconds)
        torch.manual_seed(config.seed)
        return ResumeState(config.output, settings, budget, resume=config.resume)


class ResumeState:
    """A run's `resume.pt`. Only rank 0 reads and writes it, so the ranks need no shared disk.

    Args:
        folder: The run's folder.
        settings: All that must be the same for the run to resume.
        budget: The whole budget.
        resume: Whether to read the file, if there is one.

    Attributes:
        state: What a stopped run last saved; empty for a new run.
        budget: The budget, in which the time of a stopped run counts as used.
    """

    def __init__(
        self, folder: Path, settings: dict[str, Any], budget: Budget, *, resume: bool
    ) -> None:
        self._path = folder / RESUME_NAME
        # The round trip turns tuples into lists, as they are in the stored settings.
        self._settings = json.loads(json.dumps(settings))
        stored = distributed.broadcast_from_rank0(self._read) if resume else {}
        self.state: State = stored.get("state", {})
        self.budget = budget.after(stored.get("seconds", 0))
        self._record: dict[str, Any] | None = stored.get("record")
        self._next_save = 0.0
        if self.state:
            _log.info("%s: resuming after %.0f seconds", self._path, stored["seconds"])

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
        """Return a new run's budget, with at least half left. Call it once all is loaded."""
        self.budget = self.budget.with_half_left()
        return self.budget

    def keep(self, state: Callable[[], State]) -> None:
        """Save `state()` at the first call, and then at growing intervals. Call it every step."""
        now = time.monotonic()
        if now < self._next_save:
            return
        self._write({"state": state(), "seconds": self.budget.elapsed()})
        save_seconds = time.monotonic() - now
        self._next_save = now + max(
            _MIN_SAVE_INTERVAL_SECONDS,
            _SAVE_FRACTION * self.budget.elapsed(),
            save_seconds / _SAVE_FRACTION,
        )

    def finish(self, record: Record) -> None:
        """Replace the saved state with the run's record, so that `--resume` skips the run."""
        self._write({"record": dict(record)})

    def _write(self, fields: State) -> None:
        if not distributed.is_rank0():
            return
        header = {"format": _FORMAT, "version": _VERSION, "settings": self._settings}
        with atomic_file(self._path) as staged, staged.open("wb") as file:
            try:
                torch.save(header | fields, file)
            except RuntimeError as error:
                # torch hides the file's own error, such as a full disk, behind this one.
                raise error.__context__ or error from None

    def _read(self) -> State:
        """Return the file's content, or nothing if there is no file."""
        if not (stored := _load(self._path)):
            return {}
        if difference := next(_differences(stored["settings"], self._settings), None):
            raise RsnasError(
                f"{self._path}: the run had {difference}; repeat its command, start a new run from "
                "its weights with --init, or pass --overwrite in place of --resume"
            )
        return stored


def stored_settings(folder: Path) -> dict[str, Any]:
    """Return the settings of the run in a folder, or nothing if it holds none."""
    return distributed.broadcast_from_rank0(lambda: _load(folder / RESUME_NAME).get("settings", {}))


def _load(path: Path) -> State:
    if not path.exists():
        return {}
    try:
        stored = torch.load(path, "cpu", weights_only=True)
        is_resume_file = stored["format"] == _FORMAT and isinstance(stored["version"], int)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, TypeError, ValueError):
        is_resume_file = False
    if not is_resume_file:
        raise RsnasError(
            f"{path}: not an {_FORMAT}; pass --overwrite, without --resume, to start again"
        )
    check_version(path, _FORMAT, stored["version"], _VERSION)
    return stored


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keep other runs out of a folder. The lock ends with its process, even if that is killed."""
    require_no_file(folder)
    with removed_if_unused(folder):
        lock = FileLock(folder / _LOCK_NAME, blocking=False)
        try:
            lock.acquire()
        except Timeout as error:
            raise RsnasError(
                f"{folder}: another run is writing to it; wait for that one, or change -o"
            ) from error
        try:
            yield
        finally:
            lock.release()
            (folder / _LOCK_NAME).unlink(missing_ok=True)


def _guard_output(config: RunOptions, result_names: Iterable[str]) -> bool:
    """Refuse to start where results would be lost, and return whether they may be replaced."""
    output = config.output
    holds_run = (output / RESUME_NAME).exists()
    # A resumed run replaces its own results.
    is_replacing = config.overwrite or (config.resume and holds_run)
    if holds_run and not is_replacing:
        raise RsnasError(
            f"{output}: already holds a run; pass --resume to continue it if it was stopped, "
            "or --overwrite to replace it, or change -o"
        )
    guard = OutputGuard(overwrite=is_replacing)
    for name in result_names:
        guard.check(output / name)
    return is_replacing


def _differences(stored: Any, current: Any, key: str = "") -> Iterator[str]:
    """Describe each setting that differs, as in "learning rate 0.01, not 0.02"."""
    if isinstance(stored, dict) and isinstance(current, dict):
        # A setting that the stopped run did not yet have cannot differ.
        for inner_key, value in stored.items():
            yield from _differences(value, current.get(inner_key), inner_key)
    elif stored != current:
        name = _FIELD_NAMES.get(key, key).replace("_", " ")
        if len(f"{stored}{current}") < _MAX_SHOWN_CHARACTERS:
            yield f"{name} {stored}, not {current}"
        else:
            yield f"another {name}"
