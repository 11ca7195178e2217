"""The number type that rsnas export chooses, and what a lower one costs."""

import importlib
import re
import runpy
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
import rasterio
from onnx import numpy_helper

from rsnas.inference.precision import to_fp16, to_fp32
from rsnas.inference.session import Session
from rsnas.training.finetune import load_trained
from rsnas.training.validation import Predictor
from tests.helpers.builders import draw_houses, street_plan, write_raster

BRIEF = ("--epochs", 1, "--crop-size", 64)
DRAW_TOWN = Path(__file__).parents[2] / "examples/draw_town.py"


@pytest.fixture
def int8_latency(monkeypatch):
    """Replace the clock: fp32 takes 1 ms, and int8 as many as the test says."""
    # Imported during the patch, this module would keep the false clock for every later test.
    importlib.import_module("rsnas.export.onnx")

    def set_to(milliseconds):
        timings = iter([1, milliseconds])
        monkeypatch.setattr("rsnas.export.checks.measure_latency", lambda *_: next(timings))

    return set_to


@pytest.fixture
def harmful_int8(monkeypatch):
    def zero_the_kernels(graph, card, images):
        broken = onnx.load_from_string(graph.SerializeToString())
        for tensor in broken.graph.initializer:
            if len(tensor.dims) == 4 and tensor.dims[0] > 1:
                tensor.raw_data = bytes(len(tensor.raw_data))
        return broken

    monkeypatch.setattr("rsnas.export.onnx.to_int8", zero_the_kernels)


def test_int8_is_the_default_where_it_is_faster_and_as_accurate(rsnas, run, int8_latency):
    int8_latency(0.5)
    record = rsnas("export", run, "-o", "m.onnx").record
    assert record["precision"] == "int8"
    assert record["score_change"]["building_iou"] > -0.005


def test_the_default_keeps_fp32_where_int8_is_no_faster(rsnas, run, model, int8_latency):
    int8_latency(2)
    record = rsnas("export", run, "-o", "m.onnx").record
    assert record["int8_not_used"] == "it runs at 0.50 times the speed of fp32"
    assert Path("m.onnx").read_bytes() == model.read_bytes()


def test_the_default_keeps_fp32_where_int8_lowers_the_iou(rsnas, run, model, harmful_int8):
    record = rsnas("export", run, "-o", "m.onnx").record
    assert record["int8_not_used"].startswith("it lowers building_iou by")
    assert Path("m.onnx").read_bytes() == model.read_bytes()


def test_a_precision_that_was_asked_for_and_lowers_a_metric_gets_a_warning(
    rsnas, run, harmful_int8
):
    record = rsnas("export", run, "--precision", "int8", "-o", "m.onnx").record
    metric, drop = re.match(r"int8 lowers (\w+) by ([\d.]+);", record["warning"]).groups()
    assert float(drop) == pytest.approx(-record["score_change"][metric], abs=0.006)
    assert record["score_change"][metric] == min(record["score_change"].values())


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_lower_precisions_report_their_change_in_size_speed_and_score(
    rsnas, tiles, run, model, precision
):
    record = rsnas("export", run, "--precision", precision, "-o", "m.onnx").record
    assert record["bytes"] < 0.6 * model.stat().st_size
    assert record["cpu_speed_against_fp32"] > 0
    assert abs(record["score_change"]["building_iou"]) < 0.05
    assert rsnas("evaluate", "m.onnx", "--truth", tiles).record["iou"]["building"] > 0.8


def test_a_net_with_no_layer_to_quantize_is_never_called_int8(rsnas, few_tiles):
    net = ("--arch", "timm:convnext_atto", "--no-pretrained", "--batch-size", 2)
    assert rsnas("train", few_tiles, *net, "--epochs", 1, "--crop-size", 32, "-o", "run").record
    outcome = rsnas("export", "run", "--precision", "int8", "-o", "m.onnx")
    assert (outcome.code, "no linear layers" in outcome.stderr) == (2, True)
    record = rsnas("export", "run", "--halo", 32, "-o", "m.onnx").record
    assert (record["precision"], "no linear layers" in record["int8_not_used"]) == ("fp32", True)


@pytest.mark.parametrize("name", ["buildings", "buildings-large"])
def test_int8_weights_cannot_saturate_a_cpu_without_vnni(rsnas, name):
    """Such a CPU adds two products of an activation of up to 255 and a weight in 16 bits."""
    assert rsnas("export", name, "-o", "m.onnx").record["precision"] == "int8"
    tensors = onnx.load("m.onnx").graph.initializer
    kernels = [numpy_helper.to_array(t) for t in tensors if t.data_type == t.INT8 and t.dims[1:]]
    assert 2 * 255 * max(abs(kernel.astype(int)).max() for kernel in kernels) < 2**15


@pytest.mark.parametrize("name", ["buildings", "buildings-large"])
def test_an_int8_model_predicts_alike_in_fp32_and_as_a_rebuilt_net(rsnas, name):
    assert rsnas("export", name, "-o", "m.onnx").record
    # The flat colours of `draw_houses` are unlike any imagery that calibrated the model.
    runpy.run_path(str(DRAW_TOWN))["main"](Path("town"))
    with rasterio.open("town/test.tif") as town:
        image = town.read(out_dtype=np.float32)[None, :, :192, :192].copy()
    int8 = Session(Path("m.onnx").read_bytes()).run(image)
    fp32 = Session(to_fp32(onnx.load("m.onnx")).SerializeToString()).run(image)
    net, _, card = load_trained(Path("m.onnx"))
    assert fp32[0, 0].mean() > 0.05
    assert abs(fp32 - int8).mean() < 0.01
    np.testing.assert_allclose(Predictor(net, card).run(image), fp32, atol=1e-3)


def test_an_int8_export_is_fine_tuned_and_converted_for_deepness(rsnas, run, few_tiles):
    assert rsnas("export", run, "--precision", "int8", "-o", "m.onnx").record
    tuned = rsnas("train", few_tiles, "--init", "m.onnx", *BRIEF, "-o", "tuned").record
    assert tuned["validation"]["building_iou"] > 0.8
    assert rsnas("export", "m.onnx", "--for", "deepness", "-o", "qgis.onnx").record
    assert "QuantizeLinear" not in {node.op_type for node in onnx.load("qgis.onnx").graph.node}


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_16_bit_model_in_fp16_takes_the_largest_16_bit_value(rsnas, precision):
    """A GPU runs every model in fp16, whose largest number is 65,504."""
    for index in range(4):
        pixels = draw_houses(64, 64, street_plan(64, 64)).astype(np.uint16) * 250
        pixels += np.random.default_rng(index).integers(0, 9000, pixels.shape, np.uint16)
        write_raster(Path(f"set/images/{index}.tif"), pixels, None)
        write_raster(Path(f"set/labels/{index}.png"), np.uint8(pixels[0] > 30_000), None)
    assert rsnas("train", "set", *BRIEF, "-o", "run").record
    assert rsnas("export", "run", "--precision", "fp32", "-o", "fp32.onnx").record
    assert rsnas("export", "run", "--precision", precision, "-o", "m.onnx").record

    model = onnx.load("m.onnx")
    graph = model if precision == "fp16" else to_fp16(model)
    saturated = np.full((1, 3, 32, 32), 65_535, np.float32)
    expected = Session(Path("fp32.onnx").read_bytes()).run(saturated)
    assert abs(Session(graph.SerializeToString()).run(saturated) - expected).mean() < 0.05


def test_latency_is_measured_where_the_cpu_clock_ticks_as_on_windows(rsnas, run, monkeypatch):
    cpu_time = time.thread_time
    monkeypatch.setattr(time, "thread_time", lambda: cpu_time() // 0.0156 * 0.0156)
    assert rsnas("export", run, "-o", "m.onnx").record["latency_ms_per_mpx"] > 0
