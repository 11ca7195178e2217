"""Where to train, and in what precision.

Keep freed memory for the next step, in place of asking the kernel for it again.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rsnas.errors import RsnasError
from rsnas.nets.base import Net
from rsnas.training import distributed


def choose_device(name: str) -> torch.device:
    """`name` is auto, cpu or cuda."""
    if name != "cpu" and torch.cuda.is_available():
        torch.backends.cudnn.benchmark = True
        device = torch.device("cuda", distributed.own_on_this_machine())
        if device.index >= (count := torch.cuda.device_count()):
            raise RsnasError(f"this machine has {count} GPUs; give --nproc-per-node {count}")
        torch.cuda.set_device(device)
        return device
    if name == "cuda":
        raise RsnasError("--device cuda: torch finds no usable GPU; check the driver, or use cpu")
    return torch.device("cpu")


def fast_precision(device: torch.device, net: Net) -> torch.dtype:
    """The narrowest type that the hardware computes natively; emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bf16 else torch.float16
    # On a CPU, mobile nets take up to twice as long in bf16.
    is_faster = torch.cpu._is_avx512_bf16_supported() and not net.is_mostly_separable
    return torch.bfloat16 if is_faster else torch.float32


# The numbers of glibc's settings, each with its value for training and its default.
_TRIM_THRESHOLD, _MMAP_MAX = -1, -4
_SETTINGS = {_TRIM_THRESHOLD: (2**31 - 1, 2**17), _MMAP_MAX: (0, 2**16)}


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """glibc returns every large tensor at once, and page faults then take a third of a step."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for setting, (value, _) in _SETTINGS.items():
        libc.mallopt(setting, value)
    try:
        yield
    finally:
        for setting, (_, default) in _SETTINGS.items():
            libc.mallopt(setting, default)
        libc.malloc_trim(0)
