"""Data-parallel training in the processes that torchrun starts.

Without torchrun there is one process, which is rank 0, and every function here still works.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from rsnas.errors import RsnasError

Item = TypeVar("Item")
Value = TypeVar("Value")


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Join torchrun's process group, if torchrun started this process."""
    if not dist.is_torchelastic_launched():
        yield
        return
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def get_world_size() -> int:
    """Return the number of processes."""
    return dist.get_world_size() if dist.is_initialized() else 1


def get_rank() -> int:
    """Return this process's index among all of them."""
    return dist.get_rank() if dist.is_initialized() else 0


def get_local_rank() -> int:
    """Return this process's index among those on its machine."""
    return int(os.environ.get("LOCAL_RANK", 0))


def is_rank0() -> bool:
    """Return whether this is the one process that writes files and records."""
    return get_rank() == 0


def broadcast_from_rank0(compute: Callable[[], Value]) -> Value:
    """Call `compute` on rank 0 only, and return its result on every rank.

    Whatever depends on a clock or a file must go through this, or the ranks would diverge. If it
    raises an `RsnasError`, rank 0 raises that, and the other ranks exit quietly.
    """
    if get_world_size() == 1:
        return compute()
    outcome: Any = None
    if is_rank0():
        try:
            outcome = compute()
        except RsnasError as error:
            outcome = error
    outcome = _broadcast(outcome, source_rank=0)
    if not isinstance(outcome, RsnasError):
        return outcome
    if is_rank0():
        raise outcome
    # Rank 0 reports the error, and its exit code fails the job.
    raise SystemExit


def map_across_ranks(work: Callable[[Item], Value], items: Sequence[Item]) -> Iterator[Value]:
    """Divide the items round-robin among the ranks, and yield every result on every rank."""
    world_size = get_world_size()
    own_rank = get_rank()
    for start in range(0, len(items), world_size):
        chunk = items[start : start + world_size]
        result = work(chunk[own_rank]) if own_rank < len(chunk) else None
        for rank in range(len(chunk)):
            yield _broadcast(result, source_rank=rank)


def data_parallel(net: nn.Module) -> nn.Module:
    """Wrap a net so that its gradients are averaged over the ranks."""
    if get_world_size() == 1:
        return net
    # A supernet runs few of its operations at a time, and a genotype may leave a cell unread.
    return DistributedDataParallel(net, find_unused_parameters=True)


def _broadcast(value: Any, source_rank: int) -> Any:
    if get_world_size() == 1:
        return value
    values = [value]
    dist.broadcast_object_list(values, source_rank, device=torch.device("cpu"))
    return values[0]
