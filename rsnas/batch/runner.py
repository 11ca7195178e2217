"""Run one function over many inputs, with a record for each.

Run a job over scenes: all of them or a shard, here or on a cluster, anew or resuming.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

from rsnas import __version__
from rsnas.batch.cache import ResultFolder
from rsnas.batch.fingerprint import content_digest
from rsnas.config import OrthoOptions
from rsnas.errors import RsnasError, UsageError
from rsnas.records import Progress, Record, attempt, failed
from rsnas.utils.atomic import OutputGuard
from rsnas.utils.paths import stem


@dataclass(frozen=True)
class Shard:
    """One of `count` parts of a batch, counted from 1. The inputs' order does not matter."""

    index: int
    count: int

    def __post_init__(self) -> None:
        if not 1 <= self.index <= self.count:
            raise _no_shard(f"{self.index}/{self.count}")

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text, re.ASCII)
        if not match:
            raise _no_shard(text)
        return cls(int(match[1]), int(match[2]))

    def of_stems(self, paths: Sequence[Path]) -> list[Path]:
        """Dealt out in turn by name. Inputs of one stem stay together, where the clash is seen."""
        names = [_output_name(path) for path in paths]
        own = set(sorted(set(names))[self.index - 1 :: self.count])
        return [path for path, name in zip(paths, names, strict=True) if name in own]

    def of_stream(self, paths: Iterable[Path]) -> Iterator[Path]:
        """By a hash of each path, for a list too long to hold."""
        for path in paths:
            number = int.from_bytes(hashlib.sha256(os.fsencode(path)).digest())
            if number % self.count == self.index - 1:
                yield path


@dataclass(frozen=True)
class Batching:
    """How a batch is run. None of this changes a result."""

    skip_existing: bool = False
    scheduler: str | None = None  # the address of a Dask cluster
    shard: Shard | None = None


def name_clashes(paths: Sequence[Path]) -> list[RsnasError | None]:
    """Outputs are named by stem, so of several inputs with one stem only the first may run."""
    taken: dict[str, Path] = {}
    clashes: list[RsnasError | None] = []
    for path in paths:
        if first := taken.get(name := _output_name(path)):
            clashes.append(
                RsnasError(
                    f"{path}: its outputs would replace those of {first}, which has the same name; "
                    "rename it, or run it with another -o"
                )
            )
        else:
            taken[name] = path
            clashes.append(None)
    return clashes


def _no_shard(text: str) -> UsageError:
    return UsageError(f"--shard {text}: give I/N with I from 1 to N, such as 1/8")


def _output_name(path: Path) -> str:
    """Some file systems ignore case."""
    try:
        return stem(path).casefold()
    except OSError:  # an impossible name, which fails in its turn
        return path.name


Item = TypeVar("Item")
Result = TypeVar("Result")


class Workers(Protocol):
    def map(
        self,
        job: Callable[[Item, Progress], Result],
        items: Iterable[Item],
        lost: Callable[[Item, RsnasError], Result],
    ) -> Iterator[Result]: ...


@dataclass
class SceneJob:
    """What is done to each scene. Its fields travel to workers; what it has cached does not."""

    results: ResultFolder

    def __call__(self, path: Path, progress: Progress) -> Record:
        raise NotImplementedError


def result_folder(
    output: Path, inputs: Iterable[Path], settings: Any, overwrite: bool, batching: Batching
) -> ResultFolder:
    """`settings` is all that a result depends on but its scene. Files count by their content."""
    files: list[Path] = []
    described = repr((__version__, _described(settings, files)))
    content = content_digest(files)
    results = ResultFolder(
        output, OutputGuard(overwrite, [*inputs, *files]), "", batching.skip_existing
    )
    recipe = f"{described} {content or results.run}".encode(errors="backslashreplace")
    return replace(results, recipe=hashlib.sha256(recipe).hexdigest())


def run_scenes(
    job: SceneJob, paths: Sequence[Path], batching: Batching, progress: Progress
) -> Iterator[Record]:
    """A record for each scene, in order."""
    paths = batching.shard.of_stems(paths) if batching.shard else paths
    clashes = name_clashes(paths)
    runnable = [path for path, clash in zip(paths, clashes, strict=True) if not clash]
    sent = replace(job) if batching.scheduler else job
    with workers(batching.scheduler, progress) as pool:
        records = pool.map(partial(_recorded, sent), runnable, lost_scene)
        for done, (path, clash) in enumerate(zip(paths, clashes, strict=True)):
            if batching.scheduler:
                progress(f"waiting for {path.name}", done / len(paths))
            yield failed(path, clash) if clash else next(records)
    if batching.scheduler:
        job.results.sweep()


@contextmanager
def workers(scheduler: str | None, progress: Progress) -> Iterator[Workers]:
    if scheduler is None:
        yield _ThisProcess(progress)
        return

    from rsnas.batch.dask import connect

    with connect(scheduler) as cluster:
        yield cluster


def lost_scene(path: Path, error: RsnasError) -> Record:
    return failed(path, RsnasError(f"{path}: {error}"))


@dataclass(frozen=True)
class _ThisProcess:
    progress: Progress

    def map(
        self,
        job: Callable[[Item, Progress], Result],
        items: Iterable[Item],
        lost: Callable[[Item, RsnasError], Result],
    ) -> Iterator[Result]:
        return (job(item, self.progress) for item in items)


def _recorded(job: SceneJob, path: Path, progress: Progress) -> Record:
    return attempt(path, lambda path: job(path, progress))


def _described(value: Any, files: list[Path]) -> Any:
    """The value without its paths, which are added to `files`."""
    if isinstance(value, Path):
        files.append(value)
        return "a file"
    if isinstance(value, OrthoOptions):
        grid = value.geoid_source
        if isinstance(grid, Path) and grid.exists():
            return _described([grid, replace(value, geoid=0.0)], files)
    if is_dataclass(value):
        return {each.name: _described(getattr(value, each.name), files) for each in fields(value)}
    if isinstance(value, list | tuple):
        return [_described(entry, files) for entry in value]
    return value
