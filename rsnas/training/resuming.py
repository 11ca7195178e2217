"""The file from which a stopped training or search continues."""

import json
import pickle
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from rsnas.batch import Record
from rsnas.errors import RsnasError
from rsnas.files import atomic_file
from rsnas.training import ranks
from rsnas.training.budget import Budget

RESUME_NAME = "resume.pt"
_FORMAT, _VERSION = "rsnas resume state", 1
# A kill loses this share of the time so far; saving takes no more than the same share.
_SHARE = 0.01
_MIN_SECONDS_APART = 1.0

State = dict[str, Any]


class Resumption:
    """`state` is where a stopped run was.

    Only the leader reads and writes the file, so the ranks need no shared disk.
    """

    def __init__(
        self, folder: Path, settings: dict[str, Any], budget: Budget, resume: bool
    ) -> None:
        self._path, self._settings = folder / RESUME_NAME, json.loads(json.dumps(settings))
        stored = ranks.from_leader(lambda: self._read() if resume and self._path.exists() else {})
        self.state: State = stored.get("state", {})
        self._record: Record | None = stored.get("record")
        self.budget = budget.after(stored.get("seconds", 0))
        self._due = 0.0

    def finished(self, source: Path, result: Path) -> Record | None:
        """The record of a run that has ended, if its `result` is still there."""
        if not (self._record and ranks.from_leader(result.exists)):
            return None
        return self._record | {"input": str(source), "status": "skipped"}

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

    def finish(self, record: Record) -> Record:
        self._write({"record": record})
        return record

    def _write(self, fields: State) -> None:
        if ranks.is_leader():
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
