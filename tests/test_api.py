"""`rsnas.api`: the commands as typed functions."""

import json
import subprocess
import sys
from pathlib import Path

import geopandas
import pytest

from rsnas import api
from tests.helpers.builders import draw_houses, ground_box, stub_model, write_polygons, write_raster

HOUSES = [(6, 6, 26, 22), (60, 60, 80, 76)]


@pytest.fixture(autouse=True)
def _town(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_raster(Path("town.tif"), draw_houses(96, 96, HOUSES))
    stub_model(Path("stub.onnx"))


def test_text_serves_for_every_path_and_the_work_is_done_on_return():
    write_polygons("corner.gpkg", [ground_box(0, 0, 40, 40)])
    api.segment("town.tif", "out", "stub.onnx", aoi="corner.gpkg")
    assert geopandas.read_file("out/town.gpkg").area_m2.round().tolist() == [80]


def test_a_record_has_typed_fields_and_is_the_json_object():
    (record,) = api.segment("town.tif", "out", "stub.onnx")
    assert isinstance(record, api.SegmentResult)
    assert (record.polygons, record.vectors, record.warnings) == (2, "out/town.gpkg", [])
    assert json.loads(json.dumps(record))["area_m2"]["building"] == 160
    assert "preview" not in record


def test_a_skipped_record_equals_the_earlier_one():
    first, again = (api.segment("town.tif", "out", "stub.onnx", skip_existing=True) for _ in "12")
    assert (first[0].status, again[0].status) == ("ok", "skipped")
    assert (again[0].area_m2, again[0].notes) == (first[0].area_m2, first[0].notes)


def test_a_bad_input_is_a_record_and_a_bad_model_is_an_error():
    lost, found = api.segment(iter(["lost.tif", Path("town.tif")]), "out", model="stub.onnx")
    assert isinstance(lost, api.Failure)
    assert (lost["status"], found["status"]) == ("failed", "ok")
    with pytest.raises(api.RsnasError, match=r"lost\.onnx"):
        api.segment("town.tif", "out", "lost.onnx")


@pytest.mark.parametrize(
    "options",
    [
        {"device": "gpu"},
        {"format": "kml"},
        {"threads": 0},
        {"threads": 10_000},
        {"shard": (0, 8)},
        {"outptu": 3},
    ],
)
def test_a_wrong_keyword_is_refused_before_any_work(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        api.segment("town.tif", "out", **options)
    assert not Path("out").exists()


def test_the_api_has_the_limits_of_the_command_line():
    with pytest.raises(ValueError, match="batch_size"):
        api.train("tiles", "run", batch_size=1)
    with pytest.raises(ValueError, match="val_share"):
        api.tile("town.tif", "tiles", labels="houses.gpkg", val_share=0.99)
    with pytest.raises(api.UsageError, match="--time or --epochs"):
        api.train("tiles", "run", time="1m", epochs=3)


def test_segmenting_prints_nothing_and_leaves_torch_alone():
    script = "from rsnas import api; api.segment('town.tif', 'out'); import sys; "
    script += "sys.exit('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
