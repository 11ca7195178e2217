"""Options come from the configs: their ranges, their modes, and the verbosity."""

import pytest


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train set --batch-size 1 -o run", "--batch-size 1: must be greater than or equal to 2"),
        ("train set --crop-size 40 -o run", "--crop-size 40: must be a multiple of 32"),
        ("train set --time 10 -o run", "--time 10: give a time with its unit"),
        ("segment a.tif --shard 9/8 -o out", "--shard 9/8: give I/N"),
        ("segment a.tif --min-area nan -o out", "--min-area nan: must be a finite number"),
        ("tile a.tif --whole --size 64 -o out", "--size does not apply with --whole"),
        ("tile a.tif --val-share 0.3 -o out", "--val-share does not apply without --labels"),
        ("classify a.png -m m.onnx --cell 30", "--cell does not apply without --grid"),
        ("classify a.png -m m.onnx --grid --top 2 -o out", "--top does not apply with --grid"),
        ("classify a.png -m m.onnx --grid", "--output is required with --grid"),
        ("info buildings --classes 5", "--classes does not apply to buildings"),
        ("info --system --dem dem.tif", "--dem does not apply to --system"),
    ],
)
def test_a_wrong_option_gets_one_line_that_names_it(rsnas, command, message):
    outcome = rsnas(*command.split())
    assert (outcome.code, outcome.records) == (2, [])
    assert outcome.stderr.startswith(f"rsnas: {message}")
    assert outcome.stderr.count("\n") == 1


@pytest.mark.parametrize("start", [("-v", "segment"), ("segment", "-v")])
def test_verbose_logs_the_steps_before_or_after_the_command(rsnas, town, stub, start):
    outcome = rsnas(*start, town / "town.tif", "-m", stub, "-o", "out")
    assert outcome.record["polygons"] == 144
    assert "sliding windows" in outcome.stderr
    assert rsnas("info", town / "town.tif").stderr == ""


def test_quiet_keeps_errors_and_leaves_warnings_to_the_record(rsnas, few_tiles, stub):
    image = few_tiles / "images/0.tif"
    outcome = rsnas("segment", "-q", image, "lost.tif", "-m", stub, "-o", "out")
    assert "no CRS" in outcome.records[0]["warning"]
    assert outcome.stderr == "rsnas: lost.tif: no such file; check the path\n"
