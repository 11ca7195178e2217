"""Output names, writes that appear whole or not at all, and versioned JSON documents."""

import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from rsnas.errors import RsnasError, first_line
from rsnas.publishing import SCRATCH_PREFIX, drafts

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
        self.overwrite = overwrite
        resolved = {Path(os.path.realpath(source)): source for source in inputs}
        self._input_in = {
            at: source for own, source in resolved.items() for at in (own, *own.parents)
        }

    def check(self, path: Path) -> None:
        if not path.exists():
            return
        self.protect_inputs(path)
        if not self.overwrite and not _is_empty_folder(path):
            raise RsnasError(
                f"{path}: already exists; pass --overwrite to replace it, or change -o"
            )

    def protect_inputs(self, path: Path) -> None:
        if source := self._input_in.get(path.resolve()):
            raise RsnasError(f"{path}: writing here would replace the input {source}; change -o")


@contextmanager
def scratch_folder(beside: Path) -> Iterator[Path]:
    """A hidden folder on the same disk as `beside`, removed afterwards."""
    beside.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        None, SCRATCH_PREFIX, beside.parent, ignore_cleanup_errors=True
    ) as folder:
        yield Path(folder)


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a draft path; on success the draft, and any sidecars, take their final names."""
    with drafts(path.parent, [path.name]) as folder:
        yield folder / path.name


@contextmanager
def atomic_folder(
    path: Path, owned: Iterable[str], overwrite: bool, inputs: Iterable[Path] = ()
) -> Iterator[Path]:
    """Yield a draft folder whose entries move into `path` on success.

    `owned` names every entry that the command can write, with the one that marks the folder as
    complete first. Only those are ever replaced, so other files in the folder are safe.
    """
    require_no_file(path)
    names, guard = list(owned), OutputGuard(overwrite, inputs)

    def check() -> None:
        for name in names:
            guard.check(path / name)
            require_own_folder(path / name, path / names[0])

    with removed_if_unused(path), drafts(path, names, check) as draft:
        yield draft


@contextmanager
def removed_if_unused(folder: Path) -> Iterator[None]:
    """A failure should not leave an empty output folder that was not there before."""
    is_new = not folder.exists()
    try:
        yield
    finally:
        if is_new and _is_empty_folder(folder):
            folder.rmdir()


def require_no_file(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise RsnasError(f"{folder}: is a file, but this command writes a folder; change -o")


def require_own_folder(path: Path, marker: Path) -> None:
    """Not even --overwrite removes a folder that lacks the marker of our own output beside it."""
    if path.is_dir() and any(path.iterdir()) and not marker.exists():
        raise RsnasError(f"{path}: was not written by this command; change -o")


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
