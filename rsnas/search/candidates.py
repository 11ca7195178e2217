"""What both searches end in: candidates with measured costs, and the constraints on them."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol, Self

import numpy as np
from torch import Tensor

from rsnas.card import ModelCard, Precision, Thresholds
from rsnas.errors import UsageError
from rsnas.export.checks import measure_latency
from rsnas.export.onnx import to_onnx
from rsnas.export.quantize import to_int8
from rsnas.inference.session import Session
from rsnas.nets.base import PROBE_SIZE, Net, count_macs, count_parameters
from rsnas.nets.registry import build_for
from rsnas.nets.spec import Architecture
from rsnas.training.budget import Budget
from rsnas.training.checkpoint import metadata_key, read_architecture
from rsnas.training.trainer import State, Trainer
from rsnas.training.validation import Predictor

# A candidate may use this fraction of --max-latency. Timings vary by a few percent, and the
# exported net is timed again.
LATENCY_MARGIN = 0.95

# A candidate is stable once it has survived this many rounds: the patience t0 of GOLD-NAS.
_STABLE_ROUNDS = 3

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Candidate:
    """An architecture with its measured costs, and its validation.

    Attributes:
        architecture: The architecture.
        parameters: The number of parameters of its net.
        macs_per_pixel: The MACs for each pixel of the input.
        latency: Milliseconds of one core in ONNX Runtime, per megapixel or, for a classifier, per
            image.
        precision: The precision in which it was timed.
        validation: Its validation metrics. It is ranked by the one named `score`.
        weights: The `state_dict` that earned them. The paper's search keeps none.
        thresholds: The thresholds with which it earned them.
        steps: The steps that the weights were trained for in this search.
        survived: In the paper's search, the rounds that it lasted without being pruned.
    """

    architecture: Architecture
    parameters: int
    macs_per_pixel: float
    latency: float
    precision: Precision
    validation: dict[str, float] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)
    thresholds: Thresholds = field(default_factory=Thresholds)
    steps: int = 0
    survived: int | None = None

    @property
    def score(self) -> float:
        """The metric by which candidates are compared."""
        return self.validation["score"]

    @property
    def is_stable(self) -> bool | None:
        """Whether it survived three rounds or more; None if `survived` is."""
        return None if self.survived is None else self.survived >= _STABLE_ROUNDS

    def trained_net(self, card: ModelCard) -> Net:
        """Build its net, with its weights."""
        net = build_for(self.architecture, card)
        net.load_state_dict(self.weights)
        return net

    def to_state(self) -> State:
        """Return plain data from which `from_state` rebuilds the candidate."""
        architecture = architecture_state(self.architecture)
        return vars(self) | {"architecture": architecture, "thresholds": dict(self.thresholds)}

    @classmethod
    def from_state(cls, state: State) -> Self:
        """Rebuild a stored candidate."""
        return replace(
            cls(**state),
            architecture=stored_architecture(state["architecture"]),
            thresholds=Thresholds(**state["thresholds"]),
        )


@dataclass(frozen=True)
class Constraints:
    """The limits that the result of a search must keep to. Either may be infinite.

    Attributes:
        parameters: The most parameters.
        latency: The highest latency, in the unit of `Candidate.latency`.
    """

    parameters: float
    latency: float

    def __str__(self) -> str:
        limits = {
            f"{self.parameters:,} parameters": self.parameters,
            f"a latency of {self.latency:.3g} ms": self.latency,
        }
        return " and ".join(text for text, limit in limits.items() if math.isfinite(limit))

    def are_met_by(self, candidate: Candidate) -> bool:
        """Return whether a candidate is small enough and fast enough."""
        is_fast = candidate.latency <= LATENCY_MARGIN * self.latency
        return is_fast and candidate.parameters <= self.parameters

    def infeasible_error(self, smallest: Candidate) -> UsageError:
        """Return the error for constraints that not even the smallest net meets."""
        timing = f"{smallest.latency:.3g} ms in {smallest.precision}"
        if math.isfinite(self.latency):
            with_margin = smallest.latency / LATENCY_MARGIN
            timing += f", or {with_margin:.3g} ms with the margin of {1 - LATENCY_MARGIN:.0%}"
        return UsageError(
            f"no net of this search fits {self}, as the smallest has {smallest.parameters:,} "
            f"parameters and takes {timing}; raise --max-params or --max-latency"
        )


@dataclass(frozen=True)
class Round:
    """The net under search at the end of a round of pruning: an entry of rounds.json.

    Attributes:
        step: The training steps so far.
        live: The number of operations that have not been pruned. In the default search, these are
            the convolutions and linear layers.
        macs_per_pixel: Its MACs. For a supernet, those of the genotype that it stands for.
        coefficient: Zeta, the weight of the resource term.
    """

    step: int
    live: int
    macs_per_pixel: float
    coefficient: float


class Search(Protocol):
    """A search that can be stopped and resumed.

    Attributes:
        constraints: What its result must keep to.
    """

    constraints: Constraints

    @property
    def trainer(self) -> Trainer:
        """The trainer of the net under search."""

    @property
    def rounds(self) -> list[Round]:
        """The rounds that have ended."""

    def run(self, budget: Budget) -> Iterator[tuple[str, float]]:
        """Search to the end, and yield after each step the activity and the fraction done."""

    def ranked(self) -> list[Candidate]:
        """Return the candidates. The first is the winner."""

    def state(self) -> State:
        """Return the plain data from which `restore` continues."""

    def restore(self, state: State) -> None:
        """Continue from a stored state."""


def measure(
    net: Net, architecture: Architecture, card: ModelCard, precision: Precision = "fp32"
) -> Candidate:
    """Count the costs of a net that is on the CPU, and time it in ONNX Runtime."""
    bands = len(card.imagery.bands)
    side = card.input_size or PROBE_SIZE
    graph = to_onnx(Predictor(net, card), bands, card.input_size)
    if precision == "int8":
        # The ranges of the activations have no bearing on the speed, so any image will do.
        graph = to_int8(graph, card, np.ones((1, bands, side, side), np.float32))
    candidate = Candidate(
        architecture,
        parameters=count_parameters(net),
        macs_per_pixel=count_macs(net, bands, side),
        latency=measure_latency(Session(graph.SerializeToString()), card),
        precision=precision,
    )
    _log.debug(
        "%s: %d parameters, %.3g ms in %s",
        architecture.origin,
        candidate.parameters,
        candidate.latency,
        precision,
    )
    return candidate


def pareto_front(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Return the candidates that no other dominates in size, latency and score."""
    return [
        candidate
        for candidate in candidates
        if not any(_dominates(other, candidate) for other in candidates)
    ]


def architecture_state(architecture: Architecture) -> dict[str, str]:
    """Return an architecture as plain data, for `stored_architecture`."""
    return {metadata_key(architecture): architecture.to_json()}


def stored_architecture(state: dict[str, str]) -> Architecture:
    """Rebuild the architecture in a search's state."""
    return read_architecture(state, Path("resume.pt"))


def _dominates(one: Candidate, other: Candidate) -> bool:
    """Return whether `one` is no worse in any objective, and better in at least one."""
    ours, theirs = _objectives(one), _objectives(other)
    return ours != theirs and all(a <= b for a, b in zip(ours, theirs, strict=True))


def _objectives(candidate: Candidate) -> tuple[float, ...]:
    """Return the figures of which less is better."""
    return candidate.parameters, candidate.latency, -candidate.score
