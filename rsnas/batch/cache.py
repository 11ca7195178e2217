"""Write each result of a batch with a receipt, by which a later run knows to skip or redo it."""

import os
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rsnas.card import Document
from rsnas.errors import RsnasError, WriteError, as_write_error
from rsnas.utils.atomic import (
    SCRATCH_PREFIX,
    OutputGuard,
    recover,
    require_no_file,
    require_own_folder,
    staged_files,
)
from rsnas.utils.paths import address_of

_CHUNK_BYTES = 2**20


class Stamp(NamedTuple):
    size: int
    changed: int  # nanoseconds; while it stands, the file need not be read
    checksum: int


class Receipt(Document):
    FORMAT = "rsnas receipt"
    VERSION = 1

    run: str
    recipe: str  # a digest of the command, the model and the settings
    source: str  # the input as seen from the output folder; empty for a result of several
    content: str | None  # a digest of the input; None if that cannot be known
    files: dict[str, Stamp]
    leftovers: dict[str, Stamp]  # from earlier settings, such as polygons in another format
    record: dict[str, Any]


@dataclass(frozen=True)
class ResultFolder:
    path: Path
    guard: OutputGuard
    recipe: str
    skip_existing: bool = False
    run: str = field(default_factory=lambda: uuid.uuid4().hex[:16])

    def produce(
        self,
        source: Path | None,
        content: str | None,
        names: Sequence[str],
        make: Callable[[Path], dict[str, Any]],
    ) -> dict[str, Any]:
        """Have `make` write a result into a draft folder, unless that result is already here.

        `names` is all that it may replace, the main file first. Gives the record of `make`, or
        the earlier one with the status "skipped". A result whose record has "failures" is redone.
        """
        require_no_file(self.path)
        recover(self.path, names[0])
        main, origin = self.path / names[0], self._origin(source)
        name, earlier = _receipt_name(main), _receipt(main)
        if earlier and self._may_reuse(earlier, content):
            # A cluster runs a task again if its worker dies before the answer is fetched.
            return earlier.record | ({} if earlier.run == self.run else {"status": "skipped"})

        def check() -> None:
            self._check(names, _receipt(main), origin, content)

        try:
            with staged_files(self.path, [*names, name], check, self.run) as draft:
                record = make(draft)
                known = earlier.leftovers | earlier.files if earlier else {}
                receipt = Receipt(
                    run=self.run,
                    recipe=self.recipe,
                    source=origin,
                    content=None if record.get("failures") else content,
                    files={file: _stamp(draft / file) for file in _files(draft, names)},
                    leftovers={f: s for f, s in known.items() if f.split("/")[0] not in names},
                    record=record,
                )
                (draft / name).write_text(receipt.to_json(), encoding="utf-8")
        except WriteError as error:
            raise error.at(main) from None
        except OSError as error:
            raise as_write_error(error, main) or error from None
        return record

    def sweep(self) -> None:
        """Remove the drafts that this run's killed workers left."""
        for scratch in self.path.glob(f"{SCRATCH_PREFIX}{self.run}*"):
            shutil.rmtree(scratch, ignore_errors=True)

    def _may_reuse(self, earlier: Receipt, content: str | None) -> bool:
        is_wanted = self.skip_existing or earlier.run == self.run
        is_current = content and (earlier.content, earlier.recipe) == (content, self.recipe)
        return bool(is_wanted and is_current) and all(
            _is_intact(self.path / file, stamp) for file, stamp in earlier.files.items()
        )

    def _check(
        self, names: Sequence[str], earlier: Receipt | None, origin: str, content: str | None
    ) -> None:
        for name in names:
            path = self.path / name
            if not path.exists():
                continue
            self.guard.protect_inputs(path)
            objection = self._objection(name, earlier, origin, content) if earlier else None
            if earlier and not objection:
                continue
            require_own_folder(path, self.path / names[0])
            if objection and not self.guard.overwrite:
                raise RsnasError(f"{objection}; pass --overwrite to replace it, or change -o")
            self.guard.check(path)

    def _objection(
        self, name: str, earlier: Receipt, origin: str, content: str | None
    ) -> str | None:
        """Why an existing output may not be redone unasked."""
        path, known = self.path / name, earlier.leftovers | earlier.files
        if earlier.source != origin and not (content and earlier.content == content):
            return f"{path}: already exists, made from another input ({earlier.source})"
        if not self.skip_existing and earlier.run != self.run:
            return f"{path}: already exists (--skip-existing resumes a batch)"
        for file in _files(self.path, [name]):
            if file not in known:
                return f"{self.path / file}: already exists, and is no part of the earlier result"
            if (self.path / file).stat().st_size and not _is_intact(self.path / file, known[file]):
                return f"{self.path / file}: was changed after rsnas wrote it"
        return None

    def _origin(self, source: Path | None) -> str:
        if source is None or address_of(source):
            return str(source or "")
        origin = os.path.realpath(source)
        with suppress(ValueError):  # on another drive
            origin = os.path.relpath(origin, os.path.realpath(self.path))
        return origin.encode(errors="backslashreplace").decode()


def stale_outputs(main: Path) -> set[Path]:
    """The files beside a result's main file that an earlier run made, with other settings."""
    receipt = _receipt(main)
    return {main.parent / name for name in receipt.leftovers} if receipt else set()


def _receipt_name(main: Path) -> str:
    return f".{main.name}.rsnas"


def _receipt(main: Path) -> Receipt | None:
    """One that is damaged, or from a later release, vouches for nothing."""
    path = main.with_name(_receipt_name(main))
    with suppress(OSError, RsnasError):
        return Receipt.from_json(path.read_bytes(), path)
    return None


def _files(folder: Path, names: Sequence[str]) -> Iterator[str]:
    for path in (folder / name for name in names):
        for file in filter(Path.is_file, path.rglob("*") if path.is_dir() else [path]):
            yield file.relative_to(folder).as_posix()


def _stamp(path: Path) -> Stamp:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    status = path.stat()
    return Stamp(status.st_size, status.st_mtime_ns, checksum)


def _is_intact(path: Path, stamp: Stamp) -> bool:
    if not path.is_file() or (status := path.stat()).st_size != stamp.size:
        return False
    return status.st_mtime_ns == stamp.changed or _stamp(path).checksum == stamp.checksum
