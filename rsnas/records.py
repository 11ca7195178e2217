"""How library code reports progress to whoever calls it.

Say in a scene's notes what could not be done as intended.
"""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from rsnas.errors import RsnasError, UsageError

# Called with what is being done, and the fraction of it that is finished.
Progress = Callable[[str, float], None]


def silent(activity: str, fraction: float) -> None:
    """Report nothing."""


def note_fallback(notes: dict[str, Any], reason: str) -> None:
    """Scripts can count `fallbacks`; `warning` is what a command prints."""
    notes["fallbacks"] = [*notes.get("fallbacks", []), reason]
    notes["warning"] = "; ".join(notes["fallbacks"])


# What a command says of one input: `input`, `status` (ok, skipped or failed), and the rest.
Record = dict[str, Any]


def succeeded(source: Path | str, fields: Record) -> Record:
    return {"input": str(source), "status": "ok"} | fields


def failed(source: Path | str, error: RsnasError | OSError) -> Record:
    message = str(error)
    if isinstance(error, OSError):
        cause = error.strerror or message
        message = f"{error.filename or source}: {cause}; check the path, permissions and free space"
    return {"input": str(source), "status": "failed", "error": message}


def attempt(path: Path, work: Callable[[Path], Record]) -> Record:
    """The record of one input, whether that can be used or not."""
    try:
        return succeeded(path, work(path))
    except UsageError:
        raise
    except (RsnasError, OSError) as error:
        return failed(path, error)


def run_batch(inputs: Iterable[Path], work: Callable[[Path], Record]) -> Iterator[Record]:
    """One bad input does not stop the others."""
    return (attempt(path, work) for path in inputs)
