"""The processes that torchrun starts. Without it there is one, and it leads."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from rsnas.errors import RsnasError

Item = TypeVar("Item")
Value = TypeVar("Value")


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    if not distributed.is_torchelastic_launched():
        yield
        return
    distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        distributed.destroy_process_group()


def get_world_size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def get_rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def own_on_this_machine() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def is_rank0() -> bool:
    """Only the leader writes files and records."""
    return get_rank() == 0


def broadcast_from_rank0(decide: Callable[[], Value]) -> Value:
    """Whatever rests on a clock or a file is decided once, so that the ranks cannot part ways."""
    if get_world_size() == 1:
        return decide()
    try:
        decided: list[Any] = [decide() if is_rank0() else None]
    except RsnasError as error:
        decided = [error]
    distributed.broadcast_object_list(decided, device=torch.device("cpu"))
    if isinstance(decided[0], RsnasError):
        if is_rank0():
            raise decided[0]
        raise SystemExit  # the leader reports it, and its exit code fails the job
    return decided[0]


def map_in_turns(work: Callable[[Item], Value], items: Sequence[Item]) -> Iterator[Value]:
    """Each rank works on its share of the items, and gets every result."""
    for start in range(0, len(items), get_world_size()):
        turn = items[start : start + get_world_size()]
        result = work(turn[get_rank()]) if get_rank() < len(turn) else None
        for rank in range(len(turn)):
            shared: list[Any] = [result]
            if get_world_size() > 1:
                distributed.broadcast_object_list(shared, rank, device=torch.device("cpu"))
            yield shared[0]


def in_parallel(net: nn.Module) -> nn.Module:
    """The net, with gradients averaged over the ranks."""
    # A supernet runs few of its operations at a time, and a genotype may leave a cell unread.
    return (
        net if get_world_size() == 1 else DistributedDataParallel(net, find_unused_parameters=True)
    )
