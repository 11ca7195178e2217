"""Keep stdout for records, and write lines whole, since other processes may share the pipe.

Records on stdout, progress and messages on stderr, and the exit code.
"""

import json
import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from rsnas.errors import RsnasError, UsageError
from rsnas.records import Progress as Callback
from rsnas.records import Record, failed
from rsnas.utils.signals import raise_if_interrupted


@contextmanager
def private_stdout() -> Iterator[TextIO]:
    """Yield the only way to stdout. Whatever else is printed, by Python or C, goes to stderr."""
    records: TextIO = sys.stdout
    is_real = records is sys.__stdout__
    if not records:  # closed by the shell
        records = open(os.devnull, "w")  # noqa: PTH123, SIM115
    elif is_real:
        records.flush()
        records = os.fdopen(os.dup(1), "w", encoding=records.encoding, errors="backslashreplace")
        # For good, because C libraries empty their buffers only at exit.
        with suppress(OSError):
            os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield records
    finally:
        if records is not sys.stdout:
            with suppress(OSError):  # what a closed pipe left unwritten
                records.close()


def say(message: str) -> None:
    """Nobody reading stderr is no reason to stop."""
    with suppress(OSError, AttributeError):
        sys.stderr.write(f"rsnas: {message}\n")
        sys.stderr.flush()


_FAILED, _WRONG_USAGE = 1, 2


def report(subject: Path, work: Callable[[Callback], Iterable[Record]]) -> None:
    """Run a workflow and print its records. A failure of the whole is recorded under `subject`."""
    has_failed, warned = False, set[str]()
    with private_stdout() as stdout, closing(_records(subject, work)) as records:
        try:
            for record in records:
                if record["status"] == "failed":
                    raise_if_interrupted()  # the stop may be all that went wrong
                    has_failed = True
                _print(record, stdout, warned)
                raise_if_interrupted()
        except UsageError as error:
            say(str(error))
            raise typer.Exit(_WRONG_USAGE) from error
        except OSError as error:
            # A closed pipe only means that whoever read our records has had enough.
            if not isinstance(error, BrokenPipeError):
                say(f"stdout: cannot be written ({error.strerror}); send the records elsewhere")
            raise typer.Exit(_FAILED) from error
    raise typer.Exit(_FAILED if has_failed else 0)


def _records(
    subject: Path, work: Callable[[Callback], Iterable[Record]]
) -> Generator[Record, None, None]:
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
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda activity, fraction: raise_if_interrupted(), lambda: None
        return
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn())
    bar = Progress(*columns, TimeElapsedColumn(), console=Console(stderr=True), transient=True)
    task = bar.add_task("", total=1)

    def show(activity: str, fraction: float) -> None:
        raise_if_interrupted()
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


def _print(record: Record, stdout: TextIO, warned: set[str]) -> None:
    is_terminal = stdout.isatty()
    if "error" in record:
        say(record["error"])
    # A table shows the warning itself, and a batch would repeat it for every file.
    if (warning := record.get("warning")) and warning not in warned and not is_terminal:
        say(f"{record['input']}: {warning}")
        warned.add(warning)
    record = _rounded(record)
    if not is_terminal:
        stdout.write(json.dumps(record) + "\n")
        stdout.flush()
    elif record["status"] != "failed":
        table = Table("", "", show_header=False, box=None, title=Text(record["input"], "bold"))
        table.title_justify = "left"
        for name, value in list(_rows(record))[1:]:
            table.add_row(Text(name, "dim"), Text(value, overflow="fold"))
        Console(file=stdout).print(table)


def _rows(record: Record, prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in record.items():
        if isinstance(value, dict):
            yield from _rows(value, f"{prefix}{name}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield prefix + name, text


def _rounded(value: Any, key: str = "") -> Any:
    """Six significant digits for small numbers, two decimals for large; coordinates keep all."""
    if isinstance(value, dict):
        return {name: _rounded(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple) and key != "bounds":
        return [_rounded(item) for item in value]
    if isinstance(value, float):
        return round(value, 2) if abs(value) >= 1e4 else float(f"{value:.6g}")
    return value
