"""The optional parts of an installation, and the command that adds one."""

import os
import shlex
import subprocess
import sys
from importlib.util import find_spec
from typing import Literal

from rsnas.errors import RsnasError

Extra = Literal["train", "gpu", "cluster"]

_TRAINING_MODULES = ("torch", "timm", "torch_pruning", "safetensors")


def install_command(extra: Extra) -> str:
    """Return the shell command that adds an extra to the environment that is running."""
    quote = subprocess.list2cmdline if os.name == "nt" else shlex.join
    python = quote([sys.executable])
    # An environment that uv made has no pip. Every shell takes double quotes.
    pip = f"{python} -m pip install" if find_spec("pip") else f"uv pip install --python {python}"
    return f'{pip} "rsnas[{extra}]"'


def require_training(subject: str) -> None:
    """Refuse work that needs the `train` extra, unless that is installed.

    Args:
        subject: Starts the sentence "... needs the train extra", as a command's name does.
    """
    if not all(map(find_spec, _TRAINING_MODULES)):
        raise RsnasError(f"{subject} needs the train extra; run: {install_command('train')}")
