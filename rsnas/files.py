"""Output names, writes that appear whole or not at all, and versioned JSON documents."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from rsnas.errors import RsnasError, first_line

MAX_DOCUMENT_BYTES = 16 * 2**20


def stem(path: Path) -> str:
    """The file name less its format suffix; other dots stay."""
    if path.is_dir():
        return path.resolve().name
    return path.name[: -len(".tar.gz")] if path.name.lower().endswith(".tar.gz") else path.stem


def require_file(path: Path) -> None:
    if path.exists():
        return
    if url := re.match(r"(\w{2,}):/+(?:[^/?]*@)?([^?]*)", str(path)):
        raise RsnasError(
            f"{url[1]}://{url[2]}: only scenes are read by URL, and only over http(s); download it"
        )
    raise RsnasError(f"{path}: no such file; check the path")


class OutputGuard:
    """Refuses to replace an input ever, and anything else unasked."""

    def __init__(self, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
        self._overwrite = overwrite
        resolved = {Path(os.path.realpath(source)): source for source in inputs}
        self._input_in = {
            at: source for own, source in resolved.items() for at in (own, *own.parents)
        }

    def check(self, path: Path) -> None:
        if not path.exists():
            return
        if source := self._input_in.get(path.resolve()):
            raise RsnasError(f"{path}: writing here would replace the input {source}; change -o")
        if not self._overwrite and not _is_empty_folder(path):
            raise RsnasError(
                f"{path}: already exists; pass --overwrite to replace it, or change -o"
            )


@contextmanager
def scratch_folder(beside: Path) -> Iterator[Path]:
    """A hidden folder on the same disk as `beside`, removed afterwards."""
    beside.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".rsnas-", dir=beside.parent) as folder:
        yield Path(folder)


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a draft path; on success the draft, and any sidecars, take their final names."""
    with scratch_folder(path) as scratch:
        draft = scratch / path.name
        yield draft
        for sidecar in set(scratch.iterdir()) - {draft}:
            sidecar.replace(path.with_name(sidecar.name))
        draft.replace(path)


@contextmanager
def atomic_folder(
    path: Path, owned: Iterable[str], overwrite: bool, inputs: Iterable[Path] = ()
) -> Iterator[Path]:
    """Yield a draft folder whose entries move into `path` on success.

    `owned` names every entry that the command can write, with the one that marks the folder as
    complete first. Only those are ever replaced, so other files in the folder are safe.
    """
    if path.exists() and not path.is_dir():
        raise RsnasError(f"{path}: is a file, but this command writes a folder; change -o")
    marker, *others = owned
    guard = OutputGuard(overwrite, inputs)
    for name in (marker, *others):
        guard.check(path / name)
        if (path / name).is_dir() and any((path / name).iterdir()) and not (path / marker).exists():
            raise RsnasError(f"{path / name}: was not written by this command; change -o")
    is_new = not path.exists()
    try:
        with scratch_folder(path / marker) as scratch:
            draft, replaced = scratch / "new", scratch / "old"
            draft.mkdir()
            replaced.mkdir()
            yield draft
            for name in (marker, *others):
                if (path / name).exists():
                    shutil.move(path / name, replaced / name)
            for name in (*others, marker):
                if (draft / name).exists():
                    (draft / name).replace(path / name)
    finally:
        if is_new and _is_empty_folder(path):
            path.rmdir()


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


class Frozen(BaseModel):
    """An immutable part of a stored document."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Document(Frozen):
    """JSON that users keep. It names its format and version, so that later releases can open it.

    So far each version has only added fields and values, so earlier ones need no migration.
    """

    FORMAT: ClassVar[str]
    VERSION: ClassVar[int]

    def to_json(self) -> str:
        header = {"format": self.FORMAT, "version": self.VERSION}
        return json.dumps(header | self.model_dump(mode="json"), indent=2) + "\n"

    def save(self, path: Path) -> None:
        with atomic_file(path) as draft:
            draft.write_text(self.to_json(), encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> Self:
        require_file(path)
        if path.stat().st_size > MAX_DOCUMENT_BYTES:
            raise RsnasError(f"{path}: over 16 MB, too large for an {cls.FORMAT}; check the path")
        return cls.from_json(path.read_bytes(), path)

    @classmethod
    def from_json(cls, text: str | bytes, source: Path) -> Self:
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise RsnasError(
                f"{source}: not an {cls.FORMAT} ({first_line(error)}); check the path"
            ) from error
        if not isinstance(fields, dict) or fields.pop("format", None) != cls.FORMAT:
            raise RsnasError(f"{source}: not an {cls.FORMAT}; check the path")
        version = fields.pop("version", None)
        if version not in range(1, cls.VERSION + 1):
            raise RsnasError(
                f"{source}: {cls.FORMAT} version {version}, but this release reads up to "
                f"{cls.VERSION}; upgrade rsnas"
            )
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            fault = error.errors()[0]
            where = ".".join(map(str, fault["loc"])) or "content"
            raise RsnasError(
                f"{source}: bad {cls.FORMAT} ({where}: {fault['msg']}); mend or rebuild it"
            ) from error
