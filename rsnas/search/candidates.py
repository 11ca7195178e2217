"""An architecture with its measured costs, the budgets that it must keep to, and the front."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rsnas.card import ModelCard
from rsnas.errors import UsageError
from rsnas.inference.session import Session
from rsnas.nets.costs import count_macs, count_parameters
from rsnas.nets.factory import build_for
from rsnas.nets.genotype import Genotype
from rsnas.training.export import to_onnx
from rsnas.training.predictor import Predictor

# Timing varies by a few percent, and the exported net is timed again.
_HEADROOM = 0.95


@dataclass
class Candidate:
    genotype: Genotype
    parameters: int
    macs_per_pixel: float
    latency: float  # milliseconds of one core per megapixel
    # On validation. All candidates of a search earn the first in the same way.
    scores: list[float] = field(default_factory=list)
    # The contest ranks by this held-out loss, which chance sways less than a score.
    losses: list[float] = field(default_factory=list)
    survived: int | None = None  # rounds of the paper's controller without a removal

    def state(self) -> dict[str, Any]:
        return vars(self) | {"genotype": self.genotype.model_dump()}

    @classmethod
    def restored(cls, state: dict[str, Any]) -> "Candidate":
        return replace(cls(**state), genotype=Genotype(**state["genotype"]))


@dataclass(frozen=True)
class Limits:
    parameters: int
    latency: float

    def allow(self, candidate: Candidate) -> bool:
        is_fast = candidate.latency <= _HEADROOM * self.latency
        return is_fast and candidate.parameters <= self.parameters

    def admit(self, genotype: Genotype, card: ModelCard) -> Candidate | None:
        if count_parameters(build_for(genotype, card)) > self.parameters:
            return None
        candidate = measure(genotype, card)
        return candidate if self.allow(candidate) else None

    def nothing_fits(self) -> UsageError:
        latency = f" and {self.latency:.3g} ms per megapixel" * (self.latency < float("inf"))
        return UsageError(
            f"no net of this space fits {self.parameters:,} parameters{latency}; raise "
            "--max-params or --max-latency"
        )


def measure(genotype: Genotype, card: ModelCard) -> Candidate:
    net, bands = build_for(genotype, card), len(card.imagery.bands)
    latency = Session(to_onnx(Predictor(net, card), bands).SerializeToString()).latency(bands)
    return Candidate(genotype, count_parameters(net), count_macs(net, bands), latency)


def pareto_front(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Those that no other matches in size, latency and first score while beating it in one."""

    def costs(candidate: Candidate) -> tuple[float, ...]:
        return candidate.parameters, candidate.latency, -candidate.scores[0]

    def beats(one: Candidate, other: Candidate) -> bool:
        pairs = zip(costs(one), costs(other), strict=True)
        return costs(one) != costs(other) and all(own <= its for own, its in pairs)

    return [c for c in candidates if not any(beats(other, c) for other in candidates)]
