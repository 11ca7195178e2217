"""Measure what the search gains over its controls, with the same total time for each.

The rows are:
  search    `rsnas search` for --time, and `rsnas train` on its result for as long again
  even      the same parent with every layer narrowed by one factor, fine-tuned for twice --time
  starter   the hand-designed net, from scratch
  random    a net with random cells and about as many parameters as are allowed, from scratch
  scratch   the search and the training, with --no-pretrained
  default   `rsnas train` with its default net

Time is counted in CPU seconds, so 5 minutes of 2 cores is --time 600. Finished rows are read back
from the folder, so a later call can add seeds, rows or datasets.
"""

import json
import random
import statistics
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.common import argument_parser, data_folder, rsnas
from rsnas.inference.model import resolve_model
from rsnas.nets.base import count_parameters, probe_image
from rsnas.nets.genotype import CELL_KINDS, INNER_NODES, OPERATIONS, EdgeOp, Genotype
from rsnas.nets.registry import RBPC, build_net
from rsnas.search.branches import pruned_architecture
from rsnas.search.channels import ChannelGraph, Group
from rsnas.training.checkpoint import Checkpoint, save_checkpoint
from rsnas.training.finetune import load_trained

ON_CPU_CLOCK = (sys.executable, "-m", "benchmarks.cpu_clock")

_SEGMENTER_ROWS = ("search", "even", "starter", "random")
_CLASSIFIER_ROWS = ("search", "default")
_ROWS = (*_SEGMENTER_ROWS, "scratch", "default")
_DATASETS = ("christchurch", "banepa", "gid5", "eurosat")
_MAX_PARAMETERS = 210_000
_MAX_CLASSIFIER_PARAMETERS = 1_000_000
_BANEPA_PIXEL_SIZE = 0.3
# Finer than the search's step, so that the control comes as near to the limit.
_EVEN_CHANNEL_STEP = 8
_MAX_OPERATIONS_PER_NODE = 3
_MIN_RANDOM_SIZE = 0.8 * _MAX_PARAMETERS


def main() -> None:
    """Print the mean, the spread and each seed's figures, for each dataset and row."""
    parser = argument_parser(__doc__)
    parser.add_argument("folder", type=Path, help="the folder to work in")
    parser.add_argument("--time", type=float, default=600, help="CPU seconds of each half")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--datasets", nargs="+", choices=_DATASETS, default=_DATASETS)
    parser.add_argument("--rows", nargs="+", choices=_ROWS, help="by default, those of the targets")
    parser.add_argument("--parent", type=Path, default=Path("buildings"), help="of segmenters")
    parser.add_argument("--max-latency", help="a further limit for the search")
    arguments = parser.parse_args()

    results: dict[str, Any] = {}
    for name in arguments.datasets:
        rows = arguments.rows or (_CLASSIFIER_ROWS if name == "eurosat" else _SEGMENTER_ROWS)
        for row in rows:
            runs = [_measure(name, row, seed, arguments) for seed in arguments.seeds]
            scores = [run["score"] for run in runs]
            summary = {"mean": statistics.mean(scores), "range": max(scores) - min(scores)}
            results.setdefault(name, {})[row] = summary | {"runs": runs}
    print(json.dumps(results, indent=2))


def _measure(name: str, row: str, seed: int, arguments: Any) -> dict[str, Any]:
    """Make one row's net, export it, and return its figures on the test split."""
    folder = arguments.folder / f"{name}-{row}-{seed}-{arguments.time:g}s"
    result_file = folder / "result.json"
    if result_file.exists():
        return json.loads(result_file.read_text())
    dataset, *data_options = _open_dataset(name, arguments.folder)
    common = [dataset, *data_options, "--seed", seed, "--overwrite"]
    seconds = 2 * arguments.time
    start: list[object] = []
    if row in ("search", "scratch"):
        seconds = arguments.time
        options = [*_search_options(name, row, arguments), "--time", f"{seconds}s"]
        rsnas("search", *common, *options, "-o", folder / "search", program=ON_CPU_CLOCK)
        start = ["--arch", folder / "search/best.json"]
    elif row == "even":
        narrowed = folder / "narrowed.safetensors"
        save_checkpoint(narrowed, _narrowed_evenly(load_trained(resolve_model(arguments.parent))))
        start = ["--init", narrowed]
    elif row == "random":
        _random_genotype(seed).save(folder / "random.json")
        start = ["--arch", folder / "random.json"]
    elif row == "starter":
        start = ["--arch", "starter"]
    options = [*start, "--time", f"{seconds}s", "-o", folder / "run"]
    trained = rsnas("train", *common, *options, program=ON_CPU_CLOCK)
    model = folder / "model.onnx"
    exported = rsnas("export", folder / "run", "-o", model, "--overwrite")
    result = _evaluate(name, model, dataset, data_options) | {
        "validation": trained["validation"],
        **{key: exported[key] for key in exported if key.startswith(("latency", "p"))},
    }
    result_file.write_text(json.dumps(result))
    print(folder.name, json.dumps(result), file=sys.stderr, flush=True)
    return result


def _open_dataset(name: str, folder: Path) -> list[Any]:
    """Return a dataset's folder, and the options with which it is read."""
    if name == "christchurch":
        return [data_folder() / "buildings/christchurch", "--resolution", 0.3]
    if name == "gid5":
        return [data_folder() / "landcover/gid5", "--classes", "gid5"]
    if name == "eurosat":
        return [data_folder() / "scenes/eurosat"]
    site = data_folder() / "buildings/banepa"
    tiles = folder / "banepa-tiles"
    if not tiles.exists():
        options = ["--labels", site / "footprints.geojson", "--resolution", _BANEPA_PIXEL_SIZE]
        rsnas("tile", site / "train.tif", *options, "-o", tiles)
    return [tiles]


def _search_options(name: str, row: str, arguments: Any) -> list[object]:
    options: list[object] = ["--max-params", _MAX_CLASSIFIER_PARAMETERS]
    if name != "eurosat":
        options = ["--max-params", _MAX_PARAMETERS, "--init", arguments.parent]
    if arguments.max_latency:
        options += ["--max-latency", arguments.max_latency]
    return [*options, "--no-pretrained"] if row == "scratch" else options


def _evaluate(name: str, model: Path, dataset: Path, options: list[Any]) -> dict[str, float]:
    """Return the building IoU, the mean IoU or the accuracy as `score`."""
    if name == "banepa":
        site = data_folder() / "buildings/banepa"
        out = model.with_name("out")
        mask = rsnas("segment", site / "test.tif", "-m", model, "-o", out, "--overwrite")["mask"]
        record = rsnas("evaluate", mask, "--truth", site / "footprints.geojson")
    else:
        record = rsnas("evaluate", model, "--truth", dataset, *(options if name == "gid5" else ()))
    if name == "eurosat":
        return {"score": record["accuracy"]}
    return {
        "score": record["iou"].get("building", record["mean_iou"]),
        "mean_iou": record["mean_iou"],
    }


def _narrowed_evenly(parent: Checkpoint) -> Checkpoint:
    """Narrow all layers by the largest factor that fits. The channels of least magnitude go."""
    net, architecture, card = parent
    graph = ChannelGraph(net, probe_image(net, len(card.mean)))
    factors = np.linspace(1, 0, 200)[:, None]
    steps = np.maximum((factors * graph.widths / _EVEN_CHANNEL_STEP).round(), 1)
    choices = np.minimum(_EVEN_CHANNEL_STEP * steps.astype(int), graph.widths)
    widths = next(own for own in choices if graph.costs(own)[0] <= _MAX_PARAMETERS)
    graph.remove(
        {
            index: _magnitudes(group).argsort()[: group.width - width].tolist()
            for index, (group, width) in enumerate(zip(graph.groups, widths, strict=True))
        }
    )
    return Checkpoint(net, pruned_architecture(net, architecture, card.task), card)


@torch.no_grad()
def _magnitudes(group: Group) -> torch.Tensor:
    """Return the norm of the kernels that write each channel, times that of those that read it."""
    squares = torch.zeros(2, group.width)
    for layer, is_output, offset in group.slots:
        if isinstance(layer, torch.nn.Conv2d):
            kernels = layer.weight.transpose(0, int(not is_output))[offset : offset + group.width]
            squares[int(is_output)] += kernels.square().sum(dim=(1, 2, 3))
    return squares.prod(dim=0).sqrt()


def _random_genotype(seed: int) -> Genotype:
    """Return a genotype of random cells, the stages of `rbpc`, and nearly the most parameters."""
    rng = random.Random(seed)
    while True:
        genotype = RBPC.with_cells({kind: _random_cell(rng) for kind in CELL_KINDS}, "random")
        if _MIN_RANDOM_SIZE <= count_parameters(build_net(genotype, 3, 5)) <= _MAX_PARAMETERS:
            return genotype


def _random_cell(rng: random.Random) -> list[EdgeOp]:
    return [
        EdgeOp(node, source=rng.randrange(node), operation=rng.choice(OPERATIONS["fast"]))
        for node in INNER_NODES
        for _ in range(rng.randint(1, _MAX_OPERATIONS_PER_NODE))
    ]


if __name__ == "__main__":
    main()
