"""`--mosaic` over sheets whose CRSs differ, and over sheets that overlap with their nodata."""

from pathlib import Path

import geopandas
import numpy as np
import pytest
import rasterio
from rasterio.enums import Resampling
from rasterio.vrt import WarpedVRT

from rsnas.imagery import mosaic
from tests.helpers.builders import (
    LEFT,
    UTM,
    draw_houses,
    ground_box,
    north_up,
    read_band,
    street_plan,
    write_raster,
)

HOUSES = street_plan(192, 288)
PIXELS = draw_houses(192, 288, HOUSES)
SEAM = 112  # a column that runs through houses


def write_east(crs=UTM, left=SEAM):
    transform = north_up(0.5, LEFT + left / 2)
    return write_raster(Path("east.tif"), PIXELS[:, :, left:], crs, transform)


@pytest.mark.parametrize(
    ("crs", "open_sheets"), [("EPSG:32634", 64), ("EPSG:32632", 1), ("EPSG:4326", 64)]
)
def test_a_sheet_in_another_crs_is_reprojected(rsnas, stub, monkeypatch, crs, open_sheets):
    monkeypatch.setattr(mosaic, "_MAX_OPEN_TILES", open_sheets)
    west = write_raster(Path("west.tif"), PIXELS[:, :, :SEAM])
    with (
        rasterio.open(write_east(left=SEAM - 8)) as source,
        WarpedVRT(source, crs=crs, nodata=0, resampling=Resampling.bilinear) as warped,
    ):
        east = write_raster(Path("warped.tif"), warped.read(), crs, warped.transform, nodata=0)
    record = rsnas("segment", west, east, "--mosaic", "-m", stub, "-o", "out").record
    found = geopandas.read_file(record["vectors"])
    assert (found.crs, len(found)) == (UTM, len(HOUSES))
    for house in (ground_box(*box) for box in HOUSES):
        assert (found.intersection(house).area / found.union(house).area).max() > 0.9


def test_a_vertical_crs_changes_nothing(rsnas, stub):
    west = write_raster(Path("west.tif"), PIXELS[:, :, :SEAM])
    east = write_east(f"{UTM}+5773")
    record = rsnas("segment", west, east, "--mosaic", "-m", stub, "-o", "out").record
    assert np.array_equal(read_band(record["mask"]), PIXELS[0] > 120)


def test_a_later_sheet_shows_through_the_nodata_of_an_earlier_one(rsnas, stub):
    west = write_raster(Path("west.tif"), PIXELS * (np.arange(288) < SEAM), nodata=0)
    record = rsnas("segment", west, write_east(), "--mosaic", "-m", stub, "-o", "out").record
    assert np.array_equal(read_band(record["mask"]), PIXELS[0] > 120)
