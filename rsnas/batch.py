"""Run one function over many inputs, with a record for each."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from rsnas.errors import RsnasError, UsageError
from rsnas.files import stem

# What a command says of one input: `input`, `status` (ok, skipped or failed), and the rest.
Record = dict[str, Any]


@dataclass(frozen=True)
class Shard:
    """One of `count` parts of a batch, counted from 1. The inputs' order does not matter."""

    index: int
    count: int

    def __post_init__(self) -> None:
        if not 1 <= self.index <= self.count:
            raise _no_shard(f"{self.index}/{self.count}")

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text, re.ASCII)
        if not match:
            raise _no_shard(text)
        return cls(int(match[1]), int(match[2]))

    def of_stems(self, paths: Sequence[Path]) -> list[Path]:
        """Dealt out in turn by name. Inputs of one stem stay together, where the clash is seen."""
        names = [_output_name(path) for path in paths]
        own = set(sorted(set(names))[self.index - 1 :: self.count])
        return [path for path, name in zip(paths, names, strict=True) if name in own]

    def of_stream(self, paths: Iterable[Path]) -> Iterator[Path]:
        """By a hash of each path, for a list too long to hold."""
        for path in paths:
            number = int.from_bytes(hashlib.sha256(os.fsencode(path)).digest())
            if number % self.count == self.index - 1:
                yield path


@dataclass(frozen=True)
class Batching:
    """How a batch is run. None of this changes a result."""

    skip_existing: bool = False
    scheduler: str | None = None  # the address of a Dask cluster
    shard: Shard | None = None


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


def name_clashes(paths: Sequence[Path]) -> list[RsnasError | None]:
    """Outputs are named by stem, so of several inputs with one stem only the first may run."""
    taken: dict[str, Path] = {}
    clashes: list[RsnasError | None] = []
    for path in paths:
        if first := taken.get(name := _output_name(path)):
            clashes.append(
                RsnasError(
                    f"{path}: its outputs would replace those of {first}, which has the same name; "
                    "rename it, or run it with another -o"
                )
            )
        else:
            taken[name] = path
            clashes.append(None)
    return clashes


def _no_shard(text: str) -> UsageError:
    return UsageError(f"--shard {text}: give I/N with I from 1 to N, such as 1/8")


def _output_name(path: Path) -> str:
    """Some file systems ignore case."""
    try:
        return stem(path).casefold()
    except OSError:  # an impossible name, which fails in its turn
        return path.name
