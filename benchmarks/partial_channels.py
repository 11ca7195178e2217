"""Measure the time and memory that partial channel connections save in the paper's supernet."""

import json
import statistics
import time

import torch
from torch import Tensor

from benchmarks.common import argument_parser
from rsnas.nets.registry import NAS_HRIS
from rsnas.nets.spec import BuildOptions
from rsnas.search.paper.supernet import METHODS, Supernet

_BATCH_SIZE = 3
_BUILD_OPTIONS = BuildOptions(bands=3, outputs=2)
_WARMUP_STEPS = 1
_TIMED_STEPS = 5


def main() -> None:
    """Print the median cost of a training step with all channels and with a quarter of them."""
    parser = argument_parser(__doc__)
    parser.add_argument("--side", type=int, default=128, help="the side of a crop in pixels")
    side = parser.parse_args().side

    torch.manual_seed(0)
    images = torch.randn(_BATCH_SIZE, _BUILD_OPTIONS.bands, side, side)
    images = images.to(memory_format=torch.channels_last)
    nets = {
        "pruning-only": Supernet(NAS_HRIS, METHODS["pruning-only"], _BUILD_OPTIONS),
        "rbpc": Supernet(NAS_HRIS, METHODS["rbpc"], _BUILD_OPTIONS),
    }
    for net in nets.values():
        net.to(memory_format=torch.channels_last)

    steps: dict[str, list[tuple[float, float]]] = {name: [] for name in nets}
    for _ in range(_WARMUP_STEPS + _TIMED_STEPS):
        for name, net in nets.items():
            steps[name].append(_measure_step(net, images))

    results = {}
    for name, samples in steps.items():
        seconds, megabytes = zip(*samples[_WARMUP_STEPS:], strict=True)
        results[name] = {
            "seconds": statistics.median(seconds),
            "megabytes": statistics.median(megabytes),
        }
    full, partial = results["pruning-only"], results["rbpc"]
    results["ratio"] = {cost: partial[cost] / full[cost] for cost in full}
    print(json.dumps(results, indent=2))


def _measure_step(net: Supernet, images: Tensor) -> tuple[float, float]:
    """Return a step's seconds, and the megabytes of activations saved for its backward pass."""
    bytes_by_address = {}

    def note_saved(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        bytes_by_address[storage.data_ptr()] = storage.nbytes()
        return tensor

    started = time.perf_counter()
    with torch.autograd.graph.saved_tensors_hooks(note_saved, lambda tensor: tensor):
        loss = net(images).square().mean()
    loss.backward()
    return time.perf_counter() - started, sum(bytes_by_address.values()) / 1e6


if __name__ == "__main__":
    main()
