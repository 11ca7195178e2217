"""Ground that a VRT or a sparse GeoTIFF does not store is nodata, and is never read."""

from pathlib import Path

import geopandas
import numpy as np
import pytest
import rasterio

from rsnas.imagery.raster import RasterScene
from tests.helpers.builders import (
    UTM,
    draw_houses,
    ground_box,
    north_up,
    read_band,
    street_plan,
    write_polygons,
    write_raster,
)

HOUSES = street_plan(256, 256)
PIXELS = draw_houses(256, 256, HOUSES)
SIDE = 9000
CORNERS = [(5120, 3072), (6656, 4352)]


def write_vrt(corners, side=SIDE, pixels=PIXELS):
    write_raster(Path("sheet.tif"), pixels)
    size = 'xSize="256" ySize="256"'
    bands = ""
    for band in (1, 2, 3):
        sources = "".join(
            '<SimpleSource><SourceFilename relativeToVRT="1">sheet.tif</SourceFilename>'
            f'<SourceBand>{band}</SourceBand><SrcRect xOff="0" yOff="0" {size}/>'
            f'<DstRect xOff="{left}" yOff="{top}" {size}/></SimpleSource>'
            for left, top in corners
        )
        bands += f'<VRTRasterBand dataType="Byte" band="{band}">{sources}</VRTRasterBand>'
    transform = ",".join(map(str, north_up().to_gdal()))
    Path("a.vrt").write_text(
        f'<VRTDataset rasterXSize="{side}" rasterYSize="{side}"><SRS>{UTM}</SRS>'
        f"<GeoTransform>{transform}</GeoTransform>{bands}</VRTDataset>"
    )
    return "a.vrt"


def write_sparse(corners):
    profile = {"crs": UTM, "transform": north_up(), "tiled": True, "sparse_ok": True}
    with rasterio.open("a.tif", "w", "GTiff", SIDE, SIDE, 3, dtype="uint8", **profile) as raster:
        for left, top in corners:
            raster.write(PIXELS, window=((top, top + 256), (left, left + 256)))
    return "a.tif"


@pytest.mark.parametrize("write", [write_vrt, write_sparse])
def test_sheets_come_out_in_place_on_the_whole_grid(rsnas, stub, monkeypatch, write):
    path = write(CORNERS)
    windows = []
    read = RasterScene.read
    monkeypatch.setattr(RasterScene, "read", lambda s, w: windows.append(w) or read(s, w))
    record = rsnas("segment", path, "-m", stub, "--probabilities", "-o", "out").record

    assert sum(window.width * window.height for window in windows) < SIDE**2 / 10
    expected = np.full((SIDE, SIDE), 255, np.uint8)
    for left, top in CORNERS:
        expected[top : top + 256, left : left + 256] = PIXELS[0] > 120
    assert np.array_equal(read_band(record["mask"]), expected)
    assert record["nodata_share"] == pytest.approx(1 - 2 * 256**2 / SIDE**2, abs=1e-6)
    with rasterio.open(record["mask"], overview_level=0) as overview:
        assert np.array_equal(overview.read(1), expected[::2, ::2])
    with rasterio.open(record["probabilities"]) as probs:
        row = probs.read(1, window=((3082, 3083), (0, SIDE)))[0]
    assert np.array_equal(np.nan_to_num(row, nan=255), expected[3082])
    found = geopandas.read_file(record["vectors"], layer="a").bounds.to_numpy()
    boxes = [np.add(house, corner * 2) for corner in CORNERS for house in HOUSES]
    wanted = [ground_box(*box).bounds for box in boxes]
    assert np.allclose(sorted(found.round(2).tolist()), sorted(wanted), rtol=0, atol=0.01)


def test_an_area_of_interest_still_gives_the_grid_of_the_mask(rsnas, stub):
    write_polygons(Path("aoi.gpkg"), [ground_box(4001, 2003, 5300, 4000)])
    outcome = rsnas("segment", write_vrt(CORNERS[:1]), "-m", stub, "--aoi", "aoi.gpkg", "-o", "o")
    expected = np.full((1997, 1299), 255, np.uint8)
    expected[1069:1325, 1119:] = PIXELS[0, :, :180] > 120
    assert np.array_equal(read_band(outcome.record["mask"]), expected)


def test_the_collar_of_a_sheet_in_a_vrt_is_nodata(rsnas, stub):
    pixels = PIXELS.copy()
    pixels[:, :, :3] = 255
    record = rsnas("segment", write_vrt([(700, 300)], 1200, pixels), "-m", stub, "-o", "o").record
    is_valid = read_band(record["mask"]) != 255
    assert is_valid[300:556, 703:956].all()
    assert is_valid.sum() == 256 * 253


def test_imagery_that_spans_too_many_pixels_is_refused(rsnas, stub):
    path = write_vrt([(0, 0), (399_744, 399_744)], side=400_000)
    (record,) = rsnas("segment", path, "-m", stub, "-o", "out").records
    assert "spans 400,000 x 400,000 pixels, over the limit" in record["error"]
