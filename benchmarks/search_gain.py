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

from benchmarks.common import argument_parser, data_folder
from benchmarks.cpu_clock import use_cpu_clock
from rsnas import api
from rsnas.export.onnx import to_onnx
from rsnas.inference.model import resolve_model
from rsnas.inference.session import Session
from rsnas.nets.base import count_parameters, probe_image
from rsnas.nets.genotype import CELL_KINDS, INNER_NODES, OPERATIONS, EdgeOp, Genotype
from rsnas.nets.registry import DEFAULT_CLASSIFIER, RBPC, build_net, find_architecture
from rsnas.search.branches import pruned_architecture
from rsnas.search.channels import ChannelGraph, Group
from rsnas.training.checkpoint import Checkpoint, save_checkpoint
from rsnas.training.finetune import load_trained

_SEGMENTER_ROWS = ("search", "even", "starter", "random")
_CLASSIFIER_ROWS = ("search", "default")
_ROWS = (*_SEGMENTER_ROWS, "scratch", "default")
_DATASETS = ("christchurch", "banepa", "gid5", "eurosat")
_MAX_PARAMETERS = 210_000
_MAX_CLASSIFIER_PARAMETERS = 1_000_000
_PIXEL_SIZE = 0.3
_TIMINGS = 200
_EUROSAT_INPUT_SIZE = 96  # what the recipe gives a pretrained net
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
    parser.add_argument(
        "--max-latency", type=float, help="a further limit for a segmenter's search"
    )
    arguments = parser.parse_args()

    use_cpu_clock()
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
    dataset, options = _open_dataset(name, arguments.folder)
    options |= {"seed": seed, "overwrite": True, "time": 2 * arguments.time}
    # One precision for all rows, so that their latencies compare.
    precision: Any = "fp32" if name == "eurosat" else "int8"
    if row in ("search", "scratch"):
        options["time"] = arguments.time
        is_classifier = name == "eurosat"
        api.search(
            dataset,
            folder / "search",
            init=None if is_classifier else arguments.parent,
            precision=precision,
            pretrained=row == "search",
            max_params=_MAX_CLASSIFIER_PARAMETERS if is_classifier else _MAX_PARAMETERS,
            max_latency=_half_the_default_latency() if is_classifier else arguments.max_latency,
            **options,
        )
        options["init"] = folder / "search"
    elif row == "even":
        options["init"] = folder / "narrowed.safetensors"
        parent = load_trained(resolve_model(arguments.parent))
        save_checkpoint(options["init"], _narrowed_evenly(parent))
    elif row == "random":
        options["arch"] = folder / "random.json"
        _random_genotype(seed).save(options["arch"])
    elif row == "starter":
        options["arch"] = "starter"
    api.train(dataset, folder / "run", **options)
    model = folder / "model.onnx"
    exported = api.export(folder / "run", model, precision=precision, overwrite=True)
    result = _evaluate(name, model, dataset) | {
        "parameters": exported.parameters,
        "latency": exported.latency_ms_per_mpx or exported.latency_ms_per_image,
    }
    result_file.write_text(json.dumps(result))
    print(folder.name, json.dumps(result), file=sys.stderr, flush=True)
    return result


def _open_dataset(name: str, folder: Path) -> tuple[Path, dict[str, Any]]:
    """Return a dataset's folder, and the options with which it is read."""
    if name == "christchurch":
        return data_folder() / "buildings/christchurch", {"resolution": _PIXEL_SIZE}
    if name == "gid5":
        return data_folder() / "landcover/gid5", {"classes": "gid5"}
    if name == "eurosat":
        return data_folder() / "scenes/eurosat", {}
    site = data_folder() / "buildings/banepa"
    tiles = folder / "banepa-tiles"
    if not tiles.exists():
        labels = site / "footprints.geojson"
        api.tile(site / "train.tif", tiles, labels=labels, resolution=_PIXEL_SIZE)
    return tiles, {}


def _half_the_default_latency() -> float:
    """Return half of the milliseconds that the default classifier takes for an image, in fp32."""
    net = build_net(find_architecture(DEFAULT_CLASSIFIER), 3, 10, _EUROSAT_INPUT_SIZE)
    session = Session(to_onnx(net.eval(), 3, _EUROSAT_INPUT_SIZE).SerializeToString())
    # The best of many, since a timing at a busy moment would set a lax limit.
    latency = min(session.latency(3, _EUROSAT_INPUT_SIZE) for _ in range(_TIMINGS))
    return latency * _EUROSAT_INPUT_SIZE**2 / 1e6 / 2


def _evaluate(name: str, model: Path, dataset: Path) -> dict[str, float]:
    """Return the building IoU, the mean IoU or the accuracy as `score`."""
    if name == "banepa":
        site = data_folder() / "buildings/banepa"
        (scene,) = api.segment(site / "test.tif", model.parent, model=model, overwrite=True)
        (record,) = api.evaluate(scene["mask"], truth=site / "footprints.geojson")
    elif name == "gid5":
        (record,) = api.evaluate(model, truth=dataset, classes="gid5")
    else:
        (record,) = api.evaluate(model, truth=dataset)
    if name == "eurosat":
        return {"score": record["accuracy"]}
    mean_iou = record["mean_iou"]
    return {"score": record["iou"].get("building", mean_iou), "mean_iou": mean_iou}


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
