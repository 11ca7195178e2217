"""Time `rsnas polygonize` on each type of mask at two sizes, against GDAL's plain polygonization.

The masks repeat the footprints of Banepa at 0.3 m, most of which touch a neighbour. GDAL neither
squares nor writes its polygons here. Times are those of the CPU, and include the start-up.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import cv2
import geopandas
import numpy as np
import rasterio
import rasterio.features
from affine import Affine
from numpy.typing import NDArray

from benchmarks.common import RSNAS, argument_parser, data_folder, time_command

_PIXEL_SIZE = 0.3
_CRS = "EPSG:32645"
_GDAL = """
import sys, rasterio, rasterio.features, shapely.geometry
pixels = rasterio.open(sys.argv[1]).read(1)
pixels = (pixels >= 0.5).view("uint8") if pixels.dtype.kind == "f" else pixels
shapes = rasterio.features.shapes(pixels, pixels > 0)
polygons = [shapely.geometry.shape(shape) for shape, _ in shapes]
"""


def main() -> None:
    """Print a line for each type of mask and each size."""
    parser = argument_parser(__doc__)
    parser.add_argument("--sides", type=int, nargs="+", default=[5000, 10_000], help="in pixels")
    sides = parser.parse_args().sides
    town, transform = _rasterize_town()
    for mask_type in ("binary", "probability", "instances"):
        for side in sides:
            with tempfile.TemporaryDirectory() as folder:
                mask = Path(folder, "mask.tif")
                _write_mask(mask, town, transform, mask_type=mask_type, side=side)
                ours = time_command(*RSNAS, "polygonize", mask, "-o", folder)
                gdal = time_command(sys.executable, "-c", _GDAL, mask)
            figures = {
                "mask_type": ours.record["mask_type"],
                "side": side,
                "polygons": ours.record["polygons"],
                "time_against_gdal": round(ours.cpu_seconds / gdal.cpu_seconds, 2),
                "cpu_seconds": round(ours.cpu_seconds, 1),
                "peak_mb": round(ours.peak_mb),
                "gdal_peak_mb": round(gdal.peak_mb),
            }
            print(json.dumps(figures), flush=True)


def _rasterize_town() -> tuple[NDArray[np.int32], Affine]:
    footprints = geopandas.read_file(data_folder() / "buildings/banepa/footprints.geojson")
    polygons = footprints.to_crs(_CRS).geometry
    left, bottom, right, top = polygons.total_bounds
    transform = Affine(_PIXEL_SIZE, 0, left, 0, -_PIXEL_SIZE, top)
    shape = round((top - bottom) / _PIXEL_SIZE) + 8, round((right - left) / _PIXEL_SIZE) + 8
    shapes = [(polygon, number) for number, polygon in enumerate(polygons, start=1)]
    return rasterio.features.rasterize(shapes, shape, transform=transform, dtype="int32"), transform


def _write_mask(
    path: Path, town: NDArray[np.int32], transform: Affine, *, mask_type: str, side: int
) -> None:
    pixels: NDArray[Any] = town
    if mask_type == "binary":
        pixels = (town > 0) * np.uint8(255)
    elif mask_type == "probability":
        pixels = cv2.GaussianBlur((town > 0).astype(np.float32), (0, 0), 1.5).round(2)
    height, width = town.shape
    corners = [(top, left) for top in range(0, side, height) for left in range(0, side, width)]
    profile = {"crs": _CRS, "transform": transform, "tiled": True, "compress": "lzw"}
    with rasterio.open(
        path, "w", width=side, height=side, count=1, dtype=pixels.dtype, **profile
    ) as raster:
        for copy, (top, left) in enumerate(corners):
            part = pixels[: side - top, : side - left]
            if mask_type == "instances":
                part = np.where(part, part + copy * town.max(), 0)
            raster.write(part, 1, window=((top, top + len(part)), (left, left + part.shape[1])))


if __name__ == "__main__":
    main()
