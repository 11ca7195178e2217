"""Records on stdout; progress, warnings and the log on stderr; and the exit code."""

import json
import logging
import math
import os
import re
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, redirect_stdout, suppress
from typing import Any, TextIO

import typer
from rich import progress as bars
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rsnas.errors import RsnasError, UsageError
from rsnas.records import Failure, Progress, Record
from rsnas.utils.paths import as_source
from rsnas.utils.signals import raise_if_interrupted

Work = Callable[[Progress], Iterable[Record]]

_EXIT_FAILED = 1
_EXIT_WRONG_USAGE = 2
# Control characters, line separators and bidirectional overrides, which a file's name can hold,
# and the surrogates that stand for its bytes that are not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

_log = logging.getLogger("rsnas")


def _printable(text: str) -> str:
    """Spell out, as Python would, the characters that break a line or command a terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


class _LineFormatter(logging.Formatter):
    """Keeps each message to one printable line. A traceback keeps its lines."""

    def format(self, record: logging.LogRecord) -> str:
        lines = [record.getMessage()]
        if record.exc_info:
            lines += self.formatException(record.exc_info).split("\n")
        return "\n".join(map(_printable, lines))


class _StderrHandler(logging.Handler):
    """Writes each line with one call, since other processes may share the pipe."""

    def emit(self, record: logging.LogRecord) -> None:
        # Nobody reading stderr is no reason to stop.
        with suppress(OSError, AttributeError):
            sys.stderr.write(f"rsnas: {self.format(record)}\n")
            sys.stderr.flush()


def reset_logging() -> None:
    """Send the package's warnings and errors to stderr."""
    handler = _StderrHandler()
    handler.setFormatter(_LineFormatter())
    _log.handlers = [handler]
    _log.propagate = False
    _log.setLevel(logging.WARNING)


def set_verbosity(verbose: int, *, quiet: bool) -> None:
    """Apply -v and -q, which may stand before or after the command's name."""
    if quiet:
        _log.setLevel(logging.ERROR)
    elif verbose:
        _log.setLevel(logging.INFO if verbose == 1 else logging.DEBUG)


def report(subject: str, work: Work) -> None:
    """Run a command, print its records, and exit.

    Args:
        subject: The input that a failure of the whole command is recorded under.
        work: Runs the command with a progress callback.
    """
    has_failed = False
    shown_warnings: set[str] = set()
    with _private_stdout() as stdout, closing(_records(subject, work)) as records:
        try:
            for record in records:
                if isinstance(record, Failure):
                    raise_if_interrupted()  # the interruption may be all that went wrong
                    has_failed = True
                    _log.error("%s", record.error)
                _print(record, stdout, shown_warnings)
                raise_if_interrupted()
        except UsageError as error:
            _log.error("%s", error)
            raise typer.Exit(_EXIT_WRONG_USAGE) from error
        except OSError as error:
            # A closed pipe only means that the reader has had enough.
            if not isinstance(error, BrokenPipeError):
                _log.error(
                    "stdout: cannot be written (%s); send the records elsewhere", error.strerror
                )
            raise typer.Exit(_EXIT_FAILED) from error
    raise typer.Exit(_EXIT_FAILED if has_failed else 0)


def _records(subject: str, work: Work) -> Generator[Record, None, None]:
    try:
        with _progress_bar() as (progress, hide):
            for record in work(progress):
                hide()
                yield record
    except UsageError:
        raise
    except (RsnasError, OSError) as error:
        yield Failure.of(as_source(subject), error)


@contextmanager
def _private_stdout() -> Iterator[TextIO]:
    """Yield the only way to stdout. Whatever else is printed, by Python or C, goes to stderr."""
    stream: TextIO = sys.stdout
    if not stream:  # closed by the shell
        stream = open(os.devnull, "w")  # noqa: PTH123, SIM115
    elif stream is sys.__stdout__:
        stream.flush()
        stream = os.fdopen(os.dup(1), "w", encoding=stream.encoding, errors="backslashreplace")
        # This is never undone, because C libraries flush their buffers only at exit.
        with suppress(OSError):
            os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield stream
    finally:
        if stream is not sys.stdout:
            with suppress(OSError):  # a closed pipe may have left text unwritten
                stream.close()


@contextmanager
def _progress_bar() -> Iterator[tuple[Progress, Callable[[], None]]]:
    """Yield a progress callback, and a function that hides the bar until the next report."""
    is_quiet = not _log.isEnabledFor(logging.WARNING)
    if is_quiet or not (sys.stderr and sys.stderr.isatty()):
        yield lambda activity, fraction: raise_if_interrupted(), lambda: None
        return
    bar = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
    )
    task = bar.add_task("", total=1)

    def show(activity: str, fraction: float) -> None:
        raise_if_interrupted()
        # The bar stays just short of complete, at which its clock would stop.
        bar.update(task, description=_printable(activity), completed=min(fraction, 0.999))
        bar.start()

    def hide() -> None:
        if bar.live.is_started:
            bar.stop()

    try:
        yield show, hide
    finally:
        hide()


def _print(record: Record, stdout: TextIO, shown_warnings: set[str]) -> None:
    """Print a table on a terminal, and otherwise a line of JSON with the warnings on stderr."""
    if stdout.isatty():
        if not isinstance(record, Failure):
            Console(file=stdout).print(_table(record))
        return
    for warning in record.warnings:
        # A batch would otherwise repeat a warning for every file.
        if warning not in shown_warnings:
            _log.warning("%s: %s", record.input, warning)
            shown_warnings.add(warning)
    fields = _round_floats(record)
    # Paths stay exact, for other programs to open. Messages are for people to read.
    for message in fields.keys() & {"error", "warning"}:
        fields[message] = _printable(fields[message])
    stdout.write(json.dumps(fields, allow_nan=False) + "\n")
    stdout.flush()


def _table(record: Record) -> Table:
    title = Text(_printable(record.input), "bold")
    table = Table("", "", show_header=False, box=None, title=title, title_justify="left")
    for name, value in _flatten(_round_floats(record)):
        if name != "input":
            table.add_row(Text(_printable(name), "dim"), Text(_printable(value), overflow="fold"))
    return table


def _flatten(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        elif isinstance(value, str):
            yield prefix + name, value
        else:
            yield prefix + name, json.dumps(value, ensure_ascii=False)


def _round_floats(value: Any, key: str = "") -> Any:
    """Keep six significant digits of small numbers, two decimals of large, and all of bounds.

    NaN and the infinities, which JSON does not have, become None.
    """
    if isinstance(value, dict):
        return {name: _round_floats(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_round_floats(item, key) for item in value]
    if not isinstance(value, float):
        return value
    if not math.isfinite(value):
        return None
    if key == "bounds":
        return value
    return round(value, 2) if abs(value) >= 1e4 else float(f"{value:.6g}")
