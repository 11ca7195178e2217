import time

import pytest

from rsnas.training.budget import Budget


@pytest.mark.parametrize(("loading", "left"), [(100, 500), (400, 300), (5000, 300)])
def test_loading_counts_against_the_budget_but_leaves_half_of_it(monkeypatch, loading, left):
    monkeypatch.setattr(time, "monotonic", lambda: loading)
    assert Budget(seconds=600, started=0).with_half_left().fraction_of_remaining(1).seconds == left
