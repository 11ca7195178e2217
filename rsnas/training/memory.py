"""Keep freed memory for the next step, in place of asking the kernel for it again."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# The numbers of glibc's settings, each with its value for training and its default.
_TRIM_THRESHOLD, _MMAP_MAX = -1, -4
_SETTINGS = {_TRIM_THRESHOLD: (2**31 - 1, 2**17), _MMAP_MAX: (0, 2**16)}


@contextmanager
def memory_kept() -> Iterator[None]:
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
