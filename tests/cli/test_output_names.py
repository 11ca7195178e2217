"""What outputs are named, who may read them, and how names and numbers are printed."""

import os
import stat
import sys
from contextlib import suppress
from pathlib import Path

import geopandas
import pytest

from rsnas.batch.names import output_stems
from rsnas.errors import RsnasError
from rsnas.results.info import SceneInfo
from rsnas.utils.atomic import scratch_folder, staged_files
from rsnas.utils.paths import as_source
from tests.helpers.builders import draw_houses, street_plan, write_raster
from tests.helpers.processes import start

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs any file name, and a pty")


def write_scene(name, houses):
    scene = write_raster(Path("scene.tif"), draw_houses(96, 200, street_plan(96, 200)[:houses]))
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return scene.rename(name)


def count_polygons(path):
    return len(geopandas.read_file(path))


@pytest.mark.parametrize("shards", [[[]], [["--shard", "1/2"], ["--shard", "2/2"]]])
def test_scenes_of_one_name_in_several_folders_go_in_one_batch(rsnas, stub, shards):
    for houses, name in enumerate(["2023/ortho.tif", "2024/ortho.tif", "2024/other.tif"], 1):
        write_scene(f"in/{name}", houses)
    command = ("segment", "in", "-m", stub, "-o", "out")
    records = [record for shard in shards for record in rsnas(*command, *shard).records]
    expected = {"out/2023_ortho.gpkg": 1, "out/2024_ortho.gpkg": 2, "out/other.gpkg": 3}
    assert {r["vectors"]: count_polygons(r["vectors"]) for r in records} == expected
    assert {r["status"] for r in rsnas(*command, "--skip-existing").records} == {"skipped"}


@pytest.mark.parametrize(
    ("inputs", "stems"),
    [
        (["a.tif", "b/a.tif"], ["a", "b_a"]),
        (["x/1/rgb/a.tif", "x/2/rgb/A.png"], ["1_rgb_a", "2_rgb_A"]),
        (["/mnt/disk/1/a.tif", "../2/a.tif"], ["1_a", "2_a"]),
        (["https://h/1/a.tif?key=x", "https://h/2/a.tif?key=y"], ["1_a", "2_a"]),
        (["b/a.tif", "b/../b/a.png"], ["a", "a"]),
    ],
)
def test_a_stem_gains_only_the_folders_that_tell_inputs_apart(inputs, stems):
    assert output_stems(list(map(as_source, inputs))) == stems


@pytest.mark.parametrize("name", ["buildings.gpkg", "maps/buildings.geojson"])
def test_the_output_can_name_the_layer_of_one_scene(rsnas, stub, name):
    command = ("segment", write_scene("a.tif", 3), "-m", stub, "-o", name)
    record = rsnas(*command).record
    assert (record["vectors"], count_polygons(name)) == (name, 3)
    assert Path(record["mask"]) == Path(name).with_suffix(".mask.tif")
    assert "--overwrite" in rsnas(*command).error
    assert rsnas(*command, "--skip-existing").record["status"] == "skipped"


@pytest.mark.parametrize(
    ("command", "remedy"),
    [
        ("segment a.tif b.tif -o x.gpkg", "--mosaic"),
        ("segment a.tif -o x.gpkg -f shp", "contradicts"),
        ("segment a.tif -o x.gpkg --no-polygons", "--no-polygons does not apply"),
        ("segment a.tif -o x.tif", "-o FOLDER"),
        ("tile a.tif --whole -o x.tif", "-o FOLDER"),
        ("classify a.tif -m m.onnx --grid -o x.gpkg", "-o FOLDER"),
        ("search set -o x.json", "-o FOLDER"),
        ("train set -o x.onnx", "rsnas export"),
    ],
)
def test_no_folder_is_made_under_the_name_of_a_file(rsnas, command, remedy):
    outcome = rsnas(*command.split())
    assert (outcome.code, remedy in outcome.stderr) == (2, True)
    assert not list(Path().iterdir())


@on_linux
@pytest.mark.parametrize("layer", ["geojson", "fgb", "shp"])
def test_a_name_with_a_newline_gets_its_own_layer(rsnas, stub, layer):
    for houses, name in enumerate(["newline", "new\nline", "new\tline", "new\rline"], 1):
        scene = write_scene(f"{name}.tif", houses)
        record = rsnas("segment", scene, "-m", stub, "-f", layer, "-o", "out").record
        assert record["vectors"] == f"out/{name}.{layer}"
    assert count_polygons(f"out/newline.{layer}") == 1
    scores = rsnas("evaluate", f"out/new\rline.{layer}", "--truth", "out/new\rline.mask.tif")
    assert scores.record["objects"]["hits"] == 4


def test_a_commit_never_replaces_a_file_that_it_did_not_declare():
    Path("other").write_text("mine")
    with pytest.raises(RsnasError, match="other"), staged_files(Path(), ["own"]) as staging:
        (staging / "other").write_text("new")
    assert Path("other").read_text() == "mine"


@on_linux
def test_control_characters_in_names_never_reach_the_terminal(rsnas, stub):
    import pty

    scene = write_scene("a\x1b]0;title\x07.tif", 1)
    assert "lost\\n\\x1b[2J.tif: no such" in rsnas("info", "lost\n\x1b[2J.tif").error
    terminal, device = pty.openpty()
    arguments = ("segment", "-vv", scene, "lost\x07.tif", "-m", stub, "-o", "out")
    process = start(*arguments, stdout=device, stderr=device)
    os.close(device)
    shown = b""
    with suppress(OSError):  # Linux ends the output with an error
        while chunk := os.read(terminal, 4096):
            shown += chunk
    os.close(terminal)
    assert process.wait() == 1
    assert b"segmenting a\\x1b]0;title\\x07.tif" in shown
    assert b"\x07" not in shown


def test_a_record_holds_null_for_a_number_that_json_lacks(rsnas, monkeypatch):
    nan, inf = float("nan"), float("inf")
    fields = {"width": 1, "height": 1, "bands": (), "dtype": "", "crs": None, "pixel_size": None}
    record = SceneInfo(input="a", bounds=(0.1, nan, inf, 1), value_range={"low": [-inf]}, **fields)
    monkeypatch.setattr("rsnas.commands.info.info", lambda *_: [record])
    printed = rsnas("info", "a").record
    assert (printed["bounds"], printed["values"]) == ([0.1, None, None, 1], {"low": [None]})


def test_outputs_are_staged_with_the_permissions_of_an_ordinary_folder():
    """On Windows, a file keeps the permissions of the folder that it was made in."""
    Path("ordinary").mkdir()
    expected = stat.S_IMODE(Path("ordinary").stat().st_mode)
    with staged_files(Path("out"), ["a"]) as staging, scratch_folder(staging / "a"):
        assert {stat.S_IMODE(path.stat().st_mode) for path in Path("out").rglob("*")} == {expected}
        (staging / "a").touch()
