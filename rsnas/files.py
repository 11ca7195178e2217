"""Output names, and writes that appear whole or not at all."""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rsnas.errors import RsnasError
from rsnas.publishing import SCRATCH_PREFIX, drafts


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


def nearest_folder(path: Path) -> Path:
    """For scratch on the output's disk, without making a folder that a failure would leave."""
    return next(filter(Path.is_dir, (path, *path.resolve().parents)))


def require_no_file(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise RsnasError(f"{folder}: is a file, but this command writes a folder; change -o")


def require_own_folder(path: Path, marker: Path) -> None:
    """Not even --overwrite removes a folder that lacks the marker of our own output beside it."""
    if path.is_dir() and any(path.iterdir()) and not marker.exists():
        raise RsnasError(f"{path}: was not written by this command; change -o")


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())
