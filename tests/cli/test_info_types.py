"""`rsnas info`: each type of input that it describes, and the system report."""

import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.helpers.builders import LEFT, TOP, UTM, ground_box, write_polygons

MODELS = Path(__file__).parents[2] / "rsnas/models"


def test_info_describes_a_scene_dataset_run_model_and_architecture(rsnas, town, tiles, run, model):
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


@pytest.mark.parametrize("name", ["a.gpkg", "a.geojson", "a.shp", "a.fgb"])
def test_a_vector_file_is_not_called_a_damaged_image(rsnas, name):
    layer = write_polygons(Path(name), [ground_box(0, 0, 9, 9)])
    assert rsnas("info", layer).error.startswith(f"{name}: is a vector file")


def test_the_system_report_names_versions_but_no_path(rsnas):
    record = rsnas("info", "--system").record
    assert record["packages"]["rasterio"] == version("rasterio")
    assert sys.prefix not in str(record)
    assert rsnas("info", "--system", "rbpc").code == 2


def test_without_an_input_each_bundled_file_is_listed(rsnas):
    files = {path.stem: path.stat().st_size for path in MODELS.glob("*.onnx")}
    records = rsnas("info").records
    assert {record["input"]: record["bytes"] for record in records} == files
    assert all(record["imagery"] and record["scores"] for record in records)
    assert rsnas("info", "--classes", 3).code == 2
    assert rsnas("info", "-", stdin="").records == []


def test_a_folder_with_the_name_of_a_bundled_model_is_described_as_the_folder(rsnas, scene):
    Path("buildings").mkdir()
    scene.rename("buildings/town.tif")
    assert rsnas("info", "buildings/").record["type"] == "scene"
