"""Compare the throughput of `rsnas classify` with that of its net alone, on EuroSAT.

It also shows whether peak memory grows with the number of files.
"""

import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.common import RSNAS, Timing, argument_parser, data_folder, time_command
from rsnas.inference.model import Model
from rsnas.inference.session import Session
from rsnas.utils.threads import available_cores

_ROUNDS = 3
# The files in one class of the training split, and in all of it.
_CLASS_FILES = 1_000
_SPLIT_FILES = 10_000
# The net alone runs on this many images, at each of these batch sizes.
_NET_IMAGES = 2048
_BATCH_SIZES = (8, 32, 128)


def main() -> None:
    """Time the net and the command in turns, and print the median ratios."""
    parser = argument_parser(__doc__)
    parser.add_argument("model", type=Path, help="an ONNX classifier for RGB images")
    model = parser.parse_args().model
    split = data_folder() / "scenes/eurosat/train"

    print(f"{model.name} on {available_cores()} of {os.cpu_count()} cores, including start-up")
    one_class = _time_classify(model, split / "Forest", _CLASS_FILES)
    ratios = []
    cpu_ratios = []
    for _ in range(_ROUNDS):
        net_rate, net_cpu_rate = _net_throughput(model)
        whole_split = _time_classify(model, split, _SPLIT_FILES)
        rate = _SPLIT_FILES / whole_split.seconds
        ratios.append(rate / net_rate)
        cpu_ratios.append(_SPLIT_FILES / whole_split.cpu_seconds / net_cpu_rate)
        print(f"the net alone: {net_rate:,.0f} images/s; classify: {rate:,.0f} images/s")
    print(
        f"classify has {statistics.median(ratios):.0%} of the net's throughput "
        f"({statistics.median(cpu_ratios):.0%} by CPU time)"
    )
    print(
        f"peak memory: {one_class.peak_mb:.0f} MB for {_CLASS_FILES:,} files, "
        f"{whole_split.peak_mb:.0f} MB for {_SPLIT_FILES:,}"
    )


def _time_classify(model: Path, folder: Path, file_count: int) -> Timing:
    with tempfile.TemporaryDirectory() as scratch:
        options = ["-m", model, "--device", "cpu", "-o", Path(scratch, "labels.csv")]
        timing = time_command(*RSNAS, "classify", folder, *options)
    assert timing.stdout.count('"status": "ok"') == file_count
    return timing


def _net_throughput(model: Path) -> tuple[float, float]:
    """Return images per wall-clock second and per CPU second, each at its best batch size."""
    card = Model(model).card
    assert card.input_size
    session = Session(model.read_bytes())
    seconds = []
    cpu_seconds = []
    with ThreadPoolExecutor(available_cores()) as pool:
        for batch_size in _BATCH_SIZES:
            shape = (batch_size, len(card.mean), card.input_size, card.input_size)
            batch = np.random.default_rng(0).uniform(0, 255, shape).astype(np.float32)
            session.run(batch)  # a warm-up
            started = time.perf_counter()
            cpu_started = time.process_time()
            list(pool.map(session.run, [batch] * (_NET_IMAGES // batch_size)))
            seconds.append(time.perf_counter() - started)
            cpu_seconds.append(time.process_time() - cpu_started)
    return _NET_IMAGES / min(seconds), _NET_IMAGES / min(cpu_seconds)


if __name__ == "__main__":
    main()
