"""rsnas export, and the files that it writes as other tools read them."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import rasterio
import torch
from pystac import STACObjectType
from pystac.validation import JsonSchemaSTACValidator

from rsnas.training.checkpoint import load_checkpoint
from tests.helpers.builders import read_band


@pytest.mark.parametrize("shape", [(1, 3, 16, 16), (3, 3, 48, 160), (8, 3, 96, 32)])
def test_the_onnx_file_alone_takes_raw_pixels_at_any_size(run, model, shape):
    session = onnxruntime.InferenceSession(model.read_bytes(), providers=["CPUExecutionProvider"])
    card = json.loads(session.get_modelmeta().custom_metadata_map["rsnas"])
    raw = np.random.default_rng(0).uniform(0, 255, shape).astype(np.float32)
    mean, std = (torch.tensor(card[key])[:, None, None] for key in ("mean", "deviation"))
    with torch.no_grad():
        expected = load_checkpoint(run)[0]((torch.from_numpy(raw) - mean) / std).sigmoid()
    np.testing.assert_allclose(session.run(None, {"image": raw})[0], expected, atol=1e-3)
    assert (card["size_multiple"], card["outputs"]) == (16, ["building", "outline"])


def test_the_model_names_no_local_path(model, tiles):
    assert bytes(tiles.parent) not in model.read_bytes()
    assert os.fsencode(sys.prefix) not in model.read_bytes()


def test_a_graph_that_differs_from_torch_is_not_written(rsnas, run, monkeypatch):
    true_export = torch.onnx.export

    def export_without_normalising(predictor, *arguments, **keywords):
        true_export(
            torch.nn.Sequential(predictor.net, torch.nn.Sigmoid()).eval(), *arguments, **keywords
        )

    monkeypatch.setattr(torch.onnx, "export", export_without_normalising)
    assert "differs from torch" in rsnas("export", run, "-o", "m.onnx").error
    assert not Path("m.onnx").exists()


def test_a_compact_model_is_half_the_size_and_can_be_fine_tuned(rsnas, few_tiles, run, model):
    record = rsnas("export", run, "--compact", "-o", "m.onnx").record
    assert record["bytes"] < 0.55 * model.stat().st_size
    assert record["precision"] == "fp32"
    assert record["mean_probability_change"] < 1e-3
    brief = ("--epochs", 1, "--crop-size", 64)
    tuned = rsnas("train", few_tiles, "--init", "m.onnx", *brief, "-o", "tuned").record
    assert tuned["validation"]["building_iou"] > 0.8
    assert rsnas("export", run, "--compact", "--precision", "int8", "-o", "n.onnx").code == 2


def test_a_model_has_the_pixel_size_and_the_halo_that_export_was_given(rsnas, run, town):
    options = ("--precision", "fp32", "-o", "m.onnx")
    assert rsnas("export", run, "--upsample-to", 0.2, *options).code == 2
    assert rsnas("export", run, "--upsample-to", 0.45, "--halo", 80, *options).record["halo"] == 80
    record = rsnas("segment", town / "town.tif", "-m", "m.onnx", "-o", "out").record
    assert record["resampled"] == "0.5 m to 0.45 m"


def test_a_pickled_checkpoint_is_never_loaded(rsnas):
    Path("run").mkdir()
    torch.save({"weights": torch.zeros(1)}, "run/checkpoint.safetensors")
    assert "not an rsnas checkpoint" in rsnas("export", "run", "-o", "m.onnx").error


def test_deepness_gets_the_mask_that_segment_does(rsnas, town, model):
    """Run as the plugin does: a zero-padded tile, divided by 255 and standardised, then argmax."""
    assert rsnas("export", model, "--for", "deepness", "-o", "qgis.onnx").record
    session = onnxruntime.InferenceSession("qgis.onnx", providers=["CPUExecutionProvider"])
    keys = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert session.get_inputs()[0].shape[1:] == [3, keys["tile_size"], keys["tile_size"]]
    assert (keys["model_type"], keys["class_names"]["1"]) == ("Segmentor", "building")
    assert (keys["seg_thresh"], keys["seg_small_segment"]) == (0, 0)
    assert keys["resolution"] == pytest.approx(50, abs=1)
    with rasterio.open(town / "town.tif") as raster:
        tile = np.pad(raster.read(), ((0, 0), (0, 128), (0, 128))) / 255
    mean, std = (np.reshape(keys[f"standardization_{k}"], (3, 1, 1)) for k in ("mean", "std"))
    (probs,) = session.run(None, {"image": np.float32((tile - mean) / std)[None]})[0]
    assert rsnas("segment", town / "town.tif", "-m", model, "-o", "out").record
    np.testing.assert_allclose(probs.sum(axis=0), 1, atol=1e-5)
    agrees = probs.argmax(axis=0)[:320, :320] == read_band("out/town.mask.tif")[:320, :320]
    assert agrees.mean() > 0.998
    assert onnx.load("qgis.onnx").ir_version <= 8  # the plugin's oldest ONNX Runtime


def test_a_stac_item_describes_the_model_beside_it(rsnas):
    record = rsnas("export", "buildings", "--stac", "-o", "out/my model.onnx").record
    item = json.loads(Path(record["stac"]).read_text())
    JsonSchemaSTACValidator().validate_core(item, STACObjectType.ITEM, "1.1.0")
    (taken,), (given,) = item["properties"]["mlm:input"], item["properties"]["mlm:output"]
    assert item["assets"]["model"]["href"] == "./my%20model.onnx"
    assert (taken["bands"], taken["input"]["shape"]) == (["red", "green", "blue"], [-1, 3, -1, -1])
    assert [label["name"] for label in given["classification:classes"]] == ["building", "outline"]
    assert "--overwrite" in rsnas("export", "buildings", "-o", "out/my model.onnx").error
