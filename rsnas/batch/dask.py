"""Run a job's items on the workers of a Dask cluster that shares our storage."""

import io
import logging
import pickle
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from rsnas import __version__
from rsnas.config import OrthoOptions
from rsnas.errors import RsnasError, UsageError, first_line
from rsnas.records import Progress, silent
from rsnas.utils.paths import address_of
from rsnas.utils.signals import raise_if_interrupted
from rsnas.utils.threads import share_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

# Items that are sent ahead of the one whose answer is due. It keeps memory flat.
_AHEAD = 1024
_PATIENCE_SECONDS = 10

_log = logging.getLogger("rsnas")


class Cluster:
    def __init__(self, client: Any, address: str) -> None:
        self._client, self._address = client, address
        # Workers have a working folder of their own. This spelling of ours is one that nobody
        # types, so it can be taken out of their answers again.
        self._anchor = Path.cwd() / ".." / Path.cwd().name
        self._is_idle_told = False

    def map(
        self,
        job: Callable[[Item, Progress], Result],
        items: Iterable[Item],
        lost: Callable[[Item, RsnasError], Result],
    ) -> Generator[Result, None, None]:
        """Answers in the order of `items`. `lost` answers for an item that kills its workers."""
        pending: deque[tuple[Item, Any]] = deque()
        # A task rather than scattered data, so that it outlives the worker that holds it.
        packed = self._submit(bytes, self._pack(job))
        for item in items:
            pending.append((item, self._submit(_run, __version__, packed, self._pack(item))))
            if len(pending) > _AHEAD:
                yield self._answer(*pending.popleft(), lost)
        while pending:
            yield self._answer(*pending.popleft(), lost)

    def _submit(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self._client.status != "running":
            raise self._gone()
        return self._client.submit(function, *arguments, pure=False)

    def _answer(
        self, item: Item, future: Any, lost: Callable[[Item, RsnasError], Result]
    ) -> Result:
        from distributed import KilledWorker

        try:
            self._wait(future)
            return self._as_typed(future.result())
        except KilledWorker:
            cause = "every worker that took it died; give the workers more memory, or fewer threads"
            return lost(item, RsnasError(cause))
        except RsnasError as error:
            raise type(error)(self._as_typed(str(error))) from None
        except ImportError as error:
            raise RsnasError(
                f"{self._address}: the cluster cannot run rsnas ({first_line(error)}); install it "
                "for the scheduler and every worker"
            ) from None
        except (CancelledError, OSError) as error:
            raise self._gone() from error

    def _wait(self, future: Any) -> None:
        started = time.monotonic()
        while not future.done():
            raise_if_interrupted()
            if self._client.status != "running":
                raise self._gone()
            with suppress(TimeoutError):
                future.exception(timeout=1)
            if not self._is_idle_told and time.monotonic() - started > _PATIENCE_SECONDS:
                started = time.monotonic()
                if not future.done() and not self._client.nthreads():
                    # They may be waiting in a queue, so this is no error.
                    _log.warning("rsnas: %s: has no workers; waiting for one", self._address)
                    self._is_idle_told = True

    def _gone(self) -> RsnasError:
        return RsnasError(
            f"{self._address}: the scheduler stopped answering; start it again, and resume with "
            "--skip-existing"
        )

    def _pack(self, value: Any) -> bytes:
        """With every relative path within it made absolute."""
        import cloudpickle  # comes with Dask

        anchor, buffer = self._anchor, io.BytesIO()

        class Anchoring(cloudpickle.Pickler):  # type: ignore[misc]
            def reducer_override(self, part: Any) -> Any:
                return _anchored(part, anchor) or super().reducer_override(part)

        Anchoring(buffer).dump(value)
        return buffer.getvalue()

    def _as_typed(self, value: Any) -> Any:
        if isinstance(value, str):
            return value.replace(str(self._anchor / "_")[:-1], "").replace(str(self._anchor), ".")
        if isinstance(value, dict):
            return {key: self._as_typed(entry) for key, entry in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self._as_typed, value))
        return value


@contextmanager
def connect(address: str) -> Iterator[Cluster]:
    if not address.strip():
        raise UsageError("--scheduler is empty; give an address, such as tcp://node1:8786")
    try:
        from distributed import Client
        from distributed.comm.addressing import get_address_host_port
    except ImportError as error:
        raise RsnasError(
            f"--scheduler {address}: Dask is not installed; pip install 'rsnas[cluster]'"
        ) from error
    # It logs a traceback for each lost connection, and what matters is raised here too.
    for name in ("distributed", "distributed.client", "tornado", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)
    try:
        get_address_host_port(address)  # a client that trips over its address hangs at exit
        client = Client(address, set_as_default=False)
    except (ValueError, TypeError) as error:
        raise UsageError(
            f"--scheduler {address}: {first_line(error)}; give an address, such as tcp://node1:8786"
        ) from error
    except (OSError, ImportError) as error:
        raise RsnasError(
            f"{address}: no Dask scheduler answers; start one with dask scheduler, and check the "
            "address"
        ) from error
    try:
        yield Cluster(client, address)
    finally:
        with suppress(OSError):
            client.close(timeout=_PATIENCE_SECONDS)


def _anchored(value: Any, anchor: Path) -> Any:
    """How to pickle a value that names a file; None for any other."""
    if isinstance(value, Path) and not address_of(value):
        return Path, (str(anchor / value),)
    grid = value.geoid_source if isinstance(value, OrthoOptions) else None
    if isinstance(grid, Path) and grid.exists():
        return replace(value, geoid=str(anchor / grid)).__reduce_ex__(2)
    return None


def _run(version: str, job: bytes, item: bytes) -> Any:
    """On a worker."""
    from distributed import get_worker

    worker = get_worker()
    if version != __version__:
        raise RsnasError(
            f"{worker.address}: this worker has rsnas {__version__}, not {version}; install the "
            "same release everywhere"
        )
    share_cores(worker.state.nthreads)
    return _unpacked(job)(pickle.loads(item), silent)


@lru_cache(maxsize=2)
def _unpacked(job: bytes) -> Any:
    """Once for each worker, so that a job keeps its model loaded."""
    return pickle.loads(job)
