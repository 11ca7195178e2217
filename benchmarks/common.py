"""What the benchmarks share: the data folder, running and timing commands, and timing nets."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

RSNAS = (sys.executable, "-m", "rsnas")

# A child inherits its parent's peak memory, so this small program starts and measures a command.
_LAUNCHER = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""
# How `net_throughputs` times a net.
_IMAGE_SIZE = 512
_ROUNDS = 7
_WARMUP_RUNS = 3
_TIMED_RUNS = 30


@dataclass(frozen=True)
class Timing:
    """What a whole command cost, including its start-up.

    Attributes:
        seconds: The wall-clock time.
        cpu_seconds: The user and system time of all its threads and processes.
        peak_mb: The peak resident memory of its largest process, in megabytes.
        stdout: What it printed.
    """

    seconds: float
    cpu_seconds: float
    peak_mb: float
    stdout: str

    @property
    def record(self) -> dict[str, Any]:
        """The last JSON record that it printed."""
        record: dict[str, Any] = json.loads(self.stdout.splitlines()[-1])
        return record


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser whose help shows a script's docstring as it is laid out."""
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def data_folder() -> Path:
    """Return the folder of real imagery, which `docs/benchmarks.md` describes."""
    if "RSNAS_DATA" not in os.environ:
        sys.exit("set RSNAS_DATA to the folder of real imagery")
    return Path(os.environ["RSNAS_DATA"]).resolve()


def time_command(*command: object, env: Mapping[str, str] | None = None) -> Timing:
    """Run a command, which must succeed, and return what it cost."""
    arguments = [sys.executable, "-c", _LAUNCHER, *map(str, command)]
    process = subprocess.run(arguments, check=True, stdout=subprocess.PIPE, text=True, env=env)
    *lines, figures = process.stdout.splitlines()
    seconds, cpu_seconds, peak_kibibytes = map(float, figures.split())
    return Timing(
        seconds=seconds,
        cpu_seconds=cpu_seconds,
        peak_mb=peak_kibibytes * 1024 / 1e6,
        stdout="\n".join(lines),
    )


def rsnas(*arguments: object, program: Sequence[str] = RSNAS) -> dict[str, Any]:
    """Run an rsnas command in a process of its own, and return its last record."""
    return time_command(*program, *arguments).record


def train_and_evaluate(
    dataset: Path, run: Path, *options: object, program: Sequence[str] = RSNAS
) -> dict[str, Any]:
    """Train a net, export it as `run/model.onnx`, and evaluate it on the test split.

    Args:
        dataset: A dataset with a test split.
        run: A new run folder.
        *options: The options of `rsnas train`.
        program: The command line that trains and exports.

    Returns:
        The three records, under the keys "train", "export" and "test".
    """
    model = run / "model.onnx"
    return {
        "train": rsnas("train", dataset, *options, "-o", run, program=program),
        "export": rsnas("export", run, "-o", model, program=program),
        "test": rsnas("evaluate", model, "--truth", dataset),
    }


def net_throughputs(*graphs: bytes) -> list[float]:
    """Return the megapixels a second of each RGB segmenter in ONNX Runtime alone, on all cores.

    The graphs take turns, so that a change in the machine's speed affects them alike.
    """
    rounds = [[_throughput(graph) for graph in graphs] for _ in range(_ROUNDS)]
    return [float(median) for median in np.median(rounds, axis=0)]


def _throughput(graph: bytes) -> float:
    inputs = {"image": np.zeros((1, 3, _IMAGE_SIZE, _IMAGE_SIZE), np.float32)}
    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    for _ in range(_WARMUP_RUNS):
        session.run(None, inputs)
    started = time.perf_counter()
    for _ in range(_TIMED_RUNS):
        session.run(None, inputs)
    seconds = time.perf_counter() - started
    return _TIMED_RUNS * _IMAGE_SIZE**2 / 1e6 / seconds
