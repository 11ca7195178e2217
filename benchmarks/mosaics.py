"""Scenes of any size at 0.3 m, with ground truth, made from the test tiles of `buildings/mixed`."""

import math
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import rasterio
from affine import Affine
from numpy.typing import NDArray
from PIL import Image
from rasterio.enums import Resampling

from benchmarks.common import data_folder
from rsnas.imagery.grid import Window
from rsnas.imagery.raster import grid_of

_TILE_SIZE = 500
_PIXEL_SIZE = 0.3
_WRITE_WINDOW_SIZE = 512
_PROFILE = {
    "crs": "EPSG:32633",
    "transform": Affine(_PIXEL_SIZE, 0, 480_000, 0, -_PIXEL_SIZE, 5_000_000),
    "dtype": "uint8",
    "tiled": True,
    "compress": "deflate",
    "zlevel": 1,
    "bigtiff": "if_safer",
    "num_threads": "all_cpus",
}


class Mosaic(NamedTuple):
    """The GeoTIFFs of an RGB scene, and of its ground truth, which is 1 at buildings."""

    scene: Path
    truth: Path


def make_mosaic(folder: Path, width: int, height: int) -> Mosaic:
    """Write a scene and its ground truth into `folder`, unless they are there already."""
    mosaic = Mosaic(folder / f"{width}x{height}.tif", folder / f"{width}x{height}.truth.tif")
    if mosaic.scene.exists():
        return mosaic
    folder.mkdir(parents=True, exist_ok=True)
    profile = _PROFILE | {"width": width, "height": height}
    tiles_across = math.ceil(width / _TILE_SIZE)
    # The scene gets its name last, so that an interrupted one is not reused.
    staged = folder / "staged.tif"
    with (
        rasterio.open(staged, "w", count=3, **profile) as image,
        rasterio.open(mosaic.truth, "w", count=1, **profile) as mask,
    ):
        for window in Window(0, 0, width, height).blocks(_WRITE_WINDOW_SIZE):
            pixels = _read(window, tiles_across)
            image.write(pixels[:3], window=window.for_rasterio())
            mask.write(pixels[3:], window=window.for_rasterio())
    staged.rename(mosaic.scene)
    return mosaic


def make_chips(folder: Path, count: int) -> Path:
    """Write the tiles as so many GeoTIFFs into a subfolder, unless it is there, and return it."""
    chips = folder / f"chips{count}"
    if chips.exists():
        return chips
    staged = folder / "staged"
    staged.mkdir(parents=True, exist_ok=True)
    tiles = _load_tiles()
    profile = _PROFILE | {"width": _TILE_SIZE, "height": _TILE_SIZE, "count": 3}
    for index in range(count):
        with rasterio.open(staged / f"{index:04}.tif", "w", **profile) as image:
            image.write(tiles[index % len(tiles)].transpose(2, 0, 1)[:3])
    return staged.rename(chips)


def make_town(folder: Path, side: int) -> Path:
    """Write a dense town, unless it is there: the west part of Banepa, mirrored to any size."""
    town = folder / f"town{side}.tif"
    if town.exists():
        return town
    with rasterio.open(data_folder() / "buildings/banepa/train.tif") as source:
        pixel_size = grid_of(source).pixel_size
        assert pixel_size
        shape = tuple(round(length * pixel_size[0] / _PIXEL_SIZE) for length in source.shape)
        pixels = source.read([1, 2, 3], out_shape=shape, resampling=Resampling.average)
    margins = [(0, 0), *((0, max(side - length, 0)) for length in shape)]
    staged = folder / "staged.tif"
    with rasterio.open(staged, "w", count=3, width=side, height=side, **_PROFILE) as image:
        image.write(np.pad(pixels, margins, "symmetric")[:, :side, :side])
    return staged.rename(town)


def make_sparse_vrt(sheet: Path, side: int) -> Path:
    """Write a square VRT that holds nothing but a sheet, far from its corners."""
    path = sheet.with_name(f"{sheet.stem}_in_{side}.vrt")
    with rasterio.open(sheet) as source:
        size = f'xSize="{source.width}" ySize="{source.height}"'
        transform = ",".join(map(str, source.transform.to_gdal()))
    bands = "".join(
        f'<VRTRasterBand dataType="Byte" band="{band}"><SimpleSource>'
        f'<SourceFilename relativeToVRT="1">{sheet.name}</SourceFilename>'
        f'<SourceBand>{band}</SourceBand><SrcRect xOff="0" yOff="0" {size}/>'
        f'<DstRect xOff="{side // 2}" yOff="{side // 3}" {size}/></SimpleSource></VRTRasterBand>'
        for band in (1, 2, 3)
    )
    path.write_text(
        f'<VRTDataset rasterXSize="{side}" rasterYSize="{side}"><SRS>{_PROFILE["crs"]}</SRS>'
        f"<GeoTransform>{transform}</GeoTransform>{bands}</VRTDataset>"
    )
    return path


def _read(window: Window, tiles_across: int) -> NDArray[np.uint8]:
    """Return a window of the tiles laid out row by row, and repeated as needed, (4, H, W)."""
    tiles = _load_tiles()
    y, x = np.ogrid[window.top : window.bottom, window.left : window.right]
    tile_index = (y // _TILE_SIZE * tiles_across + x // _TILE_SIZE) % len(tiles)
    # Gathering a pixel's four bytes as one integer is faster.
    packed = tiles.view(np.uint32)[tile_index, y % _TILE_SIZE, x % _TILE_SIZE]
    pixels: NDArray[np.uint8] = packed.view(np.uint8).transpose(2, 0, 1)
    return pixels


@cache
def _load_tiles() -> NDArray[np.uint8]:
    """Return the tiles, (tiles, H, W, 4). The channels are red, green, blue and building."""
    folder = data_folder() / "buildings/mixed/test"
    tiles = []
    for path in sorted((folder / "images").iterdir()):
        image = np.array(Image.open(path).convert("RGB"))
        label_path = next((folder / "labels").glob(f"{path.stem}.*"))
        is_building = np.array(Image.open(label_path).convert("L")) > 127
        if min(is_building.shape) >= _TILE_SIZE:
            tiles.append(np.dstack([image, is_building])[:_TILE_SIZE, :_TILE_SIZE])
    return np.stack(tiles)
