"""The device to train on, its mixed precision, and the settings of the memory allocator."""

import ctypes
import logging
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rsnas.card import Device
from rsnas.errors import RsnasError, first_line
from rsnas.nets.base import Net
from rsnas.training import distributed

# The parameter numbers of glibc's mallopt(3).
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_RETAINING_SETTINGS = {_M_TRIM_THRESHOLD: 2**31 - 1, _M_MMAP_MAX: 0}
_DEFAULT_SETTINGS = {_M_TRIM_THRESHOLD: 2**17, _M_MMAP_MAX: 2**16}

_log = logging.getLogger(__name__)


def choose_device(name: Device) -> torch.device:
    """Return this process's device. Under torchrun, each process on a machine gets its own GPU."""
    if name == "cpu":
        return torch.device("cpu")
    try:
        return _claim_gpu()
    except RuntimeError as error:
        if name == "cuda":
            raise RsnasError(
                f"--device cuda: {first_line(error)}; check the driver and torch, or use cpu"
            ) from error
        _log.info("training on the CPU: %s", first_line(error))
        return torch.device("cpu")


def autocast_dtype(device: torch.device, net: Net) -> torch.dtype:
    """Return the narrowest float type that the hardware computes natively.

    Emulated bf16 is slower than fp32.
    """
    if device.type == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bf16 else torch.float16
    # On a CPU, nets of depthwise separable convolutions take up to twice as long in bf16.
    is_faster = torch.cpu._is_avx512_bf16_supported() and not net.is_mostly_separable
    return torch.bfloat16 if is_faster else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Return a context or decorator for mixed precision, which does nothing for float32."""
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Have glibc keep freed memory for the next step.

    By default it returns every large tensor to the kernel at once, and the page faults of getting
    it back took up to 40% of a step. torch has no setting for this, so it is set with `mallopt`.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for parameter, value in _RETAINING_SETTINGS.items():
        libc.mallopt(parameter, value)
    try:
        yield
    finally:
        for parameter, value in _DEFAULT_SETTINGS.items():
            libc.mallopt(parameter, value)
        libc.malloc_trim(0)


def _claim_gpu() -> torch.device:
    if not torch.cuda.is_available():
        raise RuntimeError("torch finds no usable GPU")
    device = torch.device("cuda", distributed.get_local_rank())
    count = torch.cuda.device_count()
    if device.index >= count:
        raise RsnasError(f"this machine has {count} GPUs; give --nproc-per-node {count}")
    torch.cuda.set_device(device)
    # A GPU counts as available even if this build of torch has no kernels for it.
    torch.ones(1, device=device).sum().item()
    torch.backends.cudnn.benchmark = True
    return device
