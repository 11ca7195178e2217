"""Very large scenes: bounded memory, and BigTIFF outputs."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil

from rsnas.card import BUILDING_CLASSES
from rsnas.imagery.geotiff import cog_writer
from rsnas.imagery.grid import Grid, Window
from tests.helpers.builders import (
    UTM,
    draw_houses,
    north_up,
    street_plan,
)

HOUSES = street_plan(256, 256)
PIXELS = draw_houses(256, 256, HOUSES)


def test_peak_memory_of_segment_grows_with_neither_area_nor_width(rsnas, stub):
    def peak(width, height):
        profile = {"crs": UTM, "transform": north_up(), "nodata": 0, "tiled": True}
        with rasterio.open(
            "a.tif",
            "w",
            "GTiff",
            width=width,
            height=height,
            count=3,
            dtype="uint8",
            sparse_ok=True,
            **profile,
        ) as raster:
            raster.write(PIXELS, window=((0, 256), (0, 256)))
            raster.write(PIXELS, window=((height - 256, height), (width - 256, width)))
        tracemalloc.start()
        outcome = rsnas("segment", "a.tif", "-m", stub, "--threads", 1, "-o", f"out{width}")
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert outcome.record["polygons"] == 2 * len(HOUSES)
        return peak_bytes

    # About 35 MB each. The larger masks alone would take 105 and 100 MB.
    small = peak(2560, 2560)
    assert max(peak(10_240, 10_240), peak(100_000, 1000)) < 2 * small


@pytest.mark.parametrize(("side", "header"), [(600, b"II*\0"), (45_000, b"II+\0")])
def test_a_mask_is_a_bigtiff_well_before_4_gb(side, header):
    grid = Grid(side, side, north_up(), rasterio.CRS.from_string(UTM))
    corner = side - 8
    with cog_writer(Path("a.tif"), grid, [None], np.uint8, 255, BUILDING_CLASSES) as write:
        write(Window(corner, corner, 8, 8), np.ones((8, 8), np.uint8))
    assert Path("a.tif").read_bytes()[:4] == header
    with rasterio.open("a.tif") as mask:
        edge = mask.read(1, window=((corner, side), (corner - 1, corner + 1)))
    assert edge[0].tolist() == [255, 1]
