"""`--shard`: dividing a batch between independent processes."""

from pathlib import Path

import pytest

from tests.helpers.builders import (
    draw_houses,
    write_raster,
)
from tests.helpers.classifiers import stub_classifier


def write_scene(name):
    return write_raster(Path(name), draw_houses(64, 128, [(4, 8, 24, 28)]))


def test_shards_are_disjoint_and_complete_whatever_the_order(rsnas, stub):
    names = [str(write_scene(name)) for name in ("x/a.tif", "b.tif", "c.tif", "d.tif", "e.tif")]
    clash = str(write_scene("x/A.tiff"))
    shards = [
        rsnas("segment", *order, clash, "-m", stub, "-o", "out", "--shard", f"{index}/3").records
        for index, order in enumerate([names, names[::-1], sorted(names)], 1)
    ]
    found = sorted((record["input"], record["status"]) for shard in shards for record in shard)
    assert found == sorted([(name, "ok") for name in names] + [(clash, "failed")])
    assert [len(shard) for shard in shards] == [3, 2, 1]
    empty = rsnas("tile", *names, "--whole", "-o", "out", "--shard", "9/9")
    assert (empty.code, empty.records) == (0, [])
    model = stub_classifier(Path("m.onnx"))
    parts = [rsnas("classify", *names, "-m", model, "--shard", f"{i}/2").records for i in (1, 2)]
    assert all(parts)
    assert sorted(record["input"] for part in parts for record in part) == sorted(names)


@pytest.mark.parametrize(
    "arguments",
    [
        ["segment", "--shard", "0/4"],
        ["segment", "--shard", "5/4"],
        ["segment", "--shard", "/4"],
        ["segment", "--shard", "1/2", "--mosaic"],
        ["tile", "--shard", "1/2"],
    ],
)
def test_an_invalid_shard_is_a_usage_error(rsnas, arguments):
    outcome = rsnas(*arguments, "a.tif", "-o", "out")
    assert (outcome.code, "--shard" in outcome.stderr) == (2, True)
