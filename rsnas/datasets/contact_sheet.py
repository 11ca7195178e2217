"""One picture of many tiles with their labels, to check a dataset at a glance."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from rsnas.card import LabelClass
from rsnas.datasets.tiling import Tile
from rsnas.imagery.label_raster import LabelRaster
from rsnas.imagery.pictures import draw_labels, save_picture, true_colour
from rsnas.imagery.raster import RasterScene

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
    save_picture(sheet, path)


def _draw_tile(folder: Path, name: str, classes: Sequence[LabelClass]) -> Image.Image:
    def plane(part: str) -> np.ndarray | None:
        if not (folder / part / name).exists():
            return None
        with LabelRaster(folder / part / name) as raster:
            return raster.read(raster.grid, raster.grid)

    with RasterScene(folder / "images" / name) as scene:
        picture = true_colour(scene.read(scene.grid.window), scene.bands, scene.values())
    if (labels := plane("labels")) is not None:
        picture = draw_labels(picture, labels, classes, plane("instances"))
    return Image.fromarray(picture)
