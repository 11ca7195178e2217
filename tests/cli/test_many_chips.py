"""A batch of many small scenes, which is shared among processes."""

import signal
import sys
from pathlib import Path

from tests.helpers.builders import draw_houses, street_plan, write_raster
from tests.helpers.processes import contents, finish, start


def write_chips(count):
    Path("chips").mkdir()
    for index in range(count):
        houses = street_plan(64, 64)[: index % 4]
        write_raster(Path(f"chips/{index:03}.tif"), draw_houses(64, 64, houses))


def test_workers_give_the_records_and_files_of_one_process(rsnas, stub):
    write_chips(32)
    Path("chips/007.tif").write_text("damaged")
    options = ["chips", "-m", stub, "--threads"]
    shared = rsnas("segment", *options, 2, "-o", "shared").records
    alone = rsnas("segment", *options, 1, "-o", "alone").records

    assert "rsnas.batch.processes" in sys.modules
    assert [record["input"] for record in shared] == [f"chips/{i:03}.tif" for i in range(32)]
    counts = [None if index == 7 else index % 4 for index in range(32)]
    assert [record.get("polygons") for record in shared] == counts
    assert shared[7] == alone[7]
    assert contents("shared") == contents("alone")


def test_an_interrupted_batch_leaves_only_whole_results(stub):
    write_chips(100)
    # A background job ignores Ctrl-C.
    prelude = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    process = start("segment", "chips", "-m", stub, "--threads", 2, "-o", "out", prelude=prelude)
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    code, _, stderr = finish(process)

    assert (code, stderr) == (130, "")
    masks = list(Path("out").glob("*.mask.tif"))
    assert len(masks) == len(list(Path("out").glob("*.gpkg"))) < 100
    assert not list(Path("out").glob(".rsnas*"))
