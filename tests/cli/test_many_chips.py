"""A batch of many small scenes, which is shared among processes."""

import signal
import sys
import threading
from pathlib import Path

from loky import ProcessPoolExecutor

from rsnas.inference.model import Model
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


def test_a_worker_may_start_after_this_process_has_loaded_the_model(rsnas, stub, monkeypatch):
    has_predicted = threading.Event()
    predict = Model.predict
    submit = ProcessPoolExecutor.submit

    def predict_and_tell(*arguments):
        has_predicted.set()
        return predict(*arguments)

    def submit_late(*arguments):
        assert has_predicted.wait(60)
        return submit(*arguments)

    monkeypatch.setattr(Model, "predict", predict_and_tell)
    monkeypatch.setattr(ProcessPoolExecutor, "submit", submit_late)
    write_chips(32)
    records = rsnas("segment", "chips", "-m", stub, "--threads", 2, "-o", "out").records
    assert [record["polygons"] for record in records] == [index % 4 for index in range(32)]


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
