"""Fixtures that run the command line, and the small dataset, run and model that tests share."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
from typer.testing import CliRunner

from rsnas.cli.main import app
from tests.helpers.builders import (
    draw_houses,
    ground_box,
    street_plan,
    stub_model,
    write_house_set,
    write_polygons,
    write_raster,
)


@dataclass
class Outcome:
    """The exit code of a command, its JSON records, and its stderr."""

    code: int
    records: list
    stderr: str

    @property
    def record(self):
        """The only record of a command that succeeded."""
        assert self.code == 0, self.stderr
        (record,) = self.records
        return record

    @property
    def error(self):
        """The one-line error of a command that failed on exactly one input."""
        assert self.code == 1, self.records
        (message,) = [record["error"] for record in self.records if record["status"] == "failed"]
        assert "\n" not in message
        assert message in self.stderr
        return message


@pytest.fixture(scope="session")
def rsnas():
    """Run a command line in this process. Every line of stdout must be JSON."""

    def run(*arguments, stdin=None):
        result = CliRunner().invoke(
            app, list(map(str, arguments)), input=stdin, catch_exceptions=False
        )
        records = [json.loads(line) for line in result.stdout.splitlines()]
        return Outcome(result.exit_code, records, result.stderr)

    return run


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    """Run each test in an empty working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def stub(tmp_path_factory):
    """An ONNX building model that thresholds the red band."""
    return stub_model(tmp_path_factory.mktemp("stub") / "stub.onnx")


@pytest.fixture
def scene(tmp_path):
    """A town.tif of 256 pixels a side, with the houses of `street_plan`."""
    return write_raster(tmp_path / "town.tif", draw_houses(256, 256, street_plan(256, 256)))


@pytest.fixture(scope="session")
def town(tmp_path_factory):
    """A folder with town.tif, its houses.gpkg, and nothing else."""
    folder = tmp_path_factory.mktemp("town")
    boxes = street_plan(384, 384)
    noise = np.random.default_rng(0).integers(0, 20, (3, 384, 384), np.uint8)
    write_raster(folder / "town.tif", draw_houses(384, 384, boxes) + noise)
    write_polygons(folder / "houses.gpkg", [ground_box(*box) for box in boxes])
    return folder


@pytest.fixture(scope="session")
def tiles(rsnas, town, tmp_path_factory):
    """The dataset that `rsnas tile` cuts from `town`."""
    folder = tmp_path_factory.mktemp("tiles")
    assert rsnas("tile", town / "town.tif", "--labels", town / "houses.gpkg", "-o", folder).record
    return folder


@pytest.fixture(scope="session")
def run(rsnas, tiles, tmp_path_factory):
    """The folder of a finished training run on `tiles`."""
    folder = tmp_path_factory.mktemp("run")
    assert rsnas("train", tiles, "--epochs", 40, "--crop-size", 64, "-o", folder).record
    return folder


@pytest.fixture(scope="session")
def model(rsnas, run, tmp_path_factory):
    """The ONNX export of `run`, in fp32."""
    path = tmp_path_factory.mktemp("model") / "model.onnx"
    assert rsnas("export", run, "--precision", "fp32", "-o", path).record
    return path


@pytest.fixture(scope="session")
def few_tiles(tmp_path_factory):
    """Three images of 64 pixels to train on and one to validate, for nets that are slow."""
    return write_house_set(tmp_path_factory.mktemp("few_tiles"), count=4, side=64)
