"""A run folder's stored files: the trained net, and a few real tiles to check an export on."""

from pathlib import Path

import numpy as np
import safetensors.numpy
import safetensors.torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from torch import nn

from rsnas.card import ModelCard
from rsnas.errors import RsnasError, first_line
from rsnas.files import atomic_file, require_file
from rsnas.imagery.scene import Patch
from rsnas.nets.fast import FastNet
from rsnas.nets.genotype import Genotype
from rsnas.training.store import NO_IMAGERY, Stored

CHECKPOINT_NAME = "checkpoint.safetensors"
CHECK_TILES_NAME = "check-tiles.safetensors"
CHECK_TILE_SIZE = 256
_FORMAT, _VERSION = "rsnas checkpoint", "1"
_CHECK_TILES = 8


def build_net(genotype: Genotype, card: ModelCard) -> FastNet:
    return FastNet(genotype, len(card.imagery.bands), len(card.outputs))


def save_checkpoint(path: Path, net: nn.Module, genotype: Genotype, card: ModelCard) -> None:
    weights = {name: tensor.cpu().contiguous() for name, tensor in net.state_dict().items()}
    metadata = {"card": card.to_json(), "genotype": genotype.to_json()}
    with atomic_file(path) as draft:
        header = {"format": _FORMAT, "version": _VERSION}
        draft.write_bytes(safetensors.torch.save(weights, header | metadata))


def load_checkpoint(run: Path) -> tuple[FastNet, Genotype, ModelCard]:
    """`run` is a run folder or its checkpoint."""
    require_file(run)
    path = run / CHECKPOINT_NAME if run.is_dir() else run
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        if metadata["format"] == _FORMAT and metadata["version"] != _VERSION:
            raise RsnasError(
                f"{path}: {_FORMAT} version {metadata['version']}, but this release reads version "
                f"{_VERSION}; upgrade rsnas"
            )
        genotype = Genotype.from_json(metadata["genotype"], path)
        card = ModelCard.from_json(metadata["card"], path)
        net = build_net(genotype, card)
        net.load_state_dict(safetensors.torch.load_file(path))
    except (OSError, SafetensorError, KeyError, RuntimeError) as error:
        raise RsnasError(
            f"{path}: not an {_FORMAT} ({first_line(error)}); give a folder that rsnas train wrote"
        ) from error
    return net.eval(), genotype, card


def save_check_tiles(path: Path, examples: list[Stored]) -> None:
    """Keep the tiles with the most imagery, mirrored out to one size."""
    size = CHECK_TILE_SIZE

    def square(array: NDArray[np.generic]) -> NDArray[np.generic]:
        array = array[:size, :size]
        padding = [(0, size - side) for side in array.shape[:2]] + [(0, 0)] * (array.ndim - 2)
        return np.pad(array, padding, mode="symmetric")

    fullest = sorted(examples, key=lambda example: -min(example.labelled, size**2))[:_CHECK_TILES]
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
