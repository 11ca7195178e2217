"""Scenes that are read over HTTP, from a server on the loopback address."""

import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from rsnas import api
from rsnas.utils.paths import as_source
from tests.helpers.builders import draw_houses, read_band, street_plan, write_raster

SECRET = "sig=s3cr3t//s3cr3t/./s3cr3t.x"
NOISE = np.random.default_rng(0).integers(0, 20, (3, 1100, 1100), np.uint8)
PIXELS = draw_houses(1100, 1100, street_plan(1100, 1100, step=200)) + NOISE


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The server has a process of its own, because GDAL may hold the GIL while it waits."""
    folder = tmp_path_factory.mktemp("site")
    write_raster(folder / "old town.v2.tif", PIXELS, driver="COG", compress="deflate")
    (folder / "login.tif").write_text("<html>Please log in</html>")
    command = [
        sys.executable,
        Path(__file__).parents[1] / "helpers/range_server.py",
        folder,
        SECRET,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        port = int(server.stdout.readline())
        yield f"http://127.0.0.1:{port}"
        server.terminate()


@pytest.fixture(autouse=True)
def _fast_retries_without_proxy(monkeypatch):
    monkeypatch.setenv("GDAL_HTTP_RETRY_DELAY", "0.01")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def test_a_signed_url_works_and_its_signature_is_written_nowhere(rsnas, stub, site, town):
    public = f"{site}/signed/old%20town.v2.tif"
    url = f"{public}?{SECRET}"
    outcomes = [
        rsnas("info", url),
        rsnas("segment", url, "-m", stub, "-o", "out"),
        rsnas("tile", url, "--labels", town / "houses.gpkg", "-o", "tiles"),
        rsnas("tile", "-", "--whole", "-o", "whole", stdin=f"{url}\r\n"),
    ]
    assert [outcome.record["input"] for outcome in outcomes] == [public] * 4
    assert outcomes[0].record["pixel_size"] == [0.5, 0.5]
    assert (read_band("out/old town.v2.mask.tif") == (PIXELS[0] > 120)).all()
    assert (read_band("whole/old town.v2.tif") == PIXELS[0]).all()
    assert "s3cr3t" not in repr(outcomes)
    for file in filter(Path.is_file, Path().rglob("*")):
        assert b"s3cr3t" not in bytes(file) + file.read_bytes()


def test_skip_existing_ignores_a_new_url_signature(rsnas, site):
    command = ("tile", "--whole", "-o", "out", "--skip-existing")
    for signature, status in (("one", "ok"), ("two", "skipped")):
        outcome = rsnas(*command, f"{site}/open/old town.v2.tif?sig={signature}")
        assert outcome.record["status"] == status


def test_a_request_to_a_busy_server_is_retried(rsnas, stub, site):
    assert rsnas("segment", f"{site}/busy/old town.v2.tif", "-m", stub, "-o", "out").record
    assert (read_band("out/old town.v2.mask.tif") == (PIXELS[0] > 120)).all()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("open/missing.tif", "answered 404"),
        ("signed/old town.v2.tif", "answered 403"),
        ("down/old town.v2.tif", "answered 503"),
        ("open/login.tif", "not a GeoTIFF"),
        ("dying/old town.v2.tif", "not read to the end"),
        ("cut/old town.v2.tif", "not read to the end"),
        ("mute/old town.v2.tif", "cannot reach the server"),
        ("whole/old town.v2.tif", "byte ranges"),
    ],
)
def test_a_bad_url_fails_alone_with_its_secrets_redacted(
    rsnas, stub, site, town, capfd, name, cause
):
    url = f"{site.replace('//', '//me:s3cr3t@')}/{name}?old=s3cr3t/s3cr3t"
    outcome = rsnas("segment", url, town / "town.tif", "-m", stub, "-o", "out")
    assert re.match(f"{site}/{name}: .*{cause}", outcome.error)
    assert outcome.records[1]["status"] == "ok"
    assert "s3cr3t" not in repr(outcome) + capfd.readouterr().err
    assert {path.name for path in Path("out").glob("[!.]*")} == {"town.mask.tif", "town.gpkg"}


def test_a_signature_that_expires_in_mid_read_is_named_as_the_cause(rsnas, stub, site):
    url = f"{site}/expiring/old town.v2.tif?{SECRET}"
    outcome = rsnas("segment", url, "-m", stub, "-o", "out")
    assert "answered 403; renew its signature" in outcome.error
    assert "s3cr3t" not in repr(outcome)


def test_only_scenes_are_read_by_url(rsnas, site, town):
    labels = f"{site}/open/a.gpkg?{SECRET}"
    error = rsnas("tile", town / "town.tif", "--labels", labels, "-o", "tiles").error
    assert error.startswith(f"{site}/open/a.gpkg: only scenes")


def test_a_drive_letter_is_local_and_a_url_keeps_both_slashes(rsnas):
    local = r"C:\a b\é.tif"
    assert rsnas("info", local).error == f"{local}: no such file; check the path"
    if sys.platform != "win32":
        write_raster(Path("a.tif"), NOISE[:, :9, :9]).rename(local)
        assert rsnas("info", local).record["width"] == 9
    # As it travels to a worker.
    url = pickle.loads(pickle.dumps(as_source("https://host.invalid/a//b.tif?x=1")))
    assert (str(url), url.name) == ("https://host.invalid/a//b.tif", "b.tif")
    assert url.address == "https://host.invalid/a//b.tif?x=1"


def test_the_api_takes_a_signed_url_as_text(site):
    public = f"{site}/signed/old%20town.v2.tif"
    (record,) = api.info(f"{public}?{SECRET}")
    assert (record["input"], record["width"]) == (public, 1100)
