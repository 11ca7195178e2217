"""Cut scenes into a folder of tiles, and divide those between training and validation."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from pyproj import Transformer

from rsnas.card import IGNORED, LabelClass
from rsnas.datasets.labels import PlacedLabels
from rsnas.datasets.manifest import SplitSize
from rsnas.datasets.splits import choose_block_tiles, choose_validation, shares_ground
from rsnas.errors import RsnasError
from rsnas.files import stem
from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.scene import Scene
from rsnas.imagery.writers import write_image_tile, write_label_tile
from rsnas.progress import Progress

PARTS = ("images", "labels", "instances")


@dataclass
class Tile:
    scene: Path
    window: Window
    outline: shapely.Polygon | None  # in degrees; None without georeferencing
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
        window = cut._replace(width=size, height=size)
        grid, patch = scene.grid.cropped(window), scene.read_padded(window)
        with_imagery += int(patch.valid.sum())
        if not patch.valid.any():
            continue
        tile = Tile(scene.path, window, None, np.zeros(0, np.int64), None)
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
        write_image_tile(folder / "images" / tile.name, grid, patch, scene.bands, scene.values())
        tiles.append(tile)
    _outline(tiles, scene.grid)
    labelled = sum(int(tile.pixels.sum()) for tile in tiles)
    return tiles, 1 - labelled / with_imagery if labels and with_imagery else 0


def split_tiles(tiles: list[Tile], folder: Path, share: float, seed: int) -> None:
    """Move tiles into train/ and val/ by block, and drop those that would leak between the two."""
    if len(tiles) < 2:
        raise RsnasError(
            f"{tiles[0].scene}: its labelled ground fills one tile, too little to both train and "
            "validate; label more of it, or pass a smaller --size"
        )
    side = choose_block_tiles(len(tiles)) * tiles[0].window.width
    blocks = [(tile.scene, tile.window.top // side, tile.window.left // side) for tile in tiles]
    amounts = np.array([[*tile.pixels, tile.buildings or 0] for tile in tiles])
    held_out = choose_validation(blocks, amounts, share, seed)
    leaking = shares_ground(np.array([tile.outline for tile in tiles]), held_out)
    for tile, is_held_out, is_leaking in zip(tiles, held_out, leaking, strict=True):
        tile.split = None if is_leaking else "val" if is_held_out else "train"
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


def _outline(tiles: list[Tile], grid: Grid) -> None:
    if not tiles or grid.crs is None or not (grid.crs.is_projected or grid.crs.is_geographic):
        return
    boxes: Any = grid.to_map([tile.window.clipped(grid.window).box() for tile in tiles])
    to_degrees = Transformer.from_crs(grid.crs, "EPSG:4326", always_xy=True).transform
    outlines = shapely.convex_hull(shapely.transform(boxes, to_degrees, interleaved=False))
    for tile, outline in zip(tiles, outlines, strict=True):
        tile.outline = outline
