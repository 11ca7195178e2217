"""What needs the train extra says how to install it. `.ci/check_package` runs the rest."""

import sys
from pathlib import Path

import pytest

from rsnas import api


@pytest.fixture(autouse=True)
def _without_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    Path("run").mkdir()
    Path("run/checkpoint.safetensors").touch()


@pytest.mark.parametrize(
    "command",
    [
        "train tiles -o out",
        "search tiles -o out",
        "finetune town.tif --labels a.gpkg -o out.onnx",
        "export run -o out.onnx",
        "info run",
        "info rbpc",
    ],
)
def test_a_command_that_needs_torch_gives_the_line_that_installs_it(rsnas, command):
    error = rsnas(*command.split()).error
    assert error.endswith(' "rsnas[train]"')
    assert sys.executable in error
    assert not list(Path().glob("out*"))


def test_the_api_gives_that_line_too():
    with pytest.raises(api.RsnasError, match=r"rsnas\[train\]"):
        api.train("tiles", "out")


def test_a_misspelt_run_is_not_blamed_on_the_installation(rsnas):
    assert "no such file" in rsnas("export", "rnu", "-o", "out.onnx").error
