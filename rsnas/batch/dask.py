"""Run tasks on the workers of a Dask cluster that shares this process's storage."""

import logging
import pickle
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

import rsnas
from rsnas.errors import RsnasError, UsageError, first_line
from rsnas.records import Failure, Progress, Record, silent
from rsnas.utils.extras import install_command
from rsnas.utils.paths import Source, absolute
from rsnas.utils.signals import raise_if_interrupted
from rsnas.utils.threads import share_cores

Task = list[Source]
TaskFunction = Callable[[Task, Progress], Iterable[Record]]

# No more tasks than this are submitted ahead of the next result, which keeps memory flat.
_MAX_PENDING_TASKS = 1024
_PATIENCE_SECONDS = 10
_DASK_LOGGERS = ("distributed", "distributed.client", "tornado", "asyncio")

_log = logging.getLogger(__name__)


class Cluster:
    """A connection to a Dask scheduler."""

    def __init__(self, client: Any, address: str) -> None:
        self._client = client
        self._address = address
        self._has_warned_of_no_workers = False

    def map(
        self, function: TaskFunction, tasks: Iterable[Task]
    ) -> Iterator[tuple[Task, list[Record]]]:
        """Yield each task with its records, in order. Workers get absolute paths."""
        import cloudpickle  # it comes with Dask

        pending: deque[tuple[Task, Any]] = deque()
        # This is a task rather than scattered data, so that it outlives the worker that holds it.
        pickled = self._submit(bytes, cloudpickle.dumps(function))
        for task in tasks:
            paths = pickle.dumps(list(map(absolute, task)))
            pending.append((task, self._submit(_run_on_worker, rsnas.__version__, pickled, paths)))
            if len(pending) > _MAX_PENDING_TASKS:
                yield self._result(*pending.popleft())
        while pending:
            yield self._result(*pending.popleft())

    def _submit(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self._client.status != "running":
            raise self._scheduler_lost()
        return self._client.submit(function, *arguments, pure=False)

    def _result(self, task: Task, future: Any) -> tuple[Task, list[Record]]:
        from distributed import KilledWorker

        try:
            self._wait(future)
            return task, future.result()
        except KilledWorker:
            cause = "every worker that took it died; give the workers more memory, or fewer threads"
            return task, [Failure(input=str(path), error=f"{path}: {cause}") for path in task]
        except ImportError as error:
            raise RsnasError(
                f"{self._address}: the cluster cannot run rsnas ({first_line(error)}); install it "
                "for the scheduler and every worker"
            ) from None
        except (CancelledError, OSError) as error:
            raise self._scheduler_lost() from error

    def _wait(self, future: Any) -> None:
        last_check = time.monotonic()
        while not future.done():
            raise_if_interrupted()
            if self._client.status != "running":
                raise self._scheduler_lost()
            with suppress(TimeoutError):
                future.exception(timeout=1)
            if self._has_warned_of_no_workers or time.monotonic() - last_check < _PATIENCE_SECONDS:
                continue
            last_check = time.monotonic()
            if not future.done() and not self._client.nthreads():
                # The workers may be waiting in a job queue, so this is no error.
                _log.warning("%s: has no workers; waiting for one", self._address)
                self._has_warned_of_no_workers = True

    def _scheduler_lost(self) -> RsnasError:
        return RsnasError(
            f"{self._address}: the scheduler stopped answering; start it again, and resume with "
            "--skip-existing"
        )


@contextmanager
def connect(address: str) -> Iterator[Cluster]:
    """Connect to the Dask scheduler at `address`."""
    remedy = "give an address, such as tcp://node1:8786"
    if not address.strip():
        raise UsageError(f"--scheduler is empty; {remedy}")
    try:
        from distributed import Client
        from distributed.comm.addressing import get_address_host_port
    except ImportError as error:
        raise RsnasError(
            f"--scheduler {address}: Dask is not installed; run: {install_command('cluster')}"
        ) from error
    with _dask_logs_silenced():
        try:
            get_address_host_port(address)  # a client with a malformed address hangs at exit
            client = Client(address, set_as_default=False)
        except (ValueError, TypeError) as error:
            raise UsageError(f"--scheduler {address}: {first_line(error)}; {remedy}") from error
        except (OSError, ImportError) as error:
            raise RsnasError(
                f"{address}: no Dask scheduler answers; start one with dask scheduler, and check "
                "the address"
            ) from error
        try:
            yield Cluster(client, address)
        finally:
            with suppress(OSError):
                client.close(timeout=_PATIENCE_SECONDS)


@contextmanager
def _dask_logs_silenced() -> Iterator[None]:
    """Dask logs a traceback for each lost connection, and what matters is also raised."""
    levels = {name: logging.getLogger(name).level for name in _DASK_LOGGERS}
    for name in levels:
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)
    try:
        yield
    finally:
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)


def _run_on_worker(version: str, function: bytes, task: bytes) -> list[Record]:
    """The arguments stay pickled until the worker's release is known to match."""
    from distributed import get_worker

    worker = get_worker()
    if version != rsnas.__version__:
        raise RsnasError(
            f"{worker.address}: this worker has rsnas {rsnas.__version__}, not {version}; install "
            "the same release everywhere"
        )
    share_cores(worker.state.nthreads)
    return list(_unpickle_once(function)(pickle.loads(task), silent))


@lru_cache(maxsize=2)
def _unpickle_once(function: bytes) -> TaskFunction:
    """A job that is kept between tasks keeps its model loaded."""
    return pickle.loads(function)
