"""Large 0.3 m scenes, with their truth, laid out from the test tiles of buildings/mixed."""

from functools import cache
from pathlib import Path

import numpy as np
import rasterio
from affine import Affine
from numpy.typing import NDArray
from PIL import Image

from benchmarks.common import data_folder
from rsnas.imagery.grid import Window

_TILE, _ROWS_AT_ONCE = 500, 512
_PLACE = {"crs": "EPSG:32633", "transform": Affine(0.3, 0, 480_000, 0, -0.3, 5_000_000)}


@cache
def _tiles() -> NDArray[np.uint8]:
    """Tiles by rows by columns by red, green, blue and building."""
    folder, tiles = data_folder() / "buildings/mixed/test", []
    for path in sorted((folder / "images").iterdir()):
        label = Image.open(next((folder / "labels").glob(f"{path.stem}.*"))).convert("L")
        tile = np.dstack([Image.open(path).convert("RGB"), np.array(label) > 127])
        if min(tile.shape[:2]) >= _TILE:
            tiles.append(tile[:_TILE, :_TILE])
    return np.stack(tiles)


def _pixels(window: Window, across: int) -> NDArray[np.uint8]:
    y, x = np.ogrid[window.top : window.bottom, window.left : window.right]
    number = (y // _TILE * across + x // _TILE) % len(_tiles())
    packed = _tiles().view(np.uint32)[number, y % _TILE, x % _TILE]
    return packed.view(np.uint8).transpose(2, 0, 1)


def mosaic(folder: Path, width: int, height: int) -> tuple[Path, Path]:
    """A tiled DEFLATE GeoTIFF and its mask of buildings. They are kept for the next run."""
    scene, truth = folder / f"{width}x{height}.tif", folder / f"{width}x{height}.truth.tif"
    if scene.exists():
        return scene, truth
    folder.mkdir(parents=True, exist_ok=True)
    profile = {"width": width, "height": height, "dtype": "uint8", "tiled": True, **_PLACE}
    profile |= {
        "compress": "deflate",
        "zlevel": 1,
        "bigtiff": "if_safer",
        "num_threads": "all_cpus",
    }
    draft = folder / "draft.tif"
    with (
        rasterio.open(draft, "w", count=3, **profile) as image,
        rasterio.open(truth, "w", count=1, **profile) as mask,
    ):
        for window in Window(0, 0, width, height).blocks(_ROWS_AT_ONCE):
            pixels = _pixels(window, -(-width // _TILE))
            image.write(pixels[:3], window=window.for_rasterio())
            mask.write(pixels[3:], window=window.for_rasterio())
    return draft.rename(scene), truth
