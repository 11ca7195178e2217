"""Cut scenes into a folder of tiles, and divide those between training and validation."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rsnas.card import IGNORED, LabelClass
from rsnas.datasets.labels import PlacedLabels
from rsnas.datasets.manifest import SplitSize
from rsnas.datasets.splits import Place, place_of, split_ground
from rsnas.errors import RsnasError
from rsnas.files import stem
from rsnas.imagery.grid import Window
from rsnas.imagery.scene import Scene
from rsnas.imagery.writers import write_image_tile, write_label_tile
from rsnas.progress import Progress

PARTS = ("images", "labels", "instances")


@dataclass
class Tile:
    scene: Path
    window: Window
    place: Place
    pixels: NDArray[np.int64]  # labelled, by class
    buildings: int | None
    split: str | None = None

    @property
    def name(self) -> str:
        return f"{stem(self.scene)}_{self.window.top:06}_{self.window.left:06}.tif"


def cut_tiles(
    scene: Scene,
    labels: PlacedLabels | None,
    classes: Sequence[LabelClass],
    size: int,
    folder: Path,
    progress: Progress,
) -> tuple[list[Tile], float]:
    """Write the tiles that hold labelled imagery. Also gives the share of imagery left out."""
    tiles, with_imagery = [], 0
    cut_windows = list(scene.grid.window.blocks(size))
    for done, cut in enumerate(cut_windows):
        progress(f"tiling {scene.path.name}", done / len(cut_windows))
        if labels and labels.area is not None and not labels.area.intersects(cut.box()):
            with_imagery += cut.width * cut.height  # unread, so taken to be all imagery
            continue
        window = cut._replace(width=size, height=size)
        grid, patch = scene.grid.cropped(window), scene.read_padded(window)
        with_imagery += int(patch.valid.sum())
        if not patch.valid.any():
            continue
        tile = Tile(
            scene.path, window, place_of(scene.grid, cut, scene.path), np.zeros(0, np.int64), None
        )
        if labels:
            indices, instances = labels.read(window)
            indices[~patch.valid] = IGNORED
            tile.pixels = np.bincount(indices.ravel(), minlength=256)[: len(classes)]
            if not tile.pixels.any():
                continue
            write_label_tile(folder / "labels" / tile.name, grid, indices, classes)
            if instances is not None:
                instances = np.where(indices == 1, instances, 0).astype(np.uint32)
                tile.buildings = int(np.count_nonzero(np.unique(instances)))
                write_label_tile(folder / "instances" / tile.name, grid, instances)
        write_image_tile(folder / "images" / tile.name, grid, patch, scene)
        tiles.append(tile)
    labelled = sum(int(tile.pixels.sum()) for tile in tiles)
    return tiles, 1 - labelled / with_imagery if labels and with_imagery else 0


def split_tiles(tiles: list[Tile], folder: Path, share: float, seed: int) -> None:
    """Move tiles into train/ and val/ by block, and drop those that would leak between the two."""
    amounts = np.array([[*tile.pixels, tile.buildings or 0] for tile in tiles])
    splits = split_ground([tile.place for tile in tiles], amounts, share, seed)
    if "train" not in splits:
        raise RsnasError(
            f"{tiles[0].scene}: its labelled ground is too small to both train and validate on; "
            "label more of it, or pass a smaller --size"
        )
    for tile, split in zip(tiles, splits, strict=True):
        tile.split = split
        for part in PARTS:
            path = folder / part / tile.name
            if tile.split and path.exists():
                (folder / tile.split / part).mkdir(parents=True, exist_ok=True)
                path.rename(folder / tile.split / part / tile.name)


def split_sizes(tiles: Sequence[Tile], classes: Sequence[LabelClass]) -> dict[str, SplitSize]:
    sizes = {}
    for split in ("train", "val"):
        own = [tile for tile in tiles if tile.split == split]
        counted = [tile.buildings for tile in own if tile.buildings is not None]
        pixels = {c.name: sum(int(tile.pixels[i]) for tile in own) for i, c in enumerate(classes)}
        buildings = sum(counted) if counted else None
        sizes[split] = SplitSize(tiles=len(own), pixels=pixels, buildings=buildings)
    return sizes
