"""Run one function over many inputs, with a record for each."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from rsnas.errors import RsnasError, UsageError
from rsnas.files import stem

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


def run_batch(
    inputs: Iterable[Path], work: Callable[[Path], Record], named_by_stem: bool = True
) -> Iterator[Record]:
    """One bad input does not stop the others. Outputs named by stem need different stems."""
    taken: dict[str, Path] = {}
    for path in inputs:
        try:
            # Some file systems ignore case.
            first = taken.get(stem(path).casefold())
            if named_by_stem and first is not None:
                raise RsnasError(
                    f"{path}: its outputs would replace those of {first}, which has the same name; "
                    "rename it, or run it with another -o"
                )
            fields = work(path)
            taken[stem(path).casefold()] = path
        except UsageError:
            raise
        except (RsnasError, OSError) as error:
            yield failed(path, error)
        else:
            yield succeeded(path, fields)
