"""Measure what the search gains over its controls, with the same total time for each.

The rows are:
  search    `rsnas search` for --time, and `rsnas train` on its result for as long again
  timed     the same, with the latency of `even` as a second limit
  even      the same parent with every layer narrowed by one factor, fine-tuned for twice --time
  starter   the hand-designed net, from scratch
  random    a net with random cells and about as many parameters as are allowed, from scratch
  scratch   the search and the training, with --no-pretrained

Time is counted in CPU seconds, so 5 minutes of 2 cores is --time 600. Finished rows are read back
from the folder, so a later call can add seeds, rows or datasets.
"""

import json
import random
import statistics
import sys
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.optim.swa_utils import update_bn

from benchmarks.common import argument_parser, data_folder
from benchmarks.cpu_clock import use_cpu_clock
from rsnas import api
from rsnas.commands.train import find_model, load_task, starting_point
from rsnas.config.commands.train import TrainConfig
from rsnas.imagery.raster import RGB
from rsnas.inference.session import Session
from rsnas.nets.base import count_parameters, probe_image
from rsnas.nets.genotype import CELL_KINDS, INNER_NODES, OPERATIONS, EdgeOp, Genotype
from rsnas.nets.registry import RBPC, build_net
from rsnas.records import silent
from rsnas.search.branches import pruned_architecture
from rsnas.search.channels import ChannelGraph, Group
from rsnas.training.checkpoint import Checkpoint, save_checkpoint
from rsnas.training.finetune import recalibrate_for
from rsnas.training.recipes import for_fine_tuning

_ROWS = ("search", "timed", "even", "starter", "random", "scratch")
_SEARCHED_ROWS = ("search", "timed", "scratch")
_DATASETS = ("christchurch", "banepa", "gid5")
_MAX_PARAMETERS = 210_000
_PIXEL_SIZE = 0.3
_MODEL_NAME = "model.onnx"
_HALO = 96  # that of the parent; measuring one would take as long as a short row's training
_TIMING_ROUNDS = 5
# Finer than the search's step, so that the control comes as near to the limit.
_EVEN_CHANNEL_STEP = 8
_BN_BATCHES = 8
_MAX_OPERATIONS_PER_NODE = 3
_MIN_RANDOM_SIZE = 0.8 * _MAX_PARAMETERS


def main() -> None:
    """Print the mean, the spread and each seed's figures, for each dataset and row."""
    parser = argument_parser(__doc__)
    parser.add_argument("folder", type=Path, help="the folder to work in")
    parser.add_argument("--time", type=float, default=600, help="CPU seconds of each half")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--datasets", nargs="+", choices=_DATASETS, default=_DATASETS)
    parser.add_argument("--rows", nargs="+", choices=_ROWS, default=_ROWS)
    parser.add_argument("--parent", type=Path, default=Path("buildings"), help="a model or a run")
    arguments = parser.parse_args()

    use_cpu_clock()
    keys = list(product(arguments.datasets, arguments.rows, arguments.seeds))
    runs = [_measure(*key, arguments) for key in keys]
    latencies = _latencies([_folder(*key, arguments) / _MODEL_NAME for key in keys])
    results: dict[str, Any] = {}
    for (name, row, _), run, latency in zip(keys, runs, latencies, strict=True):
        entry = results.setdefault(name, {}).setdefault(row, {"runs": []})
        entry["runs"].append(run | {"latency": latency})
        scores = [each["score"] for each in entry["runs"]]
        entry["mean"] = statistics.mean(scores)
        entry["range"] = max(scores) - min(scores)
        entry["latency"] = statistics.mean(each["latency"] for each in entry["runs"])
    print(json.dumps(results, indent=2))


def _folder(name: str, row: str, seed: int, arguments: Any) -> Path:
    return arguments.folder / f"{name}-{row}-{seed}-{arguments.time:g}s"


def _measure(name: str, row: str, seed: int, arguments: Any) -> dict[str, Any]:
    """Make one row's net, export it, and return its figures on the test split."""
    folder = _folder(name, row, seed, arguments)
    result_file = folder / "result.json"
    if result_file.exists():
        return json.loads(result_file.read_text())
    dataset, options = _open_dataset(name, arguments.folder)
    options |= {"seed": seed, "overwrite": True}
    max_latency = None
    if row == "timed":
        _measure(name, "even", seed, arguments)
        (max_latency,) = _latencies([_folder(name, "even", seed, arguments) / _MODEL_NAME])
    architecture: str | Path = folder / "net.json"
    search_seconds = 0.0
    if row in _SEARCHED_ROWS:
        architecture = folder / "search"
        searched = api.search(
            dataset,
            architecture,
            init=arguments.parent,
            pretrained=row != "scratch",
            max_params=_MAX_PARAMETERS,
            max_latency=max_latency,
            precision="int8",
            time=arguments.time,
            **options,
        )
        assert searched and searched.seconds
        search_seconds = searched.seconds
    elif row == "even":
        narrowed = _narrowed_evenly(
            arguments.parent, dataset, TrainConfig(output=folder, **options)
        )
        narrowed.architecture.save(folder / "net.json")
        save_checkpoint(folder / "net.safetensors", narrowed)
    elif row == "random":
        _random_genotype(seed).save(folder / "net.json")
    else:
        architecture = row
    # A search that overran its half leaves less for the training.
    seconds = max(2 * arguments.time - search_seconds, 1)
    trained = api.train(dataset, folder / "run", arch=architecture, time=seconds, **options)
    assert trained and trained.seconds
    model = folder / _MODEL_NAME
    # One precision for all rows, so that their latencies compare.
    api.export(folder / "run", model, precision="int8", halo=_HALO, overwrite=True)
    result = _evaluate(name, model, dataset) | {
        "validation": trained.validation,
        "parameters": trained.parameters,
        "seconds": search_seconds + trained.seconds,
    }
    result_file.write_text(json.dumps(result))
    print(folder.name, json.dumps(result), file=sys.stderr, flush=True)
    return result


def _latencies(models: list[Path]) -> list[float]:
    """Return each model's best ms per megapixel. They take turns, as the speed drifts."""
    sessions = [Session(model.read_bytes()) for model in models]
    rounds = [[session.latency(len(RGB)) for session in sessions] for _ in range(_TIMING_ROUNDS)]
    return np.min(rounds, axis=0).tolist()


def _open_dataset(name: str, folder: Path) -> tuple[Path, dict[str, Any]]:
    """Return a dataset's folder, and the options with which it is read."""
    if name == "christchurch":
        return data_folder() / "buildings/christchurch", {"resolution": _PIXEL_SIZE}
    if name == "gid5":
        return data_folder() / "landcover/gid5", {"classes": "gid5"}
    site = data_folder() / "buildings/banepa"
    tiles = folder / "banepa-tiles"
    if not tiles.exists():
        labels = site / "footprints.geojson"
        api.tile(site / "train.tif", tiles, labels=labels, resolution=_PIXEL_SIZE)
    return tiles, {}


def _evaluate(name: str, model: Path, dataset: Path) -> dict[str, float]:
    """Return the building IoU or the mean IoU as `score`."""
    if name == "banepa":
        site = data_folder() / "buildings/banepa"
        (scene,) = api.segment(site / "test.tif", model.parent, model=model, overwrite=True)
        (record,) = api.evaluate(scene["mask"], truth=site / "footprints.geojson")
    elif name == "gid5":
        (record,) = api.evaluate(model, truth=dataset, classes="gid5")
    else:
        (record,) = api.evaluate(model, truth=dataset, polygons=False)
    mean_iou = record["mean_iou"]
    return {"score": record["iou"].get("building", mean_iou), "mean_iou": mean_iou}


def _narrowed_evenly(parent: Path, dataset: Path, config: TrainConfig) -> Checkpoint:
    """Narrow all layers by the largest factor that fits. The channels of least magnitude go."""
    start = starting_point(dataset, config, find_model(parent, config.output))
    assert start.checkpoint
    net, architecture, card = start.checkpoint
    config.output.mkdir(parents=True, exist_ok=True)
    task = load_task([dataset], config, start, progress=silent)
    # As in a search, BatchNorm then makes up for the mean and the variance of the lost channels.
    recalibrate_for(net, task)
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
    update_bn((task.batch(config.seed, number)[0] for number in range(_BN_BATCHES)), net)
    recipe = for_fine_tuning(task.recipe, has_much_to_learn=True)  # as in a search
    card = card.model_copy(update={"provenance": {"recipe": recipe.to_state()}})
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
