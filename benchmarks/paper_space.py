"""A short search in the paper's space on Banepa, and its net retrained beside NAS-HRIS's."""

import argparse
import json
from pathlib import Path

from benchmarks.common import data_folder, rsnas


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder to work in")
    parser.add_argument("--search", metavar="TIME", required=True)
    parser.add_argument("--train", metavar="TIME", required=True)
    arguments = parser.parse_args()
    site, folder = data_folder() / "buildings/banepa", arguments.folder
    labels, tiles = ("--labels", site / "footprints.geojson"), folder / "tiles"

    rsnas("tile", site / "train.tif", *labels, "--resolution", 0.5, "-o", tiles)
    budget = ("--time", arguments.search, "--crop-size", 32)
    found = rsnas("search", tiles, "--space", "paper", *budget, "-o", folder / "search")
    results = {"search": found}
    for name, architecture in (("searched", folder / "search"), ("nas-hris", "nas-hris")):
        options = ("--arch", architecture, "--time", arguments.train)
        results[name] = rsnas("train", tiles, *options, "-o", folder / name)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
