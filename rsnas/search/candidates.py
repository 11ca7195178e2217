"""An architecture with its measured costs, the budgets that it must keep to, and the front.

Who enters the contest: proposals and the starter, at sizes that keep to the budgets.

Quick verdicts on a net, from the same held-out crops for every net.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from statistics import fmean
from typing import Any

import torch

from rsnas.card import ModelCard
from rsnas.errors import UsageError
from rsnas.evaluation.evaluator import SegmentationMetrics
from rsnas.export.onnx import to_onnx
from rsnas.inference.model import quantize
from rsnas.inference.session import Session
from rsnas.nets.base import Net, count_macs, count_parameters
from rsnas.nets.factory import build_for
from rsnas.nets.genotype import CELL_KINDS, INNER_NODES, EdgeOp, Genotype, Stage
from rsnas.nets.registry import STARTER
from rsnas.training.data import UNLABELLED
from rsnas.training.tasks import Segmentation
from rsnas.training.validation import Predictor, probabilities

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


# Without --max-latency, a candidate may be this much slower than the starter.
DEFAULT_SLOWDOWN = 1.5
# The stem's widths, its blocks, and each stage's width and cells, from the likeliest down to the
# smallest. ONNX Runtime computes in blocks of 16 channels, so narrower ones save size but no time.
_LAYOUTS = (
    ((16, 32), 1, ((32, 1), (48, 1))),
    ((16, 32), 1, ((32, 1), (64, 1))),
    ((16, 32), 1, ((32, 1), (32, 2))),
    ((16, 32), 2, ((32, 1), (48, 1))),
    ((16, 32), 1, ((32, 1), (32, 1), (48, 1))),
    ((16, 32), 1, ((48, 1), (48, 1))),
    ((16, 32), 1, ((32, 1), (32, 1))),
    ((16, 32), 0, ((16, 2), (32, 2))),
    ((16, 32), 1, ((16, 1), (32, 1), (32, 1))),
    ((16, 32), 0, ((16, 1), (32, 2))),
    ((16, 32), 0, ((16, 1), (32, 1))),
    ((16, 32), 0, ((16, 2), (16, 2))),
    ((16, 16), 0, ((16, 1), (16, 2))),
    ((16, 16), 0, ((16, 1), (16, 1))),
    ((8, 16), 0, ((8, 2), (16, 1))),
    ((8, 8), 0, ((8, 1), (8, 1))),
)
_PLAIN = {"sep_conv_3x3": "conv_3x3", "dil_conv_3x3": "atrous_conv_3x3"}


def designs_from(proposals: Sequence[Genotype]) -> list[Genotype]:
    """The likeliest first.

    A short search ranks edges reliably but not operations, and favours shallow wiring, which learns
    first. So each proposal is also tried with plain convolutions, and those in a chain.
    """
    plain = list(map(_with_plain_convolutions, proposals))
    first, second, *others = (variant for design in plain for variant in (design, _chained(design)))
    return [first, STARTER, second, proposals[0], *others, *proposals[1:]]


def entrants(
    designs: Sequence[Genotype], card: ModelCard, limits: Limits, taken: Iterable[Genotype] = ()
) -> Iterator[Candidate]:
    """Each design in its likeliest layout that fits, then each in its next, and so on."""
    seen = set(map(_as_built, taken))

    def layouts(design: Genotype) -> Iterator[Candidate]:
        for genotype in _in_each_layout(design):
            if _as_built(genotype) not in seen:
                seen.add(_as_built(genotype))
                if candidate := limits.admit(genotype, card):
                    yield candidate

    distinct = {(design.normal, design.reduction): design for design in designs}
    running = [layouts(design) for design in distinct.values()]
    while running:
        for source in list(running):
            if candidate := next(source, None):
                yield candidate
            else:
                running.remove(source)


def _as_built(genotype: Genotype) -> Hashable:
    cells = tuple(getattr(genotype, kind) for kind in genotype.kinds)
    return genotype.stem, genotype.stem_blocks, genotype.stages, cells


def _with_plain_convolutions(design: Genotype) -> Genotype:
    def plain(link: EdgeOp) -> EdgeOp:
        return link._replace(operation=_PLAIN.get(link.operation, link.operation))

    links = {kind: list(map(plain, design.links(kind))) for kind in CELL_KINDS}
    return design.with_links(links, f"{design.origin}, plain convolutions")


def _chained(design: Genotype) -> Genotype:
    """Each node's latest learned operation reads the node just before it."""
    links = {kind: design.links(kind) for kind in CELL_KINDS}
    for cell, node in product(links.values(), INNER_NODES):
        if latest := max((x for x in cell if x.node == node and x.is_learned), default=None):
            cell[cell.index(latest)] = latest._replace(source=node - 1)
    return design.with_links(links, f"{design.origin}, chained")


def _in_each_layout(design: Genotype) -> Iterator[Genotype]:
    origin = design.origin
    if origin.startswith(STARTER.origin):
        yield STARTER
        origin = f"{STARTER.origin}, resized"
    for stem, blocks, shapes in _LAYOUTS:
        stages = tuple(Stage(width=width, cells=cells) for width, cells in shapes)
        layout = {"stem": stem, "stem_blocks": blocks, "stages": stages, "origin": origin}
        yield design.model_copy(update=layout)


_SCORED_BATCHES, _LOSS_BATCHES = 16, 64


@torch.no_grad()
def held_out_loss(task: Segmentation, net: Net) -> float:
    batches = (task.batch(0, number, "val") for number in _batches(task, _LOSS_BATCHES))
    device = next(net.eval().parameters()).device
    return fmean(task.loss(net(x.to(device)), y.to(device)).item() for x, y in batches)


@torch.no_grad()
def score_crops(task: Segmentation, net: Net) -> float:
    """The IoU, for a net that normalises by the batch."""
    metrics, device = SegmentationMetrics(task.card), next(net.eval().parameters()).device
    for number in _batches(task, _SCORED_BATCHES):
        images, targets, *_ = task.samplers["val"].draw(task.recipe.batch_size, 0, number)
        logits = net(torch.from_numpy(images).permute(0, 3, 1, 2).to(device))
        answers = quantize(probabilities(logits, task.card.kind).contiguous().cpu().numpy())
        for target, answer in zip(targets, answers, strict=True):
            metrics.add(target, target < UNLABELLED, answer)
    return next(iter(metrics.summary().values()))


def _batches(task: Segmentation, limit: int) -> range:
    """As many as cover the held-out ground twice, since crops fall at random."""
    covering = 2 * task.samplers["val"].crops_per_epoch() / task.recipe.batch_size
    return range(min(math.ceil(covering), limit))
