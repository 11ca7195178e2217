"""Atomic writes: files are made in a staging directory, and committed all together or not at all.

No file system renames several files at once. So a commit moves the earlier files aside, moves the
new ones in, and rolls back if anything fails. If the process is killed in that instant, the next
attempt to write those files rolls back first. This is written by hand because no library commits a
set of files; the tests kill it at every rename.
"""

import hashlib
import json
import logging
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from rsnas.errors import RsnasError
from rsnas.utils.signals import uninterrupted

# The name of every staging or scratch directory starts with this.
SCRATCH_PREFIX = ".rsnas-"

# A transaction is a directory with the staged files, the files that they replace, and a journal
# that lists the staged names.
_NEW = "new"
_OLD = "old"
_JOURNAL = "arriving.json"

_log = logging.getLogger(__name__)


@contextmanager
def staged_files(
    folder: Path, names: Sequence[str], check: Callable[[], None] = lambda: None, tag: str = ""
) -> Iterator[Path]:
    """Yield a staging directory whose entries are committed to `folder` on success.

    Args:
        folder: The destination, which is created if need be.
        names: Every entry of `folder` that the commit replaces or removes. The first is the
            marker: it is moved out first and in last, so it exists only beside a complete set.
        check: Raises to refuse the write. It is called before the work and again before the
            commit, since another process may have written there meanwhile.
        tag: Goes into the name of the hidden directory, so that its owner can be told.
    """
    marker = names[0]
    recover(folder, marker)
    check()
    with _hidden_folder(folder, tag) as scratch:
        transaction = scratch / "set"
        (transaction / _NEW).mkdir(parents=True)
        yield transaction / _NEW
        with _locked(folder), uninterrupted():
            _roll_back(folder, marker)
            check()
            _commit(transaction, folder, names)


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a staging path. On success that file takes its final name."""
    with staged_files(path.parent, [path.name]) as staging:
        yield staging / path.name


@contextmanager
def atomic_folder(
    path: Path,
    owned: Iterable[str],
    *,
    overwrite: bool,
    inputs: Iterable[Path] = (),
) -> Iterator[Path]:
    """Yield a staging directory whose entries are committed to an output folder on success.

    Args:
        path: The output folder.
        owned: Every entry that the command can write, with the one that marks the folder as
            complete first. Only these are ever replaced, so other files in the folder are safe.
        overwrite: Whether existing entries may be replaced.
        inputs: Files that may never be replaced.
    """
    require_no_file(path)
    names = list(owned)
    guard = OutputGuard(overwrite=overwrite, inputs=inputs)

    def check() -> None:
        for name in names:
            guard.check(path / name)
            require_own_folder(path / name, marker=path / names[0])

    with removed_if_unused(path), staged_files(path, names, check) as staging:
        yield staging


def recover(folder: Path, marker: str) -> None:
    """Roll back the commit of `marker` and its set of files, if a killed process left one."""
    if os.path.lexists(_open_transaction(folder, marker)):
        with _locked(folder), uninterrupted():
            _roll_back(folder, marker)


class OutputGuard:
    """Refuses ever to replace an input, and to replace anything else without `overwrite`.

    Its messages ask the user to change `flag`, the option that names the output.
    """

    def __init__(self, *, overwrite: bool, inputs: Iterable[Path] = (), flag: str = "-o") -> None:
        self.overwrite = overwrite
        self._flag = flag
        # For each input, and each folder above one, an input that replacing it would destroy.
        self._input_within: dict[Path, Path] = {}
        for source in inputs:
            real = Path(os.path.realpath(source))
            self._input_within.update(dict.fromkeys((real, *real.parents), source))

    def check(self, path: Path) -> None:
        """Refuse an output that exists and may not be replaced. An empty folder always may."""
        if not path.exists():
            return
        self.protect_inputs(path)
        if not self.overwrite and not _is_empty_folder(path):
            raise RsnasError(
                f"{path}: already exists; pass --overwrite to replace it, or change {self._flag}"
            )

    def protect_inputs(self, path: Path) -> None:
        """Refuse an output that is an input, or a folder that holds one."""
        if source := self._input_within.get(path.resolve()):
            raise RsnasError(
                f"{path}: writing here would replace the input {source}; change {self._flag}"
            )


def require_no_file(folder: Path) -> None:
    """Refuse an output folder that exists as a file."""
    if folder.exists() and not folder.is_dir():
        raise RsnasError(f"{folder}: is a file, but this command writes a folder; change -o")


def require_own_folder(path: Path, marker: Path) -> None:
    """Refuse to replace a non-empty folder unless `marker` shows that rsnas wrote it.

    Not even `--overwrite` lifts this rule.
    """
    if path.is_dir() and any(path.iterdir()) and not marker.exists():
        raise RsnasError(f"{path}: was not written by this command; change -o")


def scratch_folder(beside: Path) -> AbstractContextManager[Path]:
    """Return a context with a hidden directory on the same disk as `beside`."""
    return _hidden_folder(beside.parent)


@contextmanager
def removed_if_unused(folder: Path) -> Iterator[None]:
    """Remove `folder` afterwards if the block created it and left it empty, as a failure does."""
    is_new = not os.path.lexists(folder)
    try:
        yield
    finally:
        if is_new:
            with suppress(OSError):  # it is not empty, perhaps because another shard writes there
                folder.rmdir()


def nearest_folder(path: Path) -> Path:
    """Return `path` if it is a folder, or else its nearest ancestor that exists.

    Scratch files go there to be on the output's disk, without a new folder that a failure would
    leave behind.
    """
    return next(filter(Path.is_dir, (path, *path.resolve().parents)))


@contextmanager
def _hidden_folder(parent: Path, tag: str = "") -> Iterator[Path]:
    """Yield a new directory in `parent`, and remove it afterwards.

    Those of `tempfile` are for their owner only. On Windows their files inherit that, and keep it
    when they are renamed, so nobody else could read the results in a shared folder.
    """
    folder = parent / f"{SCRATCH_PREFIX}{tag}{secrets.token_hex(6)}"
    try:
        folder.mkdir(parents=True)
        yield folder
    finally:
        with uninterrupted():
            shutil.rmtree(folder, ignore_errors=True)


def _commit(transaction: Path, folder: Path, names: Sequence[str]) -> None:
    """Replace `names` in `folder` with the staged files of a transaction."""
    marker = names[0]
    staging = transaction / _NEW
    incoming = _marker_last((path.name for path in staging.iterdir()), marker)
    outgoing = [
        name for name in dict.fromkeys([*names, *incoming]) if os.path.lexists(folder / name)
    ]
    for name in outgoing:
        if name not in names:
            # No check has allowed this, so a writer that misnames a file must not get through.
            raise RsnasError(f"{folder / name}: already exists; move it away, or change -o")
        if (folder / name).is_dir() and (staging / name).is_file():
            raise RsnasError(f"{folder / name}: is a folder, but a file goes here; change -o")

    is_one_file = incoming == [marker] and (staging / marker).is_file()
    if is_one_file and outgoing in ([], [marker]):
        # One rename is atomic by itself.
        (staging / marker).replace(folder / marker)
        return

    (transaction / _OLD).mkdir()
    (transaction / _JOURNAL).write_text(json.dumps(incoming))
    opened = transaction.rename(_open_transaction(folder, marker))
    try:
        for name in outgoing:
            (folder / name).rename(opened / _OLD / name)
        for name in incoming:
            (opened / _NEW / name).rename(folder / name)
    except BaseException:
        _roll_back(folder, marker)
        raise
    opened.rename(transaction)


def _roll_back(folder: Path, marker: str) -> None:
    """Undo an unfinished commit. This can itself be killed at any point, and run again."""
    opened = _open_transaction(folder, marker)
    if not opened.exists():
        return
    # If no staged file is left, the commit was complete and only its cleanup is missing.
    if any((opened / _NEW).iterdir()):
        _log.info("%s: rolling back an unfinished commit", folder / marker)
        for name in json.loads((opened / _JOURNAL).read_text()):
            # The name comes from a file, so it must not lead out of the folder.
            is_bare_name = name == Path(name).name
            was_moved = is_bare_name and not os.path.lexists(opened / _NEW / name)
            if was_moved and os.path.lexists(folder / name):
                (folder / name).rename(opened / _NEW / name)
        for name in _marker_last((path.name for path in (opened / _OLD).iterdir()), marker):
            if not os.path.lexists(folder / name):
                (opened / _OLD / name).rename(folder / name)
    # The transaction ends by one rename, so that a kill cannot leave it half deleted.
    with _hidden_folder(folder) as trash:
        opened.rename(trash / "set")


def _open_transaction(folder: Path, marker: str) -> Path:
    """Return where a transaction lies during its commit, so that another process can find it."""
    digest = hashlib.sha256(os.fsencode(marker)).hexdigest()[:16]
    return folder / f".rsnas.swap-{digest}"


def _marker_last(names: Iterable[str], marker: str) -> list[str]:
    return sorted(names, key=lambda name: name == marker)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keep other writers out, where the file system can. The lock ends with its process."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())
