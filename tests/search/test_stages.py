"""The plan of a search's stages."""

import math

import pytest

from rsnas.nets.registry import WIDE
from rsnas.search.candidates import Candidate, Constraints
from rsnas.search.stages import PARENT_STAGE, plan_stages


@pytest.mark.parametrize(
    ("parent_steps", "sizes"),
    [(1000, [400, 200, 100, 50]), (40, [100 * 8**0.5, 100, 50]), (10, [100, 50])],
)
def test_a_short_budget_goes_to_the_constraints_in_fewer_stages(parent_steps, sizes):
    parent = Candidate(WIDE, 800, 0, latency=1, precision="fp32")
    stages = plan_stages(parent, Constraints(100, math.inf), parent_steps)
    assert [stage.parameters for stage in stages] == pytest.approx(sizes)
    assert sum(stage.share for stage in [PARENT_STAGE, *stages]) == pytest.approx(1)
