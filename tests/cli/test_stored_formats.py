"""Files that earlier releases wrote, of a drawn town, open whole."""

import shutil
from pathlib import Path

import pytest

STORED = Path(__file__).parents[1] / "stored"


def test_version_1(rsnas):
    shutil.unpack_archive(STORED / "version-1.zip")
    assert rsnas("info", "genotype.json").record["parameters"] == 2288
    assert rsnas("export", "run", "-o", "again.onnx").record
    for model in ("model.onnx", "again.onnx"):
        scores = rsnas("evaluate", model, "--truth", "tiles").record
        assert scores["iou"]["building"] == pytest.approx(0.87172, abs=0.005)  # as it was then
    options = ("--epochs", 1, "--crop-size", 32)
    assert rsnas("train", "tiles", "--init", "run", *options, "-o", "tuned").record
