"""Write each result with an output manifest, by which `--skip-existing` skips or redoes it."""

import hashlib
import logging
import os
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import Field

import rsnas
from rsnas.batch.fingerprint import content_digest
from rsnas.card import Document
from rsnas.config.base import Config
from rsnas.config.groups import BatchOptions, InferenceOptions, OutputFolderOptions
from rsnas.errors import RsnasError, WriteError, as_write_error
from rsnas.records import Failure, Record
from rsnas.utils.atomic import (
    SCRATCH_PREFIX,
    OutputGuard,
    recover,
    require_no_file,
    require_own_folder,
    staged_files,
)
from rsnas.utils.paths import Source, Url

_CHUNK_BYTES = 2**20
# These say how a batch is run, and do not change its results.
_NOT_HASHED = {
    *BatchOptions.model_fields,
    *InferenceOptions.model_fields,
    *OutputFolderOptions.model_fields,
}

_log = logging.getLogger(__name__)


class FileStat(NamedTuple):
    """What shows that a file has changed. While `mtime_ns` stands, the file need not be read."""

    size: int
    mtime_ns: int
    crc32: int


class OutputManifest(Document):
    """The hidden file beside a result, which says what the result was made from.

    Attributes:
        run: The ID of the command that wrote it.
        config_hash: A digest of the release, the command, the model and the options.
        source: The input, relative to the output folder; empty for a result of several inputs.
        content: A digest of the input; None if that cannot be known.
        files: The files of the result.
        leftovers: Files from earlier options, such as polygons in another format.
        record: The state of the result's records, under the key "records".
    """

    FORMAT = "rsnas receipt"
    VERSION = 1

    run: str
    config_hash: str = Field(validation_alias="recipe", serialization_alias="recipe")
    source: str
    content: str | None
    files: dict[str, FileStat]
    leftovers: dict[str, FileStat]
    record: dict[str, Any]


@dataclass(frozen=True)
class OutputCache:
    """An output folder, whose results are staged, committed together, and reused while current."""

    folder: Path
    guard: OutputGuard
    config_hash: str
    skip_existing: bool
    run_id: str

    @classmethod
    def for_config(cls, config: Any, sources: Iterable[Source], extra: object = None) -> Self:
        """Make the cache of one command.

        Args:
            config: The command's config, with `OutputFolderOptions` and `BatchOptions`. The files
                that it names count by their content.
            sources: The inputs, which no output may replace.
            extra: Whatever else the results depend on. Its `repr` is hashed.
        """
        run_id = uuid.uuid4().hex[:16]
        files = [path for name, path in config.paths().items() if name not in _NOT_HASHED]
        # A file that cannot be read counts as changed.
        content = content_digest(files) or run_id
        description = ascii((rsnas.__version__, _describe(config), extra, content))
        local_inputs = [source for source in sources if isinstance(source, Path)]
        return cls(
            folder=config.output,
            guard=OutputGuard(overwrite=config.overwrite, inputs=[*local_inputs, *files]),
            config_hash=hashlib.sha256(description.encode()).hexdigest(),
            skip_existing=config.skip_existing,
            run_id=run_id,
        )

    def produce(
        self,
        write: Callable[[Path], Sequence[Record]],
        record_type: type[Record],
        *,
        names: Sequence[str],
        source: Source | None,
        content: str | None,
    ) -> list[Any]:
        """Have `write` make a result in a staging folder, unless that result is up to date.

        Args:
            write: Writes the files into the folder that it is given, and returns their records.
                A result with a `Failure` among them is never reused.
            record_type: The type of those records.
            names: Every file or folder that the result may replace, the main file first.
            source: The input; None for a result of several.
            content: A digest of the inputs; None if it cannot be known.

        Returns:
            The records of `write`, or the earlier ones with the status "skipped".
        """
        require_no_file(self.folder)
        recover(self.folder, names[0])
        main = self.folder / names[0]
        earlier = _read_manifest(main)
        if earlier and self._is_reusable(earlier, content):
            _log.info("%s: is up to date", main)
            records = [record_type.from_state(state) for state in earlier.record["records"]]
            # A cluster runs a task again if its worker dies before the result is fetched.
            is_own = earlier.run == self.run_id
            return records if is_own else [replace(r, status="skipped") for r in records]

        origin = self._relative_name(source)

        def check() -> None:
            self._check_replaceable(names, _read_manifest(main), origin, content)

        known = earlier.leftovers | earlier.files if earlier else {}
        all_names = [*names, _manifest_name(main)]
        try:
            with staged_files(self.folder, all_names, check, self.run_id) as staging:
                records = list(write(staging))
                is_complete = not any(isinstance(record, Failure) for record in records)
                manifest = OutputManifest(
                    run=self.run_id,
                    config_hash=self.config_hash,
                    source=origin,
                    content=content if is_complete else None,
                    files={file: _stat(staging / file) for file in _list_files(staging, names)},
                    leftovers={f: s for f, s in known.items() if f.split("/")[0] not in names},
                    record={"records": [r.to_state() for r in records] if is_complete else []},
                )
                (staging / _manifest_name(main)).write_text(manifest.to_json(), encoding="utf-8")
        except WriteError as error:
            # The user knows the result's name, and not the staging folder's.
            raise WriteError(main, error.cause) from None
        except OSError as error:
            raise as_write_error(error, main) or error from None
        return records

    def remove_abandoned_staging(self) -> None:
        """Remove the staging folders that this command's killed workers left."""
        for staging in self.folder.glob(f"{SCRATCH_PREFIX}{self.run_id}*"):
            shutil.rmtree(staging, ignore_errors=True)

    def _is_reusable(self, earlier: OutputManifest, content: str | None) -> bool:
        if not self.skip_existing and earlier.run != self.run_id:
            return False
        if not content or earlier.content != content or earlier.config_hash != self.config_hash:
            return False
        return all(_is_unchanged(self.folder / file, stat) for file, stat in earlier.files.items())

    def _check_replaceable(
        self, names: Sequence[str], earlier: OutputManifest | None, origin: str, content: str | None
    ) -> None:
        for name in names:
            path = self.folder / name
            if not path.exists():
                continue
            self.guard.protect_inputs(path)
            objection = self._objection(name, earlier, origin, content) if earlier else None
            if earlier and not objection:
                continue
            require_own_folder(path, self.folder / names[0])
            if objection and not self.guard.overwrite:
                raise RsnasError(f"{objection}; pass --overwrite to replace it, or change -o")
            self.guard.check(path)

    def _objection(
        self, name: str, earlier: OutputManifest, origin: str, content: str | None
    ) -> str | None:
        """Return why an existing output may not be redone without `--overwrite`, if it may not."""
        path = self.folder / name
        has_same_content = content is not None and earlier.content == content
        if earlier.source != origin and not has_same_content:
            return f"{path}: already exists, made from another input ({earlier.source})"
        if not self.skip_existing and earlier.run != self.run_id:
            return f"{path}: already exists (--skip-existing resumes a batch)"
        known = earlier.leftovers | earlier.files
        for file in _list_files(self.folder, [name]):
            existing = self.folder / file
            if file not in known:
                return f"{existing}: already exists, and is no part of the earlier result"
            if existing.stat().st_size and not _is_unchanged(existing, known[file]):
                return f"{existing}: was changed after rsnas wrote it"
        return None

    def _relative_name(self, source: Source | None) -> str:
        if source is None or isinstance(source, Url):
            return str(source or "")
        name = os.path.realpath(source)
        with suppress(ValueError):  # it is on another drive
            name = os.path.relpath(name, os.path.realpath(self.folder))
        return name.encode(errors="backslashreplace").decode()


def stale_outputs(main: Path) -> set[Path]:
    """Return the files beside a result's main file that a run with other options left."""
    manifest = _read_manifest(main)
    return {main.parent / name for name in manifest.leftovers} if manifest else set()


def result_source(main: Path) -> Path | None:
    """Return the input that a result was made from, if that is one local scene and still there."""
    manifest = _read_manifest(main)
    if manifest is None or not manifest.source:
        return None
    path = main.parent / manifest.source
    return path if os.path.exists(path) else None  # noqa: PTH110 (Path.exists can raise)


def _describe(config: Config) -> tuple[str, dict[str, Any]]:
    options = {
        name: "a file" if isinstance(value, Path) else value
        for name, value in config
        if name not in _NOT_HASHED
    }
    return type(config).__name__, options


def _manifest_name(main: Path) -> str:
    return f".{main.name}.rsnas"


def _read_manifest(main: Path) -> OutputManifest | None:
    """A manifest that is damaged, or from a later release, counts as missing."""
    path = main.with_name(_manifest_name(main))
    with suppress(OSError, RsnasError):
        return OutputManifest.from_json(path.read_bytes(), path)
    return None


def _list_files(folder: Path, names: Sequence[str]) -> Iterator[str]:
    for name in names:
        path = folder / name
        entries = path.rglob("*") if path.is_dir() else [path]
        for file in filter(Path.is_file, entries):
            yield file.relative_to(folder).as_posix()


def _stat(path: Path) -> FileStat:
    crc32 = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            crc32 = zlib.crc32(chunk, crc32)
    status = path.stat()
    return FileStat(status.st_size, status.st_mtime_ns, crc32)


def _is_unchanged(path: Path, known: FileStat) -> bool:
    if not path.is_file():
        return False
    status = path.stat()
    if status.st_size != known.size:
        return False
    return status.st_mtime_ns == known.mtime_ns or _stat(path).crc32 == known.crc32
