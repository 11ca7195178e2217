"""`rsnas search`, and the files that it writes."""

import json
import operator
import shutil
from pathlib import Path

import pytest
from PIL import Image

from tests.helpers.classifiers import write_picture

QUICK = ("--epochs", 2, "--crop-size", 32, "--precision", "fp32")


def read(path):
    return json.loads(Path(path).read_text())


@pytest.fixture(scope="module")
def searched(rsnas, tiles, run, tmp_path_factory):
    """The folder and the record of a search that prunes `run` to a third."""
    folder = tmp_path_factory.mktemp("search")
    options = ("--init", run, "--max-params", "60k", "--epochs", 12, "--crop-size", 64)
    with pytest.MonkeyPatch.context() as patch:
        # As in a longer search, there is a stage on the way and every candidate is calibrated.
        patch.setattr("rsnas.search.stages._MIN_STAGE_STEPS", 1)
        patch.setattr("rsnas.search.progressive._MIN_STEPS_TO_CALIBRATE_ALL", 1)
        return folder, rsnas("search", tiles, *options, "-o", folder).record


def test_a_search_prunes_its_parent_to_the_limit_and_keeps_what_it_knew(rsnas, run, searched):
    folder, record = searched
    parent = rsnas("info", run).record
    assert (record["winner"], record["parent_parameters"]) == ("pruned", parent["parameters"])
    assert record["parameters"] == rsnas("info", folder).record["parameters"] <= 60_000
    assert record["parent_validation"]["score"] >= parent["scores"]["score"] - 0.02
    assert record["validation"]["building_iou"] > 0.85
    assert all(width % 16 == 0 for width in read(folder / "best.json")["widths"].values())
    rounds = read(folder / "rounds.json")
    assert rounds[0]["macs_per_pixel"] > rounds[-1]["macs_per_pixel"]
    assert all(Image.open(folder / f"{n}.png").width > 500 for n in ("widths", "pruning", "front"))


def test_the_report_has_the_parent_and_nets_on_both_sides_of_the_limit(searched):
    folder, record = searched
    report = read(folder / "report.json")
    assert read(folder / report[0]["genotype"]) == read(folder / "best.json")
    assert [entry["fits"] for entry in report] == [True, False, False, True]
    assert report[1]["parameters"] == record["parent_parameters"]
    assert report[0]["scores"] >= report[-1]["scores"]
    assert_pareto_front_is_marked(report)


@pytest.mark.parametrize(("name", "rank"), [("", 1), ("candidates/3.json", 3)])
def test_the_winner_and_any_other_candidate_export_as_they_are(rsnas, tiles, searched, name, rank):
    folder, _ = searched
    entry = read(folder / "report.json")[rank - 1]
    exported = rsnas("export", folder / name, "--precision", "fp32", "-o", "model.onnx").record
    assert exported["parameters"] == entry["parameters"]
    scores = rsnas("evaluate", "model.onnx", "--truth", tiles, "--no-polygons").record
    assert scores["iou"]["building"] == pytest.approx(entry["validation"]["building_iou"], abs=0.01)


def test_training_goes_on_from_the_inherited_weights_unless_the_genotype_was_edited(
    rsnas, tiles, searched
):
    folder, record = searched
    shutil.copytree(folder, "search")
    command = ("train", tiles, "--arch", "search/best.json", "--epochs", 1, "--crop-size", 64)
    trained = rsnas(*command, "-o", "run").record
    assert trained["validation_before"] == pytest.approx(record["validation"], abs=0.001)
    genotype = read("search/best.json")
    genotype["widths"][next(iter(genotype["widths"]))] = 12
    Path("search/best.json").write_text(json.dumps(genotype))
    assert "validation_before" not in rsnas(*command, "-o", "edited").record
    assert "has no weights" in rsnas("export", "search/best.json", "-o", "model.onnx").error


def test_a_search_does_not_replace_its_parent(rsnas, tiles, searched):
    shutil.copytree(searched[0], "search")
    for parent in ("search", "search/candidates/2.json"):
        assert rsnas("search", tiles, "--init", parent, "--overwrite", "-o", "search").code
    Path("search/checkpoint.safetensors").unlink()
    assert rsnas("search", tiles, "--init", "search", "--overwrite", "-o", "search").code
    assert read("search/report.json") == read(searched[0] / "report.json")


def test_a_parent_that_fits_is_never_lost_to_a_worse_net(rsnas, tiles, run):
    options = ("--init", run, "--max-latency", 10_000, "--epochs", 1, "--precision", "fp32")
    record = rsnas("search", tiles, *options, "-o", "search").record
    assert record["validation"]["score"] >= record["parent_validation"]["score"] > 0.8
    # A net that is pruned has as much to learn as one with new classes.
    recipe = rsnas("info", "search/checkpoint.safetensors").record["provenance"]["recipe"]
    assert recipe["learning_rate"] == pytest.approx(0.0032)


def test_a_net_that_was_searched_for_a_latency_in_int8_is_exported_in_int8(
    rsnas, tiles, run, monkeypatch
):
    brief = ("--epochs", 1, "--crop-size", 32)
    options = ("--init", run, "--max-latency", 10_000, "--precision", "int8")
    assert rsnas("search", tiles, *options, *brief, "-o", "search").record
    assert rsnas("train", tiles, "--arch", "search", *brief, "-o", "run").record
    monkeypatch.setattr("rsnas.export.onnx._objection_to_int8", lambda *_: "it scores less")
    assert rsnas("export", "run", "--halo", 32, "-o", "model.onnx").record["precision"] == "int8"


def test_land_cover_is_searched_from_the_bundled_model(rsnas, town):
    labels = ("--labels", town / "houses.gpkg", "--kind", "cover")
    assert rsnas("tile", town / "town.tif", *labels, "-o", "tiles").record
    record = rsnas("search", "tiles", "--time", "1s", *QUICK[2:], "-o", "search").record
    assert record["parent_parameters"] > 250_000 >= record["parameters"]
    assert 0 < record["validation"]["mean_iou"] <= 1
    # New classes are learned faster, and training goes on at the search's rate.
    assert rsnas("train", "tiles", "--arch", "search", *QUICK[:4], "-o", "run").record
    recipe = rsnas("info", "run").record["provenance"]["recipe"]
    assert recipe["learning_rate"] == pytest.approx(0.0032)


def test_a_classifier_is_pruned_and_its_export_classifies_and_fine_tunes(rsnas):
    for index in range(24):
        color = ("red", "green")[index % 2]
        write_picture(Path("scenes", color, f"{index}.png"), color)
    parent = ("--init", "timm:test_efficientnet", "--no-pretrained", "--batch-size", 8)
    record = rsnas("search", "scenes", *parent, "--epochs", 20, *QUICK[2:], "-o", "search").record
    assert record["parameters"] <= record["parent_parameters"] / 4 + 1
    assert "latency_ms_per_image" in record
    assert rsnas("info", "search").record["parameters"] == record["parameters"]
    assert rsnas("export", "search", "--precision", "fp32", "-o", "model.onnx").record
    assert rsnas("classify", "scenes/red/0.png", "-m", "model.onnx").record["label"] == "red"
    tuned = rsnas("train", "scenes", "--init", "model.onnx", "--epochs", 1, "-o", "run").record
    assert tuned["parameters"] == record["parameters"]


def test_a_segmenter_with_a_timm_encoder_is_pruned(rsnas, few_tiles):
    parent = ("--init", "timm:test_resnet", "--no-pretrained", "--max-params", "1.5M")
    record = rsnas("search", few_tiles, *parent, *QUICK, "-o", "search").record
    assert rsnas("info", "search").record["parameters"] == record["parameters"] <= 1_500_000


def test_a_parent_whose_layers_cannot_be_narrowed_is_refused_before_searching(rsnas, few_tiles):
    parent = ("--init", "timm:test_nfnet", "--no-pretrained")
    outcome = rsnas("search", few_tiles, *parent, *QUICK, "-o", "search")
    assert (outcome.code, "cannot narrow" in outcome.stderr) == (2, True)
    assert not Path("search").exists()


@pytest.mark.parametrize(
    "options",
    [
        ("--method", "nas-hris"),
        ("--gamma", 1),
        ("--space", "paper", "--init", "buildings"),
        ("--space", "paper", "--method", "nas-hris", "--gamma", 1),
    ],
)
def test_an_option_of_the_other_search_is_refused(rsnas, tiles, options):
    outcome = rsnas("search", tiles, *options, "-o", "search")
    assert (outcome.code, options[-2] in outcome.stderr) == (2, True)


def assert_pareto_front_is_marked(report):
    costs = [(e["parameters"], e["latency_ms_per_mpx"], -e["scores"][0]) for e in report]
    assert any(entry["pareto"] for entry in report)
    for entry, own in zip(report, costs, strict=True):
        if entry["pareto"]:
            assert not any(all(map(operator.lt, other, own)) for other in costs)


@pytest.mark.parametrize("method", ["rbpc", "pruning-only", "partial-only", "nas-hris"])
def test_each_method_finds_a_net_of_the_paper_space_within_the_constraints(
    rsnas, few_tiles, method
):
    options = ("--space", "paper", "--method", method, "--epochs", 2, "--crop-size", 32)
    record = rsnas("search", few_tiles, *options, "--max-params", "180k", "-o", "search").record
    described = rsnas("info", "search").record
    assert (described["space"], record["method"]) == ("paper", method)
    assert described["parameters"] == record["parameters"] <= 180_000
    assert_pareto_front_is_marked(json.loads(Path("search/report.json").read_text()))
    live = [entry["live"] for entry in json.loads(Path("search/rounds.json").read_text())]
    assert len(live) == 60
    if method in ("rbpc", "pruning-only"):
        assert live[7] == 196 > live[-1]
        assert all(entry["coefficient"] > 0 for entry in read("search/rounds.json")[8:])
    else:
        assert all(line.count("+") == 1 for line in described["normal"] + described["reduction"])


@pytest.mark.parametrize(
    ("space", "constraint"),
    [
        ("fast", ("--max-params", 500)),
        ("fast", ("--max-latency", 0.01)),
        ("paper", ("--max-params", 500)),
        ("paper", ("--max-latency", 0.01)),
    ],
)
def test_an_infeasible_constraint_is_refused_before_searching(rsnas, tiles, space, constraint):
    outcome = rsnas("search", tiles, "--space", space, *constraint, "-o", "search")
    assert outcome.code == 2
    assert "--max-params" in outcome.stderr
    assert not Path("search").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 9}, "version 9"),
        ({"format": "other"}, "not an rsnas genotype"),
        ({"normal": ["2 = conv_3x3(2)"] * 4}, "conv_3x3(2)"),
        ({"normal": ["2 = exec(0)"] * 4}, "exec(0)"),
        ({"stages": [{"width": 10**6, "cells": 1}]}, "stages.0.width"),
        ({"cells": [["2 = conv_3x3(1)"]] * 4}, "either normal and reduction, or cells"),
        ({"cells": [["3 = conv_3x3(2)"]] * 4}, "each node that it has or reads"),
    ],
)
def test_an_invalid_genotype_is_refused_with_its_file_and_cause(rsnas, change, cause):
    starter = rsnas("info", "starter").record
    fields = {key: starter[key] for key in ("stages", "normal", "reduction")}
    Path("g.json").write_text(
        json.dumps({"format": "rsnas genotype", "version": 1} | fields | change)
    )
    error = rsnas("info", "g.json").error
    assert error.startswith("g.json")
    assert cause in error


@pytest.mark.parametrize("widths", [{"stem.0.0": 10**9}, {"absent": 8}, {"laterals.0.0": 8}])
def test_widths_that_do_not_fit_the_net_are_refused(rsnas, widths):
    starter = rsnas("info", "starter").record
    fields = {key: starter[key] for key in ("stages", "normal", "reduction")}
    header = {"format": "rsnas genotype", "version": 4}
    Path("g.json").write_text(json.dumps(header | fields | {"widths": widths}))
    assert "do not fit together" in rsnas("info", "g.json").error
