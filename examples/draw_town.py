"""Draw a small synthetic town: train.tif, test.tif and footprints.geojson.

Usage: python draw_town.py FOLDER
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import cv2
import geopandas
import numpy as np
import rasterio
import shapely
from affine import Affine
from numpy.typing import NDArray
from shapely import affinity

PIXEL, BLOCK = 0.25, 192
BLOCKS_ACROSS, BLOCKS_DOWN, TRAIN_BLOCKS_ACROSS = 10, 5, 6
CRS, TRANSFORM = "EPSG:32633", Affine(PIXEL, 0, 500_000, 0, -PIXEL, 5_000_000)
ROOFS = [(170, 84, 62), (128, 130, 138), (196, 190, 180), (84, 104, 140), (112, 86, 70)]
GRASS, EARTH, ROAD, TREE = (88, 116, 66), (150, 136, 104), (112, 112, 112), (44, 80, 44)

random = np.random.default_rng(0)


def block_of_houses(left: int, top: int) -> Iterator[shapely.Polygon]:
    """Yield two rows of terraced and detached houses, in pixels, all rotated by one angle."""
    angle, center = random.uniform(-25, 25), (left + BLOCK / 2, top + BLOCK / 2)
    for y in (top + 36, top + 104):
        x, depth = left + 30, random.uniform(32, 52)
        while (right := x + random.uniform(24, 50)) < left + BLOCK - 28:
            house = shapely.box(x, y, right, y + depth)
            if right - x > 40:
                house = house.difference(shapely.box(x + 22, y + depth / 2, right, y + depth))
            if random.random() < 0.85:
                yield affinity.rotate(house, angle, origin=center)
            x = right + random.choice([0, 0, 9])


def smooth_noise(shape: tuple[int, int], scale: int) -> NDArray[np.float32]:
    """Return noise of shape (height, width, 1) that varies over about `scale` pixels."""
    coarse = random.normal(size=(shape[0] // scale, shape[1] // scale)).astype(np.float32)
    return cv2.resize(coarse, shape[::-1], interpolation=cv2.INTER_CUBIC)[..., None]


def paint(houses: list[shapely.Polygon], shape: tuple[int, int]) -> NDArray[np.uint8]:
    """Return an RGB image (height, width, 3) of the houses among grass, roads and trees."""
    bare = (smooth_noise(shape, 48) * 0.6 + 0.4).clip(0, 1)
    image = (bare * EARTH + (1 - bare) * GRASS).astype(np.uint8)
    image[np.arange(shape[0]) % BLOCK < 14] = image[:, np.arange(shape[1]) % BLOCK < 14] = ROAD
    for x, y in random.integers(0, shape[::-1], (len(houses), 2)).tolist():
        cv2.circle(image, (x, y), int(random.integers(5, 13)), TREE, cv2.FILLED, cv2.LINE_AA)
    rings = [np.rint((shapely.get_coordinates(h) - 0.5) * 16).astype(np.int32) for h in houses]
    for ring in rings:
        cv2.fillPoly(image, [ring + 64], (40, 44, 48), cv2.LINE_AA, shift=4)  # the shadow
    for ring in rings:
        roof = random.choice(ROOFS) * random.uniform(0.85, 1.15)
        cv2.fillPoly(image, [ring], roof.tolist(), cv2.LINE_AA, shift=4)
        eaves = (roof * 0.75).tolist()
        cv2.polylines(image, [ring], isClosed=True, color=eaves, lineType=cv2.LINE_AA, shift=4)
    grain = 7 * smooth_noise(shape, 6) + random.normal(0, 5, image.shape)
    return (image + grain).clip(0, 255).astype(np.uint8)


def write_part(path: Path, image: NDArray[np.uint8], left: int) -> None:
    """Write the part of the town that starts at column `left` as a GeoTIFF."""
    height, width, _ = image.shape
    place = {"crs": CRS, "transform": TRANSFORM @ Affine.translation(left, 0)}
    with rasterio.open(path, "w", "GTiff", width, height, 3, dtype="uint8", **place) as raster:
        raster.write(image.transpose(2, 0, 1))


def main(folder: Path) -> None:
    """Write the west part for training, the east part for testing, and the footprints of both."""
    folder.mkdir(parents=True, exist_ok=True)
    houses = [
        house
        for row, column in np.ndindex(BLOCKS_DOWN, BLOCKS_ACROSS)
        for house in block_of_houses(column * BLOCK, row * BLOCK)
    ]
    image = paint(houses, (BLOCKS_DOWN * BLOCK, BLOCKS_ACROSS * BLOCK))
    border = TRAIN_BLOCKS_ACROSS * BLOCK
    write_part(folder / "train.tif", image[:, :border], 0)
    write_part(folder / "test.tif", image[:, border:], border)
    footprints = geopandas.GeoSeries(houses, crs=CRS).affine_transform(TRANSFORM.to_shapely())
    footprints.to_crs("EPSG:4326").to_file(folder / "footprints.geojson")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
