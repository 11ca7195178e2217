"""Run a job's inputs side by side, in processes of this machine.

Most of the time of a small scene goes into Python, and into calls of GDAL that hold the GIL. So
threads would hardly speed up a batch of chips.
"""

import atexit
import gc
import signal
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from functools import partial
from typing import Any

from loky import BrokenProcessPool, ProcessPoolExecutor

from rsnas.errors import RsnasError
from rsnas.records import Failure, Progress, attempt, silent
from rsnas.utils.paths import Source
from rsnas.utils.threads import map_ahead, share_cores

# Processes one input, as `Job.process` does.
Process = Callable[[Source, Progress], Any]

# A worker without work ends after this time, so none outlives a command that was killed.
_IDLE_SECONDS = 10
# This process gets through about so many chips while the other workers start.
_INPUTS_AHEAD = 24

_process: Process


def run_in_processes(
    process: Process, sources: Iterable[Source], workers: int
) -> Generator[Any, None, None]:
    """Yield a record for each input, in order. This process is one of the workers.

    The others unpickle `process` once. Unlike `multiprocessing`, loky does not run the calling
    script again in each of them.
    """
    pool = ProcessPoolExecutor(
        workers - 1, timeout=_IDLE_SECONDS, initializer=_start_worker, initargs=(process, workers)
    )

    def run_there(source: Source) -> Any:
        try:
            return pool.submit(_run_in_worker, source).result()
        except BrokenProcessPool:
            cause = "a worker process was killed; resume with --skip-existing and --threads 1"
            return Failure.of(source, RsnasError(f"{source}: {cause}"))

    # Each thread borrows a free runner. Another worker has two, so that its next input is waiting.
    runners: list[Callable[[Source], Any]] = [partial(_run, process)]
    runners += [run_there] * 2 * (workers - 1)
    threads = len(runners)

    def run(source: Source) -> Any:
        runner = runners.pop()
        try:
            return runner(source)
        finally:
            runners.append(runner)

    with pool, closing(map_ahead(run, sources, threads, ahead=_INPUTS_AHEAD)) as records:
        yield from records


def _start_worker(process: Process, workers: int) -> None:
    global _process
    _process = process
    # Ctrl-C reaches every process. The command lets the inputs that are under way finish.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    share_cores(workers)
    atexit.register(gc.freeze)  # collecting every module's garbage at exit takes 0.1 s


def _run_in_worker(source: Source) -> Any:
    return _run(_process, source)


def _run(process: Process, source: Source) -> Any:
    return attempt(lambda source: process(source, silent), source)
