"""Run a job over scenes: all of them or a shard, here or on a cluster, anew or resuming."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

from rsnas import __version__
from rsnas.batch import Batching, Record, attempt, failed, name_clashes
from rsnas.errors import RsnasError
from rsnas.files import OutputGuard
from rsnas.imagery.options import SceneOptions
from rsnas.imagery.sources import content_digest
from rsnas.progress import Progress
from rsnas.receipts import ResultFolder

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

    from rsnas.workflows.cluster import connect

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
    if isinstance(value, SceneOptions):
        grid = value.geoid_source
        if isinstance(grid, Path) and grid.exists():
            return _described([grid, replace(value, geoid=0.0)], files)
    if is_dataclass(value):
        return {each.name: _described(getattr(value, each.name), files) for each in fields(value)}
    if isinstance(value, list | tuple):
        return [_described(entry, files) for entry in value]
    return value
