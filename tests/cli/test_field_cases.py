"""Faults that users have reported of similar tools, where no other file has the case."""

import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
import rasterio
from onnx import helper, numpy_helper
from PIL import Image

from rsnas.card import BUILDING_CLASSES, ModelCard
from rsnas.imagery.geotiff import cog_writer
from rsnas.imagery.grid import Grid, Window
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


def other_imagery(stub, bands, bits=8, gain=1):
    """The stub, for other bands or for values `gain` times as large."""
    model, count = onnx.load(stub), len(bands)
    card = ModelCard.from_json(model.metadata_props[0].value, stub).model_dump()
    values = {"bits": bits, "low": [20 * gain] * count, "high": [220 * gain] * count}
    card["imagery"] |= {"bands": bands, "values": values}
    card |= {"mean": values["low"], "deviation": [1] * count}
    helper.set_model_props(model, {"rsnas": ModelCard(**card).to_json()})
    pick = np.eye(2, count, dtype=np.float32)[..., None, None] / gain
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(pick, "pick"))
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = count
    onnx.save(model, "other.onnx")
    return "other.onnx"


def test_bytes_given_to_a_deep_model_are_stretched_and_flagged(rsnas, stub):
    model = other_imagery(stub, ["red", "green", "blue"], bits=14, gain=45)
    write_raster(Path("in/bytes.tif"), PIXELS)
    write_raster(Path("in/deep.tif"), PIXELS * np.uint16(45))
    records = rsnas("segment", "in", "-m", model, "-o", "out").records
    notes = [record.get("stretched") for record in records]
    assert notes == ["8-bit values to the model's 14-bit values", None]
    assert all((read_band(record["mask"]) == (PIXELS[0] > 120)).all() for record in records)


def test_png_and_tiff_score_the_same(rsnas, stub):
    Image.fromarray(PIXELS.transpose(1, 2, 0)).save("a.png")
    write_raster(Path("b.tif"), PIXELS)
    truth = write_raster(Path("truth.png"), (PIXELS[0] > 120) * np.uint8(255), None)
    assert rsnas("segment", "a.png", "b.tif", "-m", stub, "--no-polygons", "-o", "out").code == 0
    assert [r["mean_iou"] for r in rsnas("evaluate", "out", "--truth", truth).records] == [1, 1]


def test_a_missing_band_names_both_counts_and_the_option(rsnas, stub):
    model = other_imagery(stub, ["red", "green", "blue", "nir"])
    error = rsnas("segment", write_raster(Path("a.tif"), PIXELS), "-m", model, "-o", "out").error
    assert all(part in error for part in ("a.tif", "3 bands", "4 bands", "nir", "--bands"))


def test_labels_in_one_corner_reach_both_splits(rsnas):
    corner = [ground_box(*box) for box in HOUSES if box[2] < 128 and box[3] < 64]
    labels = write_polygons(Path("a.gpkg"), corner)
    area = write_polygons(Path("area.gpkg"), [ground_box(0, 0, 256, 256)])
    scene = write_raster(Path("a.tif"), PIXELS)
    record = rsnas("tile", scene, "--labels", labels, "--labelled-area", area, "-o", "t").record
    assert record["train"]["buildings"] == record["val"]["buildings"] == 4


def test_truth_that_holds_no_polygon_is_counted(rsnas, stub):
    truth = write_polygons(Path("a.geojson"), [None, *(ground_box(*box) for box in HOUSES)])
    assert rsnas("segment", write_raster(Path("a.tif"), PIXELS), "-m", stub, "-o", "out").record
    assert rsnas("evaluate", "out", "--truth", truth).record["labels_skipped"] == 1


def test_memory_follows_neither_the_area_nor_the_width(rsnas, stub):
    def peak(width, height):
        profile = {"crs": UTM, "transform": north_up(), "nodata": 0, "tiled": True}
        with rasterio.open(
            "a.tif", "w", "GTiff", width, height, 3, dtype="uint8", sparse_ok=True, **profile
        ) as raster:
            raster.write(PIXELS, window=((0, 256), (0, 256)))
        tracemalloc.start()
        outcome = rsnas("segment", "a.tif", "-m", stub, "--threads", 1, "-o", f"out{width}")
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert outcome.record["polygons"] == len(HOUSES)
        return most

    # About 35 MB each. The larger masks alone would take 105 and 100 MB.
    small = peak(2560, 2560)
    assert max(peak(10_240, 10_240), peak(100_000, 1000)) < 2 * small


@pytest.mark.parametrize(("side", "header"), [(600, b"II*\0"), (45_000, b"II+\0")])
def test_a_mask_is_a_bigtiff_well_before_4_gb(side, header):
    grid, corner = Grid(side, side, north_up(), rasterio.CRS.from_string(UTM)), side - 8
    with cog_writer(Path("a.tif"), grid, [None], np.uint8, 255, BUILDING_CLASSES) as write:
        write(Window(corner, corner, 8, 8), np.ones((8, 8), np.uint8))
    assert Path("a.tif").read_bytes()[:4] == header
    with rasterio.open("a.tif") as mask:
        assert mask.read(1, window=((corner, side), (corner - 1, corner + 1)))[0].tolist() == [
            255,
            1,
        ]
