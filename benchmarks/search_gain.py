"""What the stored search result gains: equal training for it, its rivals, and random nets."""

import argparse
import json
import random
import statistics
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from benchmarks.common import RSNAS, bare_rates, data_folder, train_and_score
from rsnas.nets.factory import describe_costs
from rsnas.nets.genotype import CELL_KINDS, INNER_NODES, OPERATIONS, EdgeOp, Genotype
from rsnas.nets.registry import RBPC

_SAME_COST = 0.1  # in both parameters and multiply-adds


def random_genotypes(model: Genotype) -> Iterator[Genotype]:
    """Random cells in the same layout, with one to three operations for each node."""
    draw, wanted = random.Random(0), describe_costs(model, 3, 2)

    def cell() -> list[EdgeOp]:
        return [
            EdgeOp(node, draw.randrange(node), draw.choice(OPERATIONS["fast"]))
            for node in INNER_NODES
            for _ in range(draw.randint(1, 3))
        ]

    while True:
        genotype = model.with_links({kind: cell() for kind in CELL_KINDS}, "random")
        costs = describe_costs(genotype, 3, 2)
        if all(abs(costs[name] / wanted[name] - 1) <= _SAME_COST for name in wanted):
            yield genotype


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder to work in")
    parser.add_argument("--time", default="7m", help="of each training")
    arguments = parser.parse_args()
    folder, dataset = arguments.folder, data_folder() / "buildings/mixed"

    nets = {"rbpc": "rbpc", "plain": "starter", "starter": "starter", "u-net": "timm:resnet18"}
    for number, genotype in enumerate(islice(random_genotypes(RBPC), 3), start=1):
        genotype.save(path := folder / f"random-{number}.json")
        nets[path.stem] = path
    results = {}
    for name, architecture in nets.items():
        command = (sys.executable, "-m", "benchmarks.plain") if name == "plain" else RSNAS
        options = ("--arch", architecture, "--resolution", 0.3, "--time", arguments.time)
        results[name] = train_and_score(dataset, folder / name, *options, command=command)
        print(name, json.dumps(results[name]), file=sys.stderr, flush=True)
    small = [name for name in nets if name != "u-net"]
    rates = bare_rates(*((folder / name / "model.onnx").read_bytes() for name in small))
    for name, rate in zip(small, rates, strict=True):
        results[name]["speed_against_plain"] = rate / rates[small.index("plain")]
    drawn = [results[name]["test"]["iou"]["building"] for name in nets if "random" in name]
    results["random"] = {"mean": statistics.mean(drawn), "deviation": statistics.stdev(drawn)}
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
