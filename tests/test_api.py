import dataclasses
import re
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
    api.segment("town.tif", "out", "stub.onnx", api.SegmentOptions(area="corner.gpkg"))
    assert geopandas.read_file("out/town.gpkg").area_m2.round().tolist() == [80]


def test_a_bad_input_is_a_record_and_a_bad_model_is_an_error():
    records = api.segment(iter(["lost.tif", Path("town.tif")]), "out", model="stub.onnx")
    assert [record["status"] for record in records] == ["failed", "ok"]
    with pytest.raises(api.RsnasError, match=r"lost\.onnx"):
        api.segment("town.tif", "out", "lost.onnx")


@pytest.mark.parametrize("options", [{"device": "gpu"}, {"vector_format": "kml"}, {"threads": 0}])
def test_an_unknown_choice_is_refused_before_any_work(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        api.segment("town.tif", "out", options=api.SegmentOptions(**options))
    assert not Path("out").exists()


def test_shards_count_from_one():
    with pytest.raises(api.UsageError, match="from 1 to N"):
        api.Shard(0, 8)


def test_segmenting_prints_nothing_and_leaves_torch_alone():
    script = "from rsnas import api; api.segment('town.tif', 'out'); import sys; "
    script += "sys.exit('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_the_manual_names_every_field_of_every_option():
    page = (Path(__file__).parents[1] / "docs/python.md").read_text()
    rows = re.findall(r"^\| `([A-Z]\w+)`.*?\| (.*) \|$", page, re.MULTILINE)
    assert len(rows) > 10
    for name, text in rows:
        fields = {field.name for field in dataclasses.fields(getattr(api, name))}
        assert set(re.findall(r"`(\w+)`", text)) == fields - {"scratch"}, name
