"""A run folder's stored files: the trained net, and a few real tiles to check an export on."""

import random
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from rsnas.card import ModelCard
from rsnas.errors import RsnasError, UsageError, first_line
from rsnas.imagery.scene import Patch
from rsnas.nets.base import Net
from rsnas.nets.factory import build_for
from rsnas.nets.genotype import Genotype
from rsnas.nets.spec import Architecture, ArchSpec
from rsnas.training.data import NO_IMAGERY, CachedExample
from rsnas.utils.atomic import atomic_file
from rsnas.utils.paths import require_file

CHECKPOINT_NAME = "checkpoint.safetensors"
CHECK_TILES_NAME = "check-tiles.safetensors"
_FORMAT, _VERSIONS = "rsnas checkpoint", ("1", "2")  # 2 added blueprints
_CHECK_TILES, _CHECK_TILE_SIZE = 8, 256


class Checkpoint(NamedTuple):
    net: Net
    architecture: Architecture
    card: ModelCard


def metadata_key(architecture: Architecture) -> str:
    return "genotype" if isinstance(architecture, Genotype) else "blueprint"


def save_checkpoint(path: Path, trained: Checkpoint) -> None:
    net, architecture, card = trained
    weights = {name: tensor.cpu().contiguous() for name, tensor in net.state_dict().items()}
    metadata = {"card": card.to_json(), metadata_key(architecture): architecture.to_json()}
    with atomic_file(path) as draft:
        header = {"format": _FORMAT, "version": _VERSIONS[-1]}
        draft.write_bytes(safetensors.torch.save(weights, header | metadata))


def checkpoint_of(run: Path) -> Path:
    """`run` is a run folder or its checkpoint."""
    require_file(run)
    return run / CHECKPOINT_NAME if run.is_dir() else run


def load_checkpoint(run: Path) -> Checkpoint:
    path = checkpoint_of(run)
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        if metadata["format"] == _FORMAT and metadata["version"] not in _VERSIONS:
            raise RsnasError(
                f"{path}: {_FORMAT} version {metadata['version']}, but this release reads up to "
                f"{_VERSIONS[-1]}; upgrade rsnas"
            )
        architecture = (
            ArchSpec.from_json(metadata["blueprint"], path)
            if "blueprint" in metadata
            else Genotype.from_json(metadata["genotype"], path)
        )
        card = ModelCard.from_json(metadata["card"], path)
        weights = safetensors.torch.load_file(path)
        with torch.device("meta"):  # so that a small file cannot ask for a huge net
            build_for(architecture, card).load_state_dict(weights, assign=True)
        net = build_for(architecture, card)
        net.load_state_dict(weights)
    except (OSError, SafetensorError, KeyError, RuntimeError, UsageError) as error:
        raise RsnasError(
            f"{path}: not an {_FORMAT} ({first_line(error)}); give a folder that rsnas train wrote"
        ) from error
    return Checkpoint(net.eval(), architecture, card)


def save_check_tiles(path: Path, examples: list[CachedExample], card: ModelCard) -> None:
    """Keep the tiles with the most imagery, mirrored out to one size."""
    size = card.input_size or _CHECK_TILE_SIZE

    def square(array: NDArray[np.generic]) -> NDArray[np.generic]:
        array = array[:size, :size]
        padding = [(0, size - side) for side in array.shape[:2]] + [(0, 0)] * (array.ndim - 2)
        return np.pad(array, padding, mode="symmetric")

    # From all over the split, which lists one class or scene after another.
    spread = random.Random(0).sample(examples, len(examples))
    fullest = sorted(spread, key=lambda example: -min(example.labelled, size**2))[:_CHECK_TILES]
    pixels = np.stack([square(example.pixels).transpose(2, 0, 1) for example in fullest])
    targets = np.stack([square(example.target) for example in fullest])
    with atomic_file(path) as draft:
        arrays = {"pixels": np.ascontiguousarray(pixels), "targets": targets}
        draft.write_bytes(safetensors.numpy.save(arrays))


def load_check_tiles(run: Path) -> list[tuple[Patch, NDArray[np.uint16]]]:
    path = (run if run.is_dir() else run.parent) / CHECK_TILES_NAME
    try:
        arrays = safetensors.numpy.load_file(path)
        pairs = zip(arrays["pixels"], arrays["targets"], strict=True)
        return [(Patch(pixels, target != NO_IMAGERY), target) for pixels, target in pairs]
    except (OSError, SafetensorError, KeyError) as error:
        raise RsnasError(
            f"{path}: cannot be read ({first_line(error)}); copy the whole run folder"
        ) from error
