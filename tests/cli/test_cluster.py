"""`--scheduler`, on a real Dask cluster on the loopback address."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.helpers.builders import (
    draw_houses,
    ground_box,
    street_plan,
    write_polygons,
    write_raster,
)
from tests.helpers.classifiers import COLORS, stub_classifier, write_picture
from tests.helpers.processes import (
    TIMEOUT_SECONDS,
    contents,
    finish,
    free_port,
    staging_paths_in,
    start,
)

pytest.importorskip("distributed")

LOOPBACK_ONLY = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


class LocalCluster:
    """A scheduler and workers, whose working directory differs from that of the tests."""

    def __init__(self, folder):
        self._folder = folder
        self.workers = []
        port = free_port()
        self.address = f"tcp://127.0.0.1:{port}"
        self.scheduler = self._dask("scheduler", "--port", str(port))

    def add_worker(self):
        options = ("--nthreads", "2", "--no-nanny", "--local-directory", self._folder)
        self.workers.append(self._dask("worker", self.address, *options))

    def close(self):
        for process in (*self.workers, self.scheduler):
            process.kill()
            process.wait()

    def _dask(self, *arguments):
        command = [Path(sys.executable).with_name("dask"), *arguments, *LOOPBACK_ONLY]
        # By default, a fetch from the killed worker is tried for 30 s before the task is run again.
        short_timeout = os.environ | {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "5s"}
        return subprocess.Popen(
            command, cwd=self._folder, env=short_timeout, stderr=subprocess.DEVNULL
        )


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = LocalCluster(tmp_path_factory.mktemp("cluster"))
    try:
        cluster.add_worker()
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", int(cluster.address.rpartition(":")[2]))):
                    break
            time.sleep(0.1)
        yield cluster
    finally:
        cluster.close()


@pytest.fixture
def inputs(stub):
    for number in range(4):
        pixels = draw_houses(192, 192, street_plan(192, 192)[number:])
        write_raster(Path(f"in/{number}.tif"), pixels)
        write_raster(Path(f"labels/{number}.tif"), (pixels[0] > 99).astype("uint8"))
    Path("in/0-bad.tif").symlink_to("unmounted.tif")
    shutil.copy("in/1.tif", "in/1.tiff")
    write_polygons(Path("houses.gpkg"), [ground_box(*box) for box in street_plan(192, 192)])
    shutil.copy(stub, "stub.onnx")
    stub_classifier(Path("colours.onnx"))


@pytest.mark.parametrize(
    "command",
    [
        "segment in -m stub.onnx --aoi houses.gpkg -o out",
        "segment in/2.tif in/3.tif -m stub.onnx --mosaic -o out",
        "tile in/0-bad.tif in/1.tif in/1.tiff in/2.tif --labels houses.gpkg -o out",
        "tile in/2.tif in/3.tif --labels labels -o out",
        "tile in --whole -o out",
        "classify in -m colours.onnx --grid -o out",
        "classify in images -m colours.onnx -o out/labels.csv",
    ],
)
def test_a_cluster_gives_the_same_records_and_files_as_a_local_run(rsnas, cluster, inputs, command):
    if "images" in command:
        for number in range(300):
            write_picture(Path(f"images/{number}.png"), list(COLORS)[number % 7], (4, 4))
    local = rsnas(*command.split())
    Path("out").rename("local")
    remote = rsnas(*command.split(), "--scheduler", cluster.address)
    assert "ok" in [record["status"] for record in remote.records], remote.stderr
    for record in (*local.records, *remote.records):
        record.pop("seconds", None)
    assert (remote.code, remote.records) == (local.code, local.records)
    assert contents("out") == contents("local")


def test_a_batch_completes_after_a_worker_is_killed(rsnas, cluster, inputs):
    for number in range(6):
        shutil.copy("in/2.tif", f"in/copy-{number}.tif")
    command = ("segment", *sorted(Path("in").glob("[2c]*")), "-m", "stub.onnx", "-o")
    assert rsnas(*command, "local").code == 0
    # The worker blocks on this pipe, in mid-scene, until it is killed.
    os.mkfifo("in/copy-4.tif.msk")
    batch = start(*command, "out", "--scheduler", cluster.address)
    deadline = time.monotonic() + TIMEOUT_SECONDS
    pipe = None
    while pipe is None:
        assert batch.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)
        with suppress(OSError):  # until there is a reader
            pipe = os.open("in/copy-4.tif.msk", os.O_WRONLY | os.O_NONBLOCK)
    cluster.workers[0].kill()
    cluster.workers[0].wait()
    os.close(pipe)
    Path("in/copy-4.tif.msk").unlink()
    cluster.add_worker()
    code, records, stderr = finish(batch)
    assert (code, [record["status"] for record in records]) == (0, ["ok"] * 7), stderr
    assert contents("out") == contents("local") and not staging_paths_in("out")
    again = rsnas(*command, "out", "--scheduler", cluster.address, "--skip-existing")
    assert {record["status"] for record in again.records} == {"skipped"}


def test_an_unreachable_scheduler_is_reported_in_one_line(inputs):
    short_timeout = os.environ | {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "1s"}
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed_port.getsockname()[1]}"
        code, _, stderr = finish(
            start("tile", "in", "-o", "out", "--scheduler", address, env=short_timeout)
        )
    assert (code, stderr.count("\n"), "no Dask scheduler answers" in stderr) == (1, 1, True)
    assert not Path("out").exists()


@pytest.mark.parametrize("address", ["foo://127.0.0.1:0", "127.0.0.1", "127.0.0.1:port"])
def test_a_malformed_scheduler_address_is_a_usage_error(rsnas, inputs, address):
    assert rsnas("tile", "in", "-o", "out", "--scheduler", address).code == 2


def test_the_error_without_dask_names_the_extra_to_install(rsnas, inputs, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    command = ("segment", "in", "-m", "stub.onnx", "-o", "out", "--scheduler")
    assert "rsnas[cluster]" in rsnas(*command, "127.0.0.1:0").error
    assert rsnas(*command, "").code == 2
