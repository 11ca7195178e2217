"""The constraints on a search's candidates."""

import math

from rsnas.nets.registry import WIDE
from rsnas.search.candidates import Candidate, Constraints


def test_a_latency_that_fails_only_by_the_margin_is_refused_with_that_reason():
    smallest = Candidate(WIDE, 8928, 0, latency=5.1, precision="int8")
    constraints = Constraints(math.inf, 5.2)
    assert not constraints.are_met_by(smallest)
    assert "5.37 ms with the margin of 5%" in str(constraints.infeasible_error(smallest))
