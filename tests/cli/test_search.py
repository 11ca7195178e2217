import json
from pathlib import Path

import pytest


def test_search_writes_a_genotype_within_budget_that_trains(rsnas, tiles):
    budgets = ("--max-params", "100k", "--max-latency", 10_000)
    record = rsnas("search", tiles, "--epochs", 24, *budgets, "-o", "search").record
    genotype = json.loads(Path("search/best.json").read_text())
    report = json.loads(Path("search/report.json").read_text())
    assert record["winner"] in ("supernet", "starter")
    assert genotype["origin"].startswith(record["winner"])
    assert [len(entry["scores"]) for entry in report] == [3, 3, 2, 2, 1, 1, 1, 1]
    assert {entry["origin"].split(",")[0] for entry in report} == {"supernet", "starter"}
    assert max(entry["parameters"] for entry in report) <= 100_000
    assert json.loads(Path("search", report[0]["genotype"]).read_text()) == genotype
    trained = rsnas("train", tiles, "--arch", "search/best.json", "--epochs", 1, "-o", "run").record
    described = rsnas("info", "search/best.json").record
    assert trained["parameters"] == record["parameters"] == described["parameters"]


def test_an_impossible_budget_is_refused_before_searching(rsnas, tiles):
    outcome = rsnas("search", tiles, "--max-params", 500, "-o", "search")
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
def test_bad_genotypes_are_refused_by_name(rsnas, change, cause):
    starter = rsnas("info", "starter").record
    fields = {key: starter[key] for key in ("stages", "normal", "reduction")}
    Path("g.json").write_text(
        json.dumps({"format": "rsnas genotype", "version": 1} | fields | change)
    )
    error = rsnas("info", "g.json").error
    assert error.startswith("g.json")
    assert cause in error
