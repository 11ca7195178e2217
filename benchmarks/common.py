"""What the benchmarks share: the data, the yardstick net, and timing a command."""

import json
import os
import runpy
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

RSNAS = (sys.executable, "-m", "rsnas")
_YARDSTICK_SIDE, _ROUNDS, _RUNS = 512, 7, 30


def data_folder() -> Path:
    if "RSNAS_DATA" not in os.environ:
        sys.exit("set RSNAS_DATA to the folder of real imagery")
    return Path(os.environ["RSNAS_DATA"]).resolve()


@dataclass(frozen=True)
class Timed:
    seconds: float
    cpu_seconds: float
    peak_megabytes: float
    stdout: str

    @property
    def record(self) -> dict[str, Any]:
        return json.loads(self.stdout.splitlines()[-1])


def timed(*command: object) -> Timed:
    """Run a whole command, start-up included."""
    # A child inherits this process's peak memory, so a small go-between starts and measures it.
    go_between = (
        "import resource, subprocess, sys, time; started = time.perf_counter(); "
        "subprocess.run(sys.argv[1:], check=True); "
        "used = resource.getrusage(resource.RUSAGE_CHILDREN); "
        "print(time.perf_counter() - started, used.ru_utime + used.ru_stime, used.ru_maxrss)"
    )
    arguments = [sys.executable, "-c", go_between, *map(str, command)]
    output = subprocess.run(arguments, check=True, stdout=subprocess.PIPE, text=True).stdout
    *lines, figures = output.splitlines()
    seconds, cpu_seconds, kilobytes = map(float, figures.split())
    return Timed(seconds, cpu_seconds, kilobytes * 1024 / 1e6, "\n".join(lines))


def rsnas(*arguments: object, command: tuple[str, ...] = RSNAS) -> dict[str, Any]:
    return timed(*command, *arguments).record


def train_and_score(
    dataset: Path, run: Path, *options: object, command: tuple[str, ...] = RSNAS
) -> dict[str, Any]:
    """The records of train, export, and evaluate on the test split."""
    model = run / "model.onnx"
    return {
        "train": rsnas("train", dataset, *options, "-o", run, command=command),
        "export": rsnas("export", run, "-o", model, command=command),
        "test": rsnas("evaluate", model, "--truth", dataset),
    }


def plain_net_class() -> Any:
    """The hand-made reference net, which is kept beside the data."""
    return runpy.run_path(str(data_folder().parent / "plain_net.py"))["Plain"]


def plain_net_graph() -> bytes:
    from rsnas.export.onnx import to_onnx

    return to_onnx(plain_net_class()().eval(), 3).SerializeToString()


def bare_rates(*graphs: bytes) -> list[float]:
    """Megapixels a second in ONNX Runtime alone, on all cores. The graphs take turns."""
    import numpy as np
    import onnxruntime

    image = {"image": np.zeros((1, 3, _YARDSTICK_SIDE, _YARDSTICK_SIDE), np.float32)}

    def rate(graph: bytes) -> float:
        session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
        for _ in range(3):
            session.run(None, image)
        started = time.perf_counter()
        for _ in range(_RUNS):
            session.run(None, image)
        return _RUNS * _YARDSTICK_SIDE**2 / 1e6 / (time.perf_counter() - started)

    return np.median([list(map(rate, graphs)) for _ in range(_ROUNDS)], axis=0).tolist()
