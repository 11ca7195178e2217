"""RBPC-NAS, its two ablations, and the baseline that they add to. Needs no torch."""

from dataclasses import dataclass
from typing import NamedTuple

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from rsnas.config.values import MethodName
from rsnas.nets.genotype import Genotype, Space, Stage
from rsnas.nets.registry import NAS_HRIS, STARTER


class Method(NamedTuple):
    is_gated: bool  # gates and gradual pruning; otherwise a softmax, and one cut at the end
    divisor: int  # one in this many channels passes through an operation


METHODS: dict[MethodName, Method] = {
    "rbpc": Method(is_gated=True, divisor=4),
    "pruning-only": Method(is_gated=True, divisor=1),
    "partial-only": Method(is_gated=False, divisor=4),
    "nas-hris": Method(is_gated=False, divisor=1),
}
_MAX_PARAMETERS = {"fast": 250_000, "paper": 210_000}
_GAMMA = 0.5
_FAST_LAYOUT = STARTER.model_copy(
    update={"stages": (Stage(width=32, cells=1), Stage(width=32, cells=2))}
)


@dataclass(frozen=True)
class Plan:
    """What to search, how, and within which budgets."""

    space: Space = "fast"
    method: MethodName = "rbpc"
    max_parameters: PositiveInt | None = None  # None: the space's own default
    max_latency: PositiveFloat | None = None  # milliseconds of one core per megapixel
    gamma: NonNegativeFloat | None = None  # the weight of computation in the paper's resource loss

    @property
    def mechanics(self) -> Method:
        method = METHODS[self.method]
        # The fast cells are so narrow that a quarter of one saves no time.
        return method._replace(divisor=1) if self.space == "fast" and method.is_gated else method

    @property
    def layout(self) -> Genotype:
        """The supernet's widths and depth."""
        return NAS_HRIS if self.space == "paper" else _FAST_LAYOUT

    @property
    def parameters(self) -> int:
        return self.max_parameters or _MAX_PARAMETERS[self.space]

    @property
    def computation_weight(self) -> float:
        return _GAMMA if self.gamma is None else self.gamma
