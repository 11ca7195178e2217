"""Land cover and scene classification: train, export and score each net on its test split."""

import argparse
import json
from pathlib import Path

from benchmarks.common import data_folder, train_and_score

_GID, _SCRATCH = ("landcover/gid5", "--classes", "gid5", "--arch"), "--no-pretrained"
# Each run's minutes, dataset and options.
RUNS = {
    "attention-denseaspp": (15, *_GID, "attention-denseaspp"),
    "denseaspp": (15, *_GID, "denseaspp"),
    "rbpc": (15, *_GID, "rbpc"),
    "eurosat": (5, "scenes/eurosat"),
    "resisc12": (10, "scenes/resisc12"),
    "dense-mobilenet": (15, "scenes/eurosat", "--arch", "dense-mobilenet"),
    "mobilenet": (15, "scenes/eurosat", "--arch", "timm:mobilenetv2_100", _SCRATCH),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder to work in")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--minutes", type=float, help="of each training, in place of its own")
    arguments = parser.parse_args()
    for name in arguments.runs:
        minutes, dataset, *options = RUNS[name]
        options += ["--time", f"{arguments.minutes or minutes}m"]
        result = train_and_score(data_folder() / dataset, arguments.folder / name, *options)
        print(json.dumps({"run": name} | result), flush=True)


if __name__ == "__main__":
    main()
