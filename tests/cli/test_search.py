"""`rsnas search`, and the genotype files that it writes."""

import json
import operator
from pathlib import Path

import pytest
from PIL import Image

QUICK = ("--epochs", 2, "--crop-size", 32)


def test_search_writes_a_genotype_within_the_constraints_that_trains(rsnas, tiles):
    constraints = ("--max-params", "100k", "--max-latency", 10_000)
    record = rsnas("search", tiles, *QUICK, *constraints, "-o", "search").record
    genotype = json.loads(Path("search/best.json").read_text())
    report = json.loads(Path("search/report.json").read_text())
    assert record["winner"] in ("supernet", "starter")
    assert genotype["origin"].startswith(record["winner"])
    assert [len(entry["scores"]) for entry in report] == [3, 3, 2, 2, 1, 1, 1, 1]
    assert {entry["origin"].split(",")[0] for entry in report} == {"supernet", "starter"}
    assert max(entry["parameters"] for entry in report) <= 100_000
    assert json.loads(Path("search", report[0]["genotype"]).read_text()) == genotype
    assert_pareto_front_is_marked(report)
    assert all(Image.open(f"search/{n}.png").width > 500 for n in ("cells", "pruning", "front"))
    trained = rsnas("train", tiles, "--arch", "search/best.json", "--epochs", 1, "-o", "run").record
    described = rsnas("info", "search/best.json").record
    assert trained["parameters"] == record["parameters"] == described["parameters"]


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
    else:
        assert all(line.count("+") == 1 for line in described["normal"] + described["reduction"])


def test_land_cover_is_searched_by_nas_hris_in_the_fast_space(rsnas, town):
    labels = ("--labels", town / "houses.gpkg", "--kind", "cover")
    assert rsnas("tile", town / "town.tif", *labels, "-o", "tiles").record
    record = rsnas("search", "tiles", "--method", "nas-hris", "--time", "3s", "-o", "search").record
    assert 0 < record["scores"][-1] <= 1


@pytest.mark.parametrize(
    ("space", "constraint"),
    [
        ("fast", ("--max-params", 500)),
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
