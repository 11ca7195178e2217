"""The contract with the shell: records on stdout, exit codes, pipes and parallel processes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rsnas.cli.main import app
from tests.helpers.builders import (
    draw_houses,
    street_plan,
    write_raster,
)
from tests.helpers.classifiers import stub_classifier, write_picture
from tests.helpers.processes import (
    bash,
    contents,
    finish,
    records_in,
    staging_paths_in,
    start,
)

COMMANDS = [command.name for command in app.registered_commands]


@pytest.fixture
def scenes():
    """Six scenes in `in/`, with one to six houses."""
    return [
        write_raster(Path(f"in/城 {n}.tif"), draw_houses(96, 200, street_plan(96, 200)[:n]))
        for n in range(1, 7)
    ]


def shell(*arguments, flags=(), **keywords):
    command = [sys.executable, *flags, "-m", "rsnas", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **keywords)


def imported(*arguments):
    """Return the names of the modules that a command imports."""
    done = shell(*arguments, flags=["-X", "importtime"], check=True)
    return {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


def test_help_loads_no_heavy_library():
    assert not imported("--help") & {"torch", "numpy", "rasterio", "onnxruntime"}


def test_segment_never_loads_torch(town, stub):
    modules = imported("segment", town / "town.tif", "-m", stub, "-o", "out")
    assert "onnxruntime" in modules
    assert not modules & {"torch", "pandas", "matplotlib"}


def test_classify_never_loads_torch():
    model = stub_classifier(Path("m.onnx"))
    image = write_picture(Path("a.jpg"), "red")
    block_imports = (
        "import sys; sys.modules.update(torch=None, pandas=None, matplotlib=None, dask=None)"
    )
    code, (record,), stderr = finish(start("classify", image, "-m", model, prelude=block_imports))
    assert (code, record["label"], stderr) == (0, "red", "")


@pytest.mark.parametrize("command", COMMANDS)
def test_the_help_of_each_command_has_an_example(command):
    assert f"    rsnas {command} " in shell(command, "--help", check=True).stdout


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
def test_a_usage_error_exits_with_2_and_prints_no_record(rsnas, arguments):
    outcome = rsnas(*arguments)
    assert (outcome.code, outcome.records) == (2, [])


def test_a_list_on_stdin_gives_one_record_for_each_line_and_nothing_else(town, stub):
    shutil.copy(town / "town.tif", "城 a.TIF")
    listing = f"\ufeff城 a.TIF\r\n\r\nmissing.tif\r\n{town / 'town.tif'}\r\n"
    done = shell("segment", "-", "-m", stub, "-o", "out", input=listing)
    statuses = [json.loads(line)["status"] for line in done.stdout.splitlines()]
    assert (statuses, done.returncode) == (["ok", "failed", "ok"], 1)
    assert done.stderr == "rsnas: missing.tif: no such file; check the path\n"
    assert Path("out/城 a.gpkg").exists()


def test_stray_output_from_python_and_c_goes_to_stderr(scenes, stub):
    stray_output = (
        "import ctypes, os; from rsnas.commands.segment import SegmentJob as s; real = s.write\n"
        "say = lambda: (print('python'), os.write(1, b'raw'), ctypes.CDLL(None).puts(b'libc'))\n"
        "s.write = lambda *arguments: say() and real(*arguments)"
    )
    code, records, stderr = finish(
        start("segment", scenes[0], "-m", stub, "-o", ".", prelude=stray_output)
    )
    assert (code, len(records)) == (0, 1)
    assert all(word in stderr for word in ("python", "raw", "libc"))


def test_a_closed_pipe_or_a_full_stdout_stops_the_batch_without_a_traceback(scenes, stub):
    reader, writer = os.pipe()
    os.close(reader)
    closed = start("segment", "in", "-m", stub, "-o", "out", stdout=writer)
    os.close(writer)
    assert finish(closed) == (1, [], "")
    assert sorted(contents("out")) == ["城 1.gpkg", "城 1.mask.tif"]
    model = stub_classifier(Path("m.onnx"))
    with Path("/dev/full").open("w") as full:
        code, _, stderr = finish(start("classify", "in", "-m", model, "-o", "a.csv", stdout=full))
    assert (code, stderr.count("\n"), "No space" in stderr) == (1, 1, True)
    assert not Path("a.csv").exists() and not staging_paths_in(".")


def test_parallel_xargs_fills_one_folder_and_loses_no_result_to_a_name_clash(scenes, stub):
    write_raster(Path("in/other/城 1.tif"), draw_houses(96, 200, []))
    line = 'find in -name "*.tif" -print0 | xargs -0 -n 3 -P 3 rsnas segment -m "$0" -o out'
    records = records_in(bash("-c", line, stub).stdout)
    reported = {record["vectors"]: record["polygons"] for record in records if "vectors" in record}
    assert sorted(record["status"] for record in records) == ["failed"] + ["ok"] * 6
    written = {
        f"out/{name}": layer.count('"Polygon"')
        for name, layer in contents("out").items()
        if name.endswith(".gpkg")
    }
    assert written == reported
    assert not staging_paths_in("out")


def test_of_two_processes_that_race_for_an_output_name_one_is_refused(rsnas, scenes, stub):
    other = write_raster(Path("other/城 1.tif"), draw_houses(96, 200, []))
    pause = (
        "import sys; from rsnas.commands.segment import SegmentJob as s; real = s.write\n"
        "s.write = lambda *a: (print(flush=True), sys.stdin.read(), real(*a))[-1]"
    )
    slow = start("segment", other, "-m", stub, "-o", "out", prelude=pause, stdin=subprocess.PIPE)
    slow.stderr.readline()
    assert rsnas("segment", scenes[0], "-m", stub, "-o", "out").record
    first = contents("out")
    code, (record,), _ = finish(slow)
    assert (code, "another input" in record["error"], contents("out")) == (1, True, first)
