"""Search the paper's space on Banepa, and train the result and NAS-HRIS for the same time."""

import json
from pathlib import Path

from benchmarks.common import argument_parser, data_folder, rsnas

_PIXEL_SIZE = 0.5
# The supernet runs at full resolution, so a CPU manages enough steps only on small crops.
_SEARCH_CROP_SIZE = 32


def main() -> None:
    """Print the records of the search and of both trainings."""
    parser = argument_parser(__doc__)
    parser.add_argument("folder", type=Path, help="a new folder to work in")
    parser.add_argument("--search", metavar="TIME", required=True, help="the search's budget")
    parser.add_argument("--train", metavar="TIME", required=True, help="each training's budget")
    arguments = parser.parse_args()
    folder = arguments.folder
    site = data_folder() / "buildings/banepa"
    truth = site / "footprints.geojson"
    tiles = folder / "tiles"
    search = folder / "search"

    rsnas("tile", site / "train.tif", "--labels", truth, "--resolution", _PIXEL_SIZE, "-o", tiles)
    options = ["--space", "paper", "--time", arguments.search, "--crop-size", _SEARCH_CROP_SIZE]
    results = {"search": rsnas("search", tiles, *options, "-o", search)}
    for name, architecture in {"searched": search, "nas-hris": "nas-hris"}.items():
        options = ["--arch", architecture, "--time", arguments.train]
        results[name] = rsnas("train", tiles, *options, "-o", folder / name)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
