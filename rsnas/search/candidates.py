"""Candidate architectures: their costs, the constraints on them, and their quick evaluation.

Every net is evaluated on the same validation crops, so that the results can be compared.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, Literal, Self

import torch

from rsnas.card import ModelCard
from rsnas.errors import UsageError
from rsnas.evaluation.evaluator import SegmentationMetrics
from rsnas.export.onnx import to_onnx
from rsnas.inference.model import quantize
from rsnas.inference.session import Session
from rsnas.nets.base import Net, count_macs, count_parameters
from rsnas.nets.genotype import Genotype
from rsnas.nets.registry import STARTER, build_for
from rsnas.training.data.cache import UNLABELLED
from rsnas.training.tasks import Segmentation
from rsnas.training.validation import Predictor, probabilities

# A candidate may use this fraction of --max-latency. Timings vary by a few percent, and the
# exported net is timed again.
_LATENCY_MARGIN = 0.95
# A candidate is stable once it has survived this many rounds: the patience t0 of GOLD-NAS.
_STABLE_ROUNDS = 3
_MAX_SCORE_BATCHES = 16
_MAX_LOSS_BATCHES = 64
# Crops fall at random, so an evaluation draws enough to cover the validation split twice.
_VALIDATION_EPOCHS = 2

_log = logging.getLogger(__name__)


@dataclass
class Candidate:
    """A genotype with its measured costs, and the results of its evaluations.

    Attributes:
        genotype: The architecture.
        parameters: The number of parameters of its net.
        macs_per_pixel: The MACs for each pixel of the input.
        latency: Milliseconds of one core per megapixel, in ONNX Runtime.
        scores: Its validation score at each evaluation. All the candidates of a search earn their
            first in the same way.
        losses: Its validation loss after each rung of successive halving, which ranks by this
            because it is less noisy than a score.
        survived: In the paper space, the rounds that it lasted without being pruned.
    """

    genotype: Genotype
    parameters: int
    macs_per_pixel: float
    latency: float
    scores: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    survived: int | None = None

    @property
    def source(self) -> Literal["starter", "supernet"]:
        """Where its cells came from."""
        return "starter" if has_starter_cells(self.genotype) else "supernet"

    @property
    def is_stable(self) -> bool | None:
        """Whether it survived three rounds or more; None if `survived` is."""
        return None if self.survived is None else self.survived >= _STABLE_ROUNDS

    def to_state(self) -> dict[str, Any]:
        """Return plain data from which `from_state` rebuilds the candidate."""
        return vars(self) | {"genotype": self.genotype.model_dump()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Rebuild a stored candidate."""
        return replace(cls(**state), genotype=Genotype(**state["genotype"]))


@dataclass(frozen=True)
class Constraints:
    """The limits that the result of a search must keep to.

    Attributes:
        parameters: The most parameters.
        latency: The most milliseconds of one core per megapixel. It may be infinite.
    """

    parameters: int
    latency: float

    def __str__(self) -> str:
        text = f"{self.parameters:,} parameters"
        if math.isfinite(self.latency):
            text += f" and {self.latency:.3g} ms per megapixel"
        return text

    def are_met_by(self, candidate: Candidate) -> bool:
        """Return whether a candidate is small enough and fast enough."""
        is_fast = candidate.latency <= _LATENCY_MARGIN * self.latency
        return is_fast and candidate.parameters <= self.parameters

    def admit(self, genotype: Genotype, card: ModelCard) -> Candidate | None:
        """Measure a genotype, and return it as a candidate if it meets the constraints."""
        # Timing a net takes seconds, so its size is checked first.
        if count_parameters(build_for(genotype, card)) > self.parameters:
            return None
        candidate = measure(genotype, card)
        return candidate if self.are_met_by(candidate) else None

    def infeasible_error(self) -> UsageError:
        """Return the error for constraints that no net meets."""
        return UsageError(f"no net of this space fits {self}; raise --max-params or --max-latency")


def has_starter_cells(genotype: Genotype) -> bool:
    """Return whether a genotype is the starter net, with any stem and stages."""
    return (genotype.normal, genotype.reduction) == (STARTER.normal, STARTER.reduction)


def measure(genotype: Genotype, card: ModelCard) -> Candidate:
    """Build a genotype's net, count its costs, and time it in ONNX Runtime."""
    net = build_for(genotype, card)
    bands = len(card.imagery.bands)
    session = Session(to_onnx(Predictor(net, card), bands).SerializeToString())
    candidate = Candidate(
        genotype,
        parameters=count_parameters(net),
        latency=session.latency(bands),
        macs_per_pixel=count_macs(net, bands),
    )
    _log.debug(
        "%s: %d parameters, %.1f ms per megapixel",
        genotype.origin,
        candidate.parameters,
        candidate.latency,
    )
    return candidate


def pareto_front(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Return the candidates that no other dominates in size, latency and first score."""
    return [
        candidate
        for candidate in candidates
        if not any(_dominates(other, candidate) for other in candidates)
    ]


@torch.no_grad()
def validation_loss(task: Segmentation, net: Net) -> float:
    """Return a net's mean loss on the validation crops."""
    net.eval()
    device = next(net.parameters()).device
    losses = []
    for number in range(_count_batches(task, _MAX_LOSS_BATCHES)):
        images, targets = task.batch(0, number, "val")
        losses.append(task.loss(net(images.to(device)), targets.to(device)).item())
    return fmean(losses)


@torch.no_grad()
def validation_score(task: Segmentation, net: Net) -> float:
    """Return a supernet's IoU on the validation crops.

    It gets batches of crops rather than whole images, because its BatchNorm layers use the
    statistics of the batch.
    """
    net.eval()
    device = next(net.parameters()).device
    metrics = SegmentationMetrics(task.card)
    for number in range(_count_batches(task, _MAX_SCORE_BATCHES)):
        images, targets, *_ = task.samplers["val"].draw(task.recipe.batch_size, 0, number)
        logits = net(torch.from_numpy(images).permute(0, 3, 1, 2).to(device))
        probs = quantize(probabilities(logits, task.card.kind).contiguous().cpu().numpy())
        for target, prediction in zip(targets, probs, strict=True):
            metrics.add(target, target < UNLABELLED, prediction)
    return next(iter(metrics.summary().values()))


def _dominates(one: Candidate, other: Candidate) -> bool:
    """Return whether `one` is no worse in any objective, and better in at least one."""
    ours, theirs = _objectives(one), _objectives(other)
    return ours != theirs and all(a <= b for a, b in zip(ours, theirs, strict=True))


def _objectives(candidate: Candidate) -> tuple[float, ...]:
    """Return the figures of which less is better."""
    return candidate.parameters, candidate.latency, -candidate.scores[0]


def _count_batches(task: Segmentation, limit: int) -> int:
    crops = _VALIDATION_EPOCHS * task.samplers["val"].crops_per_epoch()
    return min(math.ceil(crops / task.recipe.batch_size), limit)
