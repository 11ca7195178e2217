"""Run the commands of the README and the manual as written, but briefly and on synthetic files."""

import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import shapely
from typer.testing import CliRunner

from rsnas.cli.main import app
from rsnas.datasets.classes import classes_from_names
from tests.helpers import gaofen_standins as standins
from tests.helpers.builders import (
    LEFT,
    draw_houses,
    ground_box,
    north_up,
    street_plan,
    stub_model,
    write_polygons,
    write_raster,
)
from tests.helpers.classifiers import painted, write_picture
from tests.helpers.processes import bash, records_in

ROOT = Path(__file__).parent.parent
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
# Set-up, benchmarks, and Dask and torchrun, whose own tests start the processes that they need.
NOT_RUN = re.compile(r"^(make|pip|source|cd|python|dask|torchrun) |^examples/train_|--scheduler")
# These options replace any budget, and keep timm from downloading weights.
BRIEFLY = {
    "finetune": ["--epochs", "1"],
    "search": ["--epochs", "1", "--crop-size", "32"],
    "train": ["--epochs", "1", "--crop-size", "64", "--batch-size", "4", "--no-pretrained"],
}


def page_id(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page, language):
    return re.findall(f"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [line for line in lines if shlex.split(line, True) and not NOT_RUN.search(line)]


def write_town():
    boxes = street_plan(192, 192)
    pixels = draw_houses(192, 192, boxes)
    pixels += np.random.default_rng(0).integers(0, 20, pixels.shape, np.uint8)
    for stem in ("town", "other", "fields", "2023", "2025", "scenes/a", "sheets/west"):
        write_raster(Path(f"{stem}.tif"), pixels)
    write_raster(Path("sheets/east.tif"), pixels, transform=north_up(left=LEFT + 96))
    write_polygons("footprints.geojson", [ground_box(*box) for box in boxes], to_crs=4326)
    write_polygons("district.gpkg", [ground_box(100, 20, 300, 150)])


def write_class_folders(folder):
    for index in range(12):
        color = ("red", "green")[index % 2]
        write_picture(Path(folder, color, f"{index}.png"), color)


def write_classification_files():
    write_class_folders("dataset")
    write_class_folders("images")
    write_raster(Path("scene.tif"), painted([["red", "green"]]))
    write_picture(Path("chips/a.png"), "grey", (64, 64))
    write_raster(Path("sentinel2.tif"), painted([["grey", "blue"]], 64), transform=north_up(10))


def write_architecture_files():
    write_class_folders("scenes")
    labels = np.zeros((3, 64, 64), np.uint8)
    labels[0, :32] = labels[2, 32:] = 255
    for index in range(4):
        write_raster(Path(f"gid/images/{index}.tif"), labels // 2 + np.uint8(index), None)
        write_raster(Path(f"gid/labels/{index}.png"), labels, None)


def write_gaofen_files():
    name = "GF2_PMS1_E116.4_N39.9_20200510_L1A0004793969"
    cameras, folder = standins.Cameras.synthetic(384), Path(standins.NAME)
    longitudes, latitudes = standins.marker_package(folder, cameras, standins.hills, count=2)
    standins.pack(folder, Path(f"{name}.tar.gz"))
    standins.write_dem(Path("srtm.tif"), cameras, standins.hills)
    area = shapely.multipoints(shapely.points(longitudes, latitudes)).envelope.buffer(1e-4)
    write_polygons("town.gpkg", [area], crs=4326)


def write_segmentation_files():
    write_town()
    run("rsnas tile town.tif --labels footprints.geojson -o tiles/")
    stub_model(Path("cover.onnx"), kind="cover", classes=classes_from_names(["a", "b", "c"]))
    stub_model(Path("model.onnx"))


def write_training_files():
    write_segmentation_files()
    for place in ("north", "south"):
        shutil.copytree("tiles", place)


def write_fine_tuning_files():
    write_town()
    boxes = [ground_box(*box) for box in street_plan(192, 192)]
    write_polygons("corner.gpkg", boxes[:18])
    write_polygons("missed.gpkg", boxes[:2])
    write_polygons("wrong.gpkg", [boxes[2].centroid])


def write_export_files():
    write_segmentation_files()
    run("rsnas train tiles/ -o run/")


# What a page's commands expect to find, by the page's stem. Other pages get the segmentation files.
FILE_WRITERS = {
    "architectures": write_architecture_files,
    "classification": write_classification_files,
    "export": write_export_files,
    "fine-tuning": write_fine_tuning_files,
    "gaofen": write_gaofen_files,
    "training": write_training_files,
}


def invoke(arguments):
    """Run rsnas in this process, check that every input succeeded, and return the records."""
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, f"{shlex.join(arguments)}\n{result.stderr}"
    records = records_in(result.stdout)
    assert {record["status"] for record in records} == {"ok"}
    return records


def run(line):
    """Run a line of the manual, with a short budget in place of its own."""
    words = shlex.split(line, comments=True)
    # Lines of one block may be alternatives, with the same output.
    output = Path(words[words.index("-o") + 1]) if "-o" in words else None
    if output and output.exists():
        shutil.rmtree(output) if output.is_dir() else output.unlink()
    if words[0] != "rsnas" or re.search(r"[|*$]", line):
        done = bash("-c", line, SLURM_ARRAY_TASK_ID="1")
        assert done.returncode == 0, f"{line}\n{done.stderr}"
        assert done.stdout
        return
    if "--time" in words:
        del words[words.index("--time") : words.index("--time") + 2]
    invoke(words[1:] + BRIEFLY.get(words[1], []))


@pytest.mark.parametrize(
    "page", [page for page in MANUAL if commands(page) and page != TUTORIAL], ids=page_id
)
def test_the_commands_of_a_page_run_in_their_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FILE_WRITERS.get(page.stem, write_segmentation_files)()
    for line in commands(page):
        if "jq" not in line.split() or shutil.which("jq"):
            run(line)


def test_the_tutorial_runs_as_written_and_prints_records_like_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples/draw_town.py"))["main"](tmp_path)
    shown_records = map(json.loads, blocks(TUTORIAL, "json"))
    for line, shown in zip(commands(TUTORIAL), shown_records, strict=True):
        (record,) = invoke(shlex.split(line)[1:])
        # Whether export takes int8, and so reports on it, depends on the CPU.
        assert shown.keys() <= record.keys() or "int8_not_used" in record, line
    assert record["iou"]["building"] == pytest.approx(shown["iou"]["building"], abs=0.05)


def test_the_examples_of_the_python_guide_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_town()
    exec("".join(blocks(ROOT / "docs/guides/python.md", "python")), {})
    printed = capsys.readouterr().out
    assert printed.splitlines()[0].endswith("buildings in out/town.gpkg")
    assert 0 <= float(re.search("building IoU: (.*)", printed)[1]) <= 1
    assert "failed: missing.tif" in printed
    assert "town.tif: 0%" in printed


@pytest.mark.parametrize("page", sorted({*MANUAL, *ROOT.glob("*.md")}), ids=page_id)
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_readme_links_to_every_page_of_the_manual():
    readme = (ROOT / "README.md").read_text()
    assert [page_id(page) for page in MANUAL[1:] if f"({page_id(page)})" not in readme] == []
