"""Run a job over a batch of inputs: all of them or a shard, in this process or on Dask."""

import hashlib
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

from rsnas.batch.cache import OutputCache
from rsnas.batch.dask import connect
from rsnas.batch.fingerprint import content_digest
from rsnas.batch.names import output_stems
from rsnas.config.groups import BatchOptions
from rsnas.config.values import Shard
from rsnas.errors import RsnasError
from rsnas.records import Failure, Progress, Record, attempt
from rsnas.utils.atomic import removed_if_unused
from rsnas.utils.paths import Source, absolute
from rsnas.utils.threads import in_batches
from rsnas.vector.writer import layer_files

ConfigT = TypeVar("ConfigT", bound=BatchOptions)
ResultT = TypeVar("ResultT", bound=Record)

_log = logging.getLogger(__name__)


@dataclass
class Job(Generic[ConfigT, ResultT]):
    """The work on each input of a batch.

    Its fields are pickled for workers. Its cached properties, such as a loaded model, are not:
    each worker makes its own, once.
    """

    config: ConfigT

    # How many inputs a worker takes at a time.
    INPUTS_PER_TASK: ClassVar[int] = 1

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the cached properties. A worker may start after this process has set them."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def process(self, source: Source, progress: Progress) -> ResultT:
        """Process one input, and raise `RsnasError` if it cannot be used."""
        raise NotImplementedError

    def run(self, sources: Iterable[Source], progress: Progress) -> Iterator[ResultT | Failure]:
        """Yield a record for each input, in order."""
        for source in sources:
            yield attempt(partial(self.process, progress=progress), source)

    def for_workers(self) -> Self:
        """Return the job as a worker runs it, from another working directory."""
        config = self.config.with_absolute_paths().model_copy(update={"scheduler": None})
        return replace(self, config=config)

    def local_device(self, device: str) -> str:
        """Return where this process runs a model. A cluster's client only checks it, on the CPU."""
        return "cpu" if self.config.scheduler else device


@dataclass
class SceneJob(Job[ConfigT, ResultT]):
    """A job that writes files for each scene, which appear together or not at all.

    A subclass gives `outputs` and `write`. This class stages the files, skips results that are up
    to date, and times the work.

    Attributes:
        cache: The output folder.
        stems: The stem of each scene's outputs, by the scene's absolute path.
    """

    cache: OutputCache
    stems: dict[Source, str] = field(default_factory=dict, kw_only=True)

    RESULT: ClassVar[type[Any]]

    def outputs(self, scene_stem: str) -> dict[str, str]:
        """Return the names of a scene's files, by the record field of each. The main one leads."""
        raise NotImplementedError

    def write(self, source: Source, files: dict[str, Path], progress: Progress) -> ResultT:
        """Write a scene's files to the given staging paths, and return its record."""
        raise NotImplementedError

    def parts(self, source: Source) -> Sequence[Source]:
        """Return the inputs that a scene is made of."""
        return [source]

    def run_in_processes(
        self, sources: Sequence[Source], progress: Progress, workers: int
    ) -> Iterator[ResultT | Failure]:
        """Do `run` on so many processes of this machine, each with one thread."""
        from rsnas.batch.processes import run_in_processes  # most commands need not import loky

        job = replace(self, config=self.config.model_copy(update={"threads": 1}))
        try:
            with closing(run_in_processes(job.process, sources, workers)) as records:
                for done, source in enumerate(sources):
                    progress(f"waiting for {source.name}", done / len(sources))
                    yield next(records)
        finally:
            self.cache.remove_abandoned_staging()

    def process(self, source: Source, progress: Progress) -> ResultT:
        """Write a scene's files, unless they are up to date."""
        started = time.monotonic()
        outputs = self.outputs(self.stems[absolute(source)])
        parts = self.parts(source)

        def write(staging: Path) -> list[Record]:
            _log.info("%s: writing %s", source, ", ".join(outputs.values()))
            files = {field: staging / name for field, name in outputs.items()}
            return [self.write(source, files, progress)]

        (record,) = self.cache.produce(
            write,
            self.RESULT,
            names=[file.name for name in outputs.values() for file in layer_files(Path(name))],
            source=source if source in parts else None,
            content=content_digest(parts),
        )
        return replace(record, input=str(source), seconds=round(time.monotonic() - started, 2))

    def for_workers(self) -> Self:
        """Return the job as a worker runs it, from another working directory."""
        cache = replace(self.cache, folder=self.cache.folder.absolute())
        return replace(super().for_workers(), cache=cache)


# Runs a job over inputs, and yields a record for each in order.
Executor = Callable[[Job[Any, Any], Iterable[Source]], Iterator[Any]]


@contextmanager
def open_executor(scheduler: str | None, progress: Progress) -> Iterator[Executor]:
    """Yield a function that runs jobs on the Dask cluster at `scheduler`, or in this process."""
    if scheduler is None:
        yield lambda job, sources: job.run(sources, progress)
        return
    with connect(scheduler) as cluster:

        def run_on_cluster(job: Job[Any, Any], sources: Iterable[Source]) -> Iterator[Record]:
            tasks = in_batches(sources, job.INPUTS_PER_TASK)
            for task, records in cluster.map(job.for_workers().run, tasks):
                yield from map(_as_given, records, task)

        yield run_on_cluster


def _as_given(record: Record, source: Source) -> Record:
    """Name the input as the user did, where a worker got its absolute path."""
    if isinstance(record, Failure):
        record = replace(record, error=record.error.replace(str(absolute(source)), str(source)))
    return replace(record, input=str(source))


def run_scenes(
    job: SceneJob[Any, ResultT],
    sources: Sequence[Source],
    progress: Progress,
    stems: Sequence[str] | None = None,
) -> Iterator[ResultT | Failure]:
    """Yield a record for each scene of the job's shard, in order, as its files appear.

    `stems` names the outputs of each scene, in place of `output_stems`.
    """
    scheduler = job.config.scheduler
    if stems is None:
        stems = output_stems(sources)
    if job.config.shard:
        own = _shard_by_stem(stems, job.config.shard)
        sources = [sources[index] for index in own]
        stems = [stems[index] for index in own]
    job.stems = dict(zip(map(absolute, sources), stems, strict=True))
    with removed_if_unused(job.cache.folder), open_executor(scheduler, progress) as execute:
        records = refuse_name_clashes(sources, partial(execute, job), stems)
        for done, source in enumerate(sources):
            if scheduler:
                progress(f"waiting for {source.name}", done / len(sources))
            record = next(records)
            if not isinstance(record, Failure):
                outputs = job.outputs(stems[done])
                paths = {field: str(job.cache.folder / name) for field, name in outputs.items()}
                record = replace(record, **paths)
            yield record
    if scheduler:
        job.cache.remove_abandoned_staging()


def refuse_name_clashes(
    sources: Sequence[Source],
    run: Callable[[list[Source]], Iterator[ResultT | Failure]],
    stems: Sequence[str],
) -> Iterator[ResultT | Failure]:
    """Yield a record for each input. Of those whose outputs share a stem, only the first is run."""
    names = [name.casefold() for name in stems]
    first_index: dict[str, int] = {}
    for index, name in enumerate(names):
        first_index.setdefault(name, index)
    records = run([sources[index] for index in first_index.values()])
    for index, (source, name) in enumerate(zip(sources, names, strict=True)):
        if first_index[name] == index:
            yield next(records)
            continue
        clash = RsnasError(
            f"{source}: its outputs would replace those of {sources[first_index[name]]}, which "
            "has the same name; rename it, or run it with another -o"
        )
        yield Failure.of(source, clash)


def _shard_by_stem(stems: Sequence[str], shard: Shard) -> list[int]:
    """Return the indices of a shard's inputs, dealt out in turn by name, whatever their order.

    Inputs whose outputs share a stem fall in one shard, where their clash is seen.
    """
    names = [name.casefold() for name in stems]
    own = set(sorted(set(names))[shard.number - 1 :: shard.total])
    return [index for index, name in enumerate(names) if name in own]


def shard_by_hash(sources: Iterable[Source], shard: Shard) -> Iterator[Source]:
    """Yield a shard's inputs by a hash of each path, for a list that is too long to hold."""
    for source in sources:
        digest = hashlib.sha256(os.fsencode(str(source))).digest()
        if int.from_bytes(digest) % shard.total == shard.number - 1:
            yield source
