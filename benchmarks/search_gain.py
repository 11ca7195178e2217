"""Measure what the search gains: train `rbpc`, its baselines and random nets for the same time."""

import json
import random
import statistics
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from benchmarks.common import (
    RSNAS,
    argument_parser,
    data_folder,
    net_throughputs,
    train_and_evaluate,
)
from rsnas.nets.base import count_macs, count_parameters
from rsnas.nets.genotype import CELL_KINDS, INNER_NODES, OPERATIONS, EdgeOp, Genotype
from rsnas.nets.registry import RBPC, build_net

_RSNAS_WITH_PLAIN_NET = (sys.executable, "-m", "benchmarks.plain")
_NAMED_NETS = {"rbpc": "rbpc", "plain": "plain", "starter": "starter", "u-net": "timm:resnet18"}
_RANDOM_NETS = 3
_MAX_OPERATIONS_PER_NODE = 3
# A random net's parameters and MACs are both within this fraction of those of `rbpc`.
_COST_TOLERANCE = 0.1
_PIXEL_SIZE = 0.3
_BANDS = 3
_OUTPUTS = 2


def main() -> None:
    """Print each net's records and speed, and the statistics of the random nets."""
    parser = argument_parser(__doc__)
    parser.add_argument("folder", type=Path, help="a new folder to work in")
    parser.add_argument("--time", default="7m", help="each training's budget")
    arguments = parser.parse_args()
    folder = arguments.folder
    dataset = data_folder() / "buildings/mixed"

    folder.mkdir(parents=True, exist_ok=True)
    random_nets = {}
    for number, genotype in enumerate(islice(_random_genotypes(RBPC), _RANDOM_NETS), start=1):
        path = folder / f"random-{number}.json"
        genotype.save(path)
        random_nets[path.stem] = str(path)

    results = {}
    for name, architecture in (_NAMED_NETS | random_nets).items():
        program = _RSNAS_WITH_PLAIN_NET if name == "plain" else RSNAS
        options = ["--arch", architecture, "--resolution", _PIXEL_SIZE, "--time", arguments.time]
        results[name] = train_and_evaluate(dataset, folder / name, *options, program=program)
        print(name, json.dumps(results[name]), file=sys.stderr, flush=True)

    # The U-Net is far slower, and its export record has its latency.
    small_nets = [name for name in results if name != "u-net"]
    graphs = [(folder / name / "model.onnx").read_bytes() for name in small_nets]
    throughputs = dict(zip(small_nets, net_throughputs(*graphs), strict=True))
    for name in small_nets:
        results[name]["speed_against_plain"] = throughputs[name] / throughputs["plain"]

    random_ious = [results[name]["test"]["iou"]["building"] for name in random_nets]
    results["random"] = {"mean": statistics.mean(random_ious), "std": statistics.stdev(random_ious)}
    print(json.dumps(results, indent=2))


def _random_genotypes(template: Genotype) -> Iterator[Genotype]:
    """Yield genotypes with random cells, and with the stages and about the costs of `template`."""
    rng = random.Random(0)
    wanted_costs = _costs(template)
    while True:
        cells = {kind: _random_cell(rng) for kind in CELL_KINDS}
        genotype = template.with_cells(cells, "random")
        pairs = zip(_costs(genotype), wanted_costs, strict=True)
        if all(abs(cost / wanted - 1) <= _COST_TOLERANCE for cost, wanted in pairs):
            yield genotype


def _random_cell(rng: random.Random) -> list[EdgeOp]:
    return [
        EdgeOp(node, source=rng.randrange(node), operation=rng.choice(OPERATIONS["fast"]))
        for node in INNER_NODES
        for _ in range(rng.randint(1, _MAX_OPERATIONS_PER_NODE))
    ]


def _costs(genotype: Genotype) -> tuple[int, int]:
    """Return the parameters, and the MACs per pixel, of the net as it is exported."""
    net = build_net(genotype, _BANDS, _OUTPUTS).for_inference()
    return count_parameters(net), round(count_macs(net, _BANDS))


if __name__ == "__main__":
    main()
