"""The rate of `classify` beside the bare net's, and its memory as the files grow in number.

python -m benchmarks.classify MODEL
"""

import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.common import RSNAS, Timed, data_folder, timed
from rsnas.inference.model import Model
from rsnas.inference.session import Session
from rsnas.utils.threads import available_cores

_ROUNDS, _BARE_IMAGES, _BATCHES = 3, 2048, (8, 32, 128)


def bare_rates(model: Path) -> tuple[float, float]:
    """Images for each second of the clock, and of the processors, at the best batch size."""
    card, session = Model(model).card, Session(model.read_bytes())
    assert card.input_size
    rates = []
    with ThreadPoolExecutor(available_cores()) as pool:
        for batch in _BATCHES:
            shape = (batch, len(card.mean), card.input_size, card.input_size)
            images = np.random.default_rng(0).uniform(0, 255, shape).astype(np.float32)
            session.run(images)
            clock, processors = time.perf_counter(), time.process_time()
            list(pool.map(session.run, [images] * (_BARE_IMAGES // batch)))
            seconds = (time.perf_counter() - clock, time.process_time() - processors)
            rates.append([_BARE_IMAGES / each for each in seconds])
    by_clock, by_processors = np.max(rates, axis=0)
    return by_clock, by_processors


def classify(model: Path, folder: Path, files: int) -> Timed:
    with tempfile.TemporaryDirectory() as scratch:
        table = Path(scratch, "labels.csv")
        run = timed(*RSNAS, "classify", folder, "-m", model, "--device", "cpu", "-o", table)
    assert run.stdout.count('"status": "ok"') == files
    return run


def main(model: Path) -> None:
    train = data_folder() / "scenes/eurosat/train"
    few = classify(model, train / "Forest", 1000)
    shares, cpu_shares = [], []
    print(f"{model.name} on {available_cores()} of {os.cpu_count()} cores, start-up included")
    for _ in range(_ROUNDS):
        (bare, cpu_bare), many = bare_rates(model), classify(model, train, 10_000)
        shares.append(10_000 / many.seconds / bare)
        cpu_shares.append(10_000 / many.cpu_seconds / cpu_bare)
        print(f"bare net {bare:,.0f} images/s; classify {10_000 / many.seconds:,.0f} images/s")
    print(
        f"classify runs at {statistics.median(shares):.0%} of the bare net's rate "
        f"({statistics.median(cpu_shares):.0%} in processor time)"
    )
    print(
        f"peak memory: {few.peak_megabytes:.0f} MB for 1,000 files, "
        f"{many.peak_megabytes:.0f} MB for 10,000"
    )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
