"""Give a set of files their final names: all of them, or none.

No file system renames several files at once, so the earlier set is moved aside first, and is put
back if anything fails. After `kill -9` in that instant, the next attempt at the set puts it back.

Output names, and writes that appear whole or not at all.
"""

import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from rsnas.errors import RsnasError
from rsnas.utils.signals import uninterrupted

SCRATCH_PREFIX = ".rsnas-"
_NEW, _OLD, _ARRIVING = "new", "old", "arriving.json"


@contextmanager
def staged_files(
    folder: Path, names: Sequence[str], check: Callable[[], None] = lambda: None, tag: str = ""
) -> Iterator[Path]:
    """Yield a hidden folder whose entries move into `folder` on success.

    They replace all of `names`, of which the first marks the set as complete. `check` may refuse,
    both before the work and after it, since another process may have written there meanwhile.
    `tag` goes into the hidden folder's name.
    """
    recover(folder, names[0])
    check()
    folder.mkdir(parents=True, exist_ok=True)
    scratch = tempfile.TemporaryDirectory(
        None, SCRATCH_PREFIX + tag, folder, ignore_cleanup_errors=True
    )
    try:
        staged = Path(scratch.name, "set")
        (staged / _NEW).mkdir(parents=True)
        yield staged / _NEW
        with _locked(folder), uninterrupted():
            _undo(folder, names[0])
            check()
            _swap(staged, folder, names)
    finally:
        with uninterrupted():
            scratch.cleanup()


def recover(folder: Path, marker: str) -> None:
    """Put back the earlier set, if a process was killed while it replaced that."""
    if os.path.lexists(_swap_folder(folder, marker)):
        with _locked(folder), uninterrupted():
            _undo(folder, marker)


def _swap(staged: Path, folder: Path, names: Sequence[str]) -> None:
    marker = names[0]
    arriving = sorted((path.name for path in (staged / _NEW).iterdir()), key=marker.__eq__)
    leaving = [n for n in dict.fromkeys([*names, *arriving]) if os.path.lexists(folder / n)]
    for name in leaving:
        if (folder / name).is_dir() and (staged / _NEW / name).is_file():
            raise RsnasError(f"{folder / name}: is a folder, but a file goes here; change -o")
    if arriving == [marker] and leaving in ([], arriving) and (staged / _NEW / marker).is_file():
        (staged / _NEW / marker).replace(folder / marker)
        return
    (staged / _OLD).mkdir()
    (staged / _ARRIVING).write_text(json.dumps(arriving))
    swap = staged.rename(_swap_folder(folder, marker))
    try:
        for name in leaving:
            (folder / name).rename(swap / _OLD / name)
        for name in arriving:
            (swap / _NEW / name).rename(folder / name)
    except BaseException:
        _undo(folder, marker)
        raise
    swap.rename(staged)


def _undo(folder: Path, marker: str) -> None:
    """Can itself be killed and run again at any point."""
    swap = _swap_folder(folder, marker)
    if not swap.exists():
        return
    if any((swap / _NEW).iterdir()):
        for name in json.loads((swap / _ARRIVING).read_text()):
            # The name comes from a file, so it must not lead out of the folder.
            is_moved = name == Path(name).name and not os.path.lexists(swap / _NEW / name)
            if is_moved and os.path.lexists(folder / name):
                (folder / name).rename(swap / _NEW / name)
        for old in sorted((swap / _OLD).iterdir(), key=lambda path: path.name == marker):
            if not os.path.lexists(folder / old.name):
                old.rename(folder / old.name)
    with tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=folder) as rubbish:
        swap.rename(Path(rubbish, "set"))


def _swap_folder(folder: Path, marker: str) -> Path:
    return folder / f".rsnas.swap-{hashlib.sha256(os.fsencode(marker)).hexdigest()[:16]}"


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keep other writers out, where the file system can. The lock dies with its process."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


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
    with staged_files(path.parent, [path.name]) as folder:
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

    with removed_if_unused(path), staged_files(path, names, check) as draft:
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
