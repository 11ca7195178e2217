"""Train land-cover segmenters and scene classifiers, and evaluate each on its test split.

The budgets count CPU time, so each run gets the same computation on any number of cores.
"""

import json
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import argument_parser, data_folder, train_and_evaluate

_ON_CPU_CLOCK = (sys.executable, "-m", "benchmarks.cpu_clock")


class Run(NamedTuple):
    """A training: its dataset under `RSNAS_DATA`, its budget, and its options."""

    dataset: str
    minutes: int
    options: str = ""


RUNS = {
    "attention-denseaspp": Run("landcover/gid5", 15, "--classes gid5 --arch attention-denseaspp"),
    "denseaspp": Run("landcover/gid5", 15, "--classes gid5 --arch denseaspp"),
    "rbpc": Run("landcover/gid5", 15, "--classes gid5 --arch rbpc"),
    "eurosat": Run("scenes/eurosat", 5),
    "resisc12": Run("scenes/resisc12", 10),
    "dense-mobilenet": Run("scenes/eurosat", 15, "--arch dense-mobilenet"),
    "mobilenet": Run("scenes/eurosat", 15, "--arch timm:mobilenetv2_100 --no-pretrained"),
}


def main() -> None:
    """Print a line of JSON for each run as it finishes."""
    parser = argument_parser(__doc__)
    parser.add_argument("folder", type=Path, help="a new folder to work in")
    parser.add_argument(
        "--runs", nargs="+", choices=RUNS, default=list(RUNS), help="all of them by default"
    )
    parser.add_argument("--minutes", type=float, help="one budget for every run, not its own")
    arguments = parser.parse_args()
    for name in arguments.runs:
        run = RUNS[name]
        minutes = arguments.minutes or run.minutes
        options = [*run.options.split(), "--time", f"{minutes}m"]
        dataset = data_folder() / run.dataset
        folder = arguments.folder / name
        records = train_and_evaluate(dataset, folder, *options, program=_ON_CPU_CLOCK)
        print(json.dumps({"run": name} | records), flush=True)


if __name__ == "__main__":
    main()
