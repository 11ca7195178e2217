"""Cut scenes into a folder of tiles, and divide those between training and validation.

One picture of many tiles with their labels, to check a dataset at a glance.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from rsnas.card import IGNORE_INDEX, LabelClass
from rsnas.datasets.label_raster import LabelRaster
from rsnas.datasets.labels import AlignedLabels
from rsnas.datasets.segmentation import SplitSize
from rsnas.datasets.splits import Place, place_of, split_ground
from rsnas.errors import RsnasError
from rsnas.imagery.geotiff import write_image_tile, write_label_tile
from rsnas.imagery.grid import Window
from rsnas.imagery.raster import RasterScene
from rsnas.imagery.render import draw_labels, save_image, true_color
from rsnas.imagery.scene import Scene
from rsnas.records import Progress
from rsnas.utils.paths import Source, stem

PARTS = ("images", "labels", "instances")


@dataclass
class Tile:
    scene: Source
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
    labels: AlignedLabels | None,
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
            indices[~patch.valid] = IGNORE_INDEX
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


_COLUMNS, _SIDE, _CAPTION, _GAP = 6, 256, 16, 4
_SHOWN = {"train": 18, "val": 6, None: 24}


def write_contact_sheet(
    path: Path, folder: Path, tiles: Sequence[Tile], classes: Sequence[LabelClass]
) -> None:
    shown = []
    for split in ("train", "val") if classes else (None,):
        own = [tile for tile in tiles if tile.split == split]
        picks = np.linspace(0, len(own) - 1, min(len(own), _SHOWN[split])).round().astype(int)
        shown += [own[index] for index in picks]
    rows = -(-len(shown) // _COLUMNS)
    width, height = _SIDE + _GAP, _SIDE + _CAPTION + _GAP
    sheet = Image.new("RGB", (min(len(shown), _COLUMNS) * width, rows * height), "white")
    for index, tile in enumerate(shown):
        left, top = index % _COLUMNS * width, index // _COLUMNS * height
        picture = _draw_tile(folder / (tile.split or ""), tile.name, classes)
        sheet.paste(picture.resize((_SIDE, _SIDE)), (left, top + _CAPTION))
        caption = f"{tile.split or ''} {tile.name[-36:]}"
        ImageDraw.Draw(sheet).text((left + 2, top + 2), caption, "black")
    save_image(sheet, path)


def _draw_tile(folder: Path, name: str, classes: Sequence[LabelClass]) -> Image.Image:
    def plane(part: str) -> np.ndarray | None:
        if not (folder / part / name).exists():
            return None
        with LabelRaster(folder / part / name) as raster:
            return raster.read(raster.grid, raster.grid)

    with RasterScene(folder / "images" / name) as scene:
        picture = true_color(scene.read(scene.grid.window), scene.bands, scene.values())
    if (labels := plane("labels")) is not None:
        picture = draw_labels(picture, labels, classes, plane("instances"))
    return Image.fromarray(picture)
