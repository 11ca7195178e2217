"""What partial channels save in a training step of the paper's supernet."""

import argparse
import json
import statistics
import time

import torch

from rsnas.nets.registry import NAS_HRIS
from rsnas.search.spaces import METHODS
from rsnas.search.supernet import Supernet

_STEPS = 5


def step(net: Supernet, images: torch.Tensor) -> tuple[float, float]:
    """Seconds, and the megabytes that the forward pass keeps for the backward one."""
    kept = {}

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    started = time.perf_counter()
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss = net(images).square().mean()
    loss.backward()
    return time.perf_counter() - started, sum(kept.values()) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=128, help="of the three crops")
    side = parser.parse_args().side
    torch.manual_seed(0)
    layout = torch.channels_last
    images = torch.randn(3, 3, side, side).to(memory_format=layout)
    nets = {
        name: Supernet(NAS_HRIS, METHODS[name], 3, 2).to(memory_format=layout)
        for name in ("pruning-only", "rbpc")
    }
    steps = [{name: step(net, images) for name, net in nets.items()} for _ in range(1 + _STEPS)][1:]
    results = {
        name: {
            figure: statistics.median(figures[name][index] for figures in steps)
            for index, figure in enumerate(("seconds", "megabytes"))
        }
        for name in nets
    }
    full, partial = results.values()
    results["ratio"] = {figure: partial[figure] / full[figure] for figure in full}
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
