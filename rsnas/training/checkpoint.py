"""A run's checkpoint, and the check tiles on which its export is compared with torch.

Both are safetensors files, so loading them runs no code.
"""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from rsnas.card import ModelCard, check_version
from rsnas.errors import RsnasError, UsageError, first_line
from rsnas.inference.model import resolve_model
from rsnas.nets.base import Net
from rsnas.nets.genotype import Genotype
from rsnas.nets.registry import BEST_GENOTYPE_NAME, build_for, find_architecture, is_named
from rsnas.nets.spec import Architecture, ArchSpec
from rsnas.training.data.cache import UNLABELLED, CachedExample
from rsnas.utils.atomic import atomic_file
from rsnas.utils.paths import require_file

CHECKPOINT_NAME = "checkpoint.safetensors"
CHECK_TILES_NAME = "check-tiles.safetensors"
# In a search folder, this holds each candidate as N.json, with its weights in N.safetensors.
CANDIDATES_FOLDER = "candidates"

_FORMAT = "rsnas checkpoint"
_VERSION = 2  # version 1 holds only genotypes
_GENOTYPE_KEY = "genotype"
_ARCH_SPEC_KEY = "blueprint"
# Enough to measure what a lower precision costs.
_CHECK_PIXELS = 2**22
_MAX_CHECK_TILES = 512
_CHECK_TILE_SIZE = 256


class Checkpoint(NamedTuple):
    """A trained net, with the architecture that rebuilds it and the card that describes it."""

    net: Net
    architecture: Architecture
    card: ModelCard


def metadata_key(architecture: Architecture) -> str:
    """Return the key under which a checkpoint stores this kind of architecture."""
    return _GENOTYPE_KEY if isinstance(architecture, Genotype) else _ARCH_SPEC_KEY


def read_architecture(metadata: Mapping[str, str], path: Path, prefix: str = "") -> Architecture:
    """Return the architecture under `prefix` plus its `metadata_key`, or raise a `KeyError`."""
    if prefix + _ARCH_SPEC_KEY in metadata:
        return ArchSpec.from_json(metadata[prefix + _ARCH_SPEC_KEY], path)
    return Genotype.from_json(metadata[prefix + _GENOTYPE_KEY], path)


def checkpoint_path(run: Path) -> Path:
    """Return the checkpoint of a run or search folder, or of a searched net's JSON file.

    A bundled model's name gives its file, and any other file is returned as it is.
    """
    run = resolve_model(run)
    require_file(run)
    if run.suffix.lower() != ".json" or run.is_dir():
        return run / CHECKPOINT_NAME if run.is_dir() else run
    if weights := inherited_weights(run):
        return weights
    raise RsnasError(f"{run}: has no weights; train it with rsnas train --arch, and give that run")


def inherited_weights(name: str | Path) -> Path | None:
    """Return the checkpoint that a search wrote for an architecture's file or a search folder.

    It is None for a name, for a search that kept no weights, and for a file that has been edited.
    """
    if is_named(name):
        return None
    architecture = find_architecture(name)
    file = Path(name, BEST_GENOTYPE_NAME) if Path(name).is_dir() else Path(name)
    is_best = file.name == BEST_GENOTYPE_NAME
    weights = file.with_name(CHECKPOINT_NAME) if is_best else file.with_suffix(".safetensors")
    if not weights.exists():
        return None
    with _as_checkpoint(weights):
        stored, _ = _read_metadata(weights)
    return weights if stored == architecture else None


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Write the weights atomically, with the card and the architecture as metadata."""
    net, architecture, card = checkpoint
    weights = {name: tensor.cpu().contiguous() for name, tensor in net.state_dict().items()}
    metadata = {
        "format": _FORMAT,
        "version": str(_VERSION),
        "card": card.to_json(),
        metadata_key(architecture): architecture.to_json(),
    }
    with atomic_file(path) as staged:
        staged.write_bytes(safetensors.torch.save(weights, metadata))


def load_checkpoint(run: Path) -> Checkpoint:
    """Load a run folder or its checkpoint. The net is on the CPU, in evaluation mode."""
    path = checkpoint_path(run)
    with _as_checkpoint(path):
        architecture, card = _read_metadata(path)
        weights = safetensors.torch.load_file(path)
        # Shapes are compared before any memory is taken, so that a small file cannot ask for a
        # huge net.
        with torch.device("meta"):
            build_for(architecture, card).load_state_dict(weights, assign=True)
        net = build_for(architecture, card)
        net.load_state_dict(weights)
    return Checkpoint(net.eval(), architecture, card)


def pick_check_tiles(examples: Sequence[CachedExample], card: ModelCard) -> list[CachedExample]:
    """Return the examples with the most labelled pixels, cut or mirrored to one square size."""
    size = card.input_size or _CHECK_TILE_SIZE
    # Ties are broken at random, because a split lists one class or scene after another.
    shuffled = random.Random(0).sample(examples, len(examples))
    fullest = sorted(shuffled, key=lambda example: -min(example.labelled_pixels, size**2))
    return [
        tile._replace(pixels=_to_square(tile.pixels, size), target=_to_square(tile.target, size))
        for tile in fullest[: min(_CHECK_PIXELS // size**2, _MAX_CHECK_TILES)]
    ]


def save_check_tiles(path: Path, examples: Sequence[CachedExample], card: ModelCard) -> None:
    """Write the tiles that `pick_check_tiles` makes of the examples.

    The file holds `pixels`, of shape (tiles, bands, size, size), and `targets`, of shape
    (tiles, size, size).
    """
    tiles = pick_check_tiles(examples, card)
    pixels = np.stack([tile.pixels.transpose(2, 0, 1) for tile in tiles])
    targets = np.stack([tile.target for tile in tiles])
    arrays = {"pixels": np.ascontiguousarray(pixels), "targets": targets}
    with atomic_file(path) as staged:
        staged.write_bytes(safetensors.numpy.save(arrays))


def load_check_tiles(run: Path, card: ModelCard) -> list[CachedExample]:
    """Load the check tiles of a run folder, or those beside a checkpoint with this card."""
    folder = run if run.is_dir() else run.parent
    if folder.resolve().name == CANDIDATES_FOLDER and not run.is_dir():
        folder = folder.resolve().parent
    path = folder / CHECK_TILES_NAME
    try:
        arrays = safetensors.numpy.load_file(path)
        pairs = list(zip(arrays["pixels"], arrays["targets"], strict=True))
    except (OSError, SafetensorError, KeyError) as error:
        raise RsnasError(
            f"{path}: cannot be read ({first_line(error)}); copy the whole run folder"
        ) from error
    if arrays["pixels"].shape[1] != len(card.mean):
        raise RsnasError(f"{run}: its check tiles are of another run; copy the whole run folder")
    is_classifier = card.task == "classification"
    return [
        CachedExample(
            pixels=pixels.transpose(1, 2, 0),
            target=target,
            labelled_pixels=int(np.count_nonzero(target < UNLABELLED)),
            # The file holds an image's class at each valid pixel, and a larger value elsewhere.
            label=int(target.min()) if is_classifier else None,
        )
        for pixels, target in pairs
    ]


@contextmanager
def _as_checkpoint(path: Path) -> Iterator[None]:
    """Turn the errors of reading a checkpoint into one line."""
    try:
        yield
    except (OSError, SafetensorError, KeyError, RuntimeError, UsageError) as error:
        raise RsnasError(
            f"{path}: not an {_FORMAT} ({first_line(error)}); give a folder that rsnas train wrote"
        ) from error


def _read_metadata(path: Path) -> tuple[Architecture, ModelCard]:
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
    if metadata["format"] == _FORMAT:
        version = metadata["version"]
        check_version(path, _FORMAT, int(version) if version.isdecimal() else version, _VERSION)
    return read_architecture(metadata, path), ModelCard.from_json(metadata["card"], path)


def _to_square(array: NDArray[Any], size: int) -> NDArray[Any]:
    """Cut or mirror the first two axes to `size`."""
    array = array[:size, :size]
    padding = [(0, size - side) for side in array.shape[:2]] + [(0, 0)] * (array.ndim - 2)
    return np.pad(array, padding, mode="symmetric")
