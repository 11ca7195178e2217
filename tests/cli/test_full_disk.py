"""A full disk is reported, and leaves the earlier outputs as they were."""

import resource
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from tests.helpers.builders import (
    draw_houses,
    street_plan,
    write_raster,
)
from tests.helpers.classifiers import stub_classifier, write_picture
from tests.helpers.processes import (
    contents,
    staging_paths_in,
)


@contextmanager
def file_size_limit(size):
    """Limit the size of each file in bytes, which stands in for a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        # A module that is first imported now would be cached cut short.
        with mock.patch("sys.dont_write_bytecode", new=True):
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
def test_a_full_disk_is_reported_and_keeps_the_earlier_outputs(rsnas, town, stub, options):
    command = [*options, town / "town.tif", "-o", "out", "--overwrite"]
    if options[0] == "segment":
        command += ["-m", stub]
    assert rsnas(*command).record
    whole = contents("out")
    sizes = [path.stat().st_size for path in Path("out").rglob("*.*")]
    for size in (min(sizes) - 9, max(sizes) // 2, max(sizes) - 9):
        with file_size_limit(max(size, 0)):
            outcome = rsnas(*command)
        assert "cannot be written" in outcome.error and ".rsnas-" not in outcome.error
        assert contents("out") == whole and not staging_paths_in("out")


def test_a_full_disk_does_not_replace_a_dataset_by_a_partial_one(rsnas):
    small = write_raster(Path("small.tif"), draw_houses(96, 200, street_plan(96, 200)[:1]))
    noise = np.random.default_rng(0).integers(0, 256, (3, 512, 512), np.uint8)
    command = ("tile", small, write_raster(Path("noise.tif"), noise), "-o", "out", "--overwrite")
    assert rsnas(*command).code == 0
    whole = contents("out")
    with file_size_limit(700_000):
        outcome = rsnas(*command)
    assert "cannot be written" in outcome.error and contents("out") == whole


def test_a_full_disk_is_not_blamed_on_the_dataset_or_the_model(rsnas, tiles, stub):
    for command in (("train", tiles, "--epochs", 1, "-o", "run"), ("export", stub, "-o", "a.onnx")):
        with file_size_limit(90):
            outcome = rsnas(*command)
        assert "cannot be written" in outcome.error and str(command[1]) not in outcome.error


def test_a_full_disk_keeps_the_earlier_csv(rsnas):
    model = stub_classifier(Path("m.onnx"))
    image = write_picture(Path("a.png"), "red")
    Path("a.csv").write_text("earlier")
    with file_size_limit(90):
        outcome = rsnas("classify", image, "-m", model, "-o", "a.csv", "--overwrite")
    assert "a.csv: cannot be written" in outcome.error
    assert Path("a.csv").read_text() == "earlier"
