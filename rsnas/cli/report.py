"""Records on stdout, progress and messages on stderr, and the exit code."""

import json
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from rsnas.batch import Record, failed
from rsnas.errors import RsnasError, UsageError
from rsnas.progress import Progress as Callback
from rsnas.progress import silent

_FAILED, _WRONG_USAGE = 1, 2


def report(subject: Path, work: Callable[[Callback], Iterable[Record]]) -> None:
    """Run a workflow and print its records. A failure of the whole is recorded under `subject`."""
    # Schedulers stop jobs with SIGTERM; as an exception it lets scratch files be removed.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    records, has_failed = _records(subject, work), False
    warned: set[str] = set()
    try:
        for record in records:
            has_failed |= record["status"] == "failed"
            _print(record, warned)
    except UsageError as error:
        print(f"rsnas: {error}", file=sys.stderr)
        raise typer.Exit(_WRONG_USAGE) from error
    except BrokenPipeError as error:
        # Whoever read our records has had enough. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit(_FAILED) from error
    raise typer.Exit(_FAILED if has_failed else 0)


def _records(subject: Path, work: Callable[[Callback], Iterable[Record]]) -> Iterator[Record]:
    try:
        with _progress_bar() as (progress, clear):
            for record in work(progress):
                clear()
                yield record
    except UsageError:
        raise
    except (RsnasError, OSError) as error:
        yield failed(subject, error)


@contextmanager
def _progress_bar() -> Iterator[tuple[Callback, Callable[[], None]]]:
    """Yields the callback, and a function that takes the bar off the screen until its next call."""
    if not sys.stderr.isatty():
        yield silent, lambda: None
        return
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn())
    bar = Progress(*columns, TimeElapsedColumn(), console=Console(stderr=True), transient=True)
    task = bar.add_task("", total=1)

    def show(activity: str, fraction: float) -> None:
        # Just short of complete, at which the clock would stop.
        bar.update(task, description=activity, completed=min(fraction, 0.999))
        bar.start()

    def clear() -> None:
        if bar.live.is_started:
            bar.stop()

    try:
        yield show, clear
    finally:
        clear()


def _print(record: Record, warned: set[str]) -> None:
    if "error" in record:
        print(f"rsnas: {record['error']}", file=sys.stderr)
    # A table shows the warning itself, and a batch would repeat it for every file.
    if (warning := record.get("warning")) and warning not in warned and not sys.stdout.isatty():
        print(f"rsnas: {record['input']}: {warning}", file=sys.stderr)
        warned.add(warning)
    record = _rounded(record)
    if not sys.stdout.isatty():
        print(json.dumps(record), flush=True)
    elif record["status"] != "failed":
        table = Table("", "", show_header=False, box=None, title=Text(record["input"], "bold"))
        table.title_justify = "left"
        for name, value in list(_rows(record))[1:]:
            table.add_row(Text(name, "dim"), Text(value, overflow="fold"))
        Console().print(table)


def _rows(record: Record, prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in record.items():
        if isinstance(value, dict):
            yield from _rows(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value if isinstance(value, str) else json.dumps(value)


def _rounded(value: Any, key: str = "") -> Any:
    """Six significant digits for small numbers, two decimals for large; coordinates keep all."""
    if isinstance(value, dict):
        return {name: _rounded(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple) and key != "bounds":
        return [_rounded(item) for item in value]
    if isinstance(value, float):
        return round(value, 2) if abs(value) >= 1e4 else float(f"{value:.6g}")
    return value
