"""Our Muon against timm's, in training steps of the default net on one CPU thread.

Two copies of the net take turns on the same random batch, and the times are CPU time, so other
work on the machine hardly changes the ratios.
"""

import copy
import json
import time
from statistics import median

import timm.optim
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rsnas.nets.registry import RBPC, build_net
from rsnas.training.device import autocast, autocast_dtype, retain_freed_memory
from rsnas.training.losses import building_loss
from rsnas.training.optim import apply_schedule, make_optimizers
from rsnas.training.recipes import segmentation_recipe

_WARMUP_STEPS = 5
_TIMED_STEPS = 60
_CPU = torch.device("cpu")
_RECIPE = segmentation_recipe(RBPC, "quick")


def optimizers_for(net: nn.Module, dtype: torch.dtype, *, use_timm: bool) -> list[Optimizer]:
    """Return AdamW and a Muon, which trains the same weights whichever it is."""
    adamw, muon = make_optimizers(net, _RECIPE, dtype)
    for optimizer in (adamw, muon):
        apply_schedule(optimizer, _RECIPE, progress=0.1, reg_strength=0)
    if use_timm:
        groups = [group | {"use_muon": True} for group in muon.param_groups]
        muon = timm.optim.Muon(groups, momentum=0.9, nesterov=True, ns_coefficients="original")
    return [adamw, muon]


def time_step(
    net: nn.Module, optimizers: list[Optimizer], batch: tuple[Tensor, Tensor], *, dtype: torch.dtype
) -> tuple[float, float]:
    """Return the CPU seconds of a whole step, and of Muon's part in it."""
    images, targets = batch
    adamw, muon = optimizers
    started = time.process_time()
    with autocast(_CPU, dtype):
        logits = net(images)
    logits = logits.to(torch.float32, memory_format=torch.contiguous_format)
    building_loss(logits, targets).backward()
    adamw.step()
    muon_started = time.process_time()
    muon.step()
    ended = time.process_time()
    net.zero_grad()
    return ended - started, ended - muon_started


def main() -> None:
    """Print the median times in milliseconds."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    net = build_net(RBPC, bands=3, outputs=2).to(memory_format=torch.channels_last)
    dtype = autocast_dtype(_CPU, net)
    shape = (_RECIPE.batch_size, 3, _RECIPE.crop_size, _RECIPE.crop_size)
    batch = torch.randn(shape).to(memory_format=torch.channels_last), torch.rand(shape).round()
    nets = {"rsnas": net, "timm": copy.deepcopy(net)}
    optimizers = {name: optimizers_for(nets[name], dtype, use_timm=name == "timm") for name in nets}
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in nets}
    with retain_freed_memory():
        for _ in range(_WARMUP_STEPS + _TIMED_STEPS):
            for name in nets:
                times[name].append(time_step(nets[name], optimizers[name], batch, dtype=dtype))

    results: dict[str, object] = {"dtype": str(dtype)}
    for name, samples in times.items():
        steps, muon_parts = zip(*samples[_WARMUP_STEPS:], strict=True)
        results[name] = {
            "step_ms": round(1000 * median(steps), 1),
            "muon_ms": round(1000 * median(muon_parts), 1),
        }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
