"""Run work on threads, in order and in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_concurrent_tasks = 1


def share_cores(tasks: int) -> None:
    """Divide this process's cores among `tasks` that run at once, as on a Dask worker."""
    global _concurrent_tasks
    _concurrent_tasks = tasks


def available_cores() -> int:
    """Return the number of cores that one task may use. Slurm and taskset may allow only some."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (cores or 1) // _concurrent_tasks)


def in_batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Yield lists of `size` items, lazily. The last may be shorter."""
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def map_ahead(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int, *, ahead: int = 2
) -> Generator[Result, None, None]:
    """Yield `work(item)` for each item in order, computed on a pool of threads.

    `Executor.map` would submit every item at once, and so hold every result that a slow consumer
    has not yet taken. Here at most `threads + ahead` are pending. Closing the generator cancels
    those that have not started. A single item runs in the calling thread, because GDAL and PROJ
    take milliseconds to set a new thread up.
    """
    if isinstance(items, Sized) and len(items) == 1:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) >= threads + ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
