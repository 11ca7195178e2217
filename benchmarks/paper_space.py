"""Run the ablation of RBPC-NAS on Christchurch: search by each method, and train its result.

Every method searches and trains for the same CPU time. Finished methods are read back from the
folder.
"""

import json
import sys
from pathlib import Path
from typing import Any

from benchmarks.common import argument_parser, data_folder, rsnas, time_command
from rsnas.search.paper.supernet import METHODS

_ON_CPU_CLOCK = (sys.executable, "-m", "benchmarks.cpu_clock")
_HALO = 64  # measuring one takes these nets longer than the test split does


def main() -> None:
    """Print each method's parameters, search memory and time, and two-class mean IoU."""
    parser = argument_parser(__doc__)
    parser.add_argument("folder", type=Path, help="the folder to work in")
    parser.add_argument("--search", default="15m", help="each search's CPU time")
    parser.add_argument("--train", default="15m", help="each training's CPU time")
    parser.add_argument("--crop-size", default=64, help="of the search, at full resolution")
    parser.add_argument("--seed", default=0)
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
    arguments = parser.parse_args()
    print(json.dumps({name: _measure(name, arguments) for name in arguments.methods}, indent=2))


def _measure(method: str, arguments: Any) -> dict[str, Any]:
    folder = arguments.folder / f"{method}-{arguments.seed}-{arguments.search}-{arguments.train}"
    result_file = folder / "result.json"
    if result_file.exists():
        return json.loads(result_file.read_text())
    dataset = data_folder() / "buildings/christchurch"
    common = [dataset, "--seed", arguments.seed, "--overwrite"]
    search = folder / "search"
    options = ["--space", "paper", "--method", method, "--crop-size", arguments.crop_size]
    options += ["--time", arguments.search, "-o", search]
    timing = time_command(*_ON_CPU_CLOCK, "search", *common, *options)
    options = ["--arch", search, "--time", arguments.train, "-o", folder / "run"]
    trained = rsnas("train", *common, *options, program=_ON_CPU_CLOCK)
    model = folder / "model.onnx"
    rsnas(
        "export", folder / "run", "--precision", "fp32", "--halo", _HALO, "-o", model, "--overwrite"
    )
    scores = rsnas("evaluate", model, "--truth", dataset, "--no-polygons")
    rounds = json.loads((search / "rounds.json").read_text())
    result = {
        "origin": timing.record["origin"],
        "parameters": timing.record["parameters"],
        "macs_per_pixel": timing.record["macs_per_pixel"],
        "search_steps": timing.record["supernet_steps"],
        "search_peak_mb": round(timing.peak_mb),
        "rounds_with_resource_loss": sum(entry["coefficient"] > 0 for entry in rounds),
        "training_steps": trained["steps"],
        "mean_iou": scores["mean_iou"],
        "building_iou": scores["iou"]["building"],
    }
    result_file.write_text(json.dumps(result))
    print(method, json.dumps(result), file=sys.stderr, flush=True)
    return result


if __name__ == "__main__":
    main()
