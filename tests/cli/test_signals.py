"""What Ctrl-C, SIGTERM and SIGKILL leave behind: each result is either the old or the new."""

import itertools
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest

from rsnas.utils.atomic import atomic_folder, recover
from tests.helpers.builders import (
    draw_houses,
    street_plan,
    write_raster,
)
from tests.helpers.processes import (
    TIMEOUT_SECONDS,
    contents,
    finish,
    staging_paths_in,
    start,
)


@pytest.fixture
def scenes():
    """Six scenes in `in/`, with one to six houses."""
    return [
        write_raster(Path(f"in/城 {n}.tif"), draw_houses(96, 200, street_plan(96, 200)[:n]))
        for n in range(1, 7)
    ]


def _run_until_signal(signum, steps, *arguments):
    """Have a command signal itself as it opens, moves or removes its Nth file in `out`."""
    prelude = f"""
import itertools, os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
count = itertools.count()
def watch(event, arguments):
    if event.startswith(("open", "os.", "shutil.")) and ".rsnas" in str(arguments):
        if next(count) == {steps}:
            os.kill(os.getpid(), {int(signum)})
sys.addaudithook(watch)"""
    return finish(start(*arguments, prelude=prelude))


@pytest.mark.parametrize("module", ["typer", "numpy"])
def test_ctrl_c_during_an_import_prints_nothing(scenes, stub, module):
    prelude = (
        "import signal, sys; signal.signal(2, signal.default_int_handler)\n"
        f"sys.addaudithook(lambda e, a: e == 'import' and a[0] == '{module}' "
        "and signal.raise_signal(2))"
    )
    code, records, stderr = finish(start("segment", "in", "-m", stub, "-o", "out", prelude=prelude))
    assert (code in (130, -signal.SIGINT), records, stderr.strip()) == (True, [], "")


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_a_signal_at_a_random_moment_leaves_each_result_old_or_new(rsnas, scenes, stub, signum):
    for scene in scenes[3:]:
        scene.unlink()
    command = ("segment", "in", "-m", stub, "-f", "shp", "--preview", "--skip-existing", "-o")
    assert rsnas(*command, "out", "--min-area", 1000).code == 0
    assert rsnas(*command, "uninterrupted").code == 0
    old, new = contents("out"), contents("uninterrupted")
    code, _, stderr = _run_until_signal(
        signum, random.Random(signum).randrange(200), *command, "out"
    )
    assert (code, stderr.strip()) == (-signum if signum == signal.SIGKILL else 128 + signum, "")
    left = contents("out")
    for scene in scenes:
        own = {name: data for name, data in left.items() if name.startswith(scene.stem)}.items()
        assert own <= old.items() or own <= new.items()
    if signum != signal.SIGKILL:
        assert left.keys() == new.keys() and not staging_paths_in("out")
    assert (rsnas(*command, "out").code, contents("out")) == (0, new)


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGINT])
def test_a_signal_while_tiling_leaves_one_complete_dataset(rsnas, town, tiles, signum):
    shutil.copytree(tiles, "out")
    old = contents(tiles)
    command = ("tile", town / "town.tif", "--labels", town / "houses.gpkg", "--size", 32, "-o")
    tiling = start(
        *command, "out", "--overwrite", prelude="import signal as s; s.signal(2, lambda *_: 0)"
    )
    deadline = time.monotonic() + TIMEOUT_SECONDS
    wanted = random.Random(signum).randrange(2, 60)
    while tiling.poll() is None and time.monotonic() < deadline:
        if sum(len(files) for _, _, files in os.walk("out")) - len(old) > wanted:
            tiling.send_signal(signum)
            break
        time.sleep(0.01)
    assert "Traceback" not in finish(tiling)[2]
    recover(Path("out"), "dataset.json")
    if contents("out") != old:
        assert rsnas(*command, "uninterrupted").record
        assert contents("out") == contents("uninterrupted")


def _fill(folder, text):
    (folder / "tiles").mkdir(parents=True)
    for name in ("marker", "tiles/a", f"only-{text}"):
        (folder / name).write_text(text)


def _replace_folder():
    owned = ["marker", "tiles", "only-old", "only-new"]
    with atomic_folder(Path("out"), owned, overwrite=True) as staging:
        _fill(staging, "new")


def _commit_with_fault(fault, step):
    """Replace `out`, with a fault at the given rename, and end this child process."""
    count = itertools.count()
    rename = Path.rename
    code = 1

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


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("fault", ["kill", "ctrl-c", "disk"])
def test_an_atomic_commit_that_stops_at_any_rename_loses_nothing(fault):
    for text in ("old", "new"):
        _fill(Path(text), text)
        Path(text, "notes").write_text("mine")
    for step in itertools.count():
        shutil.rmtree("out", ignore_errors=True)
        shutil.copytree("old", "out")
        if (child := os.fork()) == 0:
            _commit_with_fault(fault, step)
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
