import shutil
from pathlib import Path

import geopandas
import numpy as np
import pytest
import shapely

from tests.helpers import gaofen_standins as standins
from tests.helpers.builders import draw_houses, street_plan, stub_model, write_raster
from tests.helpers.processes import bash, free_port, records_in

EXAMPLES = Path(__file__).parent.parent / "examples"
needs_jq = pytest.mark.skipif(not shutil.which("jq"), reason="jq is not installed")


@pytest.fixture
def scenes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for houses, suffix in ((1, "TIF"), (2, "tiff")):
        pixels = draw_houses(96, 96, street_plan(96, 96)[:houses])
        write_raster(Path(f"my scenes/{houses}.{suffix}"), pixels)
    return "my scenes", "out", "-m", stub_model(Path("stub.onnx"))


@needs_jq
def test_a_batch_gives_a_table_and_resumes(scenes):
    for status in ("ok", "skipped"):
        done = bash(EXAMPLES / "batch.sh", *scenes)
        assert (done.returncode, done.stderr) == (0, "")
        assert done.stdout == f"my scenes/1.TIF\t{status}\t1\nmy scenes/2.tiff\t{status}\t2\n"


def test_a_cluster_run(scenes):
    pytest.importorskip("distributed")
    patient = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "300s"}
    done = bash(EXAMPLES / "cluster.sh", *scenes, PORT=str(free_port()), **patient)
    assert done.returncode == 0, done.stderr
    assert [record["polygons"] for record in records_in(done.stdout)] == [1, 2]


@needs_jq
def test_raw_gf2_becomes_footprints_in_the_right_places(tmp_path):
    cameras, folder = standins.Cameras.synthetic(384), tmp_path / standins.NAME
    markers = standins.marker_package(folder, cameras, standins.hills, count=2)
    (tmp_path / "raw").mkdir()
    standins.pack(folder, tmp_path / "raw" / f"{standins.NAME}.tar.gz")
    # With heights 60 m off, the footprints would be metres from their places.
    dem = standins.write_dem(tmp_path / "dem.tif", cameras, lambda *at: standins.hills(*at) - 60)
    model = stub_model(tmp_path / "stub.onnx", pixel_size=(0.8, 0.8))
    arguments = (tmp_path / "raw", dem, tmp_path / "out", "--geoid", "60", "-m", model)
    done = bash(EXAMPLES / "gf2_footprints.sh", *arguments)
    assert done.returncode == 0, done.stderr
    found = geopandas.read_file(done.stdout.strip())
    places = geopandas.GeoSeries(shapely.points(*markers), crs=4326).to_crs(found.crs)
    assert np.max([found.centroid.distance(place).min() for place in places]) < 1.5
