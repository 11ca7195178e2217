"""The contract with the shell, and what a kill or a full disk leaves."""

import itertools
import os
import random
import resource
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from rsnas.utils.atomic import atomic_folder, recover
from tests.helpers.builders import draw_houses, street_plan, write_raster
from tests.helpers.classifiers import stub_classifier, write_picture
from tests.helpers.processes import PATIENCE, bash, contents, drafts_in, finish, records_in, start


@pytest.fixture
def scenes():
    """Each has one house more than the last."""
    return [
        write_raster(Path(f"in/城 {n}.tif"), draw_houses(96, 200, street_plan(96, 200)[:n]))
        for n in range(1, 7)
    ]


def test_xargs_fills_one_folder_and_loses_no_result_to_a_namesake(scenes, stub):
    write_raster(Path("in/other/城 1.tif"), draw_houses(96, 200, []))
    line = 'find in -name "*.tif" -print0 | xargs -0 -n 3 -P 3 rsnas segment -m "$0" -o out'
    records = records_in(bash("-c", line, stub).stdout)
    done = {record["vectors"]: record["polygons"] for record in records if "vectors" in record}
    assert sorted(record["status"] for record in records) == ["failed"] + ["ok"] * 6
    assert {f"out/{name}": layer.count('"Polygon"') for name, layer in contents("out").items()
            if name.endswith(".gpkg")} == done  # fmt: skip
    assert not drafts_in("out")


def test_of_two_processes_that_race_for_a_name_one_is_refused(rsnas, scenes, stub):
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


def test_chatter_from_python_and_c_goes_to_stderr(scenes, stub):
    chatter = (
        "import ctypes, os; from rsnas.commands.segment import SegmentJob as s; real = s.write\n"
        "say = lambda: (print('python'), os.write(1, b'raw'), ctypes.CDLL(None).puts(b'libc'))\n"
        "s.write = lambda *arguments: say() and real(*arguments)"
    )
    code, records, stderr = finish(
        start("segment", scenes[0], "-m", stub, "-o", ".", prelude=chatter)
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
    assert not Path("a.csv").exists() and not drafts_in(".")


@pytest.mark.parametrize("module", ["typer", "numpy"])
def test_ctrl_c_during_an_import_is_quiet(scenes, stub, module):
    prelude = (
        "import signal, sys; signal.signal(2, signal.default_int_handler)\n"
        f"sys.addaudithook(lambda e, a: e == 'import' and a[0] == '{module}' "
        "and signal.raise_signal(2))"
    )
    code, records, stderr = finish(start("segment", "in", "-m", stub, "-o", "out", prelude=prelude))
    assert (code in (130, -signal.SIGINT), records, stderr.strip()) == (True, [], "")


def _stopped_after_steps(number, steps, *arguments):
    """Have a command signal itself as it opens, moves or removes its Nth file in `out`."""
    prelude = f"""
import itertools, os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
count = itertools.count()
def watch(event, arguments):
    if event.startswith(("open", "os.", "shutil.")) and ".rsnas" in str(arguments):
        if next(count) == {steps}:
            os.kill(os.getpid(), {int(number)})
sys.addaudithook(watch)"""
    return finish(start(*arguments, prelude=prelude))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_a_stop_at_a_random_moment_leaves_each_result_old_or_new(rsnas, scenes, stub, number):
    for scene in scenes[3:]:
        scene.unlink()
    command = ("segment", "in", "-m", stub, "-f", "shp", "--preview", "--skip-existing", "-o")
    assert rsnas(*command, "out", "--min-area", 1000).code == 0
    assert rsnas(*command, "unbroken").code == 0
    old, new = contents("out"), contents("unbroken")
    code, _, stderr = _stopped_after_steps(
        number, random.Random(number).randrange(200), *command, "out"
    )
    assert (code, stderr.strip()) == (-number if number == signal.SIGKILL else 128 + number, "")
    left = contents("out")
    for scene in scenes:
        own = {name: data for name, data in left.items() if name.startswith(scene.stem)}.items()
        assert own <= old.items() or own <= new.items()
    if number != signal.SIGKILL:
        assert left.keys() == new.keys() and not drafts_in("out")
    assert (rsnas(*command, "out").code, contents("out")) == (0, new)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_stop_while_tiling_keeps_one_whole_dataset(rsnas, town, tiles, number):
    shutil.copytree(tiles, "out")
    old = contents(tiles)
    command = ("tile", town / "town.tif", "--labels", town / "houses.gpkg", "--size", 32, "-o")
    tiling = start(
        *command, "out", "--overwrite", prelude="import signal as s; s.signal(2, lambda *_: 0)"
    )
    deadline, wanted = time.monotonic() + PATIENCE, random.Random(number).randrange(2, 60)
    while tiling.poll() is None and time.monotonic() < deadline:
        if sum(len(files) for _, _, files in os.walk("out")) - len(old) > wanted:
            tiling.send_signal(number)
            break
        time.sleep(0.01)
    assert "Traceback" not in finish(tiling)[2]
    recover(Path("out"), "dataset.json")
    if contents("out") != old:
        assert rsnas(*command, "unbroken").record
        assert contents("out") == contents("unbroken")


def _fill(folder, text):
    (folder / "tiles").mkdir(parents=True)
    for name in ("marker", "tiles/a", f"only-{text}"):
        (folder / name).write_text(text)


def _replace_folder():
    with atomic_folder(Path("out"), ["marker", "tiles", "only-old", "only-new"], True) as draft:
        _fill(draft, "new")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("fault", ["kill", "ctrl-c", "disk"])
def test_a_swap_that_stops_at_any_rename_loses_nothing(fault):
    for text in ("old", "new"):
        _fill(Path(text), text)
        Path(text, "notes").write_text("mine")
    for step in itertools.count():
        shutil.rmtree("out", ignore_errors=True)
        shutil.copytree("old", "out")
        if (child := os.fork()) == 0:
            _swap_with_fault(fault, step)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if fault == "kill":
            assert not Path("out/marker").exists() or contents("out") in map(
                contents, ["old", "new"]
            )
            recover(Path("out"), "marker")
        assert contents("out") in map(contents, ["old", "new"])
        if code == 0:
            break
    assert step > 6 and contents("out") == contents("new")


def _swap_with_fault(fault, step):
    """In a child process, which it ends."""
    count, rename, code = itertools.count(), Path.rename, 1

    def faulty(path, target):
        if next(count) == step:
            if fault == "disk":
                raise OSError(28, "No space left on device")
            signal.raise_signal(signal.SIGKILL if fault == "kill" else signal.SIGINT)
        return rename(path, target)

    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        Path.rename = faulty
        _replace_folder()
        code = 0
    finally:
        os._exit(code)


@contextmanager
def room_for(size):
    """A limit on the size of each file stands in for a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    "options",
    [
        ["segment", "--no-polygons"],
        ["segment", "--preview"],
        *(["segment", "-f", name] for name in ("geojson", "fgb", "shp", "parquet")),
        ["tile", "--whole"],
        ["tile", "--size", 256],
    ],
    ids=lambda options: " ".join(map(str, options)),
)
def test_a_full_disk_is_noticed_and_damages_nothing(rsnas, town, stub, options):
    command = [*options, town / "town.tif", "-o", "out", "--overwrite"]
    command += ["-m", stub] * (options[0] == "segment")
    assert rsnas(*command).record
    whole, sizes = contents("out"), [p.stat().st_size for p in Path("out").rglob("*.*")]
    for size in (min(sizes) - 9, max(sizes) // 2, max(sizes) - 9):
        with room_for(max(size, 0)):
            outcome = rsnas(*command)
        assert "cannot be written" in outcome.error and ".rsnas-" not in outcome.error
        assert contents("out") == whole and not drafts_in("out")


def test_a_dataset_is_not_replaced_by_the_scenes_that_still_fitted(rsnas, scenes):
    noise = np.random.default_rng(0).integers(0, 256, (3, 512, 512), np.uint8)
    command = (
        "tile",
        scenes[0],
        write_raster(Path("noise.tif"), noise),
        "-o",
        "out",
        "--overwrite",
    )
    assert rsnas(*command).code == 0
    whole = contents("out")
    with room_for(700_000):
        outcome = rsnas(*command)
    assert "cannot be written" in outcome.error and contents("out") == whole


def test_a_full_disk_keeps_the_earlier_csv(rsnas):
    model, image = stub_classifier(Path("m.onnx")), write_picture(Path("a.png"), "red")
    Path("a.csv").write_text("earlier")
    with room_for(90):
        outcome = rsnas("classify", image, "-m", model, "-o", "a.csv", "--overwrite")
    assert "a.csv: cannot be written" in outcome.error
    assert Path("a.csv").read_text() == "earlier"


def test_classify_never_loads_torch():
    model, image = stub_classifier(Path("m.onnx")), write_picture(Path("a.jpg"), "red")
    bar = "import sys; sys.modules.update(torch=None, pandas=None, matplotlib=None, dask=None)"
    code, (record,), stderr = finish(start("classify", image, "-m", model, prelude=bar))
    assert (code, record["label"], stderr) == (0, "red", "")
