"""Scenes whose bands, bit depth or file format differ from what a model was trained on."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from PIL import Image

from rsnas.card import ModelCard
from tests.helpers.builders import (
    draw_houses,
    read_band,
    street_plan,
    write_raster,
)

HOUSES = street_plan(256, 256)
PIXELS = draw_houses(256, 256, HOUSES)


def adapt_stub(stub, bands, bits=8, gain=1):
    """Write a copy of the stub model for other bands or for values `gain` times as large."""
    model = onnx.load(stub)
    count = len(bands)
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


def test_8_bit_input_to_a_14_bit_model_is_stretched_and_noted(rsnas, stub):
    model = adapt_stub(stub, ["red", "green", "blue"], bits=14, gain=45)
    write_raster(Path("in/a-8-bit.tif"), PIXELS)
    write_raster(Path("in/b-14-bit.tif"), PIXELS * np.uint16(45))
    records = rsnas("segment", "in", "-m", model, "-o", "out").records
    notes = [record.get("stretched") for record in records]
    assert notes == ["8-bit values to the model's 14-bit values", None]
    assert all((read_band(record["mask"]) == (PIXELS[0] > 120)).all() for record in records)


def test_the_error_for_a_missing_band_names_both_counts_and_the_option(rsnas, stub):
    model = adapt_stub(stub, ["red", "green", "blue", "nir"])
    error = rsnas("segment", write_raster(Path("a.tif"), PIXELS), "-m", model, "-o", "out").error
    assert all(part in error for part in ("a.tif", "3 bands", "4 bands", "nir", "--bands"))


def test_png_and_tiff_inputs_give_the_same_metrics(rsnas, stub):
    Image.fromarray(PIXELS.transpose(1, 2, 0)).save("a.png")
    write_raster(Path("b.tif"), PIXELS)
    truth = write_raster(Path("truth.png"), (PIXELS[0] > 120) * np.uint8(255), None)
    assert rsnas("segment", "a.png", "b.tif", "-m", stub, "--no-polygons", "-o", "out").code == 0
    assert rsnas("evaluate", "out", "--truth", truth).record["mean_iou"] == 1
