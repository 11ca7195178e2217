import json
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from rsnas.cli.main import app
from tests.helpers.builders import (
    LEFT,
    TOP,
    UTM,
)

COMMANDS = [command.name for command in app.registered_commands]


def shell(*arguments, flags=(), **keywords):
    command = [sys.executable, *flags, "-m", "rsnas", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **keywords)


def imported(*arguments):
    done = shell(*arguments, flags=["-X", "importtime"], check=True)
    return {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


def test_help_loads_no_heavy_library():
    assert not imported("--help") & {"torch", "numpy", "rasterio", "onnxruntime"}


def test_segment_never_loads_torch(town, stub):
    modules = imported("segment", town / "town.tif", "-m", stub, "-o", "out")
    assert "onnxruntime" in modules
    assert not modules & {"torch", "pandas", "matplotlib"}


@pytest.mark.parametrize("command", COMMANDS)
def test_each_help_has_an_example(command):
    assert f"    rsnas {command} " in shell(command, "--help", check=True).stdout


def test_a_list_on_stdin_gives_a_record_each_and_nothing_else(town, stub):
    shutil.copy(town / "town.tif", "城 a.TIF")
    listing = f"\ufeff城 a.TIF\r\n\r\nmissing.tif\r\n{town / 'town.tif'}\r\n"
    done = shell("segment", "-", "-m", stub, "-o", "out", input=listing)
    statuses = [json.loads(line)["status"] for line in done.stdout.splitlines()]
    assert (statuses, done.returncode) == (["ok", "failed", "ok"], 1)
    assert done.stderr == "rsnas: missing.tif: no such file; check the path\n"
    assert Path("out/城 a.gpkg").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        ["train", "set", "--time", "10", "-o", "run"],
        ["train", "set", "--time", "1m", "--epochs", "3", "-o", "run"],
        ["tile", "a.tif", "--resolution", "-1", "-o", "tiles"],
        ["tile", "a.tif", "--classes", "a,b", "-o", "tiles"],
        ["segment", "a.tif", "--bands", "1,red", "-o", "out"],
        ["export", "run", "-o", "folder"],
    ],
)
def test_wrong_usage_exits_with_2(rsnas, arguments):
    outcome = rsnas(*arguments)
    assert (outcome.code, outcome.records) == (2, [])


def test_info_describes_each_kind_of_thing(rsnas, town, tiles, run, model):
    records = rsnas("info", town / "town.tif", tiles, run, model, "rbpc").records
    assert [r["type"] for r in records] == ["scene", "dataset", "run", "model", "architecture"]
    scene, dataset, *nets = records
    assert (scene["crs"], scene["pixel_size"]) == (UTM, [0.5, 0.5])
    assert scene["bounds"] == [LEFT, TOP - 192, LEFT + 192, TOP]
    assert sum(split["buildings"] for split in dataset["splits"].values()) == 144
    assert len({net["parameters"] for net in nets}) == 1
    # Each class adds a weight for each of 32 channels and a bias, for each of 16 sub-pixels.
    wider = rsnas("info", "rbpc", "--classes", 5).record["parameters"]
    assert wider - nets[0]["parameters"] == 3 * 16 * (32 + 1)


def test_the_system_report_names_versions_but_no_path(rsnas):
    record = rsnas("info", "--system").record
    assert record["packages"]["rasterio"] == version("rasterio")
    assert sys.prefix not in str(record)
    assert rsnas("info").code == 2
