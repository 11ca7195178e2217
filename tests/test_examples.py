"""The scripts behind `make demo` and `make tour`."""

from pathlib import Path

from PIL import Image

from tests.helpers.processes import bash, records_in

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_the_demo_finds_houses_and_names_a_picture(tmp_path):
    done = bash(EXAMPLES / "demo.sh", tmp_path / "a demo")
    assert done.returncode == 0, done.stderr
    (record,) = records_in(done.stdout)
    assert 50 < record["polygons"] < 150  # the town has 98 houses
    picture = done.stderr.splitlines()[-1].removeprefix("Look at ")
    with Image.open(picture) as preview:
        assert preview.height > 500


def test_the_tour_runs_all_six_commands_and_calls_its_scores_synthetic(tmp_path):
    done = bash(EXAMPLES / "tour.sh", tmp_path / "a tour", "5s", "15s")
    assert done.returncode == 0, done.stderr
    records = records_in(done.stdout)
    assert [record["status"] for record in records] == ["ok"] * 6
    assert records[-1]["objects"]["truth"] > 80
    assert "SYNTHETIC" in done.stderr
    # The town's 192 x 240 m, at the finest pixel size of the search's parent.
    preview = Image.open(tmp_path / "a tour/out/test.preview.png")
    assert preview.size == (round(192 / 0.27), round(240 / 0.27))
